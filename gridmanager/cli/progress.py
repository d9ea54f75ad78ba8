"""A line on the terminal that shows how far a long submit has come."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

QUIET_SECONDS = 1.0


@contextlib.contextmanager
def submit_progress(client: Client, doing: Callable[[], str]) -> Iterator[None]:
    """`doing` says what this process is at, for when the manager is recording no files."""
    done = threading.Event()

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status("") as status:
            while not done.is_set():
                status.update(Text(output.plain(_recording(client) or doing())))
                done.wait(0.3)

    if not sys.stderr.isatty():
        yield
        return
    (thread := threading.Thread(target=show, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _recording(client: Client) -> str:
    with contextlib.suppress(UserError):
        for source, done, size in [] if client.connection.url else client.recording():
            return f"recording {source}: {output.amount(done)} of {output.amount(size)}"
    return ""
