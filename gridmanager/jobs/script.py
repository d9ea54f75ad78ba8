"""What a job's ad keeps of its batch script, and what that means for its launch at one place."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Literal, Protocol

import msgspec
from msgspec import Struct

from glidein import jobvariables
from glidein.batchscript import SUBMIT_FOLDER, ScriptLaunch
from glidein.plan import Launch, thread_counts
from gridmanager.attributes import ARRAY_INDEX, SCRIPT
from gridmanager.jobs.job import Job
from gridmanager.jobs.project import ProjectLayout, from_top

SYSTEM_NAMES = {"slurm": "Slurm", "sge": "Grid Engine", "pbs": "PBS", "lsf": "LSF"}

Size = Literal["cores", "memory", "gpus"]


class Names(Protocol):
    """A site's own names for what jobs name."""

    @property
    def node(self) -> Mapping[str, str]: ...

    def renamed(self, name: str, is_path: bool = False) -> str: ...


class Wording(Struct, frozen=True):
    """Options for a scheduler of the script's own kind."""

    words: tuple[str, ...]
    covers: tuple[Size, ...] = ()
    """They stand in place of our own options for these, unless the job has been given other amounts."""


class Array(Struct, frozen=True):
    first: int
    last: int
    step: int
    count: int


class Script(Struct, frozen=True, omit_defaults=True):
    system: str
    bound: str = ""
    """Why it needs a batch job of its own from that kind of scheduler, if it does."""
    wordings: tuple[Wording, ...] = ()
    asked: Mapping[Size, tuple[int | None, ...]] = {}
    """The amounts that it asks for: cores and nodes, MiB, and GPUs."""
    tasks: int = 1
    """How many share its cores on a node."""
    array: Array | None = None
    directory: str = ""
    interpreter: str = ""
    rerunnable: bool = True
    nodes: tuple[str, ...] = ()
    modules: tuple[tuple[str, ...], ...] = ()
    """The arguments of each of its `module` commands, in order."""
    paths: tuple[str, ...] = ()
    """Those that it names outside its project. They may hold variables, and need not exist yet."""
    files: tuple[str, ...] = ()
    """The shell scripts in its project that it runs or sources."""
    folders: tuple[str, ...] = ()
    """The paths by which it or its arguments name the folder of the submit. They mean the job's copy."""


def script_of(job: Job) -> Script | None:
    return _decoded(text) if (text := job.text(SCRIPT)) else None


def is_bound(job: Job) -> bool:
    return bool((script := script_of(job)) and script.bound)


@functools.lru_cache(maxsize=256)
def _decoded(text: str) -> Script | None:
    try:
        script = msgspec.json.decode(text, type=Script)
    except msgspec.DecodeError:  # an attribute that was set by hand
        return None
    return script if script.system in SYSTEM_NAMES else None


def adapt(launch: Launch, job: Job, script: Script, system: object, names: Names) -> None:
    """Complete a launch. `system` is the scheduler that gives it a batch job of its own, if any does."""
    request = launch["request"]
    index = job.value(ARRAY_INDEX)
    array = None
    if script.array and isinstance(index, int):
        array = msgspec.structs.asdict(script.array) | {"index": index, "id": job.id.cluster}
    known = jobvariables.VARIABLES[script.system]
    variables = {known.name: launch["name"], **jobvariables.of_array(script.system, array)}
    if array and script.system == "slurm":  # or its id, which is ours, could make scancel end another job
        variables["SCANCEL_NAME"] = "gridmanager array"
    amounts = {
        "cores": (request["cpus"], request["nodes"]),
        "memory": (request["memory_mb"],),
        "gpus": (request["gpus"],),
    }
    unchanged = {size for size, asked in script.asked.items() if amounts[size] == asked}
    if system == script.system:
        wordings = [wording for wording in script.wordings if unchanged.issuperset(wording.covers)]
        words = [_with_nodes(word, names.node) for wording in wordings for word in wording.words]
        request["options"] = [*words, *request["options"]]
        request["worded"] = sorted({size for wording in wordings for size in wording.covers})
        request["alone"] = bool(script.bound and not array)
        launch["default_env"] = {}
    else:
        tasks = max(script.tasks, 1) if "cores" in unchanged else 1
        sizes = (request["cpus"], tasks, request["memory_mb"], request["gpus"])
        variables |= jobvariables.of_sizes(script.system, *sizes) | dict.fromkeys(known.ids)
        launch["default_env"] = thread_counts(max(request["cpus"] // tasks, 1))
    launch["script"] = ScriptLaunch(
        system=script.system,
        variables=variables,
        directory=names.renamed(script.directory, is_path=True),
        interpreter=script.interpreter,
        renames=_rename(launch, job, script, names),
        files=[from_top(job, name) for name in script.files],
    )


def _rename(launch: Launch, job: Job, script: Script, names: Names) -> dict[str, str]:
    """Put the site's own paths in the launch, and return what must be changed in the script's text."""
    copies = dict.fromkeys(script.folders, SUBMIT_FOLDER) if ProjectLayout.of(job) else {}

    def renamed(word: str) -> str:
        for folder in copies:
            word = re.sub(rf"(?<![\w./-]){re.escape(folder)}(?![\w.-])", SUBMIT_FOLDER, word)
        return names.renamed(word, is_path=True)

    launch["argv"] = list(map(renamed, launch["argv"]))
    launch["env"] = {name: renamed(value) for name, value in launch["env"].items()}
    for stream in ("stdin", "stdout", "stderr"):
        if isinstance(path := launch[stream], str):
            launch[stream] = names.renamed(path, is_path=True)
    mentioned = [*(word for words in script.modules for word in words[1:]), *script.paths]
    return {name: new for name in mentioned if (new := names.renamed(name)) != name} | copies


def _with_nodes(word: str, nodes: Mapping[str, str]) -> str:
    option, _, names = word.partition("=")
    if option not in ("--nodelist", "--exclude"):
        return word
    kept = ",".join(filter(None, (nodes.get(name, name) for name in names.split(","))))
    return f"{option}={kept}"
