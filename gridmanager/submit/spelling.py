"""Finds the command that a name was meant to be."""

import difflib
import re
from functools import cache

from gridmanager.attributes import ATTRIBUTES

from .unhonoured import IGNORED, REFUSED

_REQUEST = "request_"
# What other systems call it, and what people guess. Each also counts after `request_`.
_OTHER_NAMES = {
    name: command
    for command, names in {
        "request_memory": "mem memory ram",
        "request_cpus": "cpu cpus ncpus core cores cpus_per_task",
        "request_gpus": "gpu gpus ngpus gres",
        "request_disk": "disk storage",
        "gpus_minimum_memory": "gpu_memory gpus_memory gpu_mem vram",
        "batch_runtime": "time walltime wall_time runtime time_limit max_runtime maxruntime jobflavour",
        "batch_queue": "partition",
        "machine_count": "nodes",
        "input": "in",
        "output": "out",
        "output_directory": "output_dir",
        "batch_project": "account",
        "error": "err",
        "retry_until": "retry_unless",
        "max_retries": "retries",
    }.items()
    for name in names.split()
}
_ACCELERATOR = re.compile(r"request_[a-z]pus")
"""Such as request_tpus, which is one letter from request_cpus."""


@cache
def meant(key: str, surely: bool = False) -> str | None:
    """For a name in lower case that is no command. With `surely`, only a slip of the keys counts."""
    if surely:
        likely = meant(key) or ""
        is_slip = difflib.SequenceMatcher(None, key, likely).ratio() > 0.8 and not key.startswith(likely)
        return likely if is_slip else None
    prefix = _REQUEST if key.startswith(_REQUEST) else ""
    if command := _OTHER_NAMES.get(key.removeprefix(prefix)):
        return command
    if _ACCELERATOR.fullmatch(key):
        return None
    known = (*(row.command for row in ATTRIBUTES if row.commands), *IGNORED, *REFUSED)
    names = [name.removeprefix(prefix) for name in known if name.startswith(prefix)]
    close = difflib.get_close_matches(key.removeprefix(prefix), names, 1, 0.7 if prefix else 0.78)
    return prefix + close[0] if close else None
