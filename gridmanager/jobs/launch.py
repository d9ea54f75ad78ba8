"""Resolves a job's ad into its launch plan. `sites/routes.py` adds what the site's settings decide."""

from __future__ import annotations

import json
import math
import os
import shlex
from typing import Any

from classads import UNDEFINED
from classads.arguments import split_arguments, split_environment
from gahp.dialects import without_job_variables
from gahp.projects import is_project, project_source
from glidein.container import is_sent
from glidein.plan import CALL, CHECKPOINT, FETCH_FOLDER, Input, Launch, part_key, thread_counts
from gridmanager.attributes import ENVIRONMENT_FILE, TASK_CALL, TASK_FUNCTION, Universe
from gridmanager.client.paths import sandbox_name, split_list
from gridmanager.jobs import container, intermediates
from gridmanager.jobs.credentials import credentials_of
from gridmanager.jobs.interactive import LEFTOVERS
from gridmanager.jobs.job import LOCAL, SNAPSHOT, SNAPSHOTS, Job
from gridmanager.jobs.lists import split_input_remaps
from gridmanager.jobs.locations import Location, is_url
from gridmanager.jobs.policy import latest_start
from gridmanager.jobs.project import PROGRAM_FOLDER, STDIN_FOLDER, ProjectLayout, from_top

TRIES = "GridTries"
"""For a job whose retries have other arguments or variables: those attributes for each run, as JSON."""


def launch_for(job: Job, tag: str) -> Launch:
    """Raises ValueError if the ad cannot describe a run, as can happen after an edit."""
    if tries := job.text(TRIES):
        job = job.overlaid(json.loads(tries)[: int(job.number("NumJobCompletions")) + 1][-1])
    if not (program := job.text("Cmd")):
        raise ValueError("its Cmd is empty, or is not a string")
    inputs, travels, stdin = inputs_of(job), transfers(job), _stream(job, "In")
    if (project := ProjectLayout.of(job)) and (job.text("RemoteIwd") or not travels):
        raise ValueError("its project_dir needs a sandbox, and it runs in a folder of its own")
    if send_program := _sends_program(job):
        program = inputs[0]["name"]
    if stdin and transfers(job, "In"):
        stdin = inputs[send_program]["name"]
        stdin = project.from_start(stdin) if project else stdin
    staged = job.attempt.staged if job.attempt else None
    inputs += staged or ()
    out, err = _stream(job, "Out"), _stream(job, "Err")
    launch = Launch(
        tag=tag,
        program=program,
        program_is_input=send_program,
        argv=split_arguments(job.text("Arguments")),
        env=without_job_variables(inherited_environment(job) | split_environment(job.text("Environment"))),
        directory=job.text("RemoteIwd") or (None if travels else job.text("Iwd")),
        stdin=stdin,
        stdout=bool(out) if not out or transfers(job, "Out") else out,
        stderr=None if joins_streams(job) else bool(err) if not err or transfers(job, "Err") else err,
        inputs=inputs,
        outputs=wanted_outputs(job),
        request=(request := _request(job)),
        default_env=thread_counts(request["cpus"]),
        depth=_depth(project.folder if project else job.text("Iwd")) if travels else 1,
        restart_code=code if type(code := job.value("SuccessCheckpointExitCode")) is int else None,
        setup=None,
        image=None,
    )
    if project and project.start:
        launch["subfolder"] = project.start
    if job.number("JobUniverse") == Universe.PARALLEL:
        launch["parallel"] = True
    if appends(job) and str in (type(launch["stdout"]), type(launch["stderr"])):
        launch["appends"] = True
    if staged and staged[-1]["name"] == FETCH_FOLDER:
        launch["fetches"] = True
    if allowed := amount(job, "AllowedExecuteDuration"):
        launch["allowed_seconds"] = allowed
    if latest := latest_start(job):  # the manager may be away by then
        launch["start_by"] = int(latest)
    if job.text(TASK_CALL):
        launch["env"][CALL] = task_call(job)
        for item in () if job.cluster.remote_user else inputs:
            if key := part_key(item["name"]):
                item["key"] = key
    if uses := credentials_of(job):
        launch["credentials"] = {use.variable: use.name for use in uses}
    if any("\0" in word for word in (program, *launch["argv"], *launch["env"].values())):
        raise ValueError("its command line or environment holds a NUL character")
    return launch


