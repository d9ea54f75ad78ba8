"""Brings home what an attempt left at a site when it ended with no result: see `sandbox.salvage`."""

from __future__ import annotations

from gahp.messages import Code, Fetch
from gahp.server import Failure
from gridmanager.jobs import launch
from gridmanager.jobs.events import Progress
from gridmanager.jobs.job import Job
from gridmanager.sandbox import salvage
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.salvage import End, Remains
from gridmanager.sandbox.stageout import StageOutError, staging_folder
from gridmanager.sites.context import SiteContext
from gridmanager.sites.helper import Helper


async def salvaged(job: Job, end: End, helper: Helper, context: SiteContext) -> End | None:
    """The event to record. None if the site cannot be reached just now."""
    assert job.attempt
    where = f"at {job.attempt.site}"
    try:
        if salvage.wants_checkpoint(job, end):
            end = salvage.with_checkpoint(job, end, await _checkpoint(job, end.tag, helper, context))
        if remains := salvage.wanted(job, end):
            end = await _remains(job, end, remains, helper, context)
    except Failure as failure:
        return (
            salvage.unsaved(end, failure, where) if failure.code in (Code.FAULT, Code.LOCAL_FAULT) else None
        )
    except StageOutError as error:
        return salvage.unsaved(end, error, where)
    return end


async def _checkpoint(job: Job, tag: str, helper: Helper, context: SiteContext) -> Progress:
    checkpoints = Checkpoints(context.store)
    with staging_folder(job, tag, context.home.spool) as folder:
        try:
            delivery = await helper.call("CHECKPOINT", tag=tag, folder=str(folder))
            await context.in_thread(checkpoints.put, job, tag, 0, OutputSandbox(folder, delivery))
        except Failure as failure:
            if failure.code != Code.PURGED:
                raise
        except ValueError:  # it is not whole, so the last one stays
            pass
        except OSError as error:
            raise StageOutError(
                f"Cannot keep its checkpoint in {context.store.folder}: {error.strerror}"
            ) from None
    return checkpoints.progress(job.id, tag)


async def _remains(job: Job, end: End, remains: Remains, helper: Helper, context: SiteContext) -> End:
    outputs = launch.wanted_outputs(job) if remains is Remains.FILES else []
    with staging_folder(job, end.tag, context.home.spool) as folder:
        fetch = Fetch(tag=end.tag, folder=str(folder), outputs=outputs, again=True, unfinished=True)
        try:
            sandbox = OutputSandbox(folder, await helper.call("FETCH", fetch=fetch))
        except Failure as failure:
            if failure.code != Code.PURGED:
                raise
            sandbox = OutputSandbox(None, {"large": []})
        end = await context.in_thread(
            salvage.salvage, job, end, remains, sandbox, context.store, context.quota
        )
    if "kept" in sandbox.delivery:
        await helper.call("KEEP", tag=end.tag)
    return end
