"""Keeps our other top-level packages apart from a user's modules of the same names.

Our own programs always get ours. A user's program that imports us keeps its own search path, and is told
which file is in the way.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder

from gridmanager.errors import UserError

_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_NEEDED = ("classads", "gahp", "glidein")
"""Those that the library cannot do without. A user's program may have its own `backends` or `credentials`."""


class Shadowed(UserError, ImportError):
    def __init__(self, name: str, spec: ModuleSpec) -> None:
        super().__init__(f"{spec.origin} hides gridmanager's own package {name}; rename it")


class _Finder:
    def __init__(self) -> None:
        self.pinned: tuple[str, ...] = ()
        """The packages that are taken from beside this one, whatever the search path says."""

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        if name in self.pinned:
            return PathFinder.find_spec(name, [_ROOT])
        if name in _NEEDED:
            _check(name, PathFinder.find_spec(name))
        return None


_finder = _Finder()


def watch() -> None:
    sys.meta_path.insert(0, _finder)
    for name in sys.modules.keys() & _NEEDED:
        _check(name, sys.modules[name].__spec__)


def pin() -> None:
    """Call it first in a program of ours."""
    _finder.pinned = (*_NEEDED, "backends", "credentials")


@contextlib.contextmanager
def library() -> Iterator[None]:
    """Import our `credentials`, which is slow, and make its errors the user's."""
    before, _finder.pinned = _finder.pinned, (*_finder.pinned, "credentials")
    try:
        import credentials
    finally:
        _finder.pinned = before
    _check("credentials", credentials.__spec__)
    if not hasattr(credentials, "CredentialError"):
        mend = "uninstall that, and install gridmanager again"
        raise UserError(f"another package has overwritten {credentials.__file__}; {mend}")
    try:
        yield
    except credentials.CredentialError as error:
        raise UserError(str(error)) from None


def run(module: str) -> None:
    import runpy

    pin()
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def helper() -> None:
    """The command `grid-gahp`."""
    run("backends.main")


def _check(name: str, spec: ModuleSpec | None) -> None:
    if spec and spec.origin and not os.path.samefile(os.path.dirname(os.path.dirname(spec.origin)), _ROOT):
        raise Shadowed(name, spec)
