"""Parallel jobs on a real Slurm and Grid Engine, whose two nodes are apart, with real PVM and Open MPI."""

import pytest

from tests.researcher import until
from tests.testbeds import Cluster, GridEngine, Missing, Slurm
from tests.testbeds.machine import find_program

PARALLEL = "universe = parallel\nmachine_count = 2\nrequest_cpus = 2\n"
MASTER_AND_WORKERS = r"""
    #include <pvm3.h>
    #include <stdio.h>
    #include <unistd.h>
    int main(void) {
        int parent = pvm_parent(), workers[4], n;
        char host[64];
        if (parent > 0) {
            pvm_recv(parent, 1); pvm_upkint(&n, 1, 1);
            n *= n; gethostname(host, sizeof host);
            pvm_initsend(PvmDataDefault); pvm_pkint(&n, 1, 1); pvm_pkstr(host); pvm_send(parent, 2);
            return pvm_exit();
        }
        if (pvm_spawn("squares", 0, PvmTaskDefault, "", 4, workers) != 4) return 1;
        for (int i = 0; i < 4; i++) {
            pvm_initsend(PvmDataDefault); pvm_pkint(&i, 1, 1); pvm_send(workers[i], 1);
        }
        for (int i = 0; i < 4; i++) {
            pvm_recv(workers[i], 2); pvm_upkint(&n, 1, 1); pvm_upkstr(host);
            printf("%d %s\n", n, host);
        }
        return pvm_exit();
    }
"""
RANKS = r"""
    #include <mpi.h>
    #include <stdio.h>
    #include <stdlib.h>
    int main(int argc, char **argv) {
        int rank, sum;
        MPI_Init(&argc, &argv);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank);
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        printf("%s %d\n", getenv("GRID_NODE"), sum);
        return MPI_Finalize();
    }
"""


@pytest.fixture(scope="module", params=["slurm", pytest.param("sge", marks=pytest.mark.soak)])
def cluster(request):
    try:
        find_program("pvmd", "PVM")
        batch = (
            Slurm(nodes=2, cpus=2, apart=True) if request.param == "slurm" else GridEngine(nodes=2, cpus=2)
        )
        with Cluster(batch) as cluster:
            yield cluster
    except Missing as missing:
        pytest.skip(str(missing))


def run(grid, script, commands=""):
    id = grid.submit(script, PARALLEL + commands)
    ad = grid.await_state(id, "completed", "failed", "held")
    assert ad.get("ExitCode") == 0, (ad.get("HoldReason"), grid.read(f"err.{id}.0"))
    return grid.read(f"out.{id}.0").splitlines()


def test_pvm_has_workers_on_both_nodes_and_its_daemons_end_with_the_job(regular, cluster):
    regular.write("squares.c", MASTER_AND_WORKERS)
    script = """
        cc -o squares squares.c -lpvm3 || exit
        { echo "* ep=$PWD wd=$PWD"; cat "$GRID_HOSTFILE"; } >pvm.hosts
        echo quit | pvm pvm.hosts >&2
        ./squares
    """
    lines = run(regular, script, "transfer_input_files = squares.c\nenvironment = PVM_TMP=/var/tmp")
    squares, hosts = zip(*map(str.split, lines), strict=True)
    assert squares == ("0", "1", "4", "9")
    assert sorted(hosts) == ["node1", "node1", "node2", "node2"]
    until(lambda: not cluster.batch.processes_named("pvmd"))
    assert len(list(cluster.batch.folder.glob("node*-disk/pvmd.*"))) < 2  # the other node's could tidy up


@pytest.mark.but_for(cluster="sge")
def test_open_mpi_starts_its_daemons_through_the_remote_shell(regular):
    regular.write("ranks.c", RANKS)
    script = """
        mpicc -o ranks ranks.c || exit
        # As one that was built without support for the batch system.
        export OMPI_MCA_plm=rsh OMPI_MCA_ras=^slurm OMPI_MCA_ess=^slurm
        mpirun --bind-to none --hostfile "$GRID_MACHINEFILE" ./ranks
    """
    lines = run(regular, script, "transfer_input_files = ranks.c\nenvironment = TMPDIR=/var/tmp")
    assert sorted(lines) == ["node1 6", "node1 6", "node2 6", "node2 6"]


def test_commands_run_on_the_other_node_as_tasks_of_the_job(regular):
    script = """
        other=$(grep -vx "$GRID_NODE" "$GRID_HOSTFILE"); echo "$GRID_NODE $other"
        echo up | "$GRID_RSH" $other 'tr a-z A-Z; echo $(uname -n) $MINE; exit 3'
        echo "exit $?"
        "$GRID_RSH" $other '"$GRID_RSH"' $GRID_NODE uname -n
        "$GRID_RSH" $other touch made-there
    """
    nodes, *lines = run(regular, script, "environment = MINE=own")
    first, other = nodes.split()
    assert {first, other} == {"node1", "node2"}
    assert lines == ["UP", f"{other} own", "exit 3", first]
    assert (regular.folder / "made-there").exists()


def test_a_removed_job_leaves_no_daemon(regular, cluster):
    script = """
        cp /bin/sleep lingerer
        for node in $(cat "$GRID_HOSTFILE"); do "$GRID_RSH" -n "$node" 'setsid -f ./lingerer 600'; done
        sleep 600
    """
    id = regular.submit(script, PARALLEL)
    until(lambda: len(cluster.batch.processes_named("lingerer")) == 2)
    regular("rm", id)
    until(lambda: not cluster.batch.processes_named("lingerer"))
