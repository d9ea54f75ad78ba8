"""`--port`: a port on this computer's loopback that leads to one of a job's node."""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
from collections.abc import Sequence
from typing import Annotated

from gridmanager.cli.declarations import option
from gridmanager.errors import UserError, shown
from gridmanager.reporting import output

Ports = Annotated[
    list[str] | None,
    option("Reach this port of the job's node at localhost. Repeatable.", "[HERE:]PORT", "--port"),
]
_ADDRESS = "127.0.0.1"


class Forward:
    def __init__(self, text: str) -> None:
        """Raises UserError if it is no port, or is taken here."""
        numbers = (
            [int(each) for each in text.split(":")] if re.fullmatch(r"([0-9]{1,5}:)?[0-9]{1,5}", text) else []
        )
        if not numbers or not 0 < numbers[-1] <= max(numbers) < 1 << 16:
            raise UserError(f"--port takes a number such as 8888, or HERE:PORT, and not {shown(text)}")
        self.here, self.there = numbers[0], numbers[-1]
        self.listener: socket.socket | None = None
        self._bind().close()  # a job on this computer needs the port for itself

    def listen(self, job_is_here: bool) -> None:
        if self.listener:
            return None
        if not (job_is_here and self.here == self.there):
            try:
                self.listener = self._bind()
            except UserError as error:
                return output.warn([str(error)])
            self.here = self.listener.getsockname()[1]
        return output.warn([f"port {self.there} of the job is at http://localhost:{self.here}/"], "note")

    def _bind(self) -> socket.socket:
        try:
            listener = socket.create_server((_ADDRESS, self.here))
        except OSError as error:
            mend = f"choose another, as in --port {self.there % 50_000 + 10_000}:{self.there}"
            why = os.strerror(error.errno or 0)
            raise UserError(f"cannot use port {self.here} of this computer: {why}; {mend}") from None
        listener.setblocking(False)
        return listener


def forwards(ports: Sequence[str] | None) -> list[Forward]:
    return list(map(Forward, ports or ()))


def is_own(connection: socket.socket) -> bool:
    """Whether a connection to the loopback is the user's own, as a login node is shared.

    Only Linux tells.
    """
    if sys.platform != "linux":
        return True
    # The table has the caller's socket, whose ends are ours reversed. One of IPv6 ends in the same digits.
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}"
        for host, port in (connection.getpeername(), connection.getsockname())
    ]
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(FileNotFoundError), open(table) as rows:
            for fields in map(str.split, rows):
                if fields[1].endswith(ends[0]) and fields[2].endswith(ends[1]):
                    return fields[7] == str(os.getuid()) and fields[9] != "0"  # a closed one has no owner
    return _is_under_windows()


def _is_under_windows() -> bool:
    """There a browser's connection comes from outside Linux, and is in no table."""
    return "microsoft" in os.uname().release.lower()
