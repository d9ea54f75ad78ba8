"""What a site is told of a job, so that it can start, retry and pause it while the manager is away."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from gahp.messages import StoreBudget
from glidein.plan import Launch
from glidein.terms import Terms
from gridmanager.jobs import limits, policy
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.launch import TRIES, checkpointing, launch_for

PAUSE_AFTER = 10
"""Failures, with no success, that pause a batch. A job's PauseAfterFailures overrides it; 0 means never."""
MOST_RETRIES = 10
"""So many are made at a site before the job comes home."""
_POLICY = ("OnExitRemove", "OnExitHold", "JobMaxRetries", "JobSuccessExitCode")
_OF_AN_EXIT = {"exitcode", "exitbysignal", "exitsignal", "numjobcompletions", *map(str.lower, _POLICY)}
_OF_A_RUN = re.compile(
    r"\b(\w*RemoteHost|Remote\w+(Time|Cpu)|AssignedSite|NumJob\w+"
    r"|Exit(Code|Signal|BySignal)|(Memory|Disk)Usage)\b",
    re.IGNORECASE,
)


class ExitRules(NamedTuple):
    success: int
    is_decisive: bool = False
    """A run that exits with that code completes the job."""
    retries: int = 0
    final: tuple[int, ...] = ()


def add_terms(
    launch: Launch,
    job: Job,
    site_limits: Mapping[str, int],
    budget: StoreBudget,
    nodes_submit: bool | None,
    is_followed: bool,
) -> None:
    """`site_limits` count each of the site's jobs once. What the placement decided is in its attempt.

    If more jobs may follow it by way of the backlog, it finds out whether the site's nodes can submit.
    """
    placed = job.attempt.terms or {} if job.attempt else {}
    rules, shares = exit_rules(job), placed.get("shares", {})
    own = [(each.name, each.amount, shares.get(each.name, each.amount)) for each in limits.throttles(job)]
    retries = rules.retries if placed.get("retries") else 0
    terms = launch["terms"] = Terms(
        waits=bool(placed.get("waits")),
        priority=int(job.number("JobPrio")),
        limits=[*((name, 1, most) for name, most in site_limits.items()), *own],
        parents=placed.get("parents", ()),
        batch=f"{job.id.cluster}.{job.number('NumRetries'):.0f}",
        pause=placed.get("pause", 0),
        success=rules.success,
        retries=retries,
        final=rules.final if retries else (),
        untried=nodes_submit is None and bool(retries or is_followed),
    )
    if "heritage" in placed:
        terms["heritage"] = placed["heritage"]
        launch["inputs"] = [item for item in launch["inputs"] if item["source"] not in placed["unmade"]]
    if terms["waits"]:
        terms["budget"] = (budget["size"], budget["files"])
    if retries and job.text(TRIES):
        later = (launch_for(_at_try(job, number), "") for number in range(1, retries + 1))
        terms["tries"] = [{"argv": each["argv"], "env": each["env"]} for each in later]


def _at_try(job: Job, number: int) -> Job:
    return job.overlaid({"NumJobCompletions": job.number("NumJobCompletions") + number})


def exit_rules(job: Job) -> ExitRules:
    """As much of its policy as follows from its exit code alone."""
    given = {name: job.own.get(name, job.cluster.folded.get(name.lower())) for name in _POLICY}
    rules = _exit_rules(json.dumps(given), int(job.number("NumJobCompletions")))
    # A retry at home starts with no checkpoint, and after the last run's lines have been added.
    keeps_something = rules.retries and (checkpointing(job) or job.text("OpenMode").upper() == "APPEND")
    is_alike = not (keeps_something or (rules.retries and _reads_its_last_run(job)))
    return rules if is_alike else rules._replace(retries=0)


def _reads_its_last_run(job: Job) -> bool:
    """If so, a retry may be another request, as with `requirements = Machine =!= LastRemoteHost`."""
    attributes = {**job.cluster.attributes, **job.own}
    others = (value for name, value in attributes.items() if not name.startswith(("OnExit", "Periodic")))
    return any(isinstance(value, str) and _OF_A_RUN.search(value) for value in others)


@functools.lru_cache(maxsize=256)
def _exit_rules(given: str, completions: int) -> ExitRules:
    attributes = {name: value for name, value in json.loads(given).items() if value is not None}
    job = Job(JobId(0, 0), Cluster(0, attributes), State.RUNNING, {})
    success = int(job.number("JobSuccessExitCode"))
    expressions = filter(None, map(job.ad.lookup, attributes))
    if not all(_OF_AN_EXIT.issuperset(expression.references()) for expression in expressions):
        return ExitRules(success)

    def outcome(code: int, runs: int) -> object:
        ending = {"ExitCode": code, "ExitBySignal": False, "NumJobCompletions": completions + runs}
        return policy.on_exit(job.overlaid(ending))

    runs = range(1, min(int(job.number("JobMaxRetries")) - completions, MOST_RETRIES) + 1)
    is_decisive = all(outcome(success, run) is State.COMPLETED for run in (1, *(run + 1 for run in runs)))
    final = [
        code
        for code in range(129)
        if code != success and any(outcome(code, n) is not State.IDLE for n in runs)
    ]
    return ExitRules(success, is_decisive, len(runs), tuple(final))
