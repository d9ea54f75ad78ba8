"""The session. As in DRMAA's C libraries, a process has one, which every `Session` object stands for."""

from __future__ import annotations

import contextlib
import os
import re
import threading
import time
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self

from gridmanager.client import ApiError, Client, NotRunning
from gridmanager.client.client import Json
from gridmanager.drmaa.sessionjobs import SessionJobs
from gridmanager.errors import UserError
from gridmanager.submit import SubmitError, limits

from . import const, errors, outcome
from .commands import translate
from .const import JobControlAction, JobState
from .outcome import JobInfo
from .template import JobTemplate

_ID = re.compile(r"[1-9][0-9]{0,14}\.(0|[1-9][0-9]{0,8})")
_ALL, _ANY = const.JOB_IDS_SESSION_ALL.decode(), const.JOB_IDS_SESSION_ANY.decode()
_BY_STATUS = {
    401: errors.AuthorizationException,
    403: errors.AuthorizationException,
    429: errors.TryLaterException,
    500: errors.DrmCommunicationException,
    507: errors.TryLaterException,
}
_WAITING = (JobState.QUEUED_ACTIVE, JobState.USER_ON_HOLD, JobState.SYSTEM_ON_HOLD)
_HELD = (JobState.USER_ON_HOLD, JobState.SYSTEM_ON_HOLD)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


class _Active(NamedTuple):
    client: Client
    jobs: SessionJobs
    site: str | None


_active: _Active | None = None
_switching = threading.Lock()


class _Contact:
    """A property that the class has as well as its objects."""

    def __get__(self, *_: object) -> str:
        return (_active and _active.site) or ""


class Session:
    TIMEOUT_WAIT_FOREVER = const.TIMEOUT_WAIT_FOREVER
    TIMEOUT_NO_WAIT = const.TIMEOUT_NO_WAIT
    JOB_IDS_SESSION_ANY = const.JOB_IDS_SESSION_ANY
    JOB_IDS_SESSION_ALL = const.JOB_IDS_SESSION_ALL

    contact = _Contact()
    drmsInfo = "gridmanager"
    drmaaImplementation = "gridmanager.drmaa"
    version = Version(1, 0)

    def __init__(self, contactString: str | bytes | None = None) -> None:
        self.contactString = contactString

    def __enter__(self) -> Self:
        self.initialize(self.contactString)
        return self

    def __exit__(self, *_: object) -> None:
        self.exit()

    @staticmethod
    def initialize(contactString: str | bytes | None = None) -> None:
        """The contact string, or else $GRID_DRMAA_SITE, names a site that gets all the session's jobs."""
        global _active
        site = os.fsdecode(contactString or os.environ.get("GRID_DRMAA_SITE", "")) or None
        with _switching:
            if _active:
                raise errors.AlreadyActiveSessionException("this process has a session; call exit() first")
            if os.environ.get("GRID_URL"):
                warnings.warn("DRMAA uses this computer's manager, and not the one at GRID_URL", stacklevel=2)
            try:
                client = Client(url="")
                if site and site not in (names := [ad["Name"] for ad in client.sites()]):
                    raise errors.InvalidContactStringException(
                        f"there is no site {site!r}; you have {', '.join(names)}"
                    )
                _active = _Active(client, SessionJobs(client), site)
            except UserError as error:
                raise errors.DrmsInitException(str(error)) from None

    @staticmethod
    def exit() -> None:
        """The session's jobs go on."""
        global _active
        with _switching, _session() as active:
            active.jobs.close()
            _active = None

    @staticmethod
    def createJobTemplate() -> JobTemplate:
        with _session():
            return JobTemplate()

    @staticmethod
    def deleteJobTemplate(jobTemplate: JobTemplate) -> None:
        _template(jobTemplate).delete()

    @staticmethod
    def runJob(jobTemplate: JobTemplate) -> str:
        return _run(jobTemplate, None)[0]

    @staticmethod
    def runBulkJobs(jobTemplate: JobTemplate, beginIndex: int, endIndex: int, step: int) -> list[str]:
        """One job for each index from `beginIndex` up to and including `endIndex`, all or none."""
        if not (1 <= beginIndex <= endIndex and step >= 1):
            raise errors.InvalidArgumentException("it takes 1 <= beginIndex <= endIndex, and 1 <= step")
        if (endIndex - beginIndex) // step >= limits.JOBS:
            raise errors.InvalidArgumentException(f"that is over the limit of {limits.JOBS:,} jobs")
        return _run(jobTemplate, range(beginIndex, endIndex + 1, step))

    @staticmethod
    def jobStatus(jobId: str | bytes) -> str:
        with _session(errors.InvalidJobException) as active:
            return outcome.state_of(active.jobs.ads([_job_id(jobId)])[0])

    @staticmethod
    def control(jobId: str | bytes, operation: str) -> None:
        """With JOB_IDS_SESSION_ALL, it passes over the jobs whose state does not allow the operation."""
        with _session(errors.InvalidJobException) as active:
            id = _job_id(jobId, _ALL)
            ads = active.jobs.ads(active.jobs.unreaped() if id == _ALL else [id])
            match operation:
                case JobControlAction.TERMINATE:
                    _act(active.client, "remove", ads, reason="terminated through DRMAA")
                case JobControlAction.HOLD:
                    ads = _in_states(ads, _WAITING, id, errors.HoldInconsistentStateException)
                    _act(active.client, "hold", ads, "JobStatus != 2", reason="held through DRMAA")
                case JobControlAction.RELEASE:
                    ads = _in_states(ads, _HELD, id, errors.ReleaseInconsistentStateException)
                    _release(active.client, ads)
                case JobControlAction.SUSPEND:
                    raise errors.SuspendInconsistentStateException("gridmanager cannot suspend jobs")
                case JobControlAction.RESUME:
                    raise errors.ResumeInconsistentStateException("gridmanager cannot suspend or resume jobs")
                case _:
                    raise errors.InvalidArgumentException(f"{operation!r} is not a JobControlAction")

    @staticmethod
    def wait(jobId: str | bytes, timeout: float = -1) -> JobInfo:
        """Each job's end is given out once."""
        with _session(errors.InvalidJobException) as active:
            if (id := _job_id(jobId, _ANY)) != _ANY:
                active.jobs.adopt([id])
            info, stuck = active.jobs.reap(None if id == _ANY else id, _timeout(timeout))
            _clear_away(active.client, [stuck] if stuck else [])
            return info

    @staticmethod
    def synchronize(jobIds: Iterable[str | bytes], timeout: float = -1, dispose: bool = False) -> None:
        """Wait for the ends of all these jobs. Without `dispose`, `wait` can still tell how each ended."""
        with _session(errors.InvalidJobException) as active:
            ids = {_job_id(id, _ALL) for id in ([jobIds] if isinstance(jobIds, str | bytes) else jobIds)}
            if _ALL in ids:
                ids = {*ids, *active.jobs.unreaped()} - {_ALL}
            active.jobs.adopt(ids)
            _clear_away(active.client, active.jobs.synchronize(ids, _timeout(timeout), dispose))


