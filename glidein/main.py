"""The program in the glide-in's one file.

python3 FILE [JOIN]                     be a startd; JOIN may be packed in FILE itself
python3 FILE relay FOLDER PORT ADDRESS  pass connections on to the tunnel
"""

from __future__ import annotations

import asyncio
import glob
import json
import logging
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from glidein import allocation, logs, processes
from glidein.relay import Relay
from glidein.startd import Startd


def main() -> None:
    logs.configure("startd", logging.INFO)
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    arguments = sys.argv[1:]
    if arguments[:1] == ["relay"]:
        if not os.fork():
            os.setsid()
            asyncio.run(Relay(arguments[1], int(arguments[2]), arguments[3]).run())
        return
    try:
        given = Path(arguments[0]).read_bytes() if arguments else pkgutil.get_data("glidein", "join.json")
        join = json.loads(given or b"")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read the invitation ({error}); make one with `grid glidein invite`\n\n{__doc__}")
    attempt = arguments[1] if arguments[1:] else _own_attempt() if join.get("batch_job") else None
    if join.get("request", {}).get("nodes", 1) > 1 and not arguments[1:]:
        _spread(
            [sys.executable, "-I", os.path.abspath(sys.argv[0]), os.path.abspath(arguments[0]), str(attempt)]
        )
    else:
        sys.exit(_serve(join, attempt))


def _own_attempt() -> str:
    """A glide-in is a batch attempt itself, with a sandbox below FOLDER/attempts/TAG/run.N."""
    return os.environ["_CONDOR_SCRATCH_DIR"].rpartition("/run.")[0]


def _spread(command: list[str]) -> None:
    started = [subprocess.Popen(launcher) for launcher in allocation.launchers(command)]
    signal.signal(signal.SIGTERM, lambda *_: None)  # the scheduler signals each startd itself
    sys.exit(max(process.wait() for process in started))


def _serve(join: dict[str, Any], attempt: str | None) -> str | None:
    folder, holder = None, ""
    if attempt:
        folder = os.path.dirname(os.path.dirname(attempt))
        for name in ("up", "down", "results"):
            os.makedirs(f"{folder}/pool/{join['glidein']}/{name}", exist_ok=True)
        claims = [os.path.basename(path) for path in glob.glob(f"{glob.escape(attempt)}/claim,id=*")]
        holder = "".join(claim.split(",")[1][3:] for claim in claims[:1]) + "," + os.uname().nodename
    place = os.path.expandvars(os.path.expanduser(join.get("scratch") or tempfile.gettempdir()))
    try:
        os.makedirs(place, 0o700, exist_ok=True)
        if os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0):
            place = os.getcwd()
        scratch = os.path.realpath(f"{place}/startd-{join.get('worker') or os.urandom(6).hex()}")
        os.mkdir(scratch, 0o700)
    except OSError as error:
        return f"cannot make sandboxes in {place}: {error.strerror}; set the site's `scratch`, or TMPDIR"
    watchdog = processes.Watchdog(scratch)
    processes.adopt_orphans()

    async def run() -> str | None:
        startd = Startd(join, scratch, watchdog, folder, holder)
        await startd.run()
        return f"the manager refused this glide-in: {startd.refusal}" if startd.refusal else None

    return asyncio.run(run())


if __name__ == "__main__":
    main()
