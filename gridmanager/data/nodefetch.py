"""The script by which a compute node fetches a job's URLs into its sandbox, with the tools that it has.

It travels as an input that only its owner can read. curl reads each URL and token on its standard input,
because every user of a node can see a command line.
"""

from __future__ import annotations

import os
import posixpath
import shutil
from collections.abc import Sequence
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from glidein.plan import FETCH_FOLDER
from gridmanager.data.endpoints import plugin
from gridmanager.data.reach import WEB, Access, Reach
from gridmanager.jobs.locations import Checksum, Location

SIGNED_SECONDS = 86400
"""A job that waits for longer than this at its site gets its inputs through this computer."""

_PRELUDE = f"""\
here={FETCH_FOLDER}
part=$here/part
fail() {{ echo "$1: $2" >&2; rm -rf "$here"; exit 1; }}
keep() {{ mkdir -p "./$2" && mv -f "$part" "./$1" || fail "$1" "it cannot be put in the sandbox"; }}
# web NAME URL [secure [token] | onward]
web() {{
    command -v curl >/dev/null || fail "$1" "the node has no curl"
    for pause in 0 1 3; do
        sleep $pause
        reached=$({{
            printf 'url = "%s"\\n' "$2"
            [ -z "$4" ] || echo 'proto-redir = "=https"'
            [ -z "$4" ] || [ -z "$BEARER_TOKEN_FILE" ] ||
                printf 'header = "Authorization: Bearer %s"\\n' "$(tr -d ' \\r\\n' <"$BEARER_TOKEN_FILE")"
            [ "$3" != secure ] || [ -z "$X509_USER_PROXY" ] || printf 'cert = "%s"\\n' "$X509_USER_PROXY"
            [ -z "$3" ] || [ -z "$X509_CERT_DIR" ] || printf 'capath = "%s"\\n' "$X509_CERT_DIR"
            # curl would show the proxy to every server on the way.
            [ "$3" = secure ] && [ -n "$X509_USER_PROXY" ] || echo location
        }} | curl -q -K - -fsg --connect-timeout 20 --speed-time 120 --speed-limit 1 \\
            -o "$part" -w '%{{http_code}} %{{url_effective}} %{{redirect_url}}')
        status=$?
        # These mean a cut in mid-file.
        case $status in 18 | 52 | 56) ;; *) break ;; esac
    done
    [ $status = 0 ] || fail "$1" "curl exited with $status"
    case $3:$reached in secure:30[12378]\\ *\\ https://*)
        web "$1" "$(printf %s "${{reached##* }}" | sed 's/[\\\\"]/\\\\&/g')" onward
        return ;;
    esac
    [ "${{reached%% *}}" = 200 ] || fail "$1" "the server answered ${{reached%% *}}"
    case $reached in *"/ ") fail "$1" "it is a folder" ;; esac
    true >>"$part"
}}
# held NAME PATH ALGORITHM DIGITS
held() {{
    cp "$2" "$part" || fail "$1" "the node cannot read $2"
    sum=$("$3sum" <"$part" 2>/dev/null || shasum -a "${{3#sha}}" <"$part" 2>/dev/null)
    [ "${{sum%% *}}" = "$4" ] || fail "$1" "the node cannot confirm the checksum of $2"
}}
# near NAME FOLDER PATH. Some file systems refuse what `cp -p` sets.
near() {{
    [ -d "./$2" ] || mkdir -p "./$2"
    if [ -d "$3" ]; then
        mkdir -p "./$1" && {{ cp -RLp "$3/." "./$1" 2>/dev/null || cp -RLf "$3/." "./$1"; }} &&
            find "./$1" -type d ! -perm -700 -exec chmod u+rwx {{}} +
    else
        {{ [ ! -e "./$1" ] || rm -f "./$1"; }} && {{ cp -p "$3" "./$1" 2>/dev/null || cp -f "$3" "./$1"; }}
    fi || fail "$1" "the node cannot copy $3"
}}
# plug NAME PROGRAM REQUEST
plug() {{
    printf '%4096s' '' >"$here/report" && printf '%s' "$3" >"$here/request" && chmod u+x "$2" &&
        "$2" -infile "$here/request" -outfile "$here/report" >/dev/null 2>&1 &&
        grep -qi 'TransferSuccess *= *true' "$here/report" || fail "$1" "its plugin failed"
}}
"""


