"""Functions of dates and durations."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from classads import clock
from classads.functions.registry import LENIENT, builtin
from classads.scope import NestedAd, Scope
from classads.values import ERROR, UNDEFINED, AbsTime, RelTime, to_integer, truncate

_FIELDS = ("Year", "Month", "Day", "Hours", "Minutes", "Seconds")


@builtin("time")
def _time() -> int:
    return int(time.time())


@builtin("currentTime")
def _now() -> AbsTime:
    return clock.local_time(_time())


@builtin("timeZoneOffset")
def _zone() -> RelTime:
    return RelTime(_now().offset)


@builtin("dayTime")
def _day_time() -> RelTime:
    now = _now()
    return RelTime((now + now.offset) % 86400)


@builtin("absTime")
def _absolute(value: Any = None, offset: Any = None) -> Any:
    if value is None:
        return _now()
    if offset is not None and type(offset) not in (int, float, RelTime):
        return ERROR
    if type(value) is str:
        value = clock.parse_absolute(value)
    elif type(value) is AbsTime or value is UNDEFINED:
        return value
    elif type(value) not in (int, float, RelTime):
        return ERROR
    if offset is not None:
        return AbsTime(to_integer(value), truncate(offset))
    return value if type(value) is AbsTime else clock.local_time(to_integer(value))


@builtin("relTime", passes=LENIENT)
def _relative(value: Any) -> Any:
    if type(value) is str:
        return float(clock.parse_relative(value))
    return RelTime(value) if type(value) in (int, float, AbsTime, RelTime) else ERROR


def _field(name: str, of_date: Callable[[time.struct_time], int] | None, of_span: int | None = None) -> None:
    @builtin(name)
    def field(value: Any) -> Any:
        if type(value) is AbsTime and of_date is not None:
            return of_date(time.localtime(value))
        if type(value) is RelTime and of_span is not None:
            return int(clock.split_span(value)[of_span]) * (-1 if value < 0 else 1)
        return ERROR


_field("getYear", lambda date: date.tm_year)
_field("getMonth", lambda date: date.tm_mon)
_field("getDayOfYear", lambda date: date.tm_yday - 1)
_field("getDayOfMonth", lambda date: date.tm_mday)
_field("getDayOfWeek", lambda date: (date.tm_wday + 1) % 7)
_field("getDays", None, 0)
_field("getHours", lambda date: date.tm_hour, 1)
_field("getMinutes", lambda date: date.tm_min, 2)
_field("getSeconds", lambda date: date.tm_sec, 3)


def _moment(value: Any) -> AbsTime:
    if type(value) is AbsTime:
        return value
    if type(value) not in (int, float):
        raise ValueError("not a time")
    return clock.local_time(truncate(value))


@builtin("splitTime", passes=LENIENT)
def _split_time(value: Any) -> Scope:
    if type(value) is RelTime:
        parts = list(clock.split_span(value))
        if value < 0:  # The largest unit in use carries the sign.
            parts[next(place for place, part in enumerate(parts) if part)] *= -1
        return Scope(NestedAd.of(Type="RelativeTime", **dict(zip(("Days", *_FIELDS[3:]), parts))))
    moment = _moment(value)
    fields = dict(zip(_FIELDS, time.gmtime(moment + moment.offset)))
    return Scope(NestedAd.of(Type="AbsoluteTime", **fields, Offset=moment.offset))


@builtin("formatTime", object, str)
def _format_time(value: Any = None, template: str = "%c") -> str:
    if type(value) is Scope:
        found = (value.value(name, name.lower()) for name in _FIELDS)
        defaults = (1900, 1, 0, 0, 0, 0)
        wall = clock.epoch_seconds(*(n if type(n) is int else default for n, default in zip(found, defaults)))
    else:
        moment = _now() if value is None else _moment(value)
        wall = moment + moment.offset
    # HTCondor gives strftime no zone, so %Z is the local standard one.
    return time.strftime(template, (*time.gmtime(wall)[:8], 0))


@builtin("interval")
def _interval(value: Any) -> str:
    total = to_integer(value)
    days, hours, minutes, seconds = clock.split_span(total)
    sign = "-" if total < 0 else ""
    if days:
        return f"{sign}{days}+{hours:02}:{minutes:02}:{seconds:02}"
    if hours:
        return f"{sign}{hours}:{minutes:02}:{seconds:02}"
    return f"{sign}{minutes}:{seconds:02}" if minutes else f"{sign}{seconds}"
