"""Reads a correct command line of the usual form, exactly as `fullparse` would, but without Typer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, get_args, get_origin

from gridmanager.cli.declarations import Call, Command, Field, Group

_UNDERSTOOD = {"help", "metavar", "show_default", "hidden", "autocompletion", "min", "max"}


def parse(group: Group, words: Sequence[str]) -> Call | None:
    """None for any other line: one that asks for help, has a mistake, or joins options as in `-aj`."""
    try:
        name, *others = words[1:] if group.name else words
        return Call(command := group.commands[name], _arguments(command, others))
    except (LookupError, ValueError, StopIteration):
        return None


def _arguments(command: Command, words: list[str]) -> dict[str, Any]:
    if command.syntax == "verbatim":
        if words[:1] in (["-h"], ["--help"]):
            raise ValueError
        return {"rest": words}
    fields = command.fields()
    found = {name: field.default for name, field in fields.items()}
    if command.syntax == "divided":
        end = words.index("--", 1) if "--" in words[1:] else len(words)
        words, found["rest"] = words[:end], words[end + 1 :]
    for name, texts in _words_by_field(fields, words, command.syntax == "ordered").items():
        values = [_converted(fields[name], text) for text in texts]
        found[name] = values if _is_list(fields[name].hint) else values[-1]
    if ... in found.values() or any(one.declaration.settings.keys() - _UNDERSTOOD for one in fields.values()):
        raise ValueError
    return found


def _words_by_field(fields: dict[str, Field], words: list[str], is_ordered: bool) -> dict[str, list[str]]:
    options = {
        spelling: name
        for name, field in fields.items()
        if field.declaration.is_option
        for spelling in field.declaration.names or ["--" + name.replace("_", "-")]
    }
    given: dict[str, list[str]] = {}
    plain, remaining = list[str](), iter(words)
    for word in remaining:
        spelling, equals, text = word.partition("=") if word.startswith("--") else (word, "", "")
        if word == "--":
            plain += remaining
        elif word == "-" or not word.startswith("-"):
            plain += [word, *remaining] if is_ordered else [word]
        elif _item(fields[options[spelling]].hint) is bool:
            given[options[word]] = [word]
        else:
            given.setdefault(options[spelling], []).append(text if equals else next(remaining))
    for name, field in fields.items():
        if plain and not field.declaration.is_option:
            taken = len(plain) if _is_list(field.hint) else 1
            given[name], plain = plain[:taken], plain[taken:]
    if plain:
        raise ValueError
    return given


def _converted(field: Field, text: str) -> Any:
    value, settings = _item(field.hint)(text), field.declaration.settings
    if ("min" in settings and value < settings["min"]) or ("max" in settings and value > settings["max"]):
        raise ValueError
    return value


def _is_list(hint: Any) -> bool:
    return any(get_origin(part) is list for part in (hint, *get_args(hint)))


def _item(hint: Any) -> Any:
    """The type of one value: `str` for `list[str] | None`."""
    return _item(parts[0]) if (parts := get_args(hint)) else hint
