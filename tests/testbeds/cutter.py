"""A link that breaks or stalls after so many bytes, so that a test need not race a transfer."""

import contextlib
import ctypes
import socket
import struct
import threading

from .machine import System


class Cutter(System):
    """Relays its own loopback `port` to the given one; or each port to the same one in `namespace`.

    `moved` counts the bytes of both directions. If `heard` is set to a bytearray, they are added to it.
    """

    def __init__(self, *ports, namespace=None):
        super().__init__()
        own = ports if namespace else self.reserve_ports()[:1]
        self.port, self.moved = own[0], 0
        self.heard = None
        self.stalled, self._flowing = threading.Event(), threading.Event()
        self._routes = {near: ("127.0.0.1", far) for near, far in zip(own, ports, strict=True)}
        self._namespace = namespace
        self._trap = None
        self._lock = threading.Lock()
        self._listeners, self._open = [], set()

    def start(self):
        self._flowing.set()
        for port, target in self._routes.items():
            self._listeners.append(listener := socket.create_server(("127.0.0.1", port)))
            threading.Thread(target=self._accept, args=(listener, target), daemon=True).start()

    def stop(self):
        _end(self._listeners)
        self.cut()
        super().stop()

    def cut_after(self, size):
        """Once. Connections that come later pass."""
        self.moved, self._trap = 0, (size, self.cut)

    def stall_after(self, size):
        """Then `stalled` is set, and nothing passes until `cut`."""
        self.moved, self._trap = 0, (size, lambda: (self._flowing.clear(), self.stalled.set()))

    def cut(self):
        _end(list(self._open))
        self.stalled.clear()
        self._flowing.set()

    def _accept(self, listener, target):
        with listener, contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=(listener.accept()[0], target), daemon=True).start()

    def _serve(self, near, target):
        if self._namespace:  # only this thread enters it
            with open(self._namespace) as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        with near, contextlib.suppress(OSError), socket.create_connection(target) as far:
            for end in (near, far):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._open |= {near, far}
            (back := threading.Thread(target=self._pump, args=(far, near), daemon=True)).start()
            self._pump(near, far)
            back.join()
            self._open -= {near, far}

    def _pump(self, source, sink):
        try:
            while data := source.recv(1 << 16):
                with self._lock:
                    self.moved += len(data)
                    if self.heard is not None:
                        self.heard += data
                    if self._trap and self.moved > self._trap[0]:
                        (_, spring), self._trap = self._trap, None
                        spring()
                self._flowing.wait()
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)
        except OSError:
            _end([source, sink])


def _end(sockets):
    for end in sockets:
        with contextlib.suppress(OSError):
            end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # to close with RST
            end.shutdown(socket.SHUT_RDWR)
