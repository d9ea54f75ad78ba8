"""The kits in the manager's store: for one lock and platform, the files from which a node installs."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
from importlib import resources
from pathlib import Path

from gahp.store import Store, StoreWriter
from gahp.trees import ID_DIGITS, Member
from glidein import files
from glidein.plan import Input
from gridmanager.sandbox.store import SOFTWARE
from gridmanager.software.locks import Resolvers
from gridmanager.software.model import File, KitRequest, Lock, Platform, digest

_LONG_AGO = 10**18
"""The time of every member, so that equal kits are equal entries."""
_FOLDERS = ("", "/build", "/conda", "/sources", "/wheels")
_URLS = "urls"
"""A kit's list of where its files came from, with a key and a URL on each line."""


def key_of(lock: Lock, platform: Platform) -> str:
    return digest([lock.environment, platform, _scripts()])


def has_sources(lock: Lock, platform: Platform) -> bool:
    from gridmanager.software.pypi import files_for  # which few managers need

    wanted = files_for(lock.environment.pypi, lock.environment.python, platform)
    return not all(file.name.endswith(".whl") for file in wanted)


class Kits:
    def __init__(self, store: Store, resolvers: Resolvers, folder: Path) -> None:
        self._store = store
        self._resolvers = resolvers
        self._folder = folder

    def downloaded(self, key: str) -> int:
        """The bytes so far of a kit that is being gathered."""
        return files.size_of(f"{self._folder}/{key}")

    def get(self, file: str, lock: Lock, platform: Platform) -> tuple[Input, dict[str, str]]:
        """The kit, and the URLs of its files by their keys. It blocks. Raises UserError or OSError."""
        key = key_of(lock, platform)
        item = Input(source=f"the software {key}", name="kit", root=f"{SOFTWARE}/{key}")
        with self._store.writing() as writer:  # nothing is collected meanwhile
            self._store.renew(item["root"])
            with contextlib.suppress(OSError):
                return item, self._urls(item)
            (folder := self._folder / key).mkdir(mode=0o700, parents=True, exist_ok=True)
            request = KitRequest(file, lock, platform, str(folder), self._store.path(""))
            tree = self._record(writer, folder, self._resolvers.ask(request, dict[str, File]))
            writer.keep(item["root"], {item["source"]: writer.put_tree(tree)})
        shutil.rmtree(folder)
        return item, self._urls(item)

    def _record(self, writer: StoreWriter, folder: Path, packages: dict[str, File]) -> tuple[Member, ...]:
        found, urls = {}, ""
        for name in (*packages, "micromamba.gz", "order", "variables.sh"):
            if (folder / name).exists():
                (member,) = writer.record(str(folder / name))
                found[name] = (member.size or 0, member.content)
            else:
                id = packages[name].sha256[:ID_DIGITS]
                found[name] = (os.path.getsize(self._store.path(id)), id)
            if name in packages and _is_public(url := packages[name].url):
                urls += f"{found[name][1]} {url}\n"
        for name, content in {**_scripts(), _URLS: urls.encode()}.items():
            found[name] = (len(content), writer.put(content))
        members = [Member(name, 0o700, _LONG_AGO, None) for name in _FOLDERS]
        return (*members, *(Member(f"/{name}", 0o600, _LONG_AGO, *found[name]) for name in sorted(found)))

    def _urls(self, item: Input) -> dict[str, str]:
        tree = self._store.tree(self._store.root(item["root"])[item["source"]])
        text = Path(self._store.path(next(m.content for m in tree if m.name == f"/{_URLS}"))).read_text()
        return dict(line.partition(" ")[::2] for line in text.splitlines())


def _is_public(url: str) -> bool:
    """Whether a site may be told of it. A query may be a signature."""
    return url.startswith(("http://", "https://")) and "?" not in url and len(url.split()) == 1


@functools.cache
def _scripts() -> dict[str, bytes]:
    return {
        name: resources.files(__package__).joinpath(name).read_bytes()
        for name in ("install.sh", "activate.sh")
    }
