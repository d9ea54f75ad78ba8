"""What the manager knows of batch systems: their names, other packages' too, and their jobs' variables."""

from __future__ import annotations

from fnmatch import fnmatchcase
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

BUILT_IN = ("slurm", "sge", "pbs", "lsf", "condor", "fork")
GROUP = "gridmanager.dialects"
JOB_VARIABLES = {
    "slurm": ("SLURM_JOB_ID", "SLURM_*", "SLURMD_*", "SRUN_*", "SQUEUE_*", "SCANCEL_*", "SINFO_*"),
    "sge": (
        *("SGE_JOB_SPOOL_DIR", "JOB_ID", "JOB_NAME", "JOB_SCRIPT", "NHOSTS", "NQUEUES", "NSLOTS", "PE"),
        *("PE_HOSTFILE", "SGE_CWD_PATH", "SGE_O_*", "SGE_STD*_PATH", "SGE_TASK_*"),
    ),
    "pbs": ("PBS_JOBID", "PBS_ARRAY*", "PBS_ENVIRONMENT", "PBS_JOB*", "PBS_NODE*", "PBS_O_*", "PBS_QUEUE"),
    "lsf": (
        "LSB_JOBID",
        "LSB_BATCH_JID",
        "LSB_DJOB_*",
        "LSB_HOSTS",
        "LSB_JOB*",
        "LSB_MCPU_HOSTS",
        "LSB_QUEUE",
    ),
    "condor": ("_CONDOR_JOB_AD", "_CONDOR_ANCESTOR_*", "_CONDOR_JOB_*", "_CONDOR_MACHINE_AD", "_CONDOR_SLOT"),
}
"""Shell patterns for the variables that each gives its jobs. The first is one that every job has."""


def without_job_variables(env: dict[str, str]) -> dict[str, str]:
    """Drop what `getenv` copied from an allocation. Outside one, such a variable is the user's own choice."""
    inherited = [pattern for patterns in JOB_VARIABLES.values() if patterns[0] in env for pattern in patterns]
    return {name: value for name, value in env.items() if not any(fnmatchcase(name, p) for p in inherited)}


def is_batch_system(name: str) -> bool:
    return name.lower() in BUILT_IN or name.lower() in installed()


def batch_systems() -> list[str]:
    return [*BUILT_IN, *installed()]


@cache
def installed() -> dict[str, EntryPoint]:
    """Looking takes longer than most commands do, so it is left until a name is not one of ours."""
    from importlib.metadata import entry_points

    return {
        point.name.lower(): point for point in entry_points(group=GROUP) if point.name.lower() not in BUILT_IN
    }
