"""The command `software`: its file, and the submitter's variables that say how to reach package indexes."""

from __future__ import annotations

import contextlib
import functools
import os
import re

from classads.arguments import join_environment
from gridmanager.attributes import SOFTWARE, SOFTWARE_VARIABLES, Universe
from gridmanager.errors import shown
from gridmanager.jobs.locations import absolute

from . import values
from .job import Ad, JobCommands

INSTALLER_VARIABLE = re.compile(
    r"(UV|PIP|CONDA)_\w+|(?i:(https?|all|no)_proxy)|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|NETRC"
)
_KNOWN = re.compile(r".*\.(txt|in|ya?ml)|pyproject\.toml|uv\.lock|pylock(\.[^.]+)?\.toml", re.DOTALL)


def software(job: JobCommands) -> Ad:
    if not (path := job["software"]):
        return {}
    if not _KNOWN.fullmatch(os.path.basename(path)):
        if job.is_macro("software"):
            return {}
        kinds = "requirements.txt, pyproject.toml, uv.lock or environment.yml"
        raise job.error("software", f"{shown(path)} is no list of packages that is known; give {kinds}")
    if "$$(" in path:
        raise job.error("software", "it is locked at the submit, so it cannot use $$(…)")
    if job["universe"] == Universe.DATA or job["data_source"]:
        raise job.error("software", "a transfer runs no program; remove it")
    folder, name = os.path.split(absolute(job.directory, path))
    path = os.path.join(os.path.realpath(folder), name)
    return {SOFTWARE: path, SOFTWARE_VARIABLES: _variables(job, path)}


@functools.lru_cache(maxsize=16)
def _variables(job: JobCommands, path: str) -> str:
    """The installers' own, and those that the file and its like beside it name as ${NAME}."""
    named, folder = set[str](), os.path.dirname(path)
    with contextlib.suppress(OSError):
        beside = (name for name in os.listdir(folder) if re.fullmatch(r".*(require|constraint).*\.\w+", name))
        for name in (path, *beside):
            with contextlib.suppress(OSError), open(os.path.join(folder, name), errors="replace") as file:
                named.update(re.findall(r"\$\{(\w+)\}", file.read(1 << 20).replace("\0", "")))
    return join_environment(
        {
            name: value
            for name, value in job.environ.items()
            if (name in named or INSTALLER_VARIABLE.fullmatch(name)) and values.is_text(value)
        }
    )
