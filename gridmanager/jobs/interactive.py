"""Interactive jobs, which only hold an allocation and a sandbox for `grid shell`."""

from __future__ import annotations

import os
import re
from typing import Any

from classads import to_json
from gridmanager.attributes import BY_NAME, INTERACTIVE
from gridmanager.jobs.job import Job

LEFTOVERS = "GridLeftovers"
"""The folder with the files of the failed job that it stands in for. They lie over its other inputs."""

_NOT_TAKEN_OVER = re.compile(
    r"ClusterId|Owner|QDate|Grid(Snapshot|Dependency|Waiting|Singleton|Std|Overrides|Study).*|UserLog|Stream(Out|Err)"
    r"|(OnExit|Periodic|Hold|Deferral|DAG|JobMaterialize|Output|Num|Success).*|TimerRemove|NotifyUser|OpenMode"
    r"|Job(MaxRetries|SuccessExitCode|Notification)|Transfer(OutputRemaps|Checkpoint)|WhenToTransferOutput",
    re.IGNORECASE,
)


def waiting_command(alive: str, finished: str, patience: int) -> str:
    """It succeeds once the last shell has ended, or none has been heard from for `patience` seconds."""
    return (
        f'cd "$_CONDOR_SCRATCH_DIR" || exit; left={patience}; '
        f"until [ -e {finished} ] || [ $((left -= 1)) = 0 ]; do sleep 1; "
        f"[ ! -e {alive} ] || {{ rm {alive}; left={patience}; }}; done; rm -f {alive} {finished}"
    )


def stand_in(job: Job, leftovers: str) -> dict[str, Any]:
    """The ad of an interactive job with the inputs, requests and site of one that has ended."""
    described = (
        name for name in job.attributes() if name in job.cluster.attributes or name.lower() in BY_NAME
    )
    whole = job.attributes()
    ad = {name: whole[name] for name in described if not _NOT_TAKEN_OVER.fullmatch(name)}
    own = {"JobStatus": 1, "Out": os.devnull, "Err": os.devnull, "TransferOutput": "", INTERACTIVE: True}
    own |= {"JobBatchName": f"shell of {job.id}", "GridSite": job.text("AssignedSite") or None}
    own |= {LEFTOVERS: leftovers} if leftovers else {}
    return ad | {name: to_json(value) for name, value in own.items() if value is not None}
