"""Explains an error that came of running in a copy of a project, from the end of the job's streams.

A job that succeeded is read too, since a script usually goes on after one of its commands has failed.
"""

from __future__ import annotations

import contextlib
import glob
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from gahp.exclusions import IGNORE_FILE, Exclusion
from gahp.inputs import LARGE
from gahp.projects import exclusion_of
from glidein.files import read_range
from gridmanager.jobs.job import Job
from gridmanager.jobs.launch import private_names
from gridmanager.jobs.project import ProjectLayout
from gridmanager.sandbox.sent import SentInputs
from gridmanager.sandbox.streams import tail

_MOST_NAMES = 200
_MISSING = re.compile(
    r"no such file|not found|not exist|no module named|(not|n't|unable to|failed to) (open|find|read|load)",
    re.I,
)
_DENIED = re.compile(r"permission denied|cannot be opened", re.I)
_NOT_INSTALLED = re.compile(r"No module named '(\w+)|: (\w[\w.+-]*): (?:command )?not found")
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_WORDS = re.compile(rf"[^\s{_QUOTES}:,;()<>\[\]=]+")
_QUOTED = re.compile(rf"[{_QUOTES}]([^{_QUOTES}]+)[{_QUOTES}]|: ([^:{_QUOTES}]+)(?=: |$)")


def hint_for(job: Job, streams: Iterable[Path | bytes], sent: SentInputs) -> str:
    """Empty unless an error names a file that was left out, or one that was read-only. It blocks."""
    if (project := ProjectLayout.of(job)) is None:
        return ""
    lines = [line for stream in streams for line in reversed(tail(stream).splitlines())]
    missing = [] if project.is_spooled else list(filter(_MISSING.search, lines))
    for name in (*_names(missing, project), *_installed(missing, project)):
        with contextlib.suppress(OSError):
            is_here = os.path.lexists(f"{project.folder}/{name}")
            if is_here and not sent.member(name) and (found := exclusion_of(project.folder, name)):
                return _left_out(project, name, *found)
    for name in _names(filter(_DENIED.search, lines), project):
        is_private = any(f"{name}/".startswith(f"{own}/") for own in private_names(job))
        member = sent.member(name)
        if (
            member
            and (member.size or 0) > LARGE
            and member.mode & 0o200
            and not (is_private or _is_program(project, name))
        ):
            return (
                f"it may have tried to write {name}, which is so large that jobs share it read-only; add "
                f"`transfer_input_files = {project.from_start(name)}` for a copy of its own, or name it in "
                f"{IGNORE_FILE} if the job makes it anew"
            )
    return ""


def _left_out(project: ProjectLayout, name: str, left: str, reason: Exclusion) -> str:
    path = os.path.relpath(f"{project.folder}/{name}", project.initialdir)
    mend = {
        Exclusion.ENVIRONMENT: "that works only on this computer, so name what the job needs with `software`",
        Exclusion.UNREADABLE: "mend that, then `grid retry`",
        Exclusion.BAD_LINK: "mend that, then `grid retry`",
        Exclusion.SPECIAL: "it cannot be sent",
    }.get(reason, f"to send it, add `transfer_input_files = {path}`")
    what = "which" if left == name else f"and {left}"
    return f"it looked for {name}, {what} was left out of its project ({reason}); {mend}"


def _installed(lines: list[str], project: ProjectLayout) -> Iterator[str]:
    """Where a folder at the project's top has the last module or command that was not found."""
    for found in itertools.islice(filter(None, map(_NOT_INSTALLED.search, lines)), 1):
        place = f"lib/python*/site-packages/{found[1]}" if found[1] else f"bin/{found[2]}"
        yield from glob.glob(f"*/{place}", root_dir=project.folder, include_hidden=True)


def _is_program(project: ProjectLayout, name: str) -> bool:
    """One that lacks its x bit gives the same error as a write does."""
    with contextlib.suppress(OSError):
        return os.path.isfile(path := f"{project.folder}/{name}") and read_range(path, 0, 4) == b"\x7fELF"
    return False


def _names(lines: Iterable[str], project: ProjectLayout) -> list[str]:
    """The paths in the project that these lines may mean. They are untrusted, and none leads out of it."""
    names = (name for line in lines for name in _meanings(line, project))
    inside = (name for name in names if name.partition("/")[0] not in ("", ".", ".."))
    return list(dict.fromkeys(inside))[:_MOST_NAMES]


def _meanings(line: str, project: ProjectLayout) -> Iterator[str]:
    for word in (*map("".join, _QUOTED.findall(line)), *_WORDS.findall(line)):
        if word.startswith(
            "/"
        ):  # a sandbox is `work`, below a folder that is named after its start or attempt
            yield from map(
                os.path.normpath, re.findall(r"/(?:run\.\d+|[0-9a-f]{16,})(?:/_)*/work/(.+)", word)
            )
        elif "No module named" in line:
            yield from (project.from_top(word.replace(".", "/") + ending) for ending in (".py", ""))
        else:
            yield from (project.from_top(word), project.from_top(word.rstrip(".")), os.path.normpath(word))
