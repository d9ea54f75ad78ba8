"""`bridge.py INWARD OUTWARD` makes a network namespace, and joins its loopback to the machine's.

Both are lists of ports with commas between. Those that are inward can be called from outside, and those that
are outward from inside. Nothing else gets through.
"""

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import threading

CLONE_NEWNET = 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def check(status):
    if status:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def pump(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def carry(caller, port):
    with caller, contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as called:
        for end in (caller, called):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        back = threading.Thread(target=pump, args=(called, caller))
        back.start()
        pump(caller, called)
        back.join()


def serve(server, port, far_side):
    # A namespace belongs to a thread and those that it starts. A socket stays where it was made.
    check(libc.setns(far_side, CLONE_NEWNET))
    while True:
        threading.Thread(target=carry, args=(server.accept()[0], port)).start()


def listen(ports):
    return {int(port): socket.create_server(("127.0.0.1", int(port))) for port in ports.split(",") if port}


if __name__ == "__main__":
    outside, inward = os.open("/proc/self/ns/net", os.O_RDONLY), listen(sys.argv[1])
    check(libc.unshare(CLONE_NEWNET))
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    inside, outward = os.open("/proc/self/ns/net", os.O_RDONLY), listen(sys.argv[2])
    for servers, far_side in ((inward, inside), (outward, outside)):
        for port, server in servers.items():
            threading.Thread(target=serve, args=(server, port, far_side)).start()
    print("bridged", flush=True)
    threading.Event().wait()
