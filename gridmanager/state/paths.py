"""Replaces the folders of one computer by those of another, wherever text names them."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gridmanager.errors import UserError, shown
from gridmanager.home import Home
from gridmanager.state.witnesses import whereabouts


class PathMap:
    """A path counts at the start of a word or of a `file:` URL, and so not in `north:/home/me`."""

    def __init__(self, folders: Mapping[str, str]) -> None:
        self.folders = {old: new for old, new in folders.items() if old != "/"}
        olds = "|".join(map(re.escape, sorted(self.folders, key=len, reverse=True))) or "(?!)"
        self._pattern = re.compile(rf"""(?:(?<![^\s,;="'])|(?<=file://))(?:{olds})(?![^/\s,;"'])""")

    @classmethod
    def since(cls, before: Mapping[str, Any] | None, home: Home, pairs: Iterable[str]) -> PathMap:
        """From the `whereabouts` of a queue before, and the user's words OLD=NEW."""
        now = whereabouts(home)
        folders = {before[key]: now[key] for key in ("home", "state")} if before else {}
        for pair in pairs:
            old, _, new = pair.partition("=")
            if not (os.path.isabs(old) and new):
                raise UserError(f"{shown(pair)} is not OLD=NEW, where OLD is a folder's full path")
            folders[os.path.normpath(old)] = os.path.abspath(os.path.expanduser(new))
        return cls(folders)

    def __bool__(self) -> bool:
        return any(old != new for old, new in self.folders.items())

    def __call__(self, value: Any) -> Any:
        """A JSON value with all its strings and keys rewritten."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self.folders[found[0]], value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value
