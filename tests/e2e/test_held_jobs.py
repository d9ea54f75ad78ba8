"""Jobs that cannot run or land: each is held with a mend, loses nothing, and goes on afterwards."""

import os

import pytest

from tests.disks import fill, small_disk, unwritable
from tests.folders import files_in
from tests.researcher import until


@pytest.fixture
def workdir(grid, plain_host):
    return grid.add_site("far", plain_host)


def held(grid, code, *phrases):
    grid("wait", 1, code=1)
    ad = grid.await_state("1.0", "held", "failed")
    assert (ad["GridState"], ad["HoldReasonCode"]) == ("held", code), ad
    assert all(phrase in ad["HoldReason"] for phrase in (*phrases, "grid release 1.0")), ad["HoldReason"]
    if "ReleaseAt" in ad:  # it would try again by itself, perhaps in the middle of the mend
        grid.client.act("hold", ["1"])
        assert "ReleaseAt" not in grid.await_state("1.0", "held")


def goes_on(grid, starts=1):
    grid("release", 1)
    grid("wait", 1)
    assert grid.job("1.0")["NumJobStarts"] == starts


def test_a_misnamed_output_is_fetched_after_an_edit_with_no_second_run(grid, workdir):
    grid.submit("echo said; echo 1 >one; echo 2 >two", "transfer_output_files = one, too")
    held(grid, 12, "too", "transfer_output_files with `grid edit`")
    assert sorted(os.listdir(grid.folder)) == ["job0.sh", "job0.sub", "out.1.0"]
    assert grid("logs", "1.0").stdout == "said\n"
    grid("edit", "1.0", "transfer_output_files=one, two")
    goes_on(grid)
    assert [grid.read(name) for name in ("one", "two", "out.1.0")] == ["1\n", "2\n", "said\n"]


def test_a_job_released_with_its_output_still_missing_runs_again(grid):
    grid.submit(
        f"[ -e {grid.root}/ran ] && echo 1 >one; touch {grid.root}/ran", "transfer_output_files = one"
    )
    held(grid, 12, "runs again")
    goes_on(grid, starts=2)
    assert grid.read("one") == "1\n"


def test_a_failed_job_is_reported_as_failed_whatever_it_did_not_make(grid):
    grid.submit("echo why >&2; exit 3", "transfer_output_files = result")
    assert "exit code 3" in grid("wait", code=1).stderr
    assert grid.read("err.1.0") == "why\n"


def test_outputs_of_one_name_do_not_overwrite_each_other(grid):
    grid.submit("mkdir a b; echo 1 >a/x; echo 2 >b/x", "transfer_output_files = a/x, b/x")
    assert "x as x.job-1.0" in grid("wait").stderr
    assert (grid.read("x"), grid.read("x.job-1.0")) == ("1\n", "2\n")


def test_a_bad_interpreter(grid, workdir):
    grid.write("program", "#!/no/such/python\n", 0o755)
    grid.submit("", "executable = program")
    held(grid, 6, "interpreter")
    grid.write("program", "#!/bin/sh\necho mended\n", 0o755)
    grid("release", 1)
    grid("wait", 1)
    assert grid.read("out.1.0") == "mended\n"


@pytest.mark.parametrize(
    ("blocked", "arrived"), [("case", []), ("case/results", ["a", "err.1.0", "out.1.0"])]
)
def test_an_unwritable_destination_costs_no_other(grid, blocked, arrived):
    (grid.folder / "case/results").mkdir(parents=True)
    commands = 'initialdir = case\ntransfer_output_remaps = "b = results/b"\nhold = true'
    grid.submit("echo a >a; echo b >b", commands)
    with unwritable(grid.folder / blocked):
        grid("release", 1)
        held(grid, 12, str(grid.folder / blocked))
        assert files_in(grid.folder / "case") == arrived
    goes_on(grid)
    assert (grid.read("case/a"), grid.read("case/results/b")) == ("a\n", "b\n")


@pytest.mark.parametrize(
    "commands",
    ["initialdir = disk\nlog = log", 'transfer_output_remaps = "big = disk/big"'],
    ids=["iwd", "remap"],
)
def test_a_full_disk_for_the_results(grid, commands):
    with small_disk(grid.folder / "disk") as disk:
        filler = fill(disk)
        grid.submit("head -c 3000000 /dev/zero >big; echo small >small", commands)
        held(grid, 12, str(disk), "No space left")
        assert not [name for name in files_in(grid.folder) if name.endswith("small")]
        filler.unlink()
        goes_on(grid)
        assert (disk / "big").stat().st_size == 3000000
        if "log" in commands:
            until(lambda: "Job terminated" in grid.read("disk/log"))
            assert grid.read("disk/log").count("Job submitted from") == 1


def test_a_full_disk_for_the_queue(grid, plain_host):
    with small_disk(grid.home):
        grid.add_site("far", plain_host)
        gate = plain_host.sshd.workdir / f"{grid.root.name}.go"
        grid.submit(f"until [ -e {gate} ]; do sleep 0.1; done; echo done", "log = log")
        grid.await_state("1.0", "running")
        filler = fill(grid.home)
        assert "make room" in grid("submit", "job0.sub", code=2).stderr
        gate.touch()
        until(lambda: grid.manager()["trouble"])
        assert "disk is full" in grid("daemon", "status").stdout
        assert "make room" in grid("q", code=2).stderr
        grid.kill_manager()
        grid("daemon", "start", code=None)
        filler.unlink()
        grid("wait")
        (ad,) = grid.jobs()
        assert (ad["NumJobStarts"], grid.read("out.1.0")) == (1, "done\n")
        assert [line[:3] for line in grid.read("log").splitlines() if line[0] == "0"] == [
            "000",
            "027",
            "001",
            "005",
        ]
        grid.stop()
        assert "Traceback" not in grid.log()


def test_an_unwritable_folder_at_the_site(grid, plain_host, workdir):
    plain_host.sshd.run(f"chmod -R a-w {workdir}")
    grid.submit("echo ran")
    held(grid, 13, "Permission denied", "workdir")
    plain_host.sshd.run(f"chmod -R u+w {workdir}")
    goes_on(grid)
    assert grid.read("out.1.0") == "ran\n"


def test_a_full_disk_at_the_site(grid, plain_host):
    with small_disk(plain_host.sshd.workdir / f"{grid.root.name}-far") as disk:
        grid.add_site("far", plain_host)
        (grid.folder / "data").write_bytes(bytes(2_000_000))
        filler = fill(disk)
        grid.submit("wc -c <data", "transfer_input_files = data")
        held(grid, 13, "No space left")
        filler.unlink()
        goes_on(grid)
        assert grid.read("out.1.0").strip() == "2000000"


def test_a_site_that_fills_while_the_job_runs_keeps_its_results(grid, plain_host):
    with small_disk(plain_host.sshd.workdir / f"{grid.root.name}-far") as disk:
        grid.add_site("far", plain_host)
        grid.submit(f"echo kept >result; cat /dev/zero >{disk}/filler 2>/dev/null; true")
        held(grid, 12, "at the site")
        (disk / "filler").unlink()
        goes_on(grid)
        assert grid.read("result") == "kept\n"
