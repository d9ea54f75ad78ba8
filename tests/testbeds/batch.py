"""The shape that every batch system in the tests has."""

import socket
import subprocess

from .machine import ROOT, SYSTEM_PATH, Missing, System, account, as_user, wait_until


def require_namespaces(system):
    if not ROOT or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        raise Missing(f"{system} needs a network namespace: run the tests as root, with CAP_SYS_ADMIN")


class Batch(System):
    """A scheduler with one queue, `queue`, to which the test account may submit.

    `programs` maps each of its commands to a path, and `environment` is what they need to find it.
    `kill_controller` and `start_controller` take the scheduler down and bring it back; jobs run on meanwhile.
    """

    dialect = None
    real = True
    queue = None
    enter = ()
    """The command prefix that enters its network namespace, if it has one."""

    def __init__(self):
        self.account = account()
        super().__init__()
        self.environment = {}
        self.programs = {}

    def make_namespace(self):
        """From now on its commands, and its site's sessions, have a network with only a loopback."""
        holder = self.spawn("namespace", ["unshare", "--net", "sh", "-ec", "echo made; exec sleep infinity"])
        wait_until(lambda: "made" in (self.folder / "namespace.log").read_text(), "a network namespace")
        self.enter = ("nsenter", f"--net=/proc/{holder.pid}/ns/net")
        self.run("ip", "link", "set", "lo", "up")
        # The machine's name may stand for an address that the namespace lacks, and with only 127.0.0.1,
        # Slurm's look-ups find nothing.
        own = socket.gethostbyname(socket.gethostname().split(".")[0])
        self.run("ip", "address", "add", "192.0.2.1" if own.startswith("127.") else own, "dev", "lo")

    def run(self, program, *arguments, check=True, user=False, **options):
        """Run a command as the administrator or, with `user`, as the test account."""
        command = [self.programs.get(program, program), *map(str, arguments)]
        if self.enter:
            identity = [f"--setuid={self.account.pw_uid}", f"--setgid={self.account.pw_gid}"] if user else []
            command = [*self.enter, *identity, *command]
        elif user:
            options.update(as_user(self.account))
        options = {"cwd": self.folder, "timeout": 120, **options}
        environment = {"PATH": SYSTEM_PATH, **self.marker, **self.environment}
        result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
        if check and result.returncode:
            raise RuntimeError(f"{command} exited {result.returncode}: {result.stdout}{result.stderr}")
        return result

    def kill_controller(self):
        raise NotImplementedError

    def start_controller(self):
        raise NotImplementedError
