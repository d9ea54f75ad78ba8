"""The lines of an owner's policy file that name programs, under HTCondor's names for them."""

from __future__ import annotations

import re
import shlex
from collections import defaultdict
from typing import Any, Literal

from gridmanager.config import hooks
from gridmanager.config.readers import Reader, duration, interval, read, word

_OURS = re.compile(r"\w+_HOOK_\w+|STARTD_CRON_\w+|USER_JOB_WRAPPER|HIBERNAT\w+_\w+|STARTER_UPDATE_INTERVAL")
_HOOK = re.compile(rf"(\w+)_HOOK_({'|'.join(hooks.STARTD_HOOKS).upper()})(_TIMEOUT)?")
_PLAIN: dict[str, Reader] = {
    "USER_JOB_WRAPPER": hooks.command,
    "STARTD_JOB_HOOK_KEYWORD": lambda text: word(text).upper(),
    "STARTD_CRON_JOBLIST": lambda text: [word(name) for name in text.replace(",", " ").split()],
    "STARTER_UPDATE_INTERVAL": interval,
    "HIBERNATION_PLUGIN": hooks.command,
    "HIBERNATE_CHECK_INTERVAL": interval,
}
_OF_PROBES: dict[str, tuple[str, Reader]] = {
    "EXECUTABLE": ("command", hooks.command),
    "ARGS": ("arguments", shlex.split),
    "PERIOD": ("every", duration),
    "PREFIX": ("prefix", word),
    "MODE": ("mode", lambda text: read(Literal["periodic", "waitforexit", "oneshot"], text)),
    "TIMEOUT": ("timeout", interval),
}
_PROBE = re.compile(rf"STARTD_CRON_(\w+)_({'|'.join(_OF_PROBES)})")


class OwnerHooks:
    """Both methods raise ValueError."""

    def __init__(self) -> None:
        self._plain: dict[str, Any] = {}
        self._keywords: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self._probes: defaultdict[str, dict[str, Any]] = defaultdict(dict)

    def take(self, name: str, text: str) -> bool:
        """False if the line is an attribute for the slot's ad."""
        name = name.upper()
        if name.endswith("_DIR") or not _OURS.fullmatch(name):
            return False
        if name in _PLAIN:
            self._plain[name] = _PLAIN[name](text)
        elif found := _HOOK.fullmatch(name):
            reader: Reader = interval if found[3] else hooks.command
            self._keywords[found[1]][(found[2] + (found[3] or "")).lower()] = reader(text)
        elif found := _PROBE.fullmatch(name):
            key, reader = _OF_PROBES[found[2]]
            self._probes[found[1]][key] = reader(text)
        else:
            raise ValueError(f"{name} is not supported; docs/guides/extending.md lists the hooks")
        return True

    def settings(self, hibernates: bool) -> dict[str, Any]:
        """In the form of `glidein.extensions`."""
        plain = self._plain
        every = {"update_every": seconds} if (seconds := plain.get("STARTER_UPDATE_INTERVAL")) else {}
        keywords = {keyword: hooks.keyword_hooks(own | every) for keyword, own in self._keywords.items()}
        fetch, plugin = plain.get("STARTD_JOB_HOOK_KEYWORD"), plain.get("HIBERNATION_PLUGIN")
        if fetch and "fetch_work" not in keywords.get(fetch, ()):
            raise ValueError(f"STARTD_JOB_HOOK_KEYWORD is {fetch}, and there is no {fetch}_HOOK_FETCH_WORK")
        if not fetch and any("fetch_work" in own for own in keywords.values()):
            raise ValueError("FETCH_WORK is run only for the keyword that STARTD_JOB_HOOK_KEYWORD names")
        if hibernates != bool(plugin):
            raise ValueError("HIBERNATE says when to power down, and HIBERNATION_PLUGIN how; give both")
        settings = {
            "hooks": keywords,
            "fetch": fetch,
            "probes": {name: self._probe(name) for name in plain.get("STARTD_CRON_JOBLIST", self._probes)},
            "wrapper": plain.get("USER_JOB_WRAPPER"),
            "power_down": plugin and hooks.hook("power-down command", plugin, None),
            "power_every": plain.get("HIBERNATE_CHECK_INTERVAL"),
        }
        return {name: value for name, value in settings.items() if value}

    def _probe(self, name: str) -> dict[str, Any]:
        given = self._probes.get(name.upper(), {})
        probe = hooks.probe(name, given | ({"every": 0} if given.get("mode") == "oneshot" else {}))
        probe["hook"]["argv"] = [*given["command"], *given.get("arguments", ())]
        return probe
