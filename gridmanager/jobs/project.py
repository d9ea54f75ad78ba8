"""Where the files of a job with a `project_dir` lie in its sandbox, whose top is the project's copy."""

from __future__ import annotations

import os
import posixpath
from typing import NamedTuple

from gridmanager.client.paths import ELSEWHERE
from gridmanager.jobs.job import Job

ATTRIBUTE = "ProjectDir"
PROGRAM_FOLDER, STDIN_FOLDER = ".grid-program", ".grid-stdin"
"""They hold a program and a standard input that are not the project's, and so keep them from its names."""


class ProjectLayout(NamedTuple):
    folder: str
    """The project on this computer."""
    initialdir: str
    is_spooled: bool = False
    """It is a remote user's, who has sent only what is not left out."""

    @classmethod
    def of(cls, job: Job) -> ProjectLayout | None:
        if not (folder := job.text(ATTRIBUTE)):
            return None
        return cls(
            os.path.normpath(os.path.join(job.text("Iwd"), folder)),
            job.text("Iwd"),
            bool(job.cluster.remote_user),
        )

    @property
    def start(self) -> str:
        """The folder of the sandbox in which the job starts. Empty for its top."""
        return "" if (name := self.name_of(".")) in (None, ".") else name

    def name_of(self, path: str) -> str | None:
        """The place in the sandbox of a path of the submit file. None if that is outside the project."""
        name = os.path.relpath(os.path.join(self.initialdir, path), self.folder)
        return None if name.partition("/")[0] in ("..", ELSEWHERE * self.is_spooled) else name

    def from_top(self, name: str) -> str:
        """The path in the sandbox for one that starts where the job does."""
        return posixpath.normpath(posixpath.join(self.start, name))

    def from_start(self, name: str) -> str:
        return posixpath.relpath(f"/{name}", f"/{self.start}")


def from_top(job: Job, name: str) -> str:
    """The same for any job."""
    return project.from_top(name) if (project := ProjectLayout.of(job)) else name
