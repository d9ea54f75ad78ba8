"""What schedulers say of their limits, and of the memory of a job that they killed."""

import pytest

from backends.dialects.lsf import Lsf
from backends.dialects.pbs import Pbs
from backends.dialects.slurm import Slurm


def test_each_partition_has_its_time_and_its_largest_node():
    said = (
        "node|n1|main*|0/8/0/8|16000|(null)\nnode|n2|main*|0/8/0/8|64000|(null)\nnode|n3|old|0/8/0/8|1|(null)\n"
        "partition|main|1-infinite|2|0/16/0/16|2-12:00:00\npartition|old|1-infinite|1|0/8/0/8|infinite\n"
        "partition|hidden|1-infinite|1|0/8/0/8|30:00\n"
    )
    assert Slurm().parse_describe(said)["QueueLimits"] == [
        {"Name": "main", "Memory": 64000, "MaxRuntime": 60 * 3600},
        {"Name": "hidden", "MaxRuntime": 1800},
    ]


@pytest.mark.parametrize(
    ("dialect", "log", "used"),
    [
        (Slurm, "slurmstepd: error: Job 7 exceeded memory limit (268435456 > 104857600), being killed", 256),
        (Slurm, "slurmstepd: error: Detected 1 oom_kill event in StepId=7.batch.", 0),
        (Pbs, "=>> PBS: job killed: mem 262145kb exceeded limit 102400kb", 257),
        (Lsf, "    Max Memory :                                 256 MB", 256),
    ],
)
def test_the_memory_in_a_log(dialect, log, used):
    assert dialect().memory_in(log) == used
