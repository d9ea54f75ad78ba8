"""Turns a job's commands into its attributes, once for all the jobs that share them."""

import functools
import re
from collections.abc import Callable, Iterable

import classads
from gridmanager.attributes import BY_NAME, SOFTWARE, JobAttribute
from gridmanager.errors import Invalid
from gridmanager.jobs.locations import absolute

from . import containers, needs, rules, values
from .job import Ad, JobCommands

ATTRIBUTE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SET_BY_MANAGER = frozenset({"clusterid", "procid", "owner", "qdate", "jobsubmitfile"})
_RULES_OF_ATTRIBUTES = dict.fromkeys(needs.TIME_ATTRIBUTES, needs.time_limit) | {
    "my.deferraltime": needs.deferral,
    **dict.fromkeys(containers.ATTRIBUTES, containers.container),
}
_RAW_FORMS: dict[str, Callable[[str], object]] = {
    "Arguments": lambda text: values.arguments(values.double_quoted(text)),
    "Environment": lambda text: values.environment(values.double_quoted(text)) and text,
    "TransferOutputRemaps": lambda text: values.remaps(f'"{text}"'),
}


class AdTemplate:
    """The attributes of one `queue` statement's jobs: those they share, and steps for those that vary."""

    def __init__(self, job: JobCommands, always: Iterable[rules.Rule], defaults: Ad) -> None:
        self._job = job
        self.shared = dict(defaults)
        self._varying: list[rules.Rule] = []
        self._overridden: Ad = {}
        taken: set[str] = set()
        for step in _steps(job, always):
            job.macros.varied = False
            ad = step(job)
            if job.macros.varied:
                self._varying.append(step)
                taken.update(ad)
                for name in ad:
                    self._overridden.pop(name, None)
            else:
                ad = {name: classads.to_json(value) for name, value in ad.items()}
                self.shared |= ad
                self._overridden |= {name: ad[name] for name in taken.intersection(ad)}

    def own(self) -> Ad:
        """The attributes that are particular to the current job."""
        ad = {}
        for step in self._varying:
            for name, value in step(self._job).items():
                ad[name] = classads.to_json(value)
        return ad | self._overridden if self._overridden else ad


def _steps(job: JobCommands, always: Iterable[rules.Rule]) -> list[rules.Rule]:
    """The rules for the commands that are given. A later one overrides an earlier one's attributes."""
    keys = dict.fromkeys((*job.macros.definitions, *job.macros.items))
    combined = [*always, *(getattr(rules, row.rule) for row in job.given if row.rule)]
    combined += (_RULES_OF_ATTRIBUTES[key] for key in keys if key in _RULES_OF_ATTRIBUTES)
    combined += (needs.custom_resources for key in keys if needs.is_custom_resource(key))
    return [
        *(functools.partial(_plain, row) for row in job.given if not row.rule),
        *dict.fromkeys(combined),
        *(functools.partial(_custom_attribute, key) for key in keys if key.startswith("my.")),
    ]


def _plain(row: JobAttribute, job: JobCommands) -> Ad:
    value = job[row.command]
    return {} if value is None else {row.name: value}


def _custom_attribute(key: str, job: JobCommands) -> Ad:
    name, text = job.definition(key).name[len("MY.") :], job.text(key)
    if not ATTRIBUTE_NAME.fullmatch(name):
        raise job.error(key, "that is not an attribute's name; use letters, digits and underscores")
    if key == "my.jobstatus":
        raise job.error(key, "the queue sets this attribute; to queue the job held, write 'hold = true'")
    if key in ("my.deferraltime", "my.containerimage"):  # which its rule settles
        return {}
    if key in needs.TIME_ATTRIBUTES and values.constant(text) is classads.ERROR:  # such as 90m
        return {name: text}
    if name.lower() in _SET_BY_MANAGER:
        job.warn(key, "not honoured, because the queue sets this attribute")
        return {}
    row = BY_NAME.get(name.lower())
    try:
        value = values.expression(text) if text else None
        if row and row.literal:
            value = _typed(row, values.constant(text), job.directory)
    except Invalid as error:
        raise job.error(key, error) from None
    return {row.name if row and row.commands else name: value}


def _typed(row: JobAttribute, value: object, directory: str) -> object:
    if type(value) is not row.literal or not values.is_text(str(value)):
        wanted = "text in double quotes" if row.literal is str else "a whole number"
        raise Invalid(f"the value must be {wanted}; or use the command '{row.command}'")
    if row.name in ("Iwd", "UserLog", "ProjectDir", SOFTWARE):
        return absolute(directory, str(value))
    return _RAW_FORMS.get(row.name, getattr(values, row.syntax))(str(value)) or value
