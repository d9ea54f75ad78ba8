"""Jobs that cannot run or land: each is held with a mend, loses nothing, and goes on afterwards."""

import contextlib
import errno
import os
import subprocess

import pytest

from tests.folders import files_in
from tests.researcher import until
from tests.testbeds.machine import ROOT


@pytest.fixture
def workdir(grid, plain_host):
    return grid.add_site("far", plain_host)


@contextlib.contextmanager
def mounted(folder, *options):
    folder.mkdir(parents=True, exist_ok=True)
    if not ROOT or subprocess.run(["mount", *options, folder], capture_output=True).returncode:
        pytest.skip("only root can mount a small or read-only disk: run the tests as root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder, size="8m"):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs")


@contextlib.contextmanager
def unwritable(folder):
    """Root ignores modes, so for root the folder becomes a read-only mount."""
    if ROOT:
        with mounted(folder, "--bind", "-o", "ro", folder):
            yield
    else:
        folder.chmod(0o555)
        yield
        folder.chmod(0o755)


def fill(folder):
    with (folder / "filler").open("wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    return folder / "filler"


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
    held(grid, 12, "too", "grid edit 1.0 transfer_output_files")
    assert sorted(os.listdir(grid.folder)) == ["job0.sh", "job0.sub"]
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
    held(grid, 12, "a/x and b/x")
    grid("edit", 1, "preserve_relative_paths=true")
    goes_on(grid)
    assert (grid.read("a/x"), grid.read("b/x")) == ("1\n", "2\n")


def test_an_input_that_has_gone_since_the_submit(grid, workdir):
    data = grid.write("data", "first\n")
    grid.submit("cat data", "transfer_input_files = data\nhold = true")
    data.unlink()
    grid("release", 1)
    held(grid, 13, str(data))
    grid.write("data", "second\n")
    goes_on(grid)
    assert grid.read("out.1.0") == "second\n"


def test_a_bad_interpreter(grid, workdir):
    grid.write("program", "#!/no/such/python\n", 0o755)
    grid.submit("", "executable = program")
    held(grid, 6, "interpreter")
    grid.write("program", "#!/bin/sh\necho mended\n", 0o755)
    grid("release", 1)
    grid("wait", 1)
    assert grid.read("out.1.0") == "mended\n"


@pytest.mark.parametrize("blocked", ["case", "case/results"])
def test_an_unwritable_destination_gets_all_or_none(grid, blocked):
    (grid.folder / "case/results").mkdir(parents=True)
    commands = 'initialdir = case\ntransfer_output_remaps = "b = results/b"\nhold = true'
    grid.submit("echo a >a; echo b >b", commands)
    with unwritable(grid.folder / blocked):
        grid("release", 1)
        held(grid, 12, str(grid.folder / blocked))
        assert [path.name for path in (grid.folder / "case").rglob("*")] == ["results"]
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


def test_batch_jobs_go_on_by_themselves_once_there_is_room_for_their_results(grid, workdir):
    with small_disk(grid.folder / "disk") as disk:
        filler = fill(disk)
        grid.submit("echo said; mkdir d$1; seq 1000 >d$1/small", "initialdir = disk", count=3)
        reasons = [until(lambda id=id: grid.job(id).get("HoldReason")) for id in ("1.0", "1.1", "1.2")]
        assert all(f"cannot write in {disk}: No space left" in reason for reason in reasons), reasons
        filler.unlink()
        for number in range(3):
            assert grid.await_state(f"1.{number}", "completed")["NumJobStarts"] == 1
            assert files_in(disk / f"d{number}") == ["small"]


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
