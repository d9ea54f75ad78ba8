"""The launch plan: how one attempt's program is started, wherever it runs.

The manager resolves a plan from the job's ad, and the two runners only carry it out. Its meaning is the `sh`
script that `planscript` writes. A runner makes the sandbox, and then runs `sh SCRIPT STEP RUN SANDBOX` for
each of the plan's `steps`, with its output going to RUN/log. RUN is an empty, private folder.

    fetch    brings the job's URLs, and adapts its batch script to the site.
             What the sandbox holds after this step counts as input
    software installs the job's software on the node, unless it is there: see `software`
    prepare  copies the inputs to the job's own directory, and runs PREPARE_JOB
    start    becomes the program. It is repeated while the program exits with `restart_code`
    finish   runs JOB_EXIT, even if the job was stopped. It also gets FATE, ENDING and REASON: see `jobhooks`

If a step before `start` fails, or RUN/started is missing at the end, the program never ran, and
`start_failure` says why. The starter needs no shell for a plan that `is_plain`.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any, Literal, TypedDict, cast

from glidein import batchscript, container, software
from glidein.container import Container
from glidein.status import Cause
from glidein.terms import Terms

FETCH_FOLDER = ".grid-fetch"
"""An input whose `run` is an `sh` script. It fetches further inputs into the sandbox, and removes itself."""
CHECKPOINT = ".grid-checkpoint"
"""A batch job's input that holds its last checkpoint: `work/`, `stdout` and `stderr`."""
TASK_FOLDER = ".grid-python"
"""An input of an executor's task: the program that runs it, and its modules. It is never an output."""
CALL = "GRID_CALL"
"""The variable that tells that program what to run."""
PART, LARGE_PART = "grid-pickle-", 1 << 20
"""Begins the name of a file with a task's argument or result, and is followed by the id of its content."""
NODE_VARIABLE = "CUDA_VISIBLE_DEVICES"
"""Where the scheduler or the startd has set this, the job's own value is ignored."""
HOOK_FAILED, HOOK_DECLINED = 72, 73
"""Exit codes of the `prepare` step."""


class _Stored(TypedDict, total=False):
    root: str
    """A root of the manager's store. If that has a tree for `source`, it is sent in place of the files."""
    key: str
    """For a file whose content is known by this id, even if its snapshot has not read it."""


class Input(_Stored):
    source: str
    """A file or folder on the manager's computer."""
    name: str
    """Its relative path in the sandbox; `.` spills a folder's contents there."""


class Reuse(TypedDict):
    """When a batch job that has run this attempt goes on to another, and this one may be that other."""

    like: str
    """A word that such attempts share."""
    short: int
    """The most seconds that this one may have taken."""
    span: int
    """The most seconds that the batch job may have run."""


class _Required(TypedDict):
    tag: str
    program: str
    program_is_input: bool
    """Then `program` is the name of one of `inputs`."""
    argv: list[str]
    env: dict[str, str]
    directory: str | None
    """Where to run, if not in the sandbox. Relative paths start there."""
    stdin: str | None
    stdout: str | bool
    """True to capture it, False to drop it, or a path at the site."""
    stderr: str | bool | None
    """The same, or None to join stdout."""
    inputs: list[Input]
    outputs: list[str] | None
    """None stands for all that is new or changed in the sandbox."""
    request: dict[str, Any]
    """cpus, memory_mb, gpus, nodes, seconds, queue, project, options, avoid; perhaps only and resources."""
    restart_code: int | None
    """An exit code by which the program says that it has saved its state, and is to be started again."""
    setup: str | None
    """Shell text for a login shell, which then starts the program."""
    image: str | None
    """A path or a URI of the container in which the program runs."""


