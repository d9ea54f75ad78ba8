"""A private OpenSSH server on loopback."""

import atexit
import contextlib
import fnmatch
import functools
import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from .machine import (
    ROOT,
    Missing,
    System,
    account,
    find_program,
    kill_all,
    make_folder,
    wait_until,
    write_file,
)

BATCH_TOOLS = """
    sacct* salloc sattach sbatch sbcast scancel scontrol sdiag sinfo sprio squeue sreport srun sshare sstat
    qacct qalter qconf qdel qhold qhost qlogin qmod qping qquota qrls qrsh qselect qsh qstat qsub pbsnodes
    condor_* bhosts bjobs bkill bqueues bsub lshosts lsid
""".split()  # noqa: SIM905


@functools.cache
def ordinary_programs(*without):
    """A folder of this machine's programs less its batch tools, so that a site shows only its own."""
    folder = make_folder(Path(tempfile.mkdtemp(prefix="grid-path-", dir="/tmp")))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    hidden = re.compile("|".join(map(fnmatch.translate, [*BATCH_TOOLS, *without])))
    programs = {path.name: path for source in ("/bin", "/usr/bin") for path in Path(source).iterdir()}
    for name, path in programs.items():
        if not hidden.match(name):
            (folder / name).symlink_to(path)
    return folder


