"""What one helper knows of its attempts and has yet to tell. The submitter and both loops write here."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Mapping

from backends.batch.attempts import Attempt, Stage, decide
from backends.batch.site import Site
from backends.runner.statefile import Token
from gahp.messages import Cause, News
from gahp.server import Failure

_BATCH_ID = re.compile(r"\w[\w.\[\]@;:-]{0,199}", re.A)


class Ledger:
    def __init__(self, site: Site, grace: float) -> None:
        self.site = site
        self.grace = grace
        self.now = asyncio.get_running_loop().time
        self.attempts: dict[str, Attempt] = {}
        self.open: set[str] = set()
        """The attempts that are not over."""
        self.stale: set[str] = set()
        """Those whose tokens are to be read next, whether or not the inbox names them."""
        self.changed = asyncio.Event()
        """Set when there is news or the trouble has changed."""
        self.settled = asyncio.Event()
        """Set when an attempt may have become disposable."""
        self.look = asyncio.Event()
        """Wakes the loop that reads the folder."""
        self.ask = asyncio.Event()
        """Wakes the loop that asks the scheduler."""
        self.hurried = False
        """Something waits for the scheduler's next answer."""
        self.last_activity = self.now()
        self._news: dict[str, News] = {}
        self._troubles: dict[str, Failure] = {}
        self._fenced = False
        self._fencing = asyncio.Lock()

    @property
    def trouble(self) -> Failure | None:
        return self._troubles.get("folder") or self._troubles.get("scheduler")

    def note_trouble(self, source: str, failure: Failure | None) -> None:
        before = str(self.trouble)
        self._troubles.pop(source, None)
        if failure:
            self._troubles[source] = failure
        if str(self.trouble) != before:
            self.changed.set()

    def take_news(self) -> list[News]:
        news, self._news = list(self._news.values()), {}
        self.changed.clear()
        return news

    def report(self, attempt: Attempt, news: News) -> None:
        if news != attempt.reported and not attempt.over:
            attempt.reported = self._news[attempt.tag] = news
            if attempt.over:
                self.open.discard(attempt.tag)
                self.settled.set()
            self.changed.set()

    def add(self, tag: str, stage: Stage) -> Attempt:
        self.open.add(tag)
        attempt = self.attempts[tag] = Attempt(tag, stage, self.now())
        return attempt

    def inherit(self, tag: str, batch_id: str | None) -> None:
        """Take on an attempt that an earlier helper was given."""
        self.add(tag, Stage.PLACED if batch_id else Stage.DOUBT).batch_id = batch_id
        self.stale.add(tag)
        self.hurry()

    def placed(self, attempt: Attempt, batch_id: str, token: Token | None = None) -> None:
        attempt.stage, attempt.since = Stage.PLACED, self.now()
        attempt.batch_id, attempt.token = batch_id, attempt.token or token
        if attempt.token:
            self._follow_claimant(attempt, attempt.token)
            if isinstance(outcome := decide(attempt, self.now(), self.grace), dict):
                self.report(attempt, outcome)
        self.stale.add(attempt.tag)
        self.ask.set()
        self.wake()

    def doubt(self, attempt: Attempt, verdict: tuple[Cause, str]) -> None:
        attempt.stage, attempt.since, attempt.verdict = Stage.DOUBT, self.now(), verdict
        self.unfence()
        self.stale.add(attempt.tag)
        self.hurry()
        self.wake()

    def never_sent(self, tag: str, cause: Cause, detail: str) -> None:
        self.site.forget(tag)
        if tag in self.open:
            self.attempts[tag].stage = Stage.STAGING
            self.report(self.attempts[tag], News(tag=tag, state="gone", cause=cause, detail=detail))

    def cancel(self, tags: Iterable[str], gently: bool) -> None:
        for attempt in (self.attempts[tag] for tag in tags if tag in self.open):
            attempt.gently = gently and (attempt.gently or not attempt.cancel)  # a firm stop stays firm
            attempt.cancel = True
            attempt.reported = None  # the manager waits for an answer, even if that is "still running"
            if attempt.stage is Stage.STAGING:
                self.never_sent(attempt.tag, Cause.REVOKED, "")
            self.stale.add(attempt.tag)
            self.wake()

    def observe(self, tokens: Mapping[str, Token]) -> None:
        for tag, token in tokens.items():
            if tag in self.open and self._believes(attempt := self.attempts[tag], token):
                if token.runs > (attempt.token.runs if attempt.token else 0):
                    self._forget_ending(attempt)
                attempt.token, attempt.token_since, attempt.entry = token, self.now(), None
                self.last_activity = self.now()
                if attempt.suspect or token.state == "revoked":
                    self.hurry()
            if tag in self.open and (known := self.attempts[tag].token):
                self._follow_claimant(self.attempts[tag], known)

    def wake(self) -> None:
        self.last_activity = self.now()
        self.look.set()

    def hurry(self) -> None:
        self.hurried = True
        self.ask.set()

    def unfence(self) -> None:
        self._fenced = False

    async def fence(self) -> None:
        """Returns once no earlier submission, by this helper or another, can still make a ticket."""
        async with self._fencing:
            while not self._fenced:
                self._fenced = True  # a doubt that arises meanwhile resets this
                try:
                    await self.site.fence()
                except BaseException:
                    self._fenced = False
                    raise

    def _believes(self, attempt: Attempt, token: Token) -> bool:
        """Whether this is a new name of the token, rather than a late reply or a stale cache."""
        if token.state != "unreadable":
            attempt.unseen_since = None
        else:  # a folder that is listed during a rename, or from NFS's cache, can show no token at all
            attempt.unseen_since = attempt.unseen_since or self.now()
            if self.now() < attempt.unseen_since + self.grace:
                return False
        return attempt.token is None or token.follows(attempt.token)

    def _follow_claimant(self, attempt: Attempt, token: Token) -> None:
        claimant = token.fields.get("id", "")
        if _BATCH_ID.fullmatch(claimant) and attempt.stage is not Stage.SUBMITTING:
            claimant = self.site.dialect.claimant(claimant, attempt.batch_id or "")
            if claimant != attempt.batch_id:
                attempt.batch_id, attempt.stage, attempt.since = claimant, Stage.PLACED, self.now()
                self._forget_ending(attempt)

    def _forget_ending(self, attempt: Attempt) -> None:
        """What the scheduler said was about another batch job, or an earlier start of this one."""
        if attempt.left is not None:
            self.hurry()
        attempt.entry = attempt.left = attempt.ending = None
