"""Why a job failed, is held or was removed, in words and as an id that jobs with the same cause share.

The ids are stored beside the jobs. So a change to what goes into one needs a migration that stores them anew.
"""

from __future__ import annotations

import hashlib
import itertools
import re
import signal
from functools import lru_cache

from glidein.status import printable
from gridmanager.attributes import ERROR_LINE, output_note
from gridmanager.jobs import policy
from gridmanager.jobs.events import HoldCode
from gridmanager.jobs.job import Job, State

TROUBLED = frozenset({State.FAILED, State.HELD, State.HOLDING})
WORDS = {
    State.FAILED: "failed",
    State.HELD: "held",
    State.HOLDING: "held",
    State.REMOVED: "removed",
    State.COMPLETED: "done",
}
"""The states that can have a cause."""
LONGEST_LINE = 300
_ID_BYTES = 4

_ESCAPE_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_TRAILER = re.compile(
    r"""
      \W*$                                          # blank, or a rule
    | Execution\ halted$ | Calls:\                  # R
    | \s+at\ \S | \s+\.\.\.\ \d+\ more$             # a stack of Java or Node.js
    | Node\.js\ v\d
    | note:\ run\ with\ `RUST_BACKTRACE
    | srun:\ error:\ .*\ tasks?\ [\d,-]+:\ Exited
    | g?make(\[\d+\])?:\ \*\*\*\ \[
    """,
    re.X,
)
"""Lines that follow an error of any kind, and so do not tell one from another."""
_AFTER_R_ERROR = ("Calls: ", "In addition: ", "Backtrace:", "Execution halted")
_SCRIPT_FOLDER = re.compile(r"^/[^:]*/(?=[^/:]+: (line )?\d+: )")
"""A shell starts its messages with the script's whole path, which is that of a sandbox."""
_PATH = re.compile(r"""(?<!\w)'[^'/]*/[^']*'|(?<!\w)"[^"/]*/[^"]*"|(?<!\S)[^\s/]*/\S*""")
_FILE_NAME = re.compile(r"(?<![\w.-])[\w-]+(\.[\w-]+)+")
_NUMBER = re.compile(r"\b(0x[0-9a-f]+|(?=[a-f]*\d)[0-9a-f]{8,})\b|-?\d+([.,]\d+)*(e[-+]?\d+)?", re.I)


def last_line(errors: str) -> str:
    """The last line of a job's error output that says something, as it would stand on a terminal."""
    lines = _ESCAPE_CODE.sub("", errors).splitlines()
    last = next((n for n in reversed(range(len(lines))) if not _TRAILER.match(lines[n])), None)
    if last is None:
        return ""
    telling = ("Execution halted" in lines[last:] and _r_error(lines)) or lines[last]
    return printable(" ".join(_SCRIPT_FOLDER.sub("", telling).split())[:LONGEST_LINE])


def _r_error(lines: list[str]) -> str:
    """R breaks a long message into lines, and prints any earlier warnings after it."""
    starts = [n for n, line in enumerate(lines) if line.startswith(("Error:", "Error in "))]
    rest = lines[starts[-1] :] if starts else []
    return " ".join(itertools.takewhile(lambda line: not line.startswith(_AFTER_R_ERROR), rest))


def ending(job: Job) -> str:
    """How its last run ended."""
    if error := job.text("DataError") or job.text("ExitReason"):
        return error
    if job.flag("ExitBySignal"):
        number = int(job.number("ExitSignal"))
        return f"signal {number}" + (f" ({signal.strsignal(number)})" if 0 < number < 32 else "")
    code = int(job.number("ExitCode"))
    return f"exit code {code}" + f", or else signal {code - 128}" * job.flag("ExitUnsure")


def cause_of(job: Job) -> str:
    """Empty for a job that is on its way, or that succeeded and has its files where they were expected."""
    return "; ".join(filter(None, (": ".join(filter(None, _parts(job))), _hint(job))))


def cause_id(job: Job) -> str | None:
    """The same for causes that differ only in the numbers and paths of their messages."""
    if job.state not in WORDS:
        return None
    exact, message = _parts(job)
    if job.state is State.COMPLETED and not message:
        return None
    code = job.number("HoldReasonCode") if WORDS[job.state] == "held" else 0
    return _digest(f"{WORDS[job.state]} {code} {exact}", message)


def _parts(job: Job) -> tuple[str, str]:
    """The exit code or signal, if that is part of the cause, and a message."""
    if job.state is State.COMPLETED:
        if not (note := output_note(job.own.get)):
            return "", ""
        mend = ". Name what you want in transfer_output_files; links must stay within the outputs"
        return "", f"{note}{mend * bool(job.text('OutputSkipped'))}."
    if job.state is State.REMOVED:
        return "", job.text("RemoveReason")
    if job.state is State.FAILED:
        has_own_words = job.text("DataError") or job.text("ExitReason")
        return ("", ending(job)) if has_own_words else (ending(job), job.text(ERROR_LINE))
    if job.state not in WORDS:
        return "", ""
    if is_held_for_failing(job):
        return ending(job), "; ".join(filter(None, (job.text(ERROR_LINE), job.text("HoldReason"))))
    return "", job.text("HoldReason")


def is_held_for_failing(job: Job) -> bool:
    """As by `on_exit_hold = ExitCode != 0`."""
    by_policy = job.number("HoldReasonCode") == HoldCode.POLICY and job.number("NumJobCompletions") > 0
    return by_policy and job.flag("OnExitHold") and not policy.succeeded(job)


def _hint(job: Job) -> str:
    return job.text("ProjectHint") if job.state is State.FAILED else ""


@lru_cache(maxsize=256)
def _digest(exact: str, message: str) -> str:
    general = _PATH.sub("/", message)
    if "no such file" in general.lower():
        general = re.sub(r"""['"]/['"]""", "/", _FILE_NAME.sub("/", general))
    text = f"{exact}\n{_NUMBER.sub('0', general)}"
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=_ID_BYTES).hexdigest()
