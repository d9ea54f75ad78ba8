"""`grid token`."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Annotated

from gridmanager.cli.credential import absolute, announce, ask, life, show, warn_if_exposed
from gridmanager.cli.declarations import Group, option
from gridmanager.cli.options import AsJson
from gridmanager.errors import UserError
from gridmanager.imports import library
from gridmanager.reporting import output

app = Group(
    name="token",
    help="Get, inspect and renew bearer tokens.\n\nExample: grid token init --command 'oidc-token wlcg'",
)

_USUAL_PLACE = "Default: $BEARER_TOKEN_FILE, or bt_uUID in $XDG_RUNTIME_DIR or /tmp."
File = Annotated[Path | None, option(f"The token. {_USUAL_PLACE}", "FILE", "--file")]


@app.command()
def init(
    command: Annotated[str | None, option("Prints a token, or writes $BEARER_TOKEN_FILE.", "SHELL")] = None,
    issuer: Annotated[str | None, option("The OpenID provider of your refresh token.", "URL")] = None,
    endpoint: Annotated[str | None, option("Its token endpoint, instead of --issuer.", "URL")] = None,
    client_id: Annotated[str | None, option("The client that the refresh token is for.", "ID")] = None,
    client_secret_file: Annotated[Path | None, option("Holds the client's secret, if any.", "FILE")] = None,
    refresh_token_file: Annotated[Path | None, option("Default: ask, or read stdin.", "FILE")] = None,
    scope: Annotated[list[str] | None, option("Ask for this scope. May be repeated.", "NAME")] = None,
    audience: Annotated[str | None, option("Ask for this audience.", "NAME")] = None,
    ca: Annotated[
        Path | None, option("The server's CA: a file or hashed folder.", "PATH", "--ca", exists=True)
    ] = None,
    out: Annotated[Path | None, option(f"Where the token goes. {_USUAL_PLACE}", "FILE")] = None,
) -> None:
    """Get a token from a command or with an OAuth refresh token, and renew it that way from now on.

    Example: grid token init --issuer https://iam.example.org --client-id ID --refresh-token-file FILE
    """
    if sum(map(bool, (command, issuer, endpoint))) != 1:
        raise UserError("say where tokens come from, with one of --command, --issuer and --endpoint")
    if command and any((client_id, client_secret_file, refresh_token_file, scope, audience, ca)):
        raise UserError("--command makes the whole token, so it goes only with --out")
    with library():
        from credentials import default_token_path, oauth, renewal, sources

        path = out.absolute() if out else default_token_path()
        if command:
            renewal.set_up(path, sources.Command("token", command))
        elif not client_id:
            raise UserError("a refresh token needs its --client-id")
        else:
            source = sources.RefreshToken(
                endpoint=endpoint or oauth.token_endpoint(issuer or "", absolute(ca)),
                client_id=client_id,
                client_secret=_secret(client_secret_file) if client_secret_file else None,
                refresh_token=_secret(refresh_token_file)
                if refresh_token_file
                else ask("Refresh token: ").strip(),
                scope=" ".join(scope or []),
                audience=audience,
                ca_path=absolute(ca),
            )
            renewal.set_up(path, source)
        announce("token", path)
    if os.environ.get("BEARER_TOKEN"):
        output.warn(["BEARER_TOKEN is set, and tools prefer it to this file"])


@app.command()
def info(file: File = None, as_json: AsJson = False) -> None:
    """Show a token's claims, unverified, and never the token itself. Exit 1 if it has expired.

    Example: grid token info --json
    """
    with library():
        from credentials import Token, discover_token, lifetimes, status

        token = status.load(file.absolute()) if file else discover_token()
        if token is None:
            raise UserError("no token was found; set BEARER_TOKEN_FILE, or get one with `grid token init`")
        if not isinstance(token, Token):
            raise UserError(f"{file} is a proxy; use `grid proxy info`")
        token = lifetimes.recall(token)
        kind, path = "JWT" if token.claims else "opaque", token.path and str(token.path)
        facts = {"path": path, "type": kind, **life(token.path, token.expires)}
        if as_json:
            print(json.dumps({**facts, "claims": token.claims}))
        else:
            show({**facts, "path": path or "$BEARER_TOKEN"})
            for name, value in token.claims.items():
                show({"claim": f"{name} = {value if isinstance(value, str) else json.dumps(value)}"})
        if token.path:
            warn_if_exposed(token.path)
    raise SystemExit(facts["seconds_left"] == 0)


@app.command()
def renew(file: File = None) -> None:
    """Renew a token the way `grid token init` got it.

    Example: grid token renew
    """
    with library():
        from credentials import default_token_path, renew

        path = file.absolute() if file else default_token_path()
        renew(path)
        announce("token", path)


@app.command()
def destroy(file: File = None) -> None:
    """Remove a token, and our copy of its refresh token. The issuer is not told.

    Example: grid token destroy
    """
    with library():
        from credentials import default_token_path, renewal

        path = file.absolute() if file else default_token_path()
        print(output.plain(f"Removed {path}." if renewal.destroy(path) else f"There is no token at {path}."))


def _secret(path: Path) -> str:
    from credentials import files

    lines = files.text(files.read(path), path).strip().splitlines()
    if len(lines) != 1:
        raise UserError(f"{path} must hold the secret on one line, and nothing else")
    warn_if_exposed(path)
    return lines[0]
