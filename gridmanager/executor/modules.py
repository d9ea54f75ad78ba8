"""Finds the calling program's own modules: those that are not installed from an index."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import os
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
LARGEST_DATA = 1 << 20
"""Bytes of a file in a package that is not code."""

_NOT_SENT = frozenset({"backends", "classads", "credentials", "gahp", "glidein", "gridmanager", "__main__"})
_IMPORT = re.compile(rb"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+([\w., \t]+))", re.M)


def script() -> Path | None:
    """None in a notebook, or under a tool such as pytest."""
    path = getattr(sys.modules["__main__"], "__file__", None)
    return Path(path).resolve() if path and os.path.isfile(path) and not _is_installed(path) else None


def folder() -> Path:
    return main.parent if (main := script()) else Path.cwd()


def beside(top: Path) -> list[Path]:
    """The modules and packages in a folder, but for the main program."""
    found = [*top.glob("*.py"), *(path.parent for path in top.glob("*/__init__.py"))]
    return [
        path for path in found if path.stem.isidentifier() and path.stem not in _NOT_SENT and path != script()
    ]


def located(names: Iterable[str]) -> Iterator[Path]:
    """Those of these top-level modules that are the user's own, such as a package installed as editable."""
    for name in set(names) - _NOT_SENT - sys.stdlib_module_names:
        with contextlib.suppress(ImportError, ValueError):
            if (spec := importlib.util.find_spec(name)) is not None:
                path = next(iter(spec.submodule_search_locations or [spec.origin or ""]), "")
                if os.path.exists(path) and not _is_installed(path) and Path(path).resolve() != script():
                    yield Path(path)


def files_of(tops: Iterable[Path]) -> dict[str, Path]:
    """By their paths below a folder on `sys.path`. A folder that has no `__init__.py` gives only code."""
    found: dict[str, Path] = {}
    for top in tops:
        found |= {top.name: top} if top.is_file() else {}
        for inside, folders, names in os.walk(top):
            folders[:] = [name for name in folders if name[0] != "." and name != "__pycache__"]
            for path in (Path(inside, name) for name in names if name[0] != "."):
                with contextlib.suppress(OSError):
                    is_data = path.stat().st_size <= LARGEST_DATA and (top / "__init__.py").exists()
                    if path.is_file() and (path.suffix in (".py", ".so") or is_data):
                        found[str(path.relative_to(top.parent))] = path
    return found


def imported_by(files: Iterable[Path]) -> set[str]:
    """The top-level names that these files or the main program import, at once or in a function."""
    values = list(vars(sys.modules["__main__"]).values())
    names = {value.__name__ for value in values if isinstance(value, type(sys))}
    names.update(value.__module__ or "" for value in values if isinstance(value, type | type(imported_by)))
    for path in filter(None, [script(), *(path for path in files if path.suffix == ".py")]):
        for single, several in _IMPORT.findall(path.read_bytes()):
            names.update(word.split()[0] for word in (single or several).decode().split(",") if word.strip())
    return {name.partition(".")[0] for name in names} - {""}


def _is_installed(path: str) -> bool:
    return f"{os.path.realpath(path)}/".startswith(_libraries())


@functools.cache
def _libraries() -> tuple[str, ...]:
    folders = [
        *site.getsitepackages(),
        site.getusersitepackages(),
        *map(sysconfig.get_path, ("stdlib", "scripts")),
    ]
    folders += (path for path in sys.path if path.endswith("-packages"))
    return tuple(f"{os.path.realpath(path)}/" for path in folders)
