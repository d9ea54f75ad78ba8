"""The user's SSH configuration, as OpenSSH itself reads it."""

from __future__ import annotations

import asyncio
import functools
import os
import pwd
import re
import shlex
from collections import defaultdict
from fnmatch import fnmatchcase
from pathlib import Path

from backends.transports.base import split_target
from gahp.messages import Code
from gahp.server import Failure

Settings = dict[str, list[str]]
"""Values by keyword, which is in lower case."""

SYSTEM_FILE = "/etc/ssh/ssh_config"
_WITH_TOKENS = {"identityfile", "certificatefile", "identityagent", "userknownhostsfile", "proxycommand"}
_REPEATABLE = ("identityfile", "certificatefile", "sendenv")
_PLAIN = re.compile(
    "hostname|user|port|addressfamily|bindaddress|hostkeyalias|ciphers|macs|.*algorithms|compression"
    "|serveralive.*|preferredauthentications|(password|kbdinteractive|gssapi)authentication"
    "|gssapidelegatecredentials|sendenv"
)
_LINE = re.compile(r"\s*(\w+)\s*(?:=\s*)?(.*)")


def own_file() -> str:
    return os.path.expanduser("~/.ssh/config")


def destination(target: str) -> list[str]:
    """The last arguments of an ssh command."""
    user, host, port = split_target(target)
    return [*(["-l", user] if user else []), *(["-p", str(port)] if port else []), "--", host]


def file_option(config: str | None) -> list[str]:
    # ssh looks in the home folder of the password file, and the rest of gridmanager in $HOME.
    moved = own_file() != os.path.expanduser(f"~{_account()}/.ssh/config") and os.path.isfile(own_file())
    return ["-F", config or own_file()] if config or moved else []


async def evaluate(target: str, config: str | None) -> Settings:
    """All settings for a target. Raises FileNotFoundError if there is no ssh."""
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *("ssh", "-TG", *file_option(config), *destination(target)),
        stdin=asyncio.subprocess.DEVNULL,
        stdout=pipe,
        stderr=pipe,
    )
    output, errors = map(os.fsdecode, await process.communicate())
    if process.returncode:
        reason = "; ".join(errors.strip().splitlines())
        raise Failure(f"cannot use the SSH configuration for {target}: {reason}", Code.DENIED)
    settings = defaultdict(list)
    for line in output.splitlines():
        keyword, _, value = line.partition(" ")
        settings[keyword].append(value)
    return dict(settings)


async def chosen(target: str, config: str | None) -> Settings:
    """What the user has set for a target, with its tokens filled in."""
    try:
        every, usual = await asyncio.gather(evaluate(target, config), evaluate(target, os.devnull))
    except FileNotFoundError:
        every, usual = _read_without_ssh(target, config), {}
    user, host, port = split_target(target)
    settings = {keyword: values for keyword, values in every.items() if values != usual.get(keyword)}
    address = {"hostname": host, "user": _account(), "port": "22"}
    settings |= {keyword: every.get(keyword, [default]) for keyword, default in address.items()}
    settings |= {keyword: [str(value)] for keyword, value in (("user", user), ("port", port)) if value}
    tokens = {"%": "%", "n": host, "u": _account(), "d": os.path.expanduser("~"), "i": str(os.getuid())}
    tokens |= {"h": settings["hostname"][0], "r": settings["user"][0], "p": settings["port"][0]}
    tokens["k"] = settings.get("hostkeyalias", [host])[0]
    for keyword in settings.keys() & _WITH_TOKENS:
        fill = functools.partial(re.sub, "%(.)", lambda token: tokens.get(token[1], token[0]))
        settings[keyword] = list(map(fill, settings[keyword]))
    return settings


def files(settings: Settings, keyword: str, *usual: str) -> list[Path]:
    """Those that a setting names, or else the usual ones."""
    named = [name for value in settings.get(keyword, ()) for name in re.split(" (?=[/~])", value)]
    return [Path(os.path.expandvars(name)).expanduser() for name in named or usual]


def flattened(settings: Settings) -> str:
    """The settings that asyncssh can follow by itself, in the plain form on which it agrees with OpenSSH."""
    lines = [
        f"{keyword} {shlex.quote(value.replace('%', '%%') if keyword == 'hostname' else value)}"
        for keyword, values in settings.items()
        for value in values
        if _PLAIN.fullmatch(keyword)
    ]
    if "setenv" in settings:
        lines.append(f"setenv {shlex.join(settings['setenv'])}")
    return "\n".join(lines) + "\n"


def _read_without_ssh(target: str, config: str | None) -> Settings:
    """The `Host` blocks of the user's file. The rest of its language is OpenSSH's own to read."""
    path, host = Path(config or own_file()), split_target(target)[1]
    settings, applies = Settings(), True
    for line in path.read_text(errors="surrogateescape").splitlines() if path.is_file() else ():
        if found := _LINE.match(line):
            keyword, value = found[1].lower(), found[2].strip()
            if keyword in ("include", "match"):
                raise Failure(f"{path} has {found[1]}, which needs OpenSSH; install its client", Code.DENIED)
            if keyword == "host":
                hits = [word for word in value.split() if fnmatchcase(host, word.removeprefix("!"))]
                applies = bool(hits) and not any(word.startswith("!") for word in hits)
            elif applies and (keyword not in settings or keyword in _REPEATABLE):
                value = value if keyword == "proxycommand" else value.replace('"', "")
                settings.setdefault(keyword, []).append(
                    value.replace("%h", host) if keyword == "hostname" else value
                )
    return settings


def _account() -> str:
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return ""
