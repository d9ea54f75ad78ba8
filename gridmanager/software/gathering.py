"""Downloads the files of a kit to this computer, for any platform. Nothing here runs them."""

from __future__ import annotations

import gzip
import hashlib
import os
import shlex
import subprocess
import tarfile
import tempfile
import time
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import requests
from rattler import package_streaming

from gahp.trees import ID_DIGITS
from glidein.backoff import backoff
from glidein.durable import replacing
from gridmanager.errors import UserError
from gridmanager.software import conda, pypi
from gridmanager.software.model import CondaPackage, File, KitRequest
from gridmanager.software.passwords import Passwords
from gridmanager.software.spec import build_requirements

AT_ONCE = 6
_TRIES = 4


class Gatherer:
    def __init__(self, request: KitRequest) -> None:
        self._request = request
        self._folder = Path(request.folder)
        self._environment = request.lock.environment
        self._passwords = passwords = Passwords(request.lock.read)
        self._solver = conda.Solver(self._environment.channels, passwords)
        options = [" ".join(map(passwords.restored, line.split())) for line in request.lock.index_options]
        self._resolver = pypi.Resolver(os.path.dirname(request.file), self._environment.python, options)
        self._session = requests.Session()
        self._session.verify = os.environ.get("SSL_CERT_FILE") or True  # as for uv and rattler

    def gather(self) -> dict[str, File]:
        """Returns the package files by their names in the kit. `install.sh` says what its folders are for."""
        environment, platform = self._environment, self._request.platform
        packages = self._conda_packages()
        wanted = {f"conda/{package.file.name}": package.file for package in packages}
        for file in pypi.files_for(environment.pypi, environment.python, platform):
            file = self._from_repository(file) if file.url.startswith("git+") else file
            wanted[f"{'wheels' if file.name.endswith('.whl') else 'sources'}/{file.name}"] = file
        with ThreadPoolExecutor(AT_ONCE) as threads:
            installer = threads.submit(self._add_installer)
            paths = dict(zip(wanted, threads.map(self._get, wanted, wanted.values()), strict=True))
            sources = (path for name, path in paths.items() if name.startswith("sources/"))
            needs = [
                *environment.build_requirements,
                *(build_requirements(_pyproject(path)) for path in sources),
            ]
            tools = {
                f"build/{file.name}": file
                for own in dict.fromkeys(map(tuple, needs))
                for file in self._resolver.for_building(own, platform)
            }
            list(threads.map(self._get, tools, tools.values()))
            installer.result()
        (self._folder / "order").write_text("".join(f"{package.file.name}\n" for package in packages))
        (self._folder / "variables.sh").write_text(
            "".join(
                f'[ "${{{name}+set}}" ] || export {name}={shlex.quote(value)}\n'
                for name, value in environment.variables.items()
            )
        )
        return wanted | tools

    def _conda_packages(self) -> list[CondaPackage]:
        platform, solutions = self._request.platform, self._environment.solutions
        for known in solutions:
            if known.platform.subdir == platform.subdir and known.platform.release <= platform.release:
                return known.packages
        return self._solver.solve(self._environment.specs, platform, solutions[0]).packages

    def _add_installer(self) -> None:
        """A node may have no Python to run rattler in, and micromamba is one file that needs only glibc."""
        packages = self._solver.solve(["micromamba >=2"], self._request.platform).packages
        file = next(package.file for package in packages if package.name == "micromamba")
        if not (kept := self._folder.parent / f"{file.sha256}.gz").exists():
            with tempfile.TemporaryDirectory(dir=self._folder.parent) as folder, replacing(kept) as draft:
                self._download(file, archive := Path(folder, file.name))
                package_streaming.extract(archive, Path(folder, "unpacked"))
                draft.write_bytes(
                    gzip.compress(Path(folder, "unpacked/bin/micromamba").read_bytes(), 3, mtime=0)
                )
        (self._folder / "micromamba.gz").write_bytes(kept.read_bytes())

    def _from_repository(self, file: File) -> File:
        """Its source distribution, since a node may have neither git nor the right to clone."""
        address, _, subfolder = file.url.removeprefix("git+").partition("#")
        url, _, commit = address.rpartition("@")
        with tempfile.TemporaryDirectory() as folder:
            # In the environment, a password is in no list of processes.
            given = {"KEY_0": f"url.{self._passwords.restored(url)}.insteadOf", "VALUE_0": url, "COUNT": "1"}
            env = {f"GIT_CONFIG_{name}": value for name, value in given.items()} | {
                "GIT_TERMINAL_PROMPT": "0"
            }
            for words in (
                ["clone", "--", url, "."],
                ["checkout", commit],
                ["submodule", "update", "--init", "--recursive"],
            ):
                done = subprocess.run(
                    ["git", *words], cwd=folder, env=os.environ | env, capture_output=True, text=True
                )
                if done.returncode:
                    raise UserError(f"cannot get {file.name} from {url}: {done.stderr.strip()}")
            self._resolver.pack_source(
                os.path.join(folder, subfolder), made := f"{self._folder}/from-git/{commit}/{file.name}"
            )
        (path,) = Path(made).glob("*.tar.gz")
        return File(path.name, str(path))

    def _get(self, name: str, file: File) -> Path:
        """Where it lies: in the manager's store, or else in the folder."""
        stored, path = Path(self._request.objects, file.sha256[:ID_DIGITS]), self._folder / name
        if not stored.is_file() and not path.exists():
            path.parent.mkdir(exist_ok=True)
            self._download(file, path)
        return path if path.exists() else stored

    def _download(self, file: File, path: Path) -> None:
        local = file.url.removeprefix("file://")
        with replacing(path) as draft:
            if local.startswith("/"):
                draft.write_bytes(Path(local).read_bytes())
            else:
                self._copy_from_server(file.url, draft)
            with draft.open("rb") as copy:
                if file.sha256 and hashlib.file_digest(copy, "sha256").hexdigest() != file.sha256:
                    raise UserError(f"{file.url} is not the file that was locked: it has another hash")

    def _copy_from_server(self, url: str, path: Path) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                # A server may label an archive as compressed for the way, and it must stay as it is.
                headers = {"Accept-Encoding": "identity"}
                with self._session.get(
                    self._passwords.restored(url), headers=headers, stream=True, timeout=60
                ) as reply:
                    reply.raise_for_status()
                    with path.open("wb") as file:
                        file.writelines(reply.iter_content(1 << 20))
                return
            except requests.RequestException as error:
                refused = error.response is not None and error.response.status_code in (401, 403, 404, 410)
                if refused or not tries_left:
                    raise UserError(f"cannot download {url}: {error}") from None
                time.sleep(backoff(_TRIES - tries_left, 0.5, 10))


def _pyproject(source: Path) -> dict[str, Any]:
    """That of a source distribution. If there is none to read, the build says what is wrong."""

    def is_it(name: str) -> bool:
        return os.path.normpath(name).split("/")[1:] == ["pyproject.toml"]

    try:
        if tarfile.is_tarfile(source):
            with tarfile.open(source) as tar:
                files = (tar.extractfile(member) for member in tar if is_it(member.name))
                return next((tomllib.load(file) for file in files if file), {})
        with zipfile.ZipFile(source) as archive:
            return next((tomllib.load(archive.open(name)) for name in archive.namelist() if is_it(name)), {})
    except (tarfile.TarError, zipfile.BadZipFile, ValueError):
        return {}
