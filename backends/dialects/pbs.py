"""PBS Professional, OpenPBS and Torque. Only plain `qstat -f` is read: tables cut ids, and JSON breaks."""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from backends.dialects.base import Ending, Entry, PatternDialect, Phase, Request, Submission, capacity
from gahp.dialects import JOB_VARIABLES

_PENDING = {"Q", "H", "W", "T"}
_ENDED = {"C", "F", "X"}
_HOPELESS = re.compile("Can Never Run|too many failed attempts", re.I)
# The two families give the same negative exit statuses different meanings.
_PRO_ENDINGS = {
    **dict.fromkeys(("-26", "-27"), Ending.MEMORY_LIMIT),
    **dict.fromkeys(("-28", "-29"), Ending.TIME_LIMIT),
}
_TORQUE_ENDINGS = {"-10": Ending.MEMORY_LIMIT, "-11": Ending.TIME_LIMIT, "-12": Ending.TIME_LIMIT}
# `qstat -u` makes PBS Professional print a table. A job may end between qselect and qstat.
_PRO_LIST = r"""
set -f
ids=$(qselect -u "$(id -un)") || exit
[ -n "$ids" ] || exit 0
{ errors=$(qstat -f -t $ids 2>&1 >&3); } 3>&1 && exit
[ -n "$errors" ] && ! printf '%s\n' "$errors" | grep -Ev 'Unknown Job Id|Job has finished' >&2
"""
_TORQUE_LIST = 'qstat -f -t -u "$(id -un)"'
# A job's record takes kilobytes, nearly all of no use here. A line that starts with a tab continues a value.
_KEPT = "Job_Name|job_state|comment|[Ee]xit_status|Output_Path|Submit_arguments|submit_args"
_TRIM = rf"awk '!/^\t/ {{ keep = /^Job Id:|^ +({_KEPT}) = / }} keep'"
_DESCRIBE = (
    "qstat --version 2>&1 && qstat -B -f && qstat -Q -f | grep '^Queue:' && { pbsnodes -a | "
    r"grep -E '^[^[:space:]]|^ +(state|np|gpus|jobs|status|resources_a[a-z]*\.(ncpus|mem|ngpus)) = '; true; }"
)


