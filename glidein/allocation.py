"""What this startd may use: what the batch system really granted, or else what was asked for."""

from __future__ import annotations

import contextlib
import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from glidein.container import RUNTIMES
from glidein.system import GPU_QUERY, distribution, glibc, gpu_properties

_CPU_VARIABLES = ("SLURM_CPUS_ON_NODE", "NCPUS", "PBS_NUM_PPN")


@dataclass
class Allocation:
    cpus: int
    memory: int
    """MiB."""
    disk: int
    """KiB."""
    gpus: list[str]
    ends: float | None
    cores: list[int]
    """The cores to pin jobs to; empty unless exactly ours are known."""

    @classmethod
    def find(cls, asked: Mapping[str, Any], scratch: str, in_batch_job: bool) -> Allocation:
        env: Mapping[str, str] = os.environ if in_batch_job else {}
        allowed = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
        machine_cpus = os.cpu_count() or 1
        granted = next((int(env[name]) for name in _CPU_VARIABLES if env.get(name, "").isdigit()), None)
        cpus = granted or asked.get("cpus") or len(allowed) or machine_cpus
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") >> 20
        per_cpu, per_node = (int(env.get(f"SLURM_MEM_PER_{unit}") or 0) for unit in ("CPU", "NODE"))
        share = physical * min(cpus, machine_cpus) // machine_cpus if in_batch_job else physical
        memory = min(per_node or per_cpu * cpus or asked.get("memory_mb") or share, _cgroup_memory())
        return cls(
            cpus=cpus,
            memory=memory,
            disk=shutil.disk_usage(scratch).free >> 10,
            gpus=_gpus(asked.get("gpus"), in_batch_job),
            ends=_end(env, asked.get("seconds")),
            cores=allowed if in_batch_job and len(allowed) == cpus < machine_cpus else [],
        )

    def describe(self) -> dict[str, Any]:
        system, machine = platform.system(), platform.machine()
        return {
            "MyType": "Machine",
            "Machine": socket.gethostname(),
            "OpSys": "MACOS" if system == "Darwin" else system.upper(),
            "Arch": "X86_64" if machine == "x86_64" else machine,
            "PythonVersion": ".".join(platform.python_version_tuple()[:2]),
            "Python": sys.executable,
            "HasFileTransfer": True,
            **dict.fromkeys(("HasSingularity", "HasContainer"), any(map(shutil.which, RUNTIMES))),
            "Cpus": self.cpus,
            "Memory": self.memory,
            "Disk": self.disk,
            "GPUs": len(self.gpus),
            **distribution(_os_release()),
            **glibc(" ".join(platform.libc_ver())),
            **(
                gpu_properties(_output(*GPU_QUERY), _output("nvidia-smi", "-q"), self.gpus)
                if self.gpus
                else {}
            ),
        }


def launchers(command: list[str]) -> list[list[str]]:
    """Commands that together start `command` once on each node of the allocation."""
    env = os.environ
    if "SLURM_JOB_NUM_NODES" in env:
        nodes = env["SLURM_JOB_NUM_NODES"]
        # With no --cpus-per-task, a step has all that the job was granted on each node.
        spread = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--cpu-bind=none"]
        return [["srun", *spread, "--kill-on-bad-exit=0", "--wait=0", "--no-kill", *command]]
    if "PBS_NODEFILE" in env:
        hosts = _first_words(env["PBS_NODEFILE"])
        return [["pbsdsh", "-n", str(hosts.index(host)), "--", *command] for host in dict.fromkeys(hosts)]
    if "LSB_MCPU_HOSTS" in env:
        return [["blaunch", host, *command] for host in dict.fromkeys(env["LSB_MCPU_HOSTS"].split()[::2])]
    if "PE_HOSTFILE" in env:
        hosts = _first_words(env["PE_HOSTFILE"])
        return [["qrsh", "-inherit", "-noshell", host, *command] for host in dict.fromkeys(hosts)]
    return [command]


def _os_release() -> str:
    with contextlib.suppress(OSError), open("/etc/os-release", errors="replace") as file:
        return file.read()
    return ""


def _first_words(path: str) -> list[str]:
    with open(path) as file:
        return [line.split()[0] for line in file if line.strip()]


def _cgroup_memory() -> int:
    """The least limit on the way up from our own cgroup, in MiB."""
    least = 1 << 40
    with contextlib.suppress(OSError), open("/proc/self/cgroup") as groups:
        for line in groups:
            _, controllers, path = line.rstrip("\n").split(":", 2)
            root, name = ("/memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
            while controllers in ("", "memory"):
                with (
                    contextlib.suppress(OSError, ValueError),
                    open(f"/sys/fs/cgroup{root}{path}/{name}") as limit,
                ):
                    least = min(least, int(limit.read()) >> 20)
                if path in ("", "/"):
                    break
                path = path.rpartition("/")[0]
    return least


def _gpus(asked: int | None, in_batch_job: bool) -> list[str]:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return [name for name in visible.split(",") if name not in ("", "-1", "NoDevFiles")]
    if in_batch_job and not asked:
        return []  # the node's GPUs belong to other jobs
    return re.findall(r"\(UUID: (GPU-[\w-]+)\)", _output("nvidia-smi", "-L"))[:asked]


def _end(env: Mapping[str, str], seconds: float | None) -> float | None:
    if "SLURM_JOB_ID" in env:
        left = _output("squeue", "--noheader", "--job", env["SLURM_JOB_ID"], "--format=%i %A %L")
        for parts in re.finditer(rf" {env['SLURM_JOB_ID']} (?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)$", left, re.M):
            granted = sum(int(n or 0) * unit for n, unit in zip(parts.groups(), (86400, 3600, 60, 1)))
            seconds = min(granted, seconds or granted)
    return time.time() + seconds if seconds else None


def _output(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""
