"""The `[database]` table."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import Annotated, Any
from urllib.parse import unquote

from gridmanager.config.readers import Interval, Table

# As libpq reads it. A password with a bare `@` or `/` would be taken for the host, and shown in its errors.
_URL = re.compile(
    r"postgres(?:ql)?://(?:(?P<user>[^@/:]*)(?::(?P<password>[^@/]*))?@)?(?P<place>[^@?]*)(?:\?(?P<query>[^@]*))?",
    re.I,
)


@dataclass(frozen=True)
class Url:
    """The URL of a server, which prints with no password. `read` takes that of a PostgreSQL database."""

    whole: str = field(repr=False)
    shown: str
    secrets: tuple[str, ...] = field(repr=False)

    def __str__(self) -> str:
        return self.shown

    @classmethod
    def read(cls, value: Any) -> Url:
        if not (isinstance(value, str) and value.isprintable() and (parts := _URL.fullmatch(value.strip()))):
            raise ValueError(
                'must be like "postgresql://user@host/database", with %40 for any other @ '
                "and %2F for a / in a password"
            )
        given = [parts["password"], *re.findall(r"password=([^&]*)", parts["query"] or "", re.I)]
        secrets = {form for text in given if text for form in (text, unquote(text))}
        shown = f"postgresql://{parts['user'] + '@' if parts['user'] else ''}{parts['place']}"
        whole = "postgresql://" + parts[0].partition("://")[2]
        return cls(whole, shown, tuple(sorted(secrets, key=len, reverse=True)))

    def hide(self, message: str) -> str:
        for secret in self.secrets:
            message = message.replace(secret, "***")
        return message


class DatabaseConfig(Table, frozen=True):
    url: Annotated[Url, Url.read] | None = None
    """With none, the queue is an SQLite file."""
    takeover: Interval = 30
    """For how long a manager may be silent before another takes its place."""
