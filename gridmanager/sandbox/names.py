"""The names that no site's output may take."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path

from gridmanager.sandbox import protected

_SETTINGS = """
.git .gitconfig .hg .svn .bzr .jj .husky .pre-commit-config.yaml .github .gitlab-ci.yml
.ssh .gnupg .globus .aws .netrc .env .envrc .direnv .vscode .idea .devcontainer .dir-locals.el .exrc .vimrc
.profile .bashrc .bash_profile .bash_login .bash_logout .zshrc .zshenv .zprofile .cshrc .tcshrc .login
.gdbinit .lldbinit .pdbrc .rprofile .renviron .npmrc .yarnrc.yml .cargo .latexmkrc
"""
_ANYWHERE = frozenset(_SETTINGS.split())
"""Shells, editors and other tools run what these hold, without being asked to."""
_IN_USER_HOME = ("bin", "library")


class ReservedNames:
    """The places where a site's file would be run or obeyed, and so where only its user may put one."""

    def __init__(self, own: Iterable[Path], listing: str, state: Path) -> None:
        """`own` has the job's program, submit file and the like, and `listing` those of its workflow."""
        real = functools.cache(os.path.realpath)
        paths = {os.path.join(real(path.parent), path.name) for path in (*own, state)}
        paths |= {real(path) for path in paths if path.endswith("/..") or os.path.islink(path)}
        self._own = [(path.casefold(), path) for path in paths]
        self._names = {os.path.basename(folded) for folded, _ in self._own}
        self._listing = listing

    def covers(self, folder: Path, name: str, is_folder: bool) -> bool:
        """`folder` is a real path. Letter case is ignored wherever a disk could ignore it."""
        folded = name.casefold()
        if folded in _ANYWHERE or folded.startswith(".grid-"):
            return True
        if (name.startswith(".") or folded in _IN_USER_HOME) and _is_same(folder, os.path.expanduser("~")):
            return True
        if is_folder and os.path.exists(f"{folder}/{name}/pyvenv.cfg"):
            return True
        if folded in self._names:
            path = str(folder / name)
            if any(alike == path.casefold() and _is_same(own, path) for alike, own in self._own):
                return True
        return bool(self._listing) and protected.covers(self._listing, folder / name)


def in_real_folder(path: Path) -> Path:
    """The path with every link in it resolved, but for its last part."""
    return Path(os.path.realpath(path.parent), path.name)


def _is_same(one: str | Path, other: str | Path) -> bool:
    return one == other or (os.path.exists(one) and os.path.exists(other) and os.path.samefile(one, other))
