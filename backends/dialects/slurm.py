"""Slurm. It needs no accounting: `squeue` and the job's own log are the only evidence used."""

from __future__ import annotations

import itertools
import math
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

from backends.dialects.base import (
    Ending,
    Entry,
    PatternDialect,
    Phase,
    Refusal,
    Request,
    Submission,
    capacity,
)
from gahp.dialects import JOB_VARIABLES

_PENDING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "EXPEDITING"}
_PENDING |= {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
_ENDED: dict[str, Ending | None] = {
    "COMPLETED": None,
    "FAILED": None,
    "CANCELLED": Ending.CANCELLED,
    "TIMEOUT": Ending.TIME_LIMIT,
    "DEADLINE": Ending.TIME_LIMIT,
    "OUT_OF_MEMORY": Ending.MEMORY_LIMIT,
    "PREEMPTED": Ending.EVICTED,
    "NODE_FAIL": Ending.EVICTED,
    "BOOT_FAIL": Ending.EVICTED,
}
# Slurm accepts these requests and then leaves them pending for ever. InvalidAccount is not among them:
# sbatch refuses a wrong account, and a controller without accounting can show it for jobs that then run.
_HOPELESS = re.compile(
    r"Partition(Time|Node)Limit|PartitionConfig|InvalidQOS|(QOS|Account)NotAllowed|BadConstraints"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+|MaxMemPerLimit|DependencyNeverSatisfied"
    r"|JobHoldMaxRequeue"
)
# Held through a node's fault, so the same request may well run.
_BAD_LAUNCH = re.compile("launch.failed.requeued.held")
# One message serves all of a site's policies. The line before it names the one that was broken.
_POLICY = re.compile(r"error: ((?:QOS|Assoc|Max)[A-Z]\w+)\s*$", re.M)
# These would make other tasks than ours, make none, or keep sbatch from returning.
_OURS = re.compile(r"--(array|wrap|wait|test-only)(=.*)?|-a.*|-W", re.S)
_EXCLUDE = re.compile(r"(?:^|\0)(?:--exclude[=\0]|-x\0?)([^\0]+)")
_ID = re.compile(r"^(?:(\d+)(?:;([\w.-]+))?|Submitted batch job (\d+)(?: on cluster ([\w.-]+))?)\s*$", re.M)
_ROW = re.compile(r"^gm\|(\d+(?:_\d+)?)\|([^|]*)\|([^|]*)\|(.*?)(?:\|from\|(.*))?$")


class Slurm(PatternDialect):
    """An id is `JOB` or `JOB_TASK`, and then `;CLUSTER` if the job went to another cluster."""

    name = "slurm"
    detect = "command -v sbatch && command -v squeue"
    task_id = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    task_number = "${SLURM_ARRAY_TASK_ID:-1}"
    # The SQUEUE_ and SCANCEL_ variables would filter what we see and cancel.
    job_variables = JOB_VARIABLES[name]
    kept_variables = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
    busy = (
        "job submit limit, user's size|temporarily unable to accept|job queue full|MaxJobCount"
        "|submissions disabled|creation temporarily disabled"
    )
    unsure = (
        "timed out|unable to contact|connect failure|connection (refused|reset)|temporarily unavailable"
        "|zero bytes|communication|standby mode|authentication|munge|try again|unexpected m(essage|issing)"
        "|message (send|receive) failure|rate limit|quiesce|header lengths|error writing script"
        "|not connected|broken pipe|insane message"
    )
    endings = (
        ("(?i)oom.kill|exceeded (job |virtual )?memory limit", Ending.MEMORY_LIMIT),
        ("DUE TO TIME LIMIT", Ending.TIME_LIMIT),
        ("DUE TO (PREEMPTION|NODE FAILURE|JOB REQUEUE)", Ending.EVICTED),
        (r"\*\*\* JOB .* CANCELLED AT", Ending.CANCELLED),
    )

    @property
    def max_array(self) -> int:
        # Task numbers must stay below MaxArraySize, and ours start at 1.
        return max(min(int(self.facts.get("MaxArraySize", 1001)) - 1, 1000), 1)

    def submit(self, submission: Submission) -> str:
        request = submission.request
        if option := next(filter(_OURS.fullmatch, request.options), None):
            raise ValueError(f"sbatch cannot be given {option}; remove it from batch_extra_submit_args")
        wanted = {
            "nodes": request.nodes,
            "ntasks-per-node": 1 if request.nodes > 1 else None,
            "cpus-per-task": request.cpus,
            "mem": request.memory_mb and f"{request.memory_mb}M",
            "gres": ",".join([f"gpu={request.gpus}"] * bool(request.gpus) + [*request.resources]).replace(
                "=", ":"
            ),
            "time": request.seconds and math.ceil(request.seconds / 60),
            "partition": request.queue,
            "account": request.project,
        }
        # sbatch refuses two ways of asking for memory, and the user's own way should win.
        if any(option.startswith("--mem-per-") for option in request.options):
            del wanted["mem"]
        array = submission.count > 1
        log = submission.folder.replace("%", "%%") + ("/%a.log" if array else "/1.log")
        if "\\" in log:  # Slurm drops a backslash, and then expands nothing
            log = "/dev/null"
        words = ["sbatch", f"--job-name={submission.name}"]
        words += [f"--{option}={value}" for option, value in wanted.items() if value]
        words += [*request.options, *self._nodes(request)]
        words += ["--parsable", f"--output={log}", f"--error={log}", "--open-mode=truncate"]
        words += [f"--array=1-{submission.count}"] * array
        return shlex.join([*words, f"{submission.folder}/script"])  # --chdir would move a relative one

    def _nodes(self, request: Request) -> list[str]:
        """sbatch heeds the last --exclude, so ours repeats the user's. --nodelist means all that it names."""
        known = (name for group in self.facts.get("NodeGroups", ()) for name in group["Names"].split(","))
        theirs = _EXCLUDE.findall("\0".join(request.options))
        if len(request.only) == request.nodes:
            return [f"--nodelist={_host_list(request.only)}"]
        others = sorted(set(known).difference(request.only)) if request.only else request.avoid
        return [f"--exclude={','.join([*theirs, _host_list(others)])}"] if others else []

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        if not (found := _ID.findall(output)):
            return None
        job, cluster = found[-1][0] or found[-1][2], found[-1][1] or found[-1][3]
        suffix = f";{cluster}" if cluster else ""
        return [job + suffix] if count == 1 else [f"{job}_{n}{suffix}" for n in range(1, count + 1)]

    def refusal(self, output: str) -> Refusal:
        if policy := _POLICY.search(output):
            return Refusal.BUSY if "Submit" in policy[1] else Refusal.INVALID
        return super().refusal(output)

    def query(self, ids: Collection[str]) -> str:
        squeue = 'squeue --noheader --all --array --states=all --sort=i -u "$(id -un)"'
        squeue += " -o 'gm|%i|%T|%r|%j|from|%o'"
        commands = [squeue]
        for cluster in sorted({name for id in ids if (name := id.partition(";")[2])}):
            commands.append(f"echo {shlex.quote(f'on|{cluster}')} && {squeue} -M {shlex.quote(cluster)}")
        return " && ".join(commands)

    def parse_query(self, output: str) -> list[Entry]:
        entries, suffix = [], ""
        for line in output.splitlines():
            if line.startswith("on|"):
                suffix = ";" + line[3:]
            elif row := _ROW.match(line):
                id, state, reason, name, script = row.groups("")
                if (state, reason) == ("FAILED", "BadConstraints"):
                    continue  # Slurm lists some requests that sbatch refused, and these were never jobs
                reason = "" if reason == "None" else reason
                ending = _ENDED.get(state)
                if state in _ENDED:
                    phase = Phase.ENDED
                elif state in _PENDING and _BAD_LAUNCH.fullmatch(reason):
                    phase, ending = Phase.STUCK, Ending.EVICTED
                elif state in _PENDING:
                    phase = Phase.STUCK if _HOPELESS.fullmatch(reason) else Phase.PENDING
                else:
                    phase = Phase.RUNNING
                entries.append(Entry(id + suffix, name, phase, state, reason, ending, script))
        return sorted(entries, key=lambda entry: [int(n) for n in entry.id.partition(";")[0].split("_")])

    def cancel(self, ids: Sequence[str]) -> str:
        clusters = defaultdict(list)
        for id in ids:
            job, _, cluster = id.partition(";")
            clusters[cluster].append(job)
        return "; ".join(
            shlex.join(["scancel", *(["-M", cluster] if cluster else []), "--", *jobs])
            for cluster, jobs in clusters.items()
        )

    def describe(self) -> str:
        return (
            "sinfo --version && sinfo --noheader --Node -o 'node|%N|%P|%C|%m|%G' && "
            "{ scontrol show config | grep '^MaxArraySize'; true; }"
        )

    def parse_describe(self, output: str) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if version := re.search(r"^slurm\S* (\S+)", output, re.M):
            facts["BatchVersion"] = version[1]
        if size := re.search(r"^MaxArraySize\s*=\s*(\d{1,9})", output, re.M):
            facts["MaxArraySize"] = int(size[1])
        nodes = {}
        queues: dict[str, None] = {}
        row = r"^node\|([^|]+)\|([^|]+)\|\d+/(\d{1,9})/\d+/(\d{1,9})\|(\d{1,12})\+?\|(.*)$"
        for node, queue, idle, cpus, memory, gres in re.findall(row, output, re.M):
            gpus = sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d{1,9})", gres)))
            nodes[node] = (int(cpus), int(idle), int(memory), gpus)
            queues[queue.rstrip("*")] = None
            if queue.endswith("*"):
                facts["DefaultQueue"] = queue.rstrip("*")
        return facts | ({"Queues": list(queues)} if queues else {}) | capacity(nodes)

    def claimant(self, task_id: str, submitted: str) -> str:
        return task_id + "".join(submitted.partition(";")[1:])


def _host_list(names: Collection[str]) -> str:
    """As in `n[01-40],gpu7`, since one argument cannot hold the names of a large cluster."""
    parts = sorted((name.rstrip("0123456789"), len(name), name) for name in names)
    runs: list[str] = []
    for (stem, _), alike in itertools.groupby(parts, lambda part: part[:2]):
        numbers = [name.removeprefix(stem) for _, _, name in alike]
        for _, run in itertools.groupby(enumerate(numbers), lambda each: int(each[1] or 0) - each[0]):
            first, *rest = (number for _, number in run)
            runs.append(f"{stem}[{first}-{rest[-1]}]" if rest else stem + first)
    return ",".join(runs)
