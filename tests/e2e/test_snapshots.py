"""What runs is what was submitted. The launch contract has the cases that differ by route."""

import os
import shutil
import subprocess
import time

import pytest

from tests.researcher import GRID, until

HELD = "hold = true\n"


def configure(grid, text):
    grid.home.mkdir(exist_ok=True)
    (grid.home / "config.toml").write_text(f"[store]\n{text}\n")


def stored(grid):
    return {path.read_bytes() for path in (grid.home / "store/objects").glob("*")}


def test_a_retry_takes_the_files_as_they_are_now_unless_told_otherwise(grid):
    grid.write("data", "one\n")
    grid.submit("cat data", "transfer_input_files = data", "--wait")
    first = grid.job("1.0")["GridSnapshot"]

    def again(*options):
        grid("retry", 1, *options)
        grid("wait")
        return grid.read("out.1.0"), grid.job("1.0")["GridSnapshot"]

    assert again() == ("one\n", first)
    grid.write("data", "two\n")
    assert again("--same-files") == ("one\n", first)
    text, second = again()
    assert text == "two\n" and second != first
    story = [line.split()[-1] for line in grid("why", "1.0").stdout.splitlines() if "with snapshot" in line]
    assert story == [first, first, first, second]
    assert second in grid("history").stdout


def test_only_a_fault_of_its_files_makes_a_release_take_them_anew(grid):
    grid.write("broken", "#!/no/such/shell\n", 0o755)
    grid.submit("", "executable = broken")
    grid.submit("echo submitted", HELD)
    grid.await_state("1.0", "held")
    grid.write("broken", "#!/bin/sh\necho mended\n", 0o755)
    grid.write("job1.sh", "#!/bin/sh\necho edited\n", 0o755)
    grid("release", 1, 2)
    grid("wait")
    assert (grid.read("out.1.0"), grid.read("out.2.0")) == ("mended\n", "submitted\n")


def test_an_input_that_an_edit_adds_is_recorded_then(grid):
    grid.write("old", "old\n")
    grid.submit("cat old new", HELD + "transfer_input_files = old")
    grid.write("old", "edited\n")
    grid.write("new", "new\n")
    grid("edit", 1, "transfer_input_files=old, new")
    (grid.folder / "new").unlink()
    grid("release", 1)
    grid("wait")
    assert grid.read("out.1.0") == "old\nnew\n"


def test_each_job_of_a_sweep_keeps_its_own_input(grid):
    for number in range(3):
        grid.write(f"case{number}/in", f"{number}\n")
    grid.submit("cat", HELD + "input = case$(Process)/in", count=3)
    for number in range(3):
        shutil.rmtree(grid.folder / f"case{number}")
    grid("release", 1)
    grid("wait")
    assert [grid.read(f"out.1.{number}") for number in range(3)] == ["0\n", "1\n", "2\n"]


@pytest.mark.parametrize("setting", ['pin_above = "100KB"', 'max_copy = "100KB"'])
def test_a_pinned_file_is_not_copied_and_its_change_holds_the_job(grid, setting):
    configure(grid, setting)
    (big := grid.folder / "big").write_bytes(b"a" * 200_000)
    grid.submit("head -c 1 big", HELD + "transfer_input_files = big", count=2)
    if big.read_bytes() in stored(grid):
        pytest.skip("this file system has reflinks, so nothing is pinned")
    assert f"leave as it is until the jobs have been sent: {big}" in grid("submit", "job0.sub").stderr
    grid("rm", 2)
    grid("release", "1.0")
    grid.await_state("1.0", "completed")
    before = big.stat()
    big.write_bytes(b"b" * 200_000)
    os.utime(big, ns=(before.st_atime_ns, before.st_mtime_ns))
    grid("release", "1.1")
    reason = grid.await_state("1.1", "held")["HoldReason"]
    assert f"{big}: it has changed since the submit" in reason
    grid("release", "1.1")
    grid("wait", 1)
    assert (grid.read("out.1.0"), grid.read("out.1.1")) == ("a", "b")


