"""Programs that run now and then, and add to the slot's ad, as HTCondor's startd cron does."""

from __future__ import annotations

import json
import math
import re
import time
from collections.abc import Mapping
from typing import Any

import classads
from glidein.hookrunner import HookRunner
from glidein.hooks import HookError
from glidein.policy import EXPRESSIONS

MAX_CHARACTERS = 8000
"""For all the probes together. The manager drops a startd whose ad is too long."""
_END_OF_AD = re.compile(r"^-.*$", re.M)
_OURS = (*EXPRESSIONS, "Draining", "SuspendedTags", "ParkedJobs", "HookKeywords", "HookErrors")


class Probes:
    """A probe has a `hook`, a `prefix` for its names, and `every`, which is 0 to run it only once."""

    def __init__(self, ad: classads.ClassAd, hook_runner: HookRunner) -> None:
        self._ad = ad
        self._hook_runner = hook_runner
        self._reserved = {name.lower() for name in (*ad, *_OURS)}
        self._probes: Mapping[str, Any] = {}
        self._due: dict[str, float] = {}
        self._found: dict[str, dict[str, Any]] = {}

    def configure(self, probes: Mapping[str, Any]) -> None:
        for name, old in self._probes.items():
            if probes.get(name) != old:
                self._publish(name, {})
                self._hook_runner.note(old["hook"], None)
                self._due.pop(name, None)
        self._probes = probes

    def tick(self) -> None:
        for name, probe in self._probes.items():
            if time.monotonic() >= self._due.get(name, 0):
                self._due[name] = math.inf
                self._hook_runner.start(self._run(name, probe))

    async def _run(self, name: str, probe: Mapping[str, Any]) -> None:
        """A probe that fails takes back what it said before, so that no job relies on that."""
        found, trouble = {}, None
        try:
            reply = (await self._hook_runner.call(probe["hook"])).checked()
            printed = reply._replace(output=_END_OF_AD.sub("", reply.output)).ad().to_json()
            found = self._checked(name, {probe["prefix"] + key: value for key, value in printed.items()})
        except HookError as error:
            trouble = error
        except ValueError as error:
            trouble = HookError(probe["hook"], str(error))
        if self._probes.get(name) == probe:
            self._hook_runner.note(probe["hook"], trouble)
            self._publish(name, found)
            self._due[name] = time.monotonic() + (probe["every"] or math.inf)

    def _checked(self, name: str, found: dict[str, Any]) -> dict[str, Any]:
        if taken := [key for key in found if key.lower() in self._reserved]:
            raise ValueError(f"printed {taken[0]}, which a probe cannot set")
        if len(json.dumps({**self._found, name: found})) > MAX_CHARACTERS:
            raise ValueError(f"printed too much; all probes together may add {MAX_CHARACTERS:,} characters")
        return found

    def _publish(self, name: str, found: dict[str, Any]) -> None:
        for key in self._found.get(name, ()):
            self._ad.pop(key, None)
        self._found[name] = found
        for attributes in self._found.values():
            self._ad.update(classads.ClassAd.from_json(attributes))
