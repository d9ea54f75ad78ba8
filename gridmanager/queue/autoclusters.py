"""Jobs of one autocluster look alike to every site and slot, so one match serves them all."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import classads
from gridmanager.attributes import GLIDEIN_PLAN
from gridmanager.jobs.dependency import WAITING
from gridmanager.jobs.intermediates import AWAITS
from gridmanager.jobs.job import FOR_SITES, Attributes, Cluster, Job

_PER_BATCH = frozenset({"jobmaterializemaxidle", "jobmaterializelimit"})
"""A batch that has reached such a limit must not keep another's jobs waiting behind its own."""
_ALWAYS = (
    *("x509userproxy", "ScitokensFile"),
    *("Cmd", "Owner", "JobUniverse", "GridSite", "Requirements", "Rank", "ConcurrencyLimits", "MinHosts"),
    *("RequestCpus", "RequestMemory", "RequestDisk", "RequestGPUs"),
    *("BatchQueue", "BatchProject", "BatchRuntime", "GridUser", "HookKeyword", WAITING, AWAITS, FOR_SITES),
    GLIDEIN_PLAN,
)


class Measure(NamedTuple):
    autocluster: int
    """Negative for a job that waits for another job. No place looks at those."""
    names: frozenset[str]
    """The attributes that went into it, given or not, in lower case."""


class Autoclusters:
    def __init__(self, asked_about: Iterable[str] = ()) -> None:
        self.asked_about = frozenset({*asked_about, *map(str.lower, _ALWAYS)})
        """The attributes, in lower case, that placement reads. What they refer to counts as well."""
        self._shared: WeakKeyDictionary[Cluster, Measure] = WeakKeyDictionary()

    def of(self, job: Job) -> int:
        autocluster, names = self.shared(job.cluster)
        if "procid" not in names and names.isdisjoint(map(str.lower, job.own)):
            return autocluster
        return self._measure(job.cluster.attributes, job.own, {"ProcId": job.id.proc}).autocluster

    def shared(self, cluster: Cluster) -> Measure:
        """That of the jobs that differ from their cluster in none of its names."""
        if (measure := self._shared.get(cluster)) is None:
            measure = self._shared[cluster] = self._measure(cluster.attributes)
        return measure

    def _measure(self, *layers: Attributes) -> Measure:
        values = {name.lower(): value for layer in layers for name, value in layer.items()}
        names, waiting = set(self.asked_about), list(self.asked_about)
        given = []
        while waiting:
            if (value := values.get(name := waiting.pop())) is not None:
                given.append((name, (value, values.get("clusterid")) if name in _PER_BATCH else value))
                if isinstance(value, str | list | dict):
                    found = _in_text(value) if isinstance(value, str) else _references({name: value})
                    waiting += found - names
                    names |= found
        digest = hashlib.blake2b(ascii(sorted(given)).encode(), digest_size=7).digest()
        number = int.from_bytes(digest)
        waits = values.get(WAITING.lower()) or values.get(AWAITS.lower())
        return Measure(~number if waits else number, _interned(frozenset(names)))


def _references(ad: Mapping[str, Any]) -> frozenset[str]:
    expression = classads.ClassAd.from_json(ad).lookup(next(iter(ad)))
    return frozenset(() if expression is None else expression.references())


@lru_cache(maxsize=1024)
def _in_text(value: str) -> frozenset[str]:
    return _references({"value": value})


@lru_cache(maxsize=256)
def _interned(names: frozenset[str]) -> frozenset[str]:
    return names
