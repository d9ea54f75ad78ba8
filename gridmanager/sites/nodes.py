"""Turns a job's requirements into the nodes that a site's scheduler may give it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from classads import ClassAd
from gridmanager.config.sites import SiteConfig
from gridmanager.jobs import matching
from gridmanager.jobs.job import Job
from gridmanager.jobs.matching import ANY_NODE, Clause

LIVE = frozenset({"state", "idlejobs", "runningjobs"})
"""What `Driver.live_ad` adds. A match that reads any of it cannot be kept."""
_SIZES = ("Cpus", "Memory", "GPUs")
_OF_A_NODE = frozenset({"machine", *map(str.lower, _SIZES)})
_MOST_REMEMBERED = 10_000


class NodeChoice(NamedTuple):
    only: Sequence[str] = ()
    avoid: Sequence[str] = ()
    obstacle: str = ""
    """Why the site cannot run the job on a node that suits it."""


class SiteNodes:
    """The nodes that one probe of a site has listed. A gateway or a plain host lists none."""

    def __init__(self, facts: Mapping[str, Any], config: SiteConfig, ad: ClassAd) -> None:
        own = set(map(str.lower, config.attributes))
        self._groups = [
            (
                ClassAd(
                    {name: group[name] for name in _SIZES if name in group and name.lower() not in own}, ad
                ),
                group["Names"].split(","),
            )
            for group in (() if config.gateway or "machine" in own else facts.get("NodeGroups", ()))
        ]
        self._spellings = {name.lower(): name for name in config.attributes}
        self._batch = facts.get("BatchSystem")
        self._queues = facts.get("Queues")
        self._usual_queue = config.queue
        self._choices: dict[int, NodeChoice] = {}

    def decides(self, clause: Clause) -> bool:
        """Whether `choose` answers for this clause. The others are judged by the site's ad."""
        return bool(self._groups and clause.reads & _OF_A_NODE) and clause.reads.isdisjoint(LIVE)

    def choose(self, job: Job, autocluster: int) -> NodeChoice:
        if autocluster not in self._choices:
            if len(self._choices) > _MOST_REMEMBERED:
                self._choices.clear()
            clauses = list(filter(self.decides, matching.clauses(job)))
            self._choices[autocluster] = self._choose(job, clauses) if clauses else NodeChoice()
        return self._choices[autocluster]

    def restrict(self, job: Job, choice: NodeChoice, request: dict[str, Any]) -> None:
        """Add the job's nodes and custom resources to the request of its launch. Raises ValueError."""
        if choice.obstacle:  # the site has changed since the match
            raise ValueError(choice.obstacle)
        if choice.only:
            request["only"] = [name for name in choice.only if name not in request["avoid"]] or list(
                choice.only
            )
            request["avoid"] = []
        request["avoid"] = list(dict.fromkeys([*request["avoid"], *choice.avoid]))
        if wanted := matching.custom_requests(job):
            request["resources"] = [f"{self._spellings.get(n.lower(), n)}={c}" for n, c in wanted.items()]

    def _choose(self, job: Job, clauses: list[Clause]) -> NodeChoice:
        def suits(name: str, ad: ClassAd) -> bool:
            return all(clause.holds_on(name, ad) for clause in clauses)

        wanted = " && ".join(str(clause.expression) for clause in clauses)
        roomy = [group for group in self._groups if _fits(job, group[0])] or self._groups
        if all(clause.holds(ad) for ad, _ in roomy for clause in clauses):
            return NodeChoice()
        queues = set(filter(None, (job.text("BatchQueue") or self._usual_queue or "").split(",")))
        if self._batch == "slurm" and (hidden := queues.difference(self._queues or ())):
            return NodeChoice(obstacle=f"it needs {wanted}, and the nodes of {min(hidden)} are not listed")
        verdicts = dict(_verdicts(roomy, clauses))
        good, bad = ([name for name, holds in verdicts.items() if holds is side] for side in (True, False))
        if len(good) < (count := max(int(job.number("MinHosts")), 1)):
            few = f"only {len(good)}" if good else "none"
            return NodeChoice(obstacle=f"its requirement {wanted} holds on {few} of the site's nodes")
        if self._batch == "condor":  # its machines come and go
            bad += (name for clause in clauses for name in clause.hosts if not suits(name, roomy[0][0]))
        if self._batch == "pbs" and bad:
            obstacle = f"it needs {wanted}, and PBS can be given a job's exact nodes, but no choice of nodes"
            return NodeChoice(only=good) if len(good) == count else NodeChoice(obstacle=obstacle)
        # That decides for the nodes that are added later.
        is_open = any(suits(ANY_NODE, ad) for ad, _ in roomy)
        return (
            NodeChoice(avoid=list(dict.fromkeys(bad)))
            if is_open or self._batch == "pbs"
            else NodeChoice(only=good)
        )


def _verdicts(groups: list[tuple[ClassAd, list[str]]], clauses: list[Clause]) -> Iterator[tuple[str, bool]]:
    by_name = any("machine" in clause.reads for clause in clauses)
    for ad, names in groups:
        alike = not by_name and all(clause.holds(ad) for clause in clauses)
        for name in names:
            yield name, all(clause.holds_on(name, ad) for clause in clauses) if by_name else alike


def _fits(job: Job, node: ClassAd) -> bool:
    sizes = ((name, node.evaluate(name)) for name in _SIZES)
    return all(job.number(f"Request{name}") <= most for name, most in sizes if isinstance(most, int | float))