@contextlib.contextmanager
def _session(refusal: type[errors.DrmaaException] = errors.DeniedByDrmException) -> Iterator[_Active]:
    """The active session, with our errors turned into DRMAA's."""
    if (active := _active) is None:
        raise errors.NoActiveSessionException("there is no session; call Session.initialize() first")
    try:
        yield active
    except NotRunning as error:
        raise errors.DrmCommunicationException(str(error)) from None
    except ApiError as error:
        raise _BY_STATUS.get(error.status, refusal)(str(error)) from None
    except UserError as error:
        raise errors.DrmCommunicationException(str(error)) from None


def _run(template: JobTemplate, indices: range | None) -> list[str]:
    with _session() as active:
        description = translate(_template(template), indices, active.site)
        try:
            queued = active.jobs.submit(description.jobs, active.site)
        except SubmitError as error:
            raise errors.DeniedByDrmException(str(error)) from None
    for warning in (*description.warnings, *queued["warnings"]):
        warnings.warn(warning, stacklevel=3)
    return list(queued["ids"])


def _template(given: object) -> JobTemplate:
    if not isinstance(given, JobTemplate):
        raise errors.InvalidJobTemplateException(f"{given!r} is not a job template")
    return given


def _job_id(given: object, wildcard: str | None = None) -> str:
    id = os.fsdecode(given) if isinstance(given, bytes) else given
    if not isinstance(id, str) or not (id == wildcard or _ID.fullmatch(id)):
        raise errors.InvalidJobException(f"{id!r} is not a job id, such as '12.0'")
    return id


def _timeout(seconds: float) -> float:
    if not (seconds >= 0 or seconds == const.TIMEOUT_WAIT_FOREVER):
        raise errors.InvalidArgumentException(f"{seconds!r} is neither seconds nor TIMEOUT_WAIT_FOREVER")
    return seconds


def _in_states(ads: list[Json], states: tuple[str, ...], id: str, error: type[Exception]) -> list[Json]:
    fitting = [ad for ad in ads if outcome.state_of(ad) in states]
    if not fitting and id != _ALL:
        raise error(f"the job {id} is {outcome.state_of(ads[0])}")
    return fitting


def _act(client: Client, action: str, ads: list[Json], constraint: str | None = None, **options: Any) -> None:
    if ads:  # no ids would mean every job in the queue
        client.act(action, list(map(outcome.id_of, ads)), constraint, **options)


def _release(client: Client, ads: list[Json]) -> None:
    """A job whose `startTime` is still to come stays held, until then."""
    now, by_start = time.time(), dict[int, list[Json]]()
    for ad in ads:
        start = ad.get(outcome.START_TIME, 0)
        by_start.setdefault(start if start > now else 0, []).append(ad)
    _act(client, "release", by_start.pop(0, []), reason="released through DRMAA")
    for start, early in by_start.items():
        _act(client, "edit", early, attributes={"ReleaseAt": start, "HoldReasonCode": outcome.HELD_AT_SUBMIT})


def _clear_away(client: Client, stuck: list[Json]) -> None:
    """Remove held jobs that the program has been told have failed, unless that would lose results."""
    for ad in stuck:
        if ad["HoldReasonCode"] != outcome.RESULTS_KEPT:
            with contextlib.suppress(UserError):  # its end must still be given out
                _act(client, "remove", [ad], 'GridState == "held"', reason=ad["HoldReason"])
