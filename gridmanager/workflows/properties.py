"""The statements that set a property of a node, or of ALL_NODES: each gives a name and the new values."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

from gridmanager.errors import Invalid, shown
from gridmanager.workflows.graph import Script, Tolerance, Variable
from gridmanager.workflows.statements import Words, keyword, number, pairs

MACROS = frozenset(
    {"$NODE", "$JOB", "$RETRY", "$MAX_RETRIES", "$DAGID", "$DAG_STATUS"}
    | {"$NODE_COUNT", "$QUEUED_COUNT", "$DONE_COUNT", "$FAILED_COUNT", "$FUTILE_COUNT"}
)
JOB_MACROS = frozenset(
    {"$JOBID", "$CLUSTERID", "$JOB_COUNT", "$JOB_ABORT_COUNT", "$SUCCESS", "$RETURN", "$PRE_SCRIPT_RETURN"}
    | {"$EXIT_CODES", "$EXIT_CODE_COUNTS", "$EXIT_CODE_LIST"}
)
"""The macros that describe the node's jobs, and so mean nothing to a PRE script."""

_VARIABLE = re.compile(r"(?:\+|my\.)?\w[\w.]*", re.ASCII | re.IGNORECASE)
_POSITION = re.compile(r"(PREPEND|APPEND)\s+(?![\s=])", re.IGNORECASE)

Assignment = tuple[str, dict[str, Any]]


def script(text: str) -> Assignment:
    """As in DAGMan, a script's words are split at blanks, and quotes are ordinary characters."""
    words = iter(text.split())
    defer = debug = None
    while (word := keyword(next(words, ""))) not in ("PRE", "POST", "HOLD"):
        if word == "DEFER":
            defer = number(next(words, ""), "DEFER's exit code"), number(next(words, ""), "its time", 0)
        elif word == "DEBUG":
            debug = next(words, ""), next(words, "").upper()
            if debug[1] not in ("STDOUT", "STDERR", "ALL"):
                raise Invalid("DEBUG needs a file, and then STDOUT, STDERR or ALL")
        else:
            raise Invalid("PRE, POST or HOLD is missing")
    name, command = next(words, ""), tuple(words)
    if not command:
        raise Invalid("the node or its script is missing")
    for argument in command[1:]:
        if word == "PRE" and argument.upper() in JOB_MACROS:
            raise Invalid(f"{argument} has no value before the node's job has run")
    return name, {word.lower(): Script(command, defer, debug)}


def variables(text: str) -> Assignment:
    name, *others = text.split(None, 1) or [""]
    rest, append = "".join(others), None
    if position := _POSITION.match(rest):
        rest, append = rest[position.end() :], position[1].upper() == "APPEND"
    found = [Variable(key, value, append) for key, value in pairs(rest)]
    if not found:
        raise Invalid("the node or its variables are missing")
    for key, _, _ in found:
        if not _VARIABLE.fullmatch(key) or key.lower().startswith("queue"):
            raise Invalid(
                f"{shown(key)} cannot be a name: it takes letters, digits and _, and not 'queue' first"
            )
    return name, {"variables": found}


def _by_words(read: Callable[[Words], dict[str, Any]]) -> Callable[[str], Assignment]:
    def parse(text: str) -> Assignment:
        words = Words(text)
        assignment = words.take("the node"), read(words)
        words.end()
        return assignment

    return parse


def _retry(words: Words) -> dict[str, Any]:
    retries = words.number("the number of retries", 0)
    unless = words.number("the exit code") if words.has("UNLESS_EXIT") else None
    return {"retries": retries} if unless is None else {"retries": retries, "unless_exit": unless}


def _abort(words: Words) -> dict[str, Any]:
    code = words.number("the exit code")
    return {"abort": (code, words.number("the DAG's exit code", 0, 255) if words.has("RETURN") else None)}


def _tolerance(words: Words) -> dict[str, Any]:
    amount = words.take("the number of failures")
    percent = amount.endswith("%") or words.has("%")
    fail_fast = True if words.has("FAIL_FAST") else False if words.has("WAIT") else None
    failures = number(amount.removesuffix("%"), "the number of failures", 0)
    return {"tolerance": Tolerance(failures, percent, fail_fast)}


PROPERTIES: dict[str, Callable[[str], Assignment]] = {
    "SCRIPT": script,
    "VARS": variables,
    "RETRY": _by_words(_retry),
    "ABORT_DAG_ON": _by_words(_abort),
    "TOLERANCE": _by_words(_tolerance),
    "PRE_SKIP": _by_words(lambda words: {"pre_skip": words.number("the exit code", 1, 255)}),
    "PRIORITY": _by_words(lambda words: {"priority": words.number("the priority")}),
    "CATEGORY": _by_words(lambda words: {"category": words.take("the category")}),
    "DONE": _by_words(lambda words: {"done": True}),
}
