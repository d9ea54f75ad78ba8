"""Runs the hooks of routes, as HTCondor's job router does: TRANSLATE_JOB before a job is sent to a site,
and JOB_FINALIZE when its outputs are home.

After a restart, an attempt that was being translated is found to be unsent, and one that was being
finalized is finalized again.
"""

from __future__ import annotations

import asyncio
from collections import defaultdict
from typing import Any

import classads
from glidein.hooks import Call, Hook, HookError, differences
from glidein.status import Cause
from gridmanager.jobs import events
from gridmanager.jobs.events import Finalize, Translate
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.launch import launch_for
from gridmanager.queue.queue import Change, Queue
from gridmanager.queue.steps import AttemptSteps
from gridmanager.tasks import Tasks

MOST_AT_ONCE = 32
"""Calls of one program."""
_SEPARATOR = "------\n"
_OURS = ("clusterid", "procid", "owner", "qdate", "jobstatus", "gridstate", "griduser", "gridsite")


class Router:
    def __init__(self, queue: Queue, folder: str, tasks: Tasks) -> None:
        self._folder = folder
        self._steps = AttemptSteps(queue, tasks, (Translate, self._translate), (Finalize, self._finalize))
        self._turns: dict[str, asyncio.Semaphore] = defaultdict(lambda: asyncio.Semaphore(MOST_AT_ONCE))
        queue.listeners.append(self._notice)
        for job in queue.attempts().values():
            if job.attempt and job.attempt.finalizing and job.state is State.COLLECTING:
                self._steps.start(job, self._finalize)

    def _notice(self, changes: list[Change]) -> None:
        for before, after, effects in changes:
            attempt = after.attempt or before.attempt
            if attempt is None or attempt.routing is None:
                continue
            for effect in effects:
                self._steps.obey(effect)

    async def _translate(self, job: Job) -> events.Event:
        assert job.attempt and job.attempt.routing
        tag, routing = job.attempt.tag, job.attempt.routing
        routed, changes = job.overlaid(routing["changes"]), dict(routing["changes"])
        try:
            for route, hook in routing["translate"]:
                ad = _ad(routed)
                printed = await self._ask(hook, f"{classads.ClassAd(route)}\n{_SEPARATOR}{ad.to_old()}")
                if not len(printed):
                    raise HookError(hook, "printed no job")
                own = _changes(hook, ad, printed)
                routed, changes = routed.overlaid(own), changes | own
                try:
                    launch_for(routed, tag)
                except ValueError as error:
                    raise HookError(hook, f"printed a job that cannot run: {error}") from None
        except HookError as error:
            return events.Gone(tag, cause=Cause.HOOK_FAILED, detail=str(error))
        return events.Translated(tag, changes)

    async def _finalize(self, job: Job) -> events.Event:
        assert job.attempt and job.attempt.routing
        routing, changes = job.attempt.routing, dict[str, Any]()
        try:
            for hook in routing["finalize"]:
                source, routed = _ad(job.overlaid(changes)), _ad(job.overlaid(routing["changes"]))
                printed = await self._ask(hook, source.to_old() + _SEPARATOR + routed.to_old())
                changes |= _changes(hook, source, printed)
        except HookError as error:
            mend = f"The outputs are home; mend that, and `grid release {job.id}` runs only the hook again."
            return events.Hold(f"A hook failed: {str(error).rstrip('.')}. {mend}", events.HoldCode.HOOK)
        return events.Finalized(job.attempt.tag, changes)

    async def _ask(self, hook: Hook, text: str) -> classads.ClassAd:
        async with self._turns[hook["argv"][0]]:
            return (await Call(hook, text=text, cwd=self._folder).reply()).checked().ad()


def _ad(job: Job) -> classads.ClassAd:
    return classads.ClassAd.from_json(job.attributes())


def _changes(hook: Hook, before: classads.ClassAd, printed: classads.ClassAd) -> dict[str, Any]:
    changes = differences(before, printed)
    if ours := [name for name in changes if name.lower() in _OURS or not name.isidentifier()]:
        raise HookError(hook, f"changed {ours[0][:80]!r}, which a hook cannot set")
    return changes
