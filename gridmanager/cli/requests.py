"""Options that stand for the commonest submit commands."""

from __future__ import annotations

from typing import Annotated

from gridmanager.cli.declarations import option
from gridmanager.client.quoting import unexpanded

ProjectDir = Annotated[
    str | None, option("Run in a copy of this folder, and bring its changes back.", "FOLDER")
]
Software = Annotated[
    str | None, option("Install requirements.txt, pyproject.toml, uv.lock or environment.yml.", "FILE")
]
Cpus = Annotated[int | None, option("Cores.", "N", min=1)]
Memory = Annotated[str | None, option("Memory, such as 8GB.", "SIZE")]
Gpus = Annotated[int | None, option("GPUs.", "N", min=0)]
TimeLimit = Annotated[str | None, option("Time limit, such as 90m or 1:30:00.", "TIME")]


def requests(
    project_dir: str | None,
    cpus: int | None,
    memory: str | None,
    gpus: int | None,
    time: str | None,
    software: str | None = None,
) -> list[str]:
    """The KEY=VALUE words for those that were given."""
    given = {
        "project_dir": project_dir and unexpanded(project_dir),
        "software": software and unexpanded(software),
        "request_cpus": cpus,
        "request_memory": memory,
        "request_gpus": gpus,
        "batch_runtime": time,
    }
    return [f"{command}={value}" for command, value in given.items() if value is not None]