class Pbs(PatternDialect):
    """An id is `JOB` or `JOB[TASK]`, without the server's name, which commands spell in different ways."""

    name = "pbs"
    keeps_backlog = True
    detect = (
        "command -v qsub && command -v qselect && qstat --version 2>&1 | grep -Ei '^(pbs_)?version *[=:]'"
    )
    task_id = "${PBS_JOBID%%.*}"
    task_number = "${PBS_ARRAY_INDEX:-${PBS_ARRAYID:-1}}"
    job_variables = JOB_VARIABLES[name]
    array = "exceeds server or queue size|array (size )?too large|not allow job arrays|arrays are not allowed"
    closed = "queue is (not enabled|currently not available)"
    busy = "maximum number of jobs|would exceed"
    unsure = (
        "cannot connect|connection (refused|reset|table full)|timed? ?out|end of file|communication|protocol|"
        "server.* shut|too busy|server.* busy|invalid credential|pbs_iff|trqauthd|temporarily unavailable|"
        "internal error"
    )
    invalid = (
        "unknown (queue|resource)|no default queue|access to queue is denied|illegal|invalid|usage:|"
        "(violates|exceeds) queue|rejected by all possible destinations|does not allow"
    )
    used_memory = r"job killed: mem (\d{1,15}) ?([kmgt]?)b? exceeded"
    endings = (
        ("PBS: job killed: p?v?mem |Cgroup mem(sw)? limit exceeded", Ending.MEMORY_LIMIT),
        ("PBS: job killed: (walltime|cput) ", Ending.TIME_LIMIT),
    )
    defaults: ClassVar[Mapping[str, Any]] = {"flavour": "", "project_option": "-A", "gpu_resource": "ngpus"}

    @property
    def _torque(self) -> bool:
        flavour = str(self.settings["flavour"] or self.facts.get("PbsFlavour", "pro")).lower()
        return flavour == "torque"

    def submit(self, submission: Submission) -> str:
        request, count = submission.request, submission.count
        words = ["qsub", "-N", submission.name, "-r", "y", "-m", "n"]
        if self._torque and request.worded:
            request = _without_select(request)
        for resource in self._resources(request):
            if "cores" in request.worded and not resource.startswith("walltime="):
                continue
            # The user's own way of asking should win.
            if not any(re.search(rf"(^|-l|,){resource.split('=')[0]}=", word) for word in request.options):
                words += ["-l", resource]
            elif resource.startswith(("select=", "nodes=")) and (request.only or request.resources):
                raise ValueError(
                    "a -l select or -l nodes of your own would replace the job's nodes and custom resources; "
                    "remove one or the other"
                )
        if request.queue:
            if "@" in request.queue:
                raise ValueError(
                    f"the queue {request.queue} is on another server; add that server as a site of its own, "
                    "with `export PBS_DEFAULT=SERVER` as its setup"
                )
            words += ["-q", request.queue]
        if request.project:
            words += [self.settings["project_option"], request.project]
        words += [*request.options, "-S", "/bin/sh", "-j", "oe"]
        if count > 1:
            words += ["-t" if self._torque else "-J", f"1-{count}"]
        prelude = ""
        if not re.fullmatch(r"[\w./@+-]+", submission.folder, re.A):
            # The log is copied home by scp, or after wordexp, and either reads its path as shell text.
            log = "/dev/null"
        elif count == 1:
            log = "1.log"
        elif self._torque:
            # Torque appends -N to the name.
            log = "log"
            prelude = f"n=0; while [ $((n += 1)) -le {count} ]; do ln -sf log-$n $n.log; done; "
        else:
            log = "^array_index^.log"
        return prelude + shlex.join([*words, "-o", log, "script"])

    def _resources(self, request: Request) -> Iterator[str]:
        if self._torque:
            if request.resources:
                raise ValueError("Torque has no custom resources; ask for them in batch_extra_submit_args")
            each = f":ppn={request.cpus}" + f":gpus={request.gpus}" * bool(request.gpus)
            yield "nodes=" + "+".join(f"{nodes}{each}" for nodes in request.only or [request.nodes])
            if request.memory_mb:
                yield f"mem={request.memory_mb * request.nodes}mb"
        else:
            chunk = {
                "ncpus": request.cpus,
                "mem": request.memory_mb and f"{request.memory_mb}mb",
                self.settings["gpu_resource"]: request.gpus,
            }
            each = "".join(f":{key}={n}" for key, n in chunk.items() if n)
            each += "".join(f":{resource}" for resource in request.resources)
            chunks = [f"1:vnode={name}" for name in request.only] or [str(request.nodes)]
            yield "select=" + "+".join(start + each for start in chunks)
            if request.nodes > 1:
                yield "place=scatter"
        if seconds := request.seconds:
            yield f"walltime={seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}"

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        if not (jobs := re.findall(r"^(\d+)(?:\[\])?(?:\.[\w.-]+)?\s*$", output, re.M | re.A)):
            return None
        return [jobs[-1]] if count == 1 else [f"{jobs[-1]}[{number}]" for number in range(1, count + 1)]

    def query(self, ids: Collection[str]) -> str:
        listing = _TORQUE_LIST if self._torque else _PRO_LIST
        return f"(jobs=$({listing}) && printf '%s\\n' \"$jobs\" | {_TRIM})"

    def parse_query(self, output: str) -> list[Entry]:
        before, *records = re.split(r"^Job Id: *", output.replace("\n\t", ""), flags=re.M)
        if before.strip() and not records:
            raise ValueError(f"qstat printed no list of jobs: {before.strip()[:200]}")
        endings = _TORQUE_ENDINGS if self._torque else _PRO_ENDINGS
        arrays, entries = {}, {}
        for record in records:
            if not (id := re.match(r"(\d{1,18})(\[(\d{0,9})\])?", record, re.A)):
                continue
            job = _attributes(record)
            if id[2] == "[]":
                arrays[id[1]] = job
                continue
            name, state = job.get("job_name", ""), job.get("job_state", "")
            reason = ""
            if state in _PENDING:
                # A task that has not started has no comment of its own.
                reason = job.get("comment") or arrays.get(id[1], {}).get("comment", "")
                phase = Phase.STUCK if _HOPELESS.search(reason) else Phase.PENDING
            else:
                phase = Phase.ENDED if state in _ENDED else Phase.RUNNING
            ending = endings.get(job.get("exit_status", "")) if phase is Phase.ENDED else None
            name = name.removesuffix(f"-{id[3]}") if id[3] else name
            origin = " ".join(job.get(key, "") for key in ("output_path", "submit_arguments", "submit_args"))
            entries[int(id[1]), int(id[3] or 0)] = Entry(id[0], name, phase, state, reason, ending, origin)
        return [entries[key] for key in sorted(entries)]

    def cancel(self, ids: Sequence[str]) -> str:
        # To Torque, the word "all" is every job.
        return shlex.join(["qdel", *(id for id in ids if re.fullmatch(r"\d+(\[\d+\])?", id))])

    def describe(self) -> str:
        return _DESCRIBE

    def parse_describe(self, output: str) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if version := re.search(r"^(pbs_)?version *[=:] *(\S+)", output, re.M | re.I):
            facts |= {"BatchVersion": version[2], "PbsFlavour": "pro" if version[1] else "torque"}
        if queues := re.findall(r"^Queue: (\S+)", output, re.M):
            facts["Queues"] = queues
        if default := re.search(r"^ +default_queue = (\S+)", output, re.M):
            facts["DefaultQueue"] = default[1]
        records = {
            text.partition("\n")[0].strip(): _attributes(text) for text in re.split(r"\n(?=\S)", output)
        }
        return facts | capacity(
            {name: _resources_of(node) for name, node in records.items() if "state" in node}
        )


