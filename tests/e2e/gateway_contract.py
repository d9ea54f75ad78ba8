"""The batch systems' contract, held to at every gateway, through the `grid` command. All are real.

Each gateway has a file that imports all of this and defines the fixture `gateway`, so they run side by side.
Jobs are slow at some gateways, so the cases of one test run side by side, and all tests share a manager.
"""

import os
import random
import types

import pytest

from classads.arguments import join_arguments, join_environment
from tests.e2e.test_contract import AWKWARD
from tests.researcher import Researcher, until
from tests.testbeds.witness import Witness

# Python runs this as each process starts. While a file `die-POINT` exists, the helper that gets there
# removes it and kills itself.
SABOTAGE = """
import sys
if "grid-gahp" in sys.orig_argv:
    import os
    from backends.gateways.follower import Follower

    def reach(point):
        try:
            os.remove(os.path.join(os.path.dirname(__file__), "die-" + point))
        except FileNotFoundError:
            return
        os.kill(os.getpid(), 9)

    def construct(self, gateway, *others, construct=Follower.__init__):
        async def prepare(envelope, prepare=gateway.prepare):
            id = await prepare(envelope)
            reach("prepared")
            return id

        async def commit(job, commit=gateway.commit):
            reach("recorded")
            await commit(job)
            reach("committed")

        gateway.prepare, gateway.commit = prepare, commit
        construct(self, gateway, *others)

    Follower.__init__ = construct
"""


@pytest.fixture(scope="module")
def grid(gateway):
    with Researcher() as grid:
        grid.env |= gateway.env
        grid("site", "add", "far", gateway.target, *gateway.options, "--set", "poll=1")
        yield grid
        assert "Traceback" not in grid.log(), grid.log()


@pytest.fixture
def jobs(grid, gateway, request):
    """Afterwards, nothing may be left at the gateway."""
    folder = gateway.folder / f"{request.node.originalname[5:25]}"
    yield Witness(
        grid, types.SimpleNamespace(sshd=types.SimpleNamespace(workdir=folder, account=gateway.account))
    )
    grid.client.act("remove")
    until(lambda: not gateway.leftovers(), what="the gateway to drop our jobs")


def test_the_site_passes_its_own_test(grid, gateway, jobs):
    report = grid.json("site", "test", "far", "--timeout", 200, code=None)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert len(report["checks"]) == 9
    assert report["site"]["GridResource"] == gateway.target
    assert "is a gateway" in grid("glidein", "start", "far", code=2).stderr


def test_every_ending_is_reported_and_every_file_and_word_arrives(grid, gateway, jobs):
    endings = ["exit 0", "exit 3", "exit 137", "kill -s SEGV $$", "kill -s KILL $$"]
    grid.write("shared", "shared\n")
    for n, ending in enumerate(endings):
        grid.write(f"in.{n}", f"{ending}\n")
    script = 'cat shared in.$1 >result.$1; echo out $1; echo err $1 >&2; ulimit -c 0; eval "$(cat in.$1)"'
    commands = f"universe = grid\ngrid_resource = {gateway.target}\n"
    sweep = jobs.submit(script, commands + "transfer_input_files = shared, in.$(Process)", count=len(endings))

    words = [AWKWARD, "", "-n", "two\nlines", "$(Cluster)"]
    grid.write(f"{AWKWARD}/-in {AWKWARD}", "data")
    (grid.folder / AWKWARD / "big").write_bytes(big := random.Random(1).randbytes(1_500_000))
    script = '#!/bin/sh\nprintf "%s|" "$@" "$VALUE"; cp ./-in* "./-made $1"; cp big "big $1"\n'
    script += "mkdir made; mkfifo left\n"
    grid.write(f"{AWKWARD}/run {AWKWARD}", script, 0o755)
    ad = {
        "Iwd": str(grid.folder / AWKWARD),
        "Cmd": str(grid.folder / AWKWARD / f"run {AWKWARD}"),
        "TransferInput": f"-in {AWKWARD},big",
        "Out": f"out {AWKWARD}",
        "Arguments": join_arguments(words),
        "Environment": join_environment({"VALUE": os.linesep + AWKWARD}),
    }
    awkward = grid.client.submit(lambda _: [ad])["cluster"]
    unrunnable = grid.client.submit(lambda _: [ad | {"Cmd": "/no/such", "TransferExecutable": False}])[
        "cluster"
    ]
    misspelt = grid.submit("echo a >right; echo b >other", "transfer_output_files = rihgt, other")
    grid("wait", sweep, awkward, unrunnable, misspelt, code=1)
    grid("edit", misspelt, "transfer_output_files=right, other")
    grid("release", misspelt)
    grid("wait", misspelt)
    assert (grid.read("right"), grid.read("other"), grid.job(misspelt)["NumJobStarts"]) == ("a\n", "b\n", 1)

    ads = grid.jobs(sweep)
    assert [ad.get("ExitCode") for ad in ads] == [0, 3, 137, None, None]
    assert [ad.get("ExitSignal") for ad in ads] == [None] * 3 + [11, 9]
    assert {ad["AssignedSite"] for ad in ads} == {"far"}
    for n, ending in enumerate(endings):
        folder = f"unfinished/{sweep}.{n}" if n else "."
        assert grid.read(f"{folder}/result.{n}") == f"shared\n{ending}\n"
        assert (grid.read(f"out.{sweep}.{n}"), grid.read(f"err.{sweep}.{n}")) == (f"out {n}\n", f"err {n}\n")
    assert jobs.starts(sweep) == [1] * len(endings)

    assert grid.read(f"{AWKWARD}/out {AWKWARD}") == "|".join([*words, f"\n{AWKWARD}", ""])
    assert grid.read(f"{AWKWARD}/-made {AWKWARD}") == "data"
    assert (grid.folder / AWKWARD / f"big {AWKWARD}").read_bytes() == big
    assert grid.job(awkward)["OutputSkipped"] == "not brought back: left"
    assert (grid.folder / AWKWARD / "made").is_dir()
    assert "could not start at far" in grid.job(unrunnable)["HoldReason"]


