"""`grid submit --extend`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from gridmanager.client import ApiError, Client
from gridmanager.errors import CodeChanged, UserError, plural
from gridmanager.reporting import output

if TYPE_CHECKING:
    from gridmanager.submit import Description


def files_meant(batch: str | None, same_files: bool, new_files: bool) -> str | None:
    if same_files and new_files:
        raise UserError("give --same-files or --new-files, not both")
    if (same_files or new_files) and batch is None:
        raise UserError("--same-files and --new-files say which code extends a study; add --extend BATCH")
    return "same" if same_files else "new" if new_files else None


def keep_to_lacking(client: Client, description: Description, batch: str, files: str | None) -> None:
    """Keep the description to the points that the batch's study lacks. Raises NoJobs if there are none."""
    from gridmanager.submit import NoJobs, extension

    batches = list(map(str, client.study(batch)))
    found = extension.extend(
        description, client.jobs(batches, scope="all", attributes=extension.ASKED), files
    )
    output.warn(found.notes, "note")
    if not found.lacking:
        raise NoJobs(f"the study of batch {found.study} lacks none of these {plural(found.known, 'point')}")
    total = plural(found.known + found.lacking, "point")
    output.warn([f"the study of batch {found.study} has {found.known:,} of these {total}"], "note")


def note_rest_of_study(client: Client, ids: Sequence[str], command: str) -> None:
    """For a command that takes each batch by itself. `command` has {} where the ids go."""
    if len(ids) == 1 and ids[0].isdecimal() and len(batches := list(map(str, client.study(ids[0])))) > 1:
        whole = command.format(" ".join(batches))
        output.warn([f"batch {ids[0]} is only part of its study; for all of it: `{whole}`"], "note")


def asking_which_code(description: Description, submit: Callable[[], Mapping[str, Any]]) -> Mapping[str, Any]:
    """Submit. If the study's code has changed, a user at a terminal is asked which is meant."""
    try:
        return submit()
    except ApiError as error:
        at_terminal = sys.stdin is not None and sys.stdin.isatty() and sys.stderr.isatty()
        if error.status != CodeChanged.STATUS or not (description.extension and at_terminal):
            raise
        output.warn([str(error).rpartition(". Add ")[0]])
    print(
        "Run the new points with the [s]tudy's code, or the code as it is [n]ow? ",
        end="",
        file=sys.stderr,
        flush=True,
    )
    if not (files := {"s": "same", "n": "new"}.get(sys.stdin.readline().strip().lower())):
        raise UserError("nothing was submitted")
    description.extension = description.extension._replace(files=files)
    return submit()
