"""Private servers for tests and benchmarks. Each is a context manager; only `fixtures` needs pytest."""

from .cluster import Cluster
from .fakes import FakeLsf, FakePbs
from .gridengine import GridEngine
from .htcondor import HTCondor
from .machine import Missing, python39, wait_until
from .relay import Relay
from .slurm import Slurm
from .sshd import Sshd

__all__ = [
    "Cluster",
    "FakeLsf",
    "FakePbs",
    "GridEngine",
    "HTCondor",
    "Missing",
    "Relay",
    "Slurm",
    "Sshd",
    "python39",
    "wait_until",
]
