"""Grid Engine and its descendants. Sites name their own resources, so these are read from the cluster."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from defusedxml import ElementTree

from backends.dialects.base import NODE_NAME, Entry, PatternDialect, Phase, Request, Submission, node_groups
from gahp.dialects import JOB_VARIABLES

_MEMORY = ("m_mem_free", "h_rss", "mem_free", "virtual_free", "h_vmem")
_GPUS = ("gpu", "gpus", "ngpus", "gpu_card")
_WAITING = re.compile(r"(E?)[hR]*(qw|wq|q)")
# The list does not say why a job is in an error state, nor where one that bears another name came from. So
# those jobs alone get a second question. The numbers of the jobs that we follow come first.
_QUERY = r"""(
jobs=$(qstat -xml -s a -u "$(id -un)") || exit
printf '%s\n' "$jobs"
odd=$(printf '%s\n' NUMBERS "$jobs" | awk -F '[<>]' 'NF == 1 { followed[$1] }
    $2 == "JB_job_number" { job = $3 }
    $2 == "JB_name" && $3 !~ /^g[0-9a-f]+$/ && job in followed || $2 == "state" && $3 ~ /E/ {
        if (!seen[job]++) { printf "%s%s", comma, job; comma = "," } }')
[ -z "$odd" ] || qstat -j "$odd" | grep -E '^(job_number|error reason|sge_o_workdir)' || true
)"""
_DESCRIBE = r"""(
qstat -help 2>&1 | sed 's/^/version /; q'
queues=$(qstat -g c) || exit
printf '%s\n' "$queues" | sed 's/^/queue /'
qhost | sed 's/^/host /'
qconf -sc | sed 's/^/resource /'
qconf -sconf | grep '^max_aj_tasks'
for name in $(qconf -spl); do qconf -sp "$name" | grep -E '^(pe_name|allocation_rule|control_slaves)'; done
true
)"""


class GridEngine(PatternDialect):
    """An id is `JOB.TASK`: even a single job is an array."""

    name = "sge"
    keeps_backlog = True
    detect = "command -v qsub && command -v qconf && qstat -help 2>&1 | grep -e -xml"
    task_id = "$JOB_ID.$SGE_TASK_ID"
    task_number = "$SGE_TASK_ID"
    cancel_tasks = 'for gm_task; do shift; set -- "$@" "${JOB_ID:?}.$gm_task"; done; qdel "$@"'
    job_variables = JOB_VARIABLES[name]
    array = r"with more than \d+ tasks"
    busy = "jobs are allowed per|jobs per (user|cluster)"
    unsure = "commlib|qmaster|gdi request|timed? ?out|try again"
    invalid = "rejected|denied|unknown (resource|option)|invalid|no suitable queues"
    list_projects = "qconf -sprjl"
    # Sent at a soft limit (s_rt). At the hard one, the job is killed without a word.
    time_signal = "USR1"
    defaults: ClassVar[Mapping[str, Any]] = {
        "parallel_environment": "",
        "multi_node_environment": "",
        "memory_resource": "",
        "gpu_resource": "",
        "project_option": "-P",
    }

    @property
    def max_array(self) -> int:
        return min(int(self.facts.get("MaxArraySize") or 1000), 1000)

    def submit(self, submission: Submission) -> str:
        request = submission.request
        words = ["qsub", "-N", submission.name, "-r", "y", "-m", "n"]
        if request.cpus * request.nodes > 1 and "-pe" not in request.options:
            words += ["-pe", self._environment(request), str(request.cpus * request.nodes)]
        for resource in self._resources(request):
            words += ["-l", resource]
        if request.queue:
            words += ["-q", request.queue]
        if request.project:
            words += [self.settings["project_option"], request.project]
        words += [*request.options, "-terse", "-b", "n", "-S", "/bin/sh", "-j", "y"]
        # Grid Engine expands $HOME and its kin in a path, and passes paths on in a file of lines.
        words += (
            ["-o", "/dev/null"] if re.search(r"[$\n]", submission.folder) else ["-cwd", "-o", "$TASK_ID.log"]
        )
        return shlex.join([*words, "-t", f"1-{submission.count}", "script"])

    def dry_run(self, submission: Submission) -> str:
        """It succeeds on a submit host."""
        return "qconf -ss | sed 's/\\..*//' | grep -qixF \"$(uname -n | sed 's/\\..*//')\" && command -v qsub"

    def _environment(self, request: Request) -> str:
        setting = "parallel_environment" if request.nodes == 1 else "multi_node_environment"
        # An allocation rule is a fixed number of slots on each host, or $pe_slots for all on one.
        rules = {str(request.cpus), "$pe_slots"} if request.nodes == 1 else {str(request.cpus)}
        known = (item.split("=") for item in self.facts.get("ParallelEnvironments", ()))
        # Only one that controls its slaves lets a job start tasks on its other nodes.
        best = ["smp"] if request.nodes == 1 else self.facts.get("TightEnvironments", ())
        fitting = sorted((name not in best, name) for name, rule in known if rule in rules)
        if name := self.settings[setting] or (fitting and fitting[0][1]):
            return str(name)
        raise ValueError(
            f"no parallel environment is known to give {request.nodes} node(s) of {request.cpus} core(s); "
            f"set the site's {setting} to a name from `qconf -spl`"
        )

    def _resources(self, request: Request) -> Iterator[str]:
        if request.seconds:
            yield f"h_rt={request.seconds}"
        if request.memory_mb and "memory" not in request.worded:
            name = self.settings["memory_resource"] or self._consumable(_MEMORY) or "mem_free"
            yield f"{name}={math.ceil(request.memory_mb / self._shares(name, request))}M"
        if request.gpus and "gpus" not in request.worded:
            name = self.settings["gpu_resource"] or self._consumable(_GPUS) or "gpu"
            # Rounded down, or three thirds would come to more than one.
            yield f"{name}={request.gpus * 1000 // self._shares(name, request) / 1000:g}"
        for name, _, count in (resource.partition("=") for resource in request.resources):
            yield f"{name}={int(count) * 1000 // self._shares(name, request) / 1000:g}"
        if nodes := list(filter(NODE_NAME.fullmatch, request.only or request.avoid)):
            names = "|".join(f"{node}|{node}.*" for node in nodes)
            yield f"hostname={names}" if request.only else f"hostname=!({names})"

    def _consumable(self, names: Sequence[str]) -> str | None:
        consumables = [*self.facts.get("SlotResources", ()), *self.facts.get("JobResources", ())]
        return next((name for name in names if name in consumables), None)

    def _shares(self, resource: str, request: Request) -> int:
        """By how much Grid Engine multiplies a request on each node. Limits (h_, s_) count for each slot."""
        per_slot = resource in self.facts.get("SlotResources", ()) or resource.startswith(("h_", "s_"))
        return request.cpus if per_slot and resource not in self.facts.get("JobResources", ()) else 1

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        jobs = re.findall(r"^(?:Your job-array )?(\d+)\.\d+-\d+:\d+\b", output, re.M | re.A)
        return [f"{jobs[-1]}.{number}" for number in range(1, count + 1)] if jobs else None

    def query(self, ids: Collection[str]) -> str:
        numbers = sorted({number for id in ids if (number := id.partition(".")[0]).isdecimal()})
        return _QUERY.replace("NUMBERS", " ".join(numbers))

    def parse_query(self, output: str) -> list[Entry]:
        start, end = output.find("<job_info"), output.rfind("</job_info>") + len("</job_info>")
        try:
            listing = ElementTree.fromstring(output[max(start, 0) : end])
        except ElementTree.ParseError as error:
            raise ValueError(f"qstat printed no list of jobs: {error}") from None
        reasons = _error_reasons(output[end:])
        folders = dict(re.findall(r"^job_number: *(\d+)\s*^sge_o_workdir: *(.*)", output[end:], re.M))
        entries = {}
        for row in listing.iter("job_list"):
            job, name, state = (
                row.findtext(tag, "").strip() for tag in ("JB_job_number", "JB_name", "state")
            )
            if not re.fullmatch(r"\d{1,18}", job, re.A):
                continue
            waiting = _WAITING.fullmatch(state)
            phase = (Phase.STUCK if waiting[1] else Phase.PENDING) if waiting else Phase.RUNNING
            for task in self._tasks(row.findtext("tasks")):
                id = f"{job}.{task}" if task else job
                reason = reasons.get(id) or reasons.get(job, "") if phase is Phase.STUCK else ""
                entries[int(job), task] = Entry(id, name, phase, state, reason, origin=folders.get(job, ""))
        return [entries[key] for key in sorted(entries)]

    def _tasks(self, ranges: str | None) -> Iterator[int]:
        """Expand `1-7:2,9`, but not far into the user's other arrays, which may be huge. 0 is no array."""
        if ranges is None:
            yield 0
        for first, last, step in re.findall(r"(\d{1,9})(?:-(\d{1,9})(?::([1-9]\d{0,8}))?)?", ranges or ""):
            yield from range(int(first), min(int(last or first), 1000) + 1, int(step or 1))

    def cancel(self, ids: Sequence[str]) -> str:
        # qdel would take any other word as a job's name or a pattern.
        return shlex.join(["qdel", *(id for id in ids if re.fullmatch(r"\d+(\.\d+)?", id))])

    def describe(self) -> str:
        return _DESCRIBE

    def parse_describe(self, output: str) -> dict[str, Any]:
        find = partial(re.findall, string=output, flags=re.M | re.A)
        facts: dict[str, Any] = {}
        if version := find(r"^version \S+ (\d\S*)"):
            facts["BatchVersion"] = version[0]
        if size := find(r"^max_aj_tasks +(\d{1,9})"):
            facts["MaxArraySize"] = int(size[0])
        if queues := find(r"^queue (\S+) +\S+ +\d+ +\d+ +(\d{1,9}) +(\d{1,9}) "):
            facts["Queues"] = [name for name, _, _ in queues]
            facts["IdleCpus"] = sum(int(idle) for _, idle, _ in queues)
            facts["TotalCpus"] = sum(int(total) for _, _, total in queues)
        # Some versions put three columns of topology before the load.
        hosts = find(r"^host (\S+) +\S+ +(\d{1,9}) (?:.* )?(\d{1,9}\.\d+)([MGT])(?: +\S+){3} *$")
        sizes = {
            name: {"Cpus": int(cpus), "Memory": int(float(size) * 1024 ** "MGT".index(unit))}
            for name, cpus, size, unit in hosts
        }
        if sizes:
            facts |= {key: max(size[key] for size in sizes.values()) for key in ("Cpus", "Memory")}
        # One that is down has no sizes, and must still be known by name.
        facts |= node_groups(
            {name: sizes.get(name, {}) for name in find(r"^host (?!HOSTNAME |global )(\S+) ")}
        )
        resources = find(r"^resource (\w+)(?: +\S+){3} +(?:YES|FORCED) +(YES|JOB|HOST) ")
        facts["SlotResources"] = [name for name, consumed in resources if consumed == "YES"]
        facts["JobResources"] = [name for name, consumed in resources if consumed != "YES"]
        environments = find(r"^pe_name +([^\s=]+) *\nallocation_rule +([$\w]+)")
        facts["ParallelEnvironments"] = [f"{name}={rule}" for name, rule in environments]
        facts["TightEnvironments"] = find(r"^pe_name +([^\s=]+) *\n.*\ncontrol_slaves +TRUE")
        return facts


def _error_reasons(details: str) -> dict[str, str]:
    """The reason of each `JOB.TASK`, and under `JOB` the first reason of any of its tasks."""
    reasons: dict[str, str] = {}
    job = ""
    for line in details.splitlines():
        if line.startswith("job_number:"):
            job = line.partition(":")[2].strip()
        elif found := re.match(r"error reason +(\d+): +(?:\S+ \S+ \[\d+:\d+\]: )?(.*)", line):
            reasons[f"{job}.{found[1]}"] = found[2]
            reasons.setdefault(job, found[2])
    return reasons
