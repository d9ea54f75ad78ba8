"""The launch contract's tests of `project_dir`. `test_launch_contract` runs them on every route."""

import os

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
