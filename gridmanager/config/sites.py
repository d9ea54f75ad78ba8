"""The `[sites.NAME]` tables."""

from __future__ import annotations

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from msgspec import Meta, field

import classads
from gahp.dialects import batch_systems, is_batch_system
from gahp.gateways import KINDS, forms, gateway_named
from gahp.messages import StoreBudget
from gridmanager.attributes import BY_COMMAND
from gridmanager.config.hooks import Command, read_hooks, read_probes
from gridmanager.config.readers import (
    Count,
    Derived,
    Duration,
    Expression,
    Interval,
    Line,
    Script,
    Size,
    Table,
    WholePath,
    attributes,
    each,
    line,
    read_table,
    settings_of,
    text,
    within,
)
from gridmanager.errors import UserError
from gridmanager.jobs.job import LOCAL

_SITE_NAME = re.compile(r"\w[\w.-]{0,63}", re.A)
_HOST = re.compile(r"(?:[^\s@-][^\s]*@)?[\w\[][\w.:%\[\]-]*", re.A)
_NAME = re.compile(r"[\w./+@=,:%~${}-]*(?<!/)")
_Name = Annotated[str, text("a name or path with no spaces and no final /", _NAME.fullmatch)]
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
    "probes",
)


class Route(Table, frozen=True):
    """Rewrites the jobs that go to a site."""

    when: Expression | None = None
    set: Annotated[Mapping[str, classads.Expr], attributes(Expression, check_job_attribute)] = {}
    options: Annotated[tuple[str, ...], _options] = ()
    setup: Script | None = None
    image: Line | None = None
    name: Line | None = None
    translate: Command | None = None
    finalize: Command | None = None
    timeout: Interval | None = None


class SiteNames(Table, frozen=True):
    """The site's own names for what jobs name. An empty one is left out there."""

    queue: Mapping[str, _Name] = {}
    project: Mapping[str, _Name] = {}
    node: Mapping[str, _Name] = {}
    module: Mapping[str, _Name] = {}
    path: Mapping[str, _Name] = {}

    def queues(self, names: str) -> list[str]:
        return list(filter(None, (self.queue.get(name, name) for name in names.split(","))))

    def renamed(self, name: str, is_path: bool = False) -> str:
        """A module, or a path. A folder's new name also counts for all below it."""
        above = max((old for old in self.path if f"{name}/".startswith(f"{old}/")), key=len, default=None)
        return (
            self.path[above] + name[len(above) :]
            if above
            else name
            if is_path
            else self.module.get(name, name)
        )


class SiteConfig(Table, frozen=True):
    table: Derived[Mapping[str, Any]]
    """The site's table, as it stands in the file."""
    host: Annotated[str, text("[user@]host[:port]", _HOST.fullmatch)] | None = None
    batch: Annotated[str, _batch] | None = None
    gateway: Annotated[str, _gateway] | None = None
    credential: WholePath | None = None
    transport: Literal["asyncssh", "ssh"] = field(
        default_factory=lambda: "ssh" if shutil.which("ssh") else "asyncssh"
    )
    ssh_config: Annotated[str, _expanded] | None = None
    workdir: Line = "~/.gridmanager"
    setup: Script | None = None
    queue: Line | None = None
    project: Line | None = None
    max_idle: Count = 1000
    max_jobs: Count | None = None
    max_backlog: Annotated[int, Meta(ge=0)] = 10_000
    nodes_submit: bool | None = None
    max_wait: Interval = 900
    store_keep: Duration = 7 * 86400
    store_size: Size = 5 << 30
    store_files: Annotated[int, Meta(ge=0)] = 2000
    share_above: Size = 256 << 20
    output_size: Size = 1 << 30
    output_files: Count = 10_000
    python: Line | None = None
    scratch: Line | None = None
    relay_address: Line | None = None
    trusted: bool = False
    fetch_urls: bool = True
    requirements: Expression | None = None
    attributes: Annotated[Mapping[str, Any], attributes(_plain, _check_site_attribute)] = {}
    settings: Mapping[str, Annotated[Any, _plain]] = {}
    names: SiteNames = SiteNames()
    routes: tuple[Route, ...] = ()
    wrapper: Command | None = None
    hooks: Annotated[Mapping[str, Any], read_hooks] = {}
    probes: Annotated[Mapping[str, Any], read_probes] = {}

    @property
    def store_budget(self) -> StoreBudget:
        return StoreBudget(keep=self.store_keep, size=self.store_size, files=self.store_files)

    @property
    def for_startds(self) -> dict[str, Any]:
        """The settings of `glidein.extensions`."""
        settings: dict[str, Any] = {"hooks": self.hooks, "probes": self.probes}
        for keyword in (keyword for keyword, own in self.hooks.items() if "fetch_work" in own):
            settings.update(fetch=keyword, wrapper=self.wrapper)
        return {name: value for name, value in settings.items() if value}

    @classmethod
    def read(cls, table: Any) -> Self:
        values = read_table(table, settings_of(cls))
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
    known = BY_COMMAND.get(name.lower())
    if known and known.name and known.name.lower() != name.lower():
        raise ValueError(f"{name} is a submit command; write its attribute, {known.name}")


def _gateway(value: Any) -> str:
    if (gateway := gateway_named(line(value))) is None:
        raise ValueError(f"must be one of {forms()}")
    return gateway


def _expanded(value: Any) -> str:
    return os.path.expanduser(line(value))


def _batch(value: Any) -> str:
    if not isinstance(value, str) or not is_batch_system(value):
        raise ValueError(f"must be {' or '.join(batch_systems())}, not {value!r}")
    return value.lower()


def _options(value: Any) -> tuple[str, ...]:
    return tuple(map(line, value) if isinstance(value, list) else shlex.split(line(value)))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if not isinstance(value, str | int | float):
        raise ValueError("must be text, a number, true, false, or a list of those")
    if not isinstance(value, str) and not abs(value) < 1 << 63:
        raise ValueError(f"{value} is out of range")
    return value


def read_sites(tables: Any) -> dict[str, SiteConfig]:
    sites: dict[str, SiteConfig] = each(SiteConfig, tables)
    for name in sites:
        within(name, check_site_name, name)
    if LOCAL in sites and (sites[LOCAL].host or sites[LOCAL].gateway):
        raise ValueError(f"{LOCAL} is this computer and has no host; give the site another name")
    return sites
