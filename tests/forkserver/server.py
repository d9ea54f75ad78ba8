"""`server.py MODULE [WORD...]`: runs MODULE, as `python -m` would, for each client.

Its standard input is the listening socket. The words are the client's command for the program that MODULE
starts in its turn.
"""

import atexit
import contextlib
import gc
import importlib
import marshal
import os
import runpy
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import traceback
import warnings

MODULE, *NEXT_CLIENT = sys.argv[1:]
PARENT = os.getppid()
NEXT_MODULE = {
    "gridmanager.cli": ["gridmanager.daemon"],
    "gridmanager.daemon": ["gridmanager", "backends.main"],
}.get(MODULE, [])


def import_modules():
    """Those that nearly every run of the program imports."""
    if MODULE == "gridmanager.cli":
        importlib.import_module(MODULE).groups()
        names = ["gridmanager.cli.fullparse", "gridmanager.submit.description", "rich.table"]
    elif MODULE == "gridmanager.daemon":
        names = ["gridmanager.daemon.serve", "sqlalchemy.dialects.sqlite", "tomlkit"]
    else:
        names = [
            "backends.blah.commands",
            "backends.service",
            "backends.transports.builtin",
            "importlib.metadata",
        ]
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            importlib.import_module(name)


class Popen(subprocess.Popen):
    """Starts the next program through its own server."""

    def __init__(self, args, *more, **options):
        command = [sys.executable, "-P", "-m", *NEXT_MODULE]
        if NEXT_MODULE and isinstance(args, list | tuple) and list(args[: len(command)]) == command:
            args = [*NEXT_CLIENT, *args[len(command) :]]
        super().__init__(args, *more, **options)


class Server(socketserver.ForkingMixIn, socketserver.UnixStreamServer):
    max_children = 1000

    def finish_request(self, channel, _):
        """Runs in a child of the server, which waits for the program and tells the client its exit code."""
        self.socket.close()
        _, streams, _, _ = socket.recv_fds(channel, 1, 3)
        with channel.makefile("rb") as file:
            request = marshal.load(file)
        if not (pid := os.fork()):
            channel.close()
            adopt(streams, *request)
            os._exit(run())
        for stream in streams:
            os.close(stream)
        threading.Thread(target=end_with_client, args=(channel, pid), daemon=True).start()
        code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        channel.send(bytes([code if code >= 0 else 128 - code]))
        os._exit(0)

    def service_actions(self):
        super().service_actions()
        if os.getppid() != PARENT:
            os._exit(0)


def end_with_client(channel, pid):
    channel.recv(1)
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def adopt(streams, arguments, env, folder, umask):
    os.setsid()
    os.umask(umask)
    os.chdir(folder)
    os.environb.clear()
    os.environb.update(env)
    sys.argv[1:] = arguments
    for number, (name, stream) in enumerate(zip(("stdin", "stdout", "stderr"), streams, strict=True)):
        os.dup2(stream, number)
        os.close(stream)
        mode, errors = "w" if number else "r", getattr(sys, name).errors
        setattr(sys, name, open(number, mode, 1 if name == "stderr" else -1, errors=errors, closefd=False))  # noqa: SIM115


def run():
    """Returns the exit code. It ends as the interpreter does, but for the slow freeing of every module."""
    code = 0
    try:
        runpy.run_module(MODULE, run_name="__main__", alter_sys=True)
    except SystemExit as exit:
        code = exit.code or 0
    except BaseException:
        code = traceback.format_exc()
    if not isinstance(code, int):
        print(code, file=sys.stderr)
        code = 1
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    return code


gc.disable()
import_modules()
subprocess.Popen = Popen
gc.freeze()
gc.enable()
server = Server(None, None, bind_and_activate=False)
server.socket = socket.socket(fileno=os.dup(0))
server.serve_forever()
