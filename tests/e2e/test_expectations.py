"""What HTCondor's users expect of commands and policies that act together."""

import signal

from tests.researcher import until


def test_a_bare_wait_counts_removals_unless_the_user_has_moved_on(grid):
    grid("rm", grid.submit("true", "hold = true"))
    assert "1 removed" in grid("wait", code=1).stderr

    grid("rm", grid.submit("true", "hold = true"))
    grid.submit("true")
    grid("wait")

    timed_out = grid.submit("sleep 200", "periodic_remove = RemoteWallClockTime > 1")
    grid.await_state(timed_out, "removed")
    grid.submit("true")
    assert "RemoteWallClockTime" in grid("wait", code=1).stderr


def test_a_batch_that_fails_into_its_own_policy_is_paused(grid):
    grid.configure("local", "max_jobs = 1")
    for policy in ("on_exit_hold = ExitCode != 0", "on_exit_remove = ExitCode == 0"):
        cluster = grid.submit("sleep 0.2; exit 1", f"{policy}\n+PauseAfterFailures = 1", count=40)
        client, paused = grid.client, "HoldReasonCode == 26"
        until(lambda: list(client.jobs([str(cluster)], paused)))  # noqa: B023
        grid("rm", cluster)


def test_an_input_that_is_renamed_over_another_comes_back(grid, plain_host):
    grid.add_site("far", plain_host)
    for name in "abc":
        grid.write(name, name)
    untouched = (grid.folder / "c").stat().st_ino
    grid("wait", grid.submit("mv b a", "transfer_input_files = a, b, c"))
    assert grid.read("a") == "b"
    assert (grid.folder / "c").stat().st_ino == untouched
    grid("run", "-s", "requirements = HasFileTransfer && Disk > 1", "--", "true")


def test_what_comes_back_and_where_jobs_run(grid):
    grid.env["STALE"] = "from the shell that started the manager"
    grid.write("result", "good")
    commands = "should_transfer_files = YES\nwhen_to_transfer_output = ON_SUCCESS"
    cluster = grid.submit('echo partial >result; echo "[$STALE]"; exit 3', commands)
    grid("wait", cluster, code=1)
    assert (grid.read("result"), grid.read(f"out.{cluster}.0")) == ("good", "[]\n")

    cluster = grid.submit("cat result", "universe = local")
    grid("wait", cluster)
    assert grid.read(f"out.{cluster}.0") == "good"


def test_an_edit_keeps_what_it_does_not_name(grid):
    cluster = grid.submit('exit "$CODE"', "success_exit_code = 3\nhold = true")
    grid("edit", cluster, "max_retries=2")
    grid.env["CODE"] = "3"
    grid("edit", cluster, "getenv=CODE")
    grid("release", cluster)
    grid("wait", cluster)
    assert grid.job(cluster)["NumJobStarts"] == 1


def test_run_leaves_nothing_waiting(grid):
    assert "asks for 4,096 cores" in grid("run", "-s", "request_cpus=4096", "--", "true", code=1).stderr
    with grid.start("run", "--", "sh", "-c", "echo up; sleep 200") as running:
        assert running.stdout.readline() == "up\n"
        running.send_signal(signal.SIGTERM)
    grid.await_state(2, "removed")
    grid.write("job.sub", "executable = /bin/true\nqueue\n")
    assert "no site" in grid("submit", "job.sub", "--dry-run", "--site", "nowhere", code=2).stderr
