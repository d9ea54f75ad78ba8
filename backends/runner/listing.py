"""Reads the list that `outputs.sh` writes beside `pack.tar`. It comes from the site, and is untrusted."""

from __future__ import annotations

import os
import re
from collections import Counter
from typing import NamedTuple

from gahp.messages import Delivery
from gahp.server import Failure
from glidein.messages import KeptOutputs
from glidein.outputs import MOST_NAMES

_TIME = re.compile(r"-?\d{1,12}(\.\d+)?", re.A)
# No name holds `//`, so none can pass for the start of another line.
_LONG_FORM = re.compile(r"^(\S)\S* +\d+ +\S+ +\S+ +(\d{1,18}) [^/\n]*\.//\./", re.A | re.M)


class LargeOutput(NamedTuple):
    path: str
    """At the site."""
    name: str
    size: int
    mode: int
    mtime: float | None


class Listing(NamedTuple):
    large: list[LargeOutput]
    left: list[str]
    """What could not be sent."""
    kept: list[tuple[int, int, str]]
    """The bytes, files and name of each entry that did not fit in the budget, the smallest first."""
    aside: dict[str, dict[str, int | None]]
    """The sizes of what `aside.sh` has moved, by its place."""

    @classmethod
    def parse(cls, data: bytes) -> Listing:
        listing, records = cls([], [], [], {}), os.fsdecode(data).split("\0")[:-1]
        for record, directory in zip(records[::2], records[1::2], strict=False):
            size, kind, name = [*record.split(" ", 2), "", ""][:3]
            letters, _, number = kind.partition(",")
            if not is_size(size) or not name or (letters == "kept" and not is_size(number)):
                raise Failure("the site's list of outputs is damaged")
            if letters == "left":
                listing.left.append(name)
            elif letters == "aside":
                listing.aside[number] = sizes_in(name)
            elif letters == "kept":
                listing.kept.append((int(size), int(number), name))
            else:
                mode = sum(0o400 >> n for n, letter in enumerate(letters[1:10]) if letter not in "-ST")
                mtime = float(found[0]) if (found := _TIME.match(number)) else None
                listing.large.append(LargeOutput(f"{directory}/{name}", name, int(size), mode, mtime))
        return listing

    def delivery(self) -> Delivery:
        mtimes = {file.name: file.mtime for file in self.large if file.mtime}
        delivery = Delivery(large=[(file.name, file.mode) for file in self.large], mtimes=mtimes)
        if intermediates := self.aside.get("kept"):
            delivery["intermediates"] = intermediates
        if bound := self.aside.get("bound"):
            delivery["bound"] = bound
        if kept := _by_top(intermediates) if intermediates else self.kept:
            sizes, counts, names = zip(*reversed(kept), strict=True)
            delivery["kept"] = KeptOutputs(
                bytes=sum(sizes), files=sum(counts), names=list(names[:MOST_NAMES])
            )
        return delivery


def sizes_in(listing: str) -> dict[str, int | None]:
    """From the lines of `ls -ldn` for paths that begin with `.//./`. Only a file has a size."""
    parts = _LONG_FORM.split(listing)[1:]
    found = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return {name.removesuffix("\n"): int(size) if kind == "-" else None for kind, size, name in found}


def _by_top(sizes: dict[str, int | None]) -> list[tuple[int, int, str]]:
    """As `Listing.kept`."""
    totals, counts = Counter[str](), Counter[str]()
    for name, size in sizes.items():
        totals[top := name.partition("/")[0]] += size or 0
        counts[top] += 1
    return sorted((totals[top], counts[top], top) for top in counts)


def is_size(text: str) -> bool:
    return text.isascii() and text.isdecimal() and len(text) < 19
