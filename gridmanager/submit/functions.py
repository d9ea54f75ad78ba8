"""The macro functions: `$INT(...)`, `$Fn(...)` and the rest. Each gets its body already expanded."""

from __future__ import annotations

import functools
import math
import os
import re
from collections.abc import Callable
from random import Random
from typing import Protocol

import classads
from gridmanager.errors import Invalid, shown

from . import cells, values


class MacroSource(Protocol):
    """What the functions read of the macro table."""

    directory: str
    variable: Callable[[str], str | None]
    random: Random
    varied: bool

    def get(self, name: str) -> str | None: ...


_FORMAT = re.compile(r"((?:[^%]|%%)*%[-+ #0]*\d{0,4}(?:\.\d{0,4})?)(?:hh?|ll?|L)?([a-zA-Z])((?:[^%]|%%)*)")


def _argument(macros: MacroSource, text: str) -> str:
    return cells.plain(_text(macros, text))


def _text(macros: MacroSource, text: str) -> str:
    """An argument is the name of a macro or, failing that, stands for itself."""
    text = text.strip()
    value = macros.get(text.lower())
    return text if value is None else value


def _formatted(template: str, conversions: str, value: object) -> str:
    match = _FORMAT.fullmatch(template)
    if not match or match[2] not in conversions:
        raise Invalid(f"{shown(template)} is not a format for this value; use one such as %{conversions[0]}")
    if isinstance(value, int) and match[2] in "ouxX":
        value %= 2**64
    return "".join(match.groups()) % value


def _env(macros: MacroSource, body: str) -> str:
    name, colon, default = body.partition(":")
    return value if (value := macros.variable(name)) is not None else default if colon else "UNDEFINED"


def _int(macros: MacroSource, body: str) -> str:
    name, _, template = body.partition(",")
    return _formatted(template or "%d", "diouxXeEfFgG", values.integer(_argument(macros, name)))


def _real(macros: MacroSource, body: str) -> str:
    name, _, template = body.partition(",")
    text = _formatted(template or "%.16G", "feEFgG", float(values.number(_argument(macros, name))))
    return text + ".0" if template and "." not in text else text


def _string(macros: MacroSource, body: str) -> str:
    name, _, template = body.partition(",")
    text = _text(macros, name)
    value = values.constant(text)
    return _formatted(template or "%s", "s", value if isinstance(value, str) else text)


def _eval(macros: MacroSource, body: str) -> str:
    text = _argument(macros, body)
    try:
        value = classads.parse(text, "old").evaluate()
    except classads.ParseError:
        return text
    return value if isinstance(value, str) else _printed(value)


def _printed(value: object) -> str:
    """Lists and reals are spelled as condor_submit spells them, because this text reaches programs."""
    if isinstance(value, list):
        return "{ " + ",".join(map(_printed, value)) + " }"
    if isinstance(value, float) and value and math.isfinite(value):
        return f"{value:.15E}"
    return str(classads.ClassAd({"value": value}).lookup("value"))


def _choices(macros: MacroSource, text: str) -> list[str]:
    listed = text if "," in text else _argument(macros, text)
    if not listed:
        raise Invalid("the list to choose from is empty; give items with commas between them")
    return [item.strip() for item in listed.split(",")]


def _choice(macros: MacroSource, body: str) -> str:
    name, _, listed = body.partition(",")
    index, choices = values.integer(_argument(macros, name)), _choices(macros, listed)
    if not 0 <= index < len(choices):
        raise Invalid(f"$CHOICE has no item {index}; its list has items 0 to {len(choices) - 1}")
    return choices[index]


def _random_choice(macros: MacroSource, body: str) -> str:
    macros.varied = True
    return macros.random.choice(_choices(macros, body))


def _random_integer(macros: MacroSource, body: str) -> str:
    macros.varied = True
    numbers = [values.integer(_argument(macros, part)) for part in body.split(",")]
    if len(numbers) == 2:
        numbers.append(1)
    if len(numbers) != 3 or numbers[0] > numbers[1] or numbers[2] < 1:
        raise Invalid("write $RANDOM_INTEGER(min, max) or (min, max, step), with min <= max and step >= 1")
    return str(macros.random.randrange(numbers[0], numbers[1] + 1, numbers[2]))


def _substr(macros: MacroSource, body: str) -> str:
    name, *bounds = body.split(",")
    if len(bounds) not in (1, 2):
        raise Invalid("write $SUBSTR(name, start) or $SUBSTR(name, start, length)")
    start, *length = (values.integer(_argument(macros, bound)) for bound in bounds)
    return (macros.get(name.strip().lower()) or "")[start:][: length[0] if length else None]


def _basename(macros: MacroSource, body: str) -> str:
    name, _, suffix = body.partition(",")
    return _file_parts("nx", macros, name).removesuffix(suffix.strip())


def _file_parts(options: str, macros: MacroSource, body: str) -> str:
    path = _text(macros, body)
    if len(path) > 1 and path[0] == path[-1] and path[0] in "'\"":
        path = path[1:-1]
    if "f" in options:
        path = os.path.join(macros.directory, path.removeprefix("./"))
    if "u" in options:
        path = path.replace("\\", "/")
    cut = path.rfind("/") + 1
    folder, (stem, extension) = path[:cut], os.path.splitext(path[cut:])
    if "d" in options:
        folder = "/".join(folder.split("/")[-1 - options.count("d") :])
    wants_folder = "p" in options or "d" in options
    if wants_folder and "x" in options:
        path = folder + stem + extension
    elif "n" in options:
        path = (folder if wants_folder else "") + stem + (extension if "x" in options else "")
    elif wants_folder:
        path = folder.removesuffix("/") if "b" in options else folder
    elif "x" in options:
        path = extension[1:] if "b" in options else extension
    if "w" in options:
        path = path.replace("/", "\\")
    quote = "" if "q" not in options else "'" if "a" in options else '"'
    return quote + path + quote


Function = Callable[[MacroSource, str], str]

_FUNCTIONS: dict[str, Function] = {
    "BASENAME": _basename,
    "CHOICE": _choice,
    "DIRNAME": functools.partial(_file_parts, "p"),
    "ENV": _env,
    "EVAL": _eval,
    "INT": _int,
    "RANDOM_CHOICE": _random_choice,
    "RANDOM_INTEGER": _random_integer,
    "REAL": _real,
    "STRING": _string,
    "SUBSTR": _substr,
}

NAME_PATTERN = "|".join([*_FUNCTIONS, "F(?i:[abdfnpquwx]*)"])


def named(name: str) -> Function:
    """The function for a name that matches NAME_PATTERN."""
    return _FUNCTIONS.get(name) or functools.partial(_file_parts, name[1:].lower())
