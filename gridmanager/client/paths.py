"""The files that a job names where it is submitted. The manager reads ads by the same rules."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gridmanager import attributes

CREDENTIALS = attributes.paths(attributes.CREDENTIAL)
READ = attributes.paths(attributes.READ, attributes.CREDENTIAL)
WRITTEN = attributes.paths(attributes.WRITTEN)
NOTHING = ("", "/dev/null")
ELSEWHERE = "_elsewhere"
"""In a spool it stands for the root, for the files that are outside the folder that the spool stands for."""

_REMAP_TOKEN = re.compile(r"\\[;=\\]|[^;=\\]+|.")
SENT_IF = {"Cmd": "TransferExecutable", "In": "TransferIn", "ContainerImage": "TransferContainer"}


def split_list(text: str) -> list[str]:
    """Split a file list such as TransferInput. Only commas and line ends separate: names may have spaces."""
    return [name for part in text.replace("\n", ",").split(",") if (name := part.strip())]


def split_remaps(text: str) -> dict[str, str]:
    """Split TransferOutputRemaps, `name = new name; ...`. Raises ValueError for a malformed entry."""
    remaps: dict[str, str] = {}
    sides: list[list[str]] = [[]]
    for token in [*_REMAP_TOKEN.findall(text), ";"]:
        if token == ";":
            names = ["".join(side).strip() for side in sides]
            if len(names) == 2 and all(names):
                remaps.setdefault(*names)
            elif names != [""]:
                entry = "=".join(map("".join, sides)).strip()
                raise ValueError(f"{entry!r} is not of the form 'name = new name'")
            sides = [[]]
        elif token == "=" and len(sides) == 1:
            sides.append([])
        else:
            sides[-1].append(token[-1] if token[0] == "\\" else token)
    return remaps


def join_remaps(remaps: Mapping[str, str]) -> str:
    return ";".join("=".join(re.sub(r"[;=\\]", r"\\\g<0>", side) for side in pair) for pair in remaps.items())


def is_url(path: str) -> bool:
    return "://" in path


def sandbox_name(path: str, keep_path: bool) -> str:
    """The name that an input gets, unless it is remapped. `.` spills a folder's contents into the sandbox."""
    name = os.path.normpath(path)
    if keep_path and name.split("/")[0] not in ("", ".."):
        return name
    return "." if path.endswith("/") or os.path.basename(name) == ".." else os.path.basename(name)


def paths_in(name: str, text: str) -> list[str]:
    """The paths in the value of one attribute."""
    if name == "TransferOutputRemaps":
        paths = list(split_remaps(text).values())
    else:
        paths = split_list(text) if name == "TransferInput" else [text]
    return [path for path in paths if path not in NOTHING]


def with_paths(name: str, text: str, change: Callable[[str], str]) -> str:
    """The value of one attribute, with each of its paths changed."""

    def changed(path: str) -> str:
        return path if path in NOTHING else change(path)

    if name == "TransferOutputRemaps":
        return join_remaps({source: changed(target) for source, target in split_remaps(text).items()})
    return ",".join(map(changed, split_list(text))) if name == "TransferInput" else changed(text)


def is_here(name: str, ad: Mapping[str, Any]) -> bool:
    """Whether the attribute names files on the submitting side, rather than at the site."""
    return isinstance(ad.get(name), str) and ad.get(SENT_IF.get(name, "")) is not False


def inputs(ad: Mapping[str, Any]) -> Iterator[str]:
    """The files and folders that must be there before the job can start, as the ad writes them."""
    for name in READ:
        if is_here(name, ad):
            yield from (path for path in paths_in(name, ad[name]) if not is_url(path))
