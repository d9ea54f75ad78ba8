"""The real manager's matchmaking. The startds are fakes, so that each test decides when a job ends."""

import gzip

import pytest

from gridmanager.scheduling.negotiator import MOST_AT_ONCE
from tests.e2e.pool_members import FakeStartd, ads, configure_pool, finish, invite, states
from tests.researcher import until


@pytest.fixture
def lab(grid):
    configure_pool(grid, 'listen = "127.0.0.1"\n[pool.limits]\nMatlab = 3')
    join = invite(grid)
    return lambda **ad: FakeStartd(join).join(**ad)


def submit(grid, name, commands="", count=1, where="true"):
    lines = f'arguments = {name}\nrequirements = TARGET.Site == "lab" && ({where})\n{commands}'
    return grid.submit("", lines, count=count)


def name_of(launch):
    return launch["argv"][0]


def test_requirements_hold_both_ways_and_rank_chooses(grid, lab):
    picky = lab(Speed=9, Requirements='/Expr(TARGET.Project =?= "ours")/', asks=["Project"])
    slow, fast, slowest = lab(Speed=2), lab(Speed=5), lab(Speed=1, Cpus=8)
    projects = '+Project = ProcId == 3 ? "ours" : "theirs"\nrank = TARGET.Speed'
    submit(grid, "first", "rank = TARGET.Speed", where="TARGET.Speed > 1")
    assert name_of(fast.take()) == "first"
    cluster = submit(grid, "$(Process)", projects, count=4, where="TARGET.Speed > 1")
    assert (name_of(slow.take()), name_of(picky.take())) == ("0", "3")
    assert not slowest.pending()
    assert states(grid, f"{cluster}.1", f"{cluster}.2") == ["idle", "idle"]


def test_order_is_by_priority_and_then_by_submission(grid, lab):
    submit(grid, "old$(Process)", "priority = $(Process)", count=2)
    submit(grid, "new$(Process)", "priority = 2 * $(Process)\nrequest_memory = 10", count=2)
    startd, order = lab(), []
    for _ in range(4):
        startd.finish(launch := startd.take())
        order.append(name_of(launch))
    assert order == ["new1", "old1", "old0", "new0"]


def test_a_startd_larger_than_one_pass_is_filled_in_order(grid, lab):
    cores = 2 * MOST_AT_ONCE + 7
    submit(grid, "$(Process)", "request_memory = 1", count=cores + 5)
    startd = lab(Cpus=cores)
    assert [int(name_of(startd.take())) for _ in range(cores)] == list(range(cores))
    assert not startd.pending()


def test_pool_jobs_and_batch_jobs_share_a_concurrency_limit(grid, lab, plain_host):
    grid.add_site("north", plain_host)
    startd = lab(Cpus=8)
    submit(grid, "licensed", "concurrency_limits = MATLAB:2, unlisted:99", count=2)
    first = startd.take()
    assert not startd.pending()
    gate = plain_host.sshd.workdir / f"{grid.root.name}.gate"
    script = f"until [ -e {gate} ]; do sleep 0.1; done"
    batch = grid.submit(script, "concurrency_limits = matlab", "--site", "north", count=2)
    until(lambda: states(grid, batch)[0] == "running")
    assert states(grid, batch)[1] == "idle"
    startd.finish(first)
    second = startd.take()
    assert states(grid, batch)[1] == "idle"
    startd.finish(second)
    until(lambda: states(grid, batch) == ["running"] * 2)
    gate.touch()
    finish(grid)


def test_the_slot_fills_in_a_job_but_cannot_choose_its_files(grid, lab):
    grid.write("data.LINUX", "public")
    private = grid.write("private", "private")
    startd = lab(Cpus=4, Flavour="mint", Data=str(private))
    commands = "transfer_input_files = data.$$(OpSys)"
    submit(grid, "$$(Flavour) $$(Absent:plain) $$([TARGET.Cpus*RequestCpus+1]) $$(Data)", commands)
    assert startd.take()["argv"] == ["mint", "plain", "5", str(private)]
    unknown, prying = submit(grid, "$$(Absent)"), submit(grid, "x", "transfer_input_files = $$(Data)")
    until(lambda: states(grid, unknown, prying) == ["held", "held"])
    first, second = (ad["HoldReason"] for ad in ads(grid, unknown, prying))
    assert "$$(Absent) has no value" in first
    assert "not a plain file name" in second
    assert startd.pending("whole")
    sent = gzip.decompress(startd.data)
    assert (b"public" in sent, b"private" in sent) == (True, False)


def test_short_jobs_are_sent_ahead_and_taken_back(grid, lab):
    busy = lab()
    cluster = submit(grid, "$(Process)", count=4)
    first = busy.take()
    assert not busy.pending()  # nothing is known of their length yet
    busy.finish(first, wall=0.001)
    running, *ahead = (busy.take() for _ in range(3))
    busy.tell(running, "running", runs=1)
    idle = lab(Cpus=2)
    waiting = {launch["tag"]: launch for launch in ahead}
    late = waiting.pop(busy.expect("cancel")["tag"])
    busy.tell(late, "running", runs=1)  # it has started meanwhile, and so it stays
    cancel = busy.expect("cancel")
    assert cancel["gently"]
    assert not idle.pending()  # not before the startd has given it up
    busy.tell(waiting[cancel["tag"]], "gone", cause="revoked")
    moved = idle.take()
    assert name_of(moved) == name_of(waiting[cancel["tag"]])
    for startd, launch in (busy, running), (busy, late), (idle, moved):
        startd.finish(launch)
    finish(grid, cluster)
    assert [ad["NumJobStarts"] for ad in ads(grid)] == [1] * 4


def test_a_large_job_is_not_starved(grid, lab):
    startd = lab(Cpus=3)
    submit(grid, "small", count=30)
    small = [startd.take() for _ in range(3)]
    submit(grid, "large", "request_cpus = 3\npriority = 1")
    for launch in small:
        assert not startd.pending()
        startd.finish(launch, wall=0.001)
    large = startd.take()
    assert name_of(large) == "large"
    startd.finish(large)
    assert name_of(startd.take()) == "small"


def test_waiting_for_a_gpu_keeps_only_one_core_idle(grid, lab):
    startd = lab(Cpus=5, GPUs=1)
    submit(grid, "gpu", "request_gpus = 1", count=2)
    first = startd.take()
    submit(grid, "plain", count=9)
    plain = [startd.take() for _ in range(4)]
    startd.finish(plain[0])
    assert not startd.pending()
    startd.finish(plain[1])
    assert name_of(startd.take()) == "plain"
    startd.finish(first)
    assert name_of(startd.take()) == "gpu"


def test_a_job_is_not_started_where_it_cannot_finish(grid, lab):
    brief = lab(left=600)
    submit(grid, "declared", "batch_runtime = 900")
    submit(grid, "learned", count=2)
    first = brief.take()
    assert name_of(first) == "learned"
    brief.finish(first, wall=900)
    until(lambda: "completed" in states(grid))
    assert not brief.pending()
    assert states(grid) == ["idle", "completed", "idle"]
    lasting = lab(left=5000, Cpus=2)
    assert [name_of(lasting.take()) for _ in range(2)] == ["declared", "learned"]
    assert len(grid.client.slots('SlotType == "Partitionable"')) == 2
