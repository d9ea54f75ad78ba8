"""Follows the attempts at one site: reads their state files, and acts on what `decide` makes of the evidence.

Two loops share the work, so that a scheduler that hangs never delays a result. The one here reads the
inbox; that of `SchedulerPoll` asks the scheduler. Both slow down while nothing happens.
"""

from __future__ import annotations

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence

from backends.batch.attempts import AttemptStage, BatchAttempt, Revoke, decide
from backends.batch.ledger import Ledger
from backends.batch.poll import SchedulerPoll
from backends.batch.site import BatchSite
from backends.runner.statefile import StateFile
from gahp.messages import Tracked
from gahp.server import Failure

INBOX_SECONDS = (0.05, 15.0)
"""The inbox is read after a twentieth of the time since anything happened, within these bounds."""


class Tracker(Ledger):
    def __init__(self, site: BatchSite, grace: float, known: Iterable[Tracked] = ()) -> None:
        super().__init__(site, grace)
        for old in known:
            self.inherit(old["tag"], old["batch_id"])

    async def run(self) -> None:
        async with asyncio.TaskGroup() as loops:
            loops.create_task(self._watch_folder())
            loops.create_task(SchedulerPoll(self).run())

    async def state_file(self, tag: str) -> StateFile:
        if (attempt := self.attempts.get(tag)) and attempt.state_file and attempt.state_file.state == "done":
            return attempt.state_file
        return (await self._survey([tag])).get(tag) or StateFile.parse("?")

    async def discard(self, tags: Collection[str]) -> None:
        """Remove attempts from the site. One that the manager forgot may still run, and is stopped first."""
        for tag in tags:
            if tag not in self.attempts:
                self.inherit(tag, None)
        self.cancel(tags, gently=False)
        for tag in tags:  # `grid site clean` may discard the same ones meanwhile
            while tag in self.attempts and not self.attempts[tag].disposable:
                self.settled.clear()
                await self.settled.wait()
        await self.site.discard(tags)
        for tag in tags:
            self.attempts.pop(tag, None)
            self.open.discard(tag)
        self.settled.set()

    async def _watch_folder(self) -> None:
        while True:
            if not self.open:
                self.note_trouble("folder", None)
                await self.look.wait()
            self.look.clear()
            try:
                await self._round()
                self.note_trouble("folder", None)
            except Failure as failure:
                self.stale |= self.open
                self.note_trouble("folder", failure)
                await asyncio.sleep(1)
            await self.pause(*INBOX_SECONDS, share=0.05)

    async def _round(self) -> None:
        stale, self.stale = self.stale & self.open, set()
        seen = await self._survey(
            sorted(t for t in stale if self.attempts[t].stage is not AttemptStage.STAGING)
        )
        self.stale -= seen.keys()
        attempts = [self.attempts[tag] for tag in seen if tag in self.open]
        if faults := {a.tag: a.state_file.runs for a in attempts if a.state_file and a.state_file.has_log}:
            logs = await self.site.wrapper_logs(faults)
            for attempt in attempts:
                attempt.log = logs.get(attempt.tag, "") if attempt.tag in faults else None
        if moves := self._judge(attempts):
            asked = self.now()
            self.observe(await self.site.rename(moves), asked)
            self._judge(attempts)

    async def _survey(self, tags: Sequence[str]) -> Mapping[str, StateFile]:
        # "No folder" means "no ticket, ever" only if it was read behind the fence.
        unfenced = {
            tag for tag in tags if tag in self.open and self.attempts[tag].stage is not AttemptStage.PLACED
        }
        asked = self.now()
        try:
            survey = await self.site.survey(tags)
        except Failure:
            self.stale |= self.open  # hints may have been taken from the inbox and lost with the reply
            raise
        state_files = {
            t: state_file
            for t, state_file in survey.state_files.items()
            if t not in unfenced or state_file.state != "absent"
        }
        if "nodes" in survey.hints:
            self.nodes_submit = survey.hints["nodes"] == "yes"
            self.changed.set()
        for tag, state in survey.hints.items():
            if tag in self.open:
                self.attempts[tag].awaited = (state, self.now() + self.grace)
                self.stale.add(tag)
        self.observe(state_files, asked)
        return state_files

    def _judge(self, attempts: Iterable[BatchAttempt]) -> list[tuple[str, str, str]]:
        """Report the attempts that have ended. Returns the renames that revoke cancelled or lost ones."""
        moves = []
        for attempt in attempts:
            if (state_file := attempt.state_file) is None:
                self.stale.add(attempt.tag)
                continue
            if attempt.gently and state_file.runs:
                attempt.cancel = attempt.gently = False
            outcome = decide(attempt, self.now(), self.grace)
            if isinstance(outcome, Revoke):
                attempt.verdict = (outcome.cause, outcome.detail)
                moves.append((attempt.tag, state_file.name, state_file.revoked(outcome.cause, attempt.fate)))
            elif outcome:
                self.report(attempt, outcome)
            if attempt.awaited:
                state, patience = attempt.awaited
                if state_file.state in (state, "done") or self.now() > patience:
                    attempt.awaited = None
            if attempt.requeued and self.now() >= attempt.requeued + self.grace:
                attempt.requeued = None
            if isinstance(outcome, Revoke) or attempt.unsettled:
                self.stale.add(attempt.tag)
        return moves
