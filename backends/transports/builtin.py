"""SSH by asyncssh, following the user's OpenSSH configuration, agent and known hosts."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shlex
import socket
import tempfile
from pathlib import Path
from typing import Any, cast

import asyncssh

from backends.transports import sshconfig
from backends.transports.askpass import Askpass, askpass
from backends.transports.base import Ask, ShellChannel, Transport, keys_refused, split_target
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
        try:
            text = await sshconfig.flatten(target, self._config)
        except FileNotFoundError:  # with no ssh on this computer, asyncssh's own reading must do
            usual = _existing([sshconfig.own_file(), sshconfig.SYSTEM_FILE])
            return _Hop(target, [Path(self._config)] if self._config else usual)
        file = files.enter_context(tempfile.NamedTemporaryFile("w", dir=self._private_dir))  # noqa: SIM115
        print(text, file=file, flush=True)
        return _Hop(target, [Path(file.name)])

    async def _route(self, target: str, files: contextlib.ExitStack, depth: int = 0) -> list[_Hop]:
        """The jump hosts on the way to a target, and then the target."""
        if depth > _MAX_HOPS:
            raise Failure(f"the ProxyJump settings for {self._target} form a loop", Code.DENIED)
        hop = await self._hop(target, files)
        if not isinstance(jumps := hop.options.tunnel, str):
            return [hop]
        first, *rest = jumps.split(",")
        route = await self._route(first, files, depth + 1)
        return [*route, *[await self._hop(jump, files) for jump in rest], hop]

    async def _log_in(self, hop: _Hop, ask: Ask | None, proxy: Askpass) -> asyncssh.SSHClientConnection:
        target, host_keys = hop.target, HostKeys(hop.options)
        identities = list(dict.fromkeys(_existing(hop.options.config.get("IdentityFile") or _KEYS)))
        while True:
            client = _Client(target, ask, identities, self._unlocked)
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
        config = hop.options.config
        command = None if self._hops else config.get("ProxyCommand")
        environment = [f"{name}={value}" for name, value in proxy.environment.items()]
        # asyncssh would run it without a shell, read its errors as data, and hang up if that pipe closed.
        script = f"exec 9>&2 2>{shlex.quote(str(proxy.errors))}\n{command}\nexit"
        patience = 600 if client.ask else cast(int, config.get("ConnectTimeout") or 30)
        async with asyncio.timeout(patience):
            return await asyncssh.connect(
                **hop.address,
                tunnel=self._hops[-1] if self._hops else None,
                proxy_command=["env", *environment, "sh", "-c", script] if command else None,
                client_factory=lambda: client,
                known_hosts=host_keys.known(),
                # Prefer the kinds of key on record, but take others, so that a change of kind is seen as one.
                server_host_key_algs=() if config.get("HostKeyAlgorithms") else _HOST_KEY_KINDS,
                client_keys=client.plain_keys(),
                agent_identities=client.public_keys() if config.get("IdentitiesOnly") else None,
                agent_forwarding=False,
                # ChaCha20, the usual first choice, is several times slower from Python.
                encryption_algs=()
                if config.get("Ciphers")
                else "^aes128-gcm@openssh.com,aes256-gcm@openssh.com",
                compression_algs=() if config.get("Compression") else ["none", "zlib@openssh.com"],
                keepalive_interval=config.get("ServerAliveInterval") or 15,
                connect_timeout=None,
                login_timeout=0,
            )


class _Hop:
    """One host on the way, with its settings."""

    def __init__(self, target: str, configs: list[Path]) -> None:
        user, host, port = split_target(target)
        self.target = target
        self.address: dict[str, Any] = {
            "host": host,
            "port": port or (),
            "username": user or (),
            "config": configs,
        }
        try:
            self.options = asyncssh.SSHClientConnectionOptions(**self.address, client_keys=None)
        except (OSError, ValueError) as error:
            raise Failure(f"cannot use the SSH configuration for {target}: {error}", Code.DENIED) from None


class _Client(asyncssh.SSHClient):
    """One try at logging in. It answers a prompt only with what the user has just typed."""

    def __init__(
        self, target: str, ask: Ask | None, identities: list[Path], unlocked: dict[Path, asyncssh.SSHKey]
    ) -> None:
        self.ask = ask
        self.offered_key: asyncssh.SSHKey | None = None
        self.answered = False
        self._target = target
        self._identities = identities
        self._unlocked = unlocked
        self._locked: list[Path] = []
        self._wanted: set[str | Path] = set()

    def plain_keys(self) -> list[Any]:
        """The identities that need no passphrase. Notes the others, to ask for them if the agent fails."""
        keys: list[Any] = []
        for path in self._identities:
            if path in self._unlocked:
                keys.append(self._unlocked[path])
                continue
            try:
                keys.extend(asyncssh.load_keypairs(path))
            except (OSError, ValueError) as error:
                if "passphrase" in str(error).lower():
                    self._locked.append(path)
        return keys

    def public_keys(self) -> list[Any]:
        return [key for path in self._identities for key in asyncssh.public_key.load_identities([path], True)]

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
                return self._unlocked[path]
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


def _existing(names: Any) -> list[Path]:
    return [path for name in names if (path := Path(name).expanduser()).is_file()]


def _reason(error: OSError | asyncssh.Error) -> str:
    if isinstance(error, socket.gaierror):
        return f"no host has that name ({error.strerror})"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or "no answer"
