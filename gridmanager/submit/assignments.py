"""Ads from KEY=VALUE words on the command line, with no submit file."""

import os
import re
from collections.abc import Iterable, Sequence

import classads
from classads.arguments import join_arguments
from gridmanager.attributes import BY_COMMAND, BY_NAME, DEFAULTS, INHERITED
from gridmanager.client.quoting import unmatched
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.locations import absolute

from . import projects, rules, unhonoured, values
from .checks import FileChecks
from .description import COMMAND_LINE, split_assignment
from .errors import SourceLine
from .job import Ad, JobCommands
from .macros import Macros
from .needs import is_custom_resource
from .review import check_commands
from .sources import Sources
from .spelling import meant
from .template import ATTRIBUTE_NAME, AdTemplate


def attributes(assignments: Sequence[str]) -> Ad:
    """The attributes that these commands set, where any other name is taken as `+Name`.

    An empty value gives the attribute's default, or None if it has none.
    """
    job = _job(assignments, is_partial=True)
    given = (BY_COMMAND.get(key) for key in job.macros.definitions if not job.text(key))
    emptied = {row.name: row.default for row in given if row and row.name}
    for key, definition in job.macros.definitions.items():
        if any(re.search(rf"\({re.escape(key)}[):]", word, re.IGNORECASE) for word in assignments):
            raise job.error(
                key, f"$({definition.name}) has no value, as the batch has no submit file; write it out"
            )
    if (log := job["log"]) and not os.path.isabs(log) and not job["initialdir"]:
        raise job.error("log", "the job's own folder is not known here; give an absolute path")
    ad = _ad(job, (), emptied)
    if job.has("getenv"):
        ad = {name: value for name, value in ad.items() if name != "Environment" or job.has("environment")}
        ad.setdefault(INHERITED, None)
    # The job that is edited may have a success_exit_code of its own.
    if job["max_retries"] is not None or job["retry_until"] is not None:
        ad["OnExitRemove"] = ad["OnExitRemove"].replace(
            "ExitCode =?= 0", "ExitCode =?= (JobSuccessExitCode ?: 0)"
        )
    return ad


def command_ad(argv: Sequence[str], assignments: Sequence[str] = (), notes: list[str] | None = None) -> Ad:
    """The ad of a job that runs `argv` word for word. A relative path with a slash is transferred.

    What its user should know of the files that it sends is added to `notes`.
    """
    if not argv or not argv[0]:
        raise COMMAND_LINE.error("there is no command to run; give one after '--'")
    for word in argv:
        if not values.is_text(word):
            raise COMMAND_LINE.error(f"{shown(word)} is not UTF-8 text, or has a NUL byte")
    job = _job(assignments)
    for name in ("executable", "arguments", "shell"):
        if job[name]:
            raise job.error(name, "the command after '--' sets this; remove it")
    transfer = job["transfer_executable"]
    if transfer is None:
        transfer = "/" in argv[0] and not os.path.isabs(argv[0])
    program = projects.respelled(job, absolute(job.directory, argv[0])) if transfer else argv[0]
    ad = _ad(job, rules.ALWAYS, DEFAULTS) | {
        "Cmd": classads.to_json(unmatched(program)),
        "Arguments": classads.to_json(unmatched(join_arguments(argv[1:]))),
        "TransferExecutable": transfer,
    }
    (files := FileChecks()).check(job, ad, ad)
    if notes is not None:
        notes += files.notes
    return ad


def _ad(job: JobCommands, always: Iterable[rules.Rule], defaults: Ad) -> Ad:
    plan = AdTemplate(job, always, defaults)
    ad = plan.shared | plan.own()
    for name in job.macros.undefined:
        raise COMMAND_LINE.error(f"$({name}) has no value outside a submit file; write the value itself")
    return ad


def _job(assignments: Sequence[str], is_partial: bool = False) -> JobCommands:
    macros = Macros({"dollar": "$"}, Sources(os.getcwd(), os.environ))
    try:
        for name, value in map(split_assignment, assignments):
            macros.define(name if is_command(name) else "MY." + name, value, COMMAND_LINE)
    except Invalid as error:
        raise COMMAND_LINE.error(error) from None
    job = JobCommands(macros, COMMAND_LINE, _refuse, is_partial)
    check_commands(job)
    return job


def is_command(name: str) -> bool:
    """False for an attribute's name. Raises Invalid for what is likely a mistake."""
    key = name.lower()
    if command := BY_COMMAND.get(key):
        return key in command.commands.split()
    if (
        key.startswith("my.")
        or is_custom_resource(key)
        or key in unhonoured.IGNORED | set(unhonoured.REFUSED)
    ):
        return True
    if name == key and (other := meant(key)):
        raise Invalid(f"{name}: not a command; did you mean '{other}'? To set an attribute, write +{name}")
    if key not in BY_NAME and (mend := unhonoured.family_mend(key)):
        raise Invalid(f"{name}: not supported; {mend}")
    if not ATTRIBUTE_NAME.fullmatch(name):
        raise Invalid(f"{shown(name)} is neither a command nor an attribute's name")
    return False


def _refuse(place: SourceLine, message: str) -> None:
    """What a file gets a warning for is an error here, where retyping costs nothing."""
    raise place.error(message)
