"""Makes one message of many notices, from the queue as it stands when the message is sent."""

from __future__ import annotations

import socket
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gridmanager.jobs.causes import TROUBLED
from gridmanager.jobs.job import State
from gridmanager.manager import Manager
from gridmanager.notifications.outbox import Notice
from gridmanager.queue.selection import Selection
from gridmanager.reporting import output, overview
from gridmanager.reporting.causes import causes

MOST_BATCHES = 50
"""A message describes this many, those in trouble first, and counts the rest."""
MOST_EXPLAINED = 5
_LONGEST_LINE = 900
_KINDS = {
    "held": "has held jobs",
    "finished": "has finished",
    "failed": "has failed jobs",
    "started": "has started",
}
"""If a batch has several notices, the first kind in this table gives its title."""

Json = dict[str, Any]


class Message(NamedTuple):
    subject: str
    text: str
    notices: list[Json]
    more: int = 0
    """The batches that are left out."""


def compose(manager: Manager, notices: Sequence[Notice]) -> Message | None:
    """Returns None if all the batches concerned have left the history."""
    about: defaultdict[int, dict[str, str]] = defaultdict(dict)
    items: list[Json] = []
    for notice in notices:
        kind, subject = notice.topic
        if isinstance(subject, int):
            about[subject][kind] = notice.detail
        else:
            title = f"{subject} needs a login" if kind == "login" else "A credential needs renewing"
            items.append({"event": kind, "title": title, "details": [notice.detail]})
    tallies = manager.queue.store.tallies(about)
    tallies.sort(key=lambda tally: not tally.failed and "held" not in about[tally.cluster])
    for place, tally in enumerate(tallies[:MOST_BATCHES]):
        batch, kinds = overview.batch(manager, tally), about[tally.cluster]
        kind, details = next(kind for kind in _KINDS if kind in kinds), list[str]()
        if place < MOST_EXPLAINED and batch["counts"].keys() & TROUBLED:
            chosen = Selection(frozenset([tally.cluster]))
            details += output.causes(causes(manager.queue, chosen, TROUBLED))
        if "held" in kinds and not details:
            details.append(kinds["held"])
        verb = _KINDS["held" if kind == "finished" and batch["counts"][State.HELD] else kind]
        title = f"Batch {tally.cluster} ({tally.name[:80]}) {verb}: {output.tally(batch['counts'])}"
        facts = {"batch": tally.cluster, "name": tally.name, "size": batch["size"], "counts": batch["counts"]}
        items.append({"event": kind, "title": title, "details": details, **facts})
    if not items:
        return None
    more = max(len(tallies) - MOST_BATCHES, 0)
    others = len(items) - 1 + more
    subject = items[0]["title"] + f", and {others:,} more" * bool(others)
    text = "\n".join(output.plain(line)[:_LONGEST_LINE] for line in _lines(items, more))
    return Message(f"[grid] {output.plain(subject)[:250]}", text, items, more)


def trial() -> Message:
    title = "Notifications arrive"
    notice = {"event": "test", "title": title, "details": []}
    return Message(f"[grid] {title}", "\n".join(_lines([notice], 0)), [notice])


def _lines(items: Sequence[Json], more: int) -> Iterator[str]:
    for item in items:
        yield item["title"]
        yield from (f"  {detail}" for detail in item["details"])
        if item["details"] and "batch" in item:
            yield f"  See `grid why {item['batch']}`."
    if more:
        yield f"There is news of {more:,} more; see `grid q --all`."
    yield from ["", f"From gridmanager on {socket.gethostname()}."]
