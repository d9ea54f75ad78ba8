"""The `[amqp]` table."""

from __future__ import annotations

import re
from typing import Annotated, Any
from urllib.parse import unquote

from gridmanager.config.database import Url
from gridmanager.config.readers import Table, text

# A password with a bare `@`, `/`, `?` or `#` would be taken for the host, and shown in errors.
_URL = re.compile(
    r"(?P<start>amqps?://)(?:[^@/?#:\[\]]*(?::(?P<password>[^@/?#\[\]]*))?@)?"
    r"(?P<place>(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/[^@/?#]*)?)(?:\?[^@#]*)?",
    re.I,
)
_NAME, _WORDS = re.compile(r"[\w.:-]{1,127}", re.ASCII), "a name of letters, digits and . : - _"


class AmqpConfig(Table, frozen=True):
    url: Annotated[Url, _url]
    exchange: Annotated[str, text(_WORDS, _NAME.fullmatch)] = "gridmanager"
    queue: Annotated[str, text(_WORDS, lambda name: not name or _NAME.fullmatch(name))] = "gridmanager.events"
    """It is declared with the exchange, and gets every event. If it is empty, nothing is declared."""


def _url(value: Any) -> Url:
    if not (isinstance(value, str) and value.isprintable() and (parts := _URL.fullmatch(value.strip()))):
        raise ValueError(
            'must be like "amqps://user:password@host/vhost", with any of @ / ? # [ ] in those parts '
            "written as %40 %2F %3F %23 %5B %5D"
        )
    password = parts["password"]
    return Url(parts[0], parts["start"] + parts["place"], (password, unquote(password)) if password else ())
