"""An HTCondor pool with a shared file system, through the commands on its access point."""

from __future__ import annotations

import json
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, ClassVar

from backends.dialects.base import (
    NODE_NAME,
    Ending,
    Entry,
    PatternDialect,
    Phase,
    Request,
    Submission,
    capacity,
)
from gahp.dialects import JOB_VARIABLES

STATES = {
    "1": ("Idle", Phase.PENDING),
    "2": ("Running", Phase.RUNNING),
    # A removed job is listed until its processes are gone.
    "3": ("Removed", Phase.RUNNING),
    "4": ("Completed", Phase.ENDED),
    "5": ("Held", Phase.STUCK),
    "6": ("TransferringOutput", Phase.RUNNING),
    "7": ("Suspended", Phase.RUNNING),
}
# Values of HoldReasonCode.
HELD_ON_PURPOSE = {"1", "15"}
HELD_AT_LIMIT = {"34": Ending.MEMORY_LIMIT, "46": Ending.TIME_LIMIT, "47": Ending.TIME_LIMIT}
_ATTRIBUTES = "ClusterId,ProcId,JobStatus,JobBatchName,Iwd,HoldReason,HoldReasonCode"
_MACHINE_NAMES = ("TARGET.Machine", 'split(TARGET.Machine, ".")[0]')
# A submit description expands macros in every value, and has no way to quote them.
_PLAIN = re.compile(r"[\w.@:/+-]+( [\w.@:/+-]+)*", re.A)


