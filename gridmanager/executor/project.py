"""Tells a named executor whether its project has been edited since an earlier program."""

from __future__ import annotations

import contextlib
import json
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from glidein.durable import write_whole
from gridmanager.errors import listed
from gridmanager.executor.pickling import digest_of


def version(record: Path, contents: Mapping[str, str], is_result: Callable[[str], bool]) -> str:
    """A text that changes when a file has other content than at the last call, and that is no task's doing.

    `contents` has a digest for each path. New files do not count, as results come to lie in the project.
    """
    known, text = json.loads(record.read_text() if record.exists() else '[{}, ""]')
    other = (path for path, content in contents.items() if known.get(path, content) != content)
    if edited := sorted(path for path in other if not (_is_callers(path) or is_result(path))):
        text = digest_of([text, [(path, contents[path]) for path in edited]])
        warnings.warn(
            f"no earlier result is reused, since the project has changed: "
            f"{listed([os.path.relpath(path) for path in edited], 8)}. "
            "Name in .gridignore what the tasks do not read",
            stacklevel=1,
        )
    write_whole(record, json.dumps([known | dict(contents), text]).encode())
    return str(text)


def _is_callers(path: str) -> bool:
    """Whether it is a notebook, or this program's output is redirected to it."""
    for stream in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.stat(path), os.fstat(stream)):
                return True
    return path.endswith(".ipynb")
