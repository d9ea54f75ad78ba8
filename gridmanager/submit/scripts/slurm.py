"""Reads sbatch's options, from `#SBATCH` lines, `SBATCH_` variables and a command line."""

from __future__ import annotations

import difflib
import itertools
import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from gridmanager.errors import Invalid, shown
from gridmanager.submit.errors import SourceLine

from .directives import Word
from .request import Option, ScriptRequest, count, mebibytes

# After each name, `=` means that it takes a value, and `?` that it may. Then comes its letter.
_OPTIONS = """
account=A acctg-freq= array=a batch= bb= bbf= begin=b chdir=D cluster= cluster-constraint= clusters=M comment=
consolidate-segments constraint=C container= container-id= contiguous core-spec=S cores-per-socket= cpu-freq=
cpus-per-gpu= cpus-per-task=c deadline= delay-boot= dependency=d distribution=m error=e exclude=x exclusive?
export= export-file= extra= extra-node-info=B get-user-env? gid= gpu-bind= gpu-freq= gpus=G gpus-per-node=
gpus-per-socket= gpus-per-task= gres= gres-flags= hint= hold.H ignore-pbs input=i job-name=J
kill-on-invalid-dep= licenses=L mail-type= mail-user= mcs-label= mem= mem-bind= mem-per-cpu= mem-per-gpu=
mincpus= network= nice? no-kill?k no-requeue nodefile=F nodelist=w nodes=N ntasks=n ntasks-per-core=
ntasks-per-gpu= ntasks-per-node= ntasks-per-socket= oom-kill-step? open-mode= output=o overcommit.O
oversubscribe.s parsable partition=p power= prefer= priority= profile= propagate? qos=q quiet.Q reboot requeue
reservation= resv-ports? segment= signal= sockets-per-node= spread-job spread-segments stepmgr switches=
tasks-per-node= test-only thread-spec= threads-per-core= time=t time-min= tmp= tres-bind= tres-per-task= uid=
use-min-nodes verbose.v wait.W wait-all-nodes= wckey= workdir= wrap=
"""
_TABLE = re.findall(r"([a-z][a-z-]+)([=?.]?)([A-Za-z]?)\s", _OPTIONS)
_TAKES = {f"--{name}": takes for name, takes, _ in _TABLE}
_LETTERS = {letter: f"--{name}" for name, _, letter in _TABLE if letter}
_SYNONYMS = {"--tasks-per-node": "--ntasks-per-node", "--workdir": "--chdir"}
_FROM_VARIABLES = """account clusters constraint cpus-per-gpu error export gpus gpus-per-node gpus-per-task
gres hint input job-name mem-per-cpu mem-per-gpu open-mode output partition qos reservation signal wckey"""
_VARIABLES = {f"SBATCH_{name.upper().replace('-', '_')}": f"--{name}" for name in _FROM_VARIABLES.split()}
_VARIABLES |= {"SBATCH_TIMELIMIT": "--time", "SBATCH_ARRAY_INX": "--array", "SBATCH_MEM_PER_NODE": "--mem"}

_CORES = ("--nodes", "--ntasks", "--ntasks-per-node", "--cpus-per-task", "--cpus-per-gpu", "--mincpus")
_MEMORY = ("--mem", "--mem-per-cpu", "--mem-per-gpu")
_GPUS = ("--gres", "--gpus", "--gpus-per-node", "--gpus-per-task")
_MAIL = ("--mail-type", "--mail-user")
_COMMANDS = {
    "--partition": "batch_queue",
    "--account": "batch_project",
    "--dependency": "dependency",
    "--comment": "description",
}
_SWITCHES = ("--parsable", "--quiet", "--test-only", "--wait", "--verbose", "--ignore-pbs", "--get-user-env")
_REFUSED = {
    "--wrap": "it belongs on the command line of `grid sbatch`",
    "--nodefile": "name the nodes with --nodelist",
    "--bbf": "give the specification with --bb",
    "--export-file": "name the variables with --export",
}
_EVENTS = {"BEGIN": {"Start"}, "END": {"Complete"}, "FAIL": {"Error"}, "ALL": {"Complete", "Error"}}
_TIME = re.compile(r"(?:([0-9]{1,5})-)?([0-9]{1,9})(?::([0-9]{1,9}))?(?::([0-9]{1,9}))?")
_LATER = re.compile(r"now(?:\+([0-9]{1,9}) ?(?:(second|minute|hour|day|week)s?)?)?", re.IGNORECASE)
_SECONDS = {"second": 1, "minute": 60, "hour": 3600, "day": 86400, "week": 604800}
_GPU = re.compile(r"(?:([^:]*[^:0-9][^:]*)(?::|$))?([0-9]{1,4})?")
_MOST_NODES = 10_000


