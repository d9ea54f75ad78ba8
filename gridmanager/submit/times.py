"""Durations and moments, as people type them."""

import contextlib
import datetime
import math
import re

import classads
from gridmanager.errors import Invalid, shown

_UNITS = {
    name: seconds
    for seconds, names in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?)\s*([a-z]+)[\s,]*")
_CLOCK = re.compile(r"(?:([0-9]{1,4})[-:])?([0-9]{1,6}):([0-5][0-9]):([0-5][0-9])")
_SHORT_CLOCK = re.compile(r"[0-9]+(-[0-9]+(:[0-9]+)?|:[0-9]+)")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_NOW = re.compile(r"\btime\s*\(\s*\)", re.IGNORECASE)
_YEAR_2001 = 1_000_000_000


def duration(text: str) -> int | None:
    """The seconds in `90m`, `1 h 30 min`, `1:30:00` or `2-00:00:00`. None for text of another form."""
    text = text.strip("\"' ").lower()
    if clock := _CLOCK.fullmatch(text):
        return sum(
            int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True)
        )
    if _SHORT_CLOCK.fullmatch(text):
        raise Invalid(f"{shown(text)} can be read in two ways; write units, as in 1h30m, or 1:30:00")
    parts = _PART.findall(text)
    if not parts or _PART.sub("", text) or any(unit not in _UNITS for _, unit in parts):
        return None
    return math.ceil(round(sum(float(number) * _UNITS[unit] for number, unit in parts), 6))


def moment(text: str, now: int) -> int:
    """Seconds since 1970, from those, an ISO date, `+DURATION`, or an expression in which it is `now`."""
    if _DATE.match(date := text.strip("\"'")):
        try:
            return int(datetime.datetime.fromisoformat(date).timestamp())
        except (ValueError, OverflowError) as error:
            raise Invalid(f"{shown(text)} is not a time ({error}); write 2030-01-31 18:00") from None
    if text.startswith("+") and (seconds := duration(text[1:])) is not None:
        return now + seconds
    with contextlib.suppress(classads.ParseError):
        clock = classads.ClassAd({"CurrentTime": now, "QDate": now})
        value = classads.parse(_NOW.sub("CurrentTime", text), "old").evaluate(clock)
        if isinstance(value, int | float) and _YEAR_2001 <= value < 1e12:
            return int(value)
    raise Invalid(
        f"{shown(text)} is not a time; write 2030-01-31 18:00, +2h, time() + 7200, or seconds since 1970"
    )
