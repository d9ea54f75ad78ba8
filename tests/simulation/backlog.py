"""A model of a site's backlog: the journal, and what dispatch.sh does with it on a node or the login node."""

import contextlib
import itertools
from collections import Counter, defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

from backends.dialects.base import Refusal
from backends.dialects.slurm import Slurm
from gridmanager.jobs.events import Unblock
from gridmanager.scheduling.handover import Handover

_OVER = ("ok", "failed", "gone")


@dataclass
class Row:
    submission: str
    number: int
    terms: dict
    state: str
    where: str = "-"


class Backlog:
    def __init__(self, world, cluster):
        self.journal = {}
        self._world, self._cluster = world, cluster
        self._receipts = {}
        self._parts = itertools.count()
        self._is_locked = self._is_wanted = False
        self._nodes_submit = not world.fault("nodes cannot submit")
        self._is_untried = False

    def enrol(self, name, terms):
        for number, (tag, own) in enumerate(terms.items(), 1):
            if own:
                self.journal[tag] = Row(name, number, own, "waiting" if own["waits"] else "sent")
                self._is_untried |= own["untried"]

    def tell(self, tag, event):
        if (row := self.journal.get(tag)) and row.state not in _OVER:
            row.state = event

    def tidy(self):
        self.journal = {tag: row for tag, row in self.journal.items() if tag in self._cluster.attempts}

    def drop(self, command):
        for tag, row in self.journal.items():
            if f"{row.submission}.{row.number}" in command.replace(";", "").split():
                self.tell(tag, "gone")

    def purge(self):
        """The site's cleaner takes the journal, or the folders of attempts in which nothing runs."""
        self._world.promise.harm_all()
        if self._world.random.random() < 0.5:
            return self.journal.clear()
        for tag, row in self.journal.items():
            folder = self._cluster.attempts.get(tag)
            if row.state == "waiting" and folder and folder.state_file == "ticket":
                del self._cluster.attempts[tag]
        return None

    async def from_node(self):
        if self._is_untried:
            self._is_untried = False
            self._cluster.inbox["nodes", "yes" if self._nodes_submit else "no"] = self._world.now
        if self._nodes_submit:
            await self.dispatch(at_home=False)

    async def dispatch(self, at_home=True):
        self._is_wanted = True
        if self._is_locked:
            return
        self._is_locked = True
        try:
            while self._is_wanted:
                self._is_wanted = False
                for name, tags in self._chosen().items():
                    await self._submit(name, tags, at_home)
        finally:
            self._is_locked = False

    def give(self, submission):
        name, tags = next(iter(self._chosen().items()), (None, None))
        if name != submission or self._is_locked:
            return None
        self.journal[tags[0]].state = "sent"
        return tags[0]

    def listing(self):
        lines = []
        for row in self.journal.values():
            if row.state == "waiting" or (row.where != "-" and row.state not in ("ok", "failed")):
                state = (row.state == "waiting" and self.hindrance(row)) or row.state
                lines.append(f"backlog-job {row.submission} {row.number} {state} {row.where}\n")
        said = (
            f"backlog-receipt {name} {part} {text.strip()}\n" for (name, part), text in self._receipts.items()
        )
        return "".join([*lines, *said])

    def hindrance(self, row):
        states = {self.journal[tag].state if tag in self.journal else "" for tag in row.terms["parents"]}
        return "doomed" if "failed" in states else "blocked" * bool(states - {"ok"})

    def _chosen(self):
        used, chosen = Counter(), defaultdict(list)
        for row in self.journal.values():
            for name, amount, _ in row.terms["limits"]:
                used[name] += amount * (row.state == "sent" or (row.state == "started" and name[0] != "i"))
        for tag, row in self.journal.items():
            has_room = all(used[name] + amount <= most for name, amount, most in row.terms["limits"])
            if row.state == "waiting" and has_room and not self.hindrance(row):
                used.update({name: amount for name, amount, _ in row.terms["limits"]})
                chosen[row.submission].append(tag)
        return chosen

    async def _submit(self, name, tags, at_home):
        world = self._world
        await world.pass_time("dispatch", 0.1)
        before, part = set(self._cluster.jobs), f"p{next(self._parts)}"
        said = self._receipts[name, part] = self._cluster.sbatch(name, tags)
        made = [job for id, job in self._cluster.jobs.items() if id not in before]
        for job in made:
            job.stray = True  # until the journal has it
        if not world.manager.alive and made:
            world.saw("the backlog starts a job while the manager is away")
        await world.pass_time("dispatched", 0.1)
        if world.fault("killed dispatch"):
            return
        is_taken = Slurm().parse_submit(said, len(tags))
        if is_taken or (at_home and Slurm().refusal(said) not in (Refusal.BUSY, Refusal.UNSURE)):
            for position, tag in enumerate(tags, 1):
                if (row := self.journal.get(tag)) and row.state == "waiting":
                    row.state, row.where = "sent" if is_taken else "refused", f"{part}:{position}:{len(tags)}"


class NoFiles(Handover):
    """It lets jobs go as the real one does, but gives them no outputs."""

    def __init__(self, world, queue, tasks):
        self.snapshots = SimpleNamespace(
            collector=SimpleNamespace(paused=contextlib.nullcontext), trees=lambda snapshot: {"/project"}
        )
        self.delays, self._ready = {}, {}
        self._world, self._queue, self._snapshots, self._tasks = world, queue, self.snapshots, tasks

    async def so_far(self, jobs, ancestors):
        await self._world.pass_time("a snapshot so far", 0.2)
        return {}

    async def appended_by(self, jobs):
        return {job.id.cluster: set() for job in jobs}

    async def _prepare(self, alike, links):
        await self._world.pass_time("handover", 0.2)
        return {job.id.proc: Unblock({}) for jobs in alike.values() for job in jobs}
