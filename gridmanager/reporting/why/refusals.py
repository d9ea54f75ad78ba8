"""The change to a job's request after which a scheduler that refused it should take it."""

from __future__ import annotations

import difflib
import re
import shlex
from collections.abc import Iterator

from gridmanager.client.quoting import unexpanded
from gridmanager.jobs import growth
from gridmanager.jobs.job import Job
from gridmanager.manager import Manager
from gridmanager.sites.ceilings import ceilings
from gridmanager.sites.driver import Driver

_REQUEST = (
    *("AssignedSite", "BatchQueue", "BatchProject", "BatchRuntime", "BatchExtraSubmitArgs"),
    *("RequestCpus", "RequestMemory", "RequestGPUs"),
)
_NAME = re.compile(r"\w[\w.@-]*", re.A)
_ACCOUNT = re.compile(r"invalid account|(bad|unknown) project|project \S+ does not exist", re.I)
_OPTIONS = {
    "feature": ("--constraint", "-C", "--prefer"),
    "qos": ("--qos", "-q"),
    "reservation": ("--reservation",),
    "license": ("--licenses", "-L"),
    "account": ("--account", "-A"),
    "partition": ("--partition", "-p"),
    "generic resource": ("--gres",),
    "node name": ("--nodelist", "-w", "--exclude", "-x"),
}
"""What Slurm calls invalid, and the options of `sbatch` that ask for it."""


class RequestMends:
    """For jobs that were refused in the same words. Those that ask for the same are worked out once."""

    def __init__(self, manager: Manager) -> None:
        self._sites = manager.sites
        self._known: dict[str, tuple[str, ...]] = {}

    def of(self, job: Job) -> tuple[str, ...]:
        """KEY=VALUE words for `grid edit`. None if neither the site's facts nor its words tell the fault."""
        if (request := repr([job.value(name) for name in _REQUEST])) not in self._known:
            driver = self._sites.find(job.text("AssignedSite"))
            self._known[request] = (*_by_facts(job, driver), *_by_message(job, driver)) if driver else ()
        return self._known[request]


def _by_facts(job: Job, driver: Driver) -> Iterator[str]:
    listed, wanted = driver.facts.get("Queues", []), driver.config.names.queues(job.text("BatchQueue"))
    if listed and wanted and not set(wanted) <= {*listed, *driver.facts.get("HiddenQueues", ())}:
        nearest = difflib.get_close_matches(wanted[0], list(filter(_NAME.fullmatch, listed)), 1)
        yield f"batch_queue={''.join(nearest)}"
        job = job.overlaid({"BatchQueue": "".join(nearest)})
    most = ceilings(job, [driver])
    for resource in (growth.MEMORY, growth.TIME):
        if job.number(resource.request) > (limit := getattr(most, resource.name)):
            yield f"{resource.command}={resource.written(limit)}"
    for name in ("Cpus", "GPUs"):
        there = driver.ad.evaluate(name)
        if isinstance(there, int) and job.number(f"Request{name}") > there:
            yield f"request_{name.lower()}={there}"


def _by_message(job: Job, driver: Driver) -> Iterator[str]:
    said = job.text("HoldReason")
    if job.text("BatchProject") and _ACCOUNT.search(said):
        yield "batch_project="
    invalid = {
        option
        for what, options in (_OPTIONS.items() if driver.batch == "slurm" else ())
        if re.search(rf"invalid {what}|{what} is invalid", said, re.I)
        for option in options
    }
    invalid.update(re.findall(r"(?:unrecognized|unknown) option \W?(-[\w-]+)", said, re.I))
    options = _options(job.text("BatchExtraSubmitArgs"))
    kept = [words for words in options if not {words[0].partition("=")[0], words[0][:2]} & invalid]
    if kept != options:
        rest = unexpanded(shlex.join(word for words in kept for word in words))
        yield f"batch_extra_submit_args={rest}"


def _options(text: str) -> list[list[str]]:
    """Each with the words that follow it."""
    options: list[list[str]] = []
    try:
        for word in shlex.split(text):
            if word.startswith("-") or not options:
                options.append([])
            options[-1].append(word)
    except ValueError:
        return []
    return options
