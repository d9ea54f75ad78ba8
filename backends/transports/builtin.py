"""SSH by asyncssh, for a computer with no OpenSSH. It follows the usual settings, agent and known hosts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import socket
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import asyncssh

from backends.transports import sshconfig
from backends.transports.askpass import Askpass, askpass
from backends.transports.base import Ask, ShellChannel, Transport, keys_refused
from backends.transports.hostkeys import HostKeys
from gahp.messages import Challenge, Code
from gahp.server import Failure

_KEYS = ("~/.ssh/id_ed25519", "~/.ssh/id_ecdsa", "~/.ssh/id_rsa")
_HOST_KEY_KINDS = "+ssh-ed25519,ecdsa-sha2-nistp256,ecdsa-sha2-nistp384,ecdsa-sha2-nistp521,rsa-sha2-*"
_MAX_HOPS = 8


class BuiltinTransport(Transport):
    def __init__(self, target: str, config: str | None, private_dir: str) -> None:
        self._target = target
        self._private_dir = private_dir
        self._config = config
        self._hops: list[asyncssh.SSHClientConnection] = []
        self._ready = False
        self._ports: dict[str, int] = {}
        self._forwarding = asyncio.Lock()
        self._unlocked: dict[Path, asyncssh.SSHKey] = {}
        """Keys stay decrypted while the helper lives, so that it can reconnect by itself."""

    async def connect(self, ask: Ask | None) -> None:
        if self._ready and not self._hops[-1].is_closed():
            return
        await self.close()
        try:
            with contextlib.ExitStack() as files:
                async with askpass(ask, self._private_dir) as proxy:
                    for hop in await self._route(self._target, files):
                        self._hops.append(await self._log_in(hop, ask, proxy))
        except BaseException:
            await self.close()
            raise
        self._ready = True

    async def open(self) -> ShellChannel:
        try:
            process: asyncssh.SSHClientProcess[bytes] = await self._login().create_process(
                "sh",
                encoding=None,
                stderr=asyncssh.STDOUT,
                request_pty=False,
                window=16 << 20,
                max_pktsize=128 << 10,
            )
        except (OSError, asyncssh.Error) as error:
            raise Failure(f"{self._target} refused a session: {error}", Code.UNREACHABLE) from None

        async def read(size: int) -> bytes:
            try:
                return await process.stdout.read(size)
            except (OSError, asyncssh.Error):
                return b""

        def write(data: bytes) -> None:
            with contextlib.suppress(OSError, asyncssh.Error):  # the next read reports it
                process.stdin.write(data)

        return ShellChannel(read, write, process.close)

    async def forward(self, path: str) -> int:
        async with self._forwarding:
            login = self._login()
            if path not in self._ports:
                try:
                    listener = await login.forward_remote_port_to_path("127.0.0.1", 0, path)
                except (OSError, asyncssh.Error, asyncssh.ChannelListenError):
                    self._login()  # a lost connection looks like a refusal
                    raise Failure(f"{self._target} does not allow port forwarding") from None
                self._ports[path] = listener.get_port()
            return self._ports[path]

    async def close(self) -> None:
        self._ready = False
        self._ports.clear()
        while self._hops:
            self._hops.pop().abort()

    def _login(self) -> asyncssh.SSHClientConnection:
        if not self._ready or self._hops[-1].is_closed():
            raise Failure(f"the connection to {self._target} was lost", Code.UNREACHABLE)
        return self._hops[-1]

    async def _hop(self, target: str, files: contextlib.ExitStack) -> _Hop:
        settings = await sshconfig.chosen(target, self._config)
        file = files.enter_context(tempfile.NamedTemporaryFile("w", dir=self._private_dir))  # noqa: SIM115
        print(sshconfig.flattened(settings), file=file, flush=True)
        return _Hop(target, settings, file.name)

    async def _route(self, target: str, files: contextlib.ExitStack, depth: int = 0) -> list[_Hop]:
        """The jump hosts on the way to a target, and then the target."""
        if depth > _MAX_HOPS:
            raise Failure(f"the ProxyJump settings for {self._target} form a loop", Code.DENIED)
        hop = await self._hop(target, files)
        if not (jumps := hop.get("proxyjump")):
            return [hop]
        first, *rest = jumps.split(",")
        route = await self._route(first, files, depth + 1)
        return [*route, *[await self._hop(jump, files) for jump in rest], hop]

    async def _log_in(self, hop: _Hop, ask: Ask | None, proxy: Askpass) -> asyncssh.SSHClientConnection:
        target, host_keys = hop.target, HostKeys(hop.settings)
        identities = hop.files("identityfile", *_KEYS)
        while True:
            client = _Client(target, ask, identities, hop.files("certificatefile"), self._unlocked)
            try:
                return await self._handshake(hop, client, host_keys, proxy)
            except asyncssh.HostKeyNotVerifiable:
                await host_keys.decide(client.offered_key, ask)
            except asyncssh.PermissionDenied:
                raise client.refusal() from None
            except (OSError, asyncssh.Error) as error:
                if "too many authentication failures" in str(error).lower():
                    raise Failure(
                        f"{target} allows fewer tries than you have SSH keys; name the right one with "
                        "IdentityFile, and set IdentitiesOnly",
                        Code.DENIED,
                    ) from None
                if client.answered:
                    raise client.refusal() from None
                if proxy.asked:
                    raise Failure(f"the ProxyCommand for {target} needs a login", Code.NEEDS_LOGIN) from None
                said = proxy.errors.read_text(errors="replace").strip().splitlines()[-1:]
                reason = "; ".join([*said, _reason(error)])
                raise Failure(f"cannot reach {target}: {reason}", Code.UNREACHABLE) from None
            except ValueError as error:
                raise Failure(f"cannot use the SSH settings for {target}: {error}", Code.DENIED) from None

    async def _handshake(
        self, hop: _Hop, client: _Client, host_keys: HostKeys, proxy: Askpass
    ) -> asyncssh.SSHClientConnection:
        command = None if self._hops else hop.get("proxycommand")
        environment = [f"{name}={value}" for name, value in proxy.environment.items()]
        # asyncssh would run it without a shell, read its errors as data, and hang up if that pipe closed.
        script = f"exec 9>&2 2>{shlex.quote(str(proxy.errors))}\n{command}\nexit"
        patience = 600 if client.ask else int(hop.get("connecttimeout") or 30)
        async with asyncio.timeout(patience):
            return await asyncssh.connect(
                hop.get("hostname"),
                config=[hop.file],
                agent_path=hop.agent(),
                tunnel=self._hops[-1] if self._hops else None,
                proxy_command=["env", *environment, "sh", "-c", script] if command else None,
                client_factory=lambda: client,
                known_hosts=host_keys.known(),
                # Prefer the kinds of key on record, but take others, so that a change of kind is seen as one.
                server_host_key_algs=() if hop.get("hostkeyalgorithms") else _HOST_KEY_KINDS,
                client_keys=client.plain_keys(),
                agent_identities=client.public_keys() if hop.get("identitiesonly") else None,
                agent_forwarding=False,
                # ChaCha20, the usual first choice, is several times slower from Python.
                encryption_algs=()
                if hop.get("ciphers")
                else "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
                compression_algs=() if hop.get("compression") else ["none", "zlib@openssh.com"],
                keepalive_interval=int(hop.get("serveraliveinterval") or 0) or 15,
                connect_timeout=None,
                login_timeout=0,
            )


class _Hop(NamedTuple):
    """One host on the way."""

    target: str
    settings: sshconfig.Settings
    file: str
    """It holds the settings that asyncssh follows by itself."""

    def get(self, keyword: str) -> str:
        """Empty if it is not set, or is switched off."""
        value = self.settings.get(keyword, [""])[0]
        return "" if value.lower() in ("no", "false", "none") else value

    def files(self, keyword: str, *usual: str) -> list[Path]:
        return [
            path for path in dict.fromkeys(sshconfig.files(self.settings, keyword, *usual)) if path.is_file()
        ]

    def agent(self) -> str | None:
        if self.settings.get("identityagent", ["SSH_AUTH_SOCK"]) == ["SSH_AUTH_SOCK"]:
            return os.environ.get("SSH_AUTH_SOCK")
        return os.path.expanduser(os.path.expandvars(self.get("identityagent"))) or None


class _Client(asyncssh.SSHClient):
    """One try at logging in. It answers a prompt only with what the user has just typed."""

    def __init__(
        self,
        target: str,
        ask: Ask | None,
        identities: list[Path],
        certificates: list[Path],
        unlocked: dict[Path, asyncssh.SSHKey],
    ) -> None:
        self.ask = ask
        self.offered_key: asyncssh.SSHKey | None = None
        self.answered = False
        self._target = target
        self._identities = identities
        self._certificates = certificates
        self._unlocked = unlocked
        self._locked: list[Path] = []
        self._wanted: set[str | Path] = set()

    def plain_keys(self) -> list[Any]:
        """The identities that need no passphrase. Notes the others, to ask for them if the agent fails."""
        keys: list[Any] = []
        for path in self._identities:
            if path in self._unlocked:
                keys += self._with_certificates(self._unlocked[path], path)
                continue
            try:
                keys += self._with_certificates(asyncssh.read_private_key(path), path)
            except (OSError, ValueError) as error:
                if "passphrase" in str(error).lower():
                    self._locked.append(path)
        return keys

    def public_keys(self) -> list[Any]:
        """Those of the identities, by which the agent's keys are chosen."""
        keys: list[Any] = []
        for path in self._identities:
            for source in (Path(f"{path}.pub"), path):
                with contextlib.suppress(OSError, ValueError):
                    keys.append(asyncssh.read_public_key(source))
            keys += self._certificates_of(path)
        return keys

    def _certificates_of(self, path: Path) -> list[asyncssh.SSHCertificate]:
        found = []
        for source in (*self._certificates, Path(f"{path}-cert.pub")):
            with contextlib.suppress(OSError, ValueError):
                found.append(asyncssh.read_certificate(source))
        return found

    def _with_certificates(self, key: asyncssh.SSHKey, path: Path) -> list[asyncssh.SSHKeyPair]:
        return list(asyncssh.load_keypairs([key], certlist=self._certificates_of(path)))

    def refusal(self) -> Failure:
        if self.answered:
            return Failure(f"{self._target} did not accept the login", Code.NEEDS_LOGIN)
        if self._wanted:
            return Failure(f"{self._target} asks for a password, passphrase or code", Code.NEEDS_LOGIN)
        return keys_refused(self._target)

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self.offered_key = key
        return False

    async def public_key_auth_requested(self) -> Any:
        while self._locked and self._may_ask(path := self._locked.pop(0)):
            (passphrase,) = await self._put("", [(f"Passphrase for {path}: ", False)])
            with contextlib.suppress(ValueError):
                self._unlocked[path] = asyncssh.read_private_key(path, passphrase)
                return self._with_certificates(self._unlocked[path], path)
        return None

    def kbdint_auth_requested(self) -> str | None:
        # One try: a server counts wrong codes, and the user can simply log in again.
        return "" if self._may_ask("keyboard") else None

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Any
    ) -> list[str]:
        return await self._put(f"{name}\n{instructions}".strip(), list(prompts)) if prompts else []

    async def password_auth_requested(self) -> str | None:
        if self._may_ask("password"):
            return (await self._put("", [(f"Password for {self._target}: ", False)]))[0]
        return None

    def _may_ask(self, secret: str | Path) -> bool:
        """Whether the user is there, and has not been asked for this secret yet."""
        new = secret not in self._wanted
        self._wanted.add(secret)
        return new and self.ask is not None

    async def _put(self, instructions: str, prompts: list[tuple[str, bool]]) -> list[str]:
        assert self.ask is not None
        self.answered = True
        return await self.ask(Challenge(instructions=instructions, prompts=prompts))


def _reason(error: OSError | asyncssh.Error) -> str:
    if isinstance(error, socket.gaierror):
        return f"no host has that name ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or "no answer"