def parse(words: Sequence[Word], valued: Collection[str] = ()) -> tuple[list[Option], list[Word]]:
    """The options, as getopt reads them, and the words from the first that is none.

    `valued` are further options that take a value.
    """
    options, waiting = [], list(reversed(words))
    while waiting and re.match(r"-.", waiting[-1].text):
        text, place = waiting.pop()
        if text == "--":
            break
        if text.startswith("--"):
            given, equals, rest = text.partition("=")
            name, value = given if given in valued else _whole_name(given, place), rest if equals else None
        elif name := _LETTERS.get(text[1], ""):
            value = text[2:] or None
            if value and _TAKES[name] == ".":
                waiting.append(Word(f"-{value}", place))
                value = None
        else:
            raise place.error(f"sbatch has no option {text[:2]}")
        if value is None and (_TAKES.get(name) == "=" or name in valued):
            if not waiting:
                raise place.error(f"{name} lacks its value")
            value = waiting.pop().text
        elif value is not None and _TAKES.get(name) in ("", "."):
            raise place.error(f"{name} takes no value")
        if value == "=":
            raise place.error(f"{name}: write no spaces around its =")
        options.append(Option(_SYNONYMS.get(name, name), value, place))
    return options, waiting[::-1]


def _whole_name(given: str, place: SourceLine) -> str:
    """Any unambiguous start of a name will do. One that is quite unknown may be a site's own."""
    names = [given] if given in _TAKES else [name for name in _TAKES if name.startswith(given)]
    if names[1:]:
        raise place.error(f"{given} could be any of {', '.join(names[:5])}")
    if not names and (close := difflib.get_close_matches(given.lower(), _TAKES, 1, 0.85)):
        raise place.error(f"sbatch has no option {given}; did you mean {close[0]}?")
    return names[0] if names else given


def read(
    words: Sequence[Word], variable: Callable[[str], str | None], command_line: Sequence[Option]
) -> ScriptRequest:
    """As in sbatch, the variables override the directives, and the command line overrides both."""
    options = []
    while words:
        some, words = parse(words)
        options += some
        if words and some and some[-1].name not in _TAKES and some[-1][1:] == (None, words[0].place):
            options[-1], words = some[-1]._replace(value=words[0].text), words[1:]
        elif words and words[0].text.lower() in ("hetjob", "packjob", ":"):
            raise words[0].place.error("a heterogeneous job is not supported; submit its parts apart")
        elif words:
            mend = "start a comment with #, and put quotes around a value with spaces"
            raise words[0].place.error(f"{shown(words[0].text)} is not an option; {mend}")
    given = ((key, name, variable(key)) for key, name in _VARIABLES.items())
    options += [Option(name, value, SourceLine(key)) for key, name, value in given if value]
    options += command_line
    request = ScriptRequest("slurm")
    last = {option.name: option for option in options}
    sized = (*_CORES, *_MEMORY, *_GPUS, *_MAIL)
    for option in (option for option in options if option is last[option.name] and option.name not in sized):
        with option.blamed():
            _apply(request, option)
    _sizes(request, last)
    if mail := [option for option in options if option.name in _MAIL]:
        types = ",".join(option.text for option in mail if option.name == "--mail-type").upper().split(",")
        request.mail(mail, set().union(*(_EVENTS.get(each, ()) for each in types)), last.get("--mail-user"))
    request.usual_streams["output"] = "slurm-%j.out" if request.indices is None else "slurm-%A_%a.out"
    return request


def _apply(request: ScriptRequest, option: Option) -> None:
    name, text = option.name, option.text
    if name in _REFUSED:
        raise Invalid(f"not supported here; {_REFUSED[name]}")
    if name in _COMMANDS:
        request.command(_COMMANDS[name], text, option)
    elif name in _SWITCHES:
        request.switches.add(name[2:])
    elif name in ("--input", "--output", "--error"):
        request.streams[name[2:]] = Word("/dev/null" if text.lower() == "none" else text, option.place)
    elif name == "--job-name":
        request.name = text
    elif name == "--array":
        request.array(text, option)
    elif name == "--chdir":
        request.directory = Word(text, option.place)
    elif name == "--export":
        request.export(re.sub(r"(?i)(^|,)(ALL|NONE|NIL)(?=,|$)", "", text), option)
    elif name == "--hold":
        request.command("hold", True, option)
    elif name == "--open-mode":
        request.command("open_mode", _one_of(text, "append", "truncate"), option)
    elif name == "--kill-on-invalid-dep":
        if _one_of(text, "yes", "no") == "yes":
            request.command("dependency_failure", "remove", option)
    elif name == "--time" and (limit := _seconds(text)):
        request.command("batch_runtime", limit, option)
    elif name in ("--time", "--requeue"):
        request.rerunnable = True if name == "--requeue" else request.rerunnable
        request.word([option])
    elif name == "--begin" and (later := _LATER.fullmatch(text)):
        wait = int(later[1] or 0) * _SECONDS[(later[2] or "second").lower()]
        request.command("deferral_time", f"+{wait}s", option)
    elif name in ("--nodelist", "--exclude"):
        request.node_names += (nodes := list(_nodes(text)))
        request.pass_on(option._replace(value=",".join(nodes)))
    else:
        request.rerunnable = False if name == "--no-requeue" else request.rerunnable
        request.pass_on(option)


