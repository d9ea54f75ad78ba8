"""Queries the scheduler for all attempts at once, cancels revoked ones, and finds lost batch ids."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from backends.batch.attempts import AttemptStage, BatchAttempt
from backends.batch.ledger import Ledger
from backends.batch.site import SubmitReceipt
from backends.dialects.base import REFUSAL_CAUSES, Entry, Phase
from backends.following import wait_at_most
from gahp.server import Failure
from glidein.backoff import backoff
from glidein.status import Cause, summary

QUERY_SECONDS = (5.0, 60.0)
"""The pause between queries doubles from the first to the second."""
HURRIED_QUERY_SECONDS = 0.5


class SchedulerPoll:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._site = ledger.site
        self._pause = QUERY_SECONDS[0]
        self._abandoned: set[str] = set()
        """Names of submissions that may be in the scheduler under ids that we never learned."""

    async def run(self) -> None:
        ledger = self._ledger
        last = ledger.now() - HURRIED_QUERY_SECONDS
        while True:
            ledger.ask.clear()
            if ledger.hurried:
                ledger.hurried, self._pause = False, HURRIED_QUERY_SECONDS
            if not self._following():
                ledger.note_trouble("scheduler", None)
                self._pause = QUERY_SECONDS[0]
                await ledger.ask.wait()
                if not ledger.hurried:
                    last = ledger.now()
            elif ledger.now() < last + self._pause:
                await wait_at_most(ledger.ask, last + self._pause + 0.001 - ledger.now())
            else:
                self._pause = backoff(1, self._pause, QUERY_SECONDS[1])
                try:
                    await self._consult()
                    ledger.note_trouble("scheduler", None)
                except Failure as failure:
                    self._pause = min(self._pause, 15)
                    ledger.note_trouble("scheduler", failure)
                last = ledger.now()

    def _following(self) -> list[BatchAttempt]:
        attempts = (self._ledger.attempts[tag] for tag in sorted(self._ledger.open))
        return [attempt for attempt in attempts if attempt.stage in (AttemptStage.DOUBT, AttemptStage.PLACED)]

    async def _consult(self) -> None:
        doubts = [attempt for attempt in self._following() if attempt.stage is AttemptStage.DOUBT]
        receipts = await self._read_receipts(doubts) if doubts else {}
        await self._learn_submissions()
        # An answer says nothing of an id or a state file that came after the question.
        asked = [
            (a, a.batch_id, a.state_file)
            for a in self._following()
            if a.batch_id and a.submission is not None
        ]
        entries = await self._site.query([batch_id for _, batch_id, _ in asked if batch_id])
        self._adopt([attempt for attempt in doubts if attempt.stage is AttemptStage.DOUBT], receipts, entries)
        by_id = {entry.id: entry for entry in entries}
        listed = {
            a.tag: entry
            for a, id, _ in asked
            if (entry := by_id.get(id or "")) and entry.submission == a.submission
        }
        active = {tag: entry.id for tag, entry in listed.items() if entry.phase is not Phase.ENDED}
        gone = [attempt for attempt, _, _ in asked if attempt.tag not in active]
        unexplained = {
            a.tag: a.state_file.reused
            for a in gone
            if a.state_file and (a.state_file.live or a.suspect) and not a.ending
        }
        logs = await self._site.scheduler_logs(unexplained) if unexplained else {}
        for attempt, batch_id, state_file in asked:
            if attempt.batch_id == batch_id and attempt.state_file == state_file:
                self._take_entry(attempt, listed.get(attempt.tag), logs.get(attempt.tag, ""))
        if self._ledger.stale:
            self._ledger.look.set()
        await self._cancel([a for a, id, _ in asked if a.to_cancel and a.tag in active and a.batch_id == id])
        if orphans := [e.id for e in entries if e.submission in self._abandoned and e.phase is Phase.STUCK]:
            await self._site.cancel(orphans)

    async def _learn_submissions(self) -> None:
        if inherited := [a for a in self._following() if a.batch_id and a.submission is None]:
            receipts = await self._site.receipts([attempt.tag for attempt in inherited])
            for attempt in inherited:
                attempt.submission = receipts[attempt.tag].name if attempt.tag in receipts else ""

    async def _cancel(self, attempts: Sequence[BatchAttempt]) -> None:
        """Cancel attempts that the scheduler has just listed under their own submissions' names."""
        if attempts:
            await self._site.cancel([attempt.batch_id for attempt in attempts if attempt.batch_id])
            if not all(attempt.cancels for attempt in attempts):
                self._ledger.hurry()
            for attempt in attempts:
                attempt.cancels += 1
            self._ledger.settled.set()

    def _take_entry(self, attempt: BatchAttempt, entry: Entry | None, log: str) -> None:
        active = entry is not None and entry.phase is not Phase.ENDED
        if entry != attempt.entry or not active or attempt.left is not None:
            self._ledger.stale.add(attempt.tag)
        if entry != attempt.entry:
            has_claim = attempt.state_file is not None and attempt.state_file.state == "claim"
            is_requeued = has_claim and entry is not None and entry.phase is Phase.PENDING
            attempt.requeued = (attempt.requeued or self._ledger.now()) if is_requeued else None
        attempt.entry = entry
        if active:
            attempt.left = attempt.ending = None
        else:
            attempt.left = attempt.left or self._ledger.now()
            attempt.ending = (entry and entry.ending) or attempt.ending or self._site.dialect.explain(log)
            said = (entry and entry.memory_mb) or self._site.dialect.memory_in(log)
            attempt.memory_mb = max(attempt.memory_mb, said)

    async def _read_receipts(self, doubts: Sequence[BatchAttempt]) -> Mapping[str, SubmitReceipt]:
        """For attempts with no id, take it from the submit command's saved output, if that has one."""
        ledger, dialect = self._ledger, self._site.dialect
        await ledger.fence()
        tags = [attempt.tag for attempt in doubts]
        try:
            state_files = (await self._site.survey(tags)).state_files
        finally:
            ledger.stale |= ledger.open  # that emptied the inbox
        receipts = await self._site.receipts(tags)
        for attempt in doubts:
            receipt, state_file = receipts.get(attempt.tag), state_files.get(attempt.tag)
            if attempt.stage is not AttemptStage.DOUBT:
                continue
            if state_file and state_file.state == "absent":
                attempt.stage = AttemptStage.PLACED
                ledger.stale.add(attempt.tag)
            elif receipt and receipt.output is not None:
                if ids := dialect.parse_submit(receipt.output, receipt.count):
                    ledger.placed(attempt, ids[receipt.number - 1])
                elif attempt.verdict[0] is not Cause.MISSHAPEN:
                    attempt.verdict = (
                        REFUSAL_CAUSES[dialect.refusal(receipt.output)],
                        summary(receipt.output),
                    )
        ledger.look.set()
        return receipts

    def _adopt(
        self, doubts: Sequence[BatchAttempt], receipts: Mapping[str, SubmitReceipt], entries: Sequence[Entry]
    ) -> None:
        """Find submissions by name. What cannot be found is revoked, so that a late start is harmless."""
        ledger, arrays = self._ledger, _arrays(entries) if doubts else {}
        for attempt in doubts:
            receipt = receipts.get(attempt.tag)
            if receipt and (ids := arrays.get((receipt.name, receipt.count))):
                ledger.placed(attempt, ids[receipt.number - 1])
            elif receipt and receipt.pending and ledger.now() < attempt.since + ledger.grace:
                self._pause = min(self._pause, 2)
            else:
                attempt.stage = AttemptStage.PLACED
                ledger.stale.add(attempt.tag)
                self._abandoned.update([receipt.name] if receipt else [])
            ledger.look.set()


def _arrays(entries: Sequence[Entry]) -> dict[tuple[str, int], list[str]]:
    """The ids of each array's tasks, by its submission and how many are listed.

    A duplicate has the same name, so arrays are told apart by the number that begins their tasks' ids.
    """
    tasks = defaultdict(list)
    for entry in entries:
        tasks[entry.submission or "", re.split(r"\D", entry.id)[0]].append(entry.id)
    return {(name, len(ids)): ids for (name, _), ids in tasks.items()}