def test_jobs_are_watched_held_and_removed_and_finish_while_the_laptop_is_closed(grid, jobs):
    adopted = jobs.submit("echo begun; pause; echo done")
    held, removed = jobs.submit("pause; echo done"), jobs.submit("pause; echo >result")
    for id in (adopted, held, removed):
        jobs.await_starts(id)
        grid.await_state(id, "running")
    until(lambda: grid.client.output(f"{adopted}.0", "stdout", 0)["data"] == b"begun\n", what="its output")

    grid.kill_manager()
    grid("hold", held)
    grid("rm", removed)
    grid.await_state(held, "held")
    assert "ExitCode" not in grid.await_state(removed, "removed")
    until(lambda: not jobs.running(held) + jobs.running(removed), what="the programs to end")
    assert jobs.running(adopted)

    grid.stop()
    jobs.go()
    until(lambda: not jobs.running(adopted), what="the program to end")
    grid("release", held)
    grid("wait", adopted, held)
    assert (grid.read(f"out.{adopted}.0"), grid.read(f"out.{held}.0")) == ("begun\ndone\n", "done\n")
    assert not (grid.folder / "result").exists()
    assert (jobs.starts(adopted), jobs.starts(held), jobs.starts(removed)) == ([1], [2], [1])
    assert [grid.job(id)["NumJobStarts"] for id in (adopted, held)] == [1, 2]


def test_a_helper_that_dies_between_the_phases_neither_loses_nor_repeats_a_job(grid, jobs, monkeypatch):
    grid.stop()
    monkeypatch.setitem(grid.env, "PYTHONPATH", str(grid.write("hooks/sitecustomize.py", SABOTAGE).parent))
    ids = []
    for point in ("prepared", "recorded", "committed"):
        trap = grid.write(f"hooks/die-{point}", "")
        ids.append(id := jobs.submit(f"pause; echo {point}"))
        until(lambda trap=trap: not trap.exists(), what=f"the helper to die when the job is {point}")
        jobs.await_starts(id)
        grid.await_state(id, "running")  # so the next trap is for the next job
    jobs.go()
    grid("wait", *ids)
    assert [grid.read(f"out.{id}.0") for id in ids] == ["prepared\n", "recorded\n", "committed\n"]
    assert [(jobs.starts(id), grid.job(id)["NumJobStarts"]) for id in ids] == [([1], 1)] * 3


def check_refresh(grid, jobs, command, variable, write):
    """A job that ends when its credential changes. `write` saves a new one at a path."""

    def replace():
        (draft := grid.root / "draft").touch(0o600)
        write(draft)
        return draft.replace(grid.root / "credential")

    # HTCondor tells a new file by its time, in whole seconds.
    script = f'cat "${variable}" >first || exit; sleep 2; echo >"$notes/read"\n'
    script += f'until [ -s "${variable}" ] && ! cmp -s first "${variable}"; do sleep 0.3; done'
    id = jobs.submit(script, f"{command} = {replace()}")
    until((jobs.folder / "read").exists, what="the job to read its credential")
    replace()
    grid("wait", id)
    assert jobs.starts(id) == [1]


def check_waiting(grid, jobs):
    """Jobs that the gateway has accepted and cannot start: it must have fewer than 17 cores."""
    id = jobs.submit("", "request_cpus = 17", count=3)
    until(lambda: all("GridJobStatus" in ad for ad in grid.jobs(id)), what="the gateway to list them")
    grid.client.act("remove", [f"{id}.0"])
    grid.client.act("hold", [f"{id}.1"])
    grid("edit", f"{id}.2", "request_cpus=1")
    for n, state in enumerate(["removed", "held", "completed"]):
        grid.await_state(f"{id}.{n}", state)
    assert jobs.starts(id) == [ad["NumJobStarts"] for ad in grid.jobs(id)] == [0, 0, 1]
