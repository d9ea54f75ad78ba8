"""`grid proxy`."""

from __future__ import annotations

import json
import os
import re
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gridmanager.cli.credential import absolute, announce, ask, life, show, warn_if_exposed
from gridmanager.cli.declarations import Group, flag, option
from gridmanager.cli.options import AsJson
from gridmanager.errors import UserError, timestamp
from gridmanager.imports import library
from gridmanager.reporting import output

if TYPE_CHECKING:
    from credentials.keys import Credential
    from credentials.myproxy import Account
    from credentials.sources import Shape

app = Group(
    name="proxy",
    help="Make, inspect and renew X.509 proxies.\n\nExample: grid proxy init --voms cms",
)


_USUAL_PLACE = "Default: $X509_USER_PROXY, or /tmp/x509up_uUID."
File = Annotated[Path | None, option(f"The proxy. {_USUAL_PLACE}", "FILE", "--file")]
Out = Annotated[Path | None, option(f"Where the proxy goes. {_USUAL_PLACE}", "FILE", "--out")]
Cert = Annotated[Path | None, option("PEM or PKCS#12. Default: $X509_USER_CERT, or in ~/.globus.", "FILE")]
Key = Annotated[Path | None, option("Default: $X509_USER_KEY, or ~/.globus/userkey.pem.", "FILE")]
Valid = Annotated[str, option("How long the proxy lasts.", "H:M", show_default=True)]
Voms = Annotated[list[str] | None, option("Add a VO's attributes. May be repeated.", "VO[:FQAN]")]
Vomses = Annotated[Path | None, option("The file or folder that lists VOMS servers.", "PATH", exists=True)]
Server = Annotated[str, option("The MyProxy server.", "HOST[:PORT]", envvar="MYPROXY_SERVER")]
Username = Annotated[str | None, option("Your name at the server. Default: your login.", "NAME")]
Name = Annotated[str | None, option("Which of your stored credentials.", "NAME", "--name")]
Renewer = Annotated[
    Path | None, option("Renew as this other identity: one file with its certificate and key.", "FILE")
]


@app.command()
def init(
    cert: Cert = None,
    key: Key = None,
    out: Out = None,
    valid: Valid = "12:00",
    voms: Voms = None,
    vomses: Vomses = None,
    limited: Annotated[bool, flag("Gatekeepers start no jobs for it.", "--limited")] = False,
    path_length: Annotated[int | None, option("Allow N further delegations.", "N", min=0, max=99)] = None,
    bits: Annotated[int, option("The new key's size.", "N", min=2048, max=8192, show_default=True)] = 2048,
    command: Annotated[str | None, option("Get it, now and at each renewal, from this.", "SHELL")] = None,
) -> None:
    """Make a proxy from your certificate. A passphrase is read from the terminal, or else from stdin.

    Example: grid proxy init --voms cms:/cms/Role=production --valid 24:00
    """
    with library():
        from credentials import renewal, sources

        path = _path(out)
        shape = _shape(valid, voms, vomses, limited=limited, path_length=path_length, bits=bits)
        if command:
            if cert or key or shape != sources.Shape():
                raise UserError("--command makes the whole proxy, so it goes only with --out")
            renewal.set_up(path, sources.Command("proxy", command))
        else:
            _from_key(path, cert, key, shape)
        _announce(path, None if command else shape.lifetime)


@app.command()
def info(file: File = None, as_json: AsJson = False) -> None:
    """Describe a proxy. Exit 1 if it has expired.

    Example: grid proxy info --json
    """
    with library():
        from credentials import certificates, status
        from credentials.voms import attributes

        path = _path(file)
        proxy, summary = _load(path), status.inspect(path)
        granted = attributes.find(proxy.chain)
        facts: dict[str, Any] = {
            "path": str(path),
            "subject": certificates.slashed(proxy.chain[0].subject),
            "issuer": certificates.slashed(proxy.chain[0].issuer),
            "identity": certificates.identity(proxy.chain),
            "type": certificates.form(proxy.chain),
            "bits": proxy.key.key_size,
            "path_length": certificates.delegations_left(proxy.chain),
            **life(path, summary.expires),
            "problem": status.problem(proxy.chain),
        }
        if as_json:
            vos = [
                {"vo": a.vo, "server": a.server, "fqans": a.fqans, "expires": int(a.expires)} for a in granted
            ]
            print(json.dumps({**facts, "voms": vos, "attributes": summary.attributes}))
        else:
            show(facts)
            for each in granted:
                show(
                    {
                        "vo": f"{each.vo}, from {each.server}, until {timestamp(each.expires)}",
                        "fqan": each.fqans,
                    }
                )
        warn_if_exposed(path)
    raise SystemExit(facts["seconds_left"] == 0)


