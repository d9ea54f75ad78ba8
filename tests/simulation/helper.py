"""A helper process: the real Tracker and Submitter, between a pipe to the manager and a link to the site."""

import asyncio
import inspect
import json

from backends.batch.submitter import Submitter
from backends.batch.tracker import Tracker
from backends.dialects.slurm import Slurm
from backends.errors import NotSubmitted
from gahp.client import HelperDied
from gahp.messages import Code
from gahp.server import Failure
from tests.simulation.cluster import GRACE
from tests.simulation.loop import alive


class Link:
    """`backends.site.Site`, over a network that drops, delays and repeats."""

    def __init__(self, world, cluster, generation):
        self.dialect = Slurm()
        self._world = world
        self._cluster = cluster
        self._epoch = generation * 1_000_000

    async def fence(self):
        self._epoch += 1
        await self._ask(self._cluster.fence, self._epoch)

    async def stage(self, launches):
        await self._world.pass_time("stage", 3 if self._world.fault("slow staging") else 0.1)
        return {}

    def forget(self, tag):
        pass

    async def submit(self, name, launches):
        return await self._ask(self._cluster.submit, self._epoch, name, [each["tag"] for each in launches])

    async def survey(self, tags):
        return await self._ask(self._cluster.survey, list(tags))

    async def rename(self, moves):
        return await self._ask(self._cluster.rename, list(moves))

    async def receipts(self, tags):
        return await self._ask(self._cluster.read_receipts, list(tags))

    async def scheduler_logs(self, tags):
        return await self._ask(self._cluster.scheduler_logs, list(tags))

    async def wrapper_logs(self, runs):
        return {}

    async def query(self, ids):
        return await self._ask(self._cluster.query)

    async def cancel(self, ids):
        await self._ask(self._cluster.cancel, list(ids))

    async def discard(self, tags):
        await self._ask(self._cluster.discard, list(tags))

    async def outputs(self, tag, run):
        return await self._ask(self._cluster.read_outputs, tag, run)

    def _ask(self, step, *arguments):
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
            # Nothing between a helper and `sh` repeats a submission, and the promise rests on that.
            if step != self._cluster.submit and world.fault("repeated request"):
                world.outside.later(world.random.random() * 3 * GRACE, arrive)
        return reply


class Helper:
    """`gridmanager.sites.helper.Helper` at one end, and `backends.service.Service` at the other."""

    pid = 0

    def __init__(self, world):
        self.process = world.loop.process()
        self._world = world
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
        self._link = Link(self._world, self._world.clusters[site["host"]], site["generation"])
        self._tracker = Tracker(self._link, GRACE, attempts)
        self._submitter = Submitter(self._link, self._tracker)
        self._world.watch(asyncio.create_task(self._tracker.run()))

    async def _probe(self, thorough, python):
        return {"BatchSystem": "slurm", "IdleCpus": 4}

    async def _submit(self, launches):
        await self._submitter.submit(launches)

    async def _cancel(self, tags, gently, fate):
        self._tracker.cancel(tags, gently, fate)

    async def _status(self):
        await self._tracker.changed.wait()
        updates, trouble = self._tracker.take_updates(), self._tracker.trouble
        updates *= 2 if self._world.fault("repeated news") else 1
        return {"updates": updates, "trouble": trouble and (trouble.code, str(trouble)), "transfers": []}

    async def _fetch(self, fetch):
        state_file = await self._tracker.state_file(fetch["tag"])
        if state_file.state != "done":
            raise Failure("the site no longer has the job's results")
        return {"large": [], "of": await self._link.outputs(fetch["tag"], state_file.runs)}

    async def _discard(self, tags):
        await self._tracker.discard(tags)

    async def _sweep(self, linger):
        pass


def _lost():
    return Failure("the connection was lost", Code.UNREACHABLE)


def _settle(future, outcome):
    if not future.done():
        (future.set_exception if isinstance(outcome, Exception) else future.set_result)(outcome)
