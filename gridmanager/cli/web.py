"""`grid web`: always for the user's own manager, whatever $GRID_URL says."""

from __future__ import annotations

import json
import os
import socket
import sys
import tempfile
import webbrowser
from pathlib import Path
from typing import Annotated

from gridmanager.cli.declarations import Group, flag, option
from gridmanager.cli.options import AsJson
from gridmanager.client import Client, NotRunning

app = Group()


@app.command()
def web(
    port: Annotated[
        int | None, option("Listen on this port. Default: any that is free.", None, min=1, max=65535)
    ] = None,
    browser: Annotated[
        bool | None,
        flag("Open a browser. Default: at a desktop, and not over SSH.", show_default=False),
    ] = None,
    stop: Annotated[bool, flag("Stop serving, and sign every browser out.", "--stop")] = False,
    as_json: AsJson = False,
) -> None:
    """Show jobs, sites, DAGs and credentials in a browser. The manager serves the page on loopback.

    Example: grid web --port 8642
    """
    if stop:
        return print("The page has stopped." if _stop() else "The page is not being served.")
    client = Client(url="")
    invitation = client.connection.call("POST", "web", {"port": port})
    # Not `localhost`, which may mean ::1, where another user can have the same port.
    port, url = invitation["port"], f"http://127.0.0.1:{invitation['port']}/"
    if as_json:
        print(json.dumps({"url": url, "code": invitation["code"]}), flush=True)
    else:
        if "SSH_CONNECTION" in os.environ:
            print(f"On your own computer, run: ssh -N -L {port}:127.0.0.1:{port} {socket.gethostname()}")
        print(f"The page is at {url}")
        print(f"If it asks for a code: {invitation['code']} (good once, for ten minutes)", flush=True)
    if (not as_json and _at_a_desktop()) if browser is None else browser:
        code = client.connection.call("POST", "web", {"port": port})["code"]
        webbrowser.open(_launcher(client.home.sockets(), f"{url}enter#code={code}").as_uri())
    return None


def _stop() -> bool:
    try:
        return bool(Client(start=False, url="").connection.call("DELETE", "web")["stopped"])
    except NotRunning:
        return False


def _at_a_desktop() -> bool:
    has_display = sys.platform == "darwin" or bool({"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys())
    return has_display and "SSH_CONNECTION" not in os.environ


def _launcher(folder: Path, url: str) -> Path:
    """A private file that leads to the URL, because every user can read the browser's command line."""
    descriptor, draft = tempfile.mkstemp(dir=folder)
    with open(descriptor, "w") as file:
        file.write(
            f'<!doctype html><meta http-equiv="refresh" content="0;url={url}"><title>grid web</title>\n'
        )
    return Path(draft).replace(folder / "web.html")
