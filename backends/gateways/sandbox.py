"""The files in a job's folder at an ARC CE or a Globus site, as `launcher.sh` reads them."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from backends.gateways.base import INPUTS, PROGRAM, Envelope
from backends.shell.requests import script
from gahp.messages import Code
from gahp.server import Failure

LAUNCHER = "launcher.sh"
COMMIT = "commit"
"""Without this file, the launcher starts nothing."""
OWNER = "owner"
"""The first launcher to start makes this file, and any other leaves."""

Content = bytes | Path
Files = Mapping[str, Content]
"""By name, in the order in which they must arrive."""

COMMITMENT: Files = {COMMIT: b"\n"}


def first_files(envelope: Envelope) -> Files:
    files: dict[str, Content] = {f"credential.{name}": path for name, path in envelope.credentials.items()}
    files |= {name: envelope.folder / name for name in (PROGRAM, INPUTS)}
    return files | {LAUNCHER: script(f"gateways/{LAUNCHER}").encode()}


def renewal(variable: str, credential: Path) -> Files:
    with opened(credential) as (file, size):
        return {f"renewed.{variable}": file.read(), f"renewed.{variable}.whole": b"%d\n" % size}


@contextlib.contextmanager
def opened(content: Content) -> Iterator[tuple[BinaryIO, int]]:
    """The content to read from, and its size."""
    try:
        file = io.BytesIO(content) if isinstance(content, bytes) else content.open("rb")
    except OSError as error:
        raise Failure(f"cannot read {error.filename}: {error.strerror}", Code.LOCAL_FAULT) from None
    with file:
        size = file.seek(0, io.SEEK_END)
        file.seek(0)
        yield file, size
