"""A peer for short jobs, as a program: `peers.py NAME FOLDER JOBS SLOTS`.

It runs the jobs for each line that it reads, and prints a line when it is ready for more. It imports nothing
of ours, because HyperQueue forks its whole process for each task, and so is half as fast in a large one.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


@contextlib.contextmanager
def hyperqueue(folder, slots, command=("/bin/true",)):
    from hyperqueue import LocalCluster
    from hyperqueue.cluster import WorkerConfig

    with (
        LocalCluster(folder, WorkerConfig(cores=slots)) as cluster,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as client,
    ):
        yield lambda jobs: client.submit(
            _hyperqueue_client, cluster.cluster.server_dir, jobs, command
        ).result()


def hyperqueue_copies(folder, slots):
    """Its jobs read and write in one folder."""
    for number in range(int(sys.argv[3])):
        Path(folder, f"in.{number}").write_text(f"{number}\n")
    return hyperqueue(folder, slots, ("/bin/cp", f"{folder}/in.{{}}", f"{folder}/out.{{}}"))


def remove_copies(folder, jobs):
    for number in range(jobs):
        copy = folder / f"out.{number}"
        assert copy.read_text() == f"{number}\n"
        copy.unlink()


def _hyperqueue_client(folder, jobs, command):
    from hyperqueue import Client, Job

    client, job = Client(folder), Job(default_workdir=folder)
    quiet, done = {"stdout": None, "stderr": None}, os.path.join(folder, "done")
    tasks = [job.program([word.format(number) for word in command], **quiet) for number in range(jobs)]
    job.program(["mkdir", done], deps=tasks, **quiet)
    client.submit(job)
    # `wait_for_jobs` looks only once a second, which would flatter us.
    for _ in range(60_000):
        if os.path.exists(done):
            break
        time.sleep(0.01)
    os.rmdir(done)


def increment():
    return lambda number: number + 1


def in_turn(submit, count):
    function = increment()
    assert all(submit(function, number).result() == number + 1 for number in range(count))


@contextlib.contextmanager
def dask(folder, slots, work=None):
    from distributed import Client, LocalCluster

    def together(client, jobs):
        assert sum(client.gather(client.map(increment(), range(jobs), pure=False))) == sum(range(jobs + 1))

    settings = {"threads_per_worker": 1, "dashboard_address": None, "local_directory": folder}
    with LocalCluster(n_workers=slots, **settings) as cluster, Client(cluster) as client:
        yield functools.partial(work or together, client)


def dask_in_turn(folder, slots):
    return dask(
        folder, slots, lambda client, jobs: in_turn(functools.partial(client.submit, pure=False), jobs)
    )


def parsl(folder, slots):
    def run(number):  # a bash_app would start a shell as well
        import subprocess

        return number + 1 + subprocess.call(["/bin/true"])

    return parsl_tasks(folder, slots, run)


@contextlib.contextmanager
def parsl_tasks(folder, slots, function=None):
    import parsl
    from parsl.executors import HighThroughputExecutor

    app = parsl.python_app(function or increment())

    def work(jobs):
        assert sum(future.result() for future in [app(number) for number in range(jobs)]) == sum(
            range(jobs + 1)
        )

    executor = HighThroughputExecutor(
        address="127.0.0.1", max_workers_per_node=slots, prefetch_capacity=64, encrypted=False
    )
    quiet = {"usage_tracking": 0, "initialize_logging": False, "strategy": "none"}
    os.environ["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # it starts parts by name
    with parsl.load(parsl.Config([executor], run_dir=folder, **quiet)):
        yield work


def main(name, folder, jobs, slots):
    with globals()[name](folder, int(slots)) as work:
        work(1)
        print("ready", flush=True)
        for _ in sys.stdin:
            work(int(jobs))
            print("ready", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
