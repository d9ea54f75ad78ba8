"""Reads TransferInputRemaps and TransferPlugins. `client/paths.py` has the other lists of files."""

import posixpath

from gridmanager.client.paths import split_list, split_remaps


def split_input_remaps(text: str) -> dict[str, str]:
    """Split TransferInputRemaps. Raises ValueError also for a new name that is outside the sandbox."""
    remaps = {source: posixpath.normpath(name) for source, name in split_remaps(text).items()}
    for name in remaps.values():
        if name.split("/")[0] in ("", "..", "~") or "\0" in name:
            raise ValueError(f"{name!r} is not a name inside the job's sandbox")
    return remaps


def split_plugins(text: str) -> dict[str, str]:
    """Split TransferPlugins, `scheme, scheme = program; ...`, into each scheme's program."""
    return {
        scheme: program
        for names, program in split_remaps(text).items()
        for scheme in split_list(names.lower())
    }
