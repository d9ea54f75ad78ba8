"""The table of one helper's batch attempts, which the submitter and both loops update."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Mapping

from backends.batch.attempts import AttemptStage, BatchAttempt, decide
from backends.batch.site import BatchSite
from backends.following import FollowedAttempt, StatusReporter
from backends.runner.statefile import StateFile
from glidein.status import Cause, StatusUpdate

_BATCH_ID = re.compile(r"\w[\w.\[\]@;:-]{0,199}", re.A)


class Ledger(StatusReporter):
    def __init__(self, site: BatchSite, grace: float) -> None:
        super().__init__("folder", "scheduler")
        self.site = site
        self.grace = grace
        self.attempts: dict[str, BatchAttempt] = {}
        self.open: set[str] = set()
        """The attempts that are not over."""
        self.stale: set[str] = set()
        """Those whose state files are to be read next, whether or not the inbox names them."""
        self.settled = asyncio.Event()
        """Set when an attempt may have become disposable."""
        self.ask = asyncio.Event()
        """Wakes the loop that asks the scheduler."""
        self.hurried = False
        """Whether the scheduler is to be asked again soon, because a decision waits for it."""
        self.nodes_submit: bool | None = None
        """What a job has just found out."""
        self._fenced = False
        self._fencing = asyncio.Lock()

    def report(self, attempt: FollowedAttempt, update: StatusUpdate) -> None:
        super().report(attempt, update)
        if attempt.over:
            self.open.discard(attempt.tag)
            self.settled.set()

    def add(self, tag: str, stage: AttemptStage) -> BatchAttempt:
        self.open.add(tag)
        attempt = self.attempts[tag] = BatchAttempt(tag, stage, self.now())
        return attempt

    def inherit(self, tag: str, batch_id: str | None) -> None:
        """Take on an attempt that an earlier helper was given."""
        self.add(tag, AttemptStage.PLACED if batch_id else AttemptStage.DOUBT).batch_id = batch_id
        self.stale.add(tag)
        self.hurry()

    def placed(self, attempt: BatchAttempt, batch_id: str, state_file: StateFile | None = None) -> None:
        attempt.stage, attempt.since = AttemptStage.PLACED, self.now()
        attempt.batch_id, attempt.state_file = batch_id, attempt.state_file or state_file
        if attempt.state_file:
            self._follow_claimant(attempt, attempt.state_file)
            if isinstance(outcome := decide(attempt, self.now(), self.grace), dict):
                self.report(attempt, outcome)
        self.stale.add(attempt.tag)
        self.ask.set()
        self.wake()

    def doubt(self, attempt: BatchAttempt, verdict: tuple[Cause, str]) -> None:
        attempt.stage, attempt.since, attempt.verdict = AttemptStage.DOUBT, self.now(), verdict
        self.unfence()
        self.stale.add(attempt.tag)
        self.hurry()
        self.wake()

    def never_sent(self, tag: str, cause: Cause, detail: str) -> None:
        self.site.forget(tag)
        if tag in self.open:
            self.attempts[tag].stage = AttemptStage.STAGING
            self.report(self.attempts[tag], StatusUpdate(tag=tag, state="gone", cause=cause, detail=detail))

    def cancel(self, tags: Iterable[str], gently: bool, fate: str = "") -> None:
        for attempt in (self.attempts[tag] for tag in tags if tag in self.open):
            attempt.ask_to_cancel(gently)
            attempt.fate = fate or attempt.fate
            if attempt.stage is AttemptStage.STAGING:
                self.never_sent(attempt.tag, Cause.REVOKED, "")
            self.stale.add(attempt.tag)
            self.wake()

    def observe(self, state_files: Mapping[str, StateFile], asked: float) -> None:
        """Take the answer to a request that was sent at the time `asked`."""
        for tag, state_file in state_files.items():
            if tag in self.open and self._is_newer(attempt := self.attempts[tag], state_file, asked):
                if state_file.runs > (attempt.state_file.runs if attempt.state_file else 0):
                    self._forget_ending(attempt)
                attempt.state_file, attempt.state_since, attempt.entry = state_file, self.now(), None
                attempt.requeued = None
                self.last_activity = self.now()
                if attempt.suspect or state_file.state == "revoked":
                    self.hurry()
            if tag in self.open and (known := self.attempts[tag].state_file):
                self._follow_claimant(self.attempts[tag], known)

    def hurry(self) -> None:
        self.hurried = True
        self.ask.set()

    def unfence(self) -> None:
        self._fenced = False

    async def fence(self) -> None:
        """Wait until no earlier submission, by this helper or another, can still make a ticket."""
        async with self._fencing:
            while not self._fenced:
                self._fenced = True  # a doubt that arises meanwhile resets this
                try:
                    await self.site.fence()
                except BaseException:
                    self._fenced = False
                    raise

    def _is_newer(self, attempt: BatchAttempt, state_file: StateFile, asked: float) -> bool:
        """Whether this is a new name of the state file, rather than a late reply or a stale cache."""
        if state_file.state != "unreadable":
            attempt.unseen_since = None
        else:  # a folder that is listed during a rename, or from NFS's cache, can show no state file at all
            attempt.unseen_since = attempt.unseen_since or self.now()
            if asked < attempt.unseen_since + self.grace:
                return False
        return attempt.state_file is None or state_file.follows(attempt.state_file)

    def _follow_claimant(self, attempt: BatchAttempt, state_file: StateFile) -> None:
        claimant = state_file.fields.get("id", "")
        if _BATCH_ID.fullmatch(claimant) and attempt.stage is not AttemptStage.SUBMITTING:
            claimant = self.site.dialect.claimant(claimant, attempt.batch_id or "")
            if claimant != attempt.batch_id:
                attempt.batch_id, attempt.stage, attempt.since = claimant, AttemptStage.PLACED, self.now()
                self._forget_ending(attempt)

    def _forget_ending(self, attempt: BatchAttempt) -> None:
        """Drop what the scheduler said, which was about another batch job or an earlier start."""
        if attempt.left is not None:
            self.hurry()
        attempt.entry = attempt.left = attempt.ending = None
