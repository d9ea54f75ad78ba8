"""The lifecycle of jobs that are in doubt: a recovered queue does not know what they have done lately.

Such a job never becomes idle by itself. The doubt ends when its attempt is seen to be alive or to have a
result, which proves that no later one was made, or when its user releases it.
"""

from __future__ import annotations

from gridmanager.jobs.draft import Draft
from gridmanager.jobs.events import Doubt, Event, Finished, Found, HoldCode, Queued, Release, Running
from gridmanager.jobs.job import FINISHED, Attempt, Job, State
from gridmanager.jobs.placename import PlaceKind

IN_DOUBT = "InDoubt"
_WHY = "The queue was recovered from an older copy, and no site has shown what became of"
_JOB = f"{_WHY} this job, so it may have run. If it should run, release it."
_DAG = f"{_WHY} this DAG, so more of its nodes may have run. If they should run, release it."


def begin(job: Draft, event: Doubt) -> None:
    job.set(**{IN_DOUBT: True})
    attempt = job.job.attempt
    # A transfer or a DAG would go on by itself, with no site to say how far it had come.
    if attempt and attempt.place.kind is PlaceKind.INNER:
        job.log_eviction("the queue was recovered")
        job.end_attempt()
        job.go(State.HELD)


def take_up(job: Draft, event: Found) -> None:
    if job.job.attempt:
        job.log_eviction("a later attempt was found")
        job.end_attempt()
    if job.state is State.HELD:
        job.mark_released(f"its attempt was found at {event.site}")
    job.begin_attempt(Attempt(event.tag, event.site, job.now, event.batch_id, routing=event.routing))
    job.set(AssignedSite=job.attempt.place.site, GridJobId=event.batch_id, Parked=None)
    job.edit(event.attributes)
    job.go(State.QUEUED)


def heed(job: Draft, before: Job, event: Event) -> None:
    """Follows every transition of a job that is in doubt."""
    reason = _DAG if before.text("DAGFile") else _JOB
    released = isinstance(event, Release) and before.text("HoldReason").startswith(reason)
    if released or isinstance(event, Queued | Running | Finished) or job.state in FINISHED:
        job.set(**{IN_DOUBT: None})
    elif job.state is State.IDLE or (job.state is State.HELD and not job.has_result):
        if not (other := job.job.text("HoldReason")).startswith(reason):
            both = f"{reason} It was held already: {other}" if other else reason
            job.mark_held(both, HoldCode.USER)  # which no policy releases
        job.go(State.HELD)
