"""A model of a site: the queue's folder as agent.sh and wrapper.sh change it, NFS, and a scheduler."""

import asyncio
import itertools
from dataclasses import dataclass, field

from backends.batch.site import FolderScan, SubmitReceipt
from backends.dialects.base import Ending, Entry, Phase
from backends.errors import NotSubmitted
from backends.runner.statefile import StateFile
from gahp.server import Failure
from glidein.status import Cause

GRACE = 4.0
"""The site's setting. NFS never lags for longer."""

BY_HAND = "/home/me/job.sh"
_KILLS = {
    "requeue": ("NODE_FAIL", Ending.EVICTED, ""),
    "eviction": ("PREEMPTED", Ending.EVICTED, "DUE TO PREEMPTION"),
    "time limit": ("TIMEOUT", Ending.TIME_LIMIT, "DUE TO TIME LIMIT"),
    "dead node": ("FAILED", None, ""),
}


@dataclass
class Folder:
    """attempts/TAG"""

    submission: str
    number: int
    count: int
    recipes: list
    terms: dict | None
    state_file: str = "ticket"
    shown: str = "ticket"
    """What the login node sees until `fresh_at`."""
    fresh_at: float = 0
    log: str = ""


@dataclass
class BatchJob:
    id: str
    name: str
    tag: str
    duplicated: bool
    stray: bool
    """It can outlive its attempt unseen: a duplicate, a requeued job, or one whose id never came back."""
    phase: Phase = Phase.PENDING
    state: str = "PENDING"
    ending: Ending | None = None
    listed_until: float = float("inf")
    state_file: str = ""
    """The name that its wrapper last gave the state file."""
    reused: str = ""
    """A field of its claims, once it has gone on from its own attempt."""
    renamed: bool = False
    id_reused: bool = False
    """Once it is no longer listed, a job that the user submitted by hand has its id."""
    task: asyncio.Task | None = field(default=None, repr=False)


