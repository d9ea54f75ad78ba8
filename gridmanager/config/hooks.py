"""Settings that name programs. Those for a startd are read into the form of `glidein.extensions`."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

from gridmanager.config.readers import duration, each, interval, line, read_table, word

if TYPE_CHECKING:
    from glidein.hooks import Hook

USUAL_SECONDS = 120
PROBE_SECONDS = 300
STARTD_HOOKS = ("prepare_job", "update_job_info", "job_exit", "fetch_work", "reply_fetch", "evict_claim")


def command(value: Any) -> list[str]:
    """A program and its first arguments: a list, or a line that is split as a shell would. No shell runs."""
    words = list(map(line, value)) if isinstance(value, list) else shlex.split(line(value))
    if not words or not words[0]:
        raise ValueError("must name a program")
    if "/" in words[0] and not words[0].startswith(("/", "~")):
        raise ValueError(f"{words[0]} must be a whole path, which starts with / or ~")
    return words


Command = Annotated[list[str], command]


def hook(name: str, argv: list[str], seconds: float | None) -> Hook:
    return {"name": name, "argv": argv, "seconds": seconds or USUAL_SECONDS}


def keyword_hooks(values: Mapping[str, Any]) -> dict[str, Any]:
    """`values` has commands by the names in STARTD_HOOKS. One's limit is `NAME_timeout`, or `timeout`."""
    hooks = {
        name: hook(f"{name.upper()} hook", values[name], values.get(f"{name}_timeout", values.get("timeout")))
        for name in STARTD_HOOKS
        if name in values
    }
    if not hooks:
        raise ValueError(f"names no hook; choose from {', '.join(STARTD_HOOKS)}")
    return hooks | {name: values[name] for name in ("update_every", "fetch_every") if name in values}


def probe(name: str, values: Mapping[str, Any]) -> dict[str, Any]:
    if "command" not in values:
        raise ValueError(f"the probe {name} names no program")
    return {
        "hook": hook(f"probe {name}", values["command"], values.get("timeout")),
        "every": values.get("every", PROBE_SECONDS),
        "prefix": values.get("prefix", ""),
    }


def read_hooks(tables: Any) -> dict[str, Any]:
    given = each(lambda table: keyword_hooks(read_table(table, _KEYWORD)), tables)
    hooks = {word(keyword).upper(): own for keyword, own in given.items()}
    if len(hooks) < len(given):
        raise ValueError("a keyword is given twice, in different letter case")
    if sum("fetch_work" in own for own in hooks.values()) > 1:
        raise ValueError("only one keyword of a site can have fetch_work")
    return hooks


def read_probes(tables: Any) -> dict[str, Any]:
    given = each(lambda table: read_table(table, _PROBE), tables)
    return {word(name): probe(name, values) for name, values in given.items()}


_KEYWORD = dict.fromkeys(STARTD_HOOKS, command) | dict.fromkeys(
    ("timeout", "update_every", "fetch_every"), interval
)
_PROBE = {"command": command, "every": duration, "prefix": word, "timeout": interval}
