"""The hooks that a job chooses by its HookKeyword: PREPARE_JOB, UPDATE_JOB_INFO and JOB_EXIT."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections.abc import Callable, Mapping
from typing import Any

import classads
from classads.arguments import split_arguments, split_environment
from glidein import processes
from glidein.hookrunner import HookRunner
from glidein.hooks import Call, Hook, HookError, HookReply, differences, one_line
from glidein.starter import Starter

log = logging.getLogger(__name__)

UPDATE_SECONDS = 300
_FIRST_UPDATE_SECONDS = 8
_BACK_TO_IDLE = 300
"""The least HookStatusCode that does not hold the job."""
_SETTLED = {"in", "out", "err", "iwd", "requestcpus", "requestmemory", "requestdisk", "requestgpus"}
_HOLDING = ("cannot-run", "time-limit", "memory-limit", "disk-limit")


class JobHooks:
    """`hooks` has those of the keyword, by their names in lower case, and `update_every`."""

    def __init__(self, starter: Starter, hooks: Mapping[str, Any], hook_runner: HookRunner) -> None:
        self.ad = classads.ClassAd.from_json(starter.launch["hooked"])
        self.ad["Iwd"] = starter.directory
        if starter.launch["program_is_input"]:
            self.ad["Cmd"] = f"{starter.work}/{starter.launch['program']}"
        self._starter = starter
        self._hooks = hooks
        self._hook_runner = hook_runner
        self._prepared = False
        """From then on JOB_EXIT is owed, which may have something to undo."""
        self._preparing: Call | None = None
        self._updating: asyncio.Task[None] | None = None
        self._every = hooks.get("update_every", UPDATE_SECONDS)
        self._update_due = min(self._every, _FIRST_UPDATE_SECONDS)

    def prepare(self, then: Callable[[], None]) -> bool:
        """Whether the program must wait for `then`."""
        self._prepared = self._prepared or "prepare_job" not in self._hooks
        if not self._prepared:
            self._hook_runner.start(self._prepare()).add_done_callback(lambda _: then())
        return not self._prepared

    def interrupt(self) -> None:
        if self._preparing:
            self._preparing.kill()

    def update(self, age: float) -> None:
        hook = self._hooks.get("update_job_info")
        if (
            hook
            and self._prepared
            and age > self._update_due
            and (not self._updating or self._updating.done())
        ):
            self._update_due = age + self._every
            self._updating = self._hook_runner.start(self._advise(hook, [], self._progress()))

    def exit(self, result: Mapping[str, Any], then: Callable[[], None]) -> bool:
        """Whether the outputs must wait for `then`."""
        if not self._prepared or "job_exit" not in self._hooks:
            return False
        how, ad = "exit", self._progress()
        if stop := self._starter.stop:
            how = "hold" if stop[0] in _HOLDING else self._starter.order.get("fate", "evict")
            ad["ExitReason"] = stop[1] or "it was stopped on request"
        elif "signal" in result:
            ad["ExitReason"] = f"died on signal {result['signal']}"
        else:
            ad["ExitReason"] = f"exited normally with status {result['exit_code']}"
        if result:
            ad.update(ExitBySignal="signal" in result, JobDuration=result["wall"])
            ad["ExitSignal" if "signal" in result else "ExitCode"] = result.get(
                "signal", result.get("exit_code")
            )
        self._hook_runner.start(self._advise(self._hooks["job_exit"], [how], ad)).add_done_callback(
            lambda _: then()
        )
        return True

    async def _prepare(self) -> None:
        starter, hook = self._starter, self._hooks["prepare_job"]

        def started(call: Call) -> None:
            self._preparing = call
            if starter.stop:
                call.kill()

        try:
            reply = await self._hook_runner.call(hook, [], self.ad.to_old(), starter.work, started)
            if refusal := _refusal(reply):
                starter.stop = starter.stop or refusal
            else:
                self._adopt(hook, differences(self.ad, reply.ad()))
                self._prepared = True
        except HookError as error:
            starter.stop = starter.stop or ("hook-failed", str(error))
        finally:
            self._preparing = None
            if not self._prepared and not starter.stop:  # or it would be prepared for ever
                starter.stop = ("hook-failed", str(HookError(hook, "could not be run")))

    def _adopt(self, hook: Hook, changes: dict[str, Any]) -> None:
        if late := [name for name in changes if name.lower() in _SETTLED]:
            raise HookError(hook, f"changed {late[0]}, which is settled before it runs")
        self.ad.update(changed := classads.ClassAd.from_json(changes))
        self._starter.ad.update(changed)
        try:
            self._starter.launch.update(command_of(self.ad, changed))
        except ValueError as error:
            raise HookError(hook, f"printed an ad that cannot run: {error}") from None

    async def _advise(self, hook: Hook, arguments: list[str], ad: classads.ClassAd) -> None:
        try:
            (await self._hook_runner.call(hook, arguments, ad.to_old(), self._starter.work)).checked()
        except HookError as error:
            log.warning("%s", error)
            self._starter.warning = str(error)

    def _progress(self) -> classads.ClassAd:
        starter, ad = self._starter, self.ad.copy()
        family = processes.family([starter.pid]) if starter.pid else []
        user, system = _cpu_seconds(family)
        ad.update(
            JobState="Suspended" if starter.activity == "Suspended" else "Running" if family else "Exited",
            NumPids=len(family),
            JobStartDate=int(starter.started or time.time()),
            RemoteUserCpu=round(starter.usage["user_cpu"] + user, 2),
            RemoteSysCpu=round(starter.usage["system_cpu"] + system, 2),
            ImageSize=int(starter.usage["memory_mb"]) << 10,
        )
        if starter.pid:
            self.ad["JobPid"] = ad["JobPid"] = starter.pid
        return ad


def text_of(ad: classads.ClassAd, name: str) -> str:
    if not isinstance(value := ad.evaluate(name), str):
        raise ValueError(f"its {name} is not a string")
    return value


def command_of(ad: classads.ClassAd, given: classads.ClassAd) -> dict[str, Any]:
    """The parts of a launch that the attributes in `given` decide. Args and Env are HTCondor's old forms."""
    parts: dict[str, Any] = {}
    if "Cmd" in given:
        parts.update(program=text_of(ad, "Cmd"), program_is_input=False)
    if "Arguments" in given:
        parts["argv"] = split_arguments(text_of(ad, "Arguments"))
    elif "Args" in given:
        parts["argv"] = text_of(ad, "Args").split()
    if "Environment" in given:
        parts["env"] = split_environment(text_of(ad, "Environment"))
    elif "Env" in given:
        parts["env"] = dict(pair.partition("=")[::2] for pair in text_of(ad, "Env").split(";") if pair)
    return parts


def _refusal(reply: HookReply) -> tuple[str, str] | None:
    """The cause and detail for which PREPARE_JOB does not let the job start."""
    try:
        said = reply.ad()
    except HookError:
        reply.checked()
        raise
    code, message = said.evaluate("HookStatusCode"), said.evaluate("HookStatusMessage")
    what = f"reported status {code}"
    if type(code) is not int or code < 0:
        code, what = reply.code, f"exited with {reply.code}"
    if not code:
        return None
    what += f": {one_line(message)}" if isinstance(message, str) else reply.complaint
    return "hook-failed" if code < _BACK_TO_IDLE else "hook-declined", str(HookError(reply.hook, what))


def _cpu_seconds(pids: list[int]) -> tuple[float, float]:
    """User and system time, with that of the children that they have reaped."""
    user = system = 0
    for pid in pids:
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                times = [int(field) for field in file.read().rpartition(b")")[2].split()[11:15]]
        except OSError:
            continue
        user, system = user + sum(times[::2]), system + sum(times[1::2])
    return user / os.sysconf("SC_CLK_TCK"), system / os.sysconf("SC_CLK_TCK")