class Launch(_Required, total=False):
    """One attempt, with every choice already made."""

    depth: int
    """How many folders above the sandbox are the job's own: see `above`."""
    subfolder: str
    """The folder of the sandbox in which it starts. Inputs and outputs are still named from the top."""
    sharing: dict[str, Any]
    """Inputs `above` this many bytes are shared read-only, but for what lies in the `private` names."""
    appends: bool
    """Streams that are paths at the site are not emptied first."""
    name: str
    """The job's, for a scheduler's variables."""
    script: batchscript.ScriptLaunch
    parallel: bool
    """It gets host files and a remote shell, unless it runs in a container: see `parallel`."""
    terms: Terms
    """For a batch job at a site that can keep a backlog."""
    reuse: Reuse
    worker: str
    """For the starter: tasks with the same word can run one after another in one process."""
    container: Container
    default_env: dict[str, str]
    """Variables that `setup` and `env` may override."""
    credentials: dict[str, str]
    """The name of each of the job's credentials, by the variable that the runner sets to its path."""
    budget: tuple[int, int]
    """The bytes and files of undeclared outputs that go home. The rest stays in the site's folder, if any."""
    intermediates: list[str]
    """For the wrapper: outputs that stay in the site's folder. A plan with these has no `budget`."""
    bound: list[str] | Literal["all"]
    """For the wrapper: outputs that are sent on from the attempt's folder, if the exit code is 0."""
    checkpoint: dict[str, Any]
    """For the wrapper: the `files` to save, and whether also `on_evict`. CHECKPOINT may be among `inputs`."""
    allowed_seconds: int
    """For the runner: how long the program may run, from its start or its last checkpoint."""
    start_by: int
    """The time after which it must not start."""
    fetches: bool
    """FETCH_FOLDER is among `inputs`."""
    software: software.Software
    wrapper: list[str]
    """A command at the site that is given the program and its arguments, and runs them."""
    hooked: dict[str, Any]
    """The ad of a job with a HookKeyword."""
    hooks: Mapping[str, Any]
    """That keyword's hooks by their names in lower case, and `update_every`."""
    python: str
    """The interpreter that runs those hooks, and the Chirp proxy, in a batch job."""
    chirp: str
    """It gets a Chirp proxy, which refuses the attributes that match this. If empty, one runs already."""


_PLAIN = {*_Required.__annotations__, "name", "depth", "default_env", "credentials", "budget", "sharing"}
_PLAIN = (_PLAIN | {"allowed_seconds", "worker"}) - {"setup", "image"}


def bare_launch(program: str, request: dict[str, Any]) -> Launch:
    """A plan with a new tag, and with no arguments, files or streams."""
    launch: Any = dict.fromkeys(("directory", "stdin", "restart_code", "setup", "image"))
    launch.update(argv=[], env={}, inputs=[], outputs=[], program_is_input=False, stdout=False, stderr=False)
    return cast(Launch, {**launch, "tag": os.urandom(10).hex(), "program": program, "request": request})


def part_key(path: str) -> str:
    """The id of its content, if this is the path of a PART."""
    found = re.search(rf"/{re.escape(PART)}([0-9a-f]{{40}})[^/]*$", path)
    return found[1] if found else ""


def thread_counts(cpus: int) -> dict[str, str]:
    """The variables that keep numerical libraries to the job's own cores."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(cpus))


def is_plain(launch: Launch) -> bool:
    """Whether it only executes a file with some arguments, variables and streams."""
    paths = (launch["directory"], launch["stdin"], launch["stdout"], launch["stderr"])
    return (
        not any(value for key, value in launch.items() if key not in _PLAIN)
        and (launch["program_is_input"] or launch["program"].startswith("/"))
        and not any(isinstance(path, str) and path.startswith("~") for path in paths)
        and (launch["directory"] or "/").startswith("/")
        and not places_inputs(launch)
    )


def runs_python(launch: Launch) -> bool:
    """Whether its script loads this package."""
    return "hooks" in launch or "chirp" in launch


def places_inputs(launch: Launch) -> bool:
    """Whether it has inputs to copy to a directory of its own."""
    return bool(launch["directory"]) and len(launch["inputs"]) > launch["program_is_input"]


def directory(launch: Launch, sandbox: str) -> str:
    """Where the program runs, on this node."""
    own = launch["directory"]
    return os.path.join(os.path.expanduser("~"), own.removeprefix("~/")) if own else sandbox


def steps(launch: Launch) -> list[str]:
    wanted = {
        "fetch": launch.get("fetches") or ("script" in launch and launch["script"]["renames"]),
        "software": "software" in launch,
        "prepare": places_inputs(launch) or "hooks" in launch or "start_by" in launch or launch["image"],
        "start": True,
        "finish": launch.get("parallel") or launch.get("wrapper") or runs_python(launch) or launch["image"],
    }
    return [step for step, needed in wanted.items() if needed]


def start_failure(step: str, code: float | None, log: str) -> tuple[Cause, str]:
    """Why the program never ran, from the step that failed, its exit code and the end of the log."""
    if step == "fetch":
        return Cause.NOT_FETCHED, log
    if step == "prepare" and code == container.NO_IMAGE:
        return Cause.REFUSED, log
    if step == "sharing":
        return Cause.INPUT_ALTERED, log
    if step == "software":
        return Cause.NO_SOFTWARE if code == software.MISSING else Cause.BUILD_FAILED, log or "it was killed"
    if step == "checkpoint":
        return Cause.CANNOT_RUN, f"its checkpoint could not be saved: {log}"
    if step == "prepare" and code in (HOOK_FAILED, HOOK_DECLINED):
        return Cause.HOOK_FAILED if code == HOOK_FAILED else Cause.HOOK_DECLINED, log
    return Cause.CANNOT_RUN, log or "its setup line ended the shell, or its program could not be executed"
