"""Makes glide-ins: batch jobs at sites, this computer's startd, and invitations for other computers."""

from __future__ import annotations

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import psutil

import classads
from glidein import files, wire
from glidein.bundle import bundle
from glidein.durable import write_whole
from gridmanager.attributes import SOFTWARE, Universe
from gridmanager.config.pool import PoolConfig
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.jobs import software
from gridmanager.jobs.job import LOCAL
from gridmanager.pool.identity import PoolKey
from gridmanager.pool.listener import LinkListener
from gridmanager.pool.registry import Glidein, GlideinRegistry, Spec
from gridmanager.pool.saved import saved_results
from gridmanager.queue.queue import Queue
from gridmanager.sites.driver import Driver

LOCAL_IDLE_SECONDS = 60
INVITED_LEASE_SECONDS = 2400

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LC_\w+|TZ|TMPDIR|XDG_\w+|GRID_HOME|PYTHONPATH|LD_LIBRARY_PATH"
    r"|CUDA_VISIBLE_DEVICES"
)
"""The manager has the environment of whichever command started it. Local jobs get no more of it than this."""


class Factory:
    def __init__(
        self, queue: Queue, home: Home, registry: GlideinRegistry, identity: PoolKey, listener: LinkListener
    ) -> None:
        self.folder = home.state / "pool"
        self._queue = queue
        self._registry = registry
        self._identity = identity
        self._listener = listener
        self._children: list[subprocess.Popen[bytes]] = []

    def program(self) -> Path:
        path, content = self.folder / "glidein.pyz", bundle()
        if not path.exists() or path.read_bytes() != content:
            write_whole(path, content)
        return path

    def submit(self, driver: Driver, spec: Spec, config: PoolConfig, plan: str | None) -> Glidein:
        """It is a job like any other, but with a negative id, which keeps it out of the user's listings."""
        python, now = driver.python, int(self._queue.clock())
        number = self._queue.recall("last_glidein", 0) + 1
        glidein = Glidein(
            f"g{number}",
            driver.name,
            "batch",
            spec,
            now,
            number=number,
            auto=plan is not None,
            plan=plan or "",
        )
        link = "folder" if spec.link == "tunnel" and not python else spec.link  # the relay needs Python too
        self._write_join(glidein, config, batch_job=True, scratch=driver.config.scratch, link=link)
        ad = {
            "ClusterId": glidein.job.cluster,
            "QDate": now,
            "JobUniverse": Universe.GRID,
            "JobPrio": 1 << 40,
            "GridSite": driver.name,
            "Iwd": str(self.folder / glidein.name),
            "Cmd": python or "python3",
            **({} if python else {SOFTWARE: software.PYTHON}),
            "TransferExecutable": False,
            "Arguments": "-I glidein.pyz join.json",
            "TransferInput": f"../{self.program().name}, join.json",
            "TransferOutput": "",
            "Out": "log",
            "Err": "log",
            "RequestCpus": spec.cpus,
            "RequestMemory": spec.memory_mb,
            "RequestGPUs": spec.gpus,
            "MinHosts": spec.nodes,
            "BatchRuntime": spec.seconds,
            "BatchQueue": spec.queue,
        }
        self._queue.remember("last_glidein", number)
        self._registry.save(glidein)
        shared = {name: classads.to_json(value) for name, value in ad.items()}
        self._queue.add(glidein.job.cluster, glidein.salt, shared, [{}])
        return glidein

    def start_local(self, cpus: int | None, config: PoolConfig, site_folder: str) -> Glidein:
        """Start this computer's startd. It outlives the manager, so that its jobs do."""
        id = secrets.token_hex(6)
        spec = Spec(cpus=cpus, link="local", idle=LOCAL_IDLE_SECONDS)
        glidein = Glidein(f"local{id[:6]}", LOCAL, "local", spec, self._queue.clock())
        own = self.folder / glidein.name
        more = {
            "socket": str(self._listener.paths["local"]),
            "results": str(own / "results"),
            "scratch": str(own),
            "kept": str(Path.home() / os.path.expanduser(os.path.expandvars(site_folder)) / "kept"),
        }
        join = self._write_join(glidein, config, worker=id, **more)
        (own / "results").mkdir()
        env = {name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)}
        command = [sys.executable, "-P", "-m", "gridmanager", "glidein.main", str(join)]
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL, cwd="/", env=env, start_new_session=True)
        self._children.append(child)
        glidein.process, glidein.host = (child.pid,), os.uname().nodename
        self._registry.save(glidein)
        return glidein

    def is_running(self, glidein: Glidein) -> bool:
        assert glidein.process
        self._children = [child for child in self._children if child.poll() is None]
        if any(child.pid == glidein.process[0] for child in self._children):
            return True
        try:  # not by its time of creation, which moves with the clock and the time of the boot
            return any(glidein.name in word for word in psutil.Process(glidein.process[0]).cmdline())
        except psutil.Error:
            return False

    def invite(
        self, name: str, spec: Spec, policy: Mapping[str, Any], trusted: bool, config: PoolConfig
    ) -> bytes:
        """A program that joins any computer on which it is run to the pool."""
        spec = replace(spec, link="tls", lease=spec.lease or INVITED_LEASE_SECONDS)
        glidein = Glidein(name, name, "invited", spec, self._queue.clock(), trusted=trusted)
        self._registry.save(glidein)
        self._queue.commit()
        return bundle(self._join(glidein, config) | {"policy": policy})

    async def results(self, glidein: str) -> AsyncIterator[tuple[str, wire.Reader]]:
        """What this computer's startd has saved."""
        state, paths = self.folder.parent, (self.folder / glidein / "results").glob("[!.]*")

        async def read(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
            return [files.read_range(f"{state}/{path}", offset, length) for path, offset, length in ranges]

        return saved_results({str(path.relative_to(state)): path.stat().st_size for path in paths}, read)

    def tidy(self, glidein: Glidein) -> None:
        shutil.rmtree(self.folder / glidein.name, ignore_errors=True)
        self._registry.delete(glidein)

    def _join(self, glidein: Glidein, config: PoolConfig) -> dict[str, Any]:
        spec = glidein.spec
        join: dict[str, Any] = {"glidein": glidein.name, "link": spec.link, "request": asdict(spec)}
        join["secret"] = self._identity.secret(glidein.name, glidein.salt)
        if spec.idle is not None:
            join["idle"] = spec.idle
        if spec.link in ("tunnel", "tls"):
            join["certificate"] = self._identity.certificate
        if spec.link == "tls":
            join["addresses"] = self._listener.addresses(config)
        return join

    def _write_join(self, glidein: Glidein, config: PoolConfig, **more: Any) -> Path:
        path = self.folder / glidein.name / "join.json"
        try:
            path.parent.mkdir(mode=0o700, exist_ok=True)
            write_whole(path, json.dumps(self._join(glidein, config) | more).encode())
        except OSError as error:
            raise UserError(f"cannot write {path}: {error.strerror}") from None
        return path
