"""Saves what a job wrote beside its sandbox, such as `../results`, by moving it in among its outputs.

`backends/runner/above.sh` does the same for the wrapper.
"""

from __future__ import annotations

import contextlib
import os
import stat
from collections.abc import Container

FOLDER = ".grid-above"
"""Where it is put in the sandbox. At home it has another name, so no job gets this one as an input."""
IN_CONTAINER = ".grid-parent"
"""The folder, in a plan's private one, that a container has for the sandbox's parent."""


def take(parent: str, work: str, ours: Container[str]) -> list[str]:
    """Take all in `parent` but the paths that are `ours`. Returns the names of what could not be moved."""
    names, left = [], []
    with contextlib.suppress(OSError):
        names = [name for name in os.listdir(parent) if name != os.path.basename(work)]
    for name in names:
        if (path := f"{parent}/{name}") in ours:
            continue
        try:
            if stat.S_ISDIR(mode := os.lstat(path).st_mode):
                os.chmod(path, mode | stat.S_IWUSR)  # which moving a folder needs
            os.makedirs(f"{work}/{FOLDER}", exist_ok=True)
            os.rename(path, f"{work}/{FOLDER}/{name}")
        except OSError:
            left.append(f"../{name}")
    return left
