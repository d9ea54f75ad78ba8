"""Copies a job's outputs from its sandbox to its Iwd. Both are on this computer."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from backends.blah.records import BlahJob
from glidein.durable import replacing


def deliver(job: BlahJob, run: Path, strict: bool) -> None:
    """Safe to repeat. Raises OSError, for a missing output only if `strict`."""
    work = run / "work"
    for name in _new_files(work, run.parent / "job") if job.outputs is None else job.outputs:
        # As in HTCondor, `folder/` stands for the folder's contents.
        base = os.path.basename(name)
        source, place = work / name, Path(job.iwd, job.remaps.get(name) or job.remaps.get(base, base))
        if source.is_dir():
            shutil.copytree(source, place, symlinks=True, copy_function=_copy, dirs_exist_ok=True)
        elif source.exists():
            _copy(source, place)
        elif strict:
            raise FileNotFoundError(f"the job did not make {name}")


def _new_files(work: Path, job_file: Path) -> list[str]:
    """The files that the job made or changed. The wrapper gives each input the job file's time."""
    files = (path for path in work.iterdir() if path.is_file() and not path.name.startswith("."))
    return [path.name for path in files if path.stat().st_mtime != job_file.stat().st_mtime]


def _copy(source: str | Path, place: str | Path) -> None:
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    with replacing(Path(place)) as draft:
        shutil.copy(source, draft)
