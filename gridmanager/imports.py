"""The way in to the `credentials` package, which is slow to import and has a name that users like too."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path

from gridmanager.errors import UserError


@contextlib.contextmanager
def library() -> Iterator[None]:
    """Make `credentials` ours, though the current folder has one too, and its errors the user's."""
    sys.path.insert(0, str(Path(__file__).parents[1]))
    try:
        from credentials import CredentialError
    finally:
        del sys.path[0]

    try:
        yield
    except CredentialError as error:
        raise UserError(str(error)) from None