def test_the_store_frees_what_no_job_needs(grid):
    configure(grid, 'keep = "1s"')
    grid.write("waiting", "for a job in the queue\n")
    grid.write("spent", "for a job that has ended\n")
    grid.submit("cat waiting", HELD + "transfer_input_files = waiting")
    grid.submit("", "transfer_input_files = spent", "--wait")
    (grid.folder / "waiting").unlink()
    until(lambda: not (grid.home / "store/roots/snapshots" / grid.job("2.0")["GridSnapshot"]).exists())
    grid("site", "clean", "local", code=None)  # which waits for a collection that is under way
    assert b"for a job that has ended\n" not in stored(grid)
    assert "no longer kept" in grid("retry", 2, "--same-files", code=2).stderr
    grid("release", 1)
    grid("wait")
    assert grid.read("out.1.0") == "for a job in the queue\n"


NODE = """
    executable = node.sh
    arguments = $(JOB)
    transfer_input_files = data, folder $(more:)
    output = $(JOB).out
    queue
"""


def start_dag(grid, dag, script):
    """Its node `first` runs until the file `go` is there. Returns that file."""
    wait = f'[ "$1" != first ] || until [ -e {grid.root}/go ]; do sleep 0.1; done'
    grid.write("node.sh", f"#!/bin/sh\n{wait}\n{script}\n", 0o755)
    grid.write("node.sub", NODE)
    grid.write("data", "submitted\n")
    grid.write("folder/a", "a\n")
    grid.write("folder/b", "b\n")
    grid.write("flow.dag", dag)
    grid("dag", "submit", "flow.dag")
    until(lambda: any(ad.get("DAGNodeName") == "first" for ad in grid.jobs()))
    return grid.root / "go"


def test_a_dag_runs_what_was_submitted_also_in_its_sub_dags(grid):
    grid.write("inner.dag", "JOB inside node.sub\n")
    dag = (
        "JOB first node.sub\nJOB last node.sub\nSUBDAG EXTERNAL sub inner.dag\nPARENT first CHILD last sub\n"
    )
    go = start_dag(grid, dag, "cat data folder/*")
    for name in ("node.sh", "node.sub", "inner.dag", "folder/a", "folder/new"):
        grid.write(name, "nonsense\n")
    for name in ("data", "folder/b"):
        (grid.folder / name).unlink()
    go.touch()
    grid("wait")
    assert grid.read("last.out") == grid.read("inside.out") == "submitted\na\nb\n"


def test_a_node_sees_what_its_ancestors_and_scripts_wrote_and_no_more(grid):
    grid.write("pre.sh", "#!/bin/sh\necho by script >folder/b; rm folder/a; echo new >scripted\n", 0o755)
    dag = """
        JOB first node.sub
        JOB second node.sub
        JOB last node.sub
        JOB aside node.sub
        VARS last more=", made, scripted"
        SCRIPT PRE second ./pre.sh
        PARENT first CHILD second
        PARENT second CHILD last
    """
    script = """case $1 in
        first) echo by parent >data; echo made >made; echo by parent >folder/c ;;
        aside) echo by another >folder/d ;;
        last) cat data made scripted; grep . folder/* ;;
    esac"""
    go = start_dag(grid, dag, script)
    until((grid.folder / "folder/d").exists)
    grid.write("data", "edited meanwhile\n")
    grid.write("folder/e", "added meanwhile\n")
    time.sleep(0.05)
    go.touch()
    grid("wait")
    assert grid.read("last.out") == "by parent\nmade\nnew\nfolder/b:by script\nfolder/c:by parent\n"
    assert grid.read("data") == "edited meanwhile\n"


