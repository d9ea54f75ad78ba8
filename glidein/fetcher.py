"""Takes work from another system through FETCH_WORK, REPLY_FETCH and EVICT_CLAIM.

The manager knows nothing of that work. It fills the room that the manager's own leaves.
"""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import classads
from glidein.hooks import HookError
from glidein.jobhooks import command_of, text_of
from glidein.machine import Machine, Observer
from glidein.messages import Run
from glidein.plan import bare_launch, thread_counts
from glidein.starter import RESOURCES, Starter
from glidein.status import Cause

log = logging.getLogger(__name__)

DELAY_SECONDS = 300
_SEPARATOR = "-----\n"


class WorkFetcher(Observer):
    def __init__(self, machine: Machine, is_open: Callable[[], bool]) -> None:
        self.keyword = ""
        self.hooks: Mapping[str, Any] = {}
        """Those of the keyword; none if this machine fetches nothing."""
        self.wrapper: list[str] = []
        self.asking = False
        self._machine = machine
        self._is_open = is_open
        self._asked = -math.inf
        self._plenty = False
        """The last answer was a job that ran."""
        self._claims: list[classads.ClassAd] = []
        """The last job of each claim that waits for another."""

    def tick(self) -> None:
        machine = self._machine
        if self.asking:
            return
        if not (self.hooks and self._is_open() and machine.free.cpus > 0 and not machine.waiting):
            self._give_up_claims()
        elif time.monotonic() >= self._asked + self._delay():
            self.asking = True
            machine.hook_runner.start(self._fetch(self.keyword, self.hooks))

    def finished(self, starter: Starter) -> None:
        starter.sandbox.clean()
        self._claims.append(starter.ad)
        self.tick()

    def gone(self, starter: Starter, cause: Cause, detail: str) -> None:
        log.info("fetched work ended with no result: %s", detail or cause)
        starter.sandbox.clean()
        self._plenty = False
        starter.ad["ExitReason"] = detail or cause
        self._tell("evict_claim", [], starter.ad)

    def _delay(self) -> float:
        slot = self._slot()
        given = slot.evaluate("FetchWorkDelay")
        if isinstance(given, (int, float)):
            return given
        return 0 if slot["State"] == "Claimed" else float(self.hooks.get("fetch_every", DELAY_SECONDS))

    def _slot(self) -> classads.ClassAd:
        """What is free."""
        ad = self._machine.policy.ad.copy()
        ad.update(zip(RESOURCES, self._machine.free))
        ad.update(State="Claimed" if self._plenty or self._claims else "Unclaimed", Activity="Idle")
        return ad

    async def _fetch(self, keyword: str, hooks: Mapping[str, Any]) -> None:
        hook_runner, hook, taken = self._machine.hook_runner, hooks["fetch_work"], None
        try:
            reply = await hook_runner.call(hook, [], self._slot().to_old())
            if len(job := reply.ad()):
                job["HookKeyword"] = keyword
                try:
                    taken = self._accept(job, hooks)
                except ValueError as error:
                    raise HookError(hook, f"printed a job that cannot run: {error}") from None
                finally:
                    self._tell("reply_fetch", ["accept" if taken else "reject"], job)
            hook_runner.note(hook, None)
        except HookError as error:
            hook_runner.note(hook, error)
        self._asked, self._plenty, self.asking = time.monotonic(), bool(taken), False
        if taken:
            del self._claims[-1:]
            self._machine.add(taken, self)
            self._machine.start_waiting()
            self.tick()
        else:
            self._give_up_claims()

    def _accept(self, job: classads.ClassAd, hooks: Mapping[str, Any]) -> Starter | None:
        machine = self._machine
        starter = Starter(_order(job), machine.scratch)
        starter.ad = job
        starter.launch["wrapper"] = self.wrapper
        if hooks.keys() & {"prepare_job", "update_job_info", "job_exit"}:
            starter.launch.update({"hooked": job.to_json(), "hooks": hooks})
        willing = self._is_open() and machine.policy.says("Start", job)
        return starter if willing and not machine.waiting and starter.needs.within(machine.free) else None

    def _give_up_claims(self) -> None:
        while self._claims:
            self._tell("evict_claim", [], self._claims.pop())

    def _tell(self, name: str, arguments: list[str], job: classads.ClassAd) -> None:
        if hook := self.hooks.get(name):
            hook_runner = self._machine.hook_runner
            hook_runner.start(
                hook_runner.tell(hook, arguments, job.to_old() + _SEPARATOR + self._slot().to_old())
            )


def _order(job: classads.ClassAd) -> Run:
    """No file travels: every path is this machine's."""

    def path(name: str) -> str | None:
        return text_of(job, name) if name in job else None

    def amount(name: str) -> int:
        value = job.evaluate(name) if name in job else 0
        if not isinstance(value, (int, float)) or not 0 <= value < 1e15:
            raise ValueError(f"its {name} is not an amount")
        return math.ceil(value)

    if "Cmd" not in job:
        raise ValueError("it has no Cmd")
    request = {"cpus": amount("RequestCpus") or 1, "memory_mb": amount("RequestMemory"), "seconds": None}
    launch: Any = bare_launch("", {**request, "gpus": amount("RequestGPUs")})
    out, err = path("Out"), path("Err")
    launch.update(command_of(job, job), directory=path("Iwd"), stdin=path("In"), stdout=out or False)
    launch.update(
        stderr=None if err == out else err or False, default_env=thread_counts(launch["request"]["cpus"])
    )
    return {"op": "run", "launch": launch, "disk": amount("RequestDisk")}
