"""The one file that a glide-in needs: `glidein` and `classads` as a Python zip application."""

from __future__ import annotations

import io
import json
import zipfile
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import classads

_MAIN = """import sys
if sys.version_info < (3, 9):
    sys.exit("a glide-in needs Python 3.9 or newer")
from glidein.main import main
main()
"""


def bundle(join: Mapping[str, Any] | None = None) -> bytes:
    """With `join` packed in it, the file is an invitation, and must be kept private."""
    return _with(_program(), {"glidein/join.json": json.dumps(join).encode()}) if join else _program()


def _with(start: bytes, members: Mapping[str, bytes]) -> bytes:
    data = io.BytesIO(start)
    with zipfile.ZipFile(data, "a") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return data.getvalue()


@cache
def _program() -> bytes:
    sources = {"__main__.py": _MAIN.encode()}
    for folder in (Path(__file__).parent, Path(classads.__path__[0])):
        paths = sorted([*folder.rglob("*.py"), *folder.glob("*.sh")])
        sources |= {str(path.relative_to(folder.parent)): path.read_bytes() for path in paths}
    return _with(b"#!/usr/bin/env python3\n", sources)