def test_a_program_that_is_mended_for_one_node_is_mended_for_the_rest(grid):
    grid.write("node.sh", "#!/no/such/shell\n", 0o755)
    grid.write("node.sub", "executable = node.sh\noutput = $(JOB).out\nqueue\n")
    grid.write("flow.dag", "JOB a node.sub\nJOB b node.sub\nPARENT a CHILD b\n")
    grid("dag", "submit", "flow.dag")
    grid.await_state("1.0", "held")
    grid.write("node.sh", "#!/bin/sh\necho mended\n", 0o755)
    grid("release", 1)
    grid.await_state("1.0", "completed")
    assert grid.read("b.out") == "mended\n"


def test_a_dag_is_retried_with_new_files_or_the_same(grid):
    grid.write("node.sh", "#!/bin/sh\nexit 1\n", 0o755)
    grid.write("flow.dag", "JOB a {\nexecutable = node.sh\n}\n")
    grid("dag", "submit", "flow.dag")
    grid.await_state("1.0", "failed")
    grid.write("node.sh", "#!/bin/sh\n", 0o755)
    grid("retry", 1, "--same-files")
    grid("wait", 1, code=1)
    grid("retry", 1)
    grid("wait", 1)


def test_an_output_bound_for_a_url_spares_a_file_that_changed_after_the_submit(grid):
    target = grid.write("result", "old\n")
    commands = f'transfer_output_remaps = "made = file://{target}"\n'
    grid.submit("echo first >made", commands, "--wait")
    assert target.read_text() == "first\n"
    grid.submit("echo second >made", commands + HELD)
    time.sleep(0.05)
    target.write_text("edited\n")
    grid("release", 2)
    assert "kept under another name" in grid("wait").stderr
    assert (target.read_text(), grid.read("result.job-2.0")) == ("edited\n", "second\n")


def test_a_long_submit_shows_its_progress_on_a_terminal(grid):
    """The table comes through a pipe, which is closed once the line has shown."""
    os.mkfifo(table := grid.folder / "table")
    grid.write("job.sub", "executable = /bin/true\nhold = true\nqueue 2\nqueue x from table\n")
    screen, terminal = os.openpty()
    command, env = [GRID, "submit", "job.sub"], grid.env | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=grid.folder, env=env, stdout=subprocess.PIPE, stderr=terminal) as run:
        os.close(terminal)
        with open(table, "w") as rows:
            shown = b""
            while b"submitting 2 jobs" not in shown:
                shown += os.read(screen, 1000)
            rows.write("a\n")
        assert run.stdout.read() == b"3 jobs submitted to cluster 1.\n"
    os.close(screen)


def test_a_node_gets_its_dags_project_with_what_its_ancestors_made(grid):
    grid.write("node.sub", "project_dir = .\nshell = $(line)\nqueue")
    grid.write("rows", "head\n")
    grid.write(".env", "")
    lines = {
        "A": "mkdir made; echo a >made/a; echo a >>rows",
        "B": "test ! -e .env && cat made/a rows >made/b",
    }
    nodes = "".join(f'JOB {name} node.sub\nVARS {name} line="{line}"\n' for name, line in lines.items())
    told = grid("dag", "submit", grid.write("two.dag", f"{nodes}PARENT A CHILD B\n"), "--wait").stderr
    assert "Left out: .env (secret)" in told
    assert grid.read("made/b") == "a\nhead\na\n"


def test_a_command_runs_in_a_project_with_its_requests_and_hears_what_it_missed(grid):
    grid.write(".gridignore", "data\n")
    grid.write("data", "")
    told = grid(
        "run", "--project-dir", ".", "--cpus", 1, "--memory", "64MB", "--time", "5m", "cat", "data", code=1
    )
    for text in (
        told.stderr,
        grid("why", "1.0").stdout,
        grid("wait", 1, code=1).stderr,
        grid("history", "1.0").stdout,
    ):
        assert "add `transfer_input_files = data`" in text
    assert [grid.job("1.0")[name] for name in ("RequestCpus", "RequestMemory", "BatchRuntime")] == [
        1,
        64,
        300,
    ]
