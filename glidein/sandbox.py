"""One sandbox of a startd, with the files of ours that lie beside it."""

from __future__ import annotations

import contextlib
import os
import threading

from glidein import above, chirp, files, plan
from glidein.outputs import OutputFinder, Outputs
from glidein.sharing import SharedFiles
from glidein.spares import SpareFolders


class Sandbox:
    """It lies below the folder `top`. Its streams, credentials and checkpoints are TOP.NAME."""

    def __init__(self, launch: plan.Launch, top: str) -> None:
        self.top = top
        self.parents = above.parents(top, launch.get("depth", 1))
        self.work = f"{self.parents[0]}/work"
        self.directory = plan.directory(launch, self.work)
        self.run = ""
        """The private folder of the plan's script, if that has been written."""
        self._folders = (self.work, *self.parents)
        self._is_made, self._making = False, threading.Lock()
        self._beside: dict[str, str] = {}
        self.shared = SharedFiles(launch, lambda: self.beside("shared"))
        self.outputs = OutputFinder(launch, self.work, self.directory, self._beside, self.shared.inodes)

    def beside(self, name: str) -> str:
        return self._beside.setdefault(name, f"{self.top}.{name}")

    def make(self, spares: SpareFolders | None = None) -> None:
        with self._making:
            if not self._is_made:
                if spares:
                    spares.take(self._folders)
                for folder in reversed(self._folders):
                    with contextlib.suppress(FileExistsError):
                        os.mkdir(folder, 0o700)
                self._is_made = True

    def private_folder(self) -> str:
        os.makedirs(run := self.beside("run"), 0o700, exist_ok=True)
        return run

    def read(self, stream: str, offset: int) -> bytes:
        with contextlib.suppress(OSError):
            folder = "run/" if stream in ("log", chirp.OUTBOX) else ""
            return files.read_range(f"{self.top}.{folder}{stream}", offset)
        return b""

    def size(self) -> int:
        """In bytes, with its streams."""
        streams = 0
        for name in ("stdout", "stderr"):
            with contextlib.suppress(OSError):
                streams += os.path.getsize(f"{self.top}.{name}")
        return files.size_of(self.top) + streams

    def gather(self, declared: list[str] | None) -> tuple[Outputs, list[str]]:
        """While no program runs: its outputs, and the names of those that cannot be sent."""
        if not self._is_made:
            return [], []
        left = above.take(self.parents, self.work) if declared is None else []
        return self.outputs.find(declared), left + self.outputs.left

    def checkpoint(self, number: int, wanted: list[str] | None) -> Outputs:
        """Copy the checkpoint's files, so that the program can go on while they travel."""
        above.take(self.parents, self.work)
        try:
            return self.outputs.snapshot(self.beside(f"checkpoint{number}"), wanted)
        finally:
            above.put_back(self.parents, self.work)

    def clean(self, spares: SpareFolders | None = None) -> None:
        is_gone = not self._is_made or (spares is not None and spares.keep(self._folders))
        folders = () if is_gone else self._folders
        for path in (*self._beside.values(), *folders):
            try:
                (os.rmdir if path in folders else os.unlink)(path)
            except FileNotFoundError:
                pass
            except OSError:
                files.remove(path)