def _attributes(record: str) -> dict[str, str]:
    return {name.lower(): value.strip() for name, value in re.findall(r"^ +(\S+) = (.*)", record, re.M)}


def _resources_of(node: Mapping[str, str]) -> tuple[int, int, int, int]:
    """A node's cores, idle cores, MiB and GPUs, under the names of either family."""

    def number(*names: str) -> int:
        values = (node.get(name, "") for name in names)
        return next((int(value) for value in values if re.fullmatch(r"\d{1,9}", value)), 0)

    cpus, busy = number("resources_available.ncpus", "np"), number("resources_assigned.ncpus")
    if "np" in node:
        # Torque lists the cores of each job: 0-3,5/17.server,4/18.server
        cores = re.findall(r"(?:^|,) *(\d{1,9})(?:-(\d{1,9}))?(?=[,/])", node.get("jobs", ""))
        busy = sum(int(last or first) - int(first) + 1 for first, last in cores)
    amount = node.get("resources_available.mem") or node.get("status", "").partition("physmem=")[2]
    size = re.match(r"(\d{1,18})([kmgt])b", amount.lower())
    memory = int(size[1]) * 1024 ** "kmgt".index(size[2]) // 1024 if size else 0
    idle = max(cpus - busy, 0) if node["state"] == "free" else 0
    return cpus, idle, memory, number("resources_available.ngpus", "gpus")


def _without_select(request: Request) -> Request:
    """Torque does not know PBS Professional's way to ask, so a script's plain chunk is replaced by ours."""
    for place, word in enumerate(request.options):
        if (
            re.fullmatch(r"select=1(:(ncpus|mem|ngpus|mpiprocs|ompthreads)=\w+)*", word)
            and request.options[place - 1] == "-l"
        ):
            return replace(
                request, worded=(), options=request.options[: place - 1] + request.options[place + 1 :]
            )
    return request
