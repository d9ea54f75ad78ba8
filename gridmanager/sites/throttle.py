"""How fast a site may be given jobs, learned from how it answers. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from glidein.backoff import backoff
from glidein.status import Cause, StatusUpdate

_LONGEST_PAUSE = 300
_NODE_FAULTS = (Cause.NODE_FAULT, Cause.VANISHED)


class SubmitThrottle:
    def __init__(self) -> None:
        self.burst: float | None = None
        """The most jobs to submit at once, while the site's own limit on jobs is near."""
        self.until = 0.0
        """The site is set aside until then."""
        self.why = ""
        self.backlog_full = 0.0
        """Until then, its backlog has no room for more inputs."""
        self._pauses = 0
        self._faults = 0

    def resume(self) -> None:
        self.until = 0

    def learn(self, reports: Sequence[StatusUpdate], accepted: int, now: float) -> None:
        """`accepted` of these reports are the first sign that the scheduler took a job."""
        causes = Counter(update.get("cause") for update in reports)
        details = {update.get("cause"): update.get("detail", "") for update in reports}
        if any(update["state"] == "finished" for update in reports):
            self._faults = self._pauses = 0
            if self.burst is not None:
                self.resume()  # one of ours has made room
        if accepted and self.burst is not None:
            # It grows slowly, because each time that it is too large costs the site a refusal.
            self.burst = None if self.burst > 1000 else self.burst + accepted / 4
            self._pauses = 0
        self._faults += sum(causes[cause] for cause in _NODE_FAULTS)
        if causes[Cause.NO_ROOM]:
            self.backlog_full = now + _LONGEST_PAUSE
        if busy := causes[Cause.BUSY]:
            self.burst = max(busy // 2, 1)
            if busy == 1:
                self._set_aside(now, f"its limit on jobs is reached: {details[Cause.BUSY]}", longest=60)
        elif causes[Cause.SITE_FAULT]:
            self._set_aside(now, details[Cause.SITE_FAULT])
        elif causes[Cause.UNSENT]:
            self._set_aside(now, details[Cause.UNSENT] or "a submission did not arrive", longest=30)
        elif self._faults >= 3:
            self._faults = 0
            self._set_aside(
                now, "jobs fail there before they start: " + details.get(Cause.NODE_FAULT, "they vanish")
            )

    def _set_aside(self, now: float, why: str, longest: float = _LONGEST_PAUSE) -> None:
        if now >= self.until:  # otherwise it is one more failure among those that caused the present pause
            self.until = now + backoff(self._pauses, 0.5, longest)
            self._pauses += 1
        self.why = why