class Sshd(System):
    """Logs `user` in by key. Sessions have a private `home` as $HOME, and the folder `bin` first on PATH.

    `config` holds sshd_config lines, which override the defaults. `shell` names another login shell.
    `enter` is a command prefix that puts sessions in a network namespace, while the port stays outside it.
    `without` has patterns for programs that are not on PATH.
    With "UsePAM yes", the server has a PAM stack of its own, which accepts each `issue_code()` once.
    """

    def __init__(self, config="", environment=None, *, shell=None, enter=(), without=()):
        self._program = find_program("sshd", "The OpenSSH server")
        self._pam = "UsePAM yes" in config
        if self._pam and subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
            raise Missing("a private PAM service needs root, for a mount namespace")
        self.account = account(shell)
        super().__init__()
        self.user = self.account.pw_name
        self.port = self.reserve_ports()[0]
        self.alias = f"site{self.port}"
        self.log = self.folder / "sshd.log"
        self.key = self.folder / "client_key"
        self.host_key = self.folder / "host_key"
        self.bin = make_folder(self.folder / "bin")
        self.home = make_folder(self.folder / "home", self.account)
        self.workdir = make_folder(self.folder / "work", self.account)
        self.environment = {
            "HOME": str(self.home),
            "PATH": f"{self.bin}:{ordinary_programs(*without)}",
            **self.marker,
            **(environment or {}),
        }
        self._enter = enter
        self._listener = None
        for key in (self.key, self.host_key):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
        write_file(self.folder / "authorized_keys", self.key.with_suffix(".pub").read_text())
        # /etc/profile resets PATH in a login shell.
        write_file(self.home / ".profile", f"PATH={shlex.quote(self.environment['PATH'])}\n")
        self._configure(config)
        self.ssh_config = self.write_client_config(self.folder, self.port)

    def _configure(self, config):
        variables = " ".join(f'"{name}={value}"' for name, value in self.environment.items())
        defaults = [
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {self.host_key}",
            f"AuthorizedKeysFile {self.folder}/authorized_keys",
            f"AllowUsers {self.user}",
            f"SetEnv {variables}",
            "PidFile none",
            "StrictModes no",  # It rejects keys below /tmp.
            "KexAlgorithms curve25519-sha256",  # OpenSSH's first choice takes several times the CPU.
            "UsePAM no",
            "PasswordAuthentication no",
            "KbdInteractiveAuthentication no",
        ]
        if "subsystem" not in config.lower():
            defaults.append("Subsystem sftp internal-sftp")
        # The first value of a keyword wins, and a Match block runs to the end of the file.
        overrides, *blocks = re.split(r"(?im)^(?=\s*Match\s)", config, maxsplit=1)
        write_file(self.folder / "sshd_config", "\n".join([overrides, *defaults, *blocks, ""]))

    def write_client_config(self, folder, port):
        """Write a client file that reaches this server at `port` under `alias`, and return its path."""
        kind, key = self.host_key.with_suffix(".pub").read_text().split()[:2]
        known_hosts = write_file(folder / "known_hosts", f"[127.0.0.1]:{port} {kind} {key}\n")
        lines = [
            f"Host {self.alias}",
            "HostName 127.0.0.1",
            f"Port {port}",
            f"User {self.user}",
            f"IdentityFile {self.key}",
            "IdentitiesOnly yes",
            f"UserKnownHostsFile {known_hosts}",
        ]
        return write_file(folder / "ssh_config", "\n  ".join(lines) + "\n")

    def start(self):
        """Start listening, at first or after `kill`."""
        if self._listener:
            return
        if ROOT:
            os.makedirs("/run/sshd", mode=0o755, exist_ok=True)
        command = [self._program, "-f", self.folder / "sshd_config", "-E", self.log]
        if self._enter:
            inetd = Path(__file__).with_name("inetd.py")
            command = [sys.executable, "-I", inetd, str(self.port), *self._enter, *command, "-i"]
        else:
            command.append("-D")
        if self._pam:
            mount = f'mount --bind {self._write_pam()} /etc/pam.d && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", mount, "sh", *command]
        starts = self._logged("Server listening on")
        self._listener = self.spawn("sshd", command)
        wait_until(
            lambda: self._logged("Server listening on") > starts or self._listener.poll() is not None, "sshd"
        )
        if self._listener.poll() is not None:
            self._listener = None
            raise RuntimeError(f"sshd did not start: {self.log.read_text()}")

    def _write_pam(self):
        folder = make_folder(self.folder / "pam")
        check = f"""cd {folder}; code=$(tr -d '\\0'); [ -s code ] && [ "$code" = "$(cat code)" ] && rm code"""
        write_file(folder / "check", f"#!/bin/sh\nPATH=/usr/bin:/bin\n{check}\n", 0o755)
        write_file(folder / "count", f"#!/bin/sh\necho >>{folder}/tries\n", 0o755)
        lines = [
            f"auth optional pam_exec.so quiet {folder}/count",
            "auth optional pam_echo.so Type the code from your token.",
            f"auth requisite pam_exec.so quiet expose_authtok {folder}/check",
            *(f"{step} required pam_permit.so" for step in ("auth", "account", "session")),
        ]
        write_file(folder / "sshd", "\n".join(lines) + "\n")
        (folder / "tries").touch()
        return folder

    def issue_code(self):
        return write_file(self.folder / "pam/code", f"code {secrets.token_hex(6)}", 0o600).read_text()

    def tries(self):
        """How often PAM was asked, which is what a site counts before it locks an account."""
        return len((self.folder / "pam/tries").read_text())

    def kill(self):
        """SIGKILL the server and its connections. What was started through them lives on."""
        if not self._listener:
            return
        kill_all(self.freeze())
        self._listener.wait()
        self._listener = None

    def freeze(self):
        """SIGSTOP the server and its connections, and return those processes."""
        listener = psutil.Process(self._listener.pid)
        listener.suspend()
        frozen = [listener]
        for process in listener.children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith(("sshd", "nsenter")):
                    process.suspend()
                    frozen.append(process)
        return frozen

    def logins(self):
        """How many logins were accepted so far, those of `run` included."""
        return self._logged("Accepted (publickey|password|keyboard-interactive)")

    def connections(self):
        """How many connections have logged in or ended without that."""
        return self.logins() + self._logged(r"(Connection (closed|reset)|Disconnected).*\[preauth\]")

    def _logged(self, pattern):
        text = self.log.read_text(errors="replace") if self.log.exists() else ""
        return len(re.findall(f"(?m)^{pattern}", text))

    def run(self, script, *, check=True, timeout=120):
        """Run `sh` text through the system's ssh, and return the CompletedProcess."""
        command = ["ssh", "-F", self.ssh_config, "-o", "BatchMode=yes", self.alias, "sh"]
        # The braces make sh read all of the script before a command in it can read standard input.
        text = f"{{\n{script}\n}} </dev/null\n"
        result = subprocess.run(command, input=text, capture_output=True, text=True, timeout=timeout)
        if check and result.returncode:
            raise RuntimeError(f"{script!r} exited {result.returncode}: {result.stdout}{result.stderr}")
        return result
