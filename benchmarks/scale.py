"""A manager with very many jobs queued, beside one with few: `python -m benchmarks.scale [SIZE...]`."""

import argparse
import asyncio
import contextlib
import itertools
import statistics
import threading
import time

import psutil

from gridmanager.client import Client
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from tests.researcher import Researcher, until

SMALL = 6000
"""The queue whose rate of dispatch the others are compared with, taking turns."""
WARM_UP, TIMED, ROUNDS = 500, 5000, 3
PER_SHAPE = 1000
JOB = "executable = /bin/true\ntransfer_executable = false\narguments = $(Process)\n"
GATED = "concurrency_limits = gate:2\n"
COLUMNS = (
    "submit s",
    "stall s",
    "restart s",
    "grid q s",
    "jobs/s",
    "of small",
    "lowest",
    "highest",
    "peak MB",
)


def four_clusters(grid, size):
    grid.write("job.sub", f"{JOB}{GATED}queue {size // 4}\n")
    for _ in range(4):
        grid("submit", "job.sub", timeout=3600)


def many_shapes(grid, size):
    memory = f"kind = 1 + $(Process) / {PER_SHAPE}\nrequest_memory = 1\nrequest_disk = $INT(kind)\n"
    grid.write("job.sub", f"{JOB}{GATED}{memory}queue {size}\n")
    grid("submit", "job.sub", timeout=3600)


def clusters_of_ten(grid, size):
    """The first is submitted, and the rest are copied from it in this process, which is much quicker."""
    grid.write("job.sub", f"{JOB}{GATED}queue 10\n")
    grid("submit", "job.sub")
    grid.stop()

    async def copy():
        queue = Queue(database := Database(grid.client.home.database))
        ad, differences = queue.store.cluster(1).attributes, [{"Arguments": str(n)} for n in range(10)]
        while (id := queue.reserve()) <= size // 10:
            queue.stage(id, str(id), {**ad, "ClusterId": id}, differences)
            if id % 1000 == 0:
                await queue.durable()
        queue.commit()
        database.close()

    asyncio.run(copy())
    grid("daemon", "start")


LAYOUTS = {"clusters": four_clusters, "tens": clusters_of_ten, "shapes": many_shapes}


def timed(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def longest_stall(grid, work):
    """The longest that a request had to wait during the work."""
    client, over, waits = Client(grid.home, start=False), threading.Event(), [0]

    def ask():
        while not over.wait(0.05):
            waits.append(timed(client.status))

    (asker := threading.Thread(target=ask)).start()
    try:
        work()
    finally:
        over.set()
        asker.join()
    return max(waits)


def set_gate(grid, limit):
    """Until it opens, a concurrency limit keeps the jobs idle."""
    draft = grid.write("config", f"[sites.local]\nmax_jobs = 2\n[pool.limits]\ngate = {limit}\n")
    draft.replace(grid.home / "config.toml")


def peak_megabytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) * 1024 / 1e6


def dispatch(grid):
    """Jobs a second, while the gate is open."""

    def unfinished():
        return sum(grid.client.status()["jobs"].values())

    def reach(count):
        while (left := unfinished()) > count:
            time.sleep(0.1)
        return left, time.perf_counter()

    size = unfinished()
    set_gate(grid, 1_000_000)
    before, start = reach(size - WARM_UP)
    after, end = reach(before - TIMED)
    set_gate(grid, 1)
    until(lambda: grid.client.status()["jobs"].keys() <= {"idle"})
    assert not list(grid.client.jobs(constraint="ExitCode =!= 0", scope="history", limit=1))
    return (before - after) / (end - start)


@contextlib.contextmanager
def gated():
    with Researcher() as grid:
        grid.home.mkdir()
        set_gate(grid, 1)
        grid("daemon", "start")
        yield grid


def small_rate():
    with gated() as grid:
        four_clusters(grid, SMALL)
        return dispatch(grid)


def measure(fill, size):
    with gated() as grid:
        row = {}
        if fill is clusters_of_ten:
            fill(grid, size)
        else:
            row["stall s"] = longest_stall(grid, lambda: row.update({"submit s": timed(fill, grid, size)}))
        before = peak_megabytes(psutil.Process(grid.manager()["pid"]))
        grid.kill_manager()
        row["restart s"] = timed(grid, "daemon", "start")
        row["grid q s"] = max(timed(grid, "q") for _ in range(2))
        manager = psutil.Process(grid.manager()["pid"])
        rates = [(dispatch(grid), small_rate()) for _ in range(ROUNDS)]
        ratios = [own / small for own, small in rates]
        row["jobs/s"] = statistics.median(own for own, _ in rates)
        row |= {"of small": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
        return row | {"peak MB": max(before, peak_megabytes(manager))}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, metavar="SIZE", default=[100_000, 1_000_000])
    parser.add_argument("--layout", action="append", choices=LAYOUTS, help="by default, all")
    options = parser.parse_args()
    if min(options.sizes) < (least := (ROUNDS + 1) * SMALL) or any(size % 20 for size in options.sizes):
        parser.error(f"a size must be a multiple of 20, and at least {least}")
    print(f"clusters: four; tens: clusters of ten jobs; shapes: another request for every {PER_SHAPE} jobs")
    print(f"{'layout':9}{'jobs':>10}", *(f"{name:>10}" for name in COLUMNS))
    for layout, size in itertools.product(options.layout or LAYOUTS, options.sizes):
        row = measure(LAYOUTS[layout], size)
        cells = (f"{row[name]:10.2f}" if name in row else f"{'-':>10}" for name in COLUMNS)
        print(f"{layout:9}{size:10,}", *cells, flush=True)


if __name__ == "__main__":
    main()
