"""The `[amqp]` table."""

from __future__ import annotations

import re
from typing import Annotated, Any, Self
from urllib.parse import unquote

from gridmanager.config.database import Url
from gridmanager.config.readers import Table, text

# A password with a bare `@`, `/`, `?` or `#` would be taken for the host, and shown in errors.
_URL = re.compile(
    r"(?P<start>amqps?://)(?:[^@/?#:\[\]]*(?::(?P<password>[^@/?#\[\]]*))?@)?"
    r"(?P<place>(?:[\w.-]+|\[[\da-f:]+\])(?::\d{1,5})?(?:/[^@/?#]*)?)(?:\?[^@#]*)?",
    re.I,
)
_name = text("a name of letters, digits and . : - _", re.compile(r"[\w.:-]{1,127}", re.ASCII).fullmatch)


class AmqpConfig(Table, frozen=True):
    url: Annotated[Url, _url]
    exchange: Annotated[str, _name] = "gridmanager"
    queue: Annotated[str, _queue] = "gridmanager.events"
    """It is declared with the exchange, and gets every event. If it is empty, nothing is declared."""

    @classmethod
    def read(cls, table: Any) -> Self:
        if not isinstance(table, dict):  # the usual message would repeat it, password and all
            raise ValueError('must be a table: write [amqp], and below it url = "amqp://..."')
        return super().read(table)


def _queue(value: Any) -> str:
    return "" if value == "" else _name(value)


def _url(value: Any) -> Url:
    if not (isinstance(value, str) and value.isprintable() and (parts := _URL.fullmatch(value.strip()))):
        raise ValueError(
            'must be like "amqps://user:password@host/vhost", with any of @ / ? # [ ] in those parts '
            "written as %40 %2F %3F %23 %5B %5D"
        )
    password = parts["password"]
    return Url(parts[0], parts["start"] + parts["place"], (password, unquote(password)) if password else ())
