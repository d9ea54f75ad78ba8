"""What the commands say for one job, and the plan that turns them into its attributes."""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import classads
from gridmanager.errors import Invalid, shown

from . import commands, rules, values
from .commands import SubmitCommand
from .errors import SourceLine, SubmitError
from .macros import Definition, Macros

Ad = dict[str, Any]

ATTRIBUTE_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_SET_BY_MANAGER = frozenset({"clusterid", "procid", "owner", "qdate", "jobstatus", "jobsubmitfile"})

# `+Attr` may set a command's attribute, but the manager relies on these being plain values of one type.
_TYPED: dict[str, type] = {
    **dict.fromkeys(("Cmd", "Arguments", "Environment", "Iwd", "RemoteIwd", "In", "Out", "Err"), str),
    **dict.fromkeys(("UserLog", "GridResource", "JobBatchName", "BatchExtraSubmitArgs"), str),
    **dict.fromkeys(("TransferInput", "TransferOutput", "TransferOutputRemaps", "TransferCheckpoint"), str),
    **dict.fromkeys(("JobUniverse", "JobPrio"), int),
}
_RAW_FORMS: dict[str, Callable[[str], object]] = {
    "Arguments": lambda text: values.arguments(values.double_quoted(text)),
    "Environment": lambda text: values.environment(values.double_quoted(text)) and text,
    "TransferOutputRemaps": lambda text: values.remaps(f'"{text}"'),
}


class JobCommands:
    """The commands' values for the job that the macros stand at: `job["request_memory"]`."""

    def __init__(self, macros: Macros, place: SourceLine, warn: Callable[[SourceLine, str], None]) -> None:
        self.macros = macros
        self.directory = macros.directory
        self.environ = macros.environ
        self.place = place
        self._warn = warn
        self._keys: dict[str, str] = {}
        for key in (*macros.definitions, *macros.items):
            if command := commands.BY_KEY.get(key):
                self._keys[command.name] = min(
                    key, self._keys.get(command.name, key), key=functools.partial(self._precedence, command)
                )

    def _precedence(self, command: SubmitCommand, key: str) -> tuple[bool, int]:
        return key not in self.macros.overrides, command.keys.index(key)

    def __getitem__(self, name: str) -> Any:
        """A command's converted value, or None if it is absent or empty."""
        key = self._keys.get(name)
        if key is None:
            return None
        command, text = commands.BY_KEY[key], self.text(key)
        try:
            return command.convert(text) if text else None
        except Invalid as error:
            raise self.error(key, error) from None

    def has(self, key: str) -> bool:
        return key in self.macros.definitions or key in self.macros.items

    def text(self, key: str) -> str:
        try:
            text = (self.macros.get(key) or "").strip()
        except Invalid as error:
            raise self.error(key, error) from None
        if not values.is_text(text):
            raise self.error(key, f"{shown(text)} is not UTF-8 text, or has a NUL byte; save it as UTF-8")
        return text

    def definition(self, name: str) -> Definition:
        key = self._keys.get(name, name)
        defined = None if key in self.macros.items else self.macros.definitions.get(key)
        return defined or Definition(key, "", self.place)

    def error(self, name: str, message: object) -> SubmitError:
        definition = self.definition(name)
        items = ", ".join(f"{key} = {shown(value)}" for key, value in self.macros.items.items() if value)
        return definition.place.error(f"{definition.name}: {message}" + (f" (for {items})" if items else ""))

    def warn(self, name: str, message: str) -> None:
        definition = self.definition(name)
        self._warn(definition.place, f"{definition.name}: {message}")

    def steps(self, always: Iterable[rules.Rule] = ()) -> list[rules.Rule]:
        """The rules for the commands that are given. A later one overrides an earlier one's attributes."""
        given = [commands.BY_KEY[name] for name in self._keys]
        keys = dict.fromkeys((*self.macros.definitions, *self.macros.items))
        return [
            *(functools.partial(_plain, command) for command in given if not command.rule),
            *dict.fromkeys([*always, *(command.rule for command in given if command.rule)]),
            *(functools.partial(_custom_resource, key) for key in keys if is_custom_resource(key)),
            *(functools.partial(_custom_attribute, key) for key in keys if key.startswith("my.")),
        ]


class AdTemplate:
    """The attributes of one `queue` statement's jobs: those they share, and steps for those that vary."""

    def __init__(self, job: JobCommands, steps: Iterable[rules.Rule], defaults: Ad) -> None:
        self._job = job
        self.shared = dict(defaults)
        self._varying: list[rules.Rule] = []
        self._overridden: Ad = {}
        taken: set[str] = set()
        for step in steps:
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


def is_custom_resource(key: str) -> bool:
    tag = key.removeprefix("request_")
    return tag != key and len(tag) > 1 and key not in commands.BY_KEY and bool(ATTRIBUTE_NAME.fullmatch(tag))


def _plain(command: SubmitCommand, job: JobCommands) -> Ad:
    value = job[command.name]
    return {} if value is None else {command.attribute: value}


def _custom_resource(key: str, job: JobCommands) -> Ad:
    text = job.text(key)
    try:
        value = values.expression(text) if text else None
    except Invalid as error:
        raise job.error(key, f"{error}{commands.suggestion(key)}") from None
    if hint := commands.suggestion(key):
        job.warn(key, f"asks for a custom resource{hint}")
    elif value is not None:
        job.warn(key, "no site or slot counts this resource; to choose by it, name it in 'requirements'")
    return {} if value is None else {"Request" + job.definition(key).name[len("request_") :]: value}


def _custom_attribute(key: str, job: JobCommands) -> Ad:
    name, text = job.definition(key).name[len("MY.") :], job.text(key)
    if not ATTRIBUTE_NAME.fullmatch(name):
        raise job.error(key, "that is not an attribute's name; use letters, digits and underscores")
    if name.lower() in _SET_BY_MANAGER:
        job.warn(key, "not honoured, because the queue sets this attribute")
        return {}
    command = commands.BY_ATTRIBUTE.get(name.lower())
    try:
        value = values.expression(text) if text else None
        if command and command.attribute in _TYPED:
            value = _typed(command, values.constant(text), job.directory)
    except Invalid as error:
        raise job.error(key, error) from None
    return {command.attribute if command else name: value}


def _typed(command: SubmitCommand, value: object, directory: str) -> object:
    kind = _TYPED[command.attribute]
    if type(value) is not kind or not values.is_text(str(value)):
        wanted = "text in double quotes" if kind is str else "a whole number"
        raise Invalid(f"the value must be {wanted}; or use the command '{command.name}'")
    if command.attribute in ("Iwd", "UserLog"):
        return rules.absolute(directory, str(value))
    return _RAW_FORMS.get(command.attribute, command.convert)(str(value)) or value
