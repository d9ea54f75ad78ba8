"""The launch contract's tests of `project_dir`. `test_launch_contract` runs them on every route."""

import os

from gridmanager.submit import command_ad
from tests.folders import files_in

LOOK = """#!/bin/sh
echo "${0#"$_CONDOR_SCRATCH_DIR"} in .${PWD#"$_CONDOR_SCRATCH_DIR"}: $(cat)"
cd "$_CONDOR_SCRATCH_DIR"
"""
PROJECT = {
    "bin/job": LOOK + "find . ! -type d | sort; echo 1 >logs/a; echo 2 >linked/b; echo 3 >runs/c; rm gone",
    "runs/in": "typed\n",
    "job": "the project's own\n",
    "gone": "stays at home\n",
    ".gridignore": "*.raw\n",
    "a.raw": "",
    "data/b.raw": "",
    ".env": "",
    "tools/pyvenv.cfg": "",
}


def test_a_job_runs_in_a_copy_of_its_project(route):
    grid, home = route.grid, route.grid.folder / "project"
    for name, text in PROJECT.items():
        grid.write(f"project/{name}", text)
    grid.write("outside/job", LOOK + "cat job; echo 4 >runs/named; echo 5 >runs/unnamed; echo 6 >runs/moved")
    (home / "logs").mkdir()
    (home / "linked").symlink_to("../outside")
    (home / "dangling").symlink_to("absent")
    os.mkfifo(home / "pipe")
    text = """
        project_dir = project
        initialdir = project/runs
        output = out.$(Process)
        executable = project/bin/job
        input = in
        transfer_input_files = ../data/b.raw
        queue
        executable = outside/job
        input = ../job
        transfer_output_files = named, moved
        transfer_output_remaps = "moved = elsewhere"
        queue
    """
    grid.write("project.sub", text)
    with route.taken():
        told = grid("submit", "project.sub", "--site", route.site)
    grid("wait", told.stdout.split()[-1].rstrip("."))

    assert ".env (secret); dangling (a link that leads nowhere" in told.stderr
    copied = [".gridignore", "bin/job", "data/b.raw", "gone", "job", "linked/job", "runs/in"]
    inside = "".join(["/bin/job in ./runs: typed\n", *(f"./{name}\n" for name in copied)])
    outside = "/.grid-program/job in ./runs: the project's own\nthe project's own\n"
    made = {"logs/a": "1\n", "runs/c": "3\n", "runs/named": "4\n", "runs/elsewhere": "6\n"}
    files = {name: (home / name).read_text() for name in files_in(home) if (home / name).is_file()}
    assert files == PROJECT | made | {"runs/out.0": inside, "runs/out.1": outside}, files
    assert grid.read("outside/b") == "2\n"


def test_jobs_share_a_large_file_and_join_their_lines(route):
    grid, home, large = route.grid, route.grid.folder / "shared", "x" * (1 << 20) + "\n"
    grid.configure(route.site, 'share_above = "1MB"')
    script = """
        stat -c '%i %a %Y' large >"SITE/shares.$1"
        until [ -s SITE/shares.0 ] && [ -s SITE/shares.1 ]; do sleep 0.1; done
        mv moved moved.$1; echo more >>own.$1; echo $1 >>rows; echo "from $1"
    """
    names = ("large", "moved", "own.0", "own.1")
    for name, text in {
        "job": route.fill(script),
        "rows": "head\n",
        "log": "old\n",
        **dict.fromkeys(names, large),
    }.items():
        os.utime(grid.write(f"shared/{name}", text), (0, 1_000_000_000))
    before = (home / "large").stat().st_ctime_ns
    text = """
        project_dir = shared
        initialdir = shared
        executable = shared/job
        arguments = $(Process)
        transfer_input_files = own.$(Process)
        output = log
        open_mode = append
        queue 2
    """
    with route.taken():
        cluster = grid.json("submit", grid.write("shared.sub", text), "--site", route.site)["cluster"]
    assert "another name" not in grid("wait", cluster).stderr

    (one, *seen), (other, *_) = ((route.shared / f"shares.{number}").read_text().split() for number in (0, 1))
    assert seen == ["444", "1000000000"]
    assert (one == other) == route.shares
    assert (home / "large").stat().st_ctime_ns == before
    assert grid.read("shared/moved.0") == large and grid.read("shared/own.1") == large + "more\n"
    assert grid.read("shared/rows") in ("head\n0\n1\n", "head\n1\n0\n")
    assert grid.read("shared/log") in ("old\nfrom 0\nfrom 1\n", "old\nfrom 1\nfrom 0\n")
    assert grid("logs", f"{cluster}.1").stdout == "from 1\n"
    if not route.shares:
        return

    def run(script):
        ad = command_ad(["sh", "-c", script], [f"project_dir={home}", f"initialdir={home}", "error=errors"])
        with route.taken():
            id = f"{grid.client.submit_ads([ad], route.site)['cluster']}.0"
        return id, grid.await_state(id, "completed", "failed", "held")

    id, _ = run("echo >>large")
    assert "write large, which is so large that jobs share it read-only" in grid("why", id).stdout
    _, forced = run("chmod u+w large; echo >>large")
    assert "overwrote a large file that they shared: large. " in forced["HoldReason"]
    _, later = run("touch large; [ $(wc -c <large) = 1048577 ]")
    assert later["GridState"] == "completed"
