"""The stored notices. A recipient has one notice on a topic, however many jobs caused it."""

from __future__ import annotations

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Boolean, Column, Double, Table, Text, bindparam, delete, select

from gridmanager.queue.database import encode
from gridmanager.queue.queue import Queue
from gridmanager.queue.schema import metadata

WEBHOOK, COMMAND = "(webhook)", "(command)"
"""Any other recipient is a mail address."""

notices = Table(
    "notices",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("time", Double, nullable=False),
    Column("detail", Text, nullable=False),
    Column("sent", Boolean, nullable=False),
)
"""`topic` is the recipient and the `Topic`. It and `detail` are JSON."""
_DROP = delete(notices).where(notices.c.topic == bindparam("t"))


class Topic(NamedTuple):
    kind: str
    """started, finished, failed or held, of a batch; login, of a site; or credential."""
    subject: int | str


@dataclass(eq=False)
class Notice:
    recipient: str
    topic: Topic
    time: float
    detail: str
    sent: bool = False
    """A sent notice is kept while its cause lasts, so that it is not sent again."""
    repeats: int = 0


class NoticeQueue:
    def __init__(self, queue: Queue) -> None:
        self.notices: defaultdict[str, dict[Topic, Notice]] = defaultdict(dict)
        """By recipient."""
        self._queue = queue
        self._put = queue.store.database.upsert(notices)
        for key, time, detail, sent in queue.store.database.rows(select(notices)):
            recipient, *topic = json.loads(key)
            notice = Notice(recipient, Topic(*topic), time, json.loads(detail), sent)
            self.notices[recipient][notice.topic] = notice

    def add(self, recipient: str, topic: Topic, detail: str = "") -> bool:
        """Store a notice with the next commit. Returns False if it is there already."""
        if known := self.notices[recipient].get(topic):
            known.repeats += 1
            return False
        self.save(Notice(recipient, topic, self._queue.clock(), detail))
        return True

    def save(self, notice: Notice) -> None:
        self.notices[notice.recipient][notice.topic] = notice
        row = {"time": notice.time, "detail": encode(notice.detail), "sent": notice.sent}
        self._queue.write(self._put, {"topic": _key(notice), **row})

    def drop(self, notice: Notice) -> None:
        self.notices[notice.recipient].pop(notice.topic, None)
        if not self.notices[notice.recipient]:
            del self.notices[notice.recipient]
        self._queue.write(_DROP, {"t": _key(notice)})


def _key(notice: Notice) -> str:
    return encode([notice.recipient, *notice.topic])
