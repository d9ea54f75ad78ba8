"""The ads that HTCondor's gridmanager sends with a job and expects back."""

from __future__ import annotations

import math
import os
import re
import shlex
from enum import IntEnum
from typing import Any

from backends.blah.records import BlahJob
from classads import UNDEFINED, ClassAd
from classads.arguments import split_arguments, split_environment, split_environment_v1
from gahp.dialects import without_job_variables
from glidein.plan import Input, Launch
from glidein.status import Cause, StatusUpdate

_UNHONOURED = ("CERequirements", "WholeNodes", "GPUModel", "GPUMode", "MICNumber")
_REMAP = re.compile(r"((?:\\.|[^\\=;])+)=((?:\\.|[^\\;])+)")


class BlahStatus(IntEnum):
    IDLE = 1
    RUNNING = 2
    REMOVED = 3
    COMPLETED = 4
    HELD = 5


def read_job(ad: ClassAd, key: str) -> BlahJob:
    """Raises ValueError. A job runs in its Iwd, unless it lists files to transfer."""
    iwd = os.path.abspath(_text(ad, "Iwd"))
    if not (program := _text(ad, "Cmd")):
        raise ValueError("it has no Cmd")
    for name in _UNHONOURED:
        if ad.evaluate(name):
            raise ValueError(
                f"{name} cannot be honoured; give the scheduler's options in batch_extra_submit_args"
            )

    def path(name: str) -> str | None:
        return os.path.join(iwd, value) if (value := _text(ad, name)) else None

    inputs = [
        Input(source=os.path.join(iwd, name), name=os.path.basename(name) or ".")
        for name in _names(ad, "TransferInput")
    ]
    outputs = _names(ad, "TransferOutput") if "TransferOutput" in ad else None
    stdout, stderr = path("Out"), path("Err")
    launch = Launch(
        tag="",
        program=os.path.join(iwd, program),
        program_is_input=False,
        argv=split_arguments(_text(ad, "Arguments")) if "Arguments" in ad else _text(ad, "Args").split(),
        env=without_job_variables(
            split_environment(_text(ad, "Environment"))
            or split_environment_v1(_text(ad, "Env"), _text(ad, "EnvDelim") or ";")
        ),
        directory=None if inputs or outputs else iwd,
        stdin=path("In"),
        stdout=stdout or False,
        stderr=None if stderr == stdout else stderr or False,
        inputs=inputs,
        outputs=[],
        request=_request(ad),
        restart_code=None,
        setup=None,
        image=None,
    )
    # HTCondor does not require a program that it transfers to be executable.
    if os.path.isfile(launch["program"]) and not os.access(launch["program"], os.X_OK):
        inputs.append(Input(source=launch["program"], name=os.path.basename(program)))
        launch["program"], launch["program_is_input"] = os.path.basename(program), True
    remaps = {
        _unescape(name): _unescape(place) for name, place in _REMAP.findall(_text(ad, "TransferOutputRemaps"))
    }
    batch = _text(ad, "gridtype") or "".join(_text(ad, "GridResource").split()[1:2])
    return BlahJob(key, batch.lower(), launch, iwd, outputs, remaps)


def status_of(update: StatusUpdate) -> dict[str, Any]:
    """The status ad for HTCondor. A job is completed only if its program itself has ended."""
    ad: dict[str, Any] = {"BatchJobId": update.get("batch_id"), "WorkerNode": update.get("host")}
    if result := update.get("result"):
        ad |= {
            "JobStatus": BlahStatus.COMPLETED.value,
            "ExitBySignal": "signal" in result,
            "ExitSignal": result.get("signal"),
            "ExitCode": result.get("exit_code"),
            "RemoteWallClockTime": result.get("wall"),
            "RemoteUserCpu": result.get("user_cpu"),
            "RemoteSysCpu": result.get("system_cpu"),
        }
    elif update["state"] != "gone":
        ad["JobStatus"] = (BlahStatus.RUNNING if update["state"] == "running" else BlahStatus.IDLE).value
    elif update["cause"] in (Cause.REVOKED, Cause.CANCELLED):
        ad["JobStatus"] = BlahStatus.REMOVED.value
    else:
        ad |= held(f"The batch job ended with no result: {reason(update)}")
    return {name: value for name, value in ad.items() if value is not None}


def held(why: str) -> dict[str, Any]:
    return {"JobStatus": BlahStatus.HELD.value, "HoldReason": why}


def reason(update: StatusUpdate) -> str:
    return ": ".join(filter(None, [update.get("cause", "").replace("-", " "), update.get("detail")]))


def _request(ad: ClassAd) -> dict[str, Any]:
    """NodeNumber counts cores in all, SMPGranularity cores on a node, and HostNumber nodes."""
    total, each = _count(ad, "NodeNumber"), _count(ad, "SMPGranularity")
    nodes = _count(ad, "HostNumber") or (math.ceil(total / each) if total and each else 1)
    return {
        "cpus": each or math.ceil((total or 1) / nodes),
        "nodes": nodes,
        "memory_mb": _count(ad, "RequestMemory"),
        "gpus": _count(ad, "GPUNumber") or 0,
        "seconds": _count(ad, "BatchRuntime"),
        "queue": _text(ad, "Queue") or None,
        "project": _text(ad, "BatchProject") or None,
        "options": shlex.split(_text(ad, "BatchExtraSubmitArgs")),
    }


def proxy_of(ad: ClassAd) -> str:
    return _text(ad, "x509userproxy")


def _text(ad: ClassAd, name: str) -> str:
    if (value := ad.evaluate(name)) is not UNDEFINED and not isinstance(value, str):
        raise ValueError(f"{name} must be a string")
    return "" if value is UNDEFINED else str(value)


def _count(ad: ClassAd, name: str) -> int | None:
    if (value := ad.evaluate(name)) is UNDEFINED:
        return None
    if not isinstance(value, int | float) or not 0 <= value < 1e12:
        raise ValueError(f"{name} must be a number that is not negative")
    return math.ceil(value) or None


def _names(ad: ClassAd, name: str) -> list[str]:
    return [item.strip() for item in _text(ad, name).split(",") if item.strip()]


def _unescape(text: str) -> str:
    return re.sub(r"\\(.)", r"\1", text.strip())
