"""Reads LSF's `#BSUB` lines."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from gridmanager.errors import Invalid, shown

from .directives import Word
from .request import Option, ScriptRequest, count, mebibytes, pattern, single_dash_options

_FLAGS = "-ar -B -H -I -Ip -Is -K -N -Ne -r -rn -ul -x"
_VALUED = "-cwd -e -env -eo -gpu -i -J -L -m -M -n -o -oo -P -q -R -u -w -W"
_ARITY = dict.fromkeys(_FLAGS.split(), 0) | dict.fromkeys(_VALUED.split(), 1)
_STREAMS = {"-i": "input", "-o": "output", "-oo": "output", "-e": "error", "-eo": "error"}
_FIELDS = {"%J": "%A", "%I": "%a"}
_EVENTS = {"-B": "Start", "-N": "Complete", "-Ne": "Error"}
_CONDITIONS = {"done": "afterok", "ended": "afterany", "exit": "afternotok", "started": "after"}
_CONDITION = re.compile(r"""(?:(done|ended|exit|started)\()?\s*["']?([\w.*-]+)(\[\*\])?["']?\s*\)?""")
_SPAN = re.compile(r"span\[(?:hosts=1|ptile=([1-9][0-9]{0,8}))\]")
_MEMORY = re.compile(r"rusage\[mem=([0-9.]+[KMGT]B?)\]", re.IGNORECASE)


def read(words: Sequence[Word]) -> ScriptRequest:
    request = ScriptRequest("lsf")
    options = list(single_dash_options(words, _ARITY, joined=False))
    last = {option.name: option for option in options}
    spans = [option for option in options if option.name == "-R" and _SPAN.fullmatch(option.text)]
    for option in options:
        if (option.name == "-R" or option is last[option.name]) and option not in spans:
            with option.blamed():
                _apply(request, option)
    request.word([*filter(None, [last.get("-n")]), *spans], "cores")
    if (
        spans
        and (tile := int(re.sub(r"\D", "", spans[-1].text))) < request.cores
        and "ptile" in spans[-1].text
    ):
        request.nodes, request.cores = math.ceil(request.cores / tile), tile
        request.bind(spans[-1].place, "asks for several nodes")
    request.tasks = 1 if spans else request.cores
    if mail := [last[name] for name in (*_EVENTS, "-u") if name in last]:
        request.mail(mail, {event for name, event in _EVENTS.items() if name in last}, last.get("-u"))
    request.usual_streams["output"] = "%A.out" if request.indices is None else "%A.%a.out"
    return request


def _apply(request: ScriptRequest, option: Option) -> None:
    name, text = option.name, option.text
    if name in ("-I", "-Ip", "-Is"):
        raise Invalid("not supported in a script")
    if name in _STREAMS:
        request.streams[_STREAMS[name]] = Word(pattern(text, _FIELDS), option.place)
        if name in ("-o", "-e"):
            request.command("open_mode", "append", option)
    elif name in ("-q", "-P"):
        request.command("batch_queue" if name == "-q" else "batch_project", text, option)
    elif name == "-J":
        request.name, bracket, rest = text.partition("[")
        if bracket:
            request.array(rest.replace("]", "", 1), option)
    elif name == "-n":
        request.cores = count(text.partition(",")[0])
    elif name == "-W" and "/" not in text:
        hours, _, minutes = text.rpartition(":")
        request.command("batch_runtime", 3600 * count(hours or "0", 0) + 60 * count(minutes, 0), option)
    elif name == "-w":
        request.command("dependency", _dependency(text), option)
    elif name == "-env":
        request.export(re.sub(r"(^|,)\s*(all|none|~\w+)\s*(?=,|$)", "", text), option)
    elif name == "-cwd":
        request.directory = Word(text, option.place)
    elif name == "-H":
        request.command("hold", True, option)
    elif name == "-K":
        request.switches.add("wait")
    elif name == "-r":
        request.rerunnable = True
    elif not _size(request, option) and name not in (*_EVENTS, "-u", "-L"):
        request.rerunnable = False if name == "-rn" else request.rerunnable
        request.node_names += re.findall(r"(?<!\S)[\w.-]+(?!\S)", text) if name == "-m" else []
        request.pass_on(option)


def _size(request: ScriptRequest, option: Option) -> bool:
    """Returns whether it is an amount of memory or GPUs. A bare number's unit is the site's own choice."""
    name, text = option.name, option.text
    if name == "-gpu" and (number := re.search(r"\bnum=([0-9]{1,4})|^-$", text)):
        request.gpus = int(number[1] or 1)
        if number[0] == text:
            request.word([option], "gpus")
        return number[0] == text
    if found := _MEMORY.fullmatch(f"rusage[mem={text}]" if name == "-M" else text * (name == "-R")):
        request.memory = max(request.memory or 0, mebibytes(found[1], "m"))
        request.word([option], "memory")
    return bool(found)


def _dependency(text: str) -> str:
    terms = []
    for term in re.split(r"&&|\|\|", text):
        if not (found := _CONDITION.fullmatch(term.strip())) or ("&&" in text and "||" in text):
            raise Invalid(
                f"of {shown(text)}, only done, ended, exit and started, with && or ||, are supported"
            )
        kind = "aftercorr" if found[3] else _CONDITIONS[found[1] or "done"]
        terms.append(f"{kind}:{found[2] if found[2].isdecimal() else f'name={found[2]}'}")
    return ("?" if "||" in text else ",").join(terms)
