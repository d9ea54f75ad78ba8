"""One thing that `grid why` has to say, and the kinds of advice that may come with it."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from enum import Enum
from typing import NamedTuple

from gridmanager.jobs.job import JobId

_MENDED = "Once that is mended"
_EDIT = "edit JOBS WORDS"
_EDIT_AND_RELEASE = f"{_EDIT} && release JOBS"


class Form(NamedTuple):
    commands: str
    """Without `grid`. JOBS stands for the words that choose the jobs, and WORDS for the advice's own."""
    label: str
    """What it does, for a button."""
    when: str = "Next"


class Kind(Form, Enum):
    """Each kind has a test that follows it."""

    WAIT = Form("wait WORDS", "Wait")
    FOLLOW = Form("logs WORDS --follow", "Follow its output")
    LOGS = Form("logs WORDS", "Read its errors")
    WHY = Form("why WORDS", "See why")
    LOOK = Form("WORDS", "Look")
    LOG_IN = Form("site login WORDS", "Log in")
    TEST_SITE = Form("site test WORDS", "Test the site")
    START_GLIDEIN = Form("glidein start WORDS", "Start a glide-in")
    RENEW = Form("WORDS", "Renew the credential")
    FREE_SPOOL = Form("fetch WORDS --remove", "Fetch finished batches")
    RELEASE = Form("release JOBS", "Release")
    RELEASE_MENDED = Form("release JOBS", "Release", _MENDED)
    RETRY = Form("retry JOBS", "Run again")
    RETRY_MENDED = Form("retry JOBS", "Run again", _MENDED)
    RETRY_PAUSED = Form("retry JOBS --failed", "Run the batch again", _MENDED)
    RESUME_DAG = Form("retry JOBS", "Resume the DAG", _MENDED)
    RESCHEDULE = Form("reschedule JOBS", "Place afresh")
    FIT = Form(_EDIT, "Change the request")
    LOWER_LIMIT = Form(_EDIT, "Use less of the limit")
    OTHER_SITE = Form("edit JOBS --site WORDS", "Run elsewhere")
    MORE_MEMORY = Form(_EDIT_AND_RELEASE, "Release with more memory")
    MORE_TIME = Form(_EDIT_AND_RELEASE, "Release with more time")
    MORE_DISK = Form(_EDIT_AND_RELEASE, "Release with more disk")
    START_LATE = Form(_EDIT_AND_RELEASE, "Run all the same")
    MEND_REQUEST = Form(_EDIT_AND_RELEASE, "Change the request and release")

    @property
    def changes_jobs(self) -> bool:
        return "JOBS" in self.commands

    def words(self, *words: object) -> Advice:
        """Advice that changes no job."""
        return Advice(self, tuple(map(str, words)))

    def on(self, job: JobId, *words: str, where: str = "") -> Advice:
        """Advice for a job, which `for_group` widens to those like it."""
        return Advice(self, words, (str(job),), job, where)

    def on_batch(self, cluster: int) -> Advice:
        return Advice(self, jobs=(str(cluster),))


class Advice(NamedTuple):
    """Users paste it and the web page runs it, so text that a site sent enters it only after a check."""

    kind: Kind
    words: tuple[str, ...] = ()
    jobs: tuple[str, ...] = ()
    """The words that choose them."""
    example: JobId | None = None
    """Given while it is still for this job alone."""
    where: str = ""
    """If that job has no cause, being idle or queued: a constraint that holds for those like it."""
    size: int = 1
    """How many jobs it is for."""

    def commands(self) -> Iterator[list[str]]:
        """The arguments of each `grid` command, in order."""
        filling = {"JOBS": self.jobs, "WORDS": self.words}
        for command in self.kind.commands.split(" && "):
            yield [each for word in command.split() for each in filling.get(word, [word])]

    def __str__(self) -> str:
        return " && ".join(shlex.join(["grid", *arguments]) for arguments in self.commands())


class Finding(NamedTuple):
    text: str
    advice: Advice | None = None
    """Of several findings, that of the first is given."""
    then: Advice | None = None
    """What to do after that."""
