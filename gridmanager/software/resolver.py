"""The process that locks and downloads: one request on standard input, and its reply on standard output.

It has the submitter's variables, and keeps the solvers' time and memory out of the manager.
"""

from __future__ import annotations

import os
import sys

import msgspec

from gridmanager.errors import UserError
from gridmanager.software.model import KitRequest, LockRequest
from gridmanager.software.passwords import hidden


def answer(request: LockRequest | KitRequest) -> object:
    if isinstance(request, LockRequest):
        from gridmanager.software.locking import lock

        return lock(request)
    from gridmanager.software.gathering import Gatherer

    return Gatherer(request).gather()


def main() -> None:
    try:
        code, reply = 0, answer(msgspec.json.decode(sys.stdin.buffer.read(), type=LockRequest | KitRequest))
    except UserError as error:
        code, reply = 2, hidden(str(error))
    except OSError as error:
        code, reply = 2, hidden(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    sys.stdout.buffer.write(msgspec.json.encode(reply))
    sys.stdout.flush()
    os._exit(code)  # rattler's threads can outlive the interpreter


if __name__ == "__main__":
    main()
