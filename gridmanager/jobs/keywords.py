"""A job's HookKeyword. Only a site or a startd that has the keyword's hooks may run the job."""

from __future__ import annotations

from classads import UNDEFINED, ClassAd
from gridmanager.attributes import Universe
from gridmanager.errors import UserError
from gridmanager.jobs.job import Attributes


def of(job: ClassAd) -> str:
    """In upper case, or nothing. Raises ValueError, so that no hook is skipped for a lack of quotes."""
    if "HookKeyword" not in job:
        return ""
    if isinstance(value := job.evaluate("HookKeyword"), str):
        return value.upper()
    if value is UNDEFINED and str(job.lookup("HookKeyword")) == "undefined":
        return ""
    raise ValueError('its HookKeyword is not text; write it in quotes, as in +HookKeyword = "NAME"')


def wanted(job: ClassAd) -> str:
    """For placement. A keyword that is no text counts as none, and the job is held when it is launched."""
    return value.upper() if isinstance(value := job.evaluate("HookKeyword"), str) else ""


def served(job: ClassAd, slot: ClassAd) -> bool:
    if not (keyword := wanted(job)):
        return True
    return isinstance(offered := slot.evaluate("HookKeywords"), list) and keyword in offered


def check(ad: Attributes) -> None:
    """Refuse a job that could get its hooks nowhere."""
    job = ClassAd.from_json(ad)
    try:
        keyword = of(job)
    except ValueError as error:
        raise UserError(f"the job is refused: {error}") from None
    if keyword and job.evaluate("JobUniverse") == Universe.DATA:
        raise UserError("a transfer cannot have a HookKeyword, because it runs on no node")
