"""The glide-ins that may join the pool. A record is committed before its secret is given out."""

from __future__ import annotations

import secrets
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Literal

from gridmanager.jobs.job import Job, JobId
from gridmanager.queue.queue import Queue

_PREFIX = "glidein/"


@dataclass(frozen=True)
class Spec:
    """What a glide-in asks of its site, for each node, and how it behaves."""

    cpus: int | None = None
    memory_mb: int | None = None
    gpus: int = 0
    nodes: int = 1
    seconds: int | None = None
    queue: str | None = None
    link: str = "tunnel"
    idle: float | None = None
    """It leaves after this many seconds with no work."""
    lease: float | None = None
    """Its jobs stop after this many seconds with no word from the manager."""

    def has_time_for(self, seconds: float) -> bool:
        """A startd keeps the end of its time for saving results, and takes a moment to start."""
        return not self.seconds or seconds < max(0.75 * self.seconds, self.seconds - 60)


@dataclass(eq=False)
class Glidein:
    name: str
    site: str
    kind: Literal["batch", "local", "invited"]
    """A batch job at a site; this computer's startd; or any number of computers that were given one file."""
    spec: Spec
    created: float
    salt: str = field(default_factory=lambda: secrets.token_hex(8))
    number: int = 0
    """Of a batch glide-in."""
    auto: bool = False
    plan: str = ""
    """The name of the plan that started it, if that has one."""
    trusted: bool = False
    """Of an invitation. A site has its own setting."""
    process: tuple[int, ...] | None = None
    """It begins with the pid of the local startd."""
    host: str = ""
    """The computer of the local startd, which a standby manager may not share."""
    joined: bool = False
    draining: bool = False
    """It gets no more work, and ends with its last job."""
    owners: list[str | None] = field(default_factory=list)
    """A batch glide-in serves only the owner of its first job, who is noted here. None is the operator."""
    ended: float | None = None
    """From then on its secret is refused. The record stays until all its attempts are accounted for."""

    def serves(self, remote_user: str | None) -> bool:
        return not self.owners or remote_user in self.owners

    @property
    def job(self) -> JobId:
        return JobId.of_glidein(self.number)

    @property
    def cores(self) -> int:
        return (self.spec.cpus or 1) * self.spec.nodes


class GlideinRegistry:
    """A large pool has thousands, so no change to one touches the others."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        stored = (
            Glidein(**one | {"spec": Spec(**one["spec"])}) for one in queue.store.settings(_PREFIX).values()
        )
        self._all = {one.name: one for one in sorted(stored, key=lambda one: (one.created, one.number))}
        self._sites: defaultdict[str, dict[str, Glidein]] = defaultdict(dict)
        self._specs: dict[str, set[tuple[Spec, tuple[str | None, ...]]]] = {}
        for glidein in self._all.values():
            self._sites[glidein.site][glidein.name] = glidein

    def __iter__(self) -> Iterator[Glidein]:
        return iter(list(self._all.values()))

    def get(self, name: str) -> Glidein | None:
        return self._all.get(name)

    def live(self, site: str | None = None) -> list[Glidein]:
        chosen = self._all if site is None else self._sites.get(site, {})
        return [one for one in chosen.values() if one.ended is None]

    def specs(self, site: str, job: Job | None = None) -> set[Spec]:
        """Of the site's live glide-ins: all, or those that serve this job's owner."""
        if site not in self._specs:
            self._specs[site] = {(one.spec, tuple(one.owners)) for one in self.live(site)}
        return {
            spec
            for spec, owners in self._specs[site]
            if job is None or not owners or job.cluster.remote_user in owners
        }

    def save(self, glidein: Glidein) -> None:
        self._all[glidein.name] = self._sites[glidein.site][glidein.name] = glidein
        self._specs.pop(glidein.site, None)
        self._queue.remember(_PREFIX + glidein.name, asdict(glidein))

    def delete(self, glidein: Glidein) -> None:
        self._all.pop(glidein.name, None)
        self._sites[glidein.site].pop(glidein.name, None)
        self._specs.pop(glidein.site, None)
        self._queue.remember(_PREFIX + glidein.name, None)
