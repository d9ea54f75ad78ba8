"""`grid site test`: runs a few tiny jobs at a site, and checks how each of them ends."""

from __future__ import annotations

import os
import platform
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from classads.arguments import join_arguments, join_environment
from gridmanager.client import ApiError, Client
from gridmanager.reporting import output
from gridmanager.submit import command_ad

_REACH = "log in and write in the site's folder"
_SHOWN = ("GridState", "GridJobId", "GridJobStatus", "GridMessage", "HoldReason", "ExitCode", "NumJobStarts")
_AT_REST = ("completed", "failed", "removed", "held")
_LOOK_SECONDS = 2
_DECLINES = 2
"""After so many refusals the site's words are shown, though the manager would try for longer."""
_AWKWARD = "two  words, 'single' \"double\" $HOME `id` \\ ;\nsecond line é"
_SCRIPT = """#!/bin/sh
case $1 in
echo) printf '%s|%s' "$2" "$AWKWARD"; echo complaint >&2; cp 'in put' copy ;;
exit) exit "$2" ;;
signal) kill -s USR1 $$ ;;
sleep) sleep 240 ;;
esac
"""


class SiteTest:
    def __init__(self, client: Client, site: str, timeout: float, quiet: bool) -> None:
        self._client = client
        self._site = site
        self._timeout = timeout
        self._quiet = quiet
        self._checks: list[dict[str, Any]] = []

    def run(self) -> dict[str, Any]:
        version = self._client.status()["version"]
        about = f"gridmanager {version}, Python {platform.python_version()}, {platform.system()}"
        self._say(about)
        ad: dict[str, Any] = {}
        try:
            ad = self._client.probe_site(self._site)
        except ApiError as error:
            if error.code is None:
                raise
            self._note(_REACH, str(error))
        else:
            machine = f"{ad['OpSys']} {ad.get('Arch')}; " if "OpSys" in ad else ""
            self._say(f"{self._site}: {output.site_summary(ad)}; {machine}by {ad['Transport']}")
            self._note("reach the gateway" if "GridResource" in ad else _REACH, None)
            with tempfile.TemporaryDirectory(prefix="site-test-", dir=self._client.home.spool) as folder:
                self._run_jobs(Path(folder))
        passed = all(check["passed"] for check in self._checks)
        self._say(
            "All checks passed." if passed else f"Some checks failed. The log is {self._client.home.log}."
        )
        return {"about": about, "site": ad, "checks": self._checks, "passed": passed}

    def _run_jobs(self, folder: Path) -> None:
        (folder / "test.sh").write_text(_SCRIPT)
        (folder / "in put").write_bytes(data := os.urandom(100_000))
        shared = command_ad(["sh"], ["batch_runtime=300", "batch_name=site-test"]) | {
            "Cmd": str(folder / "test.sh"),
            "TransferExecutable": True,
            "Iwd": str(folder),
            "Environment": join_environment({"AWKWARD": _AWKWARD}),
            "TransferInput": "in put",
        }
        cases = [["echo", _AWKWARD], ["exit", "3"], ["exit", "99"], ["exit", "100"], ["signal"], ["sleep"]]
        own = [
            {"Arguments": join_arguments(c), "Out": f"{n}.out", "Err": f"{n}.err"}
            for n, c in enumerate(cases)
        ]
        cluster = self._client.submit(lambda _: [shared | own[0], *own[1:]], self._site)["cluster"]
        self._say(f"Its jobs are batch {cluster}. Four of them fail on purpose.")
        self._deadline = time.monotonic() + self._timeout

        def text(name: str) -> bytes | None:
            return (folder / name).read_bytes() if (folder / name).exists() else None

        try:
            first = f"{cluster}.0"
            self._check("run a job", first, lambda ad: ad.get("ExitCode") == 0)
            intact = f"{_AWKWARD}|{_AWKWARD}".encode()
            self._check("pass arguments and environment unchanged", first, lambda _: text("0.out") == intact)
            self._check(
                "bring back stderr and a file", first, lambda _: text("0.err") and text("copy") == data
            )
            for proc, code in ((1, 3), (2, 99), (3, 100)):
                self._check(f"report exit code {code}", f"{cluster}.{proc}", _exited_once_with(code))
            self._check(
                "report a signal", f"{cluster}.4", lambda ad: ad.get("ExitBySignal") or ad.get("ExitUnsure")
            )
            self._client.act("remove", [f"{cluster}.5"], reason="removed by `grid site test`")
            self._check("remove a job", f"{cluster}.5", lambda ad: ad["GridState"] == "removed")
        finally:
            self._client.act("remove", [str(cluster)], reason="removed by `grid site test`")
            self._client.wait([str(cluster)], 30)

    def _check(self, name: str, id: str, holds: Callable[[dict[str, Any]], object]) -> None:
        while True:
            (ad,) = self._client.jobs([id], scope="all")
            left = self._deadline - time.monotonic()
            if left <= 0 or ad["GridState"] in _AT_REST or ad.get("NumDeclines", 0) >= _DECLINES:
                break
            self._client.wait([id], min(left, _LOOK_SECONDS))
        self._note(
            name, None if holds(ad) else ", ".join(f"{key} = {ad[key]}" for key in _SHOWN if key in ad)
        )

    def _note(self, name: str, problem: str | None) -> None:
        self._checks.append({"name": name, "passed": problem is None, "problem": problem})
        self._say(f"  ok      {name}" if problem is None else f"  FAILED  {name}: {problem}")

    def _say(self, line: str) -> None:
        if not self._quiet:
            print(output.plain(line), flush=True)


def _exited_once_with(code: int) -> Callable[[dict[str, Any]], bool]:
    """Grid Engine would requeue a job that exits 99, and park one that exits 100, if it saw those codes."""
    return lambda ad: ad.get("ExitCode") == code and ad["NumJobStarts"] == 1
