"""Work that goes on with the manager killed.

Slurm and Grid Engine are real. A limit on submitted jobs needs an accounting database, so a script in front
of `sbatch` injects that, and the refusal of submits from a node.
"""

import collections
import re

import psutil
import pytest

from tests import processes
from tests.processes import has_variable
from tests.researcher import Researcher, until
from tests.testbeds import Cluster, Missing, Slurm
from tests.testbeds.machine import make_folder, write_file

SAFE = "Safe to close"
LIMIT = """
    exec 9>>~/sbatch.lock; flock 9
    more=$(echo "$*" | sed -n 's/.*--array=1-\\([0-9]*\\).*/\\1/p')
    if [ $(($(squeue -h -r | wc -l) + ${{more:-1}})) -gt {} ]; then
        echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1
    fi
    exec "$real" "$@"
"""
NOT_FROM_NODES = """
    pid=$$
    while [ "$pid" -gt 1 ]; do
        [ "$(cat /proc/$pid/comm)" != slurmstepd ] || { echo 'sbatch: error: Access denied' >&2; exit 1; }
        pid=$(sed -n 's/^PPid:\\s*//p' /proc/$pid/status)
    done
    exec "$real" "$@"
"""


@pytest.fixture(scope="module")
def _slurms():
    try:
        batches = Slurm(cpus=8), Slurm(cpus=4)
    except Missing as missing:
        pytest.skip(str(missing))
    with Cluster(batches[0]) as north, Cluster(batches[1]) as south:
        yield north, south


@pytest.fixture
def slurms(_slurms):
    yield _slurms
    for cluster in _slurms:  # a test that failed has left jobs waiting
        cluster.batch.run("scancel", f"--user={cluster.sshd.user}")


@pytest.fixture
def north(slurms):
    return slurms[0]


def batch_jobs(cluster):
    command = ("squeue", "-h") if cluster.dialect == "slurm" else ("qstat", "-u", "*")
    return cluster.batch.run(*command).stdout


def is_outside_jobs(process, user):
    try:
        in_a_job = any(each.name() in ("slurmstepd", "sge_shepherd") for each in process.parents())
        return process.username() == user and not in_a_job
    except psutil.NoSuchProcess:
        return False


class Night:
    """Jobs that begin with `script` wait until the manager is dead, and note that they have run."""

    def __init__(self, grid, *clusters):
        self.grid, self.clusters = grid, clusters
        self.folder = make_folder(clusters[0].sshd.workdir / f"night-{grid.root.name}")
        self.folder.chmod(0o777)
        self.notes = write_file(self.folder / "notes", "", 0o666)
        self.script = f"until [ -e {self.folder}/go ]; do sleep 0.2; done\necho $1 >>{self.notes}\n"

    def fall(self, code=0):
        """Kill the manager as soon as it has handed over, and return what it said."""
        said = self.grid("wait", "--safe", code=code).stderr.splitlines()
        self.grid.kill_manager()
        until(lambda: not self.grid.processes(), what="the helpers to end")
        until(lambda: not self.on_login_nodes(), what="our processes to leave the login nodes")
        self.go()
        return said[-1] if code == 0 else "\n".join(said)

    def go(self):
        write_file(self.folder / "go", "")

    def on_login_nodes(self):
        """The user's processes that were started through SSH, and not by a batch system."""
        markers = [marker for cluster in self.clusters for marker in cluster.sshd.marker.items()]
        found = processes.find(self.grid.made, lambda pid: any(has_variable(pid, *each) for each in markers))
        return [process for process in found if is_outside_jobs(process, self.clusters[0].sshd.user)]

    def ran(self):
        return self.notes.read_text().split()

    def rest(self, runs, seconds=90):
        """Wait until the sites have nothing more to do, after so many runs. Returns those."""
        until(lambda: len(self.ran()) >= runs, seconds, f"{runs} runs")
        until(lambda: not any(map(batch_jobs, self.clusters)), what="the sites to be idle")
        assert not self.grid.manager()["running"]
        assert not self.on_login_nodes()
        return self.ran()


