"""The intermediate files of a job that works in the user's folders. It gets those that it names."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator

from classads import to_json
from classads.arguments import split_arguments
from gridmanager.attributes import Universe
from gridmanager.client.paths import split_list
from gridmanager.jobs import intermediates, launch
from gridmanager.jobs.job import Attributes, Job
from gridmanager.sandbox.overlay import Overlay

_SHELL_WORD = re.compile(r"""[^\s=<>|;&'"(),]+""")


def named_by(jobs: Iterable[Job], files: Overlay) -> Attributes:
    """For these jobs' ads. It blocks."""
    if not files.has_intermediates:
        return {}
    here = (job for job in jobs if not launch.transfers(job) or job.number("JobUniverse") == Universe.DATA)
    paths = {os.path.join(job.text("Iwd"), word) for job in here for word in _words(job) if word}
    references = sorted({one for path in paths if "\0" not in path for one in files.kept_in(path)})
    return {intermediates.NAMED: to_json(references)} if references else {}


def _words(job: Job) -> Iterator[str]:
    yield from (job.text("Cmd"), job.text("In"), *split_list(job.text("TransferInput")))
    with contextlib.suppress(ValueError):  # which its launch reports
        for argument in split_arguments(job.text("Arguments")):
            yield from (argument, *_SHELL_WORD.findall(argument))
