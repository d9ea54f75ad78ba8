"""The user's text in a request to an ARC CE or a Globus site.

Both paste it into batch scripts of their own, partly unquoted. So quoting it for the way there is not enough.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from backends.errors import NotSubmitted
from glidein.status import Cause


def name(what: str, text: str) -> str:
    """The text, if it means nothing to a shell or in a batch directive."""
    if not re.fullmatch(r"[\w./@][\w./@:=+,%-]*", text, re.ASCII):
        allowed = "letters, digits and _./@:=+,%-"
        raise NotSubmitted(Cause.REFUSED, f"{what} may hold only {allowed} at this site, unlike {text!r}")
    return text


def options(request: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each NAME=VALUE. As in RSL, a name's case and underscores do not count."""
    pairs = []
    for word in request.get("options", ()):
        if not (match := re.fullmatch(r"([A-Za-z]\w*)=(.*)", word, re.ASCII | re.DOTALL)):
            raise NotSubmitted(Cause.REFUSED, f"an option for this site is NAME=VALUE, unlike {word!r}")
        pairs.append((match[1].lower().replace("_", ""), match[2]))
    return pairs
