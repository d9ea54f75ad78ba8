"""`grid daemon`: always the user's own manager, whatever $GRID_URL says."""

from __future__ import annotations

import contextlib
import json
import os
from typing import TYPE_CHECKING, Annotated

from gridmanager.cli import offline
from gridmanager.cli.declarations import Group, flag
from gridmanager.cli.options import AsJson
from gridmanager.client import ApiError, Client, NotRunning
from gridmanager.home import Home
from gridmanager.reporting import output

if TYPE_CHECKING:
    import psutil

app = Group(
    name="daemon",
    help="Start, stop and inspect the manager.\n\nExample: grid daemon status",
)


@app.command()
def start() -> None:
    """Start the manager. Any other command that needs it does so too.

    Example: grid daemon start
    """
    print(f"The manager is running as process {Client(url='').status()['pid']}.")


@app.command()
def standby() -> None:
    """Wait in the foreground, and become the manager when there is none. The queue must be in PostgreSQL.

    Example: grid daemon standby
    """
    command = [*Home.find().daemon(), "standby"]
    os.chdir("/")
    os.execv(command[0], command)


@app.command()
def stop(now: Annotated[bool, flag("Do not wait for jobs that are being sent.", "--now")] = False) -> None:
    """Hand work to the sites, and stop the manager. Its jobs are collected when it is started again.

    Example: grid daemon stop
    """
    client = Client(start=False, url="")
    try:
        with contextlib.suppress(ApiError):  # one that cannot use its queue must stop all the same
            offline.show([] if now else offline.await_handover(client)["lines"])
        client.stop()
    except NotRunning:
        if not (waiting := _waiting_for_database()):
            print("The manager is not running.")
            return
        waiting.terminate()  # or it would come back with the server
    print("The manager has stopped.")


@app.command()
def status(as_json: AsJson = False) -> None:
    """Say whether the manager is running. Exit 1 if it is not.

    Example: grid daemon status --json
    """
    try:
        report = Client(start=False, url="").status()
    except NotRunning:
        print(json.dumps({"running": False, "pid": None}) if as_json else "The manager is not running.")
        if not as_json and (waiting := _waiting_for_database()):
            print(f"Process {waiting.pid} waits for the database, and then starts it; see {Home.find().log}.")
        raise SystemExit(1) from None
    if as_json:
        print(json.dumps(report))
        return
    print(f"The manager is running as process {report['pid']}, since {output.moment(report['started'])}.")
    facts = {**report, "jobs": output.tally(report["jobs"])}
    for name in ("version", "jobs", "state", "config", "log", "remote", "trouble"):
        if facts[name]:
            print(f"  {name:8} {output.plain(facts[name])}")


def _waiting_for_database() -> psutil.Process | None:
    """The last manager, if it has lost its session with PostgreSQL. It has no socket until it has another."""
    home = Home.find()
    if pid := home.manager_pid():
        import psutil

        with contextlib.suppress(psutil.Error):
            if (process := psutil.Process(pid)).cmdline()[-3:] == [*home.daemon()[-2:], "resume"]:
                return process
    return None
