"""The user's known hosts. A new key is added only if the user accepts it, and a changed key never."""

from __future__ import annotations

import contextlib

import asyncssh

from backends.transports.base import Ask
from backends.transports.sshconfig import Settings, files
from gahp.messages import Challenge, Code
from gahp.server import Failure


class HostKeys:
    def __init__(self, settings: Settings) -> None:
        self._own = files(settings, "userknownhostsfile", "~/.ssh/known_hosts", "~/.ssh/known_hosts2")
        self._shared = files(settings, "globalknownhostsfile", "/etc/ssh/ssh_known_hosts")
        (self._host,), (port,) = settings.get("hostkeyalias", settings["hostname"]), settings["port"]
        self._port = None if port == "22" or "hostkeyalias" in settings else int(port)
        self._name = f"[{self._host}]:{self._port}" if self._port else self._host
        self._accepted: list[str] = []

    def known(self) -> asyncssh.SSHKnownHosts:
        lines = list(self._accepted)
        for path in (*self._own, *self._shared):
            with contextlib.suppress(OSError):
                lines += path.read_text(errors="replace").splitlines()
        hosts = asyncssh.SSHKnownHosts()
        for line in lines:
            with contextlib.suppress(ValueError):  # OpenSSH skips a damaged line too
                hosts.load(line)
        return hosts

    async def decide(self, key: asyncssh.SSHKey | None, ask: Ask | None) -> None:
        """Return if the user accepts a key that is not on record; otherwise raise."""
        if key is None:
            raise Failure(
                f"the host key of {self._name} is revoked or its certificate is not valid", Code.UNTRUSTED
            )
        shown = f"{key.get_algorithm()} {key.get_fingerprint()}"
        if self.known().match(self._host, "", self._port)[0]:
            raise Failure(
                f"the host key of {self._name} has changed to {shown}. Ask the site whether that is right; "
                f"if so, remove the old one with `ssh-keygen -R '{self._name}'`",
                Code.UNTRUSTED,
            )
        unknown = f"the host key of {self._name} is not known ({shown})"
        if ask is None:
            raise Failure(f"{unknown}; check it and accept it by logging in once", Code.UNTRUSTED)
        question = Challenge(
            instructions=unknown.replace("the", "The", 1), prompts=[("Accept it (yes/no)? ", True)]
        )
        if (await ask(question))[0].strip().lower() != "yes":
            raise Failure(f"{unknown}, and was not accepted", Code.UNTRUSTED)
        line = f"{self._name} {key.export_public_key().decode().strip()}"
        self._accepted.append(line)
        for path in self._own[:1]:
            with contextlib.suppress(OSError):  # like OpenSSH, go on with this login
                path.parent.mkdir(mode=0o700, exist_ok=True)
                unfinished = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
                with path.open("a") as file:
                    print("\n" * unfinished + line, file=file)
