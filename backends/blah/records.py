"""What the helpers of one user remember of their jobs, so that any of them can answer for any job.

jobs/KEY       a BlahJob that is not over
proxies/KEY    its X.509 proxy
ended/KEY      its last status ad
kept/KEY       its sandbox, if the outputs could not be delivered
slots/NAME     a queue's folder, in which only the helper that has locked NAME.lock submits
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import pwd
import shutil
import time
from pathlib import Path
from typing import Any

from glidein.durable import write_whole
from glidein.plan import Launch

KEY_LENGTH = 24
"""An attempt's tag begins with the key of its job."""
KEEP_SECONDS = 30 * 86400


@dataclasses.dataclass
class BlahJob:
    key: str
    batch: str
    launch: Launch
    iwd: str
    outputs: list[str] | None
    remaps: dict[str, str]
    slot: str | None = None
    """Where its attempt is. A held job has none."""
    batch_id: str | None = None
    holding: bool = False
    """It is held, or on its way into or out of that."""

    @property
    def tag(self) -> str:
        return self.launch["tag"]


class Records:
    def __init__(self) -> None:
        # HTCondor leaves its own $HOME in a helper's environment.
        home = os.environ.get("GRID_HOME") or f"{pwd.getpwuid(os.getuid()).pw_dir}/.gridmanager"
        self.root = Path(home, "blahp").absolute()
        self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        for name in ("jobs", "proxies", "ended", "kept", "slots"):
            (self.root / name).mkdir(exist_ok=True)

    def job(self, key: str) -> BlahJob | None:
        fields = self._read("jobs", key)
        return BlahJob(**fields) if fields else None

    def jobs(self) -> list[BlahJob]:
        keys = (name for name in os.listdir(self.root / "jobs") if len(name) == KEY_LENGTH)
        return [job for key in keys if (job := self.job(key))]

    def save(self, job: BlahJob) -> None:
        write_whole(self.root / "jobs" / job.key, json.dumps(dataclasses.asdict(job)).encode())

    def outcome(self, key: str) -> dict[str, Any] | None:
        return self._read("ended", key)

    def end(self, key: str, outcome: dict[str, Any]) -> None:
        """Record how a job ended, unless another helper has already done so."""
        with contextlib.suppress(FileExistsError):
            write_whole(self.root / "ended" / key, json.dumps(outcome).encode(), place=os.link)
        for folder in ("jobs", "proxies"):
            (self.root / folder / key).unlink(missing_ok=True)

    def copy_proxy(self, key: str, source: str) -> str:
        write_whole(path := self.root / "proxies" / key, Path(source).read_bytes())
        return str(path)

    def expire(self) -> None:
        for path in (self.root / "ended").iterdir():
            with contextlib.suppress(FileNotFoundError):  # another helper was first
                if path.stat().st_mtime < time.time() - KEEP_SECONDS:
                    shutil.rmtree(self.root / "kept" / path.name, ignore_errors=True)
                    path.unlink()

    def _read(self, folder: str, key: str) -> dict[str, Any] | None:
        try:
            return dict(json.loads((self.root / folder / key).read_bytes()))
        except FileNotFoundError:
            return None
