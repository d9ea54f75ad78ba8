"""The rule by which a job with a `dependency` enters the queue."""

from __future__ import annotations

from typing import Any

from classads import from_json
from gridmanager.errors import Invalid, UserError
from gridmanager.intake.admission import Occasion
from gridmanager.jobs import dependency
from gridmanager.jobs.dependency import ATTRIBUTE, SINGLETON_SINCE, WAITING, Kind
from gridmanager.jobs.job import Cluster
from gridmanager.sandbox.ancestry import BatchLogs
from gridmanager.scheduling.ancestors import Ancestors

_KEY = ATTRIBUTE.lower()


class DependencyRule:
    """It turns names and tasks into ids, and has the ancestors log their outputs from now on.

    That comes before the job's snapshot, so each of their outputs is in the one or in the other.
    """

    def __init__(self, ancestors: Ancestors, logs: BatchLogs) -> None:
        self._ancestors = ancestors
        self._logs = logs

    def __call__(self, ad: dict[str, Any], occasion: Occasion) -> None:
        if _KEY not in map(str.lower, ad):
            return
        given = [ad.pop(name) for name in list(ad) if name.lower() == _KEY][-1]
        if not isinstance(text := from_json(given or ""), str):
            raise UserError(f"the attribute {ATTRIBUTE} must be text")
        if not text.strip():
            if occasion.editing or occasion.shared is not None:
                ad.update({ATTRIBUTE: None, WAITING: None})
            return
        owner = occasion.caller.remote_user
        try:
            resolved = self._ancestors.resolve(dependency.parse(text), owner)
        except Invalid as error:
            raise UserError(f"dependency: {error}") from None
        ids = {each.ancestor.cluster for each in resolved.conditions if each.kind is not Kind.SINGLETON}
        ad[ATTRIBUTE] = str(resolved)
        if not occasion.editing and not (occasion.shared or {}).get(WAITING):
            ad[WAITING] = True
        if resolved.has(Kind.SINGLETON) and not occasion.editing and occasion.shared is None:
            ids.update(namesakes := self._ancestors.namesakes(Cluster(0, ad).name, owner))
            ad["JobMaterializeLimit"] = 1  # its own jobs have that name too
            if namesakes:
                ad[SINGLETON_SINCE] = namesakes[0]
        logged = occasion.memo.setdefault(self, set())
        try:
            for id in ids - logged:
                self._logs.begin(id)
        except OSError as error:
            raise UserError(f"cannot write {error.filename}: {error.strerror}") from None
        logged |= ids
