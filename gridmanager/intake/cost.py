"""Bounds on the time that a remote user's expressions can take from the manager.

A constraint is evaluated in one place, under a timer. An expression in a job is evaluated everywhere and
for as long as the job lasts, so it must be of a form that cannot be slow.
"""

from __future__ import annotations

import functools
import math
import re
import signal
import time
from collections.abc import Callable
from typing import NoReturn

import classads
from classads import tree
from classads.parser import parse_expression
from classads.scope import SCOPE_NAMES
from gridmanager.attributes import BY_NAME, ValueKind
from gridmanager.errors import UserError
from gridmanager.jobs.job import MATCHED
from gridmanager.validation import parse_constraint

LONGEST_CONSTRAINT = 16_384
FIRST_SECONDS = 0.25
SECONDS_FOR_EACH_AD = 0.0002

_TICK_SECONDS = 0.02
_LONGEST = {ValueKind.AMOUNT: 256, ValueKind.EXPRESSION: 2048}
_MAY_READ = {
    ValueKind.AMOUNT: {ValueKind.FLAG, ValueKind.NUMBER, ValueKind.TEXT},
    ValueKind.EXPRESSION: {ValueKind.FLAG, ValueKind.NUMBER, ValueKind.TEXT, ValueKind.AMOUNT},
}
"""So no chain of references is longer than two, and none leads to a long text."""
_LINEAR = """
    ifthenelse isundefined iserror isstring isinteger isreal isboolean int real bool string floor ceil
    ceiling round pow quantize min max sum avg size member time random strcat substr toupper tolower strcmp
    stricmp stringlistmember stringlistimember stringlistsize versioncmp versionlt versionle versioneq
    versionge versiongt version_in_range regexp
"""
_LOOK_AT_THE_HOST = frozenset({"userhome", "usermap", "debug", "eval"})
"""Or can call one that does."""
_SHORT_NAMES = ("machine", "name", "site")
_MOST_REPEATS, _MOST_BRANCHES, _MOST_PATTERNS = 2, 8, 4


class _OutOfTime(BaseException):
    """Nothing inside an evaluation catches it."""


class _Alarm:
    """Python's regular expressions look for signals as they backtrack, and nothing else can stop them.

    The timer counts the CPU time of all threads, and its signal may come late, so the handler decides.
    """

    def __init__(self) -> None:
        self._deadline = math.inf
        self._installed = False

    def run(self, work: Callable[[], bool], deadline: float) -> bool:
        if not self._installed:
            signal.signal(signal.SIGVTALRM, self._ring)
            self._installed = True
        signal.setitimer(signal.ITIMER_VIRTUAL, _TICK_SECONDS, _TICK_SECONDS)
        try:
            self._deadline = deadline
            return work()
        finally:
            self._stop()

    def _ring(self, *_: object) -> None:
        if time.thread_time() > self._deadline:
            self._stop()
            raise _OutOfTime

    def _stop(self) -> None:
        self._deadline = math.inf
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)


_ALARM = _Alarm()


class BoundedConstraint:
    """It is given up once it has used more time than the ads that it has seen allow."""

    def __init__(self, text: str, charge: Callable[[float], None]) -> None:
        if len(text) > LONGEST_CONSTRAINT:
            raise UserError(f"the constraint is longer than {LONGEST_CONSTRAINT:,} characters")
        self._expression = parse_constraint(text)
        for node in tree.walk(parse_expression(text)):
            if node.kind == tree.CALL and node.value.lower() in _LOOK_AT_THE_HOST:
                raise UserError(f"a remote user's constraint cannot call {node.value}()")
        self._charge = charge
        self._seconds = FIRST_SECONDS

    def holds(self, my: classads.ClassAd, /) -> bool:
        start = time.thread_time()
        try:
            held = _ALARM.run(lambda: self._expression.holds(my), start + self._seconds)
        except _OutOfTime:
            self._give_up()
        finally:
            self._charge(spent := time.thread_time() - start)
        self._seconds = min(self._seconds - spent + SECONDS_FOR_EACH_AD, FIRST_SECONDS)
        if self._seconds < 0:
            self._give_up()
        return held

    def _give_up(self) -> NoReturn:
        raise UserError("the constraint takes too long to evaluate; make it simpler") from None


@functools.lru_cache(maxsize=1024)
def check_expression(text: str, kind: ValueKind) -> None:
    """Raises ValueError saying what is wrong with it."""
    if len(text) > _LONGEST[kind]:
        raise ValueError(f"is longer than {_LONGEST[kind]:,} characters")
    nodes, patterns = list(tree.walk(parse_expression(text))), 0
    qualifiers = [node.children[0] for node in nodes if node.kind == tree.SELECT]
    for node in nodes:
        if node.kind in (tree.RECORD, tree.INDEX):
            raise ValueError("cannot use square brackets")
        if node.kind in (tree.NAME, tree.ROOT, tree.SELECT):
            if node.value.lower() in SCOPE_NAMES and node not in qualifiers:
                raise ValueError("cannot use a whole ad as a value")
            if (
                (read := BY_NAME.get(node.value.lower()))
                and read.remote
                and read.remote not in _MAY_READ[kind]
            ):
                raise ValueError(f"cannot refer to {read.name}")
            if node.value.upper().startswith(MATCHED):
                raise ValueError(f"cannot refer to {node.value}")
        elif node.kind == tree.CALL and node.value.lower() not in _LINEAR.split():
            raise ValueError(f"cannot call {node.value}()")
        elif node.kind == tree.CALL and node.value.lower() == "regexp":
            if kind is ValueKind.AMOUNT or (patterns := patterns + 1) > _MOST_PATTERNS:
                raise ValueError("has too many calls of regexp()")
            _check_pattern(node)


def _check_pattern(call: tree.Node) -> None:
    if len(call.children) < 2 or call.children[0].kind != tree.LITERAL:
        raise ValueError("must give regexp() its pattern in quotes")
    pattern, subject = str(call.children[0].value), call.children[1]
    plain = all(option.kind == tree.LITERAL and option.value in ("", "i") for option in call.children[2:])
    if subject.kind not in (tree.NAME, tree.SELECT) or not plain:
        raise ValueError('must give regexp() an attribute to search, and no option but "i"')
    marks = re.sub(r"\\\\|\\[.*+?|()]", "_", pattern)
    repeats = len(re.findall(r"[*+?{]", marks))
    if re.search(r"\)[*+?{]|\(\?|\\[^dswDSWb-]", marks) or marks.count("|") > _MOST_BRANCHES:
        raise ValueError("has a pattern that could backtrack for long: repeat no group, and keep it simple")
    if repeats > (_MOST_REPEATS if subject.value.lower() in _SHORT_NAMES else 0):
        raise ValueError(f"can use *, + and ? only {_MOST_REPEATS} times, and on Machine, Name or Site")
