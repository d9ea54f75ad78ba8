"""The manager's figures for Prometheus, and a port on loopback that serves nothing else."""

from __future__ import annotations

import math
import secrets
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from glidein.durable import write_whole
from gridmanager.accounting.recorder import UsageRecorder
from gridmanager.api.loopback import Port
from gridmanager.jobs.job import FINISHED, State
from gridmanager.jobs.placename import PlaceName
from gridmanager.manager import Manager
from gridmanager.queue.store import PUBLISHED

_CONDITIONS = ("ready", "connecting", "unused", "set aside", "unreachable", "needs login", "faulty")
_COUNTERS = {
    "starts": ("starts", "Runs that have started"),
    "completed": ("jobs_completed", "Jobs that succeeded"),
    "failed": ("jobs_failed", "Jobs that failed"),
    "evictions": ("evictions", "Runs that ended with no result"),
    "core_seconds": ("core_seconds", "Cores asked for, times the length of each run that has ended"),
    "gpu_seconds": ("gpu_seconds", "GPUs asked for, times the length of each run that has ended"),
    "cpu_seconds": ("cpu_seconds", "CPU time that finished runs measured"),
    "wait_seconds": ("wait_seconds", "Time for which jobs were idle before they started"),
    "lost_seconds": ("lost_core_seconds", "Core time of the runs that ended with no result"),
    "glidein_seconds": ("glidein_core_seconds", "Core time of the glide-ins that have ended"),
    "filled_seconds": ("glidein_busy_core_seconds", "Core time of the runs that have ended in glide-ins"),
}


class Metrics(Collector):
    """No label names a job, a batch or a user, so the number of series does not grow with the queue."""

    def __init__(self, manager: Manager, recorder: UsageRecorder) -> None:
        self._manager = manager
        self._recorder = recorder
        self._registry = CollectorRegistry(auto_describe=False)
        self._registry.register(self)
        ProcessCollector(registry=self._registry)

    def response(self) -> web.Response:
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=generate_latest(self._registry), headers={"Content-Type": kind})

    def collect(self) -> Iterator[Metric]:
        manager, queue = self._manager, self._manager.queue
        states = {(state,): queue.counters.total[state] for state in State if state not in FINISHED}
        yield _gauge("jobs", "Jobs in the queue", ["state"], states)
        placed = Counter[tuple[str, ...]]()
        for site, counts in (*queue.counters.sites.items(), *queue.counters.parked.items()):
            placed.update({(PlaceName.parse(site).site, state): number for state, number in counts.items()})
        yield _gauge("site_jobs", "Jobs and glide-ins at each site", ["site", "state"], placed)
        conditions = {
            (driver.name, condition): driver.condition[0] == condition
            for driver in manager.sites
            for condition in _CONDITIONS
        }
        yield _gauge("site_condition", "1 for each site's condition", ["site", "condition"], conditions)
        glideins = Counter((one.site, str(one.joined).lower()) for one in manager.pool.registry.live())
        yield _gauge("glideins", "Glide-ins that have not ended", ["site", "joined"], glideins)
        cores = Counter[tuple[str, ...]]()
        for worker in manager.pool.collector.workers.values():
            if worker.sender:
                cores[worker.glidein.site, "free"] += (free := max(worker.free.cpus, 0))
                cores[worker.glidein.site, "busy"] += worker.total.cpus - free
        yield _gauge("pool_cores", "Cores of the connected startds", ["site", "state"], cores)
        ends: dict[tuple[str, ...], float] = {}
        for credential, _ in manager.credential_monitor.watched():
            key = (credential.use.kind,)
            ends[key] = min(ends.get(key, math.inf), credential.reading.expires or 0)
        yield _gauge("credential_expiry_timestamp_seconds", "The first end of one in use", ["kind"], ends)
        yield _gauge("commit_seconds", "What a commit has taken lately", [], {(): queue.commit_seconds})
        yield _gauge("storage_failing", "1 while nothing can be committed", [], {(): bool(queue.failure)})
        if queue.failure:
            return
        if (published := queue.recall(PUBLISHED)) is not None:
            behind = queue.store.last_event() - published
            yield _gauge("unpublished_events", "Events that wait for the message broker", [], {(): behind})
        totals = self._recorder.totals()
        for measure, (name, meaning) in _COUNTERS.items():
            counter = CounterMetricFamily(f"grid_{name}", meaning, labels=["site"])
            for site, sums in totals.items():
                counter.add_metric([site], sums[measure])
            yield counter


async def listen(metrics: Metrics, manager: Manager, port: int) -> Port:
    """Login nodes are shared, so even on loopback a scraper must show the token. Raises OSError."""
    path = manager.home.state / "metrics.token"
    if not path.exists() or not path.read_bytes().strip():
        write_whole(path, secrets.token_urlsafe(32).encode())
    expected = b"Bearer " + path.read_bytes().strip()

    async def answer(request: web.Request) -> web.Response:
        shown = request.headers.get("Authorization", "").encode(errors="replace")
        if not secrets.compare_digest(shown, expected):
            return web.Response(status=401, headers={"WWW-Authenticate": "Bearer"})
        return metrics.response()

    (app := web.Application()).router.add_get("/metrics", answer)
    return await Port.open(app, port)


def _gauge(name: str, meaning: str, labels: Iterable[str], values: Mapping[Any, float]) -> Metric:
    gauge = GaugeMetricFamily(f"grid_{name}", meaning, labels=list(labels))
    for key, value in values.items():
        gauge.add_metric([str(label) for label in key], float(value))
    return gauge
