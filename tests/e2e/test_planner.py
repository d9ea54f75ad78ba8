"""`grid plan` with workflows that Pegasus's own API wrote, over a real Slurm cluster and a real host."""

import shlex
import shutil
from pathlib import Path

import pytest
from Pegasus.api import Job, ReplicaCatalog, Transformation, TransformationCatalog, Workflow

from tests.folders import files_in

EXAMPLE = Path(__file__).parents[2] / "examples" / "planner"
ODD = "it's $(odd) & 100%; a=b"

SPLIT = """#!/bin/sh
mkdir halves
awk 'NR % 2' "$1" >halves/odd
awk '!(NR % 2)' "$1" >"even $2"
"""


@pytest.fixture(scope="module")
def grid(module_grid, slurm, plain_host):
    module_grid.write("../state/config.toml", '[pool]\nlisten = "127.0.0.1"\n')
    for name, cluster in (("north", slurm), ("south", plain_host)):
        module_grid.add_site(name, cluster)
        module_grid.configure(name, 'relay_address = "127.0.0.1"')
    return module_grid


def write_diamond(grid, factor=10):
    """Sums the odd lines at north and the even ones at south, and multiplies the latter."""
    split = Transformation(
        "split", site="local", pfn=str(grid.write("split.sh", SPLIT, 0o755)), is_stageable=True
    )
    sums = [
        Transformation("sum", namespace=site, site=site, pfn="/usr/bin/awk") for site in ("north", "south")
    ]
    join = Transformation("join", site="south", pfn="/bin/sh", is_stageable=False).add_env(
        LABEL="two $$(words)"
    )
    TransformationCatalog().add_transformations(split, *sums, join).write(
        str(grid.folder / "transformations.yml")
    )
    numbers = grid.write("numbers.txt", "1\n2\n3\n4\n5\n")
    workflow = Workflow("diamond").add_replica_catalog(
        ReplicaCatalog().add_replica("local", "numbers", numbers)
    )
    even = f"even {ODD}"
    workflow.add_jobs(
        Job(split, _id="split")
        .add_args("numbers", shlex.quote(ODD))
        .add_inputs("numbers")
        .add_outputs("halves/odd", even),
        Job(sums[0], _id="odd")
        .add_args("'{ s += $1 } END { print s }'", "halves/odd")
        .add_inputs("halves/odd")
        .set_stdout("odd.sum")
        .set_stderr("said/odd")
        .add_pegasus_profile(cores=1, runtime=600),
        Job(sums[1], _id="even")
        .add_args("-v", f"f={factor}", "'{ s += $1 } END { print s * f }'")
        .set_stdin(even)
        .set_stdout("even.sum")
        .add_dagman_profile(retry=1),
        Job(join, _id="join")
        .add_args("-c", "'echo $LABEL $(cat odd.sum even.sum) >result'")
        .add_inputs("odd.sum", "even.sum")
        .add_outputs("result"),
    )
    workflow.write(str(grid.folder / "workflow.yml"))


def run(grid, *options):
    """The sites of the jobs that really ran."""
    cluster = grid.json("plan", "workflow.yml", "--wait", *options).get("cluster")
    ads = (
        list(grid.client.jobs([], f"DAGManJobId == {cluster} && JobUniverse == 5", "all")) if cluster else ()
    )
    assert all(ad["NumJobStarts"] == 1 for ad in ads)  # so no node failed to read its site's replica
    return {ad["DAGNodeName"]: ad["AssignedSite"] for ad in ads}


def test_a_pegasus_workflow_runs_once_and_then_only_what_is_lost_or_changed(grid):
    write_diamond(grid)
    preview = grid.json("plan", "workflow.yml", "--dry-run", "--want", "odd.sum")
    assert [job["id"] for job in preview["jobs"]] == ["split", "odd"]
    assert grid.json("data", "collection") == [] and not (grid.folder / "diamond.plan").exists()

    ran = run(grid)
    assert (ran.keys(), ran["odd"], ran["even"]) == ({"split", "odd", "even", "join"}, "north", "south")
    assert grid.read("output/result") == "two $$(words) 9 60\n"
    assert (grid.read(f"output/even {ODD}"), grid.read("output/said/odd")) == ("2\n4\n", "")
    assert not files_in(grid.folder / "diamond.plan/scratch")

    before = len(grid.jobs())
    assert "Nothing to do" in grid("plan", "workflow.yml", "--wait").stdout
    assert len(grid.jobs()) == before

    (grid.folder / "output/even.sum").unlink()
    (grid.folder / "output/result").unlink()
    told = grid("plan", "workflow.yml", "--dry-run").stdout
    assert "reuse  odd.sum" in told and "run    even (south::sum) at south: even.sum is missing" in told
    assert run(grid).keys() == {"even", "join"}
    assert grid.read("output/result") == "two $$(words) 9 60\n"

    story = grid("data", "provenance", "diamond/result").stdout
    assert "at north" in story and "$ /usr/bin/awk -v f=10" in story and "from diamond/numbers" in story

    write_diamond(grid, factor=100)
    assert [job["id"] for job in grid.json("plan", "workflow.yml", "--dry-run")["jobs"]] == ["even", "join"]
    write_diamond(grid)
    (grid.folder / "output/result").unlink()
    (grid.folder / "output/even.sum").unlink()
    grid("data", "remake", "diamond/result", "--wait")
    assert grid.read("output/result") == "two $$(words) 9 60\n"

    (grid.folder / "numbers.txt").unlink()
    before = len(grid.jobs())
    assert "no job makes numbers" in grid("plan", "workflow.yml", "--force", code=2).stderr
    assert len(grid.jobs()) == before


def test_a_plan_keeps_out_of_a_scratch_folder_that_it_did_not_make(grid):
    write_diamond(grid)
    grid.write("mine/scratch/result", "precious")
    plan = ("plan", "workflow.yml", "--collection", "apart", "--no-submit")
    assert "another --dir" in grid(*plan, "--dir", "mine", code=2).stderr
    assert "another --output" in grid(*plan, "--output", "apart.plan/scratch/out", code=2).stderr


def test_the_example_and_an_input_that_is_staged_once_for_two_jobs(grid, plain_host):
    shutil.copytree(EXAMPLE, folder := grid.folder / "example")
    (grid.folder, outer) = folder, grid.folder
    try:
        grid("data", "register", "texts", "--collection", "reports", "--csv", "texts.csv")
        assert run(grid, "--inputs", "reports", "--site", "south").keys() == {"monday", "tuesday", "count"}
        assert grid.read("output/counts.txt").startswith("the 6\nand 3\nfell 3\nwind 3\n")
        assert [path.name for path in (folder / "output").iterdir()] == ["counts.txt"]
        assert run(grid, "--inputs", "reports") == {}

        grid.write("workflow.yml", grid.read("workflow.yml").replace("tuesday.txt", "monday.txt"))
        options = ("--inputs", "reports", "--site", "south")
        (copy,) = grid.json("plan", "workflow.yml", "--dry-run", *options)["stage_in"]
        assert run(grid, *options).keys() == {"monday", "tuesday", "count"}
        assert grid.read("output/counts.txt").startswith("the 8\n")
        assert grid.json("data", "ls", copy["to"].rpartition("/")[0]) == []
        grid("data", "rm", "-r", copy["to"].rpartition("/")[0])
        assert len(grid.json("data", "list", "reports/monday.txt")[0]["replicas"]) == 1
    finally:
        grid.folder = outer
