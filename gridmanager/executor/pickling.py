"""Turns a call into the pieces that `runner` reads, and into a digest that is the same in a later program."""

from __future__ import annotations

import base64
import functools
import hashlib
import io
import operator
import pickle
import re
import secrets
import threading
import types
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from gridmanager.executor import runner
from gridmanager.executor.classes import namesake
from gridmanager.executor.future import Part, Piece, TaskFuture

_PLAIN = frozenset({int, float, bool, type(None)})
_OF_CODE = ("co_name", "co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars")
_OF_CALLS = ("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags", "co_exceptiontable")
_CACHED = type(functools.cache(int))
_RANDOM_ID = re.compile("[0-9a-f]{32}")
_class_ids: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


class Pickled(NamedTuple):
    text: str
    parts: Sequence[Part] = ()
    futures: Sequence[TaskFuture[Any]] = ()
    """Those whose results it needs."""


class _TooLarge(Exception):
    pass


class _Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > runner.LARGEST_INLINE:
            raise _TooLarge
        return super().write(data)


class _Apart(NamedTuple):
    """Stands for an argument that is a piece of its own."""

    text: str

    def __reduce__(self) -> Any:
        return runner.piece_of, (self.text,)


class _Cache(NamedTuple):
    """Stands for the decorator `functools.lru_cache(…)`."""

    maxsize: int | None
    typed: bool

    def __reduce__(self) -> Any:
        return functools.lru_cache, tuple(self)


class _ByValue(cloudpickle.Pickler):  # type: ignore[misc]
    """Also sends the main program's cached functions, which cloudpickle would only name."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is _CACHED and value.__module__ == "__main__":
            return operator.call, (_Cache(**value.cache_parameters()), value.__wrapped__)
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple):
            arguments = (
                self.id_of(value, one) if isinstance(one, str) and _RANDOM_ID.fullmatch(one) else one
                for one in reduced[1]
            )
            return reduced[0], tuple(arguments), *reduced[2:]
        return reduced

    def id_of(self, kind: type, random: str) -> str:
        """By this a worker knows a class again, also in the result of an earlier program's task."""
        if "." in kind.__qualname__ or namesake(kind) is not kind:  # it could not be found by its name
            return random
        return _class_ids.get(kind) or _class_ids.setdefault(kind, digest_of(kind))


def dumps(value: object) -> bytes:
    _ByValue(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(_ByValue):
    def __init__(self, file: io.BytesIO, futures: list[TaskFuture[Any]]) -> None:
        super().__init__(file)
        self._futures = futures

    def reducer_override(self, value: Any) -> Any:
        if type(value) is types.CodeType:  # cloudpickle may leave out its file, which a traceback needs
            make, fields = self.dispatch_table[types.CodeType](value)
            return make, tuple(value.co_filename if one == "<dynamic-code>" else one for one in fields)
        if not isinstance(value, TaskFuture):
            return super().reducer_override(value)
        self._futures.append(value)
        return runner.result_of, (value.key,)


class Pieces:
    """Makes pieces, with the large ones as files in a folder. Equal ones share a file."""

    def __init__(self, folder: Path, outlive_us: bool) -> None:
        self._folder, self._outlive_us = folder, outlive_us
        self._parts: weakref.WeakValueDictionary[str, Part] = weakref.WeakValueDictionary()
        self._writing = threading.Lock()

    def of(self, value: object) -> Pickled:
        futures: list[TaskFuture[Any]] = []
        _Pickler(file := io.BytesIO(), futures).dump(value)
        text, part = self._piece(file.getvalue())
        return Pickled(text, [part] if part else (), futures)

    def of_arguments(self, arguments: Sequence[object], keywords: Mapping[str, object]) -> Pickled:
        """Each large one is a file of its own, so that it travels once however many tasks have it."""
        if not keywords and _PLAIN.issuperset(map(type, arguments)) and len(arguments) < 100:
            text, part = self._piece(pickle.dumps((arguments, {})))
            return Pickled(text, [part] if part else ())
        futures: list[TaskFuture[Any]] = []
        try:
            _Pickler(file := _Buffer(), futures).dump((arguments, keywords))
            return Pickled(self._piece(file.getvalue()).text, (), futures)
        except _TooLarge:
            each = {id(value): self.of(value) for value in (*arguments, *keywords.values())}
        apart = {key: _Apart(one.text) for key, one in each.items()}
        whole = self.of(
            ([apart[id(value)] for value in arguments], {k: apart[id(v)] for k, v in keywords.items()})
        )
        parts = [part for one in (whole, *each.values()) for part in one.parts]
        return Pickled(whole.text, parts, [future for one in each.values() for future in one.futures])

    def _piece(self, data: bytes) -> Piece:
        if len(data) <= runner.LARGEST_INLINE:
            return Piece(base64.b64encode(data).decode())
        start = runner.part_name(data, "")
        with self._writing:
            if (part := self._parts.get(start)) is None:
                (path := self._folder / f"{start}{secrets.token_hex(4)}").write_bytes(data)
                part = self._parts[start] = Part(path, outlives_us=self._outlive_us)
        return Piece(f"@{part.path.name}", part)


class _Canonical(_ByValue):
    """Leaves out what differs between two runs of a program: where code stands, the order of a set, which
    equal strings are one object, and the random ids that cloudpickle gives classes."""

    def persistent_id(self, value: Any) -> Any:
        if (kind := type(value)) is str:
            return value.encode(errors="surrogatepass")
        if kind in (set, frozenset):
            return [kind is set, *sorted(map(digest_of, value))]
        if kind is types.CodeType:
            return [getattr(value, name) for name in (*_OF_CODE, *_OF_CALLS)]
        return [value.key] if kind is TaskFuture else None

    def reducer_override(self, value: Any) -> Any:
        reduced = super().reducer_override(value)
        if isinstance(value, type) and isinstance(reduced, tuple) and reduced[2:]:
            members, _ = reduced[2]
            members.pop("__firstlineno__", None)
        return reduced

    def id_of(self, kind: type, random: str) -> str:
        return ""


def digest_of(value: object) -> str:
    digest = hashlib.sha256()
    _Canonical(types.SimpleNamespace(write=digest.update)).dump(value)
    return digest.hexdigest()[:32]
