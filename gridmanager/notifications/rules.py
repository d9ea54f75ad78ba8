"""Decides who is notified of what, and whether a notice is still true."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from gridmanager.delegation.monitor import WARN_SECONDS
from gridmanager.errors import StorageError
from gridmanager.intake.callers import Caller
from gridmanager.jobs.events import HoldCode, Record
from gridmanager.jobs.job import FINISHED, Cluster, Job, JobId, State
from gridmanager.jobs.notification import When, addresses
from gridmanager.jobs.script import script_of
from gridmanager.manager import Manager
from gridmanager.notifications.outbox import COMMAND, WEBHOOK, Notice, NoticeQueue, Topic
from gridmanager.queue.queue import Change

_WANTED: Mapping[Any, tuple[str, ...]] = {
    When.ALWAYS: ("finished", "failed", "removed", "held", "credential"),
    When.COMPLETE: ("finished", "credential"),
    When.ERROR: ("failed", "held", "credential"),
    When.START: ("started",),
}
_ENDINGS = {
    State.COMPLETED: ("finished",),
    State.FAILED: ("finished", "failed"),
    State.REMOVED: ("removed",),
}
_MOST_BATCHES = 100
"""The owners of at most this many batches are warned of a credential that they share."""
_REMEMBERED_SECONDS = 86400


class NoticeRules:
    def __init__(self, manager: Manager, outbox: NoticeQueue, arrived: Callable[[], None]) -> None:
        self.subscribers: tuple[str, ...] = ()
        """The operator's own recipients."""
        self._manager = manager
        self._queue = manager.queue
        self._outbox = outbox
        self._arrived = arrived
        self._configure()
        manager.reconfigured.append(self._configure)
        manager.queue.recorders.append(self._record)

    def addresses_of(self, job: Job) -> tuple[str, ...]:
        config = self._manager.config
        owner = Caller.named(job.cluster.remote_user, config)
        if (named := job.text("NotifyUser")) and owner.may("notify"):
            try:
                return addresses(named)
            except ValueError:
                return ()
        usual = () if owner.remote else config.notify.mail or (owner.user,)
        return config.notify.users.get(owner.user) or usual

    def poll(self) -> None:
        """Post notices of logins and credentials, which no job's event reports, and drop stale ones."""
        manager, now, present = self._manager, self._queue.clock(), set()
        idle = self._queue.counters.total[State.IDLE]
        for driver in manager.sites:
            condition, why = driver.condition
            if condition == "needs login" and (idle or self._queue.placed[driver.name]):
                topic = Topic("login", driver.name)
                self._post(self._subscribers_to("login"), topic, f"{driver.name}: {why}")
        for credential, clusters in manager.credential_monitor.watched():
            if warning := credential.warning(now, WARN_SECONDS):
                stage = "unusable" if credential.trouble(now) else "expiring"
                topic = Topic("credential", f"{credential.use.path} {credential.reading.expires} {stage}")
                present.add(topic)
                recipients = list(self._subscribers_to("credential"))
                for id in clusters[:_MOST_BATCHES]:
                    if id in self._queue.counters.clusters:
                        usual = Job(JobId(id, 0), self._queue.store.cluster(id), State.IDLE, {})
                        recipients += self.addresses_of(usual) if "credential" in _wanted(usual) else ()
                self._post(tuple(dict.fromkeys(recipients)), topic, warning)
        for theirs in list(self._outbox.notices.values()):
            for notice in list(theirs.values()):
                if self._is_stale(notice, present):
                    self._outbox.drop(notice)

    def is_ready(self, notice: Notice) -> bool:
        """Whether to send it. A batch has finished, as for `grid wait`, once only held jobs are left."""
        if notice.sent or notice.topic.kind != "finished":
            return not notice.sent
        return self._queue.counters.clusters.get(int(notice.topic.subject), {}).keys() <= {State.HELD}

    def _is_stale(self, notice: Notice, credentials: set[Topic]) -> bool:
        (kind, subject), clusters = notice.topic, self._queue.counters.clusters
        if kind == "login":  # after a restart a site is `connecting` for a while, which changes nothing
            driver = next((driver for driver in self._manager.sites if driver.name == subject), None)
            return driver is None or driver.condition[0] in ("ready", "set aside")
        if kind == "credential":  # after a restart it may not have been read yet
            lapsed = not notice.sent or self._queue.clock() > notice.time + _REMEMBERED_SECONDS
            return lapsed and notice.topic not in credentials
        if kind == "held":
            _, counts = self._manager.places.breakdown(int(subject)) or (0, {})
            held = int(notice.detail.partition(".")[0])  # the cluster, which may be a node's
            states = {*counts, *clusters.get(held, ())}
            return states.isdisjoint((State.HELD, State.HOLDING))
        return notice.sent and subject not in clusters

    def _configure(self) -> None:
        config = self._manager.config.notify
        others = {WEBHOOK: config.webhook, COMMAND: config.command}
        self.subscribers = (*config.mail, *filter(others.get, others))
        self._arrived()

    def _subscribers_to(self, kind: str) -> tuple[str, ...]:
        kind = "finished" if kind == "removed" else kind
        return self.subscribers if kind in self._manager.config.notify.events else ()

    def _record(self, change: Change) -> None:
        job = change.after
        asks = "JobNotification" in job.own or "jobnotification" in job.cluster.spellings
        if not (asks or self.subscribers) or job.id.is_glidein:
            return
        for kind in _kinds(change):
            whole = self._whole(job.cluster)
            # A DAG answers for how its nodes end.
            for_operator = not job.cluster.remote_user and (whole.id == job.id.cluster or kind == "held")
            recipients = self._subscribers_to(kind) if for_operator else ()
            # A script's mail is its scheduler's to send, and ours only if we can.
            if asks and kind in _wanted(job) and (self._manager.config.notify.can_mail or not script_of(job)):
                recipients += self.addresses_of(job)
            if not recipients:
                continue
            if kind in ("started", "failed", "held"):
                detail = f"{job.id}: {job.text('HoldReason')}" if kind == "held" else str(job.id)
                self._post(recipients, Topic(kind, whole.id), detail)
            if kind in ("finished", "failed", "removed"):  # the first failure is told at once, the rest then
                self._post(recipients, Topic("finished", whole.id))

    def _whole(self, cluster: Cluster) -> Cluster:
        with contextlib.suppress(StorageError):
            return self._queue.store.whole(cluster)
        return cluster

    def _post(self, recipients: tuple[str, ...], topic: Topic, detail: str = "") -> None:
        for recipient in recipients:
            if self._outbox.add(recipient, topic, detail):
                self._arrived()


def _wanted(job: Job) -> tuple[str, ...]:
    return _WANTED.get(job.number("JobNotification"), ())


def _needs_user(job: Job) -> bool:
    """Whether a hold is worth a notice: not the user's own, nor a timed one unless it recurs."""
    passing = "ReleaseAt" in job.own and job.number("NumHolds") <= 3
    return job.number("HoldReasonCode") != HoldCode.USER and not passing


def _kinds(change: Change) -> Iterator[str]:
    before, job, effects = change
    for effect in effects:
        if type(effect) is not Record:
            continue
        if effect.kind == "started" and "JobStartDate" not in before.own:
            yield "started"
        elif effect.kind == "held" and _needs_user(job):
            yield "held"
    if job.state in FINISHED:
        yield from _ENDINGS[job.state]
