"""The lifecycle's transitions from a job's placement to its Submit order."""

from __future__ import annotations

from gridmanager.attributes import SOFTWARE
from gridmanager.jobs import intermediates, urls
from gridmanager.jobs.draft import Draft
from gridmanager.jobs.events import Assign, Provide, Provided, Stage, Staged, Submit, Translate, Translated
from gridmanager.jobs.job import Attempt, State


def assign(job: Draft, event: Assign) -> None:
    job.begin_attempt(
        Attempt(event.tag, event.site, assigned=job.now, routing=event.routing, terms=event.terms)
    )
    job.set(AssignedSite=job.attempt.place.site, GridJobId=None, Parked=None)
    job.edit(event.attributes)
    if event.routing and event.routing["translate"]:
        job.set(GridJobStatus="its TRANSLATE_JOB hook is running")
        job.go(State.SUBMITTING, Translate)
    else:
        _set_out(job)


def translated(job: Draft, event: Translated) -> None:
    if (routing := job.attempt.routing) and routing["translate"]:
        job.note(routing={**routing, "translate": [], "changes": event.changes})
        job.set(GridJobStatus=None)
        _set_out(job)


def provided(job: Draft, event: Provided) -> None:
    if job.attempt.software is None:
        job.note(software=event.software)
        job.set(GridMessage=None)
        _set_out(job)


def _set_out(job: Draft) -> None:
    if (now := job.job).text(SOFTWARE) and job.attempt.software is None:
        job.set(GridMessage="it waits for its software", SoftwareError=None)
        job.go(State.SUBMITTING, Provide)
        return
    if named := urls.mentioned(now):
        job.set(UsesUrls=True)
    if "TransferInput" in named:
        job.set(GridMessage="its URLs are being fetched")
        job.go(State.SUBMITTING, Stage)
    elif intermediates.are_read(now):
        job.go(State.SUBMITTING, Stage)
    else:
        job.go(State.SUBMITTING, Submit)


def send(job: Draft, event: Staged) -> None:
    if job.attempt.staged is None:
        job.note(staged=event.inputs)
        job.set(GridMessage=None)
        job.go(State.SUBMITTING, Submit)
