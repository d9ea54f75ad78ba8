"""Attributes that follow from several commands together, or from the submitter's surroundings."""

from __future__ import annotations

import fnmatch
import functools
import os
import re
from collections.abc import Callable

import classads
from classads import arguments as v2
from gridmanager.attributes import INHERITED, Universe
from gridmanager.errors import UserError
from gridmanager.imports import library
from gridmanager.jobs.locations import absolute

from . import containers, growth, needs, projects, transfers, values
from .job import JobCommands
from .software import software as software

Attributes = dict[str, object]
Rule = Callable[[JobCommands], Attributes]

_DEFAULT_RETRIES = 2


def universe(job: JobCommands) -> Attributes:
    resource, machines = job["grid_resource"], job["machine_count"]
    code = job["universe"] or (
        Universe.DATA if job["data_source"] else Universe.GRID if resource else Universe.VANILLA
    )
    if resource and job.text("universe").lower() in values.CONTAINER_UNIVERSES:
        code = Universe.GRID
    ad: Attributes = {"JobUniverse": code}
    if (
        code == Universe.GRID
        and not resource
        and not job.has("my.gridresource")
        and not job.has("my.gridsite")
    ):
        raise job.error("universe", "a grid job needs a site; add 'grid_resource = batch slurm user@host'")
    if code == Universe.PARALLEL and not machines:
        raise job.error("universe", "a parallel job needs a number of machines; add 'machine_count = N'")
    if resource and code in (Universe.GRID, Universe.PARALLEL):
        ad["GridResource"] = resource
    elif resource:
        raise job.error("grid_resource", "a job of this universe would not go there; write 'universe = grid'")
    if code == Universe.PARALLEL:
        ad |= {"MinHosts": machines, "MaxHosts": machines}
    elif machines and machines > 1 and not job.is_macro("machine_count"):
        raise job.error("machine_count", "a job of this universe has one node; write 'universe = parallel'")
    return ad | (container(job) if job.text("universe").lower() in values.CONTAINER_UNIVERSES else {})


def program(job: JobCommands) -> Attributes:
    if job["data_source"] or job["data_destination"] or job["universe"] == Universe.DATA:
        return transfers.describe(job, _iwd(job))
    path, transfer = job["executable"], job["transfer_executable"]
    if line := job["shell"]:
        for name in job.macros.undefined:
            if f"$({name})" in job.definition("shell").text:
                mend = f"for the shell's own, write $(DOLLAR)({name}), and for an empty value $({name}:)"
                raise job.error("shell", f"$({name}) is a macro that is not defined; {mend}")
        for name in ("executable", "arguments"):
            if not job.is_macro(name) and job[name]:
                raise job.error(name, "not honoured beside 'shell'; keep one of them")
        return {"Cmd": "/bin/sh", "Arguments": v2.join_arguments(["-c", line]), "TransferExecutable": False}
    if transfer is None:
        elsewhere = job["grid_resource"] or job["remote_initialdir"] or job.has("my.gridsite")
        transfer = not (job["should_transfer_files"] == "NO" and elsewhere)
    if not path:
        return containers.own_program(job) or {"TransferExecutable": transfer}
    path = projects.respelled(job, absolute(job.directory, path)) if transfer else path
    return {"Cmd": path, "TransferExecutable": transfer}


def environment(job: JobCommands) -> Attributes:
    inherited = {INHERITED: _imported(job, patterns) or None} if (patterns := job["getenv"]) else {}
    return {"Environment": v2.join_environment(job["environment"] or {}), **_given(dict(inherited))}


@functools.lru_cache(maxsize=1)
def _imported(job: JobCommands, patterns: str) -> str:
    if patterns.lower() in values.TRUTH or patterns in ("0", "1"):
        patterns = "*" if values.boolean(patterns) else ""
    variables = {}
    words = re.findall(r"[^\s,;]+", patterns.lower())
    unwanted = [word[1:] for word in words if word[0] == "!"]
    wanted = [word for word in words if word[0] != "!"] or ["*"]
    for name, value in job.environ.items() if words else ():
        if _matches(name, wanted) and not _matches(name, unwanted):
            if name == "BEARER_TOKEN":
                job.warn("getenv", "BEARER_TOKEN is a secret and is left out; use 'scitokens_file'")
            elif values.is_text(name + value):
                variables[name] = value
            else:
                job.warn("getenv", f"the variable {name!r} is not UTF-8 text and is left out")
    return v2.join_environment(variables)


def _matches(name: str, patterns: list[str]) -> bool:
    return any(fnmatch.fnmatchcase(name.lower(), pattern) for pattern in patterns)


