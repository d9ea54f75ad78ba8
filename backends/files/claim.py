"""Decides whether this copy of the queue may use a site's folder, from the mark that the folder has."""

from __future__ import annotations

from gahp.marks import Mark
from gahp.messages import Code, History
from gahp.server import Failure


class Claim:
    def __init__(self, history: History) -> None:
        self.mark = history["mark"]
        """Ours, which every request brings to the folder."""
        self.cluster = 0
        """The highest cluster id in the marks that were replaced."""
        self.refusal: Failure | None = None
        self._history = history
        self._taken: Mark | None = None

    def judge(self, found: str) -> None:
        """Raises Failure unless this mark may be replaced by ours."""
        if (mark := Mark.parse(found)) and (head := Mark.parse(self.mark)):
            if self._history["take_over"] and self._taken is None:
                self._taken = mark
            if not mark.leads_to(head, self._history["runs"]) and mark.run != (self._taken or head).run:
                self.refusal = Failure("another copy of the queue has used the folder", Code.SUPERSEDED)
            self.cluster = max(self.cluster, mark.cluster)
        if self.refusal:
            raise self.refusal
