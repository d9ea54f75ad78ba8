"""The page's actions. Each is proposed in words that say what it will touch, and then done at most once.

A browser that has lost the reply asks for the outcome. If the order itself was lost, that withdraws the
proposal, so what the page reports stays true.
"""

from __future__ import annotations

import asyncio
import functools
import os
import secrets
import sys
from collections import Counter, OrderedDict
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Literal

from aiohttp import web

from gridmanager.api.actions import ActionRequest
from gridmanager.api.base import MANAGER, selection
from gridmanager.api.routing import Json, Routes
from gridmanager.errors import UserError, plural
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.reporting import output
from gridmanager.reporting.why import Advice
from gridmanager.web.listing import JobFilter
from gridmanager.web.story import Subject, can_run
from gridmanager.web.verbs import VERBS, Verb

MOST_KEPT = 20
_AT_ONCE = 2000
_NOTHING_DONE = "The manager did not get the order, so nothing was changed."

Work = Callable[[web.Request], Coroutine[Any, Any, str]]
"""It returns what happened, in words."""


class Targets:
    """The jobs that a verb would change."""

    def __init__(self, verb: Verb) -> None:
        self._verb = verb
        self.ids: list[JobId] = []
        self.states = Counter[State]()
        self.others = Counter[State]()
        """Those that were chosen, and that it leaves as they are."""
        self.stops_work = False
        """Some of them run, or may have started since their site was last asked."""
        self._clusters: dict[int, Cluster] = {}

    def add(self, job: Job) -> None:
        if job.state not in self._verb.states:
            self.others[job.state] += 1
            return
        self.ids.append(job.id)
        self.stops_work |= (
            job.attempt is not None and job.state is not State.HELD and bool(self._verb.to_running)
        )
        self._clusters[job.id.cluster] = job.cluster
        self.states[job.state] += "DAGFile" not in job.cluster.attributes

    def __str__(self) -> str:
        roots, first = self._roots(), min(self._clusters)
        if len(roots) > 1 and len(self._clusters) > 1:
            batches = {one.attributes.get("DAGManJobId", id) for id, one in self._clusters.items()}
            if len(batches) > 1:
                return f"{self._jobs()} of {len(batches):,} batches"
            return f"{self._jobs()} of DAG {batches.pop()}"
        name = self._clusters[first].name[:80]
        if "DAGFile" in self._clusters[first].attributes:
            nodes = len(self.ids) - 1
            return f"DAG {first} ({name})" + f" and {plural(nodes, 'job')} of its nodes" * bool(nodes)
        return f"{self._jobs()} of batch {first} ({name})"

    async def perform(self, request: web.Request) -> str:
        """A DAG holds and removes its nodes' jobs in its own way, so they are left to it."""
        verb, changed, notes = self._verb, 0, dict[str, None]()
        ids = list(map(str, self._roots() if verb.to_running else self.ids))
        try:
            for start in range(0, len(ids), _AT_ONCE):
                order = ActionRequest(ids[start : start + _AT_ONCE], reason=f"{verb.done} from the web page")
                reply = await verb.handler(request, order)
                changed += reply["changed"]
                notes |= dict.fromkeys(f"{note}." for note in reply["notes"])
        except UserError as error:
            return f"{verb.done.capitalize()} {changed:,} of {self}, and then: {error}"
        if changed == len(ids):
            return " ".join([f"{verb.done.capitalize()} {self}.", *notes])
        said = f"{verb.done.capitalize()} {changed:,} of {self}. The rest had changed state meanwhile."
        return " ".join([said, *notes])

    def _roots(self) -> list[JobId]:
        """Those that are no part of a DAG which is itself among them."""
        parts = {
            id for id, one in self._clusters.items() if one.attributes.get("DAGManJobId") in self._clusters
        }
        return [id for id in self.ids if id.cluster not in parts]

    def _jobs(self) -> str:
        if len(self.ids) > 3:
            return plural(len(self.ids), "job")
        return f"job{'s' * (len(self.ids) > 1)} {output.some_jobs(sorted(self.ids))}"


