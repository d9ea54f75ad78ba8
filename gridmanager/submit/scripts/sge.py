"""Reads Grid Engine's `#$` lines."""

from __future__ import annotations

import re
from collections.abc import Sequence

from gridmanager.errors import Invalid

from .directives import Word
from .request import Option, ScriptRequest, count, mebibytes, pattern, seconds, single_dash_options

_FLAGS = "-clear -cwd -h -hard -notify -soft -terse -V -verify"
_VALUED = """-@ -a -A -ac -ar -b -c -C -ckpt -dc -dl -e -hold_jid -hold_jid_ad -i -j -js -jsv -l -m -M
-masterq -N -now -o -p -P -pty -q -r -R -S -sc -shell -sync -t -tc -v -w -wd"""
_ARITY = dict.fromkeys(_FLAGS.split(), 0) | dict.fromkeys(_VALUED.split(), 1) | {"-pe": 2}
_COMMANDS = {"-P": "batch_project", "-tc": "max_materialize"}
_STREAMS = {"-i": "input", "-o": "output", "-e": "error"}
_FIELDS = {
    "$JOB_ID": "%A",
    "$TASK_ID": "%a",
    "$JOB_NAME": "%x",
    "$USER": "%u",
    "$HOSTNAME": "%N",
    "$HOME": "~",
}
_EVENTS = {"b": "Start", "e": "Complete", "a": "Error"}
_MEMORY = ("h_vmem", "mem_free", "m_mem_free", "virtual_free", "h_rss", "h_data", "mem")
_GPUS = ("gpu", "gpus", "ngpus", "gpu_card")
_REPEATED = ("-q", "-hold_jid", "-hold_jid_ad", "-m", "-M")


def read(words: Sequence[Word]) -> ScriptRequest:
    request, last, resources = ScriptRequest("sge"), dict[str, Option](), dict[str, Option]()
    is_soft = False
    for option in single_dash_options(words, _ARITY, joined=False):
        if option.name in ("-soft", "-hard"):
            is_soft = option.name == "-soft"
        elif is_soft and option.name in ("-l", "-q"):
            request.pass_on(option, ["-soft", *option.words, "-hard"])
        elif option.name == "-l":
            for item in option.text.split(","):
                resources[item.partition("=")[0]] = option._replace(value=item)
        elif option.name == "-v":
            with option.blamed():
                request.export(option.text, option)
        elif option.name in _REPEATED and option.name in last:
            last[option.name] = option._replace(value=f"{last[option.name].text},{option.text}")
        else:
            last[option.name] = option
    for option in sorted(last.values(), key=lambda option: option.name == "-tc"):
        with option.blamed():
            _apply(request, option)
    for name, option in resources.items():
        with option.blamed():
            _resource(request, name, option)
    if mail := [last[name] for name in ("-m", "-M") if name in last]:
        letters = last["-m"].text if "-m" in last else ""
        request.mail(mail, {_EVENTS[letter] for letter in letters if letter in _EVENTS}, last.get("-M"))
    task = ".%a" * ("-t" in last)
    request.usual_streams = {"output": f"%x.o%A{task}", "error": f"%x.e%A{task}"}
    if "-j" in last and _is_yes(last["-j"]):
        del request.usual_streams["error"]
        request.streams.pop("error", None)
    return request


def _apply(request: ScriptRequest, option: Option) -> None:
    name, text = option.name, option.text
    if name in ("-@", "-C", "-clear") or (name == "-b" and _is_yes(option)):
        raise Invalid("not supported in a script")
    if name in _COMMANDS:
        request.command(_COMMANDS[name], text, option)
    elif name in _STREAMS:
        request.streams[_STREAMS[name]] = Word(pattern(re.sub(r"^[\w.-]*:", "", text), _FIELDS), option.place)
        if name != "-i":
            request.command("open_mode", "append", option)
    elif name == "-q":
        request.command("batch_queue", text, option)
    elif name == "-N":
        request.name = text
    elif name == "-t":
        request.array(text, option)
    elif name == "-wd":
        request.directory = Word(text.replace("$HOME", "~"), option.place)
    elif name == "-S":
        request.interpreter = text.rpartition(":")[2]
    elif name == "-h":
        request.command("hold", True, option)
    elif name == "-pe":
        environment, _, slots = text.rpartition(" ")
        request.cores = count(re.split(r"[-,]", slots)[0] or "1")
        request.tasks = request.cores if re.search("mpi|orte", environment, re.IGNORECASE) else 1
        request.word([Option("-pe", environment, option.place), Option(slots, None, option.place)], "cores")
    elif name in ("-hold_jid", "-hold_jid_ad"):
        kind = "afterany" if name == "-hold_jid" else "aftercorr"
        terms = [f"{kind}:{job if job.isdecimal() else f'name={job}'}" for job in text.split(",")]
        earlier = [request.commands["dependency"].text] if "dependency" in request.commands else []
        request.command("dependency", ",".join([*earlier, *terms]), option)
    elif name == "-r":
        request.rerunnable = _is_yes(option)
        if not request.rerunnable:
            request.pass_on(option)
    elif name == "-sync":
        request.switches |= {"wait"} if _is_yes(option) else set()
    elif name == "-verify":
        request.switches.add("test-only")
    elif name not in ("-b", "-cwd", "-j", "-m", "-M", "-terse", "-V"):
        request.pass_on(option)


def _resource(request: ScriptRequest, name: str, option: Option) -> None:
    """Memory is taken to count for each slot, as it does at most sites."""
    text = option.text.partition("=")[2]
    if name == "h_rt":
        request.command("batch_runtime", seconds(text), option)
    elif name in _MEMORY:
        request.memory = max(request.memory or 0, mebibytes(text, "b") * request.cores)
        request.word([option], "memory")
    elif name in _GPUS and text.isdecimal():
        request.gpus = count(text, 0)
        request.word([option], "gpus")
    else:
        request.node_names += [text] if name in ("h", "hostname") and re.fullmatch(r"[\w.-]+", text) else []
        request.pass_on(option)


def _is_yes(option: Option) -> bool:
    return option.text.lower().startswith("y")
