"""Where a new credential comes from. A source is plain data, so that it can be saved for renewal."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from . import certificates, files, keys, myproxy, places, proxies, status, tokens, trust
from .errors import CredentialError
from .keys import Credential
from .tokens import Token
from .voms import attributes, client

COMMAND_TIMEOUT = 120
_AGENT_VARIABLES = (
    "PATH",
    "OIDC_",
    "KRB5",
    "X509_",
    "VOMS_",
    "MYPROXY_",
    "HTGETTOKENOPTS",
    "XDG_RUNTIME_DIR",
)


@dataclass(frozen=True)
class Shape:
    """What a proxy is to be like. The folders are noted now, because the manager's environment may differ."""

    lifetime: int = 12 * 3600
    bits: int = proxies.BITS
    limited: bool = False
    path_length: int | None = None
    voms: list[str] = field(default_factory=list)
    vomses: list[str] = field(default_factory=lambda: [str(path) for path in places.vomses_paths()])
    ca_folder: str = field(default_factory=lambda: str(places.ca_folder()))

    def proxy_from(self, issuer: Credential) -> Credential:
        extensions = []
        if self.voms:
            paths = [Path(path) for path in self.vomses]
            member = issuer if certificates.proxy_info(issuer.chain[0]) else proxies.make(issuer, 600)
            granted = client.obtain(self.voms, member, self.lifetime, paths, Path(self.ca_folder))
            extensions.append(attributes.extension(granted))
        return proxies.make(
            issuer,
            self.lifetime,
            bits=self.bits,
            limited=self.limited,
            path_length=self.path_length,
            extensions=extensions,
        )


@dataclass(frozen=True)
class LongTermKey:
    shape: Shape
    cert: str
    key: str
    encrypted: bool

    def __str__(self) -> str:
        return f"the key in {self.key}"

    def obtain(self, current: Credential | Token | None, save: Save) -> Credential:
        return self.shape.proxy_from(keys.load(Path(self.cert), Path(self.key)))


@dataclass(frozen=True)
class MyProxy:
    """With no passphrase, the current proxy is the proof. `renewer` is a credential to connect with."""

    shape: Shape
    account: myproxy.Account
    passphrase: str = field(default="", repr=False)
    renewer: str | None = None

    def __str__(self) -> str:
        return f"MyProxy at {self.account.server}"

    def obtain(self, current: Credential | Token | None, save: Save) -> Credential:
        proof = current if isinstance(current, Credential) else None
        try:
            if proof is None:
                raise CredentialError("there is none")
            trust.check_times(proof.chain)
        except CredentialError as error:
            if not self.passphrase:
                raise CredentialError(
                    f"MyProxy renews only a proxy that is still valid, and {error}; run `grid proxy init`"
                ) from None
            proof = None
        shape = self.shape
        fetched = myproxy.fetch(
            self.account,
            keys.load(Path(self.renewer), Path(self.renewer)) if self.renewer else proof,
            Path(shape.ca_folder),
            lifetime=shape.lifetime,
            passphrase=self.passphrase,
            proof=None if self.passphrase else proof,
        )
        return shape.proxy_from(fetched)


@dataclass(frozen=True)
class RefreshToken:
    endpoint: str
    client_id: str
    refresh_token: str = field(repr=False)
    client_secret: str | None = field(default=None, repr=False)
    scope: str | None = None
    audience: str | None = None
    ca_path: str | None = None

    def __str__(self) -> str:
        return f"a refresh token at {self.endpoint}"

    def obtain(self, current: Credential | Token | None, save: Save) -> Token:
        from . import oauth  # Importing requests would slow every other command.

        names = ("client_id", "refresh_token", "scope", "audience")
        form = {name: value for name in names if (value := getattr(self, name))}
        answer = oauth.refresh(self.endpoint, form, self.client_secret, self.ca_path)
        # The old refresh token may be void from now on, whatever else goes wrong.
        if (rotated := answer.get("refresh_token")) and isinstance(rotated, str):
            save(dataclasses.replace(self, refresh_token=rotated))
        if not isinstance(token := answer.get("access_token"), str):
            raise CredentialError(f"the answer of {self.endpoint} holds no access token")
        made = tokens.parse(token.encode(errors="replace"), f"the answer of {self.endpoint}")
        return dataclasses.replace(made, lifetime=tokens.lifetime_in(answer))


def _agent_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_AGENT_VARIABLES)}


@dataclass(frozen=True)
class Command:
    """Shell text that prints a credential, or writes it where its kind's usual variable points.

    Neither the text nor its output is ever shown, because either may hold a secret.
    """

    kind: status.Kind
    script: str = field(repr=False)
    folder: str = field(default_factory=os.getcwd)
    environment: dict[str, str] = field(default_factory=_agent_variables, repr=False)

    def __str__(self) -> str:
        return "a command"

    def obtain(self, current: Credential | Token | None, save: Save) -> Credential | Token:
        with files.doing("run the renewal command in", self.folder), tempfile.TemporaryDirectory() as scratch:
            written, printed = Path(scratch, "written"), Path(scratch, "printed")
            self._run(written, printed)
            data = files.read(written if written.exists() else printed)
        made = status.parse(data, "the renewal command's output")
        if isinstance(made, Token) != (self.kind == "token"):
            raise CredentialError(f"the renewal command's output is not a {self.kind}")
        return made

    def _run(self, written: Path, printed: Path) -> None:
        variable = "BEARER_TOKEN_FILE" if self.kind == "token" else "X509_USER_PROXY"
        # In a file, the text stays out of the process list.
        script = written.with_name("script")
        files.write(script, os.fsencode(self.script))
        with printed.open("wb") as output:
            # A session of its own has no terminal to prompt on.
            process = subprocess.Popen(
                ["/bin/sh", script],
                cwd=self.folder,
                env={**os.environ, **self.environment, variable: str(written)},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
                umask=0o077,
            )
        try:
            code = process.wait(COMMAND_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise CredentialError(f"the renewal command did not finish within {COMMAND_TIMEOUT} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        if code:
            ending = f"exited with {code}" if code > 0 else f"was killed by signal {-code}"
            raise CredentialError(f"the renewal command {ending}; run it by hand to see why")


Source = LongTermKey | MyProxy | RefreshToken | Command
Save = Callable[[Source], None]
