"""A helper process: the real Tracker, Submitter and SiteStore, between the manager's pipe and a site."""

import asyncio
import inspect
import json
from types import SimpleNamespace

from backends.backlog.listing import PREFIX, WithBacklog
from backends.batch.submitter import Submitter
from backends.batch.tracker import Tracker
from backends.dialects.slurm import Slurm
from backends.errors import NotSubmitted
from backends.files.store import SiteStore
from gahp.client import HelperDied
from gahp.messages import Code
from gahp.server import Failure
from tests.simulation.cluster import BY_HAND, GRACE
from tests.simulation.loop import alive
from tests.simulation.store import PIECE, home


class _Scheduler(Slurm):
    """Its answers and cancels are objects, and not text."""

    def __init__(self, link):
        super().__init__()
        self._link = link

    def parse_query(self, output):
        return list(self._link.listed)

    def cancel(self, ids):
        return " ".join(["scancel", *ids])


class Link:
    """A `BatchSite` and its `Folder`, over a network that drops, delays and repeats."""

    def __init__(self, world, helper, cluster, generation):
        self.dialect = WithBacklog(_Scheduler(self), "w")
        self.epoch = generation * 1_000_000
        self.last_epoch = self.epoch + 999_999
        self.connection = SimpleNamespace(piece=world.random.choice([1, 2, 32]) * PIECE)
        self.store = SiteStore(self, {}, home()[0], lambda: helper.tracker)
        self.staged = {}
        """The recipes of the attempts that are staged, and not yet handed over."""
        self.cluster = cluster
        self._world = world
        self._helper = helper
        self._staging = set()

    async def run(self, command, data=b"", *, transfer=False):
        def store():
            is_stray = (
                reply.done() or not self._helper.process.alive or self._helper not in self._world.helpers
            )
            if transfer and not self._helper.process.alive:
                self._world.saw("a helper dies during an upload")
            return self.cluster.store.run(command, data, is_stray)

        # Only transfers are ever sent again. Of the rest, an eviction alone relies on that.
        reply = self._ask(store, once=command.startswith("gm_evict"))
        try:
            return await reply
        except Failure:
            if not transfer or self._world.random.random() < 0.3:
                raise
        return await self.run(command, data, transfer=True)

    async def remove(self, paths):
        await self.run(f"gm_remove {' '.join(paths)}")

    async def fence(self):
        self.epoch += 1
        await self._ask(self.cluster.fence, self.epoch)

    async def stage(self, launches):
        self._staging.update(tags := [launch["tag"] for launch in launches])
        failed = await self.store.stage(launches)
        self.staged |= {tag: self.store.recipes(tag) for tag in tags if tag in self._staging - failed.keys()}
        await self._world.pass_time("stage", 3 if self._world.fault("slow staging") else 0.1)
        return failed

    def forget(self, tag):
        self._staging.discard(tag)
        self.staged.pop(tag, None)
        self.store.forget(tag)

    async def submit(self, name, launches):
        recipes = {each["tag"]: self.store.recipes(each["tag"]) for each in launches}
        terms = {each["tag"]: each.get("terms") for each in launches}
        # Nothing between a helper and `sh` repeats a submission, and the promise rests on that.
        return await self._ask(self.cluster.submit, self.epoch, name, recipes, terms, once=True)

    async def reword(self, name, launch):
        return False

    async def survey(self, tags):
        return await self._ask(self.cluster.survey, list(tags))

    async def rename(self, moves):
        return await self._ask(self.cluster.rename, list(moves))

    async def receipts(self, tags):
        return await self._ask(self.cluster.read_receipts, list(tags))

    async def scheduler_logs(self, tags):
        return await self._ask(self.cluster.scheduler_logs, list(tags))

    async def wrapper_logs(self, runs):
        return {}

    async def query(self, ids):
        if any(id.startswith(PREFIX) for id in ids):
            listing, self.listed = await self._ask(self.cluster.query_with_backlog)
        else:
            listing, self.listed = "", await self._ask(self.cluster.query)
        return self.dialect.parse_query(listing)

    async def cancel(self, ids):
        dropped, _, real = self.dialect.cancel(ids).partition("scancel")
        if dropped:
            await self._ask(self.cluster.backlog.drop, dropped)
        ids = real.split()
        foreign = [entry.id for entry in self.listed if entry.origin == BY_HAND and entry.id in ids]
        self._world.promise.require(not foreign, f"the user's own job {foreign} was cancelled")
        await self._ask(self.cluster.cancel, ids)

    async def discard(self, tags):
        await self._ask(self.cluster.discard, list(tags))

    async def outputs(self, tag, run):
        return await self._ask(self.cluster.read_outputs, tag, run)

    def _ask(self, step, *arguments, once=False):
        world, reply = self._world, self._world.loop.create_future()
        if not alive():
            return reply

        def arrive():
            if inspect.iscoroutinefunction(step):
                world.outside.start(step(*arguments)).add_done_callback(lambda task: answer(task.result))
            else:
                answer(lambda: step(*arguments))

        def answer(outcome):
            try:
                result = outcome()
            except (Failure, NotSubmitted) as error:
                result = error
            except asyncio.CancelledError:
                return
            world.step(step.__name__)
            delay = world.delay("slow reply")
            world.outside.later(delay, _settle, reply, _lost() if world.fault("lost reply") else result)

        if world.fault("lost request"):
            world.outside.later(world.delay(), _settle, reply, _lost())
        elif world.fault("late request"):
            world.outside.later(world.delay(), _settle, reply, _lost())
            world.outside.later(world.random.random() * 3 * GRACE, arrive)
        else:
            world.outside.later(world.delay("slow request"), arrive)
            if not once and world.fault("repeated request"):
                world.outside.later(world.random.random() * 3 * GRACE, arrive)
        return reply


