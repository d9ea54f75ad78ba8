"""Tells from a job's own scripts whether it adds to a file, or writes it anew.

The file cannot tell: one that was rewritten may begin with its old content, and an empty one always does.
This is no shell's parser. Where it is in doubt it says no, and then every version of the file is kept.
"""

from __future__ import annotations

import contextlib
import fnmatch
import functools
import glob
import itertools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from classads.arguments import split_arguments
from gahp.store import Store
from gridmanager.jobs import launch
from gridmanager.jobs.job import Job
from gridmanager.jobs.project import from_top
from gridmanager.sandbox.sent import SentInputs

_MOST_FILES, _LARGEST_FILE, _LONGEST_LINE = 20, 1 << 18, 2000
_MOST_NAMES = 300
_ENDINGS = (".sh", ".bash", ".csh", ".sbatch", ".slurm", ".py", ".R", ".r", ".jl", ".m", ".pl")

_WORD = re.compile(r"(?:\$\{\w+\}|[\w./$+@%-])+")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_COMMENT = re.compile(r"(?<!\S)#.*")
_ASSIGNMENT = re.compile(r"""\s*(?:export\s+|local\s+)?(\w+)\s*(?:=|<-)\s*["']?([^\s"'()]+)["']?\s*""")
_APPEND_MODE = re.compile(r"""(?:open\w*\(.*,|mode\s*=)\s*["']a[+bt]?["']|\bappend\s*=\s*(?:T|true)""")
_MAY_APPEND = re.compile(rf">>|\btee\b|{_APPEND_MODE.pattern}")
_READER = re.compile(
    r"\s*(?:(?:if|then|do|else|!|\{)\s+)*(?:cat|chmod|cut|echo|grep|head|ls|printf|tail|test|touch|wc|\[\[?)\s"
)
_IF_MISSING = re.compile(r"! +-[efs] |-[efs] [^;|&]*\|\|")


class Redirections:
    def __init__(self, job: Job, sent: SentInputs, store: Store) -> None:
        self._job = job
        self._sent = sent
        self._store = store

    def only_append(self, name: str, was_empty: bool) -> bool:
        """Whether they append to this file of the sandbox, and do nothing else to it but read it."""
        variables = {str(number): word for number, word in enumerate(self._arguments, 1)}
        appends, may_write, guarded_until = False, False, -1
        for number, line in enumerate(self._lines):
            for command in re.split(r"[;|`]|&&|\$\(", line):
                command = _VARIABLE.sub(lambda use: variables.get(use[1], use[0]), command)[:_LONGEST_LINE]
                if assigned := _ASSIGNMENT.fullmatch(command):
                    variables[assigned[1]] = assigned[2]
                    continue
                for before, is_certain in _mentions(command, name, variables):
                    if before.endswith(">>") and before[:-2].strip() == ":" and is_certain:
                        return True  # the user's word for what a program does
                    if _appends(command, before):
                        appends |= is_certain
                    elif before.endswith(">"):  # but a heading is written only if there is no file
                        may_write |= was_empty or number > guarded_until
                    elif not (before.endswith("<") or _READER.match(command)):
                        may_write = True
                    elif _IF_MISSING.search(line):
                        guarded_until = number + 1
        return appends and not may_write

    def appended(self) -> set[str]:
        """The last parts of the names of the files to which they only append. `*` stands for a variable."""
        if not (lines := [line for line in self._lines if _MAY_APPEND.search(line)]):
            return set()
        texts = [*lines, *self._arguments, *filter(_ASSIGNMENT.match, self._lines)]
        words = dict.fromkeys(_VARIABLE.sub("*", word) for text in texts for word in _WORD.findall(text))
        names = (word.removeprefix("*/") for word in words if posixpath.basename(word).strip("*."))
        return {
            posixpath.basename(name)
            for name in itertools.islice(names, _MOST_NAMES)
            if self.only_append(posixpath.normpath(from_top(self._job, name.replace("*", "x"))), False)
        }

    @functools.cached_property
    def _arguments(self) -> list[str]:
        return split_arguments(self._job.text("Arguments"))

    @functools.cached_property
    def _lines(self) -> list[str]:
        """Of its arguments that are shell text, its program, and the snapshot's scripts that they name."""
        program = [item["name"] for item in launch.inputs_of(self._job)[:1]]
        texts = [word for word in self._arguments if re.search(r"[\s>]", word)]
        names = [*program, *self._scripts_in(" ".join(self._arguments))]
        for name in names:  # which grows
            texts.append(text := self._text(name))
            names += [new for new in self._scripts_in(text) if new not in names][: _MOST_FILES - len(names)]
        return [_COMMENT.sub("", line[:_LONGEST_LINE]) for text in texts for line in text.splitlines()]

    def _scripts_in(self, text: str) -> list[str]:
        words = (re.sub(r"^\$[^/]*/", "", word) for word in _WORD.findall(text) if word.endswith(_ENDINGS))
        names = dict.fromkeys(posixpath.normpath(from_top(self._job, word)) for word in words)
        return list(names)[:_MOST_FILES]

    def _text(self, name: str) -> str:
        member = self._sent.member(name)
        if member and not member.pinned and 0 < (member.size or 0) <= _LARGEST_FILE:
            with contextlib.suppress(FileNotFoundError):
                data = Path(self._store.path(member.content)).read_bytes()
                return "" if b"\0" in data else data.decode(errors="replace")
        return ""


def _mentions(command: str, name: str, variables: dict[str, str]) -> Iterator[tuple[str, bool]]:
    """For each word that may mean the file: what is before it, and whether it could hardly mean another."""
    for word in _WORD.finditer(command):
        before = command[: word.start()].rstrip("\"' \t")
        path = (
            variables.get(word[0], word[0]) if before.endswith(("(", ",", "=")) else word[0]
        )  # in a program
        patterns = _VARIABLE.sub("*", glob.escape(path)).split("/")
        if patterns[-1].strip("*") and fnmatch.fnmatchcase(posixpath.basename(name), patterns[-1]):
            parts = [""] * len(patterns) * (not path.startswith("/")) + name.split("/")
            folders = zip(reversed(parts), reversed(patterns), strict=False)
            is_there = all(own in (".", "..") or fnmatch.fnmatchcase(part, own) for part, own in folders)
            yield before, is_there and bool(posixpath.splitext(patterns[-1])[0].strip("*"))


def _appends(command: str, before: str) -> bool:
    if before.endswith(">"):
        return before.endswith(">>")
    return bool(re.match(r"\s*tee\s+(-a|--append)\b", command) or _APPEND_MODE.search(command))
