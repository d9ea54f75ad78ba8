"""Asking for and showing a credential of either kind, for `grid proxy` and `grid token`."""

from __future__ import annotations

import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from gridmanager.errors import UserError, timestamp
from gridmanager.reporting import output


def ask(prompt: str) -> str:
    import getpass

    typed = sys.stdin.isatty()
    answer = getpass.getpass(output.plain(prompt)) if typed else sys.stdin.readline().rstrip("\r\n")
    if not answer:
        raise UserError(f'no answer to "{prompt.rstrip(": ")}"; type it at a terminal, or send it on stdin')
    return answer


def absolute(path: Path | None) -> str | None:
    return str(path.absolute()) if path else None


def life(path: Path | None, expires: float | None) -> dict[str, Any]:
    """How long a credential lasts, and what renews it with no prompt."""
    from credentials import renewal

    return {
        "expires": None if expires is None else int(expires),
        "seconds_left": None if expires is None else max(0, int(expires) - int(time.time())),
        "renewal": str(renewal.CredentialFile(path).source()) if path and renewal.can_renew(path) else None,
    }


def show(facts: Mapping[str, Any]) -> None:
    for label, value in facts.items():
        if label == "expires":
            left = f"in {output.span(facts['seconds_left'])}" if facts["seconds_left"] else "expired"
            value = "unknown" if value is None else f"{timestamp(value)} ({left})"
        elif label == "renewal":
            value = f"by {value}, {_when(facts['path'])}" if value else "not automatic"
        if value is not None and label != "seconds_left":
            for each in value if isinstance(value, tuple) else [value]:
                print(output.plain(f"{label.replace('_', ' '):12} {each}"))


def announce(kind: str, path: Path) -> None:
    from credentials import inspect

    facts = life(path, inspect(path).expires)
    expires, source = facts["expires"], facts["renewal"]
    until = "does not tell when it expires" if expires is None else f"is valid until {timestamp(expires)}"
    renewal = f"It is renewed by {source}, {_when(path)}." if source else "It cannot be renewed without you."
    output.show([f"The {kind} in {path} {until}.", renewal])


def warn_if_exposed(path: Path) -> None:
    from credentials import files

    if files.is_exposed(path):
        output.warn([f"other users can open {path}; run `chmod 600` on it"])


def _when(path: Path | str) -> str:
    from credentials.upkeep import Renewal, renewal_of

    if renewal_of(path) is Renewal.WHILE_VALID:
        return "while a job uses it, and only until it expires"
    return "when a job, gateway or transfer needs it"
