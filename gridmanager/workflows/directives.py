"""The statements that concern a DAG as a whole, and not its nodes."""

from __future__ import annotations

from collections.abc import Callable

import classads
from gridmanager.errors import Invalid, shown
from gridmanager.submit import values
from gridmanager.submit.errors import SourceLine
from gridmanager.workflows.graph import DagGraph, ProgressFile
from gridmanager.workflows.settings import CONFIGURATION
from gridmanager.workflows.statements import StatementRefused, Words, number

_OUR_ATTRIBUTES = frozenset(
    {"cmd", "iwd", "jobuniverse", "jobstatus", "gridsite", "gridresource", "dagmanjobid", "dagfile"}
)


def configure(dag: DagGraph, file: str, text: str) -> None:
    for at, line in enumerate(text.split("\n"), 1):
        name, equals, value = (part.strip() for part in line.partition("="))
        if name.startswith("#") or not (name or equals):
            continue
        setting, place = CONFIGURATION.get(name.upper()), SourceLine(file, at)
        try:
            if not setting:
                dag.warn(place, f"{shown(name)} is not honoured")
            elif isinstance(getattr(dag.settings, setting), bool):
                setattr(dag.settings, setting, values.boolean(value))
            else:
                least = -(2**31) if setting == "priority" else 0
                setattr(dag.settings, setting, number(value, "its value", least))
        except Invalid as error:
            raise place.error(f"{name}: {error}") from None


def _environment(dag: DagGraph, text: str, place: SourceLine) -> None:
    """GET needs nothing, because nodes and scripts get the submitter's whole environment."""
    action, *others = text.split(None, 1) or [""]
    if action.upper() not in ("GET", "SET") or not others:
        raise Invalid("GET or SET, or the variables, are missing")
    if action.upper() == "SET":
        dag.environment |= values.environment(others[0])


def _attribute(dag: DagGraph, text: str, place: SourceLine) -> None:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.isascii() and name.isidentifier()):
        raise Invalid("the attribute's name or its '=' is missing")
    if name.lower() in _OUR_ATTRIBUTES or name.lower().startswith("dag_"):
        raise StatementRefused(f"{name} cannot be set, because the DAG needs it as it is")
    dag.attributes[name] = classads.to_json(values.expression(value))


def _dot(dag: DagGraph, text: str, place: SourceLine) -> None:
    words = Words(text)
    file, update = words.take("the file"), False
    while words:
        if words.has("UPDATE"):
            update = True
        elif words.has("DONT_UPDATE"):
            update = False
        elif words.has("DONT_OVERWRITE"):
            dag.warn(place, "DONT-OVERWRITE is not honoured; there is one file, with the latest state")
        elif words.has("INCLUDE"):
            dag.warn(place, f"INCLUDE {shown(words.take('the file'))} is not honoured")
        elif not words.has("OVERWRITE"):
            words.end()
    dag.dot_file = ProgressFile(file, 5 if update else None)


def _status_file(dag: DagGraph, text: str, place: SourceLine) -> None:
    words = Words(text)
    file, seconds = words.take("the file"), 60
    while words:
        if words.has("ALWAYS_UPDATE"):
            dag.warn(place, "ALWAYS-UPDATE is not honoured; the file is written when a node changes")
        else:
            seconds = words.number("the time", 0)
    dag.status_file = ProgressFile(file, seconds)


def _jobstate_log(dag: DagGraph, text: str, place: SourceLine) -> None:
    dag.warn(place, "JOBSTATE_LOG is not honoured; use NODE_STATUS_FILE, or `log` in submit files")


DIRECTIVES: dict[str, Callable[[DagGraph, str, SourceLine], None]] = {
    "ENV": _environment,
    "SET_JOB_ATTR": _attribute,
    "DOT": _dot,
    "NODE_STATUS_FILE": _status_file,
    "JOBSTATE_LOG": _jobstate_log,
}
