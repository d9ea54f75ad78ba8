"""What a user does to the ancestors of jobs that have gone ahead, and to those jobs. Slurm is real."""

import pytest

from tests.researcher import until
from tests.testbeds.machine import make_folder, write_file

pytestmark = pytest.mark.parametrize("cluster", ["slurm"], indirect=True)


class Gate:
    """Jobs that begin with `script` run until it is opened."""

    def __init__(self, grid, cluster, name="gate"):
        self._file = make_folder(cluster.sshd.workdir / f"{name}-{grid.folder.name}") / "open"
        self.script = f"until [ -e {self._file} ]; do sleep 0.2; done\n"

    def open(self):
        write_file(self._file, "")


@pytest.fixture
def gate(regular, cluster):
    return Gate(regular, cluster)


def after(*parents, reads):
    return f"dependency = afterok:{':'.join(map(str, parents))}\ntransfer_input_files = {reads}"


def test_a_child_gets_only_what_a_retried_parent_made_last(regular, cluster, gate):
    grid, start = regular, Gate(regular, cluster, "start")
    (grid.folder / "parts").mkdir()
    grid.write("name", "old")
    make = f"{start.script}mkdir parts; cp name parts/$(cat name); cp name parts/last"
    parent = grid.submit(make, "transfer_input_files = name\ntransfer_output_files = parts")
    slow = grid.submit(gate.script)
    child = grid.submit("cat parts/last; ls parts", after(parent, slow, reads="parts"))
    first = grid.await_state(child, "queued")["GridJobId"]
    start.open()
    grid.await_state(parent, "completed")
    grid.write("name", "new")
    grid("retry", parent)
    until(lambda: grid.job(child).get("GridJobId") != first, 30, "the child to be taken back")
    gate.open()
    grid("wait", child)
    assert grid.read(f"out.{child}.0") == "newlast\nnew\n"


def test_the_later_batch_has_the_last_word_though_it_came_home_first(regular, gate):
    grid = regular
    earlier = grid.submit(f"{gate.script}echo earlier >file")
    later = grid.submit("echo later >file", "project_dir = .")
    grid.await_state(later, "completed")
    child = grid.submit("cat file", after(earlier, later, reads="file"))
    said = grid("wait", "--safe", code=None).stderr
    gate.open()
    grid("wait", child)
    assert grid.read(f"out.{child}.0") == "later\n"
    assert f"as {earlier}.0 may make a file" in said


def test_a_job_whose_input_is_fetched_is_not_called_safe(regular, gate):
    grid = regular
    maker = grid.submit(f"{gate.script}echo made >big", "intermediate_files = big")
    endless = grid.submit("sleep 600")
    child = grid.submit("cat big", after(maker, endless, reads="big"))
    grid.await_state(child, "queued")
    gate.open()
    grid.await_state(maker, "completed")
    grid("fetch", maker)
    assert "Waiting for this computer: 1 job" in grid("wait", "--safe", code=1).stderr


def test_a_node_that_is_removed_before_its_turn_does_not_run(regular, gate):
    grid = regular
    grid.write("node.sh", f"#!/bin/sh\n{gate.script}", 0o755)
    grid.write("node.sub", "executable = node.sh\nqueue\n")
    jobs = "".join(f"JOB {name} node.sub\n" for name in "abc")
    grid.write("work.dag", f"{jobs}PARENT a CHILD b\nPARENT b CHILD c\n")
    dag = grid.json("dag", "submit", "work.dag")["cluster"]
    grid("wait", "--safe")
    second = next(job["ClusterId"] for job in grid.jobs() if job.get("DAGNodeName") == "b")

    def counts():
        return next(batch["counts"] for batch in grid.client.batches()["batches"] if batch["cluster"] == dag)

    grid("hold", second)
    until(lambda: counts().get("held") == 1, 30, "`grid q` to count the held node")
    grid("rm", second)
    until(lambda: counts().get("removed") and "held" not in counts(), 30, "it to count the removed one")
    gate.open()
    grid("wait", dag, code=1)
    states = {node["name"]: node["state"] for node in grid.json("dag", "status", dag, "--nodes")}
    assert states == {"a": "done", "b": "failed", "c": "futile"}