@app.command()
def verify(file: File = None) -> None:
    """Check a proxy as a site would, against the CAs in $X509_CERT_DIR. Exit 1 if it is not trusted.

    Example: grid proxy verify
    """
    with library():
        from credentials import status

        problem = status.problem(_load(_path(file)).chain)
    print(output.plain(f"The proxy is not trusted: {problem}." if problem else "The proxy is trusted."))
    raise SystemExit(bool(problem))


@app.command()
def renew(file: File = None) -> None:
    """Renew a proxy the way it was made, with the same lifetime and attributes.

    Example: grid proxy renew
    """
    with library():
        from credentials import renewal, sources

        path = _path(file)
        source = renewal.CredentialFile(path).source()
        if isinstance(source, sources.LongTermKey) and source.encrypted:
            _from_key(path, Path(source.cert), Path(source.key), source.shape)
        else:
            renewal.renew(path)
        _announce(path)


@app.command()
def destroy(
    file: File = None,
    stored: Annotated[bool, flag("Remove what MyProxy keeps, too.", "--stored")] = False,
) -> None:
    """Remove a proxy, and stop renewing it.

    Example: grid proxy destroy
    """
    with library():
        from credentials import myproxy, renewal, sources

        path = _path(file)
        if stored:
            source = renewal.CredentialFile(path).source()
            if not isinstance(source, sources.MyProxy):
                raise UserError(f"{path} is not renewed from MyProxy, so no server is known for it")
            myproxy.destroy(source.account, _load(path), Path(source.shape.ca_folder))
            print("Removed the server's copy.")
        print(output.plain(f"Removed {path}." if renewal.destroy(path) else f"There is no proxy at {path}."))


@app.command()
def store(
    server: Server,
    username: Username = None,
    name: Name = None,
    days: Annotated[int, option("How long it is kept.", "N", min=1, max=3650, show_default=True)] = 7,
    protect: Annotated[bool, flag("Store it under a passphrase, for `fetch`.", "--protect")] = False,
    renewer: Renewer = None,
    cert: Cert = None,
    key: Key = None,
    out: Out = None,
    valid: Valid = "12:00",
    voms: Voms = None,
    vomses: Vomses = None,
) -> None:
    """Store a long-lived proxy in MyProxy, and renew your own from it from now on.

    Example: grid proxy store --server myproxy.example.org --days 30 --voms cms
    """
    with library():
        from credentials import CredentialError, certificates, keys, myproxy, proxies, renewal, sources

        if protect and (renewer or out or voms):
            raise UserError(
                "--protect only stores; give --out and --voms to `grid proxy fetch`, and no --renewer"
            )
        path, account, owner = _path(out), _account(server, username, name), _unlock(cert, key)[0]
        shape = _shape(valid, voms or renewal.CredentialFile(path).voms_requests(owner), vomses)
        lifetime = min(days * 86400, int(certificates.expires(owner.chain) - time.time()))
        renews = certificates.identity((keys.load(renewer, renewer) if renewer else owner).chain)
        myproxy.store(
            account,
            owner,
            Path(shape.ca_folder),
            lifetime=max(lifetime, 1),
            longest_fetch=shape.lifetime,
            passphrase=_new_passphrase() if protect else "",
            renewer=None if protect else renews,
        )
        print(output.plain(f"Stored a proxy at {server}, until {timestamp(time.time() + lifetime)}."))
        if protect:
            return
        source = sources.MyProxy(shape, account, renewer=absolute(renewer))
        try:
            renewal.set_up(path, source, proof=proxies.make(owner, 600))
        except myproxy.MyProxyRefused as error:
            raise CredentialError(
                f"a first renewal failed: {error}\nBy default, a server lets no proxy renew itself. "
                "Use --renewer, or else --protect and then `grid proxy fetch --remember`."
            ) from None
        _announce(path, shape.lifetime)


