"""Refuses what editors and the habits of other formats put in a line, and would reach the job as text."""

import re

from gridmanager.errors import Invalid, shown

_FREE_TEXT = ("shell", "description", "batch_name")
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")
_COMMENT = re.compile(r"\s#(\s.*|$)")
_CURLY = re.compile("[\u201c\u201e].*[\u201c\u201d]")
_INVISIBLE = re.compile("[\u00a0\u2007\u202f\u200b\ufeff]")


def check(name: str, text: str) -> None:
    """The value on a line that defines `name`, or what follows `queue`."""
    if (key := name.lower()).startswith(("+", "my.")):  # its parser will say
        return
    if "#" in text and key not in _FREE_TEXT and (comment := _COMMENT.search(_QUOTED.sub("", text))):
        raise Invalid(
            f"{name}: {shown(comment[0].strip())} would be part of the value; a comment needs a line of its "
            "own, and a # that is text needs quotes"
        )
    if text.isascii() or key not in ("arguments", "args", "environment", "shell"):
        return
    # The double quotes around all the arguments group nothing.
    bare = _QUOTED.sub("", text if key == "shell" else text.strip('"'))
    if _CURLY.search(bare):
        raise Invalid(f"{name}: curly quotes group nothing; type straight ones")
    if found := _INVISIBLE.search(bare):
        raise Invalid(
            f"{name}: U+{ord(found[0]):04X}, a no-break or invisible space, separates no words; "
            "type a plain space, or put it in single quotes"
        )
