"""A job's software in its launch plan: the step that installs it on the node, and its activation.

A kit is a folder with an environment's package files and the script that installs them. A pack is a kit whose
source distributions have been built, as one entry of a site's store. `software.sh` has the steps.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections.abc import Iterable, Iterator
from shlex import quote
from typing import TypedDict

from glidein.packs import Recipe, entries_of

FOLDER = ".grid-software"
"""Holds the inputs that are only for this step: `kit`, and the user's packages that the project lacks."""
MISSING = 74
"""The step's exit code if the environment is neither on the node nor in the store."""


class _Optional(TypedDict, total=False):
    kit: Recipe
    """Only for the attempt that makes the pack: the entries of the store that make the kit."""


class Software(_Optional):
    key: str
    """Names the environment on a node, and its pack."""
    machine: str
    """What `uname -m` must print."""
    store: str
    """The site's store, or nothing where there is none."""
    scratch: str
    """The first choice of a folder on the node. It may begin with `~` and have variables."""
    shared: bool
    """Several nodes need it, so it goes beside the sandbox."""
    packages: list[str]
    """The folders of the sandbox that hold the user's own packages."""
    layer: str
    """Names those as they are in this snapshot."""
    private: bool
    """It only supplies the program, and is on no PATH."""


def entries(software: Software) -> list[str]:
    """What the site's store must keep for it."""
    return [software["key"], *(entries_of(software["kit"]) if "kit" in software else ())]


def step(software: Software, login: Iterable[str]) -> Iterator[str]:
    """The step `software`. If it has work to do, `login` may start it again as the step `install`."""
    for name in ("key", "machine", "store", "layer"):
        yield f"gm_{name}={quote(software[name])}"
    places = "" if software["shared"] else f'{_word(software["scratch"])} "$TMPDIR" /tmp'
    yield f"gm_missing={MISSING} gm_given=$gm_run/{FOLDER}"
    yield f'[ ! -d "$gm_work/{FOLDER}" ] || mv "$gm_work/{FOLDER}" "$gm_run/" || exit'
    yield f'gm_on_places() {{ "$1" {places} "$gm_run"; }}'
    paths = (f'"$gm_{"run" if _is_given(name) else "work"}"/{quote(name)}' for name in software["packages"])
    yield f'gm_on_packages() {{ "$@" {" ".join(paths)}; }}'
    kit = software.get("kit", Recipe(packs=[], removed=[], large=[]))
    yield f"gm_kit={quote(' '.join(entries_of(kit)))}"
    yield "gm_link_kit() {"
    yield from (f'tar -xzf "$gm_store"/{quote(pack)} || return' for pack in kit["packs"])
    yield from (f"rm -rf {shlex.join(f'./{name}' for name in kit['removed'])}",) if kit["removed"] else ()
    for entry, name, _ in kit["large"]:
        yield f'ln -sf "$gm_store"/{quote(entry)} ./{quote(name)} || return'
    yield "true; }"
    yield _library()
    yield from ['if [ "$1" = software ]; then', "gm_is_installed && exit", *login, "fi", "gm_install"]


def location(software: Software) -> Iterator[str]:
    """Sets `gm_software` and `gm_layer` to their folders, and keeps those from being removed."""
    yield "gm_layer="
    for name in ("software", "layer")[: 1 + bool(software["layer"])]:
        yield f'gm_{name}=$(cd -P "$gm_run/{name}" && pwd) && true >"$gm_{name}/users/$$" || exit'
    if software["private"]:
        yield "gm_program=$gm_software/env/bin/$gm_program"


def activation(software: Software) -> Iterator[str]:
    """It follows the job's own variables, so that the environment comes first on any PATH."""
    if not software["private"]:
        yield '. "$gm_software/activate.sh"'


def _word(path: str) -> str:
    """For the shell, with only a leading `~` and `$NAME` expanded."""
    parts = re.split(r"(\$[A-Za-z_]\w*|\$\{[A-Za-z_]\w*\})", re.sub(r"^~(?=/|$)", "$HOME", path), flags=re.A)
    return "".join(f'"{part}"' if number % 2 else quote(part) for number, part in enumerate(parts))


def _is_given(name: str) -> bool:
    return name.startswith(f"{FOLDER}/")


@functools.cache
def _library() -> str:
    import pkgutil  # which `grid submit` has no need of

    text = (pkgutil.get_data("glidein", "software.sh") or b"").decode()
    return "\n".join(line for line in text.splitlines() if line and not line.lstrip().startswith("#"))
