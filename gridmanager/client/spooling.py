"""Turns jobs that name files on this computer into jobs that name their copies in a spool.

The spool stands for the folder that they are submitted from, so outputs can be fetched back into it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gridmanager.attributes import SOFTWARE_VARIABLES
from gridmanager.client import paths
from gridmanager.client.paths import ELSEWHERE
from gridmanager.client.transaction import Transaction
from gridmanager.errors import UserError

_MOVED = frozenset({"Iwd", "ProjectDir", "OpenMode", *paths.SENT_IF.values(), *paths.READ, *paths.WRITTEN})
_LEFT_OUT = ("JobSubmitFile", SOFTWARE_VARIABLES, "GridSite")


def spooled(
    ads: Iterable[Mapping[str, Any]], transaction: Transaction, pinned: bool
) -> Iterator[dict[str, Any]]:
    """Uploads the inputs as it goes. If `pinned`, the transaction names the site."""
    left_out = _LEFT_OUT[: 2 + pinned]
    given = ({name: value for name, value in ad.items() if name not in left_out} for ad in ads)
    if (first := next(given, None)) is None:
        return
    relocator = _Relocator(transaction, first.get("Iwd"), first.get("ProjectDir"))
    yield (shared := relocator.moved(first))
    for own in given:
        if _MOVED.isdisjoint(own):
            yield own
        else:
            whole = relocator.moved(first | own)
            yield {name: value for name, value in whole.items() if value != shared.get(name)}


class _Relocator:
    def __init__(self, transaction: Transaction, first_folder: object, project: object) -> None:
        self._transaction = transaction
        self._base = os.getcwd()
        if isinstance(first_folder, str) and self._name(os.path.abspath(first_folder)).startswith(ELSEWHERE):
            self._base = os.path.abspath(first_folder)
        if isinstance(project, str) and self._base.startswith(f"{project}/"):
            raise UserError(f"for a remote manager, submit a project from its top folder, {project}")
        self._sent: set[str] = set()
        self._projects: set[str] = set()

    def moved(self, ad: dict[str, Any]) -> dict[str, Any]:
        home = os.path.abspath(ad.get("Iwd") or self._base)

        def move(path: str) -> str:
            if paths.is_url(path) or not (path.startswith("/") or ".." in path.split("/")):
                return path
            name = self._name(_full(home, path))
            return f"{self._transaction.folder}/{name}{'/' * path.endswith('/')}"

        try:
            for path in (*paths.inputs(ad), *_continued(ad, home)):
                self._send(_full(home, path))
            changed = {
                name: paths.with_paths(name, ad[name], move)
                for name in (*paths.READ, *paths.WRITTEN)
                if paths.is_here(name, ad)
            }
            if isinstance(project := ad.get("ProjectDir"), str):
                self._send_project(project)
                changed["ProjectDir"] = move(project)
            if isinstance(remaps := ad.get("TransferInputRemaps"), str):
                renamed = {move(source): name for source, name in paths.split_remaps(remaps).items()}
                changed["TransferInputRemaps"] = paths.join_remaps(renamed)
        except OSError as error:
            raise UserError(f"cannot send {error.filename}: {error.strerror}") from None
        return ad | changed | {"Iwd": self._name(home)}

    def _send(self, path: str) -> None:
        if path not in self._sent and not self._transaction.committed:
            self._transaction.upload(path, self._name(path))
            self._sent.add(path)

    def _send_project(self, folder: str) -> None:
        """What is left out of it never leaves this computer."""
        from gahp.projects import Project

        if folder in self._projects or self._transaction.committed:
            return
        self._projects.add(folder)
        for member in Project(folder).members:
            if member.size is not None:
                self._send(folder + member.name)
            elif (name := self._name(folder + member.name)) != ".":
                self._transaction.make_folder(name)

    def _name(self, path: str) -> str:
        inside = os.path.commonpath([self._base, path]) == self._base
        return os.path.relpath(path, self._base) if inside else f"{ELSEWHERE}{path}"


def _continued(ad: Mapping[str, Any], home: str) -> list[str]:
    """The files that its streams are added to. They come back whole."""
    streams = (ad.get(name) for name in ("Out", "Err") if ad.get("OpenMode") == "append")
    return [path for path in streams if isinstance(path, str) and os.path.isfile(_full(home, path))]


def _full(home: str, path: str) -> str:
    """After a link, `..` leads to the parent of its target."""
    head, climbs, tail = f"{os.path.join(home, path)}/".rpartition("/../")
    return os.path.normpath(os.path.join(os.path.realpath(head + climbs), tail) if climbs else tail)
