"""`server.py FOLDER MODULE:CLASS OPTIONS` runs a fake scheduler, which answers one command at a time."""

import json
import pkgutil
import socketserver
import sys
from pathlib import Path

from .scheduler import Call


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        if line := self.rfile.readline():
            command, fields = json.loads(line)
            call = Call(**fields)
            scheduler.answer(command, call)
            self.wfile.write(
                json.dumps({"stdout": call.stdout, "stderr": call.stderr, "status": call.status}).encode()
            )


class Server(socketserver.UnixStreamServer):
    request_queue_size = 128

    def service_actions(self):
        scheduler.tick()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    scheduler = pkgutil.resolve_name(sys.argv[2])(folder, *json.loads(sys.argv[3]))
    with Server(str(folder / "socket"), Handler) as server:
        (folder / "ready").touch()
        server.serve_forever(poll_interval=0.05)