class FetchStep(NamedTuple):
    name: str
    command: str
    plugin: str | None = None
    is_placed: bool = False
    """The command gives it its name. Others leave it as "$part"."""


def step(reach: Reach, location: Location, name: str, access: Access) -> FetchStep | None:
    """None if only this computer can fetch it. It blocks."""
    if own := dict(access.plugins).get(location.scheme):
        request = plugin.request(str(location), f"{FETCH_FOLDER}/part")
        command = f'plug {quote(name)} "$here"/plugin-{quote(os.path.basename(own))} {quote(request)}'
        shown = access.token_for(location)
        return FetchStep(name, command if shown else f"(unset BEARER_TOKEN_FILE; {command}) || exit", own)
    if reach.plugin(location, access) or location.path.endswith("/"):
        return None
    if location.scheme == "s3":
        signed = reach.endpoint(location, access, lambda: None).signed_url(location, SIGNED_SECONDS)
        return _web(name, signed) if signed else None
    if location.scheme in WEB and not reach.needs_our_secrets(location):
        url = f"{location.endpoint}{location.path}{location.query}"
        return _web(name, url, url.startswith("https:"), bool(access.token_for(location)))
    if location.scheme == "gsiftp" and access.proxy and set("*?[").isdisjoint(location.plain_path):
        program = "GLOBUS_USAGE_OPTOUT=1 globus-url-copy -data-channel-private -verify-checksum"
        copy = f'{program} {quote(str(location))} "$PWD/$part"'
        return FetchStep(
            name, f'{copy} >/dev/null 2>&1 || fail {quote(name)} "globus-url-copy exited with $?"'
        )
    return None


def from_site(site: str, replica: Location, name: str, checksum: Checksum) -> FetchStep | None:
    """A replica that the job's own site holds needs no network."""
    if replica.endpoint != f"{site}:" or checksum.algorithm == "adler32":
        return None
    return FetchStep(name, f"held {quote(name)} {_at_site(replica)} {' '.join(checksum)}")


def nearby(location: Location, name: str) -> FetchStep:
    """A file or folder at the job's own site."""
    return FetchStep(name, f"near {_with_folder(name)} {_at_site(location)}", is_placed=True)


def write(folder: Path, steps: Sequence[FetchStep]) -> None:
    folder.mkdir(mode=0o700, parents=True)
    for program in {step.plugin for step in steps if step.plugin}:
        shutil.copy(program, folder / f"plugin-{os.path.basename(program)}")
    lines = [
        f"{step.command}\n" + f"keep {_with_folder(step.name)}\n" * (not step.is_placed) for step in steps
    ]
    with open(os.open(folder / "run", os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(os.fsencode(f'{_PRELUDE}{"".join(lines)}rm -rf "$here"\n'))


def _with_folder(name: str) -> str:
    return f"{quote(name)} {quote(posixpath.dirname(name))}"


def _at_site(location: Location) -> str:
    """The job's environment may have no HOME."""
    home = "" if location.path.startswith("/") else '"${HOME:-$(eval echo "~$(id -un)")}"/'
    return home + quote(location.path)


def _web(name: str, url: str, secure: bool = False, token: bool = False) -> FetchStep:
    escaped = url.replace("\\", "\\\\").replace('"', '\\"')
    return FetchStep(name, f"web {quote(name)} {quote(escaped)}{' secure' * secure}{' token' * token}")
