"""The launch contract's tests of what meets a job's files at home. `test_launch_contract` runs them."""

import contextlib
import shutil

import pytest

from tests.disks import fill, small_disk, umask
from tests.e2e.launch_cases import Case
from tests.folders import files_in
from tests.patience import slack
from tests.researcher import until
from tests.testbeds.machine import write_file


def test_nothing_at_home_is_destroyed(route):
    grid, gate, home = route.grid, route.shared / "edited", route.grid.folder / "sweep"
    script = """until [ -e SITE/edited ]; do sleep 0.1; done
        for name in result.txt notes old $(printf %0255d 0); do echo $1 >$name; done; echo "from $1" >&2
        echo upper >R$1.csv; echo lower >r$1.csv
        [ $1 != 0 ] || echo more >>t.csv"""
    given = dict.fromkeys(["raw/t.csv", "t.csv", "notes", "old"], ("mine\n", 0o600))
    commands = "initialdir = sweep\ntransfer_input_files = raw/t.csv\narguments = "
    cases = {f"sweep{number or ''}": Case(script, f"{commands}{number}", given=given) for number in range(2)}
    cases["orphan"] = Case("until [ -e SITE/edited ]; do sleep 0.1; done; echo found >made")
    first, second, orphan = route.submit(cases).values()
    grid.write("sweep/notes", "edited\n")
    (grid.folder / "orphan").rename(grid.folder / "renamed")
    gate.touch()
    told = grid("wait", first, second, orphan).stderr

    def kept(pattern):
        return sorted(path.read_text() for path in home.glob(pattern))

    assert kept("result*.txt") == kept("old*") == kept("notes.job-*") == ["0\n", "1\n"]
    assert kept("000*") == ["0\n", "1\n"]  # the other name of one would be too long
    assert kept("[Rr]0*.csv") == ["lower\n", "upper\n"]
    assert (kept("notes"), kept("t.csv"), kept("raw/*")) == (["edited\n"], ["mine\n"], ["mine\nmore\n"])
    assert {path.stat().st_mode & 0o777 for path in home.glob("old*")} == {0o600}
    assert "result.txt as result.job-" in told
    assert f"notes as notes.job-{second}" in grid("history", second).stdout
    assert [grid("logs", id).stderr for id in (first, second)] == ["from 0\n", "from 1\n"]
    assert grid("recover", "sweep/old").stdout == "Recovered as sweep/old.recovered\n"
    assert kept("old.recovered") == ["mine\n"]

    elsewhere = grid.home / "results" / orphan.partition(".")[0] / "orphan"
    assert str(elsewhere) in told and (elsewhere / "made").read_text() == "found\n"
    assert not (grid.folder / "orphan").exists()


def test_a_job_that_fails_spoils_no_result_and_shows_its_own_errors(route):
    grid, home = route.grid, route.grid.folder / "mixed"
    script = 'echo "from $1" >&2; [ $1 = good ] && exit; true >fit; true >named; exit 1'
    given = dict.fromkeys(["fit", "named"], ("good\n", 0o644))
    commands = 'initialdir = mixed\ntransfer_output_remaps = "named = named"\narguments = '
    cases = {"mixed": Case(script, f"{commands}bad", given=given), "good": Case(script, f"{commands}good")}
    bad, good = route.submit(cases).values()
    assert f"its files so far are in unfinished/{bad}" in grid("wait", bad, good, code=1).stderr
    assert grid.read("mixed/fit") == grid.read("mixed/named") == "good\n"
    assert {f"unfinished/{bad}/fit", f"named.unfinished-{bad}"} < set(files_in(home))
    assert [grid("logs", id).stderr for id in (bad, good)] == ["from bad\n", "from good\n"]


def test_outputs_are_no_more_open_than_the_umask_or_what_they_replace(route):
    grid, script = route.grid, "umask 0; mkdir d; echo new | tee d/a"
    grid.write("private/out", "old\n", 0o600)
    grid("q")  # so that the manager does not start under that umask
    with umask(0o027):
        (id,) = route.submit({"private": Case(script)}).values()
    grid("wait", id)
    modes = {"out": 0o600, "err": 0o640, "d": 0o750, "d/a": 0o640}
    assert {name: (grid.folder / "private" / name).stat().st_mode & 0o777 for name in modes} == modes
    assert grid.read("private/out") == "new\n"


def test_jobs_outlast_a_full_disk_at_home_and_a_purge_at_the_site(route):
    grid, script = route.grid, "echo SITE $1; mkdir d; seq 1000 >d/a"
    cases = {name: Case(script, f"initialdir = disk/{name}\narguments = {name}") for name in ("kept", "gone")}
    with small_disk(grid.folder / "disk") as disk:
        for name in cases:
            (disk / name).mkdir()
        filler = fill(disk)
        ids = route.submit(cases)
        reasons = [until(lambda id=id: grid.job(id).get("HoldReason")) for id in ids.values()]
        assert all(str(disk) in reason and "No space left" in reason for reason in reasons), reasons
        if purged := route.name not in ("pool", "glide-in"):  # whose results are in our own spool by now
            streams = (route.workdir / name for name in files_in(route.workdir) if name.endswith("/stdout"))
            (stream,) = (path for path in streams if _has(path, f"{route.shared} gone\n"))
            shutil.rmtree(stream.parent)
        filler.unlink()
        # Releases only spare it the pauses before each of its tries.
        until(lambda: grid.client.act("release", [ids["gone"]]) and (disk / "gone/d").exists())
        starts = [grid.await_state(id, "completed")["NumJobStarts"] for id in ids.values()]
        assert starts == [1, 1 + purged]
        assert files_in(disk / "kept") == files_in(disk / "gone") == ["d/a", "err", "out"]


