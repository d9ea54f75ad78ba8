"""Runs tasks at a site: `python runner.py VERSION FOLDER...`. It is sent along, with cloudpickle.

A task is a line: FUNCTION KEY ARGUMENTS, and RESULTS if other tasks' results are among those. All but KEY are
pieces. A piece is a pickle in base64, or else @ and the name of a file beside this one that holds the pickle.
Under a startd it serves one task after another: see `glidein/workers.py`. Otherwise it runs the one in
GRID_CALL, and writes its value to a file.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import hashlib
import io
import itertools
import json
import os
import pickle
import resource
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import cloudpickle

RESULTS = ".grid-results"
"""The folder for large values. At home it is the executor's."""
PART = "grid-pickle-"
LARGEST_INLINE = 16 << 10
INITIALIZER = "initializer"
"""A file beside this one, with the pickle of a function."""

_HERE = os.path.dirname(os.path.abspath(__file__))
_DEFINITIONS = (types.FunctionType, types.ModuleType, type, classmethod, staticmethod, property)

_prepared: dict[object, dict[str, Any]] = {}
"""What the initializer has set or changed, by the class or the module's name. See `_Unpickler`."""


def part_name(data: bytes, suffix: str) -> str:
    return f"{PART}{hashlib.sha256(data).hexdigest()[:40]}-{suffix}"


def piece_of(name: str) -> Any:
    """In a pickle, this stands for what a piece holds."""
    raise NotImplementedError


def result_of(key: str) -> Any:
    """In a pickle, this stands for the result of another task."""
    raise NotImplementedError


class _Task:
    def __init__(self, line: str) -> None:
        self._function, self.key, self._arguments, *results = line.split()
        self._read: set[str] = set()
        self._results = results

    def load(self) -> Callable[[], Any]:
        try:
            self._pieces: dict[str, str] = self._load(self._results[0]) if self._results else {}
            arguments, keywords = self._load(self._arguments)
            function = self._load(self._function)
        finally:
            for path in self._read:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        return functools.partial(function, *arguments, **keywords)

    def _load(self, piece: str) -> Any:
        if not piece.startswith("@"):
            return _Unpickler(io.BytesIO(base64.b64decode(piece)), self._stand_in).load()
        self._read.add(path := f"{_HERE}/{piece[1:]}")
        with open(path, "rb") as file:
            return _Unpickler(file, self._stand_in).load()

    def _stand_in(self, name: str) -> Callable[[str], Any]:
        return self._load if name == piece_of.__name__ else lambda key: self._load(self._pieces[key])


class _Unpickler(pickle.Unpickler):
    """A pickle has its own copy of the main program's globals and classes, as they are in the caller. So what
    the initializer has made of them is put in their place."""

    def __init__(self, file: Any, stand_in: Callable[[str], Any] | None = None) -> None:
        super().__init__(file)
        self._stand_in = stand_in
        self.scopes: dict[int, Any] = {}
        """The classes that it has loaded, and the globals of its functions."""

    def find_class(self, module: str, name: str) -> Any:
        if self._stand_in and module == "gridmanager.executor.runner":
            return self._stand_in(name)
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name in ("_function_setstate", "_class_setstate"):
            return functools.partial(_set_state, found, self.scopes)
        return found


def _set_state(usual: Callable[[Any, Any], Any], scopes: dict[int, Any], made: Any, state: Any) -> None:
    usual(made, state)
    scope = made if isinstance(made, type) else made.__globals__
    scopes[id(scope)] = scope
    for name, value in _prepared.get(_key(scope), {}).items():
        if isinstance(scope, type):
            setattr(scope, name, value)
        else:
            scope[name] = value


def _key(scope: Any) -> object:
    return scope if isinstance(scope, type) else scope.get("__name__")


def _variables(scope: Any) -> dict[str, Any]:
    variables = vars(scope) if isinstance(scope, type) else scope
    return {name: value for name, value in variables.items() if not name.startswith(("__", "_abc_"))}


def _fingerprint(value: object, most: float = float("inf")) -> tuple[int, bytes]:
    """The size and digest of its pickle. It gives up past `most` bytes, as the value may now hold a model."""
    digest, size = hashlib.sha256(), 0

    def write(data: Any) -> None:
        nonlocal size
        if (size := size + memoryview(data).nbytes) > most:
            raise OverflowError
        digest.update(data)

    with contextlib.suppress(Exception):
        if not isinstance(value, _DEFINITIONS):
            cloudpickle.dump(value, types.SimpleNamespace(write=write))
        return size, digest.digest()
    return 0, b""


