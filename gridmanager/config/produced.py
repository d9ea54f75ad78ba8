"""Settings that a program prints: `include_command` in config.toml."""

from __future__ import annotations

import tomllib
from pathlib import Path
from typing import Any

from gridmanager.config.hooks import command, hook
from gridmanager.config.readers import normal_key, within

KEY = "include_command"
SECONDS = 20


def with_produced(document: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The file's settings, over those of the program that it names. Raises ValueError."""
    key = next((key for key in document if normal_key(key) == KEY), None)
    if key is None:
        return document
    from glidein.hooks import Call, HookError  # it imports asyncio, which commands do without

    program = hook(KEY, within(key, command, document.pop(key)), SECONDS)
    try:
        produced = tomllib.loads(
            Call(program, cwd=str(folder)).wait().checked().output.removeprefix("\ufeff")
        )
    except HookError as error:
        raise ValueError(str(error)) from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(str(HookError(program, f"printed no TOML: {error}"))) from None
    return _merged(produced, document)


def _merged(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    merged, spellings = dict(under), {normal_key(key): key for key in under}
    for key, value in over.items():
        below = merged.pop(spellings.pop(normal_key(key)), None) if normal_key(key) in spellings else None
        merged[key] = _merged(below, value) if isinstance(below, dict) and isinstance(value, dict) else value
    return merged
