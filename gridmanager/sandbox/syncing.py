"""Makes drafts durable before they take their names. Many stage-outs can share one wait for the disk."""

from __future__ import annotations

import contextlib
import stat
from collections import defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from glidein.durable import can_sync_at_once, sync_all, sync_file_system

Result = TypeVar("Result")
Drafts = Mapping[int, Sequence[Path]]
"""By their device."""
Flushed = Mapping[int, OSError | None]
"""The devices that have been flushed whole, each with its error."""
Steps = Generator[Drafts, Flushed, Result]
"""Work that stops wherever it needs drafts on the disk. `together` carries it out."""

_MANY = 50


def durable(drafts: Iterable[Path]) -> Steps[None]:
    """Raises OSError."""
    by_device = defaultdict(list)
    for draft in drafts:
        if stat.S_ISREG((status := draft.lstat()).st_mode) and status.st_size:
            by_device[status.st_dev].append(draft)
    flushed = yield by_device
    for device, paths in by_device.items():
        if device not in flushed:
            sync_all(paths)
        elif error := flushed[device]:
            raise OSError(error.errno, error.strerror, str(paths[0]))


def together(works: Sequence[Steps[Result]]) -> list[Result]:
    """Take each to its next stop, flush the devices on which many drafts wait, and so on to their ends."""
    results: dict[int, Result] = {}
    flushed: Flushed | None = None
    with contextlib.ExitStack() as stack:
        for work in works:
            stack.callback(work.close)
        while len(results) < len(works):
            waiting = defaultdict[int, list[Path]](list)
            for number, work in enumerate(works):
                if number in results:
                    continue
                try:
                    for device, paths in (next(work) if flushed is None else work.send(flushed)).items():
                        waiting[device] += paths
                except StopIteration as end:
                    results[number] = end.value
            is_shared = can_sync_at_once() and len(works) > 1
            flushed = _flush(
                {key: paths for key, paths in waiting.items() if is_shared and len(paths) > _MANY}
            )
    return [results[number] for number in range(len(works))]


def alone(work: Steps[Result]) -> Result:
    return together([work])[0]


def _flush(drafts: Drafts) -> Flushed:
    flushed: dict[int, OSError | None] = {}
    for device, paths in drafts.items():
        try:
            sync_file_system(paths[0])
            flushed[device] = None
        except (FileNotFoundError, PermissionError):  # that one draft's trouble, which its own sync will meet
            continue
        except OSError as error:
            flushed[device] = error
    return flushed
