"""The errors that are shown to users as messages."""

import time
from collections.abc import Iterable


class UserError(Exception):
    """Something that the user can mend. The message gives the cause and, where there is one, the mend."""


class StorageError(UserError):
    """The database cannot be used just now. The transaction left no trace."""


class Damaged(StorageError):
    """The database is missing, cut or corrupt."""


class Unproven(UserError):
    """The caller has not shown who they are."""


class Forbidden(UserError):
    """The caller is known, and may not do that."""


class OverQuota(UserError):
    """The caller has all the jobs or files that they may, until some are gone."""


class CodeChanged(UserError):
    """New points of a study would run other code than it has, and the user must say which is meant."""

    STATUS = 412


class Invalid(UserError):
    """A bad value. A caller that knows its file and line catches this, and adds them to the message."""


def plain(value: object) -> str:
    """Its text with control characters escaped, so that no terminal obeys them."""
    text = str(value)
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shown(text: str) -> str:
    """Quote the user's text for a message, with control characters visible and long text cut short."""
    return repr(text if len(text) <= 200 else text[:200] + "...")


def listed(names: Iterable[str], most: int = 10) -> str:
    """The first few names, and how many more there are."""
    every = list(names)
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def amount(size: float) -> str:
    """Bytes, in the binary units of `request_memory`."""
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{min(power, 1)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def timestamp(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))
