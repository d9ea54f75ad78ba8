"""The updates that a job sends by Chirp: which attributes it may set, and what they do to it."""

import contextlib
import re

from glidein import chirp
from glidein.status import printable
from gridmanager.attributes import BY_NAME, IO_PROXY, ValueKind
from gridmanager.jobs.draft import Draft
from gridmanager.jobs.job import Job

MOST_ATTRIBUTES, MOST_MESSAGES = 400, 10_000
_BEYOND_THE_TABLE = r"""
    (Grid|Glidein|DAG|MATCH_|Catalog|Remote|Request|Hold|Parked|MemoryUsage|NumJob|LastRemote)\w* MyType Owner
    Num(Declines|Holds|QuickEvictions|Remakes|(Unseen)?Resumes|Retries|SiteFaults|\w+Raises)
    Data(Bytes|Draft|Error|Failures|Files|ResumedBytes|SourceUsed|TotalBytes|VerifiedChecksum) ProcId QDate
    Exit(BySignal|Code|Reason|Signal|Unsure) Last(HoldReason|OutputTime) Job(Current)?StartDate JobSubmitFile
    AssignedSite ClusterId CompletionDate CpusUsage CurrentTime DiskUsage EnteredCurrentStatus HeldForFiles
    HookWarning InDoubt KeptOutputs Output(Moved|Skipped) PauseAfterFailures ProjectHint ProtectedFileList
    QuietTime RefusedBy RemoveReason RetryElsewhere ReuseAllocation SnakemakeRun UrlsFailedAt UsesUrls
    Release(At|Reason) SoftwareError"""
_OURS = "|".join([*_BEYOND_THE_TABLE.split(), *BY_NAME])
_POLICIES = {name for name, row in BY_NAME.items() if row.remote in (ValueKind.AMOUNT, ValueKind.EXPRESSION)}


def reserved_names(job: Job) -> str:
    """A pattern of the names that it cannot set: the manager's, and any from which those are computed."""
    formulas = {
        k.lower(): str(v) for k, v in job.attributes().items() if re.search(r"\$\$\(\[|/Expr", str(v))
    }
    names = [name for name in formulas if name not in _POLICIES and re.fullmatch(_OURS, name, re.I)]
    for name in names:  # which grows meanwhile
        names += sorted(set(re.findall(r"\w+", formulas.get(name, "").lower())) - set(names))
    return "|".join([_OURS, *names])


def take_updates(job: Draft, outbox: str) -> None:
    """Each counts once, and only after the start is known. An honest node has refused what is wrong."""
    updates, pattern = chirp.opened(outbox).get("updates"), reserved_names(job.job)
    is_due = isinstance(updates, list) and job.attempt.runs and job.job.flag(IO_PROXY)
    for update in updates[: chirp.MOST_UPDATES] if updates and is_due else ():
        match update:
            case [int(number), str(name), str(text)] if job.attempt.updates < number < 1 << 53:
                job.note(updates=number)
                if not name and job.add("GridChirpMessages") <= MOST_MESSAGES:
                    job.record("noted", text=printable(text[: chirp.LONGEST_TEXT], " "))
                elif name and len(job.job.overlaid({name: None}).own) <= MOST_ATTRIBUTES:
                    with contextlib.suppress(PermissionError, ValueError):
                        job.edit({name: chirp.checked_value(name, text, pattern)})
