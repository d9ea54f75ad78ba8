"""What starts `terminal` beside a job: the job's plan with a shell for its program, and the first line."""

from __future__ import annotations

import base64
import json
import os
import pkgutil
import zlib
from shlex import quote
from typing import Any, TypedDict, cast

from glidein.plan import Launch

BOOTSTRAP = (
    "import base64, json, sys, zlib; "
    "packed = base64.b64decode(sys.stdin.buffer.readline()); "
    "source, sys.argv[1:] = json.loads(zlib.decompress(packed).decode()); "
    "exec(source)"
)
"""For `python -I -c`. Nothing may follow `first_line` until the agent has answered."""


class Attach(TypedDict):
    """What the user asks for."""

    job: str
    term: str
    """The kind of their terminal. Empty if they want only ports."""
    size: tuple[int, int]
    interactive: bool
    """The job's program waits for the shell to end."""


def with_command(launch: Launch, command: str) -> Launch:
    """The same plan, with a line of `sh` in place of its program."""
    own: dict[str, Any] = {**launch, "program": "/bin/sh", "program_is_input": False, "argv": ["-c", command]}
    own.update(stdin=None, restart_code=None)
    for part, change in (("script", {"interpreter": ""}), ("container", {"entry_point": False})):
        if part in own:
            own[part] = {**own[part], **change}
    return cast(Launch, own)


def shell_plan(launch: Launch, wanted: Attach) -> Launch:
    """The shell reads no start-up file, which would change the job's environment, and writes no history."""
    command = (
        f"export TERM={quote(wanted['term'])} HISTFILE= PS1={quote(wanted['job'] + '$ ')}; unset ENV; "
        "command -v bash >/dev/null || exec sh -i; "
        f"PS1={quote(wanted['job'])}' \\h:\\W\\$ ' exec bash --norc -i"
    )
    own = with_command(launch, command)
    own.update({"stdin": "/dev/tty", "stdout": "/dev/tty", "stderr": None})
    own.pop("hooks", None)
    if "chirp" in own:
        own["chirp"] = ""
    return own


def first_line(wanted: Attach, run: str, work: str, script: str) -> bytes:
    """`script` is that of the `shell_plan`. It is no argument, as every user of a node can see those."""
    text = base64.b64encode(os.fsencode(script)).decode() if wanted["term"] else ""
    source = (pkgutil.get_data("glidein", "terminal.py") or b"").decode()
    settings = json.dumps({**wanted, "run": run, "work": work, "script": text})
    return base64.b64encode(zlib.compress(json.dumps([source, [settings]]).encode())) + b"\n"
