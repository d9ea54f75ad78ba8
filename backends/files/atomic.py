"""Writes a file on this computer in one step."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path, place: Callable[[Path, Path], None] = os.replace) -> Iterator[Path]:
    """A private, empty file to fill, which `place` then gives the name `path`."""
    descriptor, draft = tempfile.mkstemp(prefix=".grid-", dir=path.parent)
    os.close(descriptor)
    try:
        yield Path(draft)
        place(Path(draft), path)
    finally:
        Path(draft).unlink(missing_ok=True)
