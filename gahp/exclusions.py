"""The rules for what is left out of a project."""

from __future__ import annotations

import codecs
import errno
import os
import re
from collections.abc import Collection
from enum import StrEnum
from typing import TYPE_CHECKING

from glidein.outputs import CACHES

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = ".gridignore"


class Exclusion(StrEnum):
    """In the order in which a user hears of them."""

    SECRET = "secret"
    UNREADABLE = "unreadable"
    BAD_LINK = "a link that leads nowhere, or to a folder above it"
    SPECIAL = "neither a file nor a folder"
    IGNORED = f"in {IGNORE_FILE}"
    ENVIRONMENT = "installed software"
    VERSION_CONTROL = "version control"
    STATE = "the manager's state"
    EARLIER_RUN = "from earlier runs"


_SECRETS = """
.env .envrc .renviron .netrc .pgpass .my.cnf .pypirc .npmrc .git-credentials .s3cfg .vault-token
.ssh .gnupg .globus .aws .azure .kube .docker id_rsa id_dsa id_ecdsa id_ed25519
kaggle.json credentials.json secrets.toml
"""
_BY_NAME = {
    **dict.fromkeys(_SECRETS.split(), Exclusion.SECRET),
    **dict.fromkeys((".git", ".hg", ".svn", ".bzr", ".jj"), Exclusion.VERSION_CONTROL),
    **dict.fromkeys(("node_modules", ".pixi", ".tox", ".nox", ".direnv"), Exclusion.ENVIRONMENT),
}
_BY_MEMBER = {
    "pyvenv.cfg": Exclusion.ENVIRONMENT,
    "conda-meta": Exclusion.ENVIRONMENT,
    "manager.lock": Exclusion.STATE,
}
_SECRET_NAME = re.compile(r"\.env\.(?!example$|sample$|template$).+|.+\.(p12|pfx|keytab)|(x509up|bt)_u\d+")
_KEY_NAME = re.compile(r"[^.]*|.*\.(pem|key|ppk|jwt)|.*token.*|.*(key|secret|credential|account).*\.json")
"""Only these are opened. The name alone says too little: `.key` is also the input of some simulations."""
_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY-----(\r?\n|\\n)[\w+/-]{9}"
    rb"|\APuTTY-User-Key|\AeyJ[\w-]+\.eyJ[\w-]+\.[\w-]+\s*\Z"
)
_KEY_SIZES = range(64, 32 << 10)
_EARLIER_RUN = re.compile(r"/(slurm-\d[\d_.]*\.(job-[\d.-]+\.)?(out|err)|unfinished/\d+\.\d+(-\d+)?)\Z")
_TRANSIENT = frozenset((*CACHES, ".ipynb_checkpoints", ".DS_Store"))


class IgnoreRules:
    """The ignore files that apply in one folder. As with git, the nearest that names a path decides."""

    def __init__(self, files: tuple[tuple[str, GitIgnoreSpec], ...] = ()) -> None:
        self._files = files

    def within(self, path: str, name: str, children: Collection[str]) -> IgnoreRules:
        """The rules for a folder that lies at `name` in the project. Raises OSError."""
        if IGNORE_FILE not in children:
            return self
        return IgnoreRules(((name, _read(f"{path}/{IGNORE_FILE}")), *self._files))

    def exclusion(self, name: str, is_folder: bool) -> Exclusion | None:
        for folder, patterns in self._files:
            if (
                ignored := patterns.check_file(name[len(folder) + 1 :] + "/" * is_folder).include
            ) is not None:
                return Exclusion.IGNORED if ignored else None
        return Exclusion.EARLIER_RUN if _EARLIER_RUN.search(name) else None


class SpoolRules(IgnoreRules):
    """For a remote user's copy of a project. Their client has applied the patterns, which may be slow."""

    def within(self, path: str, name: str, children: Collection[str]) -> IgnoreRules:
        return self

    def exclusion(self, name: str, is_folder: bool) -> Exclusion | None:
        return Exclusion.IGNORED if name == "/_elsewhere" else None  # their files from outside it


def is_transient(name: str) -> bool:
    """Caches and our own working files, which are left out with no word."""
    return name in _TRANSIENT or name.startswith(".grid-")


def of_name(name: str) -> Exclusion | None:
    return _BY_NAME.get(name := name.lower()) or (Exclusion.SECRET if _SECRET_NAME.fullmatch(name) else None)


def of_contents(children: Collection[str]) -> Exclusion | None:
    """An environment or a manager's state is known by what it holds, whatever it is called."""
    return next((reason for name, reason in _BY_MEMBER.items() if name in children), None)


def of_link(path: str) -> Exclusion | None:
    """Another name does not make a secret travel."""
    real, folder = os.path.realpath(path), os.path.realpath(os.path.dirname(path))
    if holds_home(real) or (common := os.path.commonpath([real, folder])) == real:
        return Exclusion.BAD_LINK
    reasons = map(of_name, os.path.relpath(real, common).split("/"))
    return Exclusion.SECRET if Exclusion.SECRET in reasons else None


def holds_home(folder: str) -> bool:
    home = os.path.realpath(os.path.expanduser("~"))
    return os.path.commonpath([home, real := os.path.realpath(folder)]) == real


def holds_secret(path: str, size: int) -> bool:
    """Whether it is a private key or a bearer token. Raises OSError."""
    if size not in _KEY_SIZES or not _KEY_NAME.fullmatch(os.path.basename(path).lower().lstrip(".")):
        return False
    with open(path, "rb") as file:
        return bool(_KEY.search(file.read(size)))


def _read(path: str) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec  # which only such projects need

    with open(path, "rb") as file:
        data = file.read()
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # as PowerShell writes it
    try:
        text = data.decode("utf-16") if is_wide else os.fsdecode(data.removeprefix(codecs.BOM_UTF8))
        return GitIgnoreSpec.from_lines(text.splitlines())
    except (ValueError, re.error) as error:
        raise OSError(errno.EINVAL, str(error), path) from None