class HTCondor(PatternDialect):
    """An id is `CLUSTER.PROC`. A task's log is its event log."""

    name = "condor"
    detect = "command -v condor_submit && command -v condor_q"
    task_id = "$GRID_TASK_ID"
    task_number = "$GRID_TASK_NUMBER"
    # The other _CONDOR_ variables are configuration.
    job_variables = JOB_VARIABLES[name]
    array = "MAX_JOBS_PER_SUBMISSION"
    busy = "MAX_JOBS_(PER_OWNER|SUBMITTED)"
    unsure = "(find|locate) (the )?address|failed to connect|timed? ?out|CEDAR|SECMAN"
    invalid = "parse error|failed to parse|on line|invalid|not a valid|submit requirement|usage:"
    endings = (
        ("(?i)over (cgroup )?memory limit|out.of.memory", Ending.MEMORY_LIMIT),
        ("PeriodicRemove expression .*EnteredCurrentStatus", Ending.TIME_LIMIT),
        (r"exceeded allowed \w+ duration", Ending.TIME_LIMIT),
        ("Job was aborted", Ending.CANCELLED),  # removing a running job logs an eviction too
        ("Job was evicted", Ending.EVICTED),
    )
    defaults: ClassVar[Mapping[str, Any]] = {
        "queue_attribute": "",
        "project_attribute": "",
        "time_attribute": "",
    }

    def submit(self, submission: Submission) -> str:
        if "$$(" in submission.folder or "\n" in submission.folder:
            raise ValueError(
                "HTCondor cannot use a folder with `$$(` or a line break; change the site's workdir"
            )
        lines = [
            "universe = vanilla",
            "executable = /bin/sh",
            "arguments = script",
            "transfer_executable = false",
            "should_transfer_files = NO",
            "notification = never",
            f"batch_name = {submission.name}",
            "task_number = $(ProcId) + 1",
            "log = $INT(task_number).log",
            # A job has not even these unless it asks.
            "getenv = HOME, LOGNAME, PATH, USER",
            'environment = "GRID_TASK_ID=$(ClusterId).$(ProcId) GRID_TASK_NUMBER=$INT(task_number)"',
            *self.requests(submission.request),
            f"queue {submission.count}",
        ]
        command = ["condor_submit", "-terse", *submission.request.options, "-"]
        return f"printf '%s\\n' {shlex.join(lines)} | {shlex.join(command)}"

    def requests(self, request: Request) -> Iterator[str]:
        if request.nodes > 1:
            raise ValueError("an HTCondor site runs a job on one node; send the job to another site")
        yield f"request_cpus = {request.cpus}"
        if request.memory_mb:
            yield f"request_memory = {request.memory_mb}"
        if request.gpus:
            yield f"request_gpus = {request.gpus}"
        if request.seconds:
            yield f"periodic_remove = JobStatus == 2 && time() - EnteredCurrentStatus > {request.seconds}"
            if attribute := self.settings["time_attribute"]:
                yield f"MY.{_plain(attribute)} = {request.seconds}"
        if request.queue:
            if not (attribute := self.settings["queue_attribute"]):
                raise ValueError(
                    "HTCondor has no queues; remove batch_queue, or set the site's queue_attribute to the "
                    "job attribute that this pool uses instead"
                )
            yield f'MY.{_plain(attribute)} = "{_plain(request.queue)}"'
        if request.project:
            attribute, project = self.settings["project_attribute"], _plain(request.project)
            yield f'MY.{_plain(attribute)} = "{project}"' if attribute else f"accounting_group = {project}"
        for name, _, count in (resource.partition("=") for resource in request.resources):
            yield f"request_{_plain(name)} = {_plain(count)}"
        if names := list(filter(NODE_NAME.fullmatch, request.only or request.avoid)):
            tests = (f'stringListIMember({form}, "{",".join(names)}")' for form in _MACHINE_NAMES)
            yield f"requirements = {'' if request.only else '!'}({' || '.join(tests)})"

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        clusters = re.findall(r"^(\d+)\.0 - \d+\.\d+\s*$", output, re.M | re.A)
        return [f"{clusters[-1]}.{proc}" for proc in range(count)] if clusters else None

    def query(self, ids: Collection[str]) -> str:
        return f'condor_q "$(id -un)" -json -attributes {_ATTRIBUTES}'

    def parse_query(self, output: str) -> list[Entry]:
        try:
            # With no jobs, condor_q prints nothing.
            ads = json.loads(output.strip() or "[]")
        except (ValueError, RecursionError):
            ads = None
        if not isinstance(ads, list):
            raise ValueError(f"condor_q printed no list of jobs: {output.strip()[:200]}")
        entries = {}
        for ad in ads:
            match ad:
                case {"ClusterId": int(cluster), "ProcId": int(proc)}:
                    entries[cluster, proc] = _entry(f"{cluster}.{proc}", ad)
        return [entries[key] for key in sorted(entries)]

    def cancel(self, ids: Sequence[str]) -> str:
        # condor_rm would take any other word as a user's name.
        return shlex.join(["condor_rm", *(id for id in ids if re.fullmatch(r"\d+\.\d+", id))])

    def describe(self) -> str:
        # What a partitionable slot has left is idle; the slots cut from it add nothing.
        slots = "-constraint 'DynamicSlot =!= true' -af Machine State 'int(Cpus)' 'int(TotalCpus)'"
        return f"condor_version && condor_status {slots} 'int(TotalMemory)' 'int(TotalGpus ?: 0)'"

    def parse_describe(self, output: str) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if version := re.search(r"\$CondorVersion: (\S+)", output):
            facts["BatchVersion"] = version[1]
        slots = re.findall(r"^(\S+) (\w+) (\d{1,9}) (\d{1,9}) (\d{1,12}) (\d{1,9}) *$", output, re.M | re.A)
        idle: Counter[str] = Counter()
        machines = {}
        for name, state, cpus, total, memory, gpus in slots:
            idle[name] += int(cpus) if state == "Unclaimed" else 0
            machines[name] = (int(total), idle[name], int(memory), int(gpus))
        return facts | capacity(machines)


def _plain(text: str) -> str:
    if not _PLAIN.fullmatch(text):
        raise ValueError(f"{text!r} cannot be sent to HTCondor; use only letters, digits and . @ : / + - _")
    return text


def _entry(id: str, ad: Mapping[str, object]) -> Entry:
    status, name, folder = str(ad.get("JobStatus")), str(ad.get("JobBatchName", "")), str(ad.get("Iwd"))
    state, phase = STATES.get(status, (status, Phase.RUNNING))
    if phase is not Phase.STUCK:
        return Entry(id, name, phase, state, origin=folder)
    code = str(ad.get("HoldReasonCode"))
    phase = Phase.PENDING if code in HELD_ON_PURPOSE else phase
    return Entry(id, name, phase, state, str(ad.get("HoldReason", "")), HELD_AT_LIMIT.get(code), folder)
