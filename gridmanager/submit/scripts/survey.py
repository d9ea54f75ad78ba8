"""Reads a script's commands, and those of the project's files that it runs, for what they need of a site.

This is no shell's parser. It errs towards finding a need, which only narrows the choice of sites.
"""

from __future__ import annotations

import itertools
import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from glidein.jobvariables import VARIABLES
from gridmanager.submit.errors import SourceLine

_MOST_FILES, _MOST_NAMES, _LONGEST_LINE = 20, 100, 10_000
_SHELL = re.compile(r"#!.*\b(ba|da|k|z|t?c)?sh\b")
_SHELL_ENDINGS = (".sh", ".bash", ".csh", ".env", ".sbatch", ".slurm")
_PROGRAM_ENDINGS = (".py", ".R", ".r", ".jl", ".m", ".pl")

_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*+\""""
_COMMENT = re.compile(rf"({_QUOTED}|\\.)|(?<!\S)#.*")
_PRECEDING = re.compile(r"if|then|else|elif|do|while|until|time|exec|nohup|env|eval|xargs|[!{]|\w+=.*|-.*")
_ASSIGNMENT = re.compile(r"(?<![\w${-])(\w+)\+?=(\S*)|\b(?:for|setenv)\s+(\w+)|\bread\s+([\w -]+)")
_READ = re.compile(r"""\$\{?([A-Za-z_]\w*)|(?:environ(?:\.get)?|getenv|ENV)[\[({]\s*["'](\w+)""")
_STEP = r"(?:[\w.+@-]|\$USER\b|\$\{USER\})++"
_SITE_FOLDER = r"(?!PBS_|SGE_|SLURM_)[A-Z_]*(?:HOME|SCRATCH|WORK|PROJECT|DATA|STORE)[A-Z_]*"
_PATH = re.compile(
    rf"""(?<![^\s="'(:<>,])(?:(?:~(?![\w=])|\$({_SITE_FOLDER})\b|\$\{{({_SITE_FOLDER})\}})(?:/{_STEP}(?![$*?{{[]))*"""
    rf"""|(?:/{_STEP}(?![$*?{{[]))+)"""
)
_EVERYWHERE = re.compile(r"/(dev|proc|sys|tmp|bin|var/tmp)(/.*)?|/usr/bin/(env|bash|sh)")
_SYSTEM = re.compile(r"/(usr|etc|opt|lib|lib64|cvmfs)(/.*)?")
_NOT_RUNNING = {"cat", "chmod", "cp", "echo", "grep", "ls", "mv", "printf", "rm", "rsync", "tar"}
_NOT_WRITING = {".", "source", "module", "ml", "conda", "echo", "printf", "cat", "ls", "test", "[", "[["}

_SUBMITS = {"sbatch", "qsub", "bsub"}
_CONTROLS = {"scancel", "scontrol", "sacct", "squeue", "sstat", "seff", "qdel", "qalter", "qstat", *_SUBMITS}
_LAUNCHERS = re.compile(
    r"(?<![\w.-])(srun|sbcast|scontrol|scancel|sstat|squeue|mpirun|mpiexec[\w.]*|ibrun|aprun|pbsdsh|qrsh|blaunch"
    r"|jsrun|sbatch|qsub|bsub)(?![\w./-])"
)
_OWN_VARIABLES = {
    "slurm": r"\bSLURMD?_\w+",
    "pbs": r"\bPBS_\w+",
    "sge": r"\bSGE_\w+|(?:(?<=\$)|(?<=\$\{))(?:JOB_ID|PE_HOSTFILE|QUEUE|NQUEUES|RESTARTED)\b",
    "lsf": r"\bLSB_\w+",
}
_SUBMIT_FOLDER = re.compile(r"^\$\{?(SLURM_SUBMIT_DIR|\w+_O_WORKDIR|LS_SUBCWD)\}?(/|$)")
_QUOTED_ABOVE = re.compile(r"""["'](\.\./[^"']*)""")
_MOVES = re.compile(r"chdir|setwd|\bcd\b|__file__|__DIR__|include\(")
"""A program that has one of these may mean its relative paths from another folder."""
_MESSAGE = re.compile(r"""(?:^|[;{&|])\s*cat\s*(?:1?>&2\s*)?<<-?\s*["']?(\w+)["']?\s*(?:1?>&2\s*)?$""")
_OPEN_ECHO = re.compile(r"""(?:^|[;{&|])\s*(?:echo|printf)\s+(?:-\w+\s+)?"[^"]*$""")
_NODE_TEMPORARY = re.compile(r"\$TMPDIR\b|\$\{TMPDIR\}")


class Finding(NamedTuple):
    place: SourceLine
    text: str


class Survey:
    def __init__(
        self, system: str, given: Collection[str], read: Callable[[str], list[str] | None], start: str
    ) -> None:
        """`given` are the variables that the job gets. `read` gives the lines of a project's file.

        `start` is the folder in which it starts, from that of the submit.
        """
        self.particular: Finding | None = None
        """The first thing that only the script's own kind of scheduler provides."""
        self.submits: list[Finding] = []
        self.array_ids: list[Finding] = []
        """Commands that would give a scheduler the id of the script's array."""
        self.requeues = False
        self.modules: list[tuple[str, ...]] = []
        self.paths: dict[str, None] = {}
        self.written: list[Finding] = []
        """Those of the paths in which it may write."""
        self.above: list[Finding] = []
        """Relative paths that lead out of the folder of the submit, as they are from there."""
        self.reads: dict[str, SourceLine] = {}
        """The variables that it takes from its environment."""
        self.files: list[str] = []
        """The shell scripts that it runs or sources."""
        self.lines: list[str] = []
        """All that was read, with no comments."""
        known = VARIABLES[system]
        self._own_variables = re.compile(rf"(?:{_OWN_VARIABLES[system]})\b(?!=)")
        self._anywhere = {known.folder, known.name, *known.array, *known.sizes}
        self._array_ids = [name for name, held in known.array.items() if held == "id"]
        self._assigned = set(given)
        self._read = read
        self._seen: set[str] = set()
        self._folder = None if start.startswith(("/", "~")) else start
        """Where its `cd` commands have led so far, if that can be told."""

    def add(self, name: str, lines: Sequence[str], is_shell: bool) -> None:
        self._seen.add(name)
        stays = not is_shell and not any(map(_MOVES.search, lines))
        for number, line in _without_messages(_joined(lines)):
            place, line = SourceLine(name, number), _COMMENT.sub(r"\1", line[:_LONGEST_LINE])
            self.lines.append(line)
            self._note_variables(place, line)
            if found := _LAUNCHERS.search(line if is_shell else " ".join(re.findall(r"""["'](\w+)""", line))):
                self.particular = self.particular or Finding(place, f"runs {found[1]}")
            self._note_above(place, map(self._located, _QUOTED_ABOVE.findall(line) if stays else ()))
            for words in _commands(line) if is_shell else ():
                self._note_command(place, words)

    def _note_variables(self, place: SourceLine, line: str) -> None:
        own = [name for name in self._own_variables.findall(line) if name not in self._anywhere]
        for name in [*own, *["TMPDIR"] * bool(_NODE_TEMPORARY.search(line))]:
            if name not in self._assigned:
                self.particular = self.particular or Finding(place, f"reads {name}")
        assigned = set()
        for name, value, counter, several in _ASSIGNMENT.findall(line):
            assigned |= {counter, *several.split()} | (set() if name in _reads(value) else {name})
        self._assigned |= assigned
        for name in _reads(line):
            if name not in self._assigned:
                self.reads.setdefault(name, place)

    def _note_command(self, place: SourceLine, words: list[str]) -> None:
        command = next((word for word in words if not _PRECEDING.fullmatch(word)), "")
        arguments, name = words[words.index(command) + 1 :] if command else [], os.path.basename(command)
        if name in _SUBMITS and {"--wait", "-W", "-sync", "-K"}.isdisjoint(arguments):
            self.submits.append(Finding(place, name))
        if name in _CONTROLS and any(id in word for id in self._array_ids for word in arguments):
            self.array_ids.append(Finding(place, name))
        self.requeues |= name == "scontrol" and "requeue" in arguments
        self._note_relative_paths(place, name, arguments, words)
        if name in ("module", "ml"):
            self._note_module(name, [word for word in arguments if not re.match(r"-|[0-9]*[<>]", word)])
        for before, word in itertools.pairwise(["", *words]):
            is_argument = name not in _NOT_WRITING and word != command
            self._note_paths(place, word, may_write=is_argument or ">" in before[-1:] + word[:2])
            if name not in _NOT_RUNNING and len(self._seen) < _MOST_FILES:
                self._follow(word, is_run=word == command or name in (".", "source", "bash", "sh"))

    def _note_relative_paths(
        self, place: SourceLine, name: str, arguments: list[str], words: list[str]
    ) -> None:
        if name in ("cd", "pushd", "popd"):
            self._folder = self._located(next((word for word in arguments if word[0] != "-"), ""))
            paths = [self._folder]
        else:  # the arguments of some are no paths from here
            pairs = itertools.pairwise(["", *words])
            named = (w for before, w in pairs if name not in ("echo", "printf", "ln") or ">" in before + w)
            paths = [self._located(re.split(r"[<>=]", word)[-1]) for word in named if "../" in word]
        self._note_above(place, paths)

    def _note_above(self, place: SourceLine, paths: Iterable[str | None]) -> None:
        self.above += (Finding(place, path) for path in paths if path and path.partition("/")[0] == "..")

    def _located(self, word: str) -> str | None:
        """The path from the folder of the submit, if that can be told."""
        if found := _SUBMIT_FOLDER.match(word):
            return posixpath.normpath(word[found.end() :])
        if self._folder is None or not re.match(r"[\w.]", word):
            return None
        return posixpath.normpath(posixpath.join(self._folder, word))

    def _note_module(self, name: str, words: list[str]) -> None:
        """One that is named through a variable cannot be tried beforehand."""
        verbs = ("load", "add", "use", "purge", "reset", "restore", "swap", "switch", "unload", "rm")
        if name == "ml" and words and words[0] not in (*verbs, "list", "avail", "av", "spider", "show"):
            words = ["load", *words]
        if words and words[0] in verbs and len(self.modules) < _MOST_NAMES:
            known = [word for word in words[1:] if "$" not in word]
            self.modules += [("load", word) for word in known] if words[0] in verbs[:2] else []
            self.modules += [tuple(words)] if words[0] in verbs[2:] and known == words[1:] else []

    def _note_paths(self, place: SourceLine, word: str, may_write: bool) -> None:
        for found in _PATH.finditer(word):
            path, variable = found[0], found[1] or found[2]
            if variable in self._assigned or _EVERYWHERE.fullmatch(path) or len(self.paths) >= _MOST_NAMES:
                continue
            self.paths[path] = None
            if may_write and not _SYSTEM.fullmatch(path) and not re.match(r"\w*PATH=", word):
                self.written.append(Finding(place, path))

    def _follow(self, word: str, is_run: bool) -> None:
        name = os.path.normpath(re.sub(r"^\$\{?(PWD|SLURM_SUBMIT_DIR|\w+_O_WORKDIR|LS_SUBCWD)\}?/", "", word))
        if not (is_run or name.endswith((*_SHELL_ENDINGS, *_PROGRAM_ENDINGS))) or name in self._seen:
            return
        if re.fullmatch(r"(?!\.\./)[\w.+-][\w./+-]*", name) and (lines := self._read(name)):
            is_shell = reads_as_shell(lines) and not name.endswith(_PROGRAM_ENDINGS)
            self.files += [name] * is_shell
            folder = self._folder
            self.add(name, lines, is_shell)
            self._folder = folder if self._folder == folder else None  # it may have been sourced


def reads_as_shell(lines: Sequence[str]) -> bool:
    return not lines[0].startswith("#!") or bool(_SHELL.match(lines[0]))


def _reads(text: str) -> list[str]:
    return [shell or program for shell, program in _READ.findall(text)]


def _joined(lines: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each line with those that continue it, and its number."""
    parts: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\") or line.lstrip().startswith("#"):
            yield number - len(parts) + 1, " ".join(parts)
            parts = []


def _without_messages(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """Less the plain text of an `echo` of several lines, and of a here-document that is only printed."""
    end: re.Pattern[str] | None = None
    for number, line in lines:
        if end:
            found = end.match(line)
            end = None if found else end
            if not re.search(r"\$\(|`", line):  # which run commands
                line = " ".join(["echo", *re.findall(r"\$\{?\w+\}?", line)])
                line += found.string[found.end() :] if found else ""
        elif found := _MESSAGE.search(line[:_LONGEST_LINE]):
            end = re.compile(rf"\t*{found[1]}$")
        elif not line.lstrip().startswith("#") and line.count('"') == 1 and _OPEN_ECHO.search(line):
            end = re.compile(r'[^"]*"')
        yield number, line


def _commands(line: str) -> Iterator[list[str]]:
    """The words of each simple command, with no quotes. A trap's action counts as commands."""
    for piece in re.split(r"""\$\(|`|\btrap\s+["']""", line):
        plain = re.sub(_QUOTED, lambda quoted: re.sub(r"[;&|()]", " ", quoted[0]), piece)
        for command in re.split(r"[;|()]|(?<![<>])&", plain):
            if words := re.sub(r"""["']""", "", command).split():
                yield words
