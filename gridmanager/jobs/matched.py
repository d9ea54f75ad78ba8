"""`$$(…)`: parts of a job's text that are filled in from the slot or site that it is matched with."""

from __future__ import annotations

import re
from typing import Any

import classads
from gridmanager.attributes import ERROR_LINE
from gridmanager.jobs.job import MATCHED, Job

_NAME = r"(?P<name>[A-Za-z_][\w.]*)(?::(?P<default>[^)]*))?"
_REFERENCE = re.compile(rf"\$\$\((?:\[(?P<expression>.*?)\]|{_NAME})\)", re.DOTALL)
_REMOTE_REFERENCE = re.compile(rf"\$\$\({_NAME}\)")
"""With no expression. Some of a remote user's text is never screened, such as the names of their outputs."""
_OWN_FILES = {"in", "out", "err", "iwd", "transferinput", "transferoutputremaps", "outputdirectory"}
"""These name files on this computer, which a startd must not be able to choose by what it advertises."""
_SENT_IF = {"cmd": "TransferExecutable", "containerimage": "TransferContainer"}
_LEADS_ELSEWHERE = re.compile(r"[/,;=\0]|^\s*(~|\.+\s*$)")


def substitutions(job: Job, target: classads.ClassAd) -> dict[str, Any]:
    """The attributes that keep the filled-in texts. Raises ValueError if one cannot be filled in."""

    def value(reference: re.Match[str]) -> str:
        name, default = reference.group("name", "default")
        if name and name.upper() == "DOLLARDOLLAR":
            return "$$"
        if name:
            found = target.evaluate(name)
        else:
            found = classads.parse(reference["expression"]).evaluate(job.ad, target)
        if found is classads.UNDEFINED and default is not None:
            return default
        if found is classads.UNDEFINED or found is classads.ERROR:
            raise ValueError(f"{reference[0]} has no value at {target.evaluate('Name')}")
        return found if isinstance(found, str) else str(classads.ClassAd({"x": found}).lookup("x"))

    def file_name(reference: re.Match[str]) -> str:
        found = value(reference)
        foreign = "Glidein" in target and target.evaluate("Trusted") is not True
        if foreign and found != reference["default"] and _LEADS_ELSEWHERE.search(found):
            raise ValueError(
                f"{reference[0]} is {found[:80]!r} at an untrusted site, and not a plain file name"
            )
        return found

    def filled(name: str, text: str) -> str:
        sent = name.lower() in _SENT_IF and job.ad.evaluate(_SENT_IF[name.lower()]) is not False
        pattern = _REMOTE_REFERENCE if job.cluster.remote_user else _REFERENCE
        end = text.rfind(")") + 1  # beyond it, each `$$(` would be followed to the end in vain
        return (
            pattern.sub(file_name if sent or name.lower() in _OWN_FILES else value, text[:end]) + text[end:]
        )

    own = (name for name, text in job.own.items() if isinstance(text, str) and "$$(" in text)
    texts = {
        name: job.ad.evaluate(name) for name in (*job.cluster.templates, *own) if not name.startswith(MATCHED)
    }
    return {
        MATCHED + name: classads.to_json(filled(name, text))
        for name, text in texts.items()
        if isinstance(text, str) and "$$(" in text and not name.endswith(("Reason", ERROR_LINE))
    }
