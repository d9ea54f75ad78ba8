"""Slurm. It needs no accounting: `squeue` and the job's own log are the only evidence used."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from backends.dialects import sbatch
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
# Slurm has given up on a job that is pending for one of these reasons.
_GIVEN_UP = re.compile("DependencyNeverSatisfied|JobHoldMaxRequeue")
# The job breaks a rule of one partition or QOS. If it names several, the reason may be that of any of them.
# InvalidAccount and InvalidQOS are not here: sbatch refuses a wrong name, so they show accounting trouble.
_FORBIDDEN = re.compile(
    r"PartitionTimeLimit|(QOS|Account)NotAllowed|BadConstraints|MaxMemPerLimit"
    r"|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?|QOSMin\w+"
)
# The job is too large for its partition, or only for those of its nodes that are not down or drained.
_TOO_LARGE = re.compile("PartitionNodeLimit|PartitionConfig")
# Held through a node's fault, so the same request may well run.
_BAD_LAUNCH = re.compile("launch.failed.requeued.held")
# One message serves all of a site's policies. The line before it names the one that was broken.
_POLICY = re.compile(r"error: ((?:QOS|Assoc|Max)[A-Z]\w+)\s*$", re.M)
_ID = re.compile(r"^(?:(\d+)(?:;([\w.-]+))?|Submitted batch job (\d+)(?: on cluster ([\w.-]+))?)\s*$", re.M)
_ROW = re.compile(r"^gm\|(\d+(?:_\d+)?)\|([^|]*)\|([^|]*)\|(?:asks ([^|]*)\|)?(.*?)(?:\|from\|(.*))?$", re.A)
_ASKS = re.compile(r"(\S+) (\S*) (\d{1,9})\S* (\d{1,9})", re.A)
_NODE = re.compile(r"^node\|([^|]+)\|([^|]+)\|\d+/(\d{1,9})/\d+/(\d{1,9})\|(\d{1,12})\+?\|(.*)$", re.M)
_PARTITION = re.compile(
    r"^partition\|([^|]+)\|\d+(?:-(\d{1,9})|-infinite)?\|(\d{1,9})\|\d+/\d+/\d+/(\d{1,9})(?:\|(.*))?$", re.M
)
_TIME = re.compile(r"(?:(?:(\d{1,5})-)?(\d\d?):)?(\d\d?):(\d\d)", re.A)
_YEAR = 365 * 86400


class Slurm(PatternDialect):
    """An id is `JOB` or `JOB_TASK`, and then `;CLUSTER` if the job went to another cluster."""

    name = "slurm"
    keeps_backlog = True
    detect = "command -v sbatch && command -v squeue"
    task_id = "${SLURM_ARRAY_JOB_ID:-$SLURM_JOB_ID}${SLURM_ARRAY_TASK_ID:+_$SLURM_ARRAY_TASK_ID}"
    task_number = "${SLURM_ARRAY_TASK_ID:-1}"
    cancel_tasks = 'IFS=,; scancel "${SLURM_ARRAY_JOB_ID:?}_[$*]"'
    # The SQUEUE_ and SCANCEL_ variables would filter what we see and cancel.
    job_variables = (*JOB_VARIABLES[name], "SBATCH_ARRAY_INX", "SBATCH_WAIT")
    kept_variables = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT", "SLURM_CLUSTERS")
    list_projects = 'sacctmgr --noheader --parsable2 show associations user="$(id -un)" format=account'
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
    array = "invalid job array specification"
    closed = "partition not available|partition in DOWN state|configuration not available now"
    invalid = (
        "invalid (partition|account|qos|wckey|license|feature|preferred|generic|gres|trackable|node name)"
        "|invalid (time|extra|mcs|numeric|--)|invalid .*specification"
        "|(specification|reservation|limit|request) (is )?invalid|no partition specified"
        "|(not|than) permitted|(permission|access) denied|not in this partition|dependency problem"
        "|node configuration is not available|can not be satisfied|memory required by task"
        "|duplicate generic|option unsupported|needs to be provided|too long|mutually exclusive"
        "|(unrecognized|invalid) option|is ambiguous|(requires|allow) an argument"
    )
    used_memory = r"exceeded memory limit \((\d{1,15})() >"
    endings = (
        ("(?i)oom.kill|exceeded (job |virtual )?memory limit", Ending.MEMORY_LIMIT),
        ("DUE TO TIME LIMIT", Ending.TIME_LIMIT),
        ("DUE TO (PREEMPTION|NODE FAILURE|JOB REQUEUE)", Ending.EVICTED),
        (r"\*\*\* JOB .* CANCELLED AT", Ending.CANCELLED),
    )

    @property
    def max_array(self) -> int:
        # Task numbers must stay below MaxArraySize, and ours start at 1.
        size, tasks = int(self.facts.get("MaxArraySize", 1001)), int(self.facts.get("MaxArrayTasks", 1000))
        return max(min(size - 1, tasks, 1000), 1)

    def submit(self, submission: Submission) -> str:
        array = submission.count > 1
        log = submission.folder.replace("%", "%%") + ("/%a.log" if array else "/1.log")
        if "\\" in log:  # Slurm drops a backslash, and then expands nothing
            log = "/dev/null"
        words = ["--parsable", f"--output={log}", f"--error={log}", "--open-mode=truncate"]
        return self._sbatch(submission, *words, *[f"--array=1-{submission.count}"] * array)

    def trials(self, submission: Submission) -> Mapping[str, str]:
        """Memory goes unsaid only where no amount is accepted, as on nodes that have no RealMemory."""
        request = submission.request
        if not sbatch.words_memory(request):
            return {}

        def trial(form: str, request: Request = request) -> str:
            return self._sbatch(replace(submission, request=request, form=form), "--test-only")

        forms = ("", sbatch.PER_CPU)
        none_will_do = [f"! {trial(form, replace(request, memory_mb=2 * request.cpus))}" for form in forms]
        unsaid = " && ".join([*none_will_do, trial(sbatch.NO_MEMORY)])
        return {form: trial(form) for form in forms} | {sbatch.NO_MEMORY: unsaid}

    def dry_run(self, submission: Submission) -> str:
        return self._sbatch(submission, "--test-only")

    def refusal_test(self, kind: Refusal) -> str:
        policy = """grep -E 'error: (QOS|Assoc|Max)[A-Z][A-Za-z]+ *$' "$1" | grep -q"""
        known = f"{policy} Submit" if kind is Refusal.BUSY else "false"
        return f"if {policy} .; then {known}; else {super().refusal_test(kind)}; fi"

    def _sbatch(self, submission: Submission, *words: str) -> str:
        known = [name for group in self.facts.get("NodeGroups", ()) for name in group["Names"].split(",")]
        options = sbatch.options(submission.request, submission.form, known)
        script = f"{submission.folder}/script"  # --chdir would move a relative one
        return shlex.join(["sbatch", f"--job-name={submission.name}", *options, *words, script])

    def preamble(self, request: Request) -> str:
        # After --export=NONE, which sites also set through SBATCH_EXPORT, srun would pass on not even PATH.
        lines = ['[ -z "$SLURM_EXPORT_ENV" ] || export SLURM_EXPORT_ENV=ALL']
        if request.cpus > 1 and not sbatch.lays_out_tasks(request):
            # The cores belong to one task, as threads need. MPI launchers count slots by this variable.
            slots = f"{request.cpus}(x{request.nodes})" if request.nodes > 1 else str(request.cpus)
            lines.append(f"export SLURM_TASKS_PER_NODE={shlex.quote(slots)}")
        if warning := sbatch.warning_signal(request):
            lines.append(f"export GRID_WARNING={warning}")
        return "\n".join(lines)

    def enter(self, id: str, host: str, command: str) -> str:
        """As a step of the job. Versions that lack --overlap refuse the option, and ignore its variable."""
        job = (
            f'"$(squeue --noheader --array --jobs={shlex.quote(id)} -o %A)"'  # a task has a number of its own
        )
        step = ["--nodes=1", "--ntasks=1", f"--nodelist={host}", "--job-name=grid-shell", "--chdir=/"]
        step += ["--mpi=none", "--export=ALL", "--quiet"]
        return f"SLURM_OVERLAP=1 SLURM_WHOLE=1 srun --jobid={job} {shlex.join(step)} {command}"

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
        squeue += " -o 'gm|%i|%T|%r|asks %P %q %D %C|%j|from|%o'"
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
                id, state, reason, asks, name, script = row.groups("")
                if (state, reason) == ("FAILED", "BadConstraints"):
                    continue  # Slurm lists some requests that sbatch refused, and these were never jobs
                reason = "" if reason == "None" else reason
                ending = _ENDED.get(state)
                if state in _ENDED:
                    phase = Phase.ENDED
                elif state in _PENDING and _BAD_LAUNCH.fullmatch(reason):
                    phase, ending = Phase.STUCK, Ending.EVICTED
                elif state in _PENDING:
                    phase = Phase.STUCK if self._can_never_start(reason, asks) else Phase.PENDING
                else:
                    phase = Phase.RUNNING
                entries.append(Entry(id + suffix, name, phase, state, reason, ending, script))
        return sorted(entries, key=lambda entry: [int(n) for n in entry.id.partition(";")[0].split("_")])

    def _can_never_start(self, reason: str, asks: str) -> bool:
        if _GIVEN_UP.fullmatch(reason):
            return True
        if not (asked := _ASKS.fullmatch(asks)):
            return False
        partitions, nodes, cpus = asked[1].split(","), int(asked[3]), int(asked[4])
        if _TOO_LARGE.fullmatch(reason):
            sizes = self.facts.get("QueueSizes", ())
            return {s["Name"] for s in sizes if nodes > s["Nodes"] or cpus > s["Cpus"]}.issuperset(partitions)
        return bool(_FORBIDDEN.fullmatch(reason)) and len(partitions) == 1 and "," not in asked[2]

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
            "sinfo --noheader --all -o 'partition|%R|%s|%D|%C|%l|%L' && "
            "{ scontrol show config | grep -E '^(MaxArraySize|SchedulerParameters)'; true; }"
        )

    def parse_describe(self, output: str) -> dict[str, Any]:
        facts: dict[str, Any] = {}
        if version := re.search(r"^slurm\S* (\S+)", output, re.M):
            facts["BatchVersion"] = version[1]
        if size := re.search(r"^MaxArraySize\s*=\s*(\d{1,9})", output, re.M):
            facts["MaxArraySize"] = int(size[1])
        if tasks := re.search(r"^SchedulerParameters.*\bmax_array_tasks=(\d{1,9})", output, re.M | re.I):
            facts["MaxArrayTasks"] = int(tasks[1])
        nodes = {}
        queues: dict[str, int] = defaultdict(int)
        for node, queue, idle, cpus, memory, gres in _NODE.findall(output):
            gpus = sum(map(int, re.findall(r"gpu(?::[^:,(]+)?:(\d{1,9})", gres)))
            nodes[node] = (int(cpus), int(idle), int(memory), gpus)
            queues[queue.rstrip("*")] = max(queues[queue.rstrip("*")], int(memory))
            if queue.endswith("*"):
                facts["DefaultQueue"] = queue.rstrip("*")
        sizes = [
            {"Name": name, "Nodes": min(int(most or count), int(count)), "Cpus": int(cpus)}
            for name, most, count, cpus, _ in _PARTITION.findall(output)
        ]
        limits = [_limits(name, queues.get(name, 0), time) for name, *_, time in _PARTITION.findall(output)]
        hidden = [size["Name"] for size in sizes if size["Name"] not in queues]
        lists = {"Queues": list(queues), "HiddenQueues": hidden, "QueueSizes": sizes}
        lists["QueueLimits"] = [each for each in limits if len(each) > 1]
        facts |= {name: values for name, values in lists.items() if values} | capacity(nodes)
        for described in (facts, *facts.get("NodeGroups", ())):
            if described.get("Memory") == 1:  # the default of RealMemory, which says nothing
                del described["Memory"]
        return facts

    def claimant(self, task_id: str, submitted: str) -> str:
        return task_id + "".join(submitted.partition(";")[1:])


def _limits(partition: str, memory: int, times: str) -> dict[str, Any]:
    """A memory of 1 MiB is the default of RealMemory. A time may be `infinite`, and the default one `n/a`."""
    limits: dict[str, Any] = {"Name": partition} | ({"Memory": memory} if memory > 1 else {})
    most, _, default = times.partition("|")
    for name, time in (("MaxRuntime", most), ("DefaultRuntime", most if default == "n/a" else default)):
        if found := _TIME.fullmatch(time):
            parts = zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)
            limits[name] = sum(int(part) * unit for part, unit in parts)
        elif (name, time) == ("DefaultRuntime", "infinite"):
            limits[name] = _YEAR
    return limits
