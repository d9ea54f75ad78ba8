"""A submit description, and the jobs that it queues."""

import base64
import json
import os
import platform
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import classads
from gridmanager import parameters
from gridmanager.attributes import DEFAULTS, PARAMETERS, RECIPE, STUDY, STUDY_FILES, STUDY_SIZE, Universe
from gridmanager.client import series
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.locations import absolute

from . import limits, points, review, rules
from .checks import FileChecks
from .errors import NoJobs, SourceLine
from .job import Ad, JobCommands
from .macros import COUNTERS, Macros
from .points import Extension, Point
from .queueing import QueueStatement
from .scripts.directives import is_script
from .scripts.executables import with_directives
from .series import SHORTEST, numbered_job
from .sources import Sources, split_lines
from .statements import Interpreter, macro_name
from .template import AdTemplate
from .translation import ScriptCall, Translation

COMMAND_LINE = SourceLine("the command line")
_NODE = "0"  # A parallel job's program runs on its first node only.
_WARNINGS = 100
_XML_ENDINGS = (".jsdl", ".xml")
_ABSENT = object()


def split_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    try:
        if not equals:
            raise Invalid(f"{shown(text)} has no '='; write KEY=VALUE")
        return macro_name(name.strip()), value.strip()
    except Invalid as error:
        raise COMMAND_LINE.error(error) from None