def task_call(job: Job) -> str:
    return f"{job.text(TASK_FUNCTION)} {job.text(TASK_CALL)}"


def inputs_of(job: Job) -> list[Input]:
    """What it sends from this computer: its program, its standard input, its project, and the rest."""
    if not transfers(job):
        return []
    names = {_source(job, path): name for path, name in input_remaps(job).items()}
    stdin = _stream(job, "In") if transfers(job, "In") else None
    single = {PROGRAM_FOLDER: job.text("Cmd") if _sends_program(job) else None, STDIN_FOLDER: stdin}
    inputs = [_input(job, path, names, apart=folder) for folder, path in single.items() if path]
    if project := ProjectLayout.of(job):
        inputs.append(Input(source=project_source(project.folder, project.is_spooled), name="."))
    keep_paths, paths = job.flag("PreserveRelativePaths"), split_list(job.text("TransferInput"))
    inputs += [_input(job, path, names, keep_paths) for path in paths if not is_url(path)]
    if image := container.sent_image(job):
        inputs.append(Input(source=os.path.join(job.text("Iwd"), image), name=container.sandbox_name(image)))
    if leftovers := job.text(LEFTOVERS):
        inputs.append(Input(source=leftovers, name="."))
    for item in inputs if (snapshot := job.text(SNAPSHOT)) else ():
        item["root"] = f"{SNAPSHOTS}/{snapshot}"
    return inputs


def transfers(job: Job, stream: str | None = None) -> bool:
    """Whether the job's files, or one of its standard streams, travel."""
    usual = "NO" if job.number("JobUniverse") in Universe.BESIDE_THE_MANAGER else "YES"
    return (job.text("ShouldTransferFiles").upper() or usual) != "NO" and (
        not stream or job.flag(f"Transfer{stream}", True)
    )


def works_in_place(job: Job) -> bool:
    """Whether it may write in the user's folders by itself, as a script does."""
    elsewhere = job.text("RemoteIwd") or job.flag("UsesUrls") or job.number("JobUniverse") == Universe.DATA
    return bool(elsewhere) or not transfers(job)


def is_coreless(job: Job) -> bool:
    """Such jobs often wait for others, as a DAG's scripts and services do, so they must not keep them out."""
    beside = job.number("JobUniverse") in Universe.BESIDE_THE_MANAGER and job.text("GridSite") == LOCAL
    return beside and job.number("RequestCpus") <= 1 and not job.cluster.remote_user


def joins_streams(job: Job) -> bool:
    out, err = _stream(job, "Out"), _stream(job, "Err")
    return bool(out and err and os.path.normpath(out) == os.path.normpath(err))


def appends(job: Job) -> bool:
    """Whether its streams are added to their files."""
    return job.text("OpenMode").lower() == "append"


def stream_destination(job: Job, stream: str) -> str | None:
    """Where `Out` or `Err` belongs on this computer."""
    path = _stream(job, stream)
    folder = os.path.join(job.text("Iwd"), job.text("OutputDirectory"))
    return os.path.join(folder, path) if path and transfers(job, stream) else None


def input_remaps(job: Job) -> dict[str, str]:
    """The name in the sandbox of each input that does not keep its own."""
    return split_input_remaps(job.text("TransferInputRemaps"))


def url_name(job: Job, url: str) -> str:
    """An input's name in the sandbox. As with a path, a final slash stands for what a folder holds."""
    if name := input_remaps(job).get(url) or ("." if url.endswith("/") else Location.parse(url).name):
        return from_top(job, name)
    raise ValueError(f"{url} does not end in a file's name")


def declared_outputs(job: Job) -> list[str] | None:
    """None if every new file is wanted. A job that runs in a folder of its own leaves those there."""
    if not transfers(job):
        return []
    if isinstance(declared := job.value("TransferOutput"), str):
        return [from_top(job, name) for name in split_list(declared)]
    return [] if job.text("RemoteIwd") else None