class Actions:
    def __init__(self) -> None:
        self._proposed: OrderedDict[str, Work] = OrderedDict()
        self._begun: OrderedDict[str, asyncio.Task[str]] = OrderedDict()
        self.routes = Routes()
        self.routes.add("POST /page/proposals/verb", private=True)(self.propose_verb)
        self.routes.add("POST /page/proposals/advice", private=True)(self.propose_advice)
        self.routes.add("POST /page/actions", private=True)(self.perform)
        self.routes.add("POST /page/outcomes", private=True)(self.outcome)

    async def propose_verb(
        self,
        request: web.Request,
        body: JobFilter,
        *,
        verb: Literal["hold", "release", "remove"],
        ids: Sequence[str] | None = None,
    ) -> Json:
        """For the jobs with these `ids`, or else for those that pass the filter now."""
        targets = Targets(chosen := VERBS[verb])
        if ids is None:
            async for job, passes in body.examine(request, chosen.states):
                if passes:
                    targets.add(job)
        elif ids:
            async for page in selection(request, ids).pages(request.app[MANAGER].queue, set(State)):
                for job in page:
                    targets.add(job)
        others = f"Left as they are: {output.tally(targets.others)}." * bool(targets.others)
        if not targets.ids:
            return {"key": None, "question": f"There is nothing to {verb}. {others}".strip()}
        stops = targets.stops_work
        details = [
            f"Now {output.tally(targets.states)}." * bool(+targets.states),
            others,
            chosen.to_running * stops,
        ]
        asks = len(targets.ids) > 1 or stops or verb == "remove"
        return self._propose(
            targets.perform, verb.capitalize(), f"{verb.capitalize()} {targets}?", details, asks
        )

    async def propose_advice(self, request: web.Request, body: Subject, *, command: str) -> Json:
        """The page can only agree to the manager's advice, so its secret cannot choose what a job runs."""
        story = await body.story(request)
        for advice in story.advice:
            if str(advice) == command and can_run(advice, story.job):
                label, work = advice.kind.label, functools.partial(_run, advice)
                question = f"{label}: {plural(advice.size, 'job')}?"
                return self._propose(work, label, question, [f"This runs `{command}`"], advice.size > 1)
        return {"key": None, "question": "The advice has changed, so nothing was done. Look at it again."}

    async def perform(self, request: web.Request, *, key: str) -> Json:
        if work := self._proposed.pop(key, None):
            _keep(self._begun, key, request.app[MANAGER].tasks.start(work(request)))
        return await self.outcome(request, key=key)

    async def outcome(self, request: web.Request, *, key: str) -> Json:
        """The `text` is null while the action goes on."""
        self._proposed.pop(key, None)
        if (task := self._begun.get(key)) is None:
            return {"text": _NOTHING_DONE}
        await asyncio.wait([task], timeout=2)
        return {"text": task.result() if task.done() else None}

    def _propose(self, work: Work, button: str, question: str, details: list[str], asks: bool) -> Json:
        _keep(self._proposed, key := secrets.token_hex(8), work)
        said = {"question": question, "details": list(filter(None, details)), "button": button}
        return {"key": key, "asks": asks, **said}


def _keep(latest: OrderedDict[str, Any], key: str, value: object) -> None:
    latest[key] = value
    if len(latest) > MOST_KEPT:
        latest.popitem(last=False)


async def _run(advice: Advice, request: web.Request) -> str:
    """The `grid` command itself, so that the button and the pasted line cannot differ."""
    said, environment = list[str](), {name: text for name, text in os.environ.items() if name != "GRID_URL"}
    for arguments in advice.commands():
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "gridmanager", "gridmanager.cli", *arguments),
            env=environment,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        printed, errors = (stream.decode(errors="replace") for stream in await process.communicate())
        said += [
            printed,
            *(line for line in errors.splitlines() if process.returncode or line.startswith("grid: ")),
        ]
        if process.returncode:
            break
    return " ".join(filter(None, map(str.strip, said)))
