"""A job template as submit commands."""

import os
import posixpath
import re
import shlex
import time
from collections.abc import Iterator

import classads
from classads.arguments import join_arguments, join_environment
from gridmanager.errors import Invalid
from gridmanager.submit import Description
from gridmanager.submit.errors import SourceLine
from gridmanager.submit.sources import Sources
from gridmanager.submit.statements import macro_name
from gridmanager.submit.translation import INDEX, Setting, Translation
from gridmanager.submit.values import double_quoted, literal

from . import const, timestamps
from .errors import ConflictingAttributeValuesException, InvalidAttributeValueException
from .outcome import START_TIME
from .template import JobTemplate

_HOME, _WORK = JobTemplate.HOME_DIRECTORY, JobTemplate.WORKING_DIRECTORY
_NUMBER = JobTemplate.PARAMETRIC_INDEX
_JOB_ID = "\0id\0"
"""A placeholder of our own, which no valid text can hold."""
_HOST = re.compile(r"[\w.-]*:")


def translate(template: JobTemplate, indices: range | None, site: str | None) -> Description:
    """`indices` is None for a job that is not part of a bulk."""
    settings = [
        Setting(command, text, SourceLine(attribute))
        for attribute, command, text in (
            *_program(template, bulk=indices is not None),
            *_files(template),
            *_times(template),
            *_labels(template),
        )
        if text
    ]
    # A program takes a failure as final once it has waited for it, and looks after its own batches.
    own = {"MY.PauseAfterFailures": "0", "MY.RetryElsewhere": "false"}
    own |= {"MY.GridSite": classads.quote(site)} if site else {}
    settings += [Setting(command, text, SourceLine("the session")) for command, text in own.items()]
    settings += _native(template.nativeSpecification)
    translation = Translation(settings, indices or range(1, 2), {_NUMBER: INDEX, _JOB_ID: "jobid"})
    return Description(translation, "the job template", (), Sources(os.getcwd(), os.environ), is_file=False)


Row = tuple[str, str, str]
"""An attribute, the command that it gives, and that command's text."""


def _program(template: JobTemplate, bulk: bool) -> Iterator[Row]:
    if not template.remoteCommand:
        raise InvalidAttributeValueException("remoteCommand: the template has no program to run")
    yield "remoteCommand", "executable", _at_site(template.remoteCommand)
    yield "remoteCommand", "transfer_executable", "false"
    yield "args", "arguments", double_quoted(join_arguments(template.args))
    variables = ({"DRMAA_INDEX": _NUMBER} if bulk else {}) | template.jobEnvironment
    yield "jobEnvironment", "environment", double_quoted(join_environment(variables))


def _files(template: JobTemplate) -> Iterator[Row]:
    if _WORK in (folder := template.workingDirectory or _HOME):
        raise InvalidAttributeValueException("workingDirectory: it cannot start from itself")
    yield "workingDirectory", "remote_initialdir", _at_site(folder)
    output = "outputPath", template.outputPath, "o"
    for command, (attribute, given, stream) in {
        "input": ("inputPath", template.inputPath, "i"),
        "output": output,
        "error": output if template.joinFiles else ("errorPath", template.errorPath, "e"),
    }.items():
        # The form is `[host]:path`. Many programs leave out the colon.
        if not (path := given[host.end() :] if (host := _HOST.match(given)) else given):
            continue
        if travels := stream in template.transferFiles:
            if host and host[0][:-1] not in ("", "localhost", os.uname().nodename):
                raise InvalidAttributeValueException(
                    f"{attribute}: files travel only to and from this computer; leave out {host[0][:-1]!r}"
                )
            path = _from(_WORK, template.workingDirectory or _HOME, path)
            path = _from(_HOME, os.path.expanduser("~"), path)
        else:
            path = _at_site(path)
        if stream != "i" and _is_folder(path):
            name = (template.jobName or posixpath.basename(template.remoteCommand)).replace("/", "_")
            path = posixpath.join(path, f"{name}.{stream}{_JOB_ID}")
        yield attribute, command, path
        yield attribute, f"transfer_{command}", str(travels)


def _at_site(path: str) -> str:
    return _from(_HOME, "~", _from(_WORK, ".", path))


def _from(placeholder: str, folder: str, path: str) -> str:
    """Put the folder in place of a placeholder that begins the path."""
    if not path.startswith(placeholder):
        return path
    return f"{folder}/{path.removeprefix(placeholder).lstrip('/') or '.'}"


def _is_folder(path: str) -> bool:
    """Whether the path names a folder, as far as this computer can tell."""
    return posixpath.basename(path) in ("", ".") or (posixpath.isabs(path) and os.path.isdir(path))


def _times(template: JobTemplate) -> Iterator[Row]:
    now = time.time()
    start, deadline = (
        timestamps.moment(text, now) if text else 0 for text in (template.startTime, template.deadlineTime)
    )
    if deadline and deadline <= start:
        raise ConflictingAttributeValuesException("the deadlineTime is not after the startTime")
    held = template.jobSubmissionState == const.SUBMISSION_STATE_HOLD
    yield "jobSubmissionState", "hold", str(held or start > now)
    if start > now:
        yield "startTime", f"MY.{START_TIME}", str(start)
        if not held:
            yield "startTime", "MY.ReleaseAt", str(start)
            yield "startTime", "MY.HoldReason", classads.quote(f"it starts at {time.ctime(start)}")
    if deadline:
        yield "deadlineTime", "periodic_remove", f"time() >= {deadline}"
    for attribute, command, limits in (
        ("hard", "batch_runtime", (template.hardWallclockTimeLimit, template.hardRunDurationLimit)),
        ("soft", "MY.EstimatedRuntime", (template.softWallclockTimeLimit, template.softRunDurationLimit)),
    ):
        yield f"{attribute}WallclockTimeLimit", command, str(min(filter(None, limits), default=""))


def _labels(template: JobTemplate) -> Iterator[Row]:
    yield "jobName", "batch_name", template.jobName and f'"{template.jobName}"'
    yield "jobCategory", "MY.JobCategory", template.jobCategory and literal(template.jobCategory)
    if template.email and not template.blockEmail:
        yield "email", "notify_user", ",".join(template.email)
        yield "email", "notification", "always"


def _native(specification: str) -> Iterator[Setting]:
    """Submit commands, up to the first word that starts with a dash. The rest is for the batch system."""
    place = SourceLine("nativeSpecification")
    try:
        words = shlex.split(specification)
        for position, word in enumerate(words):
            if word.startswith("-"):
                yield Setting("batch_extra_submit_args", shlex.join(words[position:]), place)
                return
            name, equals, value = word.partition("=")
            if not equals:
                raise Invalid(f"{word!r} is neither KEY=VALUE nor an option of a batch system")
            yield Setting(macro_name(name), value, place, literal=False)
    except (ValueError, Invalid) as error:
        raise InvalidAttributeValueException(place.say(error)) from None