class Description:
    """A submit file's lines, or a translation. Its statements run, and may fail, as `jobs` is iterated."""

    def __init__(
        self,
        lines: list[str] | Translation,
        source: str,
        overrides: Sequence[str],
        sources: Sources,
        is_file: bool = True,
    ) -> None:
        self.warnings: list[str] = []
        self.switches: frozenset[str] = frozenset()
        """A batch script's options for the submit command itself, such as `wait`."""
        self._notes: dict[str, None] = {}
        self._files = FileChecks()
        self._call: ScriptCall | None = None
        if isinstance(lines, Translation):
            self._heed(lines)
        self.queued = 0
        """How many jobs `jobs` has yielded so far."""
        self.undefined: set[str] = set()
        """The macros that it has used so far, and that have no value."""
        self.first_line = 1
        """Its number in `source`, of which the text may be only a part."""
        self.extension: Extension | None = None
        self.given: Mapping[str, str] = {}
        """Parameters that all its jobs have, such as a DAG node's VARS."""
        self._lines = lines
        self._source = source
        self._is_file = is_file and source != "-"
        self._words = list(overrides)
        self._overrides = [split_assignment(override) for override in overrides]
        self._sources = sources
        self._around: tuple[Mapping[str, object], Mapping[str, object], SourceLine] = {}, {}, COMMAND_LINE
        self._time = int(time.time())
        self._seed = int.from_bytes(os.urandom(8))

    @classmethod
    def read(
        cls,
        path: str | os.PathLike[str],
        overrides: Sequence[str] = (),
        *,
        directory: str | os.PathLike[str] | None = None,
        environ: Mapping[str, str] | None = None,
        call: ScriptCall | None = None,
    ) -> Self:
        """Read a submit file, batch script or JSDL document, or standard input for `-`.

        A relative path starts at `directory`.
        """
        return cls.from_file(os.fspath(path), overrides, _sources(directory, environ), call)

    @classmethod
    def from_file(
        cls, source: str, overrides: Sequence[str], sources: Sources, call: ScriptCall | None = None
    ) -> Self:
        call = call or ScriptCall()
        try:
            if source.lower().endswith(_XML_ENDINGS):
                data = sources.head(source, limits.XML_BYTES + 1)
            else:
                lines = sources.file(source)
                if call.is_certain or is_script(lines):
                    return cls._from_script(lines, source, overrides, sources, call)
                for word in call.arguments:
                    raise Invalid(f"{shown(word)} has no '='; write KEY=VALUE")
                if not next(filter(None, map(str.strip, lines)), "").startswith("<"):
                    return cls(lines, source, overrides, sources)
                data = "\n".join(lines).encode(errors="surrogateescape")
        except Invalid as error:
            raise COMMAND_LINE.error(error) from None
        from .jsdl import translate  # which brings an XML parser

        return cls(translate(data, source), source, overrides, sources)

    @classmethod
    def _from_script(
        cls, lines: list[str], source: str, overrides: Sequence[str], sources: Sources, call: ScriptCall
    ) -> Self:
        from .scripts.translation import translate  # which submit files have no need to import

        if source == "-":
            raise Invalid("a batch script on standard input goes to `grid sbatch`")
        given = {name.lower(): value for name, value in map(split_assignment, overrides)}
        self = cls(translate(lines, source, call, given, sources), source, overrides, sources)
        self._call = call
        return self

    @classmethod
    def parse(
        cls,
        text: str,
        *,
        source: str,
        overrides: Sequence[str] = (),
        directory: str | os.PathLike[str] | None = None,
        environ: Mapping[str, str] | None = None,
    ) -> Self:
        try:
            return cls(split_lines(text), source, overrides, _sources(directory, environ))
        except Invalid as error:
            raise SourceLine(source).error(error) from None

    @classmethod
    def replay(cls, record: str, overrides: Sequence[str] = (), afresh: bool = False) -> Self:
        """The description that gave this `record`, with some more overrides. It checks none of its files.

        With `afresh`, a batch script is read as it is now.
        """
        fields = json.loads(zlib.decompress(base64.b64decode(record)))
        sources, words = Sources(fields["directory"], os.environ, False), [*fields["overrides"], *overrides]
        sources.seen = fields["seen"]
        if fields["lines"] is None:
            call = ScriptCall(*fields["call"]) if fields.get("call") else None
            if afresh and call and os.path.isfile(sources.path(fields["source"])):
                sources.forget_files()
                sources.is_here = True
            self = cls.from_file(fields["source"], words, sources, call)
            sources.is_here = False
        else:
            self = cls(fields["lines"], fields["source"], words, sources, fields["is_file"])
        self.first_line, self._time, self._seed = fields["first_line"], fields["time"], fields["seed"]
        self.surround(fields["around"][0], fields["around"][1], COMMAND_LINE)
        self.extension = Extension(*fields["extension"]) if fields.get("extension") else None
        self.given = fields.get("given", {})
        return self

    def record(self) -> str | None:
        """The text, tables and variables from which `jobs` has made its jobs, for `replay`."""
        from_file = any(f"{kind} {self._source}" in self._sources.seen for kind in ("file", "bytes"))
        if isinstance(self._lines, Translation) and not from_file:
            return None
        fields: dict[str, object] = {
            "source": self._source,
            "lines": None if from_file else self._lines,
            "is_file": self._is_file,
            "call": self._call,
        }
        fields |= {"directory": self._sources.directory, "overrides": self._words, "seen": self._sources.seen}
        fields |= {
            "first_line": self.first_line,
            "time": self._time,
            "seed": self._seed,
            "around": self._around[:2],
            "extension": self.extension,
            "given": self.given,
        }
        return base64.b64encode(zlib.compress(json.dumps(fields).encode(), 1)).decode()

    @property
    def notes(self) -> list[str]:
        """What `jobs` has found out about the files that they send, and where they can run."""
        return [*self._files.notes, *self._notes]

    def lines(self) -> Iterator[str]:
        """Those of its text and of what that has read, and the names of the macros that it is given."""
        yield from () if isinstance(self._lines, Translation) else self._lines
        yield from (*self._words, *self._around[0], *self._around[1])
        for key, seen in self._sources.seen.items():
            yield from seen[:10_000] if key.startswith(("file ", "output ")) else ()

    def surround(self, before: Mapping[str, object], after: Mapping[str, object], place: SourceLine) -> None:
        """Define macros ahead of the text, and others ahead of each `queue`. None needs to be used."""
        self._around = before, after, place

    def all_points(self) -> Iterator[Point]:
        """One for each job that it has, whatever its `extension`. No job is made, and no file is checked."""
        macros, total = self._macros(0), 0
        for queue in with_directives(self._statements(macros), macros, self._sources, self._heed):
            total = points.within_limit(total, queue)
            yield from points.points_of(macros, queue)
            macros.forget()

    def jobs(self, cluster: int) -> Iterator[Ad]:
        """Yield the first job's whole ad, then each later job's differences from it, in JSON form."""
        return series.expanded(self.in_series(cluster))

    def in_series(self, cluster: int) -> Iterator[Ad]:
        """As `jobs`, but many that differ only by their number may come as a series."""
        macros = self._macros(cluster)
        defaults = dict(DEFAULTS)
        if self._is_file:
            defaults["JobSubmitFile"] = classads.to_json(absolute(self._sources.directory, self._source))
        files = self._files = FileChecks(self._sources.is_here, self._sources.locate)
        first: Ad = {}
        queued = total = 0
        chosen, start = (set(self.extension.chosen), self.extension.size) if self.extension else (None, 0)
        last: QueueStatement | None = None
        variables: list[str] = []
        for last in with_directives(self._statements(macros), macros, self._sources, self._heed):
            variables += last.table.variables
            macros.used.update(filter(review.is_setting, macros.definitions))
            before, total = total, points.within_limit(total, last)
            places = range(before, total)
            wanted = [True] * len(places) if chosen is None else [place in chosen for place in places]
            defaults |= {} if RECIPE in defaults else self._study(macros, last)
            plan, files.expected = None, queued + sum(wanted)
            given = {
                k: macros.overrides[k].text if k in macros.overrides else v for k, v in self.given.items()
            }
            for index in points.advance(macros, last, iter(wanted), cluster, queued, start):
                found = given | points.parameters_at(macros, last, index)
                point = {PARAMETERS: parameters.encode(found)} if found else {}
                if plan is None:
                    job = JobCommands(macros, last.place, self._warn)
                    review.check_commands(job)
                    macros.built_in["node"] = _NODE if job["universe"] == Universe.PARALLEL else ""
                    plan = AdTemplate(job, rules.ALWAYS, defaults)
                    own = plan.own() | point
                    ad = plan.shared | own
                    files.check(job, ad, ad)
                    first = first or ad
                    # An attribute that a varying step leaves out falls back to this.
                    base = {name: None for name in first if name not in plan.shared}
                    base |= {name: v for name, v in plan.shared.items() if not _same(first, name, v)}
                else:
                    own = plan.own() | point
                    files.check(job, plan.shared | own, own)
                yield _less(base | own, first) if queued else dict(first)
                queued = self.queued = queued + 1
                is_long = queued == 1 and chosen is None and not last.has_items and total >= SHORTEST
                if is_long and (numbered := numbered_job(job, plan, files, cluster)) is not None:
                    for proc in range(1, total, series.LONGEST):
                        yield _less(base | numbered, first) | {series.SIZE: min(series.LONGEST, total - proc)}
                    queued = self.queued = total
                    break
            macros.forget()
        if last is None:
            raise SourceLine(self._source).error(
                "there is no 'queue' statement; add 'queue' as the last line"
            )
        if not queued:
            cause = "its count is 0" if last.selected else "its list or pattern has no items"
            raise NoJobs(last.place.say(f"no job is queued, as {cause}"))
        review.check_leftovers(macros, self.lines(), variables, self._source, self._warn)

    def _macros(self, cluster: int) -> Macros:
        macros = Macros(self._built_in(cluster), self._sources, self._seed)
        self.undefined = macros.undefined
        for name, value in self._overrides:
            try:
                macros.override(name, value, COMMAND_LINE)
            except Invalid as error:
                raise COMMAND_LINE.error(error) from None
        self._define(macros, self._around[0])
        return macros

    def _study(self, macros: Macros, queue: QueueStatement) -> Ad:
        """The attributes that all its jobs have as points of a study. The first statement decides them."""
        files = [key.removeprefix("file ") for key in self._sources.seen if key.startswith("file ")]
        ad: Ad = {RECIPE: points.recipe_of(macros, queue, files if self._call is None else ())}
        if extension := self.extension:
            ad |= {STUDY: extension.study, STUDY_SIZE: extension.size}
            ad |= {STUDY_FILES: extension.files} if extension.files else {}
        return ad

    def _statements(self, macros: Macros) -> Iterator[QueueStatement]:
        """Define the macros, and stop at each `queue` statement."""
        if isinstance(self._lines, Translation):
            statements = list(self._lines.statements(macros, self._source))
            self._define(macros, self._around[1])
            return iter(statements)
        interpreter = Interpreter(macros, self._sources, self._warn)
        interpreter.before_queue = lambda: self._define(macros, self._around[1])
        return interpreter.run(self._lines, self._source, first_line=self.first_line)

    def _heed(self, translation: Translation) -> None:
        self.warnings[:] = dict.fromkeys([*self.warnings, *translation.warnings])
        self._notes |= dict.fromkeys(translation.notes)
        self.switches |= translation.switches

    def _define(self, macros: Macros, given: Mapping[str, object]) -> None:
        try:
            for name, value in given.items():
                macros.define(name := macro_name(name), str(value), self._around[2])
                macros.used.add(name.lower())
        except Invalid as error:
            raise self._around[2].error(error) from None

    def _warn(self, place: SourceLine, message: str) -> None:
        if len(self.warnings) < _WARNINGS and (warning := place.say(message)) not in self.warnings:
            self.warnings.append(warning)

    def _built_in(self, cluster: int) -> dict[str, str]:
        today = time.localtime(self._time)
        system = platform.system().upper().replace("DARWIN", "MACOS")
        return {
            **dict.fromkeys(("cluster", "clusterid"), str(cluster)),
            **dict.fromkeys(COUNTERS, "0"),
            "dollar": "$",
            "submit_file": self._source,
            "submit_time": str(self._time),
            "year": str(today.tm_year),
            "month": f"{today.tm_mon:02}",
            "day": f"{today.tm_mday:02}",
            "arch": platform.machine().replace("x86_64", "X86_64"),
            "opsys": system,
            "islinux": str(int(system == "LINUX")),
            "iswindows": "0",
        }


def _sources(directory: str | os.PathLike[str] | None, environ: Mapping[str, str] | None) -> Sources:
    return Sources(os.path.abspath(directory or "."), os.environ if environ is None else environ)


def _less(ad: Ad, first: Ad) -> Ad:
    return {name: value for name, value in ad.items() if not _same(first, name, value)}


def _same(ad: Ad, name: str, value: object) -> bool:
    other = ad.get(name, _ABSENT)
    return other == value and type(other) is type(value)
