"""What many routes share: the manager, the fields that choose jobs, and the types of common replies."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, NotRequired

from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller, rate_limit
from gridmanager.api.routing import Fields, Json, JsonType, noted, record
from gridmanager.errors import StorageError, UserError
from gridmanager.intake.cost import BoundedConstraint
from gridmanager.intake.transactions import Transactions
from gridmanager.jobs.job import Job, JobId
from gridmanager.manager import Manager
from gridmanager.queue.selection import Selection

MANAGER = web.AppKey("manager", Manager)
STOPPING = web.AppKey("stopping", asyncio.Event)
TRANSACTIONS = web.AppKey("transactions", Transactions)
BUILDS: web.AppKey[Callable[[], list[Json]]] = web.AppKey("builds")
"""Lists the builds of software. The extra that makes them sets it, for the one that shows them."""

MOST_REMOTE_IDS = 10_000
MOST_ON_A_PAGE = 1000
_NO_JOB = Selection(jobs=frozenset({JobId(0, 0)}))

Ids = Annotated[
    Sequence[str | int],
    Meta(description="Each is CLUSTER, CLUSTER.PROC or a batch's name. With none, every job is meant"),
]
ConstraintText = Annotated[str | None, Meta(description="A ClassAd expression")]
CauseId = Annotated[str, Meta(pattern=r"^[0-9a-f]{8}$", description="The id of a cause of failures or holds")]
PageSize = Annotated[int, Meta(ge=1, le=MOST_ON_A_PAGE)]
After = Annotated[str, Meta(description="The `next` of the page before")]
Attributes = Annotated[list[str], Meta(max_length=200, description="Give only these")]
AD: JsonType = Annotated[
    Json,
    Meta(title="Ad", description='A ClassAd in HTCondor\'s JSON form, where an expression is "/Expr(…)/"'),
]
PAGE = record("Page", ads=list[AD], next=str | None)
_BATCH: JsonType = record(cluster=int, name=str)
CHANGED = record("Changed", changed=int, notes=list[str], batches=NotRequired[list[_BATCH]])
CAUSE: JsonType = record("Cause", id=str | None, state=str, cause=str, count=int, jobs=list[str])
COUNTS: JsonType = noted(dict[str, int], "Jobs by their GridState")


class JobChoice(Fields):
    ids: Ids = ()
    constraint: ConstraintText = None
    cause: CauseId | None = None

    def selection(self, request: web.Request, missing_ok: bool = False) -> Selection:
        return replace(selection(request, self.ids, self.constraint, missing_ok), cause=self.cause)


def selection(
    request: web.Request, named: Ids = (), text: str | None = None, missing_ok: bool = False
) -> Selection:
    """The jobs with these ids that meet a constraint. To a remote user, another's job does not exist."""
    queue, who, ids = request.app[MANAGER].queue, caller(request), list(map(str, named))
    if who.remote and len(ids) > MOST_REMOTE_IDS:
        raise UserError(f"a request can name {MOST_REMOTE_IDS:,} jobs at most")
    with rate_limit(request).charging():
        if missing_ok and ids and not (ids := [id for id in ids if _exists(request, id)]):
            return _NO_JOB
        if not who.remote:
            return Selection.parse(queue, ids, text)
        chosen = Selection.parse(queue, ids, owner=who.user)
        constraint = BoundedConstraint(text, rate_limit(request).charge) if text else None
        return replace(chosen, constraint=constraint)


def one_job(request: web.Request, chosen: Selection) -> Job:
    """The job that one id names. A batch stands for its first job."""
    job = request.app[MANAGER].queue.get(min(chosen.jobs) if chosen.jobs else JobId(max(chosen.clusters), 0))
    assert job is not None
    return job


def projected(ad: Json, attributes: list[str] | None) -> Json:
    """The ad with only the attributes that were asked for, if any were."""
    if attributes is None:
        return ad
    wanted = {name.lower() for name in attributes}
    return {name: value for name, value in ad.items() if name.lower() in wanted}


def _exists(request: web.Request, id: str) -> bool:
    try:
        Selection.parse(request.app[MANAGER].queue, [id], owner=caller(request).remote_user)
    except StorageError:
        raise
    except UserError:
        return False
    return True