class Helper:
    """`gridmanager.sites.helper.Helper` at one end, and `backends.service.Service` at the other."""

    pid = 0

    def __init__(self, world):
        self.process = world.loop.process()
        self._world = world
        self.link = None
        self._calls = {}
        self._sent = self._answered = 0
        """When the last line in each direction arrives. A pipe keeps the order."""

    async def call(self, command, **arguments):
        if not self.process.alive or not alive():
            raise HelperDied
        world, reply = self._world, self._world.loop.create_future()
        self._calls[reply] = None
        self._sent = max(self._sent, world.now + world.delay("slow pipe") / 10)
        line = json.dumps(arguments)
        self.process.at(self._sent, self._receive, command, line, reply)
        if command in ("SUBMIT", "CANCEL") and world.fault("repeated command"):
            self.process.at(self._sent, self._receive, command, line, reply)
        try:
            return await reply
        finally:
            del self._calls[reply]

    async def close(self):
        if alive():
            self.kill()

    def kill(self):
        self.process.kill()
        for reply in self._calls:
            self._world.outside.at(max(self._answered, self._world.now), _settle, reply, HelperDied())

    def _receive(self, command, line, reply):
        self._world.watch(asyncio.create_task(self._serve(command, json.loads(line), reply)))

    async def _serve(self, command, arguments, reply):
        world = self._world
        world.step(f"{command} arrives")
        try:
            result = json.loads(json.dumps(await getattr(self, f"_{command.lower()}")(**arguments)))
        except Failure as failure:
            result = failure
        world.step(f"{command} is answered")
        if self.process.alive:
            self._answered = max(self._answered, world.now + world.delay("slow pipe") / 10)
            world.outside.at(self._answered, _settle, reply, result)

    async def _open(self, site, attempts):
        self.link = Link(self._world, self, self._world.clusters[site["host"]], site["generation"])
        self.tracker = Tracker(self.link, GRACE, attempts)
        self._submitter = Submitter(self.link, self.tracker)
        self._world.watch(asyncio.create_task(self.tracker.run()))

    async def _ping(self):
        pass

    async def _probe(self, thorough, python):
        return {"BatchSystem": "slurm", "IdleCpus": 4, "HasBacklog": bool(self._world.schedule.limits)}

    async def _submit(self, launches, mark):
        await self._submitter.submit(launches)

    async def _cancel(self, tags, gently, fate):
        self.tracker.cancel(tags, gently, fate)

    async def _status(self):
        await self.tracker.changed.wait()
        updates, trouble = self.tracker.take_updates(), self.tracker.trouble
        updates *= 2 if self._world.fault("repeated news") else 1
        report = {"updates": updates, "trouble": trouble and (trouble.code, str(trouble)), "transfers": []}
        learned, self.tracker.nodes_submit = self.tracker.nodes_submit, None
        return report if learned is None else report | {"nodes_submit": learned}

    async def _fetch(self, fetch):
        state_file = await self.tracker.state_file(fetch["tag"])
        if fetch.get("unfinished"):
            return {"large": []}
        if state_file.state != "done":
            raise Failure("the site no longer has the job's results")
        return {"large": [], "of": await self.link.outputs(fetch["tag"], state_file.runs)}

    async def _discard(self, tags):
        await self.tracker.discard(tags)

    async def _sweep(self, budget):
        await self.link.store.sweep(budget)
        return self.link.store.holds


def _lost():
    return Failure("the connection was lost", Code.UNREACHABLE)


def _settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
