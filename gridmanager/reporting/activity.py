"""What `grid why` says of a running job's work."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import Iterator

from gahp.server import Failure
from glidein.status import printable
from gridmanager.jobs import activity, launch
from gridmanager.jobs.job import Job, State
from gridmanager.manager import Manager
from gridmanager.reporting import output
from gridmanager.reporting.why.finding import Finding
from gridmanager.sandbox.activity import LONGEST_PAUSE, is_measured

_PATIENCE = 5
_TAIL_BYTES, _LONGEST_LINE = 2000, 200


async def findings(manager: Manager, job: Job) -> list[Finding]:
    """From a fresh measurement. There is none in a job's first seconds, or from a gateway."""
    if job.state is not State.RUNNING or not is_measured(job):
        return []
    if not (usage := (await manager.activity.refresh([job], _PATIENCE)).get(job.id)):
        return []
    return list(described(job, usage, await _tail(manager, job, usage), manager.queue.clock()))


def described(job: Job, usage: activity.Usage, tail: bytes, now: float) -> Iterator[Finding]:
    """`tail` is the end of the stream that it wrote last."""
    age, quiet = max(now - usage["at"], 0), output.span(usage["quiet"])
    if age > LONGEST_PAUSE:
        yield Finding(f"By its node's clock, it was last measured {output.span(age)} ago.")
    memory = f"Its memory has peaked at {usage['memory']:,.0f} MiB." if usage.get("memory") else ""
    if not activity.is_seen_whole(job, usage):
        yield Finding("Its CPU use is not known, since a launcher or other nodes run its processes.")
    else:
        asked, mean = job.number("RequestCpus") or 1, usage["cpu"] / usage["age"]
        cores = f"{usage['cores']:.2f} of its {output.plural(round(asked), 'core')}"
        yield Finding(f"It uses {cores}, and {mean:.2f} on average. {memory}".rstrip())
        nothing = f"it has used no CPU to speak of, moved no data and written no output for {quiet}"
        if usage["quiet"] >= activity.HANG_SECONDS:
            yield Finding(f"It seems to hang: {nothing}. `grid shell {job.id}` may show why.")
        elif usage["quiet"]:
            yield Finding(f"It waits for something: {nothing}.")
    if stream := activity.latest_stream(usage):
        has_grown = len(tail) > min(usage[stream], _TAIL_BYTES)
        when = "just now" if has_grown else f"{output.span(usage[f'{stream}_age'] + age)} ago"
        lines = re.findall(r"[^\r\n]*\S", tail[-_TAIL_BYTES:].decode(errors="replace"))
        said = f": {printable(lines[-1].strip()[-_LONGEST_LINE:])}" if lines else "."
        yield Finding(f"It last wrote to its {stream} {when}{said}")
    elif launch.stream_destination(job, "Out") or launch.stream_destination(job, "Err"):
        yield Finding("It has written no output yet, or its program buffers that.")


async def _tail(manager: Manager, job: Job, usage: activity.Usage) -> bytes:
    if stream := activity.latest_stream(usage):
        with contextlib.suppress(Failure, TimeoutError):
            async with asyncio.timeout(_PATIENCE):
                return await manager.places.peek(job, stream, max(int(usage[stream]) - _TAIL_BYTES, 0)) or b""
    return b""
