"""Saves what a job writes above its sandbox, such as `../../results`, by moving it in among its outputs.

A sandbox lies at the bottom of as many empty folders as the plan's `depth` says, so a relative path that
names a place at home stays within them. `backends/runner/above.sh` does the same for the wrapper.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Sequence

LEVEL = "_"
"""The name of each of those folders in the one that holds it."""
FOLDER = re.compile(r"\.grid-above-([1-9]\d{0,3})(?=/|$)", re.ASCII)
"""Where the sandbox has what was so many levels up. At home it has another name, and so is no job's input."""


def parents(top: str, depth: int) -> list[str]:
    """The sandbox's, the nearest first."""
    return [top + f"/{LEVEL}" * levels for levels in reversed(range(depth))]


def take(parents: Sequence[str], work: str) -> list[str]:
    """Returns the job's names for what could not be moved."""
    left = []
    for level, (parent, inner) in enumerate(zip(parents, (work, *parents)), 1):
        names = _move(parent, f"{work}/.grid-above-{level}", but=os.path.basename(inner))
        left += ["../" * level + name for name in names]
    return left


def put_back(parents: Sequence[str], work: str) -> None:
    """For a program that goes on from a checkpoint."""
    for level, parent in enumerate(parents, 1):
        _move(folder := f"{work}/.grid-above-{level}", parent)
        with contextlib.suppress(OSError):
            os.rmdir(folder)


def _move(source: str, target: str, but: str = "") -> list[str]:
    names, left = [], []
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(source) if name != but]
    for name in names:
        try:
            if stat.S_ISDIR(mode := os.lstat(path := f"{source}/{name}").st_mode):
                os.chmod(path, mode | stat.S_IWUSR)  # which moving a folder needs
            os.makedirs(target, exist_ok=True)
            os.rename(path, f"{target}/{name}")
        except OSError:
            left.append(name)
    return left