@app.command()
def fetch(
    server: Server,
    username: Username = None,
    name: Name = None,
    remember: Annotated[bool, flag("Keep the passphrase, for renewal.", "--remember")] = False,
    by_proxy: Annotated[
        bool, flag("Show your present proxy instead, now and at each renewal.", "--by-proxy")
    ] = False,
    renewer: Renewer = None,
    out: Out = None,
    valid: Valid = "12:00",
    voms: Voms = None,
    vomses: Vomses = None,
) -> None:
    """Get a proxy from MyProxy, with the passphrase that it was stored under.

    Example: grid proxy fetch --server myproxy.example.org --voms cms --remember
    """
    with library():
        from credentials import renewal, sources

        path, by_proxy = _path(out), by_proxy or bool(renewer)
        held = renewal.CredentialFile(path).voms_requests(_load(path)) if by_proxy else []
        shape = _shape(valid, voms or held, vomses)
        passphrase = "" if by_proxy else ask(f"MyProxy passphrase at {server}: ")
        account = _account(server, username, name)
        source = sources.MyProxy(shape, account, passphrase, absolute(renewer))
        renewal.set_up(path, source, keep=remember or by_proxy)
        _announce(path, shape.lifetime)


def _announce(path: Path, wanted: int | None = None) -> None:
    from credentials import certificates, places, status

    announce("proxy", path)
    chain, made = _load(path).chain, status.inspect(path)
    if wanted and made.expires and made.expires < made.issued + wanted - 60:
        by_voms = made.expires < certificates.expires(chain)
        limit = "the VOMS server grants no more" if by_voms else "what it is made from ends then"
        output.warn([f"that is less than you asked for, because {limit}"])
    if any(places.ca_folder().glob("*.0")) and (problem := status.problem(chain, with_voms=False)):
        output.warn([f"sites may refuse this proxy: {problem}"])


def _path(given: Path | None) -> Path:
    from credentials import default_proxy_path

    return given.absolute() if given else default_proxy_path()


def _load(path: Path) -> Credential:
    from credentials import Token, status

    if not os.path.exists(path):
        raise UserError(f"there is no proxy at {path}; make one with `grid proxy init`")
    if isinstance(held := status.load(path), Token):
        raise UserError(f"{path} is not a proxy; if it is a token, use `grid token`")
    return held


def _shape(valid: str, voms: list[str] | None, vomses: Path | None, **settings: Any) -> Shape:
    from credentials.sources import Shape

    match = re.fullmatch(r"(\d{1,5})(?::(\d{1,5})(?::(\d{1,5}))?)?", valid.strip())
    parts = zip(match.groups("0"), (3600, 60, 1), strict=True) if match else ()
    if not (seconds := sum(int(number) * unit for number, unit in parts)):
        raise UserError(f"--valid {valid} is not a length of time such as 12:00 (H:M) or 0:00:30 (H:M:S)")
    if vomses:
        settings["vomses"] = [str(vomses.absolute())]
    return Shape(seconds, voms=voms or [], **settings)


def _unlock(cert: Path | None, key: Path | None) -> tuple[Credential, Path, Path]:
    from credentials import keys, places, trust

    cert, key = places.certificate_and_key(cert, key)
    if not os.path.exists(cert):
        raise UserError(f"there is no certificate at {cert}; name yours with --cert and --key")
    owner = keys.load(cert, key, ask)
    trust.check_times(owner.chain)
    warn_if_exposed(key)
    return owner, cert, key


def _from_key(path: Path, cert: Path | None, key: Path | None, shape: Shape) -> None:
    from credentials import renewal, sources

    owner, cert, key = _unlock(cert, key)
    renewal.initialise(path, owner, sources.LongTermKey(shape, str(cert), str(key), owner.was_encrypted))


def _account(server: str, username: str | None, name: str | None) -> Account:
    import getpass

    from credentials.myproxy import Account

    if ":" not in server and (port := os.environ.get("MYPROXY_SERVER_PORT")):
        server = f"{server}:{port}"
    return Account(server, username or getpass.getuser(), name, os.environ.get("MYPROXY_SERVER_DN"))


def _new_passphrase() -> str:
    passphrase = ask("New MyProxy passphrase: ")
    if sys.stdin.isatty() and ask("The same again: ") != passphrase:
        raise UserError("the two passphrases differ, so nothing was stored")
    return passphrase
