"""A peer for short jobs, as a program: `peers.py NAME FOLDER JOBS SLOTS`.

It runs the jobs for each line that it reads, and prints a line when it is ready for more. It imports nothing
of ours, because HyperQueue forks its whole process for each task, and so is half as fast in a large one.
"""

import contextlib
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor


@contextlib.contextmanager
def hyperqueue(folder, slots):
    from hyperqueue import LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with (
        LocalCluster(folder, WorkerConfig(cores=slots)) as cluster,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        yield lambda jobs: client.submit(_hyperqueue_client, cluster.cluster.server_dir, jobs).result()


def _hyperqueue_client(folder, jobs):
    from hyperqueue import Client, Job

    client, job = Client(folder), Job(default_workdir=folder)
    quiet, done = {"stdout": None, "stderr": None}, os.path.join(folder, "done")
    job.program(["mkdir", done], deps=[job.program(["/bin/true"], **quiet) for _ in range(jobs)], **quiet)
    client.submit(job)
    # `wait_for_jobs` looks only once a second, which would flatter us.
    for _ in range(60_000):
        if os.path.exists(done):
            break
        time.sleep(0.01)
    os.rmdir(done)


@contextlib.contextmanager
def parsl(folder, slots):
    import parsl
    from parsl.executors import HighThroughputExecutor

    @parsl.python_app
    def run():  # a bash_app would start a shell as well
        import subprocess

        return subprocess.call(["/bin/true"])

    def work(jobs):
        assert not any(future.result() for future in [run() for _ in range(jobs)])

    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=slots, prefetch_capacity=64, encrypted=False
    )
    quiet = {"usage_tracking": 0, "initialize_logging": False, "strategy": "none"}
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # it starts parts by name
    with parsl.load(parsl.Config([executor], run_dir=folder, **quiet)):
        yield work


def main(name, folder, jobs, slots):
    with {"hyperqueue": hyperqueue, "parsl": parsl}[name](folder, int(slots)) as work:
        work(1)
        print("ready", flush=True)
        for _ in sys.stdin:
            work(int(jobs))
            print("ready", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
