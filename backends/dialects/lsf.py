"""IBM Spectrum LSF, from version 10.1."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

from backends.dialects.base import (
    NODE_NAME,
    Ending,
    Entry,
    PatternDialect,
    Phase,
    Request,
    Submission,
    node_groups,
)
from gahp.dialects import JOB_VARIABLES

# Left alone, LSF's commands retry for ever while the master is down or a job limit is reached.
_ONCE = "LSB_NTRIES=1"
_MEBIBYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
_PHASES = {
    **dict.fromkeys(("PEND", "PSUSP", "WAIT", "PROV"), Phase.PENDING),
    **dict.fromkeys(("DONE", "EXIT"), Phase.ENDED),
}
_NO_JOBS = re.compile(r"^No (unfinished )?job found", re.M)
# A pending reason may run over several lines, so it comes last.
_ROW = re.compile(r"^(\d{1,18})\|(\d{1,9}|-)\|([^|\n]*)\|([^|\n]*)\|([^|\n]*)\|(.*)\|(.*)", re.M | re.A)
# Some versions report an empty list as a failure.
_QUERY = f"""(
jobs=$({_ONCE} bjobs -a -o "jobid jobindex stat exit_reason sub_cwd job_name pend_reason delimiter='|'" 2>&1)
status=$?
case $jobs in 'No job found' | 'No unfinished job found') status=0 ;; esac
[ $status = 0 ] || exec >&2
printf '%s\\n' "$jobs"
exit $status
)"""
_DESCRIBE = f"""(
export {_ONCE}
lsid && queues=$(bqueues -w) || exit
printf '%s\\n' "$queues" | sed '1d; s/^/queue /'
bparams
bhosts -w | sed 's/^/slots /'
lshosts -w | sed 's/^/host /'
)"""


class Lsf(PatternDialect):
    """An id is `JOB` or `JOB[TASK]`."""

    name = "lsf"
    keeps_backlog = True
    # Slurm ships look-alikes of bsub and bjobs, but not of bqueues.
    detect = "command -v bsub && command -v bjobs && command -v bqueues"
    # Outside an array, the index is 0.
    task_id = '$LSB_JOBID$([ "${LSB_JOBINDEX:-0}" = 0 ] || echo "[$LSB_JOBINDEX]")'
    task_number = "$((${LSB_JOBINDEX:-0} > 0 ? ${LSB_JOBINDEX:-0} : 1))"
    job_variables = JOB_VARIABLES[name]
    array = "job array index too large"
    closed = "queue has been closed|queue windows are closed"
    busy = "pending job threshold|reached its job limit|no job id can be used now"
    unsure = (
        "(LSF|LIM) is (down|processing)|cannot connect|connection refused|not responding|timed? ?out|"
        "try (again )?later|LSF library call|communication|internal (library )?error"
    )
    invalid = (
        r"no such (queue|host)|cannot use the queue|\bbad |too many (processors|tasks)|cannot exceed|"
        "aborted by esub|illegal|usage:"
    )
    used_memory = r"Max Memory : +(\d{1,15})(?:\.\d+)? ([KMGT])B"
    endings = (
        ("TERM_MEMLIMIT|TERM_SWAP|LSF (memory|swap) usage limit", Ending.MEMORY_LIMIT),
        ("TERM_(RUNLIMIT|CPULIMIT|DEADLINE)|LSF (run time|CPU usage) limit", Ending.TIME_LIMIT),
        ("TERM_(PREEMPT|REQUEUE|LOAD|WINDOW|ZOMBIE)|after preemption|and requeued", Ending.EVICTED),
        ("TERM_(FORCE_)?(OWNER|ADMIN)|killed by (owner|root)", Ending.CANCELLED),
    )
    time_signal = "USR2"
    defaults: ClassVar[Mapping[str, Any]] = {
        "memory_unit": "",
        "memory_per_core": False,
        "script_on_stdin": True,
    }

    def submit(self, submission: Submission) -> str:
        request, array = submission.request, submission.count > 1
        wanted = {
            "-n": request.cpus * request.nodes,
            "-M": request.memory_mb and self._memory(request.memory_mb, request.cpus),
            "-R": self._requirement(request),
            "-gpu": request.gpus and f"num={request.gpus}",
            "-W": request.seconds and math.ceil(request.seconds / 60),
            "-q": request.queue,
            "-P": request.project,
        }
        words = ["bsub"] if "-rn" in request.options else ["bsub", "-r"]
        wanted |= {"-M": None} if "memory" in request.worded else {}
        for option, value in wanted.items():
            # bsub joins several -R, but for the rest the user's own option should be the only one.
            if value and (option == "-R" or option not in request.options):
                words += [option, str(value)]
        # The name is also what makes an array, and bsub heeds the last one.
        words += [*request.options, "-J", submission.name + f"[1-{submission.count}]" * array]
        words += ["-oo", "%I.log" if array else "1.log"]
        return f"{_ONCE} {shlex.join(words)} {'<' if self.settings['script_on_stdin'] else '/bin/sh '}script"

    def _requirement(self, request: Request) -> str:
        sections = []
        test, joint = ("==", " || ") if request.only else ("!=", " && ")
        if nodes := list(filter(NODE_NAME.fullmatch, request.only or request.avoid)):
            sections.append("select[{}]".format(joint.join(f"hname{test}'{node}'" for node in nodes)))
        given, usage = " ".join(request.options), list(request.resources)
        has_memory = "memory" in request.worded or re.search(r"rusage\[[^]]*\bmem=", given)
        if request.memory_mb and not has_memory:
            usage.insert(0, f"mem={self._memory(request.memory_mb, request.cpus)}")
        if usage:
            sections.append(f"rusage[{':'.join(usage)}]")
        if "span[" not in given and "cores" not in request.worded:
            sections.append("span[hosts=1]" if request.nodes == 1 else f"span[ptile={request.cpus}]")
        return " ".join(sections)

    def _memory(self, mebibytes: int, cpus: int) -> str:
        amount = mebibytes / cpus if self.settings["memory_per_core"] else mebibytes
        if not (unit := str(self.settings["memory_unit"]).upper().removesuffix("B")):
            return f"{math.ceil(amount)}MB"
        if unit not in _MEBIBYTES:
            raise ValueError("the site's memory_unit must be KB, MB, GB or TB, as LSF_UNIT_FOR_LIMITS is")
        return str(math.ceil(amount / _MEBIBYTES[unit]))

    def parse_submit(self, output: str, count: int) -> list[str] | None:
        if not (jobs := re.findall(r"Job <(\d+)> is submitted", output, re.A)):
            return None
        return [jobs[-1]] if count == 1 else [f"{jobs[-1]}[{number}]" for number in range(1, count + 1)]

    def query(self, ids: Collection[str]) -> str:
        return _QUERY

    def parse_query(self, output: str) -> list[Entry]:
        # bjobs has been seen to print nothing at all, and succeed, while jobs were running.
        if not re.search(r"^JOBID\|", output, re.M) and not _NO_JOBS.search(output):
            raise ValueError(f"bjobs printed no list of jobs: {output.strip()[:200]}")
        entries = {}
        for job, index, state, why_ended, folder, name, why_pending in _ROW.findall(output):
            task = int(index.replace("-", "0"))
            phase = _PHASES.get(state, Phase.RUNNING)
            reason = {Phase.PENDING: why_pending, Phase.ENDED: why_ended}.get(phase, "").strip("-; \r")
            ending = self.parse_log(reason) if phase is Phase.ENDED else None
            id, name = (f"{job}[{task}]", name.partition("[")[0]) if task else (job, name)
            entries[int(job), task] = Entry(id, name, phase, state, reason, ending, folder)
        return [entries[key] for key in sorted(entries)]

    def cancel(self, ids: Sequence[str]) -> str:
        # To bkill, the id 0 is every job.
        jobs = [id for id in ids if re.fullmatch(r"[1-9]\d*(\[\d+\])?", id)]
        return f"{_ONCE} {shlex.join(['bkill', *jobs])}"

    def describe(self) -> str:
        return _DESCRIBE

    def parse_describe(self, output: str) -> dict[str, Any]:
        find = partial(re.findall, string=output, flags=re.M | re.A)
        facts: dict[str, Any] = {}
        if version := find(r"^\w.*LSF\D* (\d+(?:\.\d+)+)"):
            facts["BatchVersion"] = version[0]
        if queues := find(r"^queue (\S+) +\d+ +Open:"):
            facts["Queues"] = queues
        if default := find(r"^Default Queues?: *(\S+)"):
            facts["DefaultQueue"] = default[0]
        if hosts := find(r"^slots \S+ +(\S+) +\S+ +(\d{1,9}) +(\d{1,9}) "):
            facts["Cpus"] = max(int(slots) for _, slots, _ in hosts)
            facts["TotalCpus"] = sum(int(slots) for _, slots, _ in hosts)
            facts["IdleCpus"] = sum(max(int(n) - int(used), 0) for state, n, used in hosts if state == "ok")
        sizes = find(r"^host (\S+) +(?:\S+ +){4}(\d{1,12}(?:\.\d+)?)([KMGT])")
        if memory := {name: int(float(size) * _MEBIBYTES[unit]) for name, size, unit in sizes}:
            facts["Memory"] = max(memory.values())
        nodes = {
            name: ({"Cpus": int(slots)} if slots else {})
            | ({"Memory": memory[name]} if name in memory else {})
            for name, slots in find(r"^slots (?!HOST_NAME )(\S+) +\S+ +\S+ +(\d{0,9})")
        }
        return facts | node_groups(nodes)
