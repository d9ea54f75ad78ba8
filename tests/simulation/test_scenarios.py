"""Schedules that are steered into one race each. The judge checks them as it does all others."""

import asyncio

import pytest

from backends.dialects.base import Ending, Phase
from gahp.messages import Code
from gahp.server import Failure
from gridmanager.jobs.job import JobId
from gridmanager.scheduling.rebalancing import Rebalancer
from tests.simulation.cluster import GRACE, BatchJob, Cluster
from tests.simulation.promise import Violation
from tests.simulation.store import StoreFolder
from tests.simulation.world import Schedule, World

pytestmark = pytest.mark.parametrize("seed", range(4))


class Gated(Cluster):
    """Its scheduler starts jobs, and its programs end, only when the script says so."""

    def __init__(self, world):
        super().__init__(world)
        self.allowed = set()
        self.may_end = False

    async def wait(self, job, step, most):
        await super().wait(job, step, most)
        if step == "pending":
            await self.world.until(lambda: self.allowed is None or job.id in self.allowed)
        elif step == "program":
            await self.world.until(lambda: self.may_end)


def play(seed, script, jobs=1, **more):
    async def steer(world):
        site = world.clusters["site0"]
        await script(world, site)
        site.allowed, site.may_end = None, True

    return World(Schedule(seed, jobs, script=steer, cluster=Gated, **more)).run()


async def reach(world, *states):
    await world.until(lambda: world.promise.states.get(0) in states)


async def start(world, site):
    site.allowed = None
    await reach(world, "running")


def user(world, action, job=0):
    world.manager.later(0, world.act, action, job)


def test_a_duplicate_that_starts_after_clean_up(seed):
    async def script(world, site):
        site.allowed, site.may_end = {"1"}, True
        await world.until(lambda: site.removed)

    world = play(seed, script, faults={"duplicate": 1})
    assert world.seen["a duplicate starts after clean-up"] == 1
    assert len(world.promise.starts[0]) == 1


def test_the_manager_follows_the_duplicate_that_claims(seed):
    async def script(world, site):
        site.allowed = {"1"}
        await reach(world, "running")
        user(world, "remove")
        await reach(world, "removed")
        assert site.jobs["1"].state == "CANCELLED"

    assert play(seed, script, faults={"duplicate": 1}).promise.stories[0].count("queued") == 2


def test_a_requeue_while_the_manager_is_away(seed):
    async def script(world, site):
        await start(world, site)
        world.stop_manager()
        await asyncio.sleep(1)
        site.requeue(site.jobs["1"])
        site.may_end = True
        await world.until(lambda: site.jobs["1"].state == "COMPLETED")
        world.start_manager()

    world = play(seed, script)
    assert world.promise.stories[0] == ["queued", "started", "evicted", "started", "exited"]
    assert [run for _, run in world.promise.starts[0]] == [1, 2]


def test_an_exit_record_that_shows_late(seed):
    async def script(world, site):
        await start(world, site)
        (folder,) = site.attempts.values()
        folder.shown, folder.fresh_at, site.may_end = folder.state_file, float("inf"), True
        await world.until(lambda: site.jobs["1"].phase is Phase.ENDED)
        world.strike("helper crash")  # the next one asks the scheduler at once
        await asyncio.sleep(0.9 * GRACE)
        assert world.promise.states[0] == "running"
        folder.fresh_at = 0

    world = play(seed, script)
    assert world.seen["an exit record shows late"]
    assert world.promise.stories[0] == ["queued", "started", "exited"]


def test_a_submit_command_that_accepts_and_then_fails(seed):
    world = play(seed, lambda world, site: reach(world, "queued"), jobs=3, faults={"accept, then fail": 1})
    assert len(world.clusters["site0"].jobs) == 3


def test_the_end_of_one_start_is_not_held_against_the_next(seed):
    async def script(world, site):
        await start(world, site)
        site.kill(job := site.jobs["1"], "requeue")
        job.listed_until, rename = float("inf"), site.rename

        async def too_late(moves):
            """The job starts again just before the helper revokes it for having been evicted."""
            world.faults, site.rename = {"failed query": 1}, rename
            site.start(job)
            await world.until(lambda: job.state_file)
            return rename(moves)

        site.rename = too_late
        await world.until(lambda: len(world.promise.starts[0]) == 2)
        await asyncio.sleep(3 * GRACE)
        assert world.promise.states[0] == "running"

    assert [run for _, run in play(seed, script).promise.starts[0]] == [1, 2]


def test_an_edit_spares_a_started_job_whose_token_does_not_show(seed):
    async def script(world, site):
        await reach(world, "queued")
        (folder,) = site.attempts.values()
        folder.fresh_at, site.allowed = float("inf"), None
        await world.until(lambda: world.promise.starts[0])
        world.faults = {"no token shows": 1}
        user(world, "edit")
        world.strike("helper crash")
        await asyncio.sleep(0.9 * GRACE)
        folder.fresh_at = 0
        await reach(world, "running")

    assert len(play(seed, script).promise.starts[0]) == 1


def test_a_removal_is_not_softened_by_an_edit_in_the_same_commit(seed):
    async def script(world, site):
        site.allowed = {"1_1"}
        await reach(world, "running")
        site.attempts[site.jobs["1_2"].tag].fresh_at = float("inf")
        site.allowed = None
        await world.until(lambda: world.promise.starts[1])
        world.faults = {"failed commit": 1}
        for action, job in [("remove", 0), ("edit", 1), ("remove", 1)]:
            user(world, action, job)
        await asyncio.sleep(0.1)
        world.faults, site.attempts[site.jobs["1_2"].tag].fresh_at = {}, 0
        await world.until(lambda: set(world.promise.states.values()) == {"removed"})

    jobs = play(seed, script, jobs=2).clusters["site0"].jobs
    assert [job.state for job in jobs.values()] == ["CANCELLED", "CANCELLED"]