class _Bare:
    """Pickles an exception so that its `__init__` is not called, and without what cannot be pickled."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> Any:
        kind = type(self._error)
        arguments = tuple(each if _survives(each) else repr(each) for each in self._error.args)
        state = {name: value for name, value in vars(self._error).items() if _survives(value)}
        return kind.__new__, (kind,), state | {"args": arguments}


def _survives(value: object, check: Callable[[Any], bool] = lambda _: True) -> bool:
    """Whether it can be pickled, and comes back as `check` wants it."""
    try:
        return check(cloudpickle.loads(cloudpickle.dumps(value)))
    except Exception:
        return False


def _failure(error: BaseException) -> bytes:
    """The traceback also goes to the task's error output."""
    below_ours = error.__traceback__ and error.__traceback__.tb_next
    trace = "".join(traceback.format_exception(type(error), error, below_ours))
    print(trace, end="", file=sys.stderr)
    # Pickle calls an exception's class with its `args`, which an `__init__` of its own may take differently.
    forms = [error, _Bare(error)]
    true = (form for form in forms if _survives(form, lambda copy: str(copy) == str(error)))
    form = next(itertools.chain(true, filter(_survives, forms)), RuntimeError(repr(error)))
    return bytes(cloudpickle.dumps((form, trace)))


def _run(line: str, start: str, trouble: BaseException | None) -> tuple[str, int, str]:
    """Returns the task's key, its exit code and its value as a piece."""
    task = _Task(line)
    try:
        if trouble:
            raise trouble
        code, data = 0, cloudpickle.dumps(task.load()())
    except BaseException as error:
        code, data = 1, _failure(error)
    os.chdir(start)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    if len(data) <= LARGEST_INLINE:
        return task.key, code, base64.b64encode(data).decode()
    _write(name := part_name(data, task.key), data)
    return task.key, code, f"@{name}"


def _write(name: str, data: bytes) -> None:
    os.makedirs(RESULTS, exist_ok=True)
    with open(f"{RESULTS}/{name}", "wb") as file:
        file.write(data)


def _initialize() -> BaseException | None:
    """Its error is that of each task."""
    try:
        with open(f"{_HERE}/{INITIALIZER}", "rb") as file:
            initializer = (unpickler := _Unpickler(file)).load()
        before = [
            (scope, {name: (value, _fingerprint(value)) for name, value in _variables(scope).items()})
            for scope in unpickler.scopes.values()
        ]
        initializer()
        for scope, had in before:
            for name, value in _variables(scope).items():
                old, mark = had.get(name, (object(), (0, b"")))
                if old is not value or _fingerprint(value, mark[0]) != mark:
                    _prepared.setdefault(_key(scope), {})[name] = value
    except BaseException as error:
        return error
    return None


def _cpu() -> tuple[float, float]:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + children.ru_utime, own.ru_stime + children.ru_stime


def _serve(link: int, start: str) -> None:
    os.set_inheritable(link, False)
    trouble, (user, system) = _initialize(), (0.0, 0.0)
    os.chdir(start)
    with open(link, "rb") as lines, open(link, "wb", closefd=False) as replies:
        reply: dict[str, Any] = {}
        while replies.write(f"{json.dumps(reply)}\n".encode()):
            replies.flush()
            if not (line := lines.readline()):
                return
            _, code, value = _run(line.decode(), start, trouble)
            before, (user, system) = (user, system), _cpu()
            reply = {"exit_code": code, "value": value, "leaves": trouble is not None}
            reply |= {"user_cpu": user - before[0], "system_cpu": system - before[1]}


def main(version: str, *folders: str) -> None:
    """`folders` of the sandbox hold the caller's own modules."""
    if (own := "{}.{}".format(*sys.version_info)) != version:
        sys.exit(f"the tasks are for Python {version}, and their software has {own}")
    sys.path[:1] = map(os.path.abspath, folders)
    start = os.getcwd()
    if link := os.environ.pop("GRID_WORKER", ""):
        return _serve(int(link), start)
    key, code, value = _run(os.environ.pop("GRID_CALL"), start, _initialize())
    _write(key, value.encode())
    sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