def _iwd(job: JobCommands) -> str:
    return projects.respelled(job, absolute(job.directory, job["initialdir"] or ""))


def initial_directory(job: JobCommands) -> Attributes:
    return {"Iwd": _iwd(job)}


def event_log(job: JobCommands) -> Attributes:
    return {"UserLog": absolute(_iwd(job), path)} if (path := job["log"]) else {}


def transfer(job: JobCommands) -> Attributes:
    whether, when = job["should_transfer_files"], job["when_to_transfer_output"]
    if whether == "NO":
        for name in (
            "transfer_input_files",
            "transfer_output_files",
            "intermediate_files",
            "output_directory",
        ):
            if job[name]:
                raise job.error(name, "nothing is transferred with 'should_transfer_files = NO'; remove one")
    if when and (whether == "NO" or (whether, when) == ("IF_NEEDED", "ON_EXIT_OR_EVICT")):
        raise job.error("when_to_transfer_output", f"{when} needs 'should_transfer_files = YES'")
    if folder := job["output_directory"]:
        if job["output_destination"]:
            raise job.error("output_directory", "'output_destination' is given too; keep one of them")
        if not whether and job["universe"] in Universe.BESIDE_THE_MANAGER:
            raise job.error("output_directory", "in this universe it needs 'should_transfer_files = YES'")
    return _given({"ShouldTransferFiles": whether, "WhenToTransferOutput": when, "OutputDirectory": folder})


def open_mode(job: JobCommands) -> Attributes:
    for name in ("stream_output", "stream_error"):
        if job["open_mode"] == "append" and job[name]:
            raise job.error(
                name,
                "with 'open_mode = append' a job's output is added in one piece, at its end; "
                "watch it with `grid logs -f`, or set 'open_mode = truncate'",
            )
    return _given({"OpenMode": job["open_mode"]})


def status(job: JobCommands) -> Attributes:
    if job["hold"]:
        return {"JobStatus": 5, "HoldReason": "submitted on hold at user's request", "HoldReasonCode": 15}
    return {"JobStatus": 1}


def retries(job: JobCommands) -> Attributes:
    limit, success, until = job["max_retries"], job["success_exit_code"], job["retry_until"]
    remove = job["on_exit_remove"]
    if limit is None and success is None and until is None:
        return _given({"OnExitRemove": remove})
    endings = [
        "NumJobCompletions > JobMaxRetries",
        f"ExitCode =?= {'0' if success is None else 'JobSuccessExitCode'}",
        *(f"({condition})" for condition in (until, remove) if condition is not None),
    ]
    return _given(
        {
            "JobMaxRetries": _DEFAULT_RETRIES if limit is None else limit,
            "JobSuccessExitCode": success,
            "OnExitRemove": classads.parse(" || ".join(endings)),
        }
    )


def proxy(job: JobCommands) -> Attributes:
    path = job["x509userproxy"]
    if job["use_x509userproxy"] and not path:
        path = job.environ.get("X509_USER_PROXY") or f"/tmp/x509up_u{os.getuid()}"
    return {"x509userproxy": absolute(_iwd(job), path)} if path else {}


def token(job: JobCommands) -> Attributes:
    path, use = job["scitokens_file"], job["use_scitokens"]
    if use and not path:
        path = _discovered_token(job)
    return {"ScitokensFile": absolute(_iwd(job), path)} if path and use is not False else {}


@functools.lru_cache(maxsize=1)
def _discovered_token(job: JobCommands) -> str:
    try:
        with library():
            from credentials import can_renew, discover_token
            from credentials.places import token_paths

            found, usual = discover_token(job.environ), token_paths(job.environ)[0]
            if found is None and can_renew(usual):  # which the manager then does
                return str(usual)
    except UserError as error:
        raise job.error("use_scitokens", str(error)) from None
    if found is None:
        raise job.error(
            "use_scitokens", "no token was found; set BEARER_TOKEN_FILE, or run `grid token init`"
        )
    if found.path is None:
        mend = "save it in a file and name that with 'scitokens_file'"
        raise job.error("use_scitokens", f"the token is in BEARER_TOKEN, which cannot be renewed; {mend}")
    return str(found.path)


def _given(ad: Attributes) -> Attributes:
    return {name: value for name, value in ad.items() if value is not None}


time_limit, deferral, gpus = needs.time_limit, needs.deferral, needs.gpus
more_memory, more_time = growth.more_memory, growth.more_time
project, container = projects.project, containers.container

ALWAYS = (initial_directory, program, status)
"""The rules that every new job needs, whatever its description leaves out."""
