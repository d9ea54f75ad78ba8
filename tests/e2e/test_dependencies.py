"""Jobs with a `dependency`: when they start, and which files they get."""

import itertools
import re

import pytest

from tests.researcher import until

_NUMBERS = itertools.count()


@pytest.fixture
def grid(module_grid):
    with module_grid.turn():
        yield module_grid


def submit(grid, line, dependency="", *commands, count=1, site="local"):
    """A job that runs a shell line in a copy of the folder, with its proc as $1."""
    script = grid.write(f"step{next(_NUMBERS)}.sh", f"#!/bin/sh -e\n{line}\n", 0o755)
    lines = [f"executable = {script.name}", "arguments = $(Process)", "project_dir = ."]
    grid.write("job.sub", "\n".join([*lines, f"dependency = {dependency}", *commands, f"queue {count}"]))
    return grid.json("submit", "job.sub", "--site", site)["cluster"]


def wait(grid, *ids):
    return grid.client.wait(list(map(str, ids)), 90)["outcome"]


def release(grid, *ids):
    grid.client.act("release", list(map(str, ids)))


def states(grid, *ids):
    return [ad["GridState"] for ad in grid.jobs(*ids)]


def test_two_pipelines_in_one_folder_keep_their_own_data_and_scripts(grid):
    def pipeline(word):
        grid.write("input", word)
        first = submit(grid, "mkdir empty; cat input >mid; echo 1 >trail")
        second = submit(grid, "rmdir empty; echo 2 >>trail", f"afterok:{first}", "hold = true")
        return first, second, submit(grid, f"cat mid trail extra >result.{word}", f"afterok:{second}")

    grid.write("mid", "stale")
    grid.write("extra", "as submitted")
    grid.write(".gridignore", "empty/\ntrail\n")
    one = pipeline("one")
    wait(grid, one[0])
    two = pipeline("two")
    wait(grid, two[0])
    assert grid.read("mid") == "two"
    assert f"It waits for afterok:{one[1]}, and {one[1]}.0 is held" in grid("why", one[2]).stdout
    assert f"{one[2]} waits for afterok:{one[1]}" in grid("q").stdout
    assert f"waits for afterok:{two[1]}" in grid("q", two[2]).stdout
    assert states(grid, one[2], two[2]) == ["idle", "idle"]
    for script in (*grid.folder.glob("step*.sh"), grid.folder / "extra"):
        script.write_text("exit 1")
    grid.kill_manager()
    for ids in (two, one):
        release(grid, ids[1])
        assert wait(grid, *ids) == "succeeded"
    assert [grid.read(f"result.{word}") for word in ("one", "two")] == [
        f"{word}1\n2\nas submitted" for word in ("one", "two")
    ]


def test_of_two_batches_the_later_ones_file_counts_though_it_ended_first(grid):
    first = grid.submit("echo first >version", "hold = true")
    second = grid.submit("echo second >version", "", "--wait")
    last = grid.submit(
        "cat version", f"transfer_input_files = version\ndependency = afterok:{first}:{second}"
    )
    release(grid, first)
    assert wait(grid, last) == "succeeded" and grid.read(f"out.{last}.0") == "second\n"


def test_lines_that_jobs_add_to_one_file_reach_only_their_own_dependents(grid):
    grid.write("table", "head\n")
    ours = submit(grid, "echo $1 >>table", "", "hold = true", count=2)
    theirs = submit(grid, "echo stranger >>table")
    wait(grid, theirs)
    gather = submit(grid, "sort table >sorted", f"afterok:{ours}")
    release(grid, ours)
    assert wait(grid, gather) == "succeeded"
    assert grid.read("sorted").split() == ["0", "1", "head"]


def test_a_failure_holds_the_rest_until_it_is_retried(grid):
    grid.write("code", "1")
    first = submit(grid, "echo made >mid; exit `cat code`")
    second, rescue = (
        submit(grid, "cp mid out", f"afterok:{first}"),
        submit(grid, "cp mid saved", f"afternotok:{first}"),
    )
    third = submit(grid, "cp out last", f"afterany:{second}")
    doomed = submit(grid, "true", f"afterok:{first}", "dependency_failure = remove")
    assert wait(grid, second, rescue, third, doomed) == "failed"
    assert states(grid, second, rescue, third, doomed) == ["held", "completed", "held", "removed"]
    assert (
        f"can never be met: it waits for afterok:{first}, and {first}.0 failed"
        in grid.job(second)["HoldReason"]
    )
    assert grid.read("saved") == "made\n"
    grid.write("code", "0")
    grid.kill_manager()
    grid("retry", first)
    release(grid, second)
    grid.await_state(third, "completed")
    assert grid.read("last") == "made\n"


