"""What a remote user's ads must pass: the allow-list, their grants, and the bounds of their spool.

A spool never holds a link (see `stageout`), so a path without `..` that starts inside it stays inside.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping
from typing import Any

from classads.arguments import split_arguments
from classads.jsonform import is_expression
from gridmanager.attributes import BY_NAME, UNIVERSES, JobAttribute, Universe, ValueKind
from gridmanager.client import paths
from gridmanager.errors import Forbidden, Invalid, UserError
from gridmanager.intake import cost
from gridmanager.intake.callers import Caller
from gridmanager.jobs.job import LOCAL, MATCHED
from gridmanager.jobs.locations import LOGICAL, Location
from gridmanager.sandbox.spools import LONGEST_NAME

MOST_ATTRIBUTES = 200
LONGEST_TEXT = 1024

_TYPES: dict[ValueKind, tuple[type, ...]] = {
    ValueKind.FLAG: (bool,),
    ValueKind.NUMBER: (int, float),
    **dict.fromkeys((ValueKind.TEXT, ValueKind.LONG_TEXT, ValueKind.PATHS), (str,)),
    **dict.fromkeys((ValueKind.VALUE, ValueKind.AMOUNT, ValueKind.EXPRESSION), (str, int, float, bool)),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "JobUniverse": tuple(UNIVERSES.values()),
    "JobStatus": (1, 5),
    "HoldReasonCode": (15,),
    "WantIOProxy": (False,),
    "ShouldTransferFiles": ("YES", "IF_NEEDED"),
}
_MAYBE_AT_SITE = ("Cmd", "ContainerImage")
"""Another attribute says whether these are files in the spool, so neither can be edited."""
_LOCATIONS = ("DataSource", "DataDestination", "DataFallbacks", "OutputDestination")
_URL = re.compile(r"(?!file:|site:)[a-z][a-z0-9+.-]*://[^/]")


class Authorisation:
    """For one request. With no `folder` it is an edit, which can give only relative paths."""

    def __init__(self, caller: Caller, folder: str | None) -> None:
        assert caller.grants
        self._caller = caller
        self._grants = caller.grants
        self._folder = folder
        self._present: set[str] = set()
        self._looked_at: set[tuple[str, str, str]] = set()
        """Folder, attribute and value. A long list that many jobs share is gone through once."""

    def check_site(self, name: str) -> None:
        if name not in self._grants.sites:
            given = ", ".join(self._grants.sites) or "none"
            raise Forbidden(f"the operator has not given {self._caller.user} the site {name!r}, but {given}")

    def passed(self, ad: Mapping[str, Any], shared: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The ad with our spellings, and its folder as a full path. With `shared`, `ad` has differences."""
        if len(ad) > MOST_ATTRIBUTES:
            raise UserError(f"a job can have at most {MOST_ATTRIBUTES} attributes")
        if len(set(map(str.lower, ad))) < len(ad):
            raise UserError("a job has an attribute twice, in different letter case")
        passed = {}
        for name, value in ad.items():
            allowed = self._allowed(name)
            try:
                passed[allowed.name] = None if value is None else self._value(allowed, value)
            except ValueError as error:
                raise UserError(f"the attribute {allowed.name} of a remote user's job {error}") from None
        if self._folder and (shared is None or "Iwd" in passed):
            passed["Iwd"] = os.path.normpath(os.path.join(self._folder, passed.get("Iwd") or ""))
        if shared is None or passed:
            self._check_together({**(shared or {}), **passed})
        return passed

    def _allowed(self, name: str) -> JobAttribute:
        allowed = BY_NAME.get(name.lower())
        if allowed is None and self._is_custom(name):
            return JobAttribute(name, remote=ValueKind.VALUE)
        if allowed is None or allowed.remote is None:
            mend = "; name the site with --site" if name.lower() == "gridresource" else ""
            raise Forbidden(f"a remote user cannot set the attribute {name[:80]!r}{mend}")
        if not (allowed.editable or self._folder):
            raise Forbidden(f"a remote user cannot edit the attribute {allowed.name}")
        if allowed.permission:
            self._caller.require(allowed.permission, f"the attribute {allowed.name}")
        return allowed

    def _is_custom(self, name: str) -> bool:
        """Whether one of the operator's patterns opens this attribute, which is not in our table."""
        opened = any(fnmatch.fnmatchcase(name.lower(), each.lower()) for each in self._grants.attributes)
        return opened and not name.upper().startswith(MATCHED)

    def _value(self, allowed: JobAttribute, value: Any) -> Any:
        name, kind = allowed.name, allowed.remote
        assert kind
        if type(value) not in _TYPES[kind]:
            raise ValueError(f"must be {kind}")
        if isinstance(value, str):
            self._check_text(value, kind)
        if name in _CHOICES and value not in _CHOICES[name]:
            raise ValueError(f"must be one of {', '.join(map(str, _CHOICES[name]))}")
        if name == "GridSite" or (name == "JobUniverse" and value in Universe.BESIDE_THE_MANAGER):
            self.check_site(value if name == "GridSite" else LOCAL)
        if kind is ValueKind.PATHS and name not in _MAYBE_AT_SITE:
            for path in paths.paths_in(name, value) if name not in ("Iwd", "ProjectDir") else [value]:
                self._check_path(name, path)
        if name in _LOCATIONS:
            for text in split_arguments(value) if name == "DataFallbacks" else [value]:
                self._check_location(name, text)
        return value

    def _check_location(self, name: str, text: str) -> None:
        if "$$(" in text:
            raise ValueError("cannot use $$(…)")
        try:
            location = Location.parse(text, self._folder or "/")
        except Invalid as error:
            raise UserError(f"{name}: {error}") from None
        if location.scheme == LOGICAL:  # the catalog says who may use it
            return
        if location.scheme not in ("", "file"):
            self._caller.require("urls", f"{name}: {text[:200]!r}")
            return
        spooled = location.scheme and "://" not in text and ".." not in text.split("/")
        if not spooled or (text[0] == "/" and not (self._folder and text.startswith(f"{self._folder}/"))):
            self._caller.require("paths", f"{name}: {text[:200]!r}, which is outside the job's spool,")
        if not location.scheme:
            self.check_site(location.host)

    def _check_text(self, text: str, kind: ValueKind) -> None:
        if is_expression(text):
            if kind not in (ValueKind.AMOUNT, ValueKind.EXPRESSION):
                raise ValueError(f"must be {kind}, and not an expression")
            cost.check_expression(text.removeprefix("/Expr(").removesuffix(")/"), kind)
        elif len(text) > LONGEST_TEXT and kind not in (ValueKind.LONG_TEXT, ValueKind.PATHS):
            raise ValueError(f"is longer than {LONGEST_TEXT:,} characters")
        # What `$$(…)` stands for is known only later, and `$$([…])` is an expression.
        if ("$$([" if kind is ValueKind.LONG_TEXT else "$$(") in text:
            raise ValueError("cannot use $$(…) like that")

    def _check_path(self, name: str, path: str) -> None:
        if "\0" in path or ".." in path.split("/"):
            raise Forbidden(f"{name}: {path[:200]!r} may lead out of the job's spool; write it without '..'")
        if paths.is_url(path):
            if not path.startswith(f"{LOGICAL}://"):
                self._caller.require("urls", f"{name}: {path[:200]!r}")
            if not _URL.match(path) or name not in ("TransferInput", "TransferOutputRemaps"):
                raise Forbidden(f"{name}: {path[:200]!r} is not a URL that a remote user can give here")
        elif path.startswith("/") and not (self._folder and f"{path}/".startswith(f"{self._folder}/")):
            if name not in paths.CREDENTIALS:
                raise Forbidden(f"{name}: {path[:200]!r} is outside the job's spool")
            self._caller.require("credentials", f"{name} outside the job's spool")
        elif len(path) > LONGEST_NAME:
            raise UserError(f"{name}: a path is longer than {LONGEST_NAME:,} characters")

    def _check_together(self, whole: Mapping[str, Any]) -> None:
        if not self._folder:
            return
        for name in (name for name in _MAYBE_AT_SITE if paths.is_here(name, whole)):
            self._check_path(name, whole[name])
        for name in paths.READ if whole.get("JobStatus") != 5 else ():
            if (
                paths.is_here(name, whole)
                and (key := (whole["Iwd"], name, whole[name])) not in self._looked_at
            ):
                self._check_inputs(*key)
                self._looked_at.add(key)
        if (log := whole.get("UserLog")) and (path := os.path.join(whole["Iwd"], log)) not in self._present:
            self._prepare_log(path)
            self._present.add(path)

    def _check_inputs(self, home: str, name: str, text: str) -> None:
        for path in paths.inputs({name: text}):
            if (full := os.path.join(home, path)) not in self._present:
                if not os.path.exists(full):
                    raise UserError(f"the job needs {path!r}, which is not in its spool; upload it first")
                self._present.add(full)

    def _prepare_log(self, path: str) -> None:
        try:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        except OSError as error:
            raise UserError(f"cannot make the folder of the job's log: {error.strerror}") from None
