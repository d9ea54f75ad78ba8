"""Reads `#PBS` lines, of PBS Professional, OpenPBS or Torque."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gridmanager.errors import Invalid

from .directives import Word
from .request import Option, ScriptRequest, count, mebibytes, pattern, seconds, single_dash_options

_ARITY = {f"-{letter}": 1 for letter in "aAbcCdDeFjJklmMNopPqrRStTuvwW"} | {
    f"-{letter}": 0 for letter in "fhInVxXz"
}
_COMMANDS = {"-q": "batch_queue", "-A": "batch_project"}
_FIELDS = {"^array_index^": "%a", "$PBS_JOBID": "%j", "${PBS_JOBID}": "%j"}
_FIELDS |= {"$PBS_JOBNAME": "%x", "${PBS_JOBNAME}": "%x", "$USER": "%u", "$HOME": "~", "$PBS_O_WORKDIR": "."}
_EVENTS = {"b": "Start", "e": "Complete", "a": "Error"}
_SIZES = ("select", "nodes", "ncpus", "procs", "mem", "pmem", "ngpus")
_OF_A_CHUNK = {"ncpus", "ppn", "mpiprocs", "ompthreads", "mem", "ngpus", "gpus"}


def read(words: Sequence[Word]) -> ScriptRequest:
    request, last, resources = ScriptRequest("pbs"), dict[str, Option](), dict[str, Option]()
    for option in single_dash_options(words, _ARITY, joined=True):
        with option.blamed():
            if option.name == "-l":
                for item in option.text.split(","):
                    resources[item.partition("=")[0]] = option._replace(value=item)
            elif option.name == "-v":
                request.export(option.text, option)
            elif option.name == "-W":
                _attribute(request, option)
            else:
                last[option.name] = option
    for option in last.values():
        with option.blamed():
            _apply(request, option)
    _resources(request, resources)
    if mail := [last[name] for name in ("-m", "-M") if name in last]:
        letters = last["-m"].text if "-m" in last else "a"
        request.mail(mail, {_EVENTS[letter] for letter in letters if letter in _EVENTS}, last.get("-M"))
    task = "-%a" if "-t" in last else ".%a" * ("-J" in last)
    request.usual_streams = {"output": f"%x.o%A{task}", "error": f"%x.e%A{task}"}
    for stream, path in request.streams.items() if "-t" in last else ():  # Torque numbers every name
        request.streams[stream] = path._replace(text=path.text + task * (not path.text.endswith("/")))
    if (joined := last["-j"].text if "-j" in last else "n") != "n":
        for paths in (request.streams, request.usual_streams):
            kept = {stream: paths.pop(stream) for stream in ("output", "error") if stream in paths}
            if (stream := "error" if joined == "eo" else "output") in kept:
                paths["output"] = kept[stream]  # type: ignore[assignment]
    return request


def _apply(request: ScriptRequest, option: Option) -> None:
    name, text = option.name, option.text
    if name in ("-I", "-F", "-C"):
        raise Invalid("not supported in a script")
    if name in _COMMANDS:
        request.command(_COMMANDS[name], text, option)
    elif name in ("-o", "-e"):
        path = pattern(re.sub(r"^[\w.-]*:", "", text), _FIELDS)
        request.streams["output" if name == "-o" else "error"] = Word(path, option.place)
    elif name == "-N":
        request.name = text
    elif name in ("-J", "-t"):
        request.array(text, option)
    elif name in ("-d", "-w"):
        request.directory = Word(text, option.place)
    elif name == "-S":
        request.interpreter = text.partition(",")[0].partition("@")[0]
    elif name == "-h":
        request.command("hold", True, option)
    elif name == "-k":
        request.warnings.append(option.place.say("-k has no effect, as the streams come home"))
    elif name == "-j" and text not in ("oe", "eo", "n"):
        raise Invalid("write oe, eo or n")
    elif name == "-r":
        request.rerunnable = text.lower().startswith("y")
        if not request.rerunnable:
            request.pass_on(option)
    elif name not in ("-j", "-m", "-M", "-V", "-z", "-f"):
        request.pass_on(option)


def _attribute(request: ScriptRequest, option: Option) -> None:
    name, _, text = option.text.partition("=")
    if name == "depend":  # whose ids may end in [] and in a server's name
        ours = re.sub(r"(?<=[0-9])(?:\[\])?(?:\.[A-Za-z][\w.-]*)?(?=[:,]|$)", "", text.replace("array:", ":"))
        request.command("dependency", ours, option)
    elif name == "max_run_subjobs":
        request.command("max_materialize", count(text), option)
    elif name == "block":
        request.switches |= {"wait"} if text.lower() == "true" else set()
    else:
        request.pass_on(option)


def _resources(request: ScriptRequest, resources: dict[str, Option]) -> None:
    is_plain, sizes = True, [resources[name] for name in _SIZES if name in resources]
    for name, option in sorted(resources.items(), key=lambda item: item[0] in ("mem", "pmem")):
        text = option.text.partition("=")[2]
        with option.blamed():
            if name == "walltime":
                request.command("batch_runtime", seconds(text), option)
            elif name in ("select", "nodes"):
                is_plain = _chunk(request, text.partition("+")[0]) and "+" not in text
            elif name in _SIZES:
                _size(request, name, text)
            else:
                request.pass_on(option)
    request.word(sizes if is_plain else [], "cores", "memory", "gpus")
    for option in () if is_plain else sizes:
        request.pass_on(option)
    if request.nodes > 1:
        request.bind(sizes[0].place, "asks for several nodes")


def _chunk(request: ScriptRequest, text: str) -> bool:
    """Returns whether any scheduler could be asked for the same."""
    parts = text.split(":")
    if parts[0].isdecimal():
        request.nodes = count(parts.pop(0))
    pairs = [part.partition("=")[::2] for part in parts]
    for name, value in (pair for pair in pairs if pair[0] in _OF_A_CHUNK):
        _size(request, name, value)
    request.node_names += [value for name, value in pairs if name in ("host", "vnode")]
    return _OF_A_CHUNK.issuperset(name for name, _ in pairs)


def _size(request: ScriptRequest, name: str, text: str) -> None:
    if name in ("ncpus", "ppn", "procs"):
        request.cores = count(text)
    elif name == "mpiprocs":
        request.tasks = count(text)
    elif name in ("mem", "pmem"):
        request.memory = mebibytes(text, "b") * (request.cores if name == "pmem" else 1)
    elif name in ("ngpus", "gpus"):
        request.gpus = count(text, 0)
