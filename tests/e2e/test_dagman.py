"""The same DAGs under real DAGMan and under ours, side by side; then each resumes from the other's rescue."""

import re
from typing import NamedTuple

import pytest

from tests.e2e.dag_cases import CASES, write_case
from tests.testbeds.dagman import DagMan
from tests.testbeds.machine import Missing


class Outcome(NamedTuple):
    exit_code: int
    nodes: dict
    trace: list
    rescues: dict


def outcome(folder, exit_code):
    """Both write a node status file. Of a node that never ran, DAGMan does not always say that it cannot."""
    found = re.findall(r'Node = "(.*)";\s+NodeStatus = (\d)', (folder / "status").read_text())
    nodes = {name: {"5": "done", "6": "failed"}.get(code, "not run") for name, code in found}
    # Where retries start afresh, HTCondor 23.9 repeats the DAG's own RETRY lines. Later versions do not.
    kept = ("DONE", "RETRY") if folder.name == "case-retries" else "DONE"
    rescues = {
        str(path.relative_to(folder)): sorted(
            line for line in path.read_text().splitlines() if line.startswith(kept) and "_join_" not in line
        )
        for path in [*folder.rglob("*.rescue*"), *folder.rglob("*.save")]
    }
    trace = (folder / "trace").read_text().splitlines()
    (folder / "trace").write_text("")
    return Outcome(exit_code, {k: v for k, v in nodes.items() if "_join_" not in k}, trace, rescues)


def run_both(grid, dagman, folders):
    ids = {}
    for name, (theirs, ours) in folders.items():
        dagman.submit(theirs, "main.dag")
        ids[name] = str(grid.client.dags.submit("main.dag", directory=ours, environment=grid.env)["id"])
    outcomes = {}
    for name, (theirs, ours) in folders.items():
        real = outcome(theirs, dagman.wait(theirs, "main.dag"))
        grid.client.wait([ids[name]])
        outcomes[name] = real, outcome(ours, grid.job(ids[name])["ExitCode"])
    return outcomes


@pytest.fixture(scope="module")
def runs(module_grid):
    """For each case, the first outcomes; and for each that left a rescue file, those after the swap."""
    try:
        system = DagMan()
    except Missing as missing:
        pytest.skip(str(missing))
    module_grid.configure("local", "max_jobs = 8")
    with system as dagman:
        folders = {
            name: (dagman.workspace(f"case-{name}"), module_grid.folder / f"case-{name}") for name in CASES
        }
        for name, pair in folders.items():
            for folder in pair:
                write_case(name, folder)
        first = run_both(module_grid, dagman, folders)
        failed = {name: folders[name] for name in RESUMED}
        for theirs, ours in failed.values():
            for path in list(theirs.rglob("*.rescue*")):
                twin, text = ours / path.relative_to(theirs), path.read_text()
                if twin.exists():
                    path.write_text(twin.read_text())
                twin.write_text(text)
            (theirs / "mended").touch()
            (ours / "mended").touch()
        yield first, run_both(module_grid, dagman, failed), folders


RESUMED = ["diamond", "scripts", "retries", "splices", "subdags", "abort", "final-forgives"]


def assert_same(real, ours):
    assert sorted(ours.trace) == sorted(real.trace)
    assert ours._replace(trace=[]) == real._replace(trace=[])


@pytest.mark.parametrize("name", CASES)
def test_the_outcomes_are_dagmans(runs, name):
    real, ours = runs[0][name]
    assert real.trace and real.nodes
    assert_same(real, ours)


@pytest.mark.parametrize("name", RESUMED)
def test_each_resumes_from_the_others_rescue_file(runs, name):
    before, (real, ours) = runs[0][name][0], runs[1][name]
    assert "main.dag.rescue001" in before.rescues
    if real.exit_code == 0:  # DAGMan leaves them, and its next submit would skip nodes
        retired = {name + ".old" * (".rescue" in name): lines for name, lines in real.rescues.items()}
        real = real._replace(rescues=retired)
    assert_same(real, ours)
    done = {node for node, state in before.nodes.items() if state == "done"} - {"last"}
    assert ours.trace and not done & {line.split()[1] for line in ours.trace}


def test_priorities_give_the_same_order(runs):
    real, ours = runs[0]["throttles"]
    assert [line.split()[1] for line in ours.trace] == ["high", "middle", "low"]
    assert ours.trace == real.trace


def test_both_write_the_files_that_the_dag_asks_for(runs):
    for folder in runs[2]["scripts"]:
        assert re.match(
            r"\*\*\* Node=debugged Type=POST Status=0 .*\nfrom the script\n",
            (folder / "debug.txt").read_text(),
        )
    for folder in runs[2]["diamond"]:
        assert re.search(r'"A" -> "B"', (folder / "main.dot").read_text())
