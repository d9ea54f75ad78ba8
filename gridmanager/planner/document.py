"""YAML, from the safe C parser's events. Scalars stay as typed, so `010`, `1.10` and `no` remain text."""

from __future__ import annotations

from typing import IO, Any

import yaml

from gridmanager.errors import UserError

MOST_BYTES = 256 << 20
MOST_DEPTH = 32
MOST_REPEATED = 64 << 20
"""The characters that aliases may stand for in all. Each value counts for a few more than it has."""

_OVERHEAD = 16
_NULLS = frozenset(("", "~", "null", "Null", "NULL"))


class LocatedMapping(dict[str, Any]):
    __slots__ = ("line",)
    line: int


def load(path: str) -> Any:
    """Tables, lists, text and None."""
    with open(path, "rb") as file:
        if file.seekable() and (file.seek(0, 2) > MOST_BYTES or file.seek(0)):
            raise UserError(f"{path} is longer than {MOST_BYTES >> 20} MiB")
        try:
            return _build(file)
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{path}{line}: {error.problem} {error.context or ''}".rstrip()) from None
        except yaml.YAMLError:
            raise UserError(f"{path} is not UTF-8 text, or has a control character") from None


def _build(file: IO[bytes]) -> Any:
    next_event: Any = yaml.CSafeLoader(file).get_event
    anchors: dict[str, tuple[Any, int]] = {}
    size = repeated = 0

    def refuse(event: Any, problem: str) -> yaml.MarkedYAMLError:
        return yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)

    def node(event: Any, depth: int) -> Any:
        nonlocal size, repeated
        kind, before = type(event), size
        value: Any
        if kind is yaml.AliasEvent:
            if event.anchor not in anchors:
                raise refuse(event, f"*{event.anchor} names no anchor that is complete")
            value, weight = anchors[event.anchor]
            size, repeated = size + weight, repeated + weight
            if repeated > MOST_REPEATED:
                raise refuse(event, f"the aliases stand for more than {MOST_REPEATED >> 20} MiB")
            return value
        if event.tag and not event.tag.endswith((":str", ":int", ":float", ":bool", ":map", ":seq")):
            raise refuse(event, f"the tag {event.tag} is not supported")
        size += _OVERHEAD
        if kind is yaml.ScalarEvent:
            size += len(value := event.value)
            if value in _NULLS and not event.style and not event.tag:
                value = None
        elif depth > MOST_DEPTH:
            raise refuse(event, f"it is nested more than {MOST_DEPTH} deep")
        elif kind is yaml.SequenceStartEvent:
            value = []
            while type(item := next_event()) is not yaml.SequenceEndEvent:
                value.append(node(item, depth + 1))
        else:
            value = LocatedMapping()
            value.line = event.start_mark.line + 1
            while type(item := next_event()) is not yaml.MappingEndEvent:
                if not isinstance(key := node(item, depth + 1), str) or key in value:
                    raise refuse(
                        item, f"the key {key!r} comes twice" if isinstance(key, str) else "a key is no text"
                    )
                value[key] = node(next_event(), depth + 1)
            if "<<" in value:
                for other in bases if isinstance(bases := value.pop("<<"), list) else [bases]:
                    if not isinstance(other, LocatedMapping):
                        raise refuse(event, "<< takes mappings")
                    value.update({key: each for key, each in other.items() if key not in value})
        if event.anchor:
            anchors[event.anchor] = value, size - before
        return value

    found = None
    while (event := next_event()) is not None:
        if type(event) is yaml.DocumentStartEvent and (document := node(next_event(), 0)) is not None:
            if found is not None:
                raise refuse(event, "a second document begins here; a file can hold one")
            found = document
    return found
