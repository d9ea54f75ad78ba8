"""Refuses the definitions that were meant to do something, and would do nothing."""

import difflib
import re
from collections.abc import Callable, Iterable

from gridmanager.attributes import BY_COMMAND, BY_NAME, Universe

from . import unhonoured
from .errors import SourceLine
from .job import JobCommands
from .macros import Macros
from .spelling import meant

_MENTION = re.compile(r"\$\w*\(([^()]*)|\bdefined\s+([\w.]+)", re.IGNORECASE)
_IN_FAMILIES = ("require_gpus", "remote_initialdir", "container_image", "docker_image")
"""Commands of ours whose names begin as those of a refused family do."""
_READ_BY_THE_PROGRAM = {"arguments", "shell", "environment", "input", "transfer_input_files"}
_ABSENT_ATTRIBUTES = re.compile(r"\b(MachineAttr\w+\d|LastMatchName\d+)\b", re.IGNORECASE)
_AMOUNTS = ("amount", "kibibytes", "mebibytes", "seconds")
_WORD = re.compile(r"[a-z_]\w*")
_DEFINED_ELSEWHERE = re.compile(
    r"undefined|true|false|(total|totalslot|detected)?(cpus|memory|disk|gpus)(usage)?|(image|residentset)size"
)
"""The language's own words, a slot's sizes, and what is measured of a job."""


def check_commands(job: JobCommands) -> None:
    """Before the first job of a `queue` statement."""
    macros = job.macros
    for key in (*macros.definitions, *macros.items):
        attribute = key.startswith("my.") and unhonoured.REFUSED_ATTRIBUTES.get(key.removeprefix("my."))
        if mend := attribute or unhonoured.REFUSED.get(key):
            macros.varied = False
            if not unhonoured.asks_nothing(key, job.text(key)) or macros.varied:
                raise job.error(key, f"not supported; {mend}")
        elif key in unhonoured.IGNORED and not (
            macros.refers_to(key) or unhonoured.asks_nothing(key, job.text(key))
        ):
            charged = key in ("accounting_group", "project_name")
            job.warn(key, "has no effect here" + "; a site charges 'batch_project'" * charged)
    for row in job.given:
        if row.syntax in _AMOUNTS and not job.is_partial:
            _check_amount(job, row.command)
    if job["universe"] == Universe.PARALLEL and job["machine_count"] != 1:
        for key in macros.definitions.keys() & _READ_BY_THE_PROGRAM:
            if "$(node)" in macros.definitions[key].text.lower():
                mend = "the program runs on the first node only; start the others with mpirun or srun"
                raise job.error(key, f"$(Node) would always be 0, as {mend}")
    if found := _ABSENT_ATTRIBUTES.search(str(job["requirements"])):
        mend = "to stay off the last machine, write 'Machine =!= LastRemoteHost'"
        raise job.error("requirements", f"{found[0]} is never set; {mend}")


def _check_amount(job: JobCommands, command: str) -> None:
    """A lone word is an expression. If it names no attribute, the job would run as if it asked nothing."""
    word = job.text(job.definition(command).name.lower())
    if not _WORD.fullmatch(key := word.lower()) or job.has(f"my.{key}") or key in BY_NAME:
        return
    if job.has(key):
        raise job.error(command, f"{word} is a macro, and not an attribute; write $({word})")
    if not _DEFINED_ELSEWHERE.fullmatch(key):
        raise job.error(command, f"'{word}' is not a number; for an attribute of that name, write MY.{word}")


def check_leftovers(
    macros: Macros,
    lines: Iterable[str],
    variables: Iterable[str],
    source: str,
    warn: Callable[[SourceLine, str], None],
) -> None:
    """After the last job. `lines` has all the text, and `variables` are those of the `queue` statements."""
    unused = {key: given for key, given in macros.definitions.items() if key not in macros.used}
    mentioned = macros_in(lines) if unused or macros.undefined else set()
    spare = [key for key in (*unused, *variables) if key not in mentioned and key not in BY_COMMAND]
    for name in sorted(macros.undefined):
        if close := difflib.get_close_matches(name.lower(), [*spare, *macros.built_in], 1, 0.82):
            raise SourceLine(source).error(
                f"$({name}) is not defined; did you mean $({close[0]})? For an empty value, write $({name}:)"
            )
        warn(SourceLine(source), f"$({name}) is not defined, so it is empty; $({name}:) says so")
    for key, (name, text, place) in unused.items():
        if is_setting(key):
            if key not in mentioned:
                raise place.error(f"{name}: no job gets this, as no 'queue' follows it; move it above one")
        elif key in mentioned or key in unhonoured.IGNORED:
            continue
        elif (mend := unhonoured.family_mend(key)) and meant(key) not in _IN_FAMILIES:
            if not unhonoured.asks_nothing(key, text):
                raise place.error(f"{name}: not supported; {mend}")
        elif other := _meant(key, macros, mentioned, is_shared=place.source != source):
            raise place.error(f"{name}: not a command, and not used as a macro; did you mean '{other}'?")
        else:
            warn(place, f"{name}: not a command, and not used as a macro")


def _meant(key: str, macros: Macros, mentioned: set[str], is_shared: bool) -> str | None:
    """An included file may define macros for other files. An override may be meant for a macro."""
    if key in macros.overrides:
        return next(iter(difflib.get_close_matches(key, mentioned, 1, 0.75)), None) or meant(key)
    return meant(key, surely=is_shared)


def is_setting(key: str) -> bool:
    """Whether it is a command or an attribute, rather than only a macro."""
    return key in BY_COMMAND or key.startswith(("my.", "request_")) or key in unhonoured.REFUSED


def macros_in(lines: Iterable[str]) -> set[str]:
    """The names that may be macros' anywhere in the text, even in a branch that was not taken."""
    text = "\n".join(line for line in lines if not line.lstrip().startswith("#"))
    return {
        name.lower() for found in _MENTION.findall(text) for name in re.findall(r"[\w.]+", "".join(found))
    }
