"""The bytes that a three-stage pipeline moves over the home link: `python -m benchmarks.pipeline`.

It runs on real Slurm, and a relay in front of sshd counts all that passes, in both directions.
"""

import time

from tests.researcher import Researcher, until
from tests.testbeds import Cluster, Slurm
from tests.testbeds.relay import Relay

SIZE = 10**9
STAGES = {
    "make": (f"head -c {SIZE} /dev/urandom >raw; cksum <raw", "intermediate_files = raw"),
    "clean": ("cat raw >clean", "transfer_input_files = raw\nintermediate_files = clean"),
    "sum": ("cksum <clean", "transfer_input_files = clean"),
}


def main():
    with Cluster(Slurm()) as cluster, Relay(cluster.sshd) as relay, Researcher() as grid:
        workdir = grid.add_site("north", cluster, via=relay)
        for name, (script, commands) in STAGES.items():
            grid.write(f"{name}.sh", f"#!/bin/sh -e\n{script}\n", 0o755)
            grid.write(f"{name}.sub", f"executable = {name}.sh\noutput = {name}.out\n{commands}\nqueue\n")
        nodes = "".join(f"JOB {name} {name}.sub\n" for name in STAGES)
        grid.write("pipeline.dag", f"{nodes}PARENT make CHILD clean\nPARENT clean CHILD sum\n")
        sent, received, start = relay.sent, relay.received, time.perf_counter()
        grid("dag", "submit", "pipeline.dag", "--wait", timeout=900)
        seconds = time.perf_counter() - start
        until(lambda: not list(workdir.glob("*/kept/*")), what="the intermediate files to be freed")
        assert grid.read("sum.out") == grid.read("make.out") and grid.read("sum.out").split()[1] == str(SIZE)
        sent, received = relay.sent - sent, relay.received - received
    print(f"Three stages with {SIZE:,}-byte intermediate files, in {seconds:.1f} s")
    print(f"  {sent + received:,} bytes over the home link: {sent:,} out and {received:,} back")


if __name__ == "__main__":
    main()
