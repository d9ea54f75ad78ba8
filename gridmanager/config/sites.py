"""The `[sites.NAME]` tables."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import classads
from gahp.dialects import batch_systems, is_batch_system
from gahp.gateways import KINDS, forms, gateway_named
from gridmanager.config.hooks import command, interval, read_hooks, read_probes
from gridmanager.config.readers import (
    attributes,
    choice,
    count,
    each,
    expression,
    flag,
    kind,
    line,
    plain,
    read_table,
    script,
    within,
)
from gridmanager.errors import UserError
from gridmanager.jobs.job import LOCAL

_SITE_NAME = re.compile(r"\w[\w.-]{0,63}", re.A)
_HOST = re.compile(r"(?:[^\s@-][^\s]*@)?[\w\[][\w.:%\[\]-]*", re.A)
_OUR_ATTRIBUTES = ("name", "site", "requirements", "state", "reason", "folder", "idlejobs", "runningjobs")
_FOR_LOGINS = (
    "host",
    "batch",
    "transport",
    "ssh_config",
    "workdir",
    "setup",
    "python",
    "scratch",
    "relay_address",
    "hooks",
    "probes",
)


@dataclass(frozen=True)
class Route:
    """Rewrites the jobs that go to a site."""

    when: classads.Expr | None = None
    set: Mapping[str, classads.Expr] = field(default_factory=dict)
    options: tuple[str, ...] = ()
    setup: str | None = None
    image: str | None = None
    name: str | None = None
    translate: list[str] | None = None
    finalize: list[str] | None = None
    timeout: float | None = None


@dataclass(frozen=True)
class SiteConfig:
    table: Mapping[str, Any]
    """As it stands in the file."""
    host: str | None = None
    batch: str | None = None
    gateway: str | None = None
    credential: str | None = None
    transport: str = "asyncssh"
    ssh_config: str | None = None
    workdir: str = "~/.gridmanager"
    setup: str | None = None
    queue: str | None = None
    project: str | None = None
    max_idle: int = 1000
    max_jobs: int | None = None
    max_wait: float = 900
    python: str | None = None
    scratch: str | None = None
    relay_address: str | None = None
    trusted: bool = False
    fetch_urls: bool = True
    requirements: classads.Expr | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    settings: Mapping[str, Any] = field(default_factory=dict)
    routes: tuple[Route, ...] = ()
    wrapper: list[str] | None = None
    hooks: Mapping[str, Any] = field(default_factory=dict)
    probes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def for_startds(self) -> dict[str, Any]:
        """The settings of `glidein.extensions`."""
        settings: dict[str, Any] = {"hooks": self.hooks, "probes": self.probes}
        for keyword in (keyword for keyword, own in self.hooks.items() if "fetch_work" in own):
            settings.update(fetch=keyword, wrapper=self.wrapper)
        return {name: value for name, value in settings.items() if value}

    @classmethod
    def read(cls, table: Mapping[str, Any]) -> SiteConfig:
        values = read_table(table, _SITE)
        if "gateway" in values and (stray := [key for key in _FOR_LOGINS if key in values]):
            raise ValueError(
                f"a gateway has no {stray[0]}, which is for sites that are reached by logging in"
            )
        if "credential" in values and "gateway" not in values:
            raise ValueError("only a gateway has a credential; a host is reached with your SSH keys")
        return cls(table, **values)


def is_resource(name: str) -> bool:
    """Whether a site's name is a whole `grid_resource`, which needs no configuration."""
    kind, space, _ = name.partition(" ")
    return bool(space) and "/" not in name and (kind == "batch" or kind in KINDS)


def site_table(target: str) -> dict[str, str]:
    """The settings that a target stands for: `[user@]host`, `local`, or a `grid_resource`."""
    words = target.split()
    # `condor HOST` is short for `batch condor HOST`.
    if len(words) > 1 + (target.lower().split()[:1] == ["condor"]):
        try:
            if gateway := gateway_named(target):
                return {"gateway": gateway}
        except ValueError as error:
            raise UserError(str(error)) from None
    if len(words) > 1 and words[0].lower() == "batch":
        words.pop(0)
    elif len(words) == 1:
        return {} if target == LOCAL else {"host": words[0]}
    if not 1 <= len(words) <= 2 or not is_batch_system(words[0]):
        systems = "|".join(batch_systems())
        raise UserError(
            f"{target!r} is not a site; write [user@]host, or 'batch {systems} [user@host]', {forms()}"
        )
    return dict(zip(("batch", "host"), (words[0].lower(), *words[1:]), strict=False))


def check_site_name(name: str) -> None:
    if not _SITE_NAME.fullmatch(name):
        raise ValueError("a site's name has only letters, digits, dots, dashes and underscores")


def _check_site_attribute(name: str) -> None:
    if name.lower() in _OUR_ATTRIBUTES:
        raise ValueError(f"{name} cannot be set here; choose another name")


def check_job_attribute(name: str) -> None:
    from gridmanager.submit.commands import BY_KEY  # only routes need it

    known = BY_KEY.get(name.lower())
    if known and known.attribute and known.attribute.lower() != name.lower():
        raise ValueError(f"{name} is a submit command; write its attribute, {known.attribute}")


def _gateway(value: Any) -> str:
    if (gateway := gateway_named(line(value))) is None:
        raise ValueError(f"must be one of {forms()}")
    return gateway


def _absolute(value: Any) -> str:
    path: str = os.path.expanduser(line(value))
    if not os.path.isabs(path):
        raise ValueError("must be a whole path, which starts with / or ~")
    return path


def _batch(value: Any) -> str:
    return str(
        value.lower()
        if isinstance(value, str) and is_batch_system(value)
        else choice(*batch_systems())(value)
    )


def _options(value: Any) -> tuple[str, ...]:
    return tuple(map(line, value) if isinstance(value, list) else shlex.split(line(value)))


def _routes(value: Any) -> tuple[Route, ...]:
    return tuple(
        Route(**read_table(table, _ROUTE)) for table in (value if isinstance(value, list) else [value])
    )


def read_sites(tables: Any) -> dict[str, SiteConfig]:
    sites: dict[str, SiteConfig] = each(SiteConfig.read)(tables)
    for name in sites:
        within(name, check_site_name, name)
    if LOCAL in sites and (sites[LOCAL].host or sites[LOCAL].gateway):
        raise ValueError(f"{LOCAL} is this computer and has no host; give the site another name")
    return sites


_ROUTE = {
    "when": expression,
    "set": attributes(expression, check_job_attribute),
    "options": _options,
    "setup": script,
    "image": line,
    "name": line,
    "translate": command,
    "finalize": command,
    "timeout": interval,
}
_SITE = {
    "host": kind(str, "[user@]host[:port]", _HOST.fullmatch),
    "batch": _batch,
    "gateway": _gateway,
    "credential": _absolute,
    "transport": choice("asyncssh", "ssh"),
    "ssh_config": lambda value: os.path.expanduser(line(value)),
    "workdir": line,
    "setup": script,
    "queue": line,
    "project": line,
    "max_idle": count,
    "max_jobs": count,
    "max_wait": interval,
    "python": line,
    "scratch": line,
    "relay_address": line,
    "trusted": flag,
    "fetch_urls": flag,
    "requirements": expression,
    "attributes": attributes(plain, _check_site_attribute),
    "settings": each(plain),
    "routes": _routes,
    "wrapper": command,
    "hooks": read_hooks,
    "probes": read_probes,
}
