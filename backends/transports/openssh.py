"""SSH by the system's `ssh`, so that a login works just as the user's own does.

All channels share one control connection. One that took a person stays when the helper ends. If the user's
own configuration names a control socket and that is up, it is used instead.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import os
import re
import signal
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from backends.transports import sshconfig
from backends.transports.askpass import askpass
from backends.transports.base import Ask, ShellChannel, Transport, keys_refused
from gahp.messages import Code
from gahp.server import Failure

_SSH = (
    "ssh",
    "-T",
    "-x",
    "-a",
    "-oClearAllForwardings=yes",
    "-oRemoteCommand=none",
    "-oPermitLocalCommand=no",
)
_BUFFER = 1 << 20
_CHATTER = re.compile(r"^(debug\d|OpenSSH_|Authenticated |Transferred|Bytes per|kex_|$)|UNKNOWN port")


class OpenSshTransport(Transport):
    def __init__(self, target: str, config: str | None, private_dir: str, site: str) -> None:
        self._target = target
        self._config = config
        self._private_dir = private_dir
        # Sites on one host do not share a login, which may allow one session only.
        name = hashlib.sha256(os.fsencode(f"{site} {config} {target}")).hexdigest()[:8]
        self._own_socket = self._socket = os.path.join(private_dir, name)
        self._can_log_in_again = False

    async def connect(self, ask: Ask | None) -> None:
        try:
            settings = await sshconfig.evaluate(self._target, self._config)
            for self._socket in (*settings.get("controlpath", ()), self._own_socket):  # noqa: B020
                if (await self._control("check"))[0] == 0:
                    return
            Path(self._own_socket).unlink(missing_ok=True)
            await self._log_in(ask)
            self._can_log_in_again = ask is None
        except OSError as error:
            raise Failure(f"cannot use the system's ssh: {error}", Code.DENIED) from None

    async def open(self) -> ShellChannel:
        # When the control connection refuses a session, ssh would log in again; the proxy prevents that.
        options = ["-oControlMaster=no", "-oBatchMode=yes", "-oProxyCommand=false", "-oEscapeChar=none"]
        return await _session([*_SSH, *sshconfig.file_option(self._config), *options, *self._address(), "sh"])

    async def forward(self, path: str) -> int:
        # The control connection answers a repeated request with the port that it already has.
        escaped = re.sub(r"[^\w/%]", r"\\\g<0>", path).replace("%", "%%")
        status, said = await self._control("forward", "-R", f"127.0.0.1:0:{escaped}")
        if status == 0 and (port := re.search(r"^\d+$", said, re.M)):
            return int(port[0])
        if "forwarding failed" in said:
            raise Failure(f"{self._target} does not allow port forwarding")
        raise Failure(f"the connection to {self._target} was lost", Code.UNREACHABLE)

    async def close(self) -> None:
        if self._can_log_in_again and self._socket == self._own_socket:
            await self._control("exit")

    def _address(self) -> list[str]:
        return ["-S", self._socket.replace("%", "%%"), *sshconfig.destination(self._target)]

    async def _log_in(self, ask: Ask | None) -> None:
        usual, persist = await sshconfig.evaluate(self._target, os.devnull), "24h" if ask else "30s"
        async with askpass(ask, self._private_dir) as prompts:
            with tempfile.NamedTemporaryFile(dir=self._private_dir, buffering=0) as config:
                config.write(self._login_config(ask is not None, usual["ciphers"][0].split(",")))
                # With ControlPersist, ssh drops a jump host's errors unless it is verbose.
                options = ["-F", config.name, "-vfN", "-oControlMaster=yes", f"-oControlPersist={persist}"]
                status, said = await self._run(*_SSH, *options, environment=prompts.environment)
        if status != 0:
            raise self._explain(said, prompts.asked, attended=ask is not None)

    def _login_config(self, attended: bool, ciphers: list[str]) -> bytes:
        """Unlike options, a file also governs the ssh that reaches a jump host. The first value wins."""
        rules = f"BatchMode {'no' if attended else 'yes'}\nNumberOfPasswordPrompts 1\n"
        usual = os.fsencode(f'Include "{sshconfig.own_file()}" {sshconfig.SYSTEM_FILE}')
        theirs = Path(self._config).read_bytes() if self._config else usual
        quick_first = ",".join(sorted(ciphers, key=lambda cipher: "-gcm" not in cipher))
        defaults = f"\nHost *\nServerAliveInterval 15\nConnectTimeout 30\nCiphers {quick_first}\n"
        return rules.encode() + theirs + defaults.encode()

    async def _control(self, request: str, *options: str) -> tuple[int, str]:
        # With the user's configuration, a request would carry the forwardings that it names.
        return await self._run("ssh", "-F", os.devnull, "-O", request, *options, environment={})

    async def _run(self, *command: str, environment: Mapping[str, str]) -> tuple[int, str]:
        # The control connection inherits the output and keeps it open, so that cannot be a pipe.
        with tempfile.TemporaryFile("w+", errors="replace") as said:
            process = await asyncio.create_subprocess_exec(
                *command,
                *self._address(),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                env={**os.environ, **environment},
                start_new_session=True,
            )
            try:
                status = await process.wait()
            except asyncio.CancelledError:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                raise
            said.seek(0)
            return status, said.read()

    def _explain(self, said: str, asked: bool, attended: bool) -> Failure:
        lines = [line for line in said.splitlines() if not _CHATTER.search(line)]
        last = "; ".join(lines[-2:])[-400:] or "the connection was closed"
        if changed := re.search(r"Host key for (\S+) has changed", said):
            return Failure(
                f"the host key of {changed[1]} has changed. Ask the site whether that is right; "
                f"if so, remove the old one with `ssh-keygen -R '{changed[1]}'`",
                Code.UNTRUSTED,
            )
        if "REVOKED HOST KEY" in said:
            return Failure(f"the host key of {self._target} is revoked", Code.UNTRUSTED)
        if "Host key verification failed" in said:
            rest = ", and was not accepted" if attended else "; check it and accept it by logging in once"
            name = [self._target, *re.findall(r"Authenticating to (\S+) as", said)][-1].removesuffix(":22")
            return Failure(f"the host key of {name} is not known{rest}", Code.UNTRUSTED)
        refusal = re.search(r".*(Permission denied \(|Too many authentication failures).*", said)
        if refusal and asked and attended:
            return Failure(f"{self._target} did not accept the login", Code.NEEDS_LOGIN)
        if refusal and attended and "(publickey)" in refusal[0]:
            return keys_refused(self._target)
        if refusal:
            # An encrypted key or a new Kerberos ticket can fix this even where the server has no prompt.
            return Failure(refusal[0].strip().rstrip("."), Code.NEEDS_LOGIN)
        if asked and not attended:
            return Failure(f"{self._target} asks for a password, passphrase or code", Code.NEEDS_LOGIN)
        return Failure(f"cannot reach {self._target}: {last}", Code.UNREACHABLE)


async def _session(argv: Sequence[str]) -> ShellChannel:
    """Its input and output are sockets, because a pipe holds so little that it slows a fast link."""
    with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
        streams, ends = [], []
        for near, far in (socket.socketpair(), socket.socketpair()):
            for end in (near, far):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            ends.append(theirs.enter_context(far).fileno())
            streams.append(await asyncio.open_unix_connection(sock=near, limit=_BUFFER))
            ours.callback(streams[-1][1].close)
        process = await asyncio.create_subprocess_exec(
            *argv, stdin=ends[0], stdout=ends[1], stderr=ends[1], start_new_session=True
        )
        opened = ours.pop_all()

    def close() -> None:
        opened.close()
        with contextlib.suppress(ProcessLookupError):
            process.terminate()

    return ShellChannel(streams[1][0].read, streams[0][1].write, close)
