"""The attributes that a remote user may set. Any other is refused, so a new one starts out closed."""

from __future__ import annotations

from enum import StrEnum
from typing import NamedTuple


class ValueKind(StrEnum):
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
    kind: ValueKind
    permission: str | None = None
    editable: bool = True


def _all(names: str, kind: ValueKind, permission: str | None = None, editable: bool = True) -> list[Allowed]:
    return [Allowed(name, kind, permission, editable) for name in names.split()]


_TABLE = [
    *_all("Cmd Iwd UserLog", ValueKind.PATHS, editable=False),
    *_all("In Out Err TransferInput TransferOutputRemaps x509userproxy ScitokensFile", ValueKind.PATHS),
    *_all("TransferExecutable", ValueKind.FLAG, editable=False),
    *_all("TransferIn TransferOut TransferErr PreserveRelativePaths", ValueKind.FLAG),
    *_all("JobUniverse JobStatus HoldReasonCode", ValueKind.NUMBER, editable=False),
    *_all("HoldReason", ValueKind.TEXT, editable=False),
    *_all("JobPrio MinHosts MaxHosts JobMaxRetries JobSuccessExitCode", ValueKind.NUMBER),
    *_all("SuccessCheckpointExitCode JobLeaseDuration TimerRemove", ValueKind.NUMBER),
    *_all("GridSite BatchQueue BatchProject ConcurrencyLimits RemoteIwd", ValueKind.TEXT),
    *_all("ShouldTransferFiles WhenToTransferOutput", ValueKind.TEXT),
    *_all("JobBatchName JobDescription JobAnnotation JobCategory", ValueKind.TEXT),
    *_all("Arguments Environment TransferOutput TransferCheckpoint TransferInputRemaps", ValueKind.LONG_TEXT),
    *_all("RequestCpus RequestMemory RequestDisk RequestGPUs BatchRuntime", ValueKind.AMOUNT),
    *_all(
        "Requirements Rank OnExitRemove OnExitHold OnExitHoldReason OnExitHoldSubCode", ValueKind.EXPRESSION
    ),
    *_all("PeriodicHold PeriodicHoldReason PeriodicHoldSubCode", ValueKind.EXPRESSION),
    *_all("PeriodicRelease PeriodicRemove", ValueKind.EXPRESSION),
    *_all("DataSource DataDestination DataFallbacks OutputDestination", ValueKind.LONG_TEXT),
    *_all("DataChecksum AWSRegion", ValueKind.TEXT),
    *_all("DataEndpoints", ValueKind.TEXT, editable=False),
    *_all("DataRetries", ValueKind.NUMBER),
    *_all("DataRegister DataOverwrite", ValueKind.FLAG, editable=False),
    *_all("EC2AccessKeyId EC2SecretAccessKey EC2SessionToken", ValueKind.PATHS),
    *_all("JobNotification", ValueKind.NUMBER),
    *_all("NotifyUser", ValueKind.TEXT, "notify"),
    *_all("BatchExtraSubmitArgs", ValueKind.TEXT, "batch_options"),
    *_all("HookKeyword", ValueKind.TEXT, "hooks"),
]
ALLOWED = {entry.name.lower(): entry for entry in _TABLE}
