"""Chooses packages from Python indexes, with uv, and the file of each that suits a platform."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.markers import Marker
from packaging.utils import parse_wheel_filename
from uv import find_uv_bin

from gridmanager.errors import UserError
from gridmanager.software.model import File, Platform, PypiPackage
from gridmanager.software.passwords import hidden
from gridmanager.software.spec import Spec, toml_of

_NEWEST_GLIBC = (2, 99)
_OLD_NAMES = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}
_FROM_PIP = {"PIP_INDEX_URL": "UV_INDEX_URL", "PIP_EXTRA_INDEX_URL": "UV_EXTRA_INDEX_URL"}


class Resolution(NamedTuple):
    packages: list[PypiPackage]
    folders: list[str]
    """Of the packages that lie on this computer."""


class Resolver:
    """It resolves for all platforms at once, so its versions hold wherever a job goes."""

    def __init__(self, folder: str, python: str, index_options: Sequence[str]) -> None:
        self._folder = folder if os.path.isdir(folder) else "/"
        self._python = python
        self._index_options = index_options

    def lock(self, spec: Spec, platforms: Sequence[Platform], preferred: Sequence[str]) -> Resolution:
        """The newest versions whose wheels each glibc can load. The `preferred` pins hold if they can."""
        name = os.path.basename(spec.file)
        if name == "uv.lock":
            return self._read(self._uv("export", "--frozen", "--no-dev", "--format", "pylock.toml"))
        if name.startswith("pylock.") and name.endswith(".toml"):
            return self._resolution(toml_of(spec.file))
        limits, found = list(preferred), None
        with contextlib.suppress(UserError):
            found = self.compile(spec.requirements, spec.file, limits) if limits else None
        if found is None:
            limits, found = [], self.compile(spec.requirements, spec.file)
        with contextlib.suppress(UserError):  # then the newer version is needed, and is built from its source
            while more := [limit for limit in self._limits(found.packages, platforms) if limit not in limits]:
                limits += more
                found = self.compile(spec.requirements, spec.file, limits)
        return found

    def compile(self, lines: str, file: str = "", limits: Iterable[str] = (), *options: str) -> Resolution:
        with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
            print(*limits, sep="\n", file=constraints, flush=True)
            return self._read(
                self._uv(
                    *("pip", "compile", file or "-", "--constraints", constraints.name),
                    *("--python", sys.executable, "--python-version", self._python),
                    *("--format", "pylock.toml", *(options or ["--universal"])),
                    stdin=lines,
                )
            )

    def for_building(self, requirements: Sequence[str], platform: Platform) -> list[File]:
        lines = "\n".join([*self._index_options, *requirements])
        found = self.lock(Spec(self._folder, requirements=lines), [platform], [])
        return files_for(found.packages, self._python, platform)

    def pack_source(self, folder: str, destination: str) -> None:
        self._uv("build", "--sdist", "--python", sys.executable, "--out-dir", destination, folder)

    def _limits(self, packages: Sequence[PypiPackage], platforms: Sequence[Platform]) -> Iterator[str]:
        for platform in (platform for platform in platforms if platform.system == "Linux"):
            newer = Platform("Linux", _NEWEST_GLIBC, platform.machine)
            for package in _applying(packages, self._python, platform):
                if _wheel(package, self._python, newer) and not _wheel(package, self._python, platform):
                    minor = max(
                        known for known in (17, 28, *range(31, 41)) if known <= max(platform.release[1], 17)
                    )
                    only = ["--only-binary", ":all:", "--no-deps"]
                    only += ["--python-platform", f"{platform.machine}-manylinux_2_{minor}"]
                    lines = "\n".join([*self._index_options, f"{package.name}<={package.version}"])
                    with contextlib.suppress(UserError):
                        yield f"{package.name}<={self.compile(lines, '', (), *only).packages[0].version}"

    def _uv(self, *arguments: str, stdin: str = "") -> str:
        env = {ours: os.environ[pips] for pips, ours in _FROM_PIP.items() if pips in os.environ}
        env |= {**os.environ, "UV_PYTHON_DOWNLOADS": "never", "UV_NO_WRAP": "1", "NO_COLOR": "1"}
        done = subprocess.run(
            [find_uv_bin(), *arguments],
            input=stdin,
            capture_output=True,
            text=True,
            errors="replace",
            cwd=self._folder,
            env=env,
        )
        if done.returncode:
            said = re.sub(r"(?m)^warning: Requirements file .*\n", "", done.stderr)  # that of no constraints
            raise UserError(said.strip() or f"uv ended with code {done.returncode}")
        return done.stdout

    def _read(self, pylock: str) -> Resolution:
        return self._resolution(tomllib.loads(pylock))

    def _resolution(self, pylock: dict[str, Any]) -> Resolution:
        found = Resolution([], [])
        for package in pylock.get("packages", ()):
            if "directory" in package:
                found.folders.append(
                    os.path.realpath(os.path.join(self._folder, package["directory"]["path"]))
                )
                continue
            given = [*package.get("wheels", ()), *filter(None, map(package.get, ("archive", "sdist", "vcs")))]
            files = [self._file(entry, package["name"]) for entry in given]
            wheels = [file for file in files if file.name.endswith(".whl") and _is_for(file, self._python)]
            source = next((file for file in files if not file.name.endswith(".whl")), None)
            found.packages.append(
                PypiPackage(
                    package["name"], package.get("version", ""), package.get("marker", ""), wheels, source
                )
            )
        return found

    def _file(self, entry: dict[str, Any], package: str) -> File:
        url = hidden(entry.get("url", ""))
        if "commit-id" in entry:
            url = url or os.path.join(self._folder, entry["path"])
            return File(package, f"git+{url}@{entry['commit-id']}#{entry.get('subdirectory', '')}")
        if "subdirectory" in entry:
            raise UserError(f"{package} is a folder inside an archive; name its repository with git+URL")
        if url and not url.startswith("file:"):
            name = entry.get("name") or unquote(urlsplit(url).path)
            return File(os.path.basename(name), url, entry.get("hashes", {}).get("sha256", ""))
        path = os.path.normpath(os.path.join(self._folder, entry.get("path") or unquote(urlsplit(url).path)))
        with open(path, "rb") as file:
            return File(os.path.basename(path), path, hashlib.file_digest(file, "sha256").hexdigest())


def files_for(packages: Sequence[PypiPackage], python: str, platform: Platform) -> list[File]:
    """The best wheel of each package that the platform needs, or else its source."""
    files = []
    for package in _applying(packages, python, platform):
        if not (file := _wheel(package, python, platform) or package.source):
            lack = f"no source, and no wheel for Python {python} on {platform}"
            raise UserError(f"{package.name} {package.version} has {lack}")
        files.append(file)
    return files


def _applying(packages: Sequence[PypiPackage], python: str, platform: Platform) -> list[PypiPackage]:
    environment = {
        "implementation_name": "cpython",
        "implementation_version": python,
        "os_name": "posix",
        "platform_machine": platform.machine,
        "platform_python_implementation": "CPython",
        "platform_system": platform.system,
        "python_full_version": python,
        "python_version": ".".join(python.split(".")[:2]),
        "sys_platform": platform.system.lower(),
    }
    return [each for each in packages if not each.marker or Marker(each.marker).evaluate(environment)]


def _wheel(package: PypiPackage, python: str, platform: Platform) -> File | None:
    ranks = _ranks(python, tuple(_platform_tags(platform)))
    ranked = [
        (ranks[tag], file)
        for file in package.wheels
        for tag in parse_wheel_filename(file.name)[3]
        if tag in ranks
    ]
    return min(ranked, key=lambda pair: pair[0])[1] if ranked else None


def _is_for(wheel: File, python: str) -> bool:
    own = parse_wheel_filename(wheel.name)[3]
    return any(
        tag in _ranks(python, (tag.platform,)) and not tag.platform.startswith(("win", "musl")) for tag in own
    )


@functools.cache
def _ranks(python: str, platforms: tuple[str, ...]) -> dict[tags.Tag, int]:
    version = tuple(map(int, python.split(".")[:2]))
    name = "cp{}{}".format(*version)
    abis = [name + "m" * (version < (3, 8))]
    ordered = [*tags.cpython_tags(version, abis, platforms), *tags.compatible_tags(version, name, platforms)]
    return {tag: rank for rank, tag in reversed(list(enumerate(ordered)))}


def _platform_tags(platform: Platform) -> Iterator[str]:
    if platform.system == "Darwin":
        yield from tags.mac_platforms(platform.release, platform.machine)
        return
    for minor in range(platform.release[1], 4, -1):
        yield f"manylinux_2_{minor}_{platform.machine}"
        yield from [f"{_OLD_NAMES[minor]}_{platform.machine}"] if minor in _OLD_NAMES else ()
    yield f"linux_{platform.machine}"
