"""`client.py SOCKET COMMAND ARGUMENT...` has the fake's server carry out a command."""

import json
import os
import socket
import sys

if __name__ == "__main__":
    _, address, command, *arguments = sys.argv
    stdin = sys.stdin.read() if command in ("bsub", "qsub") and not sys.stdin.isatty() else ""
    call = {"arguments": arguments, "cwd": os.getcwd(), "environment": dict(os.environ), "stdin": stdin}
    with socket.socket(socket.AF_UNIX) as server:
        server.connect(address)
        server.sendall(json.dumps([command, call]).encode() + b"\n")
        reply = json.load(server.makefile())
    sys.stdout.write(reply["stdout"])
    sys.stderr.write(reply["stderr"])
    sys.exit(reply["status"])
