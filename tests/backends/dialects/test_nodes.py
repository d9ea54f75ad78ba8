"""How each system is told of a job's nodes and custom resources."""

import shlex

import pytest

from backends.dialects import DIALECTS
from backends.dialects.base import Request, Submission, node_groups

NODES = [*(f"n{number:02}" for number in range(1, 13)), "n100", "big"]


def words(system, settings=None, **request):
    dialect = DIALECTS[system](settings)
    dialect.facts = node_groups({name: {} for name in NODES})
    return shlex.split(dialect.submit(Submission("g0", "/f", 1, Request(**request))))


@pytest.mark.parametrize(
    ("system", "wanted", "word"),
    [
        ("slurm", {"only": ("n03",)}, "--nodelist=n03"),
        ("slurm", {"only": ("n03", "n05")}, "--exclude=big,n[01-02],n04,n[06-12],n100"),
        ("slurm", {"avoid": ("n03",), "options": ("-x", "n07")}, "--exclude=n07,n03"),
        ("slurm", {"gpus": 1, "resources": ("fpga=2",)}, "--gres=gpu:1,fpga:2"),
        ("sge", {"resources": ("fpga=2",)}, "fpga=2"),
        ("condor", {"resources": ("fpga=2",)}, "request_fpga = 2"),
        ("lsf", {"only": ("a", "b")}, "select[hname=='a' || hname=='b'] span[hosts=1]"),
        ("lsf", {"memory_mb": 5, "resources": ("fpga=2",)}, "rusage[mem=5MB:fpga=2] span[hosts=1]"),
        ("pbs", {"only": ("a", "b"), "nodes": 2}, "select=1:vnode=a:ncpus=1+1:vnode=b:ncpus=1"),
        ("pbs", {"resources": ("fpga=2",)}, "select=1:ncpus=1:fpga=2"),
    ],
)
def test_the_submit_command(system, wanted, word):
    assert word in words(system, **wanted)


def test_torque_takes_nodes_by_name():
    assert "nodes=a:ppn=2+b:ppn=2" in words("pbs", {"flavour": "torque"}, only=("a", "b"), nodes=2, cpus=2)


def test_what_pbs_would_lose_is_refused():
    with pytest.raises(ValueError, match="of your own"):
        words("pbs", only=("a",), options=("-l", "select=1"))
    with pytest.raises(ValueError, match="Torque"):
        words("pbs", {"flavour": "torque"}, resources=("fpga=1",))
