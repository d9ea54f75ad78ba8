"""A script's standard streams: from Slurm's patterns for their names, to submit commands."""

from __future__ import annotations

import getpass
import os
import posixpath
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from glidein.batchscript import JOB_ID
from glidein.jobvariables import VARIABLES
from gridmanager.client.quoting import literal
from gridmanager.submit.errors import SourceLine
from gridmanager.submit.translation import INDEX, Setting

from .directives import Word
from .request import ScriptRequest

_FIELD = re.compile(r"%([0-9]{0,2})([%AaJjNnstux])")
_NO_INDEX = "4294967294"
"""What Slurm puts for %a outside an array."""


class Stream(NamedTuple):
    command: str
    pattern: str
    """From the folder of the submit, unless it is at the site."""
    place: SourceLine

    @property
    def is_at_site(self) -> bool:
        return self.pattern.startswith(("/", "~/")) and self.pattern != os.devnull

    @property
    def fixed_part(self) -> str:
        """As much of its path as is the same for every job, but for the user's name."""
        start, *rest = _FIELD.split(self.pattern.replace("%u", "$USER"))
        return start if self.command == "input" and not rest else posixpath.dirname(start)

    def is_named_in(self, text: str, name: str) -> bool:
        """Whether shell text names its file, with variables for its fields."""
        parts = _FIELD.split(posixpath.basename(self.pattern))[::3]
        any_field = rf"(?:\$\{{?\w+\}}?|{re.escape(name)})"
        return bool(re.search(rf"(?<![\w.-]){any_field.join(map(re.escape, parts))}(?![\w.-])", text))


def streams_of(
    request: ScriptRequest, directory: str, own: Callable[[str], str], usual: SourceLine | None
) -> Iterator[Stream]:
    """`directory` is where the script starts, and `own` makes a path in the project a relative one.

    `usual` is the place to blame for a stream that no directive names, or None if there are to be no such.
    """
    paths = {name: Word(text, usual) for name, text in request.usual_streams.items() if usual}
    paths |= request.streams
    if "output" in paths:
        paths.setdefault("error", paths["output"])
    for command, (pattern, place) in paths.items():
        if request.system != "slurm" and command != "input" and pattern.endswith("/"):
            pattern += request.usual_streams.get(command, request.usual_streams["output"])
        is_whole = pattern.startswith(("/", "~/"))
        yield Stream(
            command,
            posixpath.normpath(own(pattern) if is_whole else posixpath.join(directory, pattern)),
            place,
        )


def settings(stream: Stream, request: ScriptRequest, in_sandbox: bool) -> Iterator[Setting]:
    """A stream that is `in_sandbox` is written among the job's files, where the script can read it."""
    index = f"$INT({INDEX},%0{{}}d)" if request.indices is not None else None
    cluster = "$INT(Cluster,%0{}d)"
    job = f"{cluster}_$({INDEX})" if index else cluster
    outside_arrays = VARIABLES[request.system].outside_arrays or _NO_INDEX
    fields = {"A": cluster, "a": index or outside_arrays, "j": job, "J": job, "n": "$INT(0,%0{}d)"}
    fields["t"] = fields["n"]
    texts = {"%": "%", "s": "batch", "x": literal(request.name), "N": "$$(Site)"}
    texts["u"] = f"$$(LoginName:{literal(getpass.getuser())})"
    if in_sandbox and request.bound:  # the script knows its log by the scheduler's id
        texts |= dict.fromkeys("jJ" if request.system == "slurm" else "AjJ", JOB_ID)
    start, *rest = _FIELD.split(stream.pattern)
    text = literal(start)
    for width, letter, after in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        text += texts.get(letter) or fields[letter].format(min(int(width or 1), 10) or 1)
        text += literal(after)
    yield Setting(stream.command, text, stream.place, literal=False)
    if stream.is_at_site or in_sandbox:
        yield Setting(f"transfer_{stream.command}", "false", stream.place)
