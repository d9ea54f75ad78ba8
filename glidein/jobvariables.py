"""The variables in which batch systems describe a job to its program.

A scheduler sets them for the batch job that we gave it, which may be one task of an array of ours, or a
glide-in. They are set again here, to describe the user's job. A job's id stays the scheduler's own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from shlex import quote
from typing import NamedTuple


class JobVariables(NamedTuple):
    folder: str
    """Names the folder of the submit."""
    name: str
    array: Mapping[str, str]
    """What each holds for a task of an array: its `index`, or the array's `id`, `first`, `last`, `step` or
    `count`."""
    sizes: Mapping[str, str]
    """What each holds for a job on one node: its `cores`, `tasks`, `task_cores`, `memory`, `core_memory` or
    `gpus`; a number; or `nothing`."""
    ids: tuple[str, ...]
    """They name the scheduler's allocation."""
    outside_arrays: str | None = None
    """The value of the `array` variables in other jobs. With None, they are not set."""


def _holding(**names: str) -> dict[str, str]:
    return {name: value.lstrip("_") for value, several in names.items() for name in several.split()}


VARIABLES = {
    "slurm": JobVariables(
        "SLURM_SUBMIT_DIR",
        "SLURM_JOB_NAME",
        _holding(
            index="SLURM_ARRAY_TASK_ID",
            id="SLURM_ARRAY_JOB_ID",
            first="SLURM_ARRAY_TASK_MIN",
            last="SLURM_ARRAY_TASK_MAX",
            step="SLURM_ARRAY_TASK_STEP",
            count="SLURM_ARRAY_TASK_COUNT",
        ),
        _holding(
            cores="SLURM_CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE",
            tasks="SLURM_NTASKS SLURM_NPROCS SLURM_NTASKS_PER_NODE",
            task_cores="SLURM_CPUS_PER_TASK",
            memory="SLURM_MEM_PER_NODE",
            core_memory="SLURM_MEM_PER_CPU",
            gpus="SLURM_GPUS_ON_NODE",
            nothing="SLURM_TRES_PER_TASK",  # srun refuses one that contradicts SLURM_CPUS_PER_TASK
            _0="SLURM_PROCID SLURM_LOCALID SLURM_NODEID",
            _1="SLURM_NNODES SLURM_JOB_NUM_NODES",
        ),
        ("SLURM_JOB_ID", "SLURM_JOBID"),
    ),
    "sge": JobVariables(
        "SGE_O_WORKDIR",
        "JOB_NAME",
        _holding(index="SGE_TASK_ID", first="SGE_TASK_FIRST", last="SGE_TASK_LAST", step="SGE_TASK_STEPSIZE"),
        _holding(cores="NSLOTS", _1="NHOSTS"),
        ("JOB_ID",),
        "undefined",
    ),
    "pbs": JobVariables(
        "PBS_O_WORKDIR",
        "PBS_JOBNAME",
        _holding(index="PBS_ARRAY_INDEX PBS_ARRAYID", id="PBS_ARRAY_ID"),
        _holding(cores="NCPUS PBS_NP PBS_NUM_PPN", _1="PBS_NUM_NODES"),
        ("PBS_JOBID",),
    ),
    "lsf": JobVariables(
        "LS_SUBCWD",
        "LSB_JOBNAME",
        _holding(index="LSB_JOBINDEX", last="LSB_JOBINDEX_END", step="LSB_JOBINDEX_STEP"),
        _holding(cores="LSB_DJOB_NUMPROC LSB_MAX_NUM_PROCESSORS"),
        ("LSB_JOBID",),
        "0",
    ),
}


def of_array(system: str, array: Mapping[str, int] | None) -> dict[str, str | None]:
    """None stands for a variable that is not set."""
    known = VARIABLES[system]
    return {name: str(array[held]) if array else known.outside_arrays for name, held in known.array.items()}


def of_sizes(system: str, cores: int, tasks: int, memory: int | None, gpus: int) -> dict[str, str | None]:
    amounts = {"cores": cores, "tasks": tasks, "task_cores": cores // tasks, "gpus": gpus, "memory": memory}
    amounts |= {"core_memory": (memory or 0) // cores, "nothing": None}
    sizes = VARIABLES[system].sizes.items()
    return {name: held if held.isdigit() else str(amounts[held] or "") or None for name, held in sizes}


def in_batch_job(name: str) -> Iterator[str]:
    """Shell lines that set right those of whichever scheduler runs it. The shell is in the job's folder."""
    for system, known in VARIABLES.items():
        own = f'export {known.folder}="$PWD"; {assignments({known.name: name} | of_array(system, None))}'
        yield f'[ -z "${known.folder}" ] || {{ {own}; }}'


def in_glidein(
    inherited: Mapping[str, str], name: str, folder: str, cores: int, memory: int | None, gpus: int
) -> Mapping[str, str]:
    """A startd's environment, with the variables that describe its glide-in set for one of its jobs."""
    own: dict[str, str | None] = {}
    for system, known in VARIABLES.items():
        if known.folder in inherited:
            own |= {known.folder: folder, known.name: name, **of_sizes(system, cores or 1, 1, memory, gpus)}
    if not own:
        return inherited
    return {key: value for key, usual in inherited.items() if (value := own.get(key, usual)) is not None}


def assignments(variables: Mapping[str, str | None]) -> str:
    """Shell text that sets them."""
    given = [f"{name}={quote(value)}" for name, value in variables.items() if value is not None]
    absent = [name for name, value in variables.items() if value is None]
    commands = (("export", given), ("unset", absent))
    return "; ".join(f"{command} {' '.join(words)}" for command, words in commands if words)