def check_sweep(night, count, commands="", seconds=120):
    grid = night.grid
    id = grid.submit(f"{night.script}echo result $1", commands, count=count)
    assert SAFE in night.fall()
    assert sorted(map(int, night.rest(count, seconds))) == list(range(count))
    grid("wait", timeout=seconds)
    assert len(night.ran()) == count
    assert all(grid.read(f"out.{id}.{proc}") == f"result {proc}\n" for proc in range(count))
    return grid.jobs(id)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_sweep_over_two_sites_finishes_alone(grid, slurms, count):
    for name, cluster in zip(("north", "south"), slurms, strict=True):
        grid.add_site(name, cluster)
        grid.configure(name, f"max_idle = {count // 5}")
    jobs = check_sweep(Night(grid, *slurms), count, seconds=3 * count)
    assert {job["AssignedSite"] for job in jobs} == {"north", "south"}


@pytest.mark.parametrize(("count", "most"), [(24, 6), pytest.param(500, 20, marks=pytest.mark.soak)])
def test_a_sweep_passes_a_limit_on_submitted_jobs(grid, north, count, most):
    grid.add_site("north", north)
    with north.replace("sbatch", LIMIT.format(most)):
        check_sweep(Night(grid, north), count, seconds=5 * count)


def test_a_limit_of_one_job_is_not_called_safe(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    with north.replace("sbatch", LIMIT.format(1)):
        grid.submit(night.script, "+ReuseAllocation = false", count=2)
        assert "1 job, as north's limit on jobs leaves no room" in night.fall(code=1)
        assert night.rest(1) == ["0"]
        grid("wait")


@pytest.mark.parametrize("cluster", ["sge"], indirect=True)
@pytest.mark.parametrize(("count", "most"), [(12, 5), pytest.param(500, 20, marks=pytest.mark.soak)])
def test_a_sweep_finishes_alone_on_grid_engine(grid, cluster, count, most):
    grid.add_site("north", cluster)
    grid.configure("north", f"max_jobs = {most}")
    check_sweep(Night(grid, cluster), count, seconds=120 + count)


@pytest.mark.soak
def test_where_nodes_cannot_submit_what_the_schedulers_take_finishes_alone(grid, slurms):
    north, south = slurms
    grid.add_site("north", north)
    grid.add_site("south", south)
    with north.replace("sbatch", NOT_FROM_NODES), south.replace("sbatch", NOT_FROM_NODES):
        jobs = check_sweep(Night(grid, *slurms), 1000, seconds=3000)
    assert {job["AssignedSite"] for job in jobs} == {"north", "south"}


def test_where_nodes_cannot_submit_the_rest_waits_for_home_and_says_so(grid, north):
    grid.add_site("north", north)
    grid.configure("north", "max_jobs = 4")
    night = Night(grid, north)
    with north.replace("sbatch", NOT_FROM_NODES):
        grid.submit(night.script, count=10)
        said = night.fall(code=1)
        assert "6 jobs, as north's nodes cannot submit jobs" in said and SAFE not in said
        assert len(night.rest(4)) == 4
        grid("wait")
    assert sorted(map(int, night.ran())) == list(range(10))


@pytest.mark.parametrize("limit", ["max_materialize = 2", "concurrency_limits = licence"])
def test_limits_hold_across_sites(grid, slurms, limit):
    grid.add_site("north", slurms[0])
    grid.add_site("south", slurms[1])
    with open(grid.home / "config.toml", "a") as config:
        config.write("\n[pool.limits]\nlicence = 2\n")
    night = Night(grid, *slurms)
    log = write_file(night.folder / "overlap", "", 0o666)
    grid.submit(f"echo 1 >>{log}\n{night.script}sleep 0.3; echo -1 >>{log}", limit, count=6)
    assert SAFE in night.fall()
    night.rest(6)
    steps = list(map(int, log.read_text().split()))
    assert max(sum(steps[:end]) for end in range(len(steps))) <= 2
    grid("wait")


def test_cancelling_all_jobs_at_the_site_starts_no_more(grid, north):
    grid.add_site("north", north)
    grid.configure("north", "max_jobs = 2")
    night = Night(grid, north)
    id = grid.submit(f"{night.script}sleep 600", count=5)
    assert SAFE in night.fall()
    until(lambda: len(night.ran()) == 2)
    north.batch.run("scancel", f"--user={north.sshd.user}")
    assert sorted(night.rest(2)) == ["0", "1"]
    grid("rm", id)
    grid("wait", code=1)


def test_a_job_is_retried_by_its_exit_code(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    script = f'n=$(grep -c "^$1" {night.notes}); echo try $n; [ $1 = 0 ] && [ $n = 3 ] || exit 7'
    id = grid.submit(night.script + script, "max_retries = 2\nlog = log", count=2)
    assert SAFE in night.fall()
    assert sorted(night.rest(6)) == list("000111")
    grid("wait", code=1)
    assert [(job["ExitCode"], job["NumJobStarts"]) for job in grid.jobs(id)] == [(0, 3), (7, 3)]
    assert len(night.ran()) == 6 and grid.read(f"out.{id}.0") == "try 3\n"


def test_a_batch_that_only_fails_is_paused(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    id = grid.submit(f"{night.script}exit 1", "+PauseAfterFailures = 3\nrequest_cpus = 4", count=20)
    assert SAFE in night.fall()
    runs = len(night.rest(3))
    assert runs <= 5
    grid("wait", code=1)
    states = collections.Counter(job["GridState"] for job in grid.jobs(id))
    assert states == {"failed": runs, "held": 20 - runs} and len(night.ran()) == runs


def test_a_chain_of_dependencies_hands_its_files_on(grid, north):
    grid.add_site("north", north)
    night, id = Night(grid, north), None
    for name, work in (
        ("split", "mkdir parts; echo 3 >parts/0; echo 4 >parts/1"),
        ("square", "#SBATCH -a 0-1\nn=$(cat parts/$SLURM_ARRAY_TASK_ID); echo $((n * n)) >square.$n"),
        ("sum", "echo $(cat square.?) >all"),
    ):
        directive, _, work = work.rpartition("\n")
        grid.write(f"{name}.sh", f"#!/bin/sh -e\n{directive}\n{night.script}{work}\n")
        options = [f"--dependency=afterok:{id}"] if id else []
        id = grid("sbatch", "--parsable", *options, f"{name}.sh", name).stdout.strip()
    assert SAFE in night.fall()
    assert night.rest(4) == ["split", "square", "square", "sum"]
    grid("wait")
    assert grid.read("all") == "9 16\n" and len(night.ran()) == 4


def test_lines_that_parents_append_are_joined_and_rewrites_are_not(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    grid.write("table.csv", "heading\n")
    grid.write("status", "")
    i = "$SLURM_ARRAY_TASK_ID"
    grid.write("add.sh", f"#!/bin/sh\n{night.script}echo {i} >>table.csv\necho {i} >status\n")
    grid.write("show.sh", f"#!/bin/sh\n{night.script}cat table.csv status\n")
    first = grid("sbatch", "--parsable", "--array=1-2", "add.sh", "add").stdout.strip()
    grid("sbatch", f"--dependency=afterok:{first}", "-o", "shown", "show.sh", "show")
    assert SAFE in night.fall()
    night.rest(3)
    grid("wait")
    assert grid.read("shown") == "heading\n1\n2\n2\n"


def test_intermediate_files_pass_down_a_chain(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    make = f"{night.script}mkdir big; seq 300000 >big/numbers; seq 300000 >large"
    first = grid.submit(make, "intermediate_files = big\ntransfer_output_files = large")
    commands = f"dependency = afterok:{first}\ntransfer_input_files = big, large"
    second = grid.submit(f"{night.script}cmp big/numbers large && wc -l <large", commands)
    assert SAFE in night.fall()
    night.rest(2)
    grid("wait")
    assert grid.read(f"out.{second}.0") == "300000\n" and not (grid.folder / "big").exists()


def write_dag(grid, night, width):
    """`top` fans out to pairs, and in to `sum`. `flaky` needs a retry, and `bad` fails before `never`."""
    grid.write(
        "node.sh",
        f"#!/bin/sh -e\n{night.script}"
        "case $1:$2 in bad:* | flaky:0) exit 3 ;; esac\n"
        "cat /dev/null $(ls *.txt 2>/dev/null) | wc -l >$1.new; echo $1 >>$1.new; mv $1.new $1.txt\n",
        0o755,
    )
    grid.write(
        "node.sub",
        "executable = node.sh\narguments = $(JOB) $(RETRY)\ntransfer_input_files = $(needs)\nqueue\n",
    )
    parents = {"top": [], "flaky": ["top"], "bad": ["top"], "never": ["bad"]}
    for number in range(width):
        parents |= {f"a{number}": ["top"], f"b{number}": [f"a{number}"]}
    parents["sum"] = ["flaky", *(f"b{number}" for number in range(width))]
    lines = ["RETRY flaky 2", "RETRY bad 1", "CATEGORY a0 few", "CATEGORY a1 few", "MAXJOBS few 1"]
    for name, above in parents.items():
        needs = ",".join(f"{parent}.txt" for parent in above)
        lines += [f"JOB {name} node.sub", f'VARS {name} needs="{needs}"']
        lines += [f"PARENT {' '.join(above)} CHILD {name}"] * bool(above)
    grid.write("work.dag", "\n".join(sorted(lines, key=lambda line: not line.startswith("JOB"))) + "\n")


def dag_outcome(grid, night):
    grid("wait", code=1, timeout=900)
    nodes = {node["name"]: (node["state"], node["retries"]) for node in grid.json("dag", "status", "--nodes")}
    rescue = re.sub(r".*\d:\d\d.*", "DATE", grid.read("work.dag.rescue001")).replace(str(grid.folder), "")
    files = {path.name: path.read_text() for path in grid.folder.glob("*.txt")}
    return nodes, rescue, files, sorted(night.ran())


@pytest.mark.parametrize("width", [3, pytest.param(98, marks=pytest.mark.soak)])
def test_a_dag_ends_as_it_does_with_the_manager_there(grid, north, width):
    with Researcher() as present:
        present.add_site("north", north)
        present.configure("north", "max_backlog = 0")
        (day := Night(present, north)).go()
        write_dag(present, day, width)
        present("dag", "submit", "work.dag")
        expected = dag_outcome(present, day)
    assert expected[0]["never"] == ("futile", 0) and expected[0]["flaky"] == ("done", 1)
    assert expected[2]["sum.txt"] == f"{2 * width + 2}\nsum\n"

    grid.add_site("north", north)
    write_dag(grid, night := Night(grid, north), width)
    grid("dag", "submit", "work.dag")
    assert SAFE in night.fall()
    assert sorted(night.rest(2 * width + 6, 120 + 5 * width)) == expected[3]
    assert dag_outcome(grid, night) == expected


def test_only_what_needs_home_waits_for_it(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    grid.write("node.sh", f"#!/bin/sh\n{night.script}", 0o755)
    grid.write("node.sub", "executable = node.sh\narguments = $(JOB)\nqueue\n")
    jobs = "".join(f"JOB {name} node.sub\n" for name in "abcd")
    grid.write("work.dag", f"{jobs}SCRIPT PRE c /bin/true\nPARENT a CHILD b c\nPARENT c CHILD d\n")
    grid("dag", "submit", "work.dag")
    said = night.fall(code=1)
    assert "1 job, as their nodes have scripts that run here" in said and "1 job, as they follow" in said
    assert night.rest(2) == ["a", "b"]
    grid("wait")
    assert night.ran() == list("abcd")


def test_stopping_the_manager_hands_over_first(grid, north):
    grid.add_site("north", north)
    night = Night(grid, north)
    grid.submit(night.script, count=3)
    assert SAFE in grid("daemon", "stop").stderr
    night.go()
    assert len(night.rest(3)) == 3
