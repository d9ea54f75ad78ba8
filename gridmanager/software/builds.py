"""One environment at one site: whether it is there, who is building it, and who waits.

A build is the `software` step of the first job that needs it. So it runs on a node, with that job's queue,
account and modules, and takes no slot that the waiting jobs hold. They go once that job has started.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field

from gridmanager.jobs.job import Job


def lane_of(job: Job) -> Hashable:
    """A job waits only for a build that is likely to start as soon as it would itself."""
    assert job.attempt
    return (
        job.attempt.in_pool,
        job.text("BatchQueue"),
        job.number("RequestGPUs") > 0,
        job.number("MinHosts") > 1,
    )


@dataclass(eq=False)
class Build:
    key: str
    site: str
    file: str = ""
    """That of the first job to need it."""
    store: str = ""
    """The path of the site's store, if its nodes can read one."""
    seen: float | None = None
    """When it was last known to be there."""
    was_missed: bool = False
    """A job did not find it, whatever else says that it is there."""
    builders: dict[Hashable, str] = field(default_factory=dict)
    """The tag of the attempt that builds it, by lane."""
    waiting: set[str] = field(default_factory=set)
    progress: str = ""
    """What is being done for it before its builder is sent."""
    kit: str = ""
    """The key of the kit that it is made from."""
    failure: str = ""
    failed_up_to: int = 0
    """The last cluster at the time of the failure. A later one tries again."""
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held while one job looks whether it is there."""
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def dismiss(self, tag: str) -> None:
        """That attempt builds it no longer, so those that wait must look again."""
        self.builders = {lane: builder for lane, builder in self.builders.items() if builder != tag}
        self.changed.set()
        self.changed = asyncio.Event()
