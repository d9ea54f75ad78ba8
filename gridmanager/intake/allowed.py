"""The attributes that a remote user may set. Any other is refused, so a new one starts out closed."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    """Only the last two can be expressions. The rest are read as they are written, whenever they are read."""

    FLAG = "true or false"
    NUMBER = "a number"
    TEXT = "plain text"
    LONG_TEXT = "plain text, which may be long"
    PATHS = "plain text that names files"
    VALUE = "plain text, a number, true or false"
    AMOUNT = "a number or a short expression"
    EXPRESSION = "an expression"


class Allowed(NamedTuple):
    name: str
    kind: Kind
    permission: str | None = None
    editable: bool = True


def _all(names: str, kind: Kind, permission: str | None = None, editable: bool = True) -> list[Allowed]:
    return [Allowed(name, kind, permission, editable) for name in names.split()]


_TABLE = [
    *_all("Cmd Iwd UserLog", Kind.PATHS, editable=False),
    *_all("In Out Err TransferInput TransferOutputRemaps x509userproxy ScitokensFile", Kind.PATHS),
    *_all("TransferExecutable", Kind.FLAG, editable=False),
    *_all("TransferIn TransferOut TransferErr PreserveRelativePaths", Kind.FLAG),
    *_all("JobUniverse JobStatus HoldReasonCode", Kind.NUMBER, editable=False),
    *_all("HoldReason", Kind.TEXT, editable=False),
    *_all("JobPrio MinHosts MaxHosts JobMaxRetries JobSuccessExitCode", Kind.NUMBER),
    *_all("SuccessCheckpointExitCode JobLeaseDuration TimerRemove", Kind.NUMBER),
    *_all("GridSite BatchQueue BatchProject ConcurrencyLimits RemoteIwd", Kind.TEXT),
    *_all("ShouldTransferFiles WhenToTransferOutput", Kind.TEXT),
    *_all("JobBatchName JobDescription JobAnnotation JobCategory", Kind.TEXT),
    *_all("Arguments Environment TransferOutput TransferCheckpoint TransferInputRemaps", Kind.LONG_TEXT),
    *_all("RequestCpus RequestMemory RequestDisk RequestGPUs BatchRuntime", Kind.AMOUNT),
    *_all("Requirements Rank OnExitRemove OnExitHold OnExitHoldReason OnExitHoldSubCode", Kind.EXPRESSION),
    *_all("PeriodicHold PeriodicHoldReason PeriodicHoldSubCode", Kind.EXPRESSION),
    *_all("PeriodicRelease PeriodicRemove", Kind.EXPRESSION),
    *_all("DataSource DataDestination DataFallbacks OutputDestination", Kind.LONG_TEXT),
    *_all("DataChecksum AWSRegion", Kind.TEXT),
    *_all("DataEndpoints", Kind.TEXT, editable=False),
    *_all("DataRetries", Kind.NUMBER),
    *_all("DataRegister DataOverwrite", Kind.FLAG, editable=False),
    *_all("EC2AccessKeyId EC2SecretAccessKey EC2SessionToken", Kind.PATHS),
    *_all("JobNotification", Kind.NUMBER),
    *_all("NotifyUser", Kind.TEXT, "notify"),
    *_all("BatchExtraSubmitArgs", Kind.TEXT, "batch_options"),
    *_all("HookKeyword", Kind.TEXT, "hooks"),
]
ALLOWED = {entry.name.lower(): entry for entry in _TABLE}
