"""A computer's distribution and GPUs, under the names that HTCondor gives them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

GPU_QUERY = ("nvidia-smi", "--query-gpu=uuid,name,memory.total,compute_cap", "--format=csv,noheader,nounits")
# By the ID in os-release.
_DISTRIBUTIONS = {
    "almalinux": "AlmaLinux",
    "amzn": "AmazonLinux",
    "centos": "CentOS",
    "opensuse": "openSUSE",
    "rhel": "RedHat",
    "scientific": "SL",
    "sles": "SUSE",
}


def distribution(os_release: str) -> dict[str, Any]:
    """From the text of /etc/os-release."""
    fields = dict(re.findall(r"""^(ID|VERSION_ID|PRETTY_NAME)=["']?([\w .()/+-]{1,80})""", os_release, re.M))
    if "ID" not in fields:
        return {}
    family = fields["ID"].partition("-")[0]
    name = _DISTRIBUTIONS.get(family, family.capitalize())
    facts: dict[str, Any] = {"OpSysName": name, "OpSysShortName": name}
    facts["OpSysLongName"] = fields.get("PRETTY_NAME", name)
    if version := re.match(r"([0-9]{1,8})(?:\.([0-9]{1,2}))?", fields.get("VERSION_ID", "")):
        major, minor = int(version[1]), int(version[2] or 0)
        facts.update(OpSysMajorVer=major, OpSysVer=100 * major + minor, OpSysAndVer=f"{name}{major}")
    return facts


def glibc(text: str) -> dict[str, Any]:
    """From what `getconf GNU_LIBC_VERSION` prints. Systems with another C library have no such attribute."""
    found = re.search(r"^glibc ([0-9]{1,3}\.[0-9]{1,3})\b", text, re.M)
    return {"GlibcVersion": found[1]} if found else {}


def gpu_properties(rows: str, report: str, ours: Sequence[str]) -> dict[str, Any]:
    """From what GPU_QUERY and `nvidia-smi -q` print. `ours` has the ids of CUDA_VISIBLE_DEVICES."""
    driver: dict[str, Any] = {}
    if cuda := re.search(r"^CUDA Version *: (\d+)\.(\d+)", report, re.M):
        major, minor = int(cuda[1]), int(cuda[2])
        driver = {
            "DriverVersion": float(f"{major}.{minor}"),
            "MaxSupportedVersion": 1000 * major + 10 * minor,
        }
    # CUDA may number them otherwise than nvidia-smi does, so any could be meant by a number.
    by_uuid = all(id.startswith("GPU-") for id in ours)
    gpus = []
    for uuid, name, memory, capability in re.findall(r"^(GPU-\S+), (.*), (.*), (.*)$", rows, re.M):
        if by_uuid and not uuid.startswith(tuple(ours)):
            continue
        gpu = {"DeviceName": name, **driver}
        if memory.isdigit() and not any(id.startswith("MIG-") for id in ours):  # which has only a part of it
            gpu["GlobalMemoryMb"] = int(memory)
        if re.fullmatch(r"\d+\.\d+", capability):
            gpu["Capability"] = float(capability)
        gpus.append(gpu)
    if not gpus:
        return {}
    common = {key: value for key, value in gpus[0].items() if all(gpu.get(key) == value for gpu in gpus)}
    return {"AvailableGPUs": gpus, **{f"GPUs_{key}": value for key, value in common.items()}}
