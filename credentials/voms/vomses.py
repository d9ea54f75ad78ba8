"""`vomses` files, which name each VO's servers: "alias" "host" "port" "subject" "vo"."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from .. import files
from ..errors import CredentialError

# A sixth field, the server's Globus version, is obsolete.
_LINE = re.compile(r'"([^"]+)"\s*"([^"]+)"\s*"\s*(\d{1,5})\s*"\s*"([^"]+)"\s*"([^"]+)"(\s*"[^"]*")?\s*(#.*)?')


class VomsServer(NamedTuple):
    alias: str
    host: str
    port: int
    subject: str
    vo: str


def servers(name: str, paths: Sequence[Path]) -> list[VomsServer]:
    """The servers with this alias or VO, in order. A fault elsewhere in the files is no obstacle."""
    known: list[VomsServer] = []
    faults = []
    for file in _files(paths):
        try:
            lines = files.text(files.read(file, own=False), file).splitlines()
        except CredentialError as error:
            faults.append(str(error))
            continue
        for number, line in enumerate(map(str.strip, lines), 1):
            if (match := _LINE.fullmatch(line)) and 0 < int(match[3]) < 65536:
                alias, host, port, subject, vo = map(str.strip, match.groups()[:5])
                known.append(VomsServer(alias, host, int(port), subject, vo))
            elif line and not line.startswith("#"):
                faults.append(f'{file}, line {number}: expected "alias" "host" "port" "subject" "vo"')
    found = [server for server in known if server.alias.lower() == name.lower()]
    if found := found or [server for server in known if server.vo.lower() == name.lower()]:
        return list(dict.fromkeys(server for server in found if server.vo == found[0].vo))
    others = ", ".join(sorted({server.alias for server in known}))
    advice = f"they name {others}" if others else "get the VO's vomses file, and use --vomses"
    hint = faults[0] if faults else advice
    raise CredentialError(f"no VOMS server for {name} is listed in {', '.join(map(str, paths))}; {hint}")


def _files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if os.path.isdir(path):
            yield from sorted(file for file in path.glob("[!.]*") if file.is_file())
        elif os.path.exists(path):
            yield path
