"""All that a site's settings or a machine's owner add to a startd. The settings are in JSON form:

hooks       for each keyword in upper case, its hooks; see `Launch`
fetch       the keyword whose FETCH_WORK is asked
probes      by name; see `Probes`
wrapper     for the jobs whose launch names none
power_down  the hook that the owner's HIBERNATE calls for, and `power_every`, the seconds between looks
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Mapping
from typing import Any

import classads
from glidein.fetcher import WorkFetcher
from glidein.hooks import Hook, HookError
from glidein.machine import Machine
from glidein.plan import Launch
from glidein.probes import Probes

POWER_SECONDS = 30
_STATES = {
    name: f"S{number}"
    for number, names in enumerate(
        ("STANDBY SLEEP", "", "RAM MEM SUSPEND", "DISK HIBERNATE", "SHUTDOWN OFF"), 1
    )
    for name in (f"S{number}", str(number), *names.split())
}
"""HTCondor's names for the ACPI sleep states."""


class Extensions:
    def __init__(self, machine: Machine, draining: Callable[[], bool], advertise: Callable[[], None]) -> None:
        self.sleeping = False
        """The machine is powering down, and takes no job."""
        self.fetcher = WorkFetcher(machine, lambda: not (machine.closed or self.sleeping or draining()))
        self._machine = machine
        self._advertise = advertise
        self._settings: Mapping[str, Any] = {}
        self._probes = Probes(machine.policy.ad, machine.hook_runner)
        self._power_due = 0.0

    def configure(self, settings: Mapping[str, Any]) -> None:
        if settings.get("hooks") != self._settings.get("hooks"):
            for hook in (hook for hook in self.fetcher.hooks.values() if isinstance(hook, dict)):
                self._machine.hook_runner.troubles.pop(hook["name"], None)
        self._settings = settings
        self._probes.configure(settings.get("probes", {}))
        self.fetcher.keyword, self.fetcher.wrapper = settings.get("fetch", ""), settings.get("wrapper") or []
        self.fetcher.hooks = settings["hooks"][settings["fetch"]] if "fetch" in settings else {}

    def ad(self) -> dict[str, Any]:
        ad: dict[str, Any] = {"Start": False, "Requirements": False} if self.sleeping else {}
        if keywords := self._settings.get("hooks"):
            ad["HookKeywords"] = sorted(keywords)
        if troubles := self._machine.hook_runner.troubles:
            ad["HookErrors"] = "; ".join(troubles.values())[:1000]
        return ad

    def equip(self, launch: Launch) -> None:
        """Add what the owner of an invited computer chooses, and the manager cannot know."""
        launch.setdefault("wrapper", self._settings.get("wrapper") or [])
        if "hooked" in launch and "hooks" not in launch:
            keyword = str(classads.ClassAd.from_json(launch["hooked"]).evaluate("HookKeyword"))
            if hooks := self._settings.get("hooks", {}).get(keyword.upper()):
                launch["hooks"] = hooks

    def tick(self, delivered: bool) -> None:
        """`delivered` says that the manager has every result."""
        machine = self._machine
        self.fetcher.tick()
        if machine.closed:
            return
        self._probes.tick()
        busy = machine.running or machine.waiting or self.fetcher.asking or not delivered or self.sleeping
        if (hook := self._settings.get("power_down")) and not busy and time.monotonic() >= self._power_due:
            self._power_due = time.monotonic() + self._settings.get("power_every", POWER_SECONDS)
            self._consider_sleep(hook)

    def _consider_sleep(self, hook: Hook) -> None:
        machine, since = self._machine, int(self._machine.busy_at)
        idle = {"State": "Unclaimed", "EnteredCurrentState": since, "EnteredCurrentActivity": since}
        wanted = classads.ClassAd(idle, parent=machine.policy.ad).evaluate("Hibernate")
        if state := _STATES.get(str(wanted).upper()):
            self.sleeping = True
            self._advertise()
            machine.hook_runner.start(self._sleep(hook, state))
        elif str(wanted).upper() not in ("NONE", "0") and wanted is not classads.UNDEFINED:
            what = f"is not run: HIBERNATE is {str(wanted)[:40]}, which is no power state"
            machine.hook_runner.note(hook, HookError(hook, what))

    async def _sleep(self, hook: Hook, state: str) -> None:
        machine = self._machine
        await machine.hook_runner.tell(hook, ["set", state])
        if hook["name"] not in machine.hook_runner.troubles:
            # `systemctl suspend` returns before the machine sleeps. The loop's clock stops while it does.
            until = time.monotonic() + self._settings.get("power_every", POWER_SECONDS)
            while time.monotonic() < until and not machine.closed:
                await asyncio.sleep(0.2)
        self.sleeping, machine.busy_at = False, time.time()
        self._power_due = time.monotonic() + self._settings.get("power_every", POWER_SECONDS)
