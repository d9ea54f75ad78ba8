"""Gives a submit command the environment that it would have if its user logged in and typed it.

That is how a hand-written job gets `module`. The login shell is run now and then, and not for each job.
"""

from __future__ import annotations

import asyncio
import os
import re
import secrets
import shlex
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from backends.dialects import DIALECTS
from backends.shell.connection import SiteConnection
from gahp.server import Failure

FRESH_SECONDS = 900
_PATIENCE = 45
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*", re.A)
_LEFT_ALONE = (
    *("_", "SHLVL", "PWD", "OLDPWD", "PS1", "PROMPT_COMMAND", "SSH_*", "GRID_*", "gm_*"),
    # Jobs must go to the scheduler that our other commands ask.
    *("SGE_*", "PBS_*", "LSF_*", "CONDOR_*", "_CONDOR_*"),
    *(pattern for dialect in DIALECTS.values() for pattern in dialect.job_variables),
)
# Any shell can run this line. A shell that is not interactive skips most of ~/.bashrc, and csh takes -l only
# alone. The answers go to files, because what a login script starts may keep a pipe open.
_DUMP = """bash -c 'declare -fx' >"$GRID_LOGIN/functions"; env -0 >"$GRID_LOGIN/variables" """
_CAPTURE = f"""GRID_LOGIN=$(mktemp -d) && export GRID_LOGIN && cd || exit
dump={shlex.quote(_DUMP)}
{{ "${{SHELL:-sh}}" -ilc "$dump" </dev/null
[ -s "$GRID_LOGIN/variables" ] || echo "$dump" | "${{SHELL:-sh}}" -l; }} >/dev/null 2>&1
env -0; echo "$1"; cat "$GRID_LOGIN/variables"; echo "$1"; cat "$GRID_LOGIN/functions"; echo "$1"
[ -z "$gm_plain" ] || printf %s "$SSH_CONNECTION"
rm -rf "$GRID_LOGIN" """


class LoginEnvironment:
    def __init__(self, connection: SiteConnection) -> None:
        self._connection = connection
        self._files: dict[str, bytes] = {}
        self._due = 0.0

    async def files(self) -> Mapping[str, bytes]:
        """For a submission's folder, where `around` reads them. Empty if the login shell tells nothing."""
        if (now := asyncio.get_running_loop().time()) >= self._due:
            mark = secrets.token_hex(12)
            try:
                reply = await self._connection.run(f"set -- {mark}; {_CAPTURE}", seconds=_PATIENCE)
            except Failure:
                if asyncio.get_running_loop().time() < now + _PATIENCE:
                    raise  # the link failed, and not a login script
            else:
                self._files = _files(*reply.output.split(f"{mark}\n".encode())[:4])
            self._due = now + FRESH_SECONDS
        return self._files

    @staticmethod
    def around(command: str) -> str:
        """The variables may hold secrets, so their file goes at once."""
        reading = "[ ! -e environment ] || { . ./environment; command -p rm environment; } 2>/dev/null"
        return f"{reading}\n{command}"


def _files(
    ours: bytes = b"", login: bytes = b"", functions: bytes = b"", bare: bytes = b""
) -> dict[str, bytes]:
    """Only the variables of a `bare` SSH session are replaced. Others come from a login or a `setup` line."""
    before, after = _variables(ours), _variables(login)
    if "PATH" in after:
        folders = [*after["PATH"].split(":"), *before.get("PATH", "").split(":")]
        after["PATH"] = ":".join(dict.fromkeys(filter(None, folders)))
    changed = {
        name: value
        for name, value in after.items()
        if (before.get(name) != value if bare else name not in before)
    }
    lines = [f"command export {name}={shlex.quote(value)}" for name, value in changed.items()]
    files = {}
    if functions.strip():
        lines += _PASS_FUNCTIONS
        theirs = shlex.quote((before | changed).get("BASH_ENV", ""))
        files["functions"] = functions + os.fsencode(f"[ ! -r {theirs} ] || . {theirs}\n")
    return files | {"environment": os.fsencode("\n".join([*lines, ""]))} if lines else {}


# dash drops exported functions from the environment, so bash is also told to read them as it starts. It
# expands BASH_ENV once, and a path may hold any character.
_PASS_FUNCTIONS = (
    "export GRID_FUNCTIONS=\"$PWD/functions\" BASH_ENV='$GRID_FUNCTIONS'",
    '[ -z "$BASH_VERSION" ] || { set +o posix; . ./functions; }',
)


def _variables(listing: bytes) -> dict[str, str]:
    pairs: Iterator[tuple[str, str]] = (
        entry.partition("=")[::2] for entry in os.fsdecode(listing).split("\0")
    )
    return {
        name: value
        for name, value in pairs
        if _IDENTIFIER.fullmatch(name) and not any(fnmatchcase(name, pattern) for pattern in _LEFT_ALONE)
    }
