"""Words a request as options of Slurm's `sbatch`. Where the user's own options ask for the same, they win."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection

from backends.dialects.base import Request

PER_CPU, NO_MEMORY = "memory per core", "no memory"
"""The forms of a request, beside the usual one with --mem."""

# These would make other tasks than ours, make none, or keep sbatch from returning.
_OURS = re.compile(r"--(array|wrap|wait|test-only)(=.*)?|-a.*|-W", re.S)
_SIGNALS = {"1": "HUP", "2": "INT", "3": "QUIT", "10": "USR1", "12": "USR2", "14": "ALRM", "15": "TERM"}
_STREAMS = re.compile(r"--(out(p|pu|put)?|err(o|or)?)(=.*)?|-[oe].*", re.S)


def options(request: Request, form: str, known_nodes: Collection[str]) -> list[str]:
    """Raises ValueError for an option of the user's that cannot be honoured."""
    if option := next(filter(_OURS.fullmatch, request.options), None):
        raise ValueError(f"sbatch cannot be given {option}; remove it from batch_extra_submit_args")
    if option := next(filter(_STREAMS.fullmatch, request.options), None):
        raise ValueError(
            f"sbatch's {option} would not get the job's streams; remove it from batch_extra_submit_args, "
            "and name the files with the submit commands `output` and `error`"
        )
    per_task = ",".join(_given(request, "--tres-per-task"))
    own_cpus = _given(request, "--cpus-per-gpu") or re.search(r"\bcpu\b", per_task)
    # Slurm counts GPUs for each task only if it is told of tasks.
    needs_tasks = request.nodes > 1 or per_task or _given(request, "--gpus-per-task")
    wanted = {
        "nodes": request.nodes,
        "ntasks-per-node": 1 if needs_tasks and not _given(request, "--ntasks(?:-per-gpu)?", "-n") else None,
        "cpus-per-task": None if own_cpus else request.cpus,
        "time": request.seconds and math.ceil(request.seconds / 60),
        "partition": request.queue,
        "account": request.project,
    }
    if "cores" in request.worded:
        wanted |= dict.fromkeys(("nodes", "ntasks-per-node", "cpus-per-task"))
    ours = [f"--{option}={value}" for option, value in wanted.items() if value]
    return [*ours, *_memory(request, form), *request.options, *_gres(request), *_nodes(request, known_nodes)]


def words_memory(request: Request) -> bool:
    """Whether it is for us to ask for its memory."""
    return request.memory_mb is not None and not _given(request, "--mem(?:-per-[cg]pu)?")


def lays_out_tasks(request: Request) -> bool:
    """Whether the user's options say how many tasks or cores there are."""
    given = _given(request, r"--ntasks[\w-]*|--cpus-per-\w+|--tres-per-task", "-[nc]")
    return bool(given) or "cores" in request.worded


def warning_signal(request: Request) -> str | None:
    """The name of the signal that the user wants sent to the batch script alone, before its time is up."""
    found = re.match(r"R?BR?:(?:SIG)?(\w+)", "".join(_given(request, "--signal")[-1:]).upper(), re.ASCII)
    return _SIGNALS.get(found[1], found[1]) if found else None


def _given(request: Request, long: str, short: str = "(?!)") -> list[str]:
    """The values of the user's options whose names match."""
    return re.findall(rf"(?:^|\0)(?:(?:{long})[=\0]|{short}\0?)([^\0]+)", "\0".join(request.options))


def _memory(request: Request, form: str) -> list[str]:
    if request.memory_mb is None or form == NO_MEMORY or not words_memory(request):
        return []
    if form == PER_CPU:
        return [f"--mem-per-cpu={math.ceil(request.memory_mb / request.cpus)}M"]
    return [f"--mem={request.memory_mb}M"]


def _gres(request: Request) -> list[str]:
    """sbatch heeds the last --gres, so ours repeats the user's."""
    theirs = [item for value in _given(request, "--gres")[-1:] for item in value.split(",")]
    named = {item.removeprefix("gres/").partition(":")[0] for item in theirs}
    if _given(request, r"--gpus[\w-]*", "-G") or "gpu" in "".join(_given(request, "--tres-per-task")):
        named.add("gpu")
    wanted = [f"gpu={request.gpus}"] * bool(request.gpus) + [*request.resources]
    ours = [item.replace("=", ":") for item in wanted if item.partition("=")[0] not in named]
    return [f"--gres={','.join([*theirs, *ours])}"] if ours and "none" not in named else []


def _nodes(request: Request, known: Collection[str]) -> list[str]:
    """sbatch heeds the last --exclude, so ours repeats the user's. --nodelist means all that it names."""
    if len(request.only) == request.nodes:
        return [f"--nodelist={_host_list(request.only)}"]
    others = sorted(set(known).difference(request.only)) if request.only else request.avoid
    theirs = _given(request, "--exclude", "-x")
    return [f"--exclude={','.join([*theirs, _host_list(others)])}"] if others else []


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
