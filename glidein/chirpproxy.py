"""Serves Chirp to one job, on its node's loopback. An open file is only a name and a position here."""

import base64
import contextlib
import errno
import hmac
import json
import os
import pkgutil
import re
import shlex
import signal
import socketserver
import sys
import threading
import time
from pathlib import Path
from typing import Any

from glidein import chirp
from glidein.durable import write_whole

PATIENCE_SECONDS = 9  # htchirp itself gives up after 10
_LONGEST_LINE, _LARGEST_TRANSFER = 5120, 256 << 20
_GOES_ON = re.compile(rb"(?<!\\)(\\\\)*\\\n\Z")  # a backslash takes the next character as it is


class Proxy(socketserver.ThreadingTCPServer):
    request_queue_size, daemon_threads = 128, True

    def __init__(self, folder: Path, reserved: str) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.cookie, self._reserved = os.urandom(16).hex().encode(), reserved
        self.turn = threading.Lock()  # no request overtakes a `putfile` whose client has left
        self._outbox, self._inbox = folder / chirp.OUTBOX, folder / chirp.INBOX
        for path in (self._outbox, self._inbox):
            path.touch(0o600)
        self.updates: list[Any] = chirp.opened(self._outbox.read_text()).get("updates", [])
        earlier = [self.collect().get("seen", 0), *(each[0] for each in self.updates)]
        self._last = max(*earlier, time.time_ns() // 1000)  # the inbox may have been half written

    def update(self, name: str, text: str) -> None:
        if name:
            chirp.checked_value(name, text, self._reserved)
        elif len(self.updates) >= chirp.MOST_UPDATES:
            self.call("whoami")  # the reply to any call makes room
        others = [each for each in self.updates if not name or each[1].lower() != name.lower()]
        if len(others) >= chirp.MOST_UPDATES:
            raise OSError(errno.EAGAIN, name)
        self._last += 1
        text = os.fsencode(text)[: chirp.LONGEST_TEXT].decode(errors="ignore")
        self.updates = [*others, [self._last, name, text]]
        self._post()

    def call(self, verb: str, *words: object, data: bytes = b"") -> tuple[int, bytes]:
        """A call that gets no reply is withdrawn, so that it is not carried out hours later."""
        call = [os.urandom(8).hex(), verb, list(map(str, words)), base64.b64encode(data).decode()]
        self._post(call)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (reply := self.collect(call).get("reply", [""]))[0] != call[0] and time.monotonic() < deadline:
            time.sleep(0.01)
        self._post()
        if reply[0] != call[0] or reply[1] < 0:
            raise OSError(reply[1] if reply[0] == call[0] else errno.ETIMEDOUT, verb)
        return reply[1], base64.b64decode(reply[2])

    def collect(self, call: object = None) -> dict[str, Any]:
        """Read the inbox, and drop the updates that have arrived."""
        mail = chirp.opened(self._inbox.read_text())
        if self.updates and self.updates[0][0] <= mail.get("seen", 0):
            self.updates = [each for each in self.updates if each[0] > mail["seen"]]
            self._post(call)
        return mail

    def _post(self, call: object = None) -> None:
        mail = json.dumps({"updates": self.updates, "call": call}) if call or self.updates else ""
        write_whole(self._outbox, mail.encode())


class Connection(socketserver.StreamRequestHandler):
    server: Proxy
    timeout, disable_nagle_algorithm = 10, True

    def handle(self) -> None:
        self._files: dict[str, list[Any]] = {}  # the path, flags and position of each
        with contextlib.suppress(OSError, EOFError):
            is_known = hmac.compare_digest(self.rfile.readline(100), b"cookie %s\n" % self.server.cookie)
            self.wfile.write(b"0\n" if is_known else b"-1\n")
            self.connection.settimeout(None)
            while is_known and (line := self.rfile.readline(_LONGEST_LINE)).endswith(b"\n"):
                while _GOES_ON.search(line) and (more := self.rfile.readline(_LONGEST_LINE - len(line))):
                    line += more
                words = (re.sub(rb"(?s)\\(.)", rb"\1", w) for w in re.findall(rb"(?s)(?:\\.|[^\\\s])+", line))
                with self.server.turn:
                    try:
                        reply = self._perform(*map(os.fsdecode, words))
                    except (OSError, ValueError, TypeError, IndexError) as error:
                        reply = chirp.result_of(error), b""
                self.wfile.write(b"%d\n%s" % reply)

    def _perform(self, verb: str, *words: str) -> tuple[int, bytes]:
        proxy, verb = self.server, verb.removesuffix("_delayed")
        if verb in ("set_job_attr", "ulog"):
            proxy.update(*(("", *words) if verb == "ulog" else words))
            return 0, b""
        for _, name, text in proxy.updates if verb == "get_job_attr" else ():
            if name.lower() == words[0].lower():
                return len(text.encode()), text.encode()
        if verb == "open":
            _, status = proxy.call(verb, *words)
            self._files[str(number := max(map(int, self._files), default=2) + 1)] = [*words[:2], 0]
            return number, status
        if verb == "getfile":
            return self._move(words[0], None, int(proxy.call("stat", *words)[1].split()[7]) or 1, 0)
        if verb == "putfile":
            return self._put(*words)
        if not re.fullmatch("[ps]?(read|write)|close|fsync", verb):
            return proxy.call(verb, *words)
        data = self._payload(int(words[1])) if verb.endswith("write") else None
        if not (file := self._files.get(words[0])) or (data is not None and "w" not in file[1]):
            raise OSError(errno.EBADF, verb)
        if verb == "close":
            del self._files[words[0]]
            return 0, b""
        if verb == "fsync":
            return proxy.call(verb, file[0])
        where = map(int, words[2:] or [file[2]])
        reply = self._move(file[0], data, int(words[1]), *where, appends="a" in file[1])
        file[2] += 0 if words[2:] else reply[0]
        return reply

    def _put(self, path: str, mode: str, length: str) -> tuple[int, bytes]:
        """HTCondor's client does not wait for the outcome, so a failure also goes in the event log."""
        if int(length) > _LARGEST_TRANSFER:
            raise OSError(errno.EFBIG, path)
        self.server.call("open", path, "wct", mode)
        self.wfile.write(b"0\n")
        try:
            return self._move(path, self._payload(int(length)), int(length), 0)
        except (OSError, EOFError):
            self.server.update("", f"Chirp could not put all of {path}")
            raise

    def _move(self, path: str, data: "bytes | None", *span: int, appends: bool = False) -> tuple[int, bytes]:
        """Write the data, or else read. `span` is a length, an offset, and perhaps a stride and its skip."""
        length, offset, stride, skip = (*span, 1 << 62, 0)[:4]
        done, pieces = 0, []
        while done < length:
            size = min(chirp.PIECE, length - done, stride - done % max(stride, 1))
            if length > _LARGEST_TRANSFER or min(offset, size - 1, skip) < 0:
                raise OSError(errno.EFBIG if length > _LARGEST_TRANSFER else errno.EINVAL, path)
            verb = "pread" if data is None else "append" if appends else "pwrite"
            at = offset + done // stride * skip + done % stride
            count, piece = self.server.call(verb, path, size, at, data=(data or b"")[done : done + size])
            pieces.append(piece)
            done += count
            length = length if count == size else done
        return done, b"".join(pieces)

    def _payload(self, length: int) -> bytes:
        if not 0 <= length <= _LARGEST_TRANSFER or len(data := self.rfile.read(length)) < length:
            raise EOFError
        return data


def main() -> None:
    """The arguments are RUN, the mailbox's folder and the program's pid. It reads the reserved names."""
    run, folder, program = sys.argv[1:]
    proxy, own = Proxy(Path(folder), sys.stdin.read()), Path(run, "chirp")
    own.mkdir(0o700, exist_ok=True)
    write_whole(own / "config", b"127.0.0.1 %d %s\n" % (proxy.server_address[1], proxy.cookie))
    write_whole(own / "condor_chirp.py", pkgutil.get_data("glidein", "chirpclient.py") or b"")
    launcher = f'exec "$(command -v {shlex.quote(sys.executable)} || echo python3)" -I "$0.py" "$@"'
    write_whole(own / "condor_chirp", os.fsencode(f"#!/bin/sh\n{launcher}\n"), 0o700)
    for name in ("HUP", "INT", "TERM", "USR1", "USR2"):  # a program that is told to stop may have last words
        signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_IGN)
    if child := os.fork():
        os.setpgid(child, child)  # the program's group is killed when the program ends
        return write_whole(Path(run, "chirp.pid"), b"%d" % child)
    threading.Thread(target=proxy.serve_forever, daemon=True).start()
    with contextlib.suppress(OSError):
        while True:
            os.kill(int(program), 0)
            time.sleep(0.2)
            with proxy.turn:
                if proxy.updates:
                    proxy.collect()
    proxy.turn.acquire()
    return Path(run, "chirp.pid").unlink(missing_ok=True)
