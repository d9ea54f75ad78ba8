"""Adds each run to the usage totals, in the commit that records its end, and so exactly once."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import func, select, text

from glidein.status import printable
from gridmanager.accounting.tables import GLIDEINS, HOUR, MEASURES, usage
from gridmanager.errors import StorageError
from gridmanager.intake.callers import Caller
from gridmanager.jobs import runs
from gridmanager.jobs.events import Record
from gridmanager.jobs.job import JOB_STATUS, Cluster, Job, State
from gridmanager.jobs.placename import is_inner
from gridmanager.jobs.runs import Outcome, Run
from gridmanager.queue.database import Prepared
from gridmanager.queue.queue import Change, Queue

Row = dict[str, Any]

_NOTHING = dict.fromkeys(MEASURES, 0)
_ADD = Prepared(
    text(
        f"INSERT INTO usage VALUES ({', '.join(f':{column.name}' for column in usage.c)}) "
        "ON CONFLICT (hour, batch, site) DO UPDATE SET "
        + ", ".join(f"{name} = usage.{name} + excluded.{name}" for name in MEASURES)
    )
)
_COUNTED = {Outcome.COMPLETED: "completed", Outcome.FAILED: "failed", Outcome.EVICTED: "evictions"}
_MOST_CORES = 1 << 24


class UsageKey(NamedTuple):
    batch: int
    name: str
    owner: str
    remote_user: str | None


class UsageRows:
    """Rows of the usage table, being added up."""

    def __init__(self, begun: Callable[[Row], None] = lambda row: None) -> None:
        self.rows: dict[tuple[int, int, str], Row] = {}
        self._begun = begun

    def row(self, time: float, account: UsageKey, site: str) -> Row:
        key = int(time) // HOUR * HOUR, account.batch, site
        if (row := self.rows.get(key)) is None:
            row = self.rows[key] = {"hour": key[0], "site": site, **account._asdict(), **_NOTHING}
            self._begun(row)
        return row

    def spread(
        self, start: float, seconds: float, account: UsageKey, site: str, rates: Mapping[str, float]
    ) -> None:
        """Give each hour its part of a run. `rates` has what one second adds to each measure."""
        while seconds > 0:
            part, row = min(seconds, HOUR - start % HOUR), self.row(start, account, site)
            for name, rate in rates.items():
                row[name] += part * rate
            start, seconds = (start // HOUR + 1) * HOUR, seconds - part


class UsageRecorder:
    def __init__(self, queue: Queue, is_ours: Callable[[str], bool]) -> None:
        """`is_ours` says whether the glide-in of that name is a batch job, and so is counted itself."""
        self.followers: list[Callable[[Row], None]] = []
        """Each is called with every new row, whose sums go on growing until it is committed."""
        self._queue = queue
        self._is_ours = is_ours
        self._glideins = UsageKey(GLIDEINS, "(glide-ins)", Caller.operator().user, None)
        self._accounts: WeakKeyDictionary[Cluster, UsageKey] = WeakKeyDictionary()
        self._pending, self._commit = UsageRows(self._write), queue.commits
        self._totals: defaultdict[str, Counter[str]] | None = None
        """By site, without the pending rows. They are kept once they have been asked for."""
        queue.recorders.append(self._record)

    def unfinished(self) -> Iterator[Row]:
        """What the runs that are under way have used so far."""
        used, now = UsageRows(), self._queue.clock()
        for site, jobs in self._queue.placed.items():
            for job in () if is_inner(site) else jobs.values():
                if run := runs.unrecorded(job, now):
                    self._add_run(used, job, run)
        return iter(used.rows.values())

    def totals(self) -> Mapping[str, Counter[str]]:
        """For each site, the measures of all the runs that have ended."""
        self._queue.commit()
        self._drop_committed()
        if self._totals is None:
            query = select(usage.c.site, *(func.sum(usage.c[name]) for name in MEASURES))
            rows = self._queue.store.database.rows(query.group_by(usage.c.site))
            self._totals = defaultdict(Counter)
            for site, *sums in rows:
                self._totals[site].update(dict(zip(MEASURES, map(float, sums), strict=True)))
        return self._totals

    def _write(self, row: Row) -> None:
        self._queue.write(_ADD, row)
        for follow in self.followers:
            follow(row)

    def _drop_committed(self) -> None:
        """Forget the committed rows. Until then a row grows, so jobs that end together cost one write."""
        if self._commit != self._queue.commits:
            if self._totals is not None:
                for row in self._pending.rows.values():
                    self._totals[row["site"]].update({name: row[name] for name in MEASURES})
            self._pending.rows.clear()
            self._commit = self._queue.commits

    def _record(self, change: Change) -> None:
        before, after, effects = change
        records = [effect for effect in effects if type(effect) is Record]
        if not records or before.attempt is None or is_inner(before.attempt.site):
            return
        self._drop_committed()
        pending, now, account = self._pending, self._queue.clock(), self._account(after.cluster)
        counted = UsageRows() if after.id.is_glidein else pending  # a glide-in is not counted as a job
        site, has_waited = before.attempt.place.site, JOB_STATUS[before.state] == JOB_STATUS[State.IDLE]
        for record in records:
            time = int(now) - record.delay
            if record.kind == "started":
                row = counted.row(time, account, site)
                row["starts"] += 1
                row["wait_seconds"] += has_waited * max(time - before.number("EnteredCurrentStatus", time), 0)
                has_waited = False
            elif run := runs.ended_by(record.kind, record.data, time):
                self._add_run(pending, before, run)
                if run.outcome in _COUNTED:
                    counted.row(run.end, account, site)[_COUNTED[run.outcome]] += 1

    def _add_run(self, pending: UsageRows, job: Job, run: Run) -> None:
        assert job.attempt
        attempt, start, seconds = job.attempt, run.start, run.seconds
        if seconds <= 0:
            return
        hosts, site = max(job.number("MinHosts"), 1), attempt.place.site
        cores = min(max(job.number("RequestCpus"), 1) * hosts, _MOST_CORES)
        if job.id.is_glidein:
            pending.spread(start, seconds, self._glideins, site, {"glidein_seconds": cores})
            return
        rates = {
            "core_seconds": cores,
            "gpu_seconds": min(max(job.number("RequestGPUs"), 0) * hosts, _MOST_CORES),
            "cpu_seconds": min(run.cpu / seconds, _MOST_CORES),
            "lost_seconds": cores * (run.outcome is Outcome.EVICTED),
        }
        pending.spread(start, seconds, self._account(job.cluster), site, rates)
        if job.parked or (attempt.in_pool and self._is_ours(attempt.place.glidein)):
            pending.spread(start, seconds, self._glideins, site, {"filled_seconds": cores})

    def _account(self, cluster: Cluster) -> UsageKey:
        """A part of another job, such as a DAG's node, is counted under that."""
        if (account := self._accounts.get(cluster)) is None:
            whole = cluster
            with contextlib.suppress(StorageError):
                whole = self._queue.store.whole(cluster)
            # PostgreSQL's text can hold neither a NUL nor half a surrogate pair.
            name = printable(whole.name[:200], "\ufffd")
            owner = whole.remote_user or Caller.operator().user
            account = self._accounts[cluster] = UsageKey(whole.id, name, owner, whole.remote_user)
        return account
