"""The quick share of the schedules, and proof that the judge notices a broken protocol."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from tests.simulation.backlog import Backlog
from tests.simulation.cluster import Cluster
from tests.simulation.promise import Violation
from tests.simulation.store import StoreFolder
from tests.simulation.world import ACTIONS, BACKLOG_FAULTS, CRASHES, FAULTS, Schedule, World

RACES = [
    "a requeue while the manager is away",
    "an exit record shows late",
    "a late submission meets a closed gate",
    "a revocation loses the race",
    "a helper dies during an upload",
    "a sweep evicts an entry",
    "a sandbox is made from several packs",
    "a job finds its inputs lost",
    "a batch job takes another task's ticket",
    "the backlog starts a job while the manager is away",
    "a job starts before the manager has seen its parents end",
]


def run(schedule):
    try:
        return World(schedule).run()
    except Exception as error:
        error.add_note(f"in {schedule}")
        raise


def test_random_schedules_keep_the_promise_and_meet_every_fault():
    unmet = {*FAULTS, *BACKLOG_FAULTS, *RACES}
    for seed in range(2000):
        unmet -= run(Schedule.random(seed)).seen.keys()
        if seed >= 200 and not unmet:
            break
    assert not unmet


@pytest.mark.parametrize(
    ("race", "settings"),
    [
        ("a duplicate starts after clean-up", {"faults": {"duplicate": 1, "long wait": 0.5}}),
        (
            "a batch job takes an attempt from the backlog",
            {"faults": {"reuse": 1, "requeue": 0.2, "hold": 0.01}, "jobs": 5, "limits": {"max_jobs": 1}},
        ),
        (
            "work is taken back for another site",
            {"faults": {"long wait": 0.3}, "jobs": 8, "sites": 2, "limits": {"max_idle": 1}},
        ),
    ],
)
def test_a_race_that_chance_seldom_brings(race, settings):
    assert any(race in run(Schedule(seed, seconds=30, **settings)).seen for seed in range(30))


@pytest.mark.parametrize(
    ("seed", "faults"),
    [
        pytest.param(2485, {"paused helper"}, id="an old helper ends an upload that was swept in part"),
        pytest.param(2572, {"lost request", "helper crash"}, id="a helper dies as a probe falls due"),
        pytest.param(1066, {"reuse", "NFS lag"}, id="a batch job is requeued after its first attempt's end"),
        pytest.param(1659, {"paused helper"}, id="a job that went ahead starts as it is taken back"),
    ],
)
def test_a_rare_race(seed, faults):
    assert faults <= run(Schedule.random(seed)).seen.keys()


@pytest.mark.parametrize(
    "strike", [*CRASHES, *(name for name in ACTIONS if name not in ("release", "retry"))]
)
def test_a_strike_at_every_step_of_a_job(strike):
    base = Schedule(seed=1, seconds=8)
    calm = run(base)
    assert calm.promise.stories[0] == ["queued", "started", "exited"]
    for step in range(len(calm.steps)):
        assert run(replace(base, strike=(step, strike))).seen["strike"]


@pytest.mark.parametrize("crash", CRASHES)
def test_a_crash_at_every_step_of_a_doubtful_array(crash):
    base = Schedule(seed=2, jobs=2, seconds=8, faults={"accept, then fail": 1, "duplicate": 1, "NFS lag": 1})
    for step in range(len(run(base).steps)):
        world = run(replace(base, strike=(step, crash)))
        assert [len(starts) for starts in world.promise.starts.values()] == [1, 1]


class NoTicket(Cluster):
    def claim(self, job):
        """The wrapper goes on whether or not it won the rename."""
        return super().claim(job) or 1


class NoFence(Cluster):
    def fence(self, epoch):
        self.gates.add(epoch)


class IdsAlone(Cluster):
    def query(self):
        return [replace(entry, name=self.jobs[entry.id].name) for entry in super().query()]


class NoChecksum(StoreFolder):
    def is_whole(self, name):
        return True


class NoNeeds(StoreFolder):
    def needs(self):
        return []


class NoEviction(StoreFolder):
    def gm_evict(self, data, epoch, *paths):
        pass


class NoEdges(Backlog):
    def hindrance(self, row):
        return ""


def violations(cluster, faults, seeds=range(20), **more):
    found = []
    for seed in seeds:
        try:
            World(Schedule(seed, faults=faults, seconds=10, cluster=cluster, **more)).run()
        except Violation as violation:
            found.append(str(violation))
    return " ".join(found)


def test_without_the_ticket_a_duplicate_runs_the_program_again():
    assert "started twice" in violations(NoTicket, {"duplicate": 1})
    assert not violations(Cluster, {"duplicate": 1})


def test_without_the_submissions_name_the_users_own_job_is_cancelled():
    faults = {"reused id": 1, "vanish": 0.5, "remove": 0.05}
    assert "the user's own job" in violations(IdsAlone, faults)
    assert not violations(Cluster, faults)


def test_without_the_fence_a_late_request_runs_an_attempt_that_was_given_up():
    assert "after the manager had given it up" in violations(NoFence, {"late request": 0.3})
    assert not violations(Cluster, {"late request": 0.3})


DIAMOND = {"jobs": 4, "limits": {"max_jobs": 2}, "parents": {1: [0], 2: [0], 3: [1, 2]}}


def test_without_its_edges_a_backlog_starts_a_job_too_soon():
    assert "before its parents" in violations(Cluster, {}, range(5), backlog=NoEdges, **DIAMOND)
    assert not violations(Cluster, {}, range(5), **DIAMOND)


def test_the_laptop_closes_at_any_step_of_a_diamond():
    base = Schedule(seed=4, seconds=15, **DIAMOND)
    for step in range(0, len(run(base).steps), 7):
        world = run(replace(base, strike=(step, "closed laptop")))
        assert all(len(starts) <= 1 for starts in world.promise.starts.values())


@pytest.mark.parametrize(
    ("store", "faults", "seeds", "objection"),
    [
        (NoChecksum, {"damage": 0.1}, 10, "started with inputs other than"),
        (NoNeeds, {"site clean": 0.1}, 10, "which is needed"),
        (NoEviction, {}, 1, "over the budget"),
    ],
)
def test_without_a_safeguard_of_the_store_the_judge_objects(store, faults, seeds, objection):
    assert objection in violations(Cluster, faults, range(seeds), jobs=3, inputs=True, store=store)
    assert not violations(Cluster, faults, range(seeds), jobs=3, inputs=True)


@pytest.mark.parametrize("strike", ["helper crash", "purge", "site clean"])
def test_a_strike_at_every_step_of_staging(strike):
    base = Schedule(seed=3, seconds=8, inputs=True)
    for step in range(len(run(base).steps)):
        assert len(run(replace(base, strike=(step, strike))).promise.starts[0]) == 1


def test_a_seed_replays_step_for_step_in_another_process():
    command = [sys.executable, "-m", "tests.simulation", "--seed", "10", "--schedules", "10", "--trace"]
    first, second = (
        subprocess.check_output(
            command, cwd=Path(__file__).parents[2], env=os.environ | {"PYTHONHASHSEED": n}
        )
        for n in "12"
    )
    assert first == second
    assert b"fault: " in first
