"""Type tests, conversions and arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from classads.functions.registry import LENIENT, builtin
from classads.operators import quotient
from classads.scope import Scope
from classads.values import ERROR, NUMBERS, UNDEFINED, AbsTime, RelTime, to_integer, to_real, truncate, wrap


def _type_test(name: str, kind: type) -> None:
    builtin(name)(lambda value: type(value) is kind)


_type_test("isString", str)
_type_test("isInteger", int)
_type_test("isReal", float)
_type_test("isBoolean", bool)
_type_test("isClassAd", Scope)
_type_test("isAbsTime", AbsTime)
_type_test("isRelTime", RelTime)
builtin("isList")(lambda value: isinstance(value, list))
builtin("isUndefined")(lambda value: value is UNDEFINED)
builtin("isError")(lambda value: value is ERROR)
builtin("debug")(lambda value: value)
builtin("int", passes=LENIENT)(to_integer)
builtin("real", passes=LENIENT)(to_real)


@builtin("bool", passes=LENIENT)
def _bool(value: Any) -> Any:
    if type(value) is str:
        return {"true": True, "false": False}.get(value.lower(), UNDEFINED)
    if type(value) is RelTime:
        return truncate(value) != 0
    return bool(value) if type(value) in NUMBERS else ERROR


def _whole(rounding: Callable[[float], int], number: float) -> float:
    """Round as C does: to a real, keeping the sign of zero and whatever is not finite."""
    return math.copysign(rounding(number), number) if math.isfinite(number) else number


def _rounding(name: str, rounding: Callable[[float], int]) -> None:
    builtin(name)(lambda value: value if type(value) is int else truncate(_whole(rounding, to_real(value))))


_rounding("floor", math.floor)
_rounding("ceil ceiling", math.ceil)
_rounding("round", round)


@builtin("pow")
def _pow(base: Any, exponent: Any) -> Any:
    x, y = to_real(base), to_real(exponent)
    try:
        power = math.pow(x, y)
    except (OverflowError, ValueError):
        infinity = math.copysign(math.inf, x) if y % 2 == 1 else math.inf
        power = math.nan if x < 0 and y % 1 else infinity
    return truncate(power) if type(base) is int and type(exponent) is int and exponent >= 0 else power


@builtin("quantize")
def _quantize(value: Any, step: Any) -> Any:
    number = to_real(value)
    if isinstance(step, list):
        for candidate in step:
            if to_real(candidate) >= number:
                return candidate
        step = step[-1] if step else 0
    size = to_real(step)
    if abs(size) <= 1e-8:
        return value
    if type(value) is int and type(step) is int:
        return wrap(quotient(wrap(value + step - 1), step) * step)
    return _whole(math.ceil, number / size) * size


@builtin("random")
def _random(limit: Any = 1.0) -> Any:
    import random  # Slow to import, and seldom needed.

    if type(limit) not in (int, float) or limit <= 0:
        return ERROR
    return random.randrange(limit) if type(limit) is int else random.random() * limit