def _has(path, text):
    with contextlib.suppress(FileNotFoundError):  # the sandboxes of earlier jobs are being removed
        return path.read_text() == text


@pytest.mark.but_for(route="batch job")
def test_a_job_returns_what_it_has_made_by_its_time_limit(route):
    """Slurm's shortest limit is a minute, and test_contract_time waits for that."""
    grid, script = route.grid, "echo half >result; echo so far; exec sleep 600"
    (id,) = route.submit({"late": Case(script, f"batch_runtime = {slack(2)}")}).values()
    assert "reached its time limit" in grid("wait", id, code=1).stderr
    assert files_in(grid.folder / "late") == ["job", "out", f"unfinished/{id}/result"]
    assert (grid.read("late/out"), grid.read(f"late/unfinished/{id}/result")) == ("so far\n", "half\n")


def test_a_job_that_is_stopped_returns_what_it_has_made(route):
    grid = route.grid
    script = "mkdir d; seq 3 | tee d/a; [ -e SITE/again ] && exit; touch SITE/begun.$1; exec sleep 600"
    ids = route.submit({action: Case(script, f"arguments = {action}") for action in ("hold", "remove")})
    for action, id in ids.items():
        until((route.shared / f"begun.{action}").exists)
        grid.await_state(id, "running")
        grid.client.act(action, [id])
    for id in ids.values():
        grid.await_state(id, "held", "removed")
        assert grid("logs", id, "--tail", 2).stdout == "2\n3\n"
    so_far = f"unfinished/{ids['hold']}/d/a"
    assert files_in(grid.folder / "remove") == ["job", "out"]
    assert files_in(grid.folder / "hold") == ["job", "out", so_far]
    assert f"its files so far are in unfinished/{ids['hold']}" in grid("wait", ids["hold"], code=1).stderr
    (route.shared / "again").touch()
    grid.client.act("release", [ids["hold"]])
    assert "OutputMoved" not in grid.await_state(ids["hold"], "completed")
    assert files_in(grid.folder / "hold") == ["d/a", "err", "job", "out", so_far]


def test_a_job_that_is_stopped_for_memory_runs_again_with_more(route):
    """Here, nothing limits the memory of a batch job. `test_limits.py` has a Slurm that does."""
    is_limited = "batch job" not in route.name
    script = f"""mkdir SITE/hungry && wait={600 * is_limited}
        exec perl -e 'vec($x, 60 << 20, 8) = 1; sleep $ARGV[0]' ${{wait:-0}}"""
    (id,) = route.submit({"hungry": Case(script, "request_memory = 30\nretry_request_memory = 150")}).values()
    ad = route.grid.await_state(id, "completed", "held")
    assert (ad["GridState"], ad["RequestMemory"]) == ("completed", 150 if is_limited else 30)
    assert files_in(route.grid.folder / "hungry") == ["err", "job", "out"]


def test_allowed_execute_duration_holds_a_job_within_seconds(route):
    script = "trap 'echo stopped; exit 0' TERM; echo half >result; sleep 600 & wait"
    (id,) = route.submit({"overlong": Case(script, f"allowed_execute_duration = {slack(2):.0f}")}).values()
    ad = route.grid.await_state(id, "held", "completed", "failed", seconds=50)
    assert (ad.get("HoldReasonCode"), route.grid.read("overlong/out")) == (47, "stopped\n")
    assert route.grid.read(f"overlong/unfinished/{id}/result") == "half\n"


def test_a_job_goes_on_from_its_checkpoint(route):
    script = """[ -e state/n ] || { mkdir state; echo 1 | tee ../../n >state/n; echo saved; exit 85; }
        read n <../../n && [ -e SITE/resume ] || { echo $n$n >state/n; touch SITE/waiting; sleep 600; }
        cat state/n; echo 2 >>../../n"""
    (id,) = route.submit({"resumed": Case(script, "checkpoint_exit_code = 85")}).values()
    until((route.shared / "waiting").exists)
    route.grid.await_state(id, "running")
    route.grid.client.act("hold", [id])
    route.grid.await_state(id, "held")
    write_file(route.shared / "resume", "", 0o644)
    route.grid.client.act("release", [id])
    route.grid.await_state(id, "completed")
    assert (route.grid.read("resumed/out"), route.grid.read("resumed/state/n")) == ("saved\n1\n", "1\n")
    assert route.grid.read("resumed/above-sandbox-2/n") == "1\n2\n"