class Cluster:
    def __init__(self, world):
        self.world = world
        self.gates = set()
        self.attempts = {}
        self.removed = set()
        self.receipts = {}
        """By submission; None while the submit command runs."""
        self.inbox = {}
        """Each hint, and when the login node can first see it."""
        self.jobs = {}
        self.store = world.schedule.store(world, self)
        self.backlog = world.schedule.backlog(world, self)
        self._numbers = itertools.count(1)
        self._remembers = world.random.choice([0, 1, 300])
        """For how long the scheduler lists a job that has ended."""

    @property
    def leftovers(self):
        """All but a stray that the scheduler has parked, which the manual names as a limit."""
        active = (job for job in self.jobs.values() if job.phase is not Phase.ENDED)
        jobs = (job for job in active if not (job.stray and job.phase is Phase.STUCK))
        return [*self.attempts, *jobs, *self.store.leftovers]

    # What agent.sh does on the login node.

    def fence(self, epoch):
        if any(gate > epoch for gate in self.gates):
            raise Failure("a newer manager uses this queue's folder")
        self.gates = {epoch}

    async def submit(self, epoch, name, recipes, terms):
        world, tags = self.world, list(recipes)
        if epoch not in self.gates:
            world.saw("a late submission meets a closed gate")
            raise NotSubmitted(Cause.UNSENT, "")
        for number, tag in enumerate(tags, 1):
            await world.pass_time("unpack", 0.02)
            if epoch not in self.gates or world.fault("full disk"):
                world.promise.harm(*tags)
                raise NotSubmitted(Cause.SITE_FAULT, "cannot write")
            world.promise.ticket_made(tag)
            self.attempts[tag] = Folder(name, number, len(tags), recipes[tag], terms[tag])
        await world.pass_time("tickets made", 0.02)
        self.receipts[name] = None
        await world.pass_time("submit command", 2 * GRACE if world.fault("slow submit") else 0.1)
        self.backlog.enrol(name, terms)
        if terms[tags[0]] and terms[tags[0]]["waits"]:
            await self.backlog.dispatch()
            output = f"backlog has {name}\n"
        else:
            output = self.sbatch(name, tags)
        await world.pass_time("scheduler answered", 0.1)
        if world.fault("killed submit"):
            raise Failure("cannot submit: status 137")
        self.receipts[name] = output
        return output

    def survey(self, tags):
        hints = {}
        for (tag, state), shows in list(self.inbox.items()):
            if shows <= self.world.now:
                del self.inbox[tag, state]
                hints[tag] = "done" if hints.get(tag) == "done" else state
        return FolderScan({tag: self._look(tag) for tag in [*tags, *hints]}, hints)

    def rename(self, moves):
        for tag, old, new in moves:
            if (folder := self.attempts.get(tag)) and folder.state_file == old:
                self.world.promise.revoked(tag)
                folder.state_file, folder.fresh_at = new, 0
                self.backlog.tell(tag, "gone")
            else:
                self.world.saw("a revocation loses the race")
        return {tag: self._look(tag) for tag, _, _ in moves}

    def read_receipts(self, tags):
        return {
            tag: SubmitReceipt(
                f.submission,
                f.number,
                f.count,
                self.receipts.get(f.submission),
                f.submission in self.receipts,
            )
            for tag in tags
            if (f := self.attempts.get(tag))
        }

    def scheduler_logs(self, tags):
        return {tag: self.attempts[tag].log for tag in tags if tag in self.attempts}

    def read_outputs(self, tag, run):
        if tag not in self.attempts:
            raise Failure("the site no longer has the job's results")
        return tag, run

    def discard(self, tags):
        for tag in tags:
            self.world.promise.sandbox_removed(tag)
            self.attempts.pop(tag, None)
            self.removed.add(tag)

    def _look(self, tag):
        if (folder := self.attempts.get(tag)) is None:
            return StateFile.parse("-")
        if self.world.now >= folder.fresh_at:
            return StateFile.parse(folder.state_file)
        if folder.state_file.startswith("done"):
            self.world.saw("an exit record shows late")
        return StateFile.parse("?" if self.world.fault("no token shows") else folder.shown)

    # The scheduler.

    def query(self):
        if self.world.fault("failed query"):
            raise Failure("cannot ask the scheduler")
        entries = []
        for job in self.jobs.values():
            if self.world.now < job.listed_until:
                name, script = "mine" if job.renamed else job.name, f"/w/submissions/{job.name}/script"
                entries.append(Entry(job.id, name, job.phase, job.state, "", job.ending, script))
            elif job.id_reused:
                entries.append(Entry(job.id, "mine", Phase.RUNNING, "RUNNING", origin=BY_HAND))
        return entries

    async def query_with_backlog(self):
        await self.backlog.dispatch()
        listing = self.backlog.listing()
        await self.world.pass_time("backlog listed", 0.2)
        return listing, self.query()

    def cancel(self, ids):
        if not self.world.fault("failed cancel"):
            for id in ids:
                self.world.outside.later(self.world.random.random(), self._cancel, self.jobs[id])

    def requeue(self, job):
        """Slurm can show a job as ended just before it shows it as pending again."""
        if not self.world.manager.alive:
            self.world.saw("a requeue while the manager is away")
        self.kill(job, "requeue")
        job.stray = True
        self.start(job, self.world.random.choice([0, 1.5]))

    def start(self, job, limbo=0):
        job.task = self.world.outside.start(self._run(job, limbo))

    def kill(self, job, how):
        self.world.promise.harm(job.tag)
        self._kill(job, *_KILLS[how])

    async def wait(self, job, step, most):
        await self.world.pass_time(f"{job.id} {step} ends", most)

    def sbatch(self, name, tags):
        world = self.world
        if world.fault("busy"):
            return "sbatch: error: QOSMaxSubmitJobPerUserLimit"
        if world.fault("refusal"):
            world.promise.harm(*tags)
            return "sbatch: error: invalid partition"
        if world.fault("scheduler down"):
            return "sbatch: error: Unable to contact slurm controller"
        duplicated = world.fault("duplicate")
        for _ in range(1 + duplicated):
            number = next(self._numbers)
            for task, tag in enumerate(tags, 1):
                id = f"{number}_{task}" if len(tags) > 1 else str(number)
                job = self.jobs[id] = BatchJob(id, name, tag, duplicated, stray=duplicated)
                job.renamed, job.id_reused = world.fault("renamed job"), world.fault("reused id")
                self.start(job)
        return "sbatch: error: Socket timed out" if world.fault("accept, then fail") else f"{number}\n"

    async def _run(self, job, limbo):
        world = self.world
        if limbo:
            await world.pass_time("requeue", limbo)
        job.phase, job.state, job.ending, job.listed_until = Phase.PENDING, "PENDING", None, float("inf")
        await self.wait(job, "pending", 20 if world.fault("long wait") else 1)
        if world.fault("vanish"):
            world.promise.harm(job.tag)
            return self._end(job, "FAILED")
        if world.fault("stuck"):
            job.stray = job.stray or job.id not in world.promise.followed(job.tag)
            world.promise.harm(job.tag)
            job.phase, job.state = Phase.STUCK, "Eqw"
            return None
        job.phase, job.state = Phase.RUNNING, "RUNNING"
        for kill in _KILLS:
            if world.fault(kill):
                world.outside.later(world.random.random() * 2, self._strike, job, job.task, kill)
        if world.fault("power cut"):  # by chance alone, a crash and a requeue would seldom meet
            world.strike("manager crash")
            world.outside.later(world.random.random(), self._strike, job, job.task, "requeue")
        return self._end(job, *await self._wrapper(job))

    def _strike(self, job, task, kill):
        if job.task is task and job.phase is Phase.RUNNING:
            if kill == "requeue":
                self.requeue(job)
            else:
                self.kill(job, kill)

    def _cancel(self, job):
        if job.phase is not Phase.ENDED:
            if job.state_file:
                self.world.promise.revoked(job.tag)
            self._kill(job, "CANCELLED", Ending.CANCELLED, "*** JOB 1 CANCELLED AT")

    def _kill(self, job, state, ending, log):
        job.task.cancel()
        if job.state_file.startswith("claim"):
            self.world.promise.program_ended(job.tag, None)
            if ending and self.world.random.random() < 0.5:
                self._advance(job, f"{job.state_file},ended=1,interrupted=TERM")
            if folder := self.attempts.get(job.tag):
                folder.log = log
        self._end(job, state, ending)

    def _end(self, job, state, ending=None):
        job.phase, job.state, job.ending, job.state_file = Phase.ENDED, state, ending, ""
        job.listed_until = self.world.now + self._remembers
        self.world.step(f"{job.id} left as {state}")

    # What wrapper.sh does on a compute node.

    async def _wrapper(self, job):
        await self.world.pass_time("wrapper", 0.05)
        if run := self.claim(job):
            return await self._carry_out(job, run)
        if job.duplicated and job.tag in self.removed:
            self.world.saw("a duplicate starts after clean-up")
        return ("COMPLETED",)

    async def _carry_out(self, job, run):
        world = self.world
        folder = self.attempts.get(job.tag)
        await self._tell(job, "started")
        if (files := self.store.fill(folder.recipes if folder else [])) is None:
            world.saw("a job finds its inputs lost")
            world.promise.sandbox_failed(job.tag)
            self._advance(job, f"done{job.state_file.removeprefix('claim')},ended=1,fault=sandbox")
            await self._tell(job, "stopped")
            return ("COMPLETED",)
        world.promise.program_started(job.tag, run, files)
        if world.promise.is_ahead(job.tag):
            world.saw("a job starts before the manager has seen its parents end")
        if folder and folder.terms and "heritage" in folder.terms and job.state_file == folder.state_file:
            layers = folder.terms["heritage"]["layers"]
            givers = {tag for layer in layers for tags, _ in layer for tag in tags}
            world.promise.require(givers.isdisjoint(self.removed), f"{job.tag} lost its inheritance")
        await self.wait(job, "program", 12 if world.fault("long run") else 2)
        if job.tag in world.promise.stopped and world.random.random() < 0.5:
            await world.loop.create_future()  # so that a stop which never arrives shows as a stall
        starved = world.fault("out of memory")
        result = {"signal": 9} if starved else {"exit_code": world.random.choice([0, run, 100 + run])}
        if (
            not starved
            and (world.schedule.parents or "reuse" in world.faults)
            and world.random.random() < 0.7
        ):
            result = {"exit_code": 0}
        ending = "signal=9" if starved else f"exit={result['exit_code']}"
        recorded = self._advance(job, f"done{job.state_file.removeprefix('claim')},ended=1,{ending}")
        job.state_file = ""
        if starved:
            world.promise.harm(job.tag)
        world.promise.program_ended(job.tag, (run, result) if recorded else None)
        if recorded and result == {"exit_code": 0} and world.fault("reuse") and await self._go_on(job):
            return await self._carry_out(job, 1)
        if recorded:
            await self._tell(job, "ok" if result == {"exit_code": 0} else "failed")
        await world.pass_time("epilogue", 0.5)
        return ("OUT_OF_MEMORY", Ending.MEMORY_LIMIT) if starved else ("COMPLETED",)

    async def _go_on(self, job):
        """Claim a ticket of its array, or one that the backlog gives it."""
        world, array = self.world, job.id.partition("_")[0] + "_"
        self.backlog.tell(job.tag, "ok")
        await world.pass_time("next", 0.05)
        for other in reversed([each for each in self.jobs.values() if each.id.startswith(array)]):
            if self._claim_reusing(job, other.tag):
                world.saw("a batch job takes another task's ticket")
                other.stray = True
                if not world.fault("failed cancel"):
                    world.outside.later(world.random.random() * 3, self._cancel, other)
                return True
        if tag := self.backlog.give(job.name):
            world.saw("a batch job takes an attempt from the backlog")
            await world.pass_time("given", 0.2)
        return tag and self._claim_reusing(job, tag)

    def _claim_reusing(self, job, tag):
        if (folder := self.attempts.get(tag)) is None or folder.state_file != "ticket":
            return False
        job.tag, job.reused = tag, ",reused=1"
        return self.claim(job)

    async def _tell(self, job, event):
        self.backlog.tell(job.tag, event)
        if event == "started" and self.backlog.journal:  # the model's program starts with its claim
            self.world.outside.start(self.backlog.from_node())
        elif self.backlog.journal:
            await self.backlog.from_node()

    def claim(self, job):
        """The number of this start, or 0 if it must leave."""
        job.state_file, run = "ticket", 1
        if (folder := self.attempts.get(job.tag)) and folder.state_file.startswith(f"claim,id={job.id},"):
            job.state_file, run = folder.state_file, StateFile.parse(folder.state_file).runs + 1
        if self._advance(job, f"claim,id={job.id},runs={run},host=node,started=1{job.reused}"):
            return run
        job.state_file = ""
        return 0

    def _advance(self, job, name):
        world, folder = self.world, self.attempts.get(job.tag)
        if folder is None or folder.state_file != job.state_file:
            return False
        if world.now >= folder.fresh_at:
            folder.shown, folder.fresh_at = folder.state_file, world.now + self._lag()
        folder.state_file = job.state_file = name
        if not world.fault("lost hint"):
            self.inbox[job.tag, name.partition(",")[0]] = world.now + self._lag()
        return True

    def _lag(self):
        return self.world.random.uniform(0.3, 0.95) * GRACE if self.world.fault("NFS lag") else 0
