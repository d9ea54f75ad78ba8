"""Copies a job's outputs from its sandbox to its Iwd. Both are on this computer."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path

from backends.blah.records import BlahJob
from backends.runner.jobfile import outputs_script
from glidein.durable import replacing
from glidein.outputs import CACHES


def deliver(job: BlahJob, run: Path, strict: bool) -> None:
    """Safe to repeat. Raises OSError, for a missing output only if `strict`."""
    work = run / "work"
    if job.outputs is None:
        _deliver_changes(job, run)
    for name in job.outputs or ():
        # As in HTCondor, `folder/` stands for the folder's contents.
        base = os.path.basename(name)
        source, place = work / name, Path(job.iwd, job.remaps.get(name) or job.remaps.get(base, base))
        if source.is_dir():
            shutil.copytree(source, place, symlinks=True, copy_function=_copy, dirs_exist_ok=True)
        elif source.exists():
            _copy(source, place)
        elif strict:
            raise FileNotFoundError(f"the job did not make {name}")


def _deliver_changes(job: BlahJob, run: Path) -> None:
    """All that the job made or changed, as the wrapper finds it."""
    command = f"{outputs_script()}gm_run=$0; export LC_ALL=C; gm_changes . -print0"
    found = subprocess.run(["sh", "-c", command, run], cwd=run / "work", capture_output=True, check=False)
    if found.returncode:
        raise OSError(os.fsdecode(found.stderr).strip())
    names = [os.path.normpath(name) for name in os.fsdecode(found.stdout).split("\0")[:-1]]
    for name in names:
        source, top, below = run / "work" / name, *name.partition("/")[::2]
        place = Path(job.iwd, job.remaps.get(name) or Path(job.remaps.get(top, top), below))
        if source.is_file():
            _copy(source, place)
        elif source.is_symlink():
            if not os.path.lexists(place):
                place.parent.mkdir(parents=True, exist_ok=True)
                place.symlink_to(source.readlink())
        elif source.is_dir():
            place.mkdir(parents=True, exist_ok=True)
            source.chmod(source.stat().st_mode | 0o500)
            names += [f"{name}/{child}" for child in os.listdir(source) if child not in CACHES]


def _copy(source: str | Path, place: str | Path) -> None:
    Path(place).parent.mkdir(parents=True, exist_ok=True)
    if not os.access(source, os.R_OK):
        os.chmod(source, os.stat(source).st_mode | 0o400)
    with replacing(Path(place)) as draft:
        shutil.copy2(source, draft)
