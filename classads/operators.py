"""The operators that evaluate all their operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from classads.scope import Scope
from classads.values import ERROR, INT_MAX, NUMBERS, UNDEFINED, AbsTime, RelTime, encode, truncate, wrap

Binary = Callable[[Any, Any], Any]


def _mismatch(left: Any, right: Any = None) -> Any:
    """The result for operands of the wrong types: error outranks undefined, which outranks the rest."""
    if left is ERROR or right is ERROR:
        return ERROR
    return UNDEFINED if left is UNDEFINED or right is UNDEFINED else ERROR


def _comparison(test: Binary) -> Binary:
    def compare(left: Any, right: Any) -> Any:
        kind = type(left)
        if kind is type(right):
            if kind is str:
                if left.isascii() and right.isascii():
                    return test(left.lower(), right.lower())
                return test(encode(left).lower(), encode(right).lower())
            if kind in NUMBERS or kind is AbsTime or kind is RelTime:
                return test(left, right)
        elif kind in NUMBERS and type(right) in NUMBERS:
            return test(float(left), float(right))
        return _mismatch(left, right)

    return compare


def identical(left: Any, right: Any) -> Any:
    kind = type(left)
    if kind is not type(right):
        return False
    if kind is Scope or isinstance(left, list):
        return ERROR
    return left == right and (kind is not AbsTime or left.offset == right.offset)


def _not_identical(left: Any, right: Any) -> Any:
    same = identical(left, right)
    return same if same is ERROR else not same


def quotient(left: int, right: int) -> int:
    """Divide, rounding towards zero."""
    return left // right if (left < 0) == (right < 0) else -(-left // right)


def real_quotient(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


def _arithmetic(integers: Binary, reals: Binary | None, times: dict[tuple[type, type], type]) -> Binary:
    """`times` gives the type of the result for each pair of operand types that involves a time."""

    def calculate(left: Any, right: Any) -> Any:
        first, second = type(left), type(right)
        if first in NUMBERS and second in NUMBERS:
            if first is not float and second is not float:
                result = integers(left, right)
                return result if result is ERROR else wrap(result)
            if reals is None:
                return ERROR
            result = reals(float(left), float(right))
            return ERROR if result == math.inf else result  # HTCondor lets -inf and NaN through.
        kind = times.get((first, second))
        if kind is None or reals is None:
            return _mismatch(left, right)
        if kind is RelTime:
            return RelTime(reals(left, right))
        offset = (left if first is AbsTime else right).offset
        return AbsTime(wrap(integers(truncate(left), truncate(right))), offset)

    return calculate


def _bitwise(combine: Binary) -> Binary:
    def calculate(left: Any, right: Any) -> Any:
        if type(left) is int and type(right) is int:
            return wrap(combine(left, right))
        return _mismatch(left, right)

    return calculate


# HTCondor leaves counts outside 0..63 to the processor, which takes their low six bits.
def _shift_right(number: int, count: int) -> int:
    return number >> (count & 63 if number >= 0 else min(max(count, 0), 63))


def _shift_in_zeros(number: int, count: int) -> int:
    return number >> (count & 63) if number >= 0 else (number >> 1 & INT_MAX) >> (count - 1 & 63)


def subscript(container: Any, index: Any) -> Any:
    if isinstance(container, list) and type(index) is int:
        return container[index] if 0 <= index < len(container) else ERROR
    if type(container) is Scope and type(index) is str:
        key = index.lower()
        return UNDEFINED if container.ad._find(index, key) is None else container.value(index, key)
    return _mismatch(container, index)


def _negate(value: Any) -> Any:
    kind = type(value)
    if kind is int:
        return wrap(-value)
    return kind(-value) if kind is float or kind is RelTime else _mismatch(value)


COMPARISONS: dict[str, Binary] = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_SHIFTED: dict[tuple[type, type], type] = {(AbsTime, RelTime): AbsTime, (RelTime, RelTime): RelTime}
_SCALED: dict[tuple[type, type], type] = {(RelTime, int): RelTime, (RelTime, float): RelTime}

BINARY: dict[str, Binary] = {
    **{symbol: _comparison(test) for symbol, test in COMPARISONS.items()},
    "=?=": identical,
    "=!=": _not_identical,
    "+": _arithmetic(operator.add, operator.add, {**_SHIFTED, (RelTime, AbsTime): AbsTime}),
    "-": _arithmetic(operator.sub, operator.sub, {**_SHIFTED, (AbsTime, AbsTime): RelTime}),
    "*": _arithmetic(
        operator.mul, operator.mul, {**_SCALED, (int, RelTime): RelTime, (float, RelTime): RelTime}
    ),
    "/": _arithmetic(lambda a, b: min(quotient(a, b), INT_MAX) if b else ERROR, real_quotient, _SCALED),
    "%": _arithmetic(lambda a, b: a - b * quotient(a, b) if b else ERROR, None, {}),
    "&": _bitwise(operator.and_),
    "|": _bitwise(operator.or_),
    "^": _bitwise(operator.xor),
    "<<": _bitwise(lambda number, count: number << (count & 63)),
    ">>": _bitwise(_shift_right),
    ">>>": _bitwise(_shift_in_zeros),
}
UNARY: dict[str, Callable[[Any], Any]] = {
    "-": _negate,
    "+": lambda value: value if type(value) in (int, float, RelTime) else _mismatch(value),
    "!": lambda value: not value if type(value) in NUMBERS else _mismatch(value),
    "~": lambda value: ~value if type(value) is int else _mismatch(value),
}