def _sizes(request: ScriptRequest, last: dict[str, Option]) -> None:
    def number(name: str) -> int:
        if name not in last:
            return 0
        with last[name].blamed():
            return count(last[name].text.partition("-")[0] if name == "--nodes" else last[name].text)

    nodes, tasks, per_node, per_task, per_gpu, least = map(number, _CORES)
    request.nodes = nodes or (math.ceil(tasks / per_node) if tasks and per_node else 1)
    request.tasks = math.ceil(tasks / request.nodes) if tasks else per_node or 1
    if request.nodes > 1:
        request.bind((last.get("--nodes") or last["--ntasks"]).place, "asks for several nodes")
    for option in (last[name] for name in _GPUS if name in last):
        with option.blamed():
            _gpus(request, option)
    request.cores = max(request.tasks * (per_task or 1), per_gpu * request.gpus, least)
    request.word([last[name] for name in _CORES if name in last], "cores")
    memory = [last[name] for name in _MEMORY if name in last]
    if memory[1:]:
        raise memory[1].place.error(f"sbatch refuses {memory[1].name} beside {memory[0].name}; keep one")
    for option in memory:
        with option.blamed():
            if "." in option.text:
                raise Invalid("sbatch takes only whole numbers; write 1500M for 1.5G")
            times = {"--mem-per-cpu": request.cores, "--mem-per-gpu": request.gpus}.get(option.name, 1)
            request.memory = mebibytes(option.text, "m") * times
        if option.name != "--mem":
            request.word([option], "memory")


def _gpus(request: ScriptRequest, option: Option) -> None:
    """A type of GPU, or another generic resource, is for Slurm to find."""
    is_plain, total = True, 0
    for item in option.text.split(","):
        if option.name == "--gres":
            kind, _, item = re.sub(r"^gres[/:]", "", item).partition(":")
            if kind != "gpu":
                is_plain = False
                continue
        if not (found := _GPU.fullmatch(item)):
            raise Invalid(f"{shown(option.text)} is not a number of GPUs, with or without a type before it")
        is_plain, total = is_plain and not found[1], total + int(found[2] or 1)
    each = {"--gpus": math.ceil(total / request.nodes), "--gpus-per-task": total * request.tasks}
    request.gpus = max(request.gpus, each.get(option.name, total))
    if is_plain:
        request.word([option], "gpus")
    else:
        request.pass_on(option)


def _seconds(text: str) -> int | None:
    """None for no limit. Slurm counts whole minutes."""
    if text.lower() in ("unlimited", "infinite", "-1"):
        return None
    if not (found := _TIME.fullmatch(text)):
        raise Invalid(f"{shown(text)} is not a time; write minutes, HH:MM:SS or DAYS-HH:MM:SS")
    days, *parts = (int(part or 0) for part in found.groups())
    hours, minutes, rest = parts if found[1] or found[4] else (0, *parts[:2])
    return 60 * (days * 1440 + hours * 60 + minutes + math.ceil(rest / 60)) or None


def _one_of(text: str, *choices: str) -> str:
    """sbatch reads only the first letter."""
    for choice in (choice for choice in choices if choice[0] == text[:1].lower()):
        return choice
    raise Invalid(f"{shown(text)} is neither {' nor '.join(choices)}")


def _nodes(text: str) -> Iterator[str]:
    """The names in a list such as `n[01-04,9],gpu7`."""
    if "/" in text:
        raise Invalid("a file of nodes is not supported; name them here")
    for item in re.findall(r"(?:\[[^]]*\]|[^,\s])+", text):
        parts = re.split(r"\[([^]]*)\]", item)
        choices = [list(_numbers(part)) if number % 2 else [part] for number, part in enumerate(parts)]
        if math.prod(map(len, choices)) > _MOST_NODES:
            raise Invalid(f"it names more than {_MOST_NODES:,} nodes")
        yield from map("".join, itertools.product(*choices))


def _numbers(ranges: str) -> Iterator[str]:
    for first, _, last in (span.partition("-") for span in ranges.split(",")):
        numbers = range(count(first, 0), count(last or first, 0) + 1)
        yield from (str(number).zfill(len(first)) for number in numbers[: _MOST_NODES + 1])
