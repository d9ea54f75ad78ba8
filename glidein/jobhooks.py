"""Runs a job's PREPARE_JOB, UPDATE_JOB_INFO or JOB_EXIT hook. A plan's script starts it for each call.

It reads the plan on its standard input. Its arguments are RUN and SANDBOX, as for a step, and then one of:

    prepare
    update PID
    exit FATE ENDING REASON   FATE is exit, hold, remove or evict. ENDING is as in `exit=3,user=0.1,system=0`

In RUN it keeps `ad`, the job's ad for the later hooks, and may write `command`, a changed command for the
`start` step, and `warning`, which says how a hook failed that has no say in the job's fate.
"""

from __future__ import annotations

import json
import os
import signal
import sys
import time
from pathlib import Path
from typing import Any

import classads
from classads.arguments import split_arguments, split_environment
from glidein import plan, planscript, processes
from glidein.durable import write_whole
from glidein.hooks import Call, HookError, HookReply, differences, one_line

_BACK_TO_IDLE = 300
"""The least HookStatusCode that does not hold the job."""
_SETTLED = {"in", "out", "err", "iwd", "requestcpus", "requestmemory", "requestdisk", "requestgpus"}


class JobHooks:
    def __init__(self, launch: plan.Launch, run: Path, sandbox: str) -> None:
        self._launch = launch
        self._hooks = launch["hooks"]
        self._run = run
        self._sandbox = sandbox

    def prepare(self) -> None:
        """Exits with one of the plan's codes if the job must not start."""
        ad = self._load()
        try:
            if "prepare_job" in self._hooks:
                self._adopt(ad, self._call("prepare_job", [], ad))
        except HookError as error:
            print(error, file=sys.stderr)
            sys.exit(plan.HOOK_DECLINED if isinstance(error, _Declined) else plan.HOOK_FAILED)
        self._save(ad)

    def update(self, pid: str) -> None:
        self._save(ad := self._load(JobPid=int(pid)))
        family = processes.family([int(pid)])
        user, system = processes.cpu_seconds(family)
        ad.update(JobState="Running", NumPids=len(family), ImageSize=processes.memory_of(family) >> 10)
        ad.update(RemoteUserCpu=round(user, 2), RemoteSysCpu=round(system, 2))
        self._advise("update_job_info", [], ad)

    def exit(self, fate: str, ending: str, reason: str) -> None:
        """It is not called for a job whose PREPARE_JOB failed or was cut short."""
        if "job_exit" not in self._hooks or (
            "prepare_job" in self._hooks and not (self._run / "ad").exists()
        ):
            return
        facts = {
            name: float(value)
            for name, _, value in (part.partition("=") for part in ending.split(","))
            if value
        }
        ad = self._load(JobState="Exited", NumPids=0, ImageSize=int(facts.get("memory", 0)) << 10)
        ad.update(RemoteUserCpu=facts.get("user", 0.0), RemoteSysCpu=facts.get("system", 0.0))
        if not (self._run / "started").exists():
            fate, reason = fate.replace("exit", "hold"), reason or "it could not be started"
        elif facts:
            by_signal = "signal" in facts
            number = int(facts["signal" if by_signal else "exit"])
            reason = reason or f"{'died on signal' if by_signal else 'exited normally with status'} {number}"
            ad["ExitSignal" if by_signal else "ExitCode"] = number
            ad.update(ExitBySignal=by_signal, JobDuration=round(time.time() - self._start_time(), 2))
        ad["ExitReason"] = reason
        self._advise("job_exit", [fate], ad)

    def _adopt(self, ad: classads.ClassAd, reply: HookReply) -> None:
        changes = differences(ad, _printed(reply))
        if late := [name for name in changes if name.lower() in _SETTLED]:
            raise HookError(reply.hook, f"changed {late[0]}, which is settled before it runs")
        ad.update(changed := classads.ClassAd.from_json(changes))
        try:
            launch: Any = {**self._launch, **command_of(ad, changed)}
        except ValueError as error:
            raise HookError(reply.hook, f"printed an ad that cannot run: {error}") from None
        (self._run / "command").write_bytes(os.fsencode("\n".join(planscript.command(launch))))

    def _advise(self, name: str, arguments: list[str], ad: classads.ClassAd) -> None:
        ad["JobStartDate"] = int(self._start_time())
        try:
            self._call(name, arguments, ad).checked()
        except HookError as error:
            (self._run / "warning").write_bytes(os.fsencode(str(error)))

    def _call(self, name: str, arguments: list[str], ad: classads.ClassAd) -> HookReply:
        env = {**os.environ, "_CONDOR_SCRATCH_DIR": self._sandbox, "PWD": self._sandbox}
        return Call(self._hooks[name], arguments, ad.to_old(), self._sandbox, env).wait()

    def _start_time(self) -> float:
        started = self._run / "started"
        return started.stat().st_mtime if started.exists() else time.time()

    def _save(self, ad: classads.ClassAd) -> None:
        write_whole(self._run / "ad", json.dumps(ad.to_json()).encode())

    def _load(self, **more: object) -> classads.ClassAd:
        launch, saved = self._launch, self._run / "ad"
        ad = classads.ClassAd.from_json(json.loads(saved.read_text()) if saved.exists() else launch["hooked"])
        if not saved.exists():
            start = f"{self._sandbox}/{launch.get('subfolder', '')}".rstrip("/")
            ad["Iwd"] = plan.directory(launch, start)
            if launch["program_is_input"]:
                ad["Cmd"] = f"{self._sandbox}/{launch['program']}"
        ad.update(more)
        return ad


class _Declined(HookError):
    """PREPARE_JOB asks for another try."""


def main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the hook is ended too
    run, sandbox, name, *arguments = sys.argv[1:]
    try:
        getattr(JobHooks(json.load(sys.stdin), Path(run), sandbox), name)(*arguments)
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


def text_of(ad: classads.ClassAd, name: str) -> str:
    if not isinstance(value := ad.evaluate(name), str):
        raise ValueError(f"its {name} is not a string")
    return value


def command_of(ad: classads.ClassAd, given: classads.ClassAd) -> dict[str, Any]:
    """The parts of a plan that the attributes in `given` decide. Args and Env are HTCondor's old forms."""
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


def _printed(reply: HookReply) -> classads.ClassAd:
    """What PREPARE_JOB printed. Raises HookError if it does not let the job start."""
    try:
        said = reply.ad()
    except HookError:
        reply.checked()
        raise
    code, message = said.evaluate("HookStatusCode"), said.evaluate("HookStatusMessage")
    what = f"reported status {code}"
    if type(code) is not int or code < 0:
        code, what = reply.code, f"exited with {reply.code}"
    if code:
        what += f": {one_line(message)}" if isinstance(message, str) else reply.complaint
        raise (HookError if code < _BACK_TO_IDLE else _Declined)(reply.hook, what)
    return said
