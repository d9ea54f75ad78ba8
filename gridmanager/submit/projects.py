"""The command `project_dir`: its attribute, and the look at the folder before any job is queued."""

from __future__ import annotations

import os
from collections import defaultdict
from typing import TYPE_CHECKING

from gridmanager.attributes import Universe
from gridmanager.errors import Invalid, amount, listed, plural, shown
from gridmanager.jobs.locations import absolute

from .job import Ad, JobCommands

if TYPE_CHECKING:
    from gahp.projects import Project, TooLarge

MOST_NOTES = 3
_MANY_FILES = 5000


def project(job: JobCommands) -> Ad:
    if not (folder := _folder(job)):
        return {}
    if job["remote_initialdir"]:
        raise job.error("project_dir", "'remote_initialdir' names another folder to run in; keep one of them")
    whether = job["should_transfer_files"]
    if whether == "NO" or (not whether and job["universe"] in Universe.BESIDE_THE_MANAGER):
        raise job.error("project_dir", "this job transfers no files; write 'should_transfer_files = YES'")
    return {"ProjectDir": folder}


def respelled(job: JobCommands, path: str) -> str:
    """The same absolute path or, if it reaches the project through a link, the real one."""
    if not (folder := _folder(job)) or (f"{path}/".startswith(f"{folder}/") and "/../" not in f"{path}/"):
        return path
    real = os.path.realpath(path)
    return real if f"{real}/".startswith(f"{folder}/") else path


def _folder(job: JobCommands) -> str | None:
    return os.path.realpath(absolute(job.directory, path)) if (path := job["project_dir"]) else None


def examine(folder: str) -> tuple[Project, str]:
    """What it holds, and a note that says so. Raises Invalid if it cannot be sent."""
    from gahp.projects import Project, TooLarge

    if "$$(" in folder:
        raise Invalid("it is copied at the submit, so it cannot use $$(…)")
    try:
        found = Project(folder)
    except TooLarge as error:
        raise Invalid(_too_large(error)) from None
    except OSError as error:
        mend = "; give the project a folder of its own" * (error.filename == folder and os.path.isdir(folder))
        raise Invalid(f"{shown(error.filename)}: {error.strerror}{mend}") from None
    return found, _note(folder, found)


def _too_large(error: TooLarge) -> str:
    parts = ", ".join(
        f"{part.name} ({plural(part.files, 'file')}, {amount(part.size)})" for part in error.parts[:3]
    )
    return (
        f"{shown(error.filename)} is too large to copy for each job: {error.strerror}. "
        f"Its largest parts{', as far as they were counted,' * error.has_too_many} are {parts}. "
        "Name what the jobs do not need in .gridignore, and each job's own data in transfer_input_files"
    )


def _note(folder: str, found: Project) -> str:
    from gahp.exclusions import Exclusion

    files = sum(member.size is not None for member in found.members)
    note = f"each job gets a copy of {folder}: {plural(files, 'file')}, {amount(found.size)}"
    if files > _MANY_FILES:
        note += "; jobs start sooner if .gridignore names those that they do not need"
    names = defaultdict(list)
    for name, reason in sorted(found.left_out.items(), key=lambda item: (item[0].count("/"), item[0])):
        names[reason].append(name)
    groups = [f"{listed(names[reason], 3)} ({reason})" for reason in Exclusion if reason in names]
    return f"{note}. Left out: {'; '.join(groups)}" if groups else note