def test_a_chain_goes_on_from_a_job_that_was_stopped_at_its_time_limit(grid):
    first = submit(grid, "mkdir state; echo 1 >state/step; sleep 600", "", "batch_runtime = 2")
    grid.await_state(first, "held")
    second = submit(grid, "echo 2 >>state/step", f"afterany:{first}")
    third = submit(grid, "echo 3 >>state/step", str(second))
    picky = submit(grid, "true", f"afterok:{first}")
    assert wait(grid, second, third) == "succeeded"
    assert grid.read("state/step") == "1\n2\n3\n"
    assert "stopped at its time limit" in grid.await_state(picky, "held")["HoldReason"]


def test_tasks_wait_for_their_own_counterparts(grid):
    tasks = "MY.ArrayTaskId = 10 * $(Process)", "hold = true"
    first = submit(grid, "echo $1 >part.$1; [ $1 != 1 ]", "", *tasks, count=3)
    reversed_tasks = "MY.ArrayTaskId = 20 - 10 * $(Process)"
    second = submit(grid, "cat part.* >copy.$1", f"aftercorr:{first}", reversed_tasks, count=3)
    single, started = submit(grid, "true", f"afterok:{first}_20"), submit(grid, "true", f"after:{first}")
    assert grid.job(single)["GridDependency"] == f"afterok:{first}.2"
    release(grid, f"{first}.2")
    assert wait(grid, f"{second}.0", single) == "succeeded"
    assert states(grid, second, started) == ["completed", "idle", "idle", "idle"]
    release(grid, first)
    wait(grid, second, started)
    assert states(grid, second, started) == ["completed", "held", "completed", "completed"]
    assert (grid.read("copy.0"), grid.read("copy.2")) == ("2\n", "0\n")


def test_singletons_take_turns_and_names_stand_for_ids(grid):
    name = f"batch_name = chain{next(_NUMBERS)}"
    first = submit(grid, "echo 1 >>log", "singleton", name, "hold = true")
    later = [submit(grid, f"echo {number} >>log", "singleton", name) for number in (2, 3, 4)]
    grid.client.act("remove", [str(later[1])])
    last = submit(grid, "cp log all", "afterok:name=cha?n*")
    assert grid.job(last)["GridDependency"] == f"afterok:{first}:{later[0]}:{later[2]}"
    release(grid, first)
    assert wait(grid, last) == "succeeded"
    assert grid.read("all") == grid.read("log") == "1\n2\n4\n"


def test_a_dependency_is_checked_and_can_be_edited(grid):
    first = submit(grid, "true", "", "hold = true")
    for typed in ("afterok:99999", f"afterok:{first}.1", f"afterok:{first}_1", "afterany:name=absent*"):
        assert "dependency: " in grid("run", "-s", f"dependency={typed}", "true", code=2).stderr
    second, third = (submit(grid, "true", f"afterok:{first}") for _ in range(2))
    grid("edit", second, f"dependency=afterok:{third}")
    assert "only for batches before its own" in grid.await_state(second, "held")["HoldReason"]
    grid("edit", third, "dependency=")
    assert wait(grid, third) == "succeeded"


def test_a_named_input_may_be_an_output_of_a_transfer_or_of_a_finished_job(grid):
    grid.write("far", "fetched")
    fetch = grid.json("data", "copy", "far", "near", "-s", "hold=true")["cluster"]
    made = grid.submit("echo made >edited")
    user = grid.submit(
        "cat near edited", f"transfer_input_files = near, edited\ndependency = afterok:{fetch}:{made}"
    )
    grid("wait", made)
    grid.write("edited", "by hand")
    late = grid.submit("cat edited", f"transfer_input_files = edited\ndependency = afterok:{made}")
    release(grid, fetch)
    assert wait(grid, user, late) == "succeeded"
    assert grid.read(f"out.{user}.0").startswith("fetched")
    assert grid.read(f"out.{late}.0") == "by hand"


def test_outputs_that_were_kept_at_a_site_are_fetched_for_a_dependent(grid, plain_host):
    grid.add_site("north", plain_host)
    grid.configure("north", "output_files = 2")
    first = submit(grid, "mkdir many; for n in 1 2 3 4 5; do echo $n >many/$n; done", site="north")
    until(lambda: grid.job(first).get("KeptOutputs"))
    assert wait(grid, submit(grid, "cat many/* >all", f"afterok:{first}")) == "succeeded"
    assert grid.read("all").split() == list("12345")


def test_a_dag_is_an_ancestor_and_minutes_are_waited_out(grid):
    grid.write("node.sub", "shell = echo made >result\nhold = true\nqueue")
    dag = grid.json("dag", "submit", grid.write("one.dag", "JOB A node.sub"))["cluster"]
    after, later = submit(grid, "cp result copy", f"afterok:{dag}"), submit(grid, "true", f"after:{dag}+60")
    until(lambda: grid.client.act("release", constraint=f"DAGManJobId == {dag}")["changed"])
    grid.await_state(after, "completed")
    assert grid.read("copy") == "made\n"
    assert re.search(r"which is (59|60) min away", grid("why", later).stdout)
