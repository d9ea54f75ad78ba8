"""Short jobs. Ours each get a sandbox and a durable record; the peers' get neither."""

import contextlib
import os
import subprocess
import sys

from benchmarks import peers
from benchmarks.batch import ROUND_TRIP
from tests.researcher import Researcher
from tests.testbeds import Cluster, Relay, Slurm

JOBS = 5000
SLOTS = 2


@contextlib.contextmanager
def short_jobs():
    """5,000 runs of /bin/true on 2 slots"""
    with (
        Researcher() as grid,
        peer("hyperqueue", grid.root) as hyperqueue,
        peer("parsl", grid.root) as parsl,
    ):
        grid.configure("local", f"max_jobs = {SLOTS}")
        yield {"gridmanager": _ours(grid), "xargs -P2": _xargs, "HyperQueue": hyperqueue, "Parsl": parsl}


@contextlib.contextmanager
def short_jobs_with_files():
    """5,000 runs of cp on 2 slots, each with an input and an output"""
    with Researcher() as grid, peer("hyperqueue_copies", grid.root) as hyperqueue:
        grid.configure("local", f"max_jobs = {SLOTS}")
        for number in range(JOBS):
            grid.write(f"in.{number}", f"{number}\n")
        lines = [
            "executable = /bin/cp",
            "transfer_executable = false",
            "transfer_input_files = in.$(Process)",
        ]
        grid.write(
            "job.sub", "\n".join([*lines, "arguments = in.$(Process) out.$(Process)", f"queue {JOBS}\n"])
        )
        grid("run", "--", "true")

        def ours():
            grid("submit", "job.sub", "--wait")
            return lambda: peers.remove_copies(grid.folder, JOBS)

        def theirs():
            hyperqueue()
            return lambda: peers.remove_copies(grid.root / "hyperqueue_copies", JOBS)

        yield {"gridmanager": ours, "HyperQueue": theirs}


@contextlib.contextmanager
def glidein():
    """5,000 runs of /bin/true in a glide-in"""
    with Cluster(Slurm()) as cluster, contextlib.ExitStack() as stack:
        contenders = {}
        for name, delay in (("gridmanager, 50 ms away", ROUND_TRIP / 2), ("gridmanager, no delay", 0)):
            relay = stack.enter_context(Relay(cluster.sshd, delay=delay))
            grid = stack.enter_context(Researcher())
            grid.add_site("north", cluster, via=relay)
            grid.configure("north", 'relay_address = "127.0.0.1"')
            grid("glidein", "start", "north", "--cpus", SLOTS, "--idle", "1h")
            contenders[name] = _ours(grid)
        yield contenders


def _ours(grid):
    grid.write("job.sub", f"executable = /bin/true\ntransfer_executable = false\nqueue {JOBS}\n")
    grid("run", "--", "true")
    return lambda: grid("submit", "job.sub", "--wait")


def _xargs():
    env = {**os.environ, "LC_ALL": "C"}
    subprocess.run(["xargs", f"-P{SLOTS}", "-n1", "/bin/true"], input=b"x\n" * JOBS, env=env, check=True)


@contextlib.contextmanager
def peer(name, root, jobs=JOBS):
    """In a network namespace of its own, since HyperQueue's server listens on every address."""
    (folder := root / name).mkdir()
    enclosed = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    command = [*enclosed, sys.executable, "-I", peers.__file__, name, folder, str(jobs), str(SLOTS)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:

        def wait():
            assert b"ready\n" in iter(process.stdout.readline, b""), f"{name} failed"

        def work():
            process.stdin.write(b"\n")
            wait()

        wait()
        yield work