def wanted_outputs(job: Job) -> list[str] | None:
    """Those, with its intermediate files, which come home from wherever they cannot stay."""
    if (declared := declared_outputs(job)) is None or not transfers(job):
        return declared
    tops = list(map(os.path.normpath, declared))
    return [*declared, *(name for name in intermediates.names(job) if not intermediates.lies_in(name, tops))]


def checkpointing(job: Job) -> dict[str, Any] | None:
    """The `files` that its checkpoints hold, and whether one is saved `on_evict`. None if it has none."""
    code = job.value("SuccessCheckpointExitCode")
    on_evict = job.text("WhenToTransferOutput").upper() == "ON_EXIT_OR_EVICT"
    if not isinstance(code, int) and not on_evict:
        return None
    files = [from_top(job, name) for name in split_list(job.text("TransferCheckpoint"))] or None
    return {"files": files, "on_evict": on_evict}


def private_names(job: Job) -> list[str]:
    """What its submit file names in the sandbox. It has its own copy of these, however large they are."""
    inputs = [item["name"] for item in inputs_of(job) if not is_project(item["source"])]
    inputs = [name for name in inputs if not is_sent(name)]
    saved = (checkpointing(job) or {}).get("files")
    return [*inputs, *(declared_outputs(job) or ()), *intermediates.names(job), *(saved or ()), CHECKPOINT]


def amount(job: Job, name: str) -> int | None:
    """A request, rounded up; None if it is absent or zero."""
    value = job.value(name)
    if value is UNDEFINED:
        return None
    if not isinstance(value, int | float) or not 0 <= value < 1e15:
        raise ValueError(f"its {name} is {job.ad.lookup(name)}, which is not an amount")
    return math.ceil(value) or None


def _sends_program(job: Job) -> bool:
    return transfers(job) and job.flag("TransferExecutable", True)


def inherited_environment(job: Job) -> dict[str, str]:
    if not (path := job.text(ENVIRONMENT_FILE)):
        return {}
    try:
        with open(path, encoding="utf-8", newline="") as file:
            return split_environment(file.read())
    except FileNotFoundError:
        raise ValueError(
            "the environment that it inherited is no longer kept, and `grid retry` gives it your shell's"
        ) from None
    except OSError as error:
        raise ValueError(f"cannot read its environment in {path}: {error.strerror}") from None


def _depth(folder: str) -> int:
    """The folders above this one, but for the root, in which no user writes."""
    return max(os.path.normpath(folder).count("/") - 1, 1)


def _stream(job: Job, name: str) -> str | None:
    return path if (path := job.text(name)) not in ("", os.devnull) else None


def _source(job: Job, path: str) -> str:
    return os.path.normpath(os.path.join(job.text("Iwd"), path))


def _input(job: Job, path: str, names: dict[str, str], keep_path: bool = False, apart: str = "") -> Input:
    """Beside a project, what is not part of it goes in the folder `apart`, or where the job starts."""
    remapped = names.get(_source(job, path)) if names else None
    name = remapped or sandbox_name(path, keep_path)
    if project := ProjectLayout.of(job):
        if remapped or not (own := project.name_of(path)):
            own = f"{apart}/{name}" if apart and not remapped else project.from_top(name)
        name = own
    return Input(source=os.path.join(job.text("Iwd"), path), name=name)


def _request(job: Job) -> dict[str, Any]:
    return {
        "cpus": amount(job, "RequestCpus") or 1,
        "memory_mb": 0 if job.value("RequestMemory") == 0 else amount(job, "RequestMemory"),
        "gpus": amount(job, "RequestGPUs") or 0,
        "nodes": amount(job, "MinHosts") or 1,
        "seconds": amount(job, "BatchRuntime"),
        "queue": job.text("BatchQueue") or None,
        "project": job.text("BatchProject") or None,
        "options": shlex.split(options) if (options := job.text("BatchExtraSubmitArgs")) else [],
        "avoid": [],
    }