def test_a_hold_that_is_not_committed_stops_nothing(seed):
    def edit_and_hold(world):
        world.act("edit", 0)
        world.faults = {"failed commit": 1}
        world.act("hold", 0)

    async def script(world, site):
        await reach(world, "queued")
        (folder,) = site.attempts.values()
        folder.fresh_at, site.allowed = float("inf"), None
        await world.until(lambda: world.promise.starts[0])
        world.manager.later(0, edit_and_hold, world)
        folder.fresh_at = 0
        await asyncio.sleep(GRACE)
        world.strike("manager crash")

    assert play(seed, script).promise.stories[0] == ["queued", "edited", "recalled", "started", "exited"]


def test_what_is_left_of_two_arrays_is_not_taken_for_one(seed):
    async def script(world, site):
        await world.until(lambda: site.receipts)
        world.stop_manager()
        await world.until(lambda: site.jobs)
        for id in ("1_1", "2_1"):
            site.jobs[id].task.cancel()
            site.jobs[id].phase, site.jobs[id].listed_until = Phase.ENDED, 0
        site.allowed = {"1_2"}
        await world.until(lambda: world.promise.starts[1])
        world.faults = {}
        world.start_manager()
        await reach(world, "queued")
        user(world, "remove")
        await reach(world, "removed")
        assert site.jobs["1_2"].phase is Phase.RUNNING

    play(seed, script, jobs=2, faults={"duplicate": 1, "killed submit": 1})


@pytest.mark.parametrize(("ending", "holds"), [(None, 1), (Ending.MEMORY_LIMIT, 1), (Ending.EVICTED, 0)])
def test_a_parked_job_is_held_unless_its_node_was_at_fault(seed, ending, holds):
    async def script(world, site):
        await reach(world, "queued")
        job = site.jobs["1"]
        job.task.cancel()
        job.phase, job.ending = Phase.STUCK, ending
        world.promise.harm(job.tag)
        await world.until(lambda: site.removed)
        reason = world.queue.get(JobId(1, 0)).text("HoldReason")
        assert ("memory limit" in reason) == (ending is Ending.MEMORY_LIMIT)

    assert play(seed, script).promise.stories[0].count("held") == holds


def test_a_forgotten_job_is_stopped_when_the_scheduler_returns(seed):
    async def script(world, site):
        await start(world, site)
        world.faults = {"failed cancel": 1, "failed query": 1}
        user(world, "forget")
        await asyncio.sleep(60)
        world.faults = {}
        await world.until(lambda: site.removed)

    assert play(seed, script).clusters["site0"].jobs["1"].state == "CANCELLED"


def test_a_forgotten_job_that_cannot_be_cancelled_does_not_stop_the_tidying(seed):
    async def script(world, site):
        await start(world, site)
        world.faults = {"failed cancel": 1}
        user(world, "forget")
        await world.until(lambda: site.removed)
        assert site.jobs["1"].phase is Phase.RUNNING
        world.faults = {}
        site.cancel(["1"])

    play(seed, script)


@pytest.mark.parametrize("strike", [None, "helper crash"])
@pytest.mark.parametrize("ending", ["removed", "running"])
def test_an_id_that_the_scheduler_forgot_and_gave_to_another_job(seed, strike, ending):
    async def script(world, site):
        await reach(world, "queued")
        site.jobs["1"].task.cancel()
        world.promise.harm(site.jobs["1"].tag)
        other = site.jobs["1"] = BatchJob("1", "g0123456789ab", "other", False, False, Phase.RUNNING)
        other.task, site.allowed = world.loop.create_future(), None
        if strike:
            world.strike(strike)
        if ending == "removed":
            user(world, "remove")
        await reach(world, ending)
        await asyncio.sleep(GRACE)
        assert site.jobs.pop("1").phase is Phase.RUNNING

    play(seed, script)


def test_a_pause_that_ends_while_the_broker_is_at_work(seed, monkeypatch):
    rebalancers = []  # which runs at the end of each pass
    monkeypatch.setattr(Rebalancer, "run", lambda rebalancer: rebalancers.append(rebalancer))

    async def script(world, site):
        await world.until(lambda: rebalancers)
        ends = world.sites.named("site0").throttle.until = world.now + 100
        world.faults = {"busy": 1}
        await asyncio.sleep(50)  # until nothing else is left to wake it
        world.faults = {}
        rebalancers[0].run = lambda: setattr(world.loop, "now", max(world.now, ends + 1))
        assert world.promise.states[0] == "idle"
        world.manager.later(0, rebalancers[0]._places.changed.set)
        await start(world, site)

    play(seed, script)


class SlowEviction(StoreFolder):
    """The first eviction hangs on its way, and its helper gives up on it."""

    late = None

    def gm_evict(self, *request):
        if self.late is None:
            self.late = request
            raise Failure("the connection was lost", Code.UNREACHABLE)
        return super().gm_evict(*request)


class NoGate(SlowEviction):
    def is_overtaken(self, epoch):
        return False


def test_an_eviction_that_lands_after_a_job_has_come_to_need_the_entry(seed):
    async def script(world, site):
        site.allowed, site.may_end = {"1"}, True
        await world.until(lambda: site.store.late)
        user(world, "retry")
        await world.until(lambda: site.attempts)
        site.store.gm_evict(*site.store.late)

    assert play(seed, script, inputs=True, store=SlowEviction).seen["a late eviction meets a later gate"]
    with pytest.raises(Violation, match="which is needed"):
        play(seed, script, inputs=True, store=NoGate)
