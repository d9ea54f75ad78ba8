"""Turns a batch script into submit commands, so that its jobs are ordinary ones."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence

import msgspec

from classads.arguments import join_arguments, join_environment
from gridmanager.attributes import ARRAY_INDEX, SCRIPT
from gridmanager.errors import listed, shown
from gridmanager.jobs.script import SYSTEM_NAMES, Array, Script
from gridmanager.submit import values
from gridmanager.submit.errors import SourceLine
from gridmanager.submit.review import is_setting
from gridmanager.submit.sources import Sources
from gridmanager.submit.spelling import meant
from gridmanager.submit.translation import INDEX, ScriptCall, Setting, Translation

from . import directives, lsf, pbs, sge, slurm, streams
from .directives import Word
from .request import ScriptRequest
from .streams import Stream
from .survey import Finding, Survey, reads_as_shell

COMMAND_LINE = SourceLine("the command line")
_OF_THE_COMPUTER = re.compile(
    r"\w*PATH|HOME|USER|LOGNAME|SHELL|PWD|OLDPWD|TMPDIR|HOSTNAME|HOST|DISPLAY|TERM|MAIL|LD_\w+|DYLD_\w+|PYTHONHOME"
    r"|VIRTUAL_ENV|CONDA_\w+|MODULE\w+|LMOD_\w+|SSH_\w+|XDG_\w+|LANG|LC_\w+|SHLVL|BASH\w*|_"
)
"""Variables whose values here mean nothing at a site."""
_READERS = {"pbs": pbs.read, "sge": sge.read, "lsf": lsf.read}


def translate(
    lines: Sequence[str], source: str, call: ScriptCall, overrides: Mapping[str, str], sources: Sources
) -> Translation:
    """The script is the whole description. `overrides` are the commands given beside it, in lower case."""
    script = _BatchScript(lines, source, call, sources, SourceLine(source))
    for name in overrides:
        if not (is_setting(name) or any(f"$({name})" in text.lower() for text in overrides.values())):
            guess = f"did you mean '{other}'? " if (other := meant(name)) else ""
            raise COMMAND_LINE.error(
                f"{name}: not a submit command; {guess}a script's own KEY=VALUE goes after --"
            )
    in_place = bool(overrides.get("remote_initialdir"))
    if not in_place:
        script.check_reach(overrides.get("project_dir"))
    whole = [
        Setting("executable", source, script.place),
        Setting("arguments", values.double_quoted(join_arguments(call.arguments)), COMMAND_LINE),
        Setting("batch_name", script.request.name, script.place),
        *[Setting("project_dir", ".", script.place)] * (not in_place),
    ]
    return script.translation(whole, in_place)


def translate_executable(lines: Sequence[str], path: str, in_place: bool, sources: Sources) -> Translation:
    """The script is a submit file's `executable`, so only what its directives say is wanted.

    It runs `in_place` if it has a folder of its own, and no sandbox.
    """
    script = _BatchScript(lines, path, ScriptCall(), sources, None)
    named = [Setting("batch_name", script.request.name, script.place)] * script.is_named
    return script.translation(named, in_place)


class _BatchScript:
    def __init__(
        self, lines: Sequence[str], source: str, call: ScriptCall, sources: Sources, usual: SourceLine | None
    ) -> None:
        """`usual` is as for `streams_of`."""
        self.place = SourceLine(call.name or source)
        self._sources, self._call = sources, call
        self._warnings: list[str] = []
        self._notes: list[str] = []
        self._folders = _spellings(sources)
        request = self.request = self._read(lines)
        self.is_named = bool(request.name)
        request.name = request.name or os.path.basename(self.place.source)
        if not lines[0].startswith("#!") and request.system == "slurm":
            raise self.place.error(
                "as for sbatch, its first line must name an interpreter, as #!/bin/bash does"
            )
        if not lines[0].startswith("#!"):
            request.interpreter = request.interpreter or "/bin/sh"
        self._directory = self._start(request.directory)
        self._streams = [
            self._in_folder(one) for one in streams.streams_of(request, self._directory, self._own, usual)
        ]
        self._survey = Survey(request.system, request.exports, self._project_file, self._directory)
        self._survey.add(self.place.source, lines, reads_as_shell(lines))
        if found := self._survey.particular:
            request.bind(*found)

    def translation(self, more: Sequence[Setting], in_place: bool) -> Translation:
        self._check_commands(in_place)
        request = self.request
        settings = [*more, *self._sizes(), *self._environment(), *self._stream_settings(in_place)]
        settings += (Setting(command, *given) for command, given in request.commands.items())
        if (request.rerunnable or self._survey.requeues) and not in_place:  # its files outlast a requeue
            settings.append(Setting("when_to_transfer_output", "ON_EXIT_OR_EVICT", self.place))
        if request.indices is not None:
            settings.append(Setting(f"MY.{ARRAY_INDEX}", f"$({INDEX})", self.place, literal=False))
        record = msgspec.json.encode(self._record()).decode().replace("$", r"\u0024")
        settings.append(Setting(f"MY.{SCRIPT}", values.literal(record), self.place))
        if request.bound:
            self._notes.append(f"it runs only on {SYSTEM_NAMES[request.system]}, as {request.bound}")
        warnings = [*self._warnings, *request.warnings]
        return Translation(settings, request.indices, {}, warnings, self._notes, frozenset(request.switches))

    def check_reach(self, project: str | None) -> None:
        """Its copy would lack what lies above. A `project_dir` that is given is the user's choice."""
        given = (os.path.normpath(os.path.join(self._directory, word)) for word in self._call.arguments)
        above = [Finding(COMMAND_LINE, path) for path in given if path.startswith("../")]
        above = [found for found in above if self._is_folder(os.path.dirname(found.text))]
        if project is None and (above := [*self._survey.above, *above]):
            place, path = max(above, key=lambda found: found.text.split("/").count(".."))
            top = "/".join([".."] * path.split("/").count(".."))
            raise place.error(
                f"it uses {shown(path)}, but a job has a copy of this folder only, and what it writes above "
                f"that cannot come home to its place. Send the larger folder with project_dir={top} (to "
                f"`grid sbatch`, --set project_dir={top}), or insist with project_dir=."
            )

    def _read(self, lines: Sequence[str]) -> ScriptRequest:
        def warn(place: SourceLine, why: str) -> None:
            self._warnings.append(place.say(why))

        system = directives.system_of(lines) or "slurm"
        words = list(directives.words_of(lines, system, self.place.source, warn))
        for word in (word for word in words if not values.is_text(word.text)):
            raise word.place.error(f"{shown(word.text)} is not UTF-8 text; save the script as UTF-8")
        options, _ = slurm.parse([Word(text, COMMAND_LINE) for text in self._call.options])
        if system == "slurm":
            return slurm.read(words, self._sources.variable, options)
        if options:
            prefix = directives.PREFIXES[system]
            raise self.place.error(
                f"sbatch's options cannot be added to its {prefix} lines; use `grid submit`"
            )
        return _READERS[system](words)

    def _own(self, path: str) -> str:
        """A path in the folder of the submit becomes a relative one."""
        inside = (folder for folder in self._folders if f"{path}/".startswith(f"{folder}/"))
        return next((os.path.relpath(path, folder) for folder in inside), path)

    def _start(self, directory: Word | None) -> str:
        path = os.path.normpath(self._own(directory.text)) if directory else "."
        path = "~/" if path == "~" else path
        if directory and not path.startswith(("/", "~/")):
            if not (self._is_folder(path) or "dependency" in self.request.commands):
                raise directory.place.error(f"there is no folder {shown(path)} to start in; create it first")
            if path.partition("/")[0] == "..":
                raise directory.place.error(f"{path} is not in this folder; submit from one that holds both")
        return "" if path == "." else path

    def _is_folder(self, path: str) -> bool:
        return self._sources.once(f"folder {path}", lambda: os.path.isdir(self._sources.path(path)))

    def _in_folder(self, stream: Stream) -> Stream:
        """But for Slurm, the schedulers take a folder to mean a file of the usual name in it."""
        usual = self.request.usual_streams
        if self.request.system == "slurm" or stream.is_at_site or not self._is_folder(stream.pattern):
            return stream
        return stream._replace(pattern=f"{stream.pattern}/{usual.get(stream.command, usual['output'])}")

    def _project_file(self, name: str) -> list[str] | None:
        return self._sources.program(os.path.join(self._directory, name)) if self._is_in_project else None

    @property
    def _is_in_project(self) -> bool:
        return not self._directory.startswith(("/", "~/"))

    def _check_commands(self, in_place: bool) -> None:
        for place, command in self._survey.array_ids:
            raise place.error(
                f"{command} would get the array's id, which is gridmanager's and may be another job's at "
                "a site; give it the job's own id, such as $SLURM_JOB_ID"
            )
        for place, command in () if in_place else self._survey.submits:
            raise place.error(
                f"it runs {command}, and the job that this queues would outlast its copy of the project. "
                "Submit that job from here with `grid sbatch --dependency=...`, or run this script in a "
                "folder at the site, with remote_initialdir=FOLDER"
            )

    def _sizes(self) -> Iterator[Setting]:
        request = self.request
        yield Setting("request_cpus", str(request.cores), self.place)
        if request.nodes > 1:
            yield Setting("universe", "parallel", self.place)
            yield Setting("machine_count", str(request.nodes), self.place)
        if request.memory is not None:
            yield Setting("request_memory", str(request.memory), self.place)
        if request.gpus:
            yield Setting("request_gpus", str(request.gpus), self.place)

    def _environment(self) -> Iterator[Setting]:
        """What is taken from this shell may be secret, and so goes as `getenv` has it go."""
        given, taken, environ = {}, [], self._sources.environ
        for name, (value, place) in self.request.exports.items():
            if _OF_THE_COMPUTER.fullmatch(name) and value in (None, environ.get(name)):
                self._warnings.append(place.say(f"{name} stays behind, as the job has the site's own"))
            elif value is None:
                taken.append(name)
            else:
                given[name] = value
        if given:
            yield Setting("environment", values.double_quoted(join_environment(given)), self.place)
        if taken:
            yield Setting("getenv", ", ".join(taken), self.place)
        read = (name for name in self._survey.reads if not _OF_THE_COMPUTER.fullmatch(name))
        if behind := self._sources.once("behind", lambda: [name for name in read if name in environ]):
            option = {"slurm": "--export=ALL,", "lsf": "-env "}.get(self.request.system, "-v ")
            self._warnings.append(
                self._survey.reads.get(behind[0], self.place).say(
                    f"it reads {listed(behind, 8)}, which this shell has set and the job will not get; "
                    f"to send that along, add {option}{','.join(behind)}"
                )
            )

    def _stream_settings(self, in_place: bool) -> Iterator[Setting]:
        text = "\n".join(self._survey.lines)
        for stream in self._streams:
            if self.request.system == "slurm" and re.search(r"\$[{\w]", stream.pattern):
                self._warnings += [
                    stream.place.say("as under sbatch, no variable is expanded in a file's name")
                ]
            is_log = stream.command != "input" and stream.pattern != os.devnull and not in_place
            is_read = (
                is_log
                and not stream.pattern.startswith("../")
                and stream.is_named_in(text, self.request.name)
            )
            yield from streams.settings(stream, self.request, in_sandbox=is_read)

    def _site_paths(self, words: Sequence[str]) -> list[str]:
        """Those that it names outside its project. The user is told of any in which results may stay."""
        start = self.request.directory
        written = [Finding(start.place, self._directory)] if start and not self._is_in_project else []
        written += (Finding(one.place, one.fixed_part) for one in self._streams if one.is_at_site)
        written = [
            found for found in [*written, *self._survey.written] if self._own(found.text) == found.text
        ]
        if written:
            names = listed(dict.fromkeys(found.text for found in written), 3)
            self._notes.append(written[0].place.say(f"what the job writes in {names} stays at the site"))
        given = (word for word in words if re.fullmatch(r"/[\w./+@-]+", word))
        paths = dict.fromkeys([*(found.text for found in written), *self._survey.paths, *given])
        return [path.rstrip("/") for path in paths if self._own(path) == path and path.strip("/")]

    def _record(self) -> Script:
        request, survey = self.request, self._survey
        words = [*self._call.arguments, *(value for value, _ in request.exports.values() if value)]
        text = "\n".join([*survey.lines, *words])
        indices = request.indices
        return Script(
            system=request.system,
            bound=request.bound,
            wordings=tuple(request.wordings),
            asked={
                "cores": (request.cores, request.nodes),
                "memory": (request.memory,),
                "gpus": (request.gpus,),
            },
            tasks=request.tasks,
            array=Array(indices[0], indices[-1], request.step, len(indices)) if indices else None,
            directory=self._directory,
            interpreter=request.interpreter,
            rerunnable=request.rerunnable is not False,
            nodes=tuple(request.node_names),
            modules=tuple(survey.modules),
            paths=tuple(self._site_paths(words)),
            files=tuple(os.path.normpath(os.path.join(self._directory, name)) for name in survey.files),
            folders=tuple(folder for folder in self._folders if folder in text),
        )


def _spellings(sources: Sources) -> list[str]:
    """The paths by which the user may know the folder of the submit: the real one, and the shell's."""

    def spellings() -> list[str]:
        real, shells = os.path.realpath(sources.directory), sources.environ.get("PWD", "")
        same = [shells] if shells.startswith("/") and os.path.realpath(shells) == real else []
        return list(dict.fromkeys([sources.directory, real, *same]))

    return sources.once("spellings", spellings)
