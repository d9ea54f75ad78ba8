"""The credential that a client presents to a remote manager, and the CAs that it trusts."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from gridmanager.errors import UserError

if TYPE_CHECKING:
    import ssl

StrPath = str | os.PathLike[str]


class Login(NamedTuple):
    """The files are read for each new connection, so they can be renewed under a running program."""

    certificate: StrPath | None = None
    """A proxy or a certificate."""
    key: StrPath | None = None
    """The certificate's key, if it is in a file of its own."""
    token: StrPath | None = None
    """A file with a bearer token."""
    authorities: StrPath | None = None
    """A hashed folder or a PEM file. With none, the system's are trusted."""
    token_text: str | None = None

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] = os.environ) -> Login:
        """Find a credential where grid tools look. One that a variable names wins over a default file."""
        uid = os.getuid()
        trusting = cls(
            authorities=environ.get("X509_CERT_DIR")
            or _present("~/.globus/certificates", "/etc/grid-security/certificates")
        )
        if proxy := _present(environ.get("X509_USER_PROXY")):
            return trusting._replace(certificate=proxy)
        if text := environ.get("BEARER_TOKEN", "").strip():
            return trusting._replace(token_text=text)
        if token := _present(environ.get("BEARER_TOKEN_FILE")):
            return trusting._replace(token=token)
        if certificate := environ.get("X509_USER_CERT"):
            return trusting._replace(certificate=certificate, key=environ.get("X509_USER_KEY") or None)
        if proxy := _present(f"/tmp/x509up_u{uid}"):
            return trusting._replace(certificate=proxy)
        runtime = environ.get("XDG_RUNTIME_DIR")
        return trusting._replace(token=_present(runtime and f"{runtime}/bt_u{uid}", f"/tmp/bt_u{uid}"))

    def context(self) -> ssl.SSLContext:
        import ssl

        folder = self.authorities if self.authorities and os.path.isdir(self.authorities) else None
        try:
            context = ssl.create_default_context(cafile=None if folder else self.authorities, capath=folder)
        except OSError as error:
            raise UserError(f"cannot read the trusted CAs in {self.authorities}: {error.strerror}") from None
        context.verify_flags &= (
            ~ssl.VERIFY_X509_STRICT
        )  # from 3.13 on, it refuses the CAs of `openssl req -x509`
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            if self.certificate:
                context.load_cert_chain(self.certificate, self.key, self._refuse_passphrase)
        except OSError as error:
            why = "it needs a certificate and its key, in PEM" if isinstance(error, ssl.SSLError) else ""
            raise UserError(f"cannot log in with {self.certificate}: {why or error.strerror}") from None
        return context

    def headers(self) -> dict[str, str]:
        try:
            token = (
                Path(self.token).read_text("utf-8-sig", "replace").strip() if self.token else self.token_text
            )
        except OSError as error:
            raise UserError(f"cannot read the token in {self.token}: {error.strerror}") from None
        if token and not (token.isascii() and token.isprintable() and " " not in token):
            raise UserError(f"{self.token or 'BEARER_TOKEN'} must hold one token and nothing else")
        return {"Authorization": f"Bearer {token}"} if token else {}

    def __repr__(self) -> str:
        return f"Login({self.certificate or self.token or '...'!r})"

    def _refuse_passphrase(self) -> NoReturn:
        raise UserError(
            f"the key of {self.certificate} has a passphrase; make a proxy with `grid proxy init`"
        )


def _present(*paths: str | None) -> str | None:
    return next((full for path in paths if path and os.path.exists(full := os.path.expanduser(path))), None)
