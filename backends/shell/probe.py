"""Finds out what a site is, as attributes for its ad."""

from __future__ import annotations

import re
import shlex
from typing import Any

from backends.dialects import DIALECTS
from backends.dialects.base import Dialect
from backends.dialects.process import Processes
from backends.shell.connection import SiteConnection
from backends.shell.requests import ShellProfile
from gahp.server import Failure
from glidein.container import RUNTIMES
from glidein.status import summary
from glidein.system import distribution, glibc

_TOOLS = ("tar", "find", "head", "tail", "xargs", "dd")
_PYTHON = (
    "import sys, zlib, ssl; sys.version_info >= (3, 9) or sys.exit(1); "
    'print("python %d.%d" % sys.version_info[:2], sys.executable)'
)
_PYTHONS = "python3 python3.13 python3.12 python3.11 python3.10 python3.9 python"
_MACHINE = f"""
for tool in {" ".join(_TOOLS)}; do command -v $tool >/dev/null || echo "lacks $tool"; done
echo "system $(uname -sm)"
echo "node $(uname -n)"
echo "user $(id -un)"
getconf GNU_LIBC_VERSION 2>/dev/null
for tool in {" ".join(RUNTIMES)}; do ! command -v $tool >/dev/null || echo "runs containers"; done
cat /etc/os-release 2>/dev/null; echo
for python; do
    case $python in "~/"*) python=$HOME/${{python#??}} ;; esac
    "$python" -Ic '{_PYTHON}' 2>/dev/null </dev/null && break
done
"""


def profile_for(dialect: type[Dialect] | None, setup: str | None) -> ShellProfile:
    schedulers = [known for known in DIALECTS.values() if known is not Processes]
    works = dialect.detect if dialect else " || ".join(f"({known.detect})" for known in schedulers)
    dropped = "|".join(pattern for known in schedulers for pattern in known.job_variables)
    kept = "|".join(name for known in schedulers for name in known.kept_variables)
    return ShellProfile(works, setup, f"gm_forget '{dropped}' '{kept}'")


async def find_dialect(connection: SiteConnection) -> type[Dialect]:
    tests = (f"({dialect.detect}) >/dev/null 2>&1 && echo {name}" for name, dialect in DIALECTS.items())
    found = (await connection.run("; ".join(tests))).text.split()
    return next((dialect for name, dialect in DIALECTS.items() if name in found), Processes)


async def describe_machine(connection: SiteConnection, dialect: Dialect, named: str | None) -> dict[str, Any]:
    """Raises Failure, with advice, if jobs cannot run there. `named` is the user's choice of Python."""
    if (await connection.run(dialect.detect)).status != 0:
        said = summary(connection.greeting)
        raise Failure(
            f"the commands of {dialect.name} are not on PATH, even in a login shell; give the site a `setup` "
            "line such as `module load ...`" + (f". The login shell said: {said}" if said else "")
        )
    text = (await connection.run(f"set -- {shlex.quote(named) if named else _PYTHONS}{_MACHINE}")).text
    if lacking := re.findall(r"^lacks (\w+)$", text, re.M):
        raise Failure(f"the host lacks the programs {', '.join(lacking)}")
    facts: dict[str, Any] = {"BatchSystem": dialect.name, "HasFileTransfer": True, **distribution(text)}
    facts |= glibc(text)
    facts["HasSingularity"] = facts["HasContainer"] = "runs containers" in text.splitlines()
    if dialect.name == Processes.name and (node := re.search(r"^node ([\w.-]+)$", text, re.M | re.A)):
        facts["Machine"] = node[1]
    if user := re.search(r"^user (\w[\w.@-]*)$", text, re.M | re.A):
        facts["LoginName"] = user[1]
    if system := re.search(r"^system (\w+) (\w+)$", text, re.M | re.A):
        facts["OpSys"] = {"Darwin": "MACOS"}.get(system[1], system[1].upper())
        facts["Arch"] = {"x86_64": "X86_64"}.get(system[2], system[2])
    if python := re.search(r"^python (\d+\.\d+) (/.+)$", text, re.M):
        facts["PythonVersion"], facts["Python"] = python.groups()
    return facts


async def describe_folder(connection: SiteConnection, word: str) -> dict[str, Any]:
    """`word` is shell text for the queue's folder, which may not exist yet."""
    nearest = f'folder={word}; until [ -d "$folder" ]; do folder=$(dirname "$folder"); done'
    text = (await connection.run(f'{nearest}; df -Pk "$folder"')).text
    return {"Disk": int(free[1])} if (free := re.search(r" (\d{1,18}) +\d+% ", text)) else {}


async def check_execution(connection: SiteConnection, word: str) -> None:
    """Raises Failure if programs cannot run from the queue's folder, which is where jobs' are put."""
    trial = "f=tmp/trial.$$; echo '#!/bin/sh' >$f && chmod u+x $f && { ./$f || df -P .; }; rm -f $f"
    if mount := re.search(
        r" \d+% +(/.*)$", (await connection.run(f"cd {word} && {{ {trial}; }}")).text, re.M
    ):
        raise Failure(
            f"no program can run in its workdir, because {summary(mount[1])} is mounted noexec; "
            "choose a `workdir` on another file system"
        )


async def describe_scheduler(connection: SiteConnection, dialect: Dialect) -> dict[str, Any]:
    reply = await connection.run(dialect.describe(), seconds=120)
    dialect.facts = dialect.parse_describe(reply.checked(f"ask {dialect.name} for its queues").text)
    return dict(dialect.facts) | ({"HasBacklog": True} if dialect.keeps_backlog else {})
