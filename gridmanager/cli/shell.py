"""`grid shell`."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag
from gridmanager.cli.fetching import bring_back
from gridmanager.cli.options import Commands, SiteOption
from gridmanager.cli.ports import Forward, Ports, forwards
from gridmanager.cli.progress import submit_progress
from gridmanager.cli.requests import Cpus, Gpus, Memory, ProjectDir, Software, TimeLimit, requests
from gridmanager.cli.waiting import Notes
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()

LINK_LOST = 255
"""The exit code, as with ssh."""
_ON_ITS_WAY = ("idle", "submitting", "queued", "vacating")


@app.command()
def shell(
    job: Annotated[str | None, argument("A job. With none, one is made for the shell.")] = None,
    site: SiteOption = None,
    project_dir: ProjectDir = None,
    software: Software = None,
    cpus: Cpus = None,
    memory: Memory = None,
    gpus: Gpus = None,
    time: TimeLimit = None,
    settings: Commands = None,
    ports: Ports = None,
    no_terminal: Annotated[bool, flag("Only forward the ports.", "--no-terminal", "-N")] = False,
) -> None:
    """Open a terminal in a job's sandbox, on its node and with its environment.

    With --site, it gets an allocation of its own, and new and changed files come home when it exits.

    Example: grid shell --site north --project-dir . --gpus 1 --time 2h --port 8888
    """
    from gridmanager.cli.session import end_on_hangup

    if bool(job) == bool(site):
        raise UserError("name a job, as in `grid shell 12.3`, or else a site for a new one, with --site NAME")
    if no_terminal and not (job and ports):
        raise UserError("--no-terminal needs a job and a --port")
    words = [*requests(project_dir, cpus, memory, gpus, time, software), *(settings or ())]
    client, wanted = Client(), forwards(ports)
    id, is_new = _existing(client, job, words) if job else (_submit(client, site, words), True)
    end_on_hangup()
    if no_terminal:
        keep_forwarding(client, id, wanted)
        return output.warn([f"{id} is no longer running"], "note")
    try:
        _require_start(client, id, is_new)
    except (KeyboardInterrupt, UserError):
        if is_new:
            _abandon(client, id)
        raise
    raise SystemExit(_attend(client, id, wanted, is_new))


def keep_forwarding(client: Client, id: str, wanted: Sequence[Forward]) -> None:
    """For as long as the job runs, through any loss of the link."""
    from gridmanager.cli.session import Session

    notes, pause = Notes(), 1
    while _await_start(client, id, lambda report: None)["GridState"] == "running":
        try:
            session = Session(client, id, wanted, has_terminal=False)
            try:
                session.run()
            finally:
                session.close(for_good=False)
            why, pause = session.why_ended, 1 if session.is_ready else min(2 * pause, 30)
        except UserError as error:
            why, pause = str(error), min(2 * pause, 30)
        if client.wait([id], pause)["outcome"] == "timeout" and _ad(client, id)["GridState"] == "running":
            notes({"notes": [f"the ports are not forwarded just now: {why}; trying again"]})


def forward_in_background(client: Client, id: str, wanted: Sequence[Forward]) -> None:
    def forward() -> None:
        with contextlib.suppress(UserError):  # the manager is gone, which the command will notice too
            keep_forwarding(client, id, wanted)

    threading.Thread(target=forward, daemon=True).start()


def _existing(client: Client, job: str, words: Sequence[str]) -> tuple[str, bool]:
    from urllib.parse import quote

    from gridmanager.submit import attributes

    found = client.connection.call(
        "POST", f"jobs/{quote(job, safe='')}/shell/target", {"attributes": attributes(words)}
    )
    if words and not found["is_new"]:
        raise UserError(f"{found['job']} has its sandbox and its requests already; leave out those options")
    output.warn(filter(None, [found["note"]]), "note")
    return found["job"], found["is_new"]


def _submit(client: Client, site: str | None, words: Sequence[str]) -> str:
    from gridmanager.attributes import INTERACTIVE
    from gridmanager.submit import command_ad

    notes = list[str]()
    ad = {"JobBatchName": "shell", **command_ad(["/bin/sh"], words, notes), INTERACTIVE: True}
    output.warn(notes, "note")
    with submit_progress(client, lambda: "submitting"):
        queued = client.submit(lambda cluster: [ad], site)
    id = f"{queued['cluster']}.0"
    try:
        if queued["unmatched"]:
            raise UserError(" ".join(client.why(id)["reasons"]))
        client.connection.call("POST", f"jobs/{id}/shell/target")  # which refuses a gateway
    except UserError:
        _abandon(client, id)
        raise
    return id


def _ad(client: Client, id: str) -> dict[str, Any]:
    (ad,) = client.jobs([id], scope="all")
    return ad


def _await_start(client: Client, id: str, progress: Any) -> dict[str, Any]:
    pause = 0.05
    while (ad := _ad(client, id))["GridState"] in _ON_ITS_WAY:
        client.wait([id], pause := min(1.5 * pause, 2), progress)
    return ad


def _require_start(client: Client, id: str, is_new: bool) -> None:
    notes, began = Notes(), time.monotonic()

    def tell(report: dict[str, Any]) -> None:
        waits = [f"waiting for {id} to start; `grid why {id}` says what for"] * (time.monotonic() > began + 2)
        notes({"notes": [*waits, *report.get("notes", ())]})

    before = _ad(client, id)["GridState"]
    if (ad := _await_start(client, id, tell))["GridState"] != "running" and before != "held":
        reason = ad.get("HoldReason") or ad.get("RemoveReason") or f"{id} has ended"
        cause, _, advice = reason.rpartition(". ")
        # A new job is about to be removed, so it can be neither edited nor released.
        raise UserError(cause if is_new and cause and "`grid " in advice else reason)


def _abandon(client: Client, id: str) -> None:
    client.act("remove", [id], reason="its shell was never opened")
    client.wait([id.partition(".")[0]], 0)  # so that a later `grid wait` does not report it


def _attend(client: Client, id: str, wanted: Sequence[Forward], is_new: bool) -> int:
    """Run the session, and see to what follows its end. Returns the exit code."""
    from glidein.terminal import PATIENCE_SECONDS
    from gridmanager.cli.session import Session

    session, ends_job = None, False
    try:
        session = Session(client, id, wanted, has_terminal=True)
        session.run()
        if not session.is_ready:
            raise UserError(f"cannot open a shell beside {id}: {session.why_ended}")
    except BaseException:
        if is_new and not (session and session.is_ready):
            _abandon(client, id)
        elif session:
            session.close(for_good=True)
        raise
    ends_job = session.close(for_good=session.code is not None)
    if session.code is None:
        more = f"If it still runs, `grid shell {id}` opens another"
        with contextlib.suppress(UserError):
            if (ad := _ad(client, id))["GridState"] != "running":
                more = ad.get("HoldReason") or ad.get("RemoveReason") or f"`grid why {id}` tells its story"
            elif ad.get("GridInteractive"):
                more += f"; with none for {PATIENCE_SECONDS // 60} minutes, it ends and its files come home"
        output.warn([f"the shell has ended: {session.why_ended}. {more}"], "error")
        return LINK_LOST
    return session.code if not ends_job or _came_home(client, id) else 1


def _came_home(client: Client, id: str) -> bool:
    cluster = id.partition(".")[0]
    succeeded = client.wait([cluster], progress=Notes())["outcome"] == "succeeded"
    ad = _ad(client, id)
    if succeeded and client.connection.url:
        bring_back(client, int(cluster), Path(os.curdir))
    told = (ad.get(name) for name in ("HoldReason", "RemoveReason", "OutputMoved", "OutputSkipped"))
    kept = output.kept_of(ad)
    output.warn(filter(None, [*told, kept and f"{kept}; `grid fetch {id}` brings them home"]), "note")
    return bool(succeeded)
