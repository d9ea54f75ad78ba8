"""What a manager costs while nothing happens: `python -m benchmarks.idle [SITES...]`."""

import sys
import time

import psutil

from tests.researcher import Researcher
from tests.testbeds import Cluster, Slurm

SETTLING, MEASURING = 300, 180


def spent(grid):
    """Seconds of processor time, of the manager and its helpers."""
    manager = psutil.Process(grid.manager()["pid"])
    return sum(sum(process.cpu_times()[:4]) for process in (manager, *manager.children(recursive=True)))


def measure(count):
    """The sites are one real Slurm under several names."""
    with Cluster(Slurm()) as cluster, Researcher() as idle, Researcher() as waiting:
        cluster.batch.run("scontrol", "update", f"PartitionName={cluster.batch.queue}", "State=DOWN")
        for site in (f"site{number}" for number in range(count)):
            idle.add_site(site, cluster)
            waiting.add_site(site, cluster)
            waiting.submit("true", "", "--site", site, count=20)
        time.sleep(SETTLING)
        queues = {"an empty queue": idle, "jobs that wait": waiting}
        before, calls = {name: spent(grid) for name, grid in queues.items()}, cluster.calls("squeue")
        time.sleep(MEASURING)
        for name, grid in queues.items():
            print(f"{count} sites, {name}: {(spent(grid) - before[name]) / MEASURING:.2%} of a core")
        rate = (cluster.calls("squeue") - calls) / count / MEASURING * 60
        print(f"{count} sites: {rate:.1f} queries a minute for each scheduler")


if __name__ == "__main__":
    for size in sys.argv[1:] or (1, 10):
        measure(int(size))
