"""The settings, ids and notes of publishing, and its hold on the history. No broker runs."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from gridmanager.accounting.retention import forget
from gridmanager.amqp.service import Publisher, message, rounds
from gridmanager.config import Config
from gridmanager.errors import UserError
from gridmanager.home import Home
from gridmanager.jobs.events import Remove
from gridmanager.jobs.job import JobId
from gridmanager.manager import Manager
from gridmanager.queue.database import Database

AD = {"Cmd": "/bin/fit", "Iwd": "/", "Owner": "me", "QDate": 1, "GridSite": "(test)"}


@pytest.mark.parametrize(
    "text",
    [
        'amqp = "amqp://me:secret@host"',
        *(f'[amqp]\nurl = "amqp://me:{odd}secret@host"' for odd in ("1/", "a@", "1?", "1#", "[")),
        '[amqp]\nurl = "amqp://me:secret"',
        '[amqp]\nurl = "http://me:secret@host"',
        '[amqp]\nurl = ["amqp://me:secret@host"]',
    ],
)
def test_a_wrong_url_is_refused_and_not_repeated(tmp_path, text):
    (tmp_path / "config.toml").write_text(text)
    with pytest.raises(UserError, match=r"amqp: .*must be") as refusal:
        Config.read(tmp_path / "config.toml")
    assert "secret" not in str(refusal.value)


def test_an_id_is_stable_and_differs_for_another_queue_or_another_event_of_the_same_number():
    def id_of(queue="one", **changes):
        row = {"id": 7, "time": 5, "cluster": 1, "proc": 0, "kind": "held", "data": '{"reason": "a"}'}
        return message(queue, SimpleNamespace(**row | changes))["id"]

    others = [id_of("two"), id_of(id=8), id_of(time=6), id_of(proc=1), id_of(data='{"reason": "b"}')]
    assert id_of() == id_of() and len({id_of(), *others}) == 6


def test_no_event_is_sent_along_with_an_earlier_one_of_its_job():
    story = ["1.0 started", "2.0 submitted", "2.1 started", "1.0 exited", "2.0 started", "2.1 exited"]
    events = [dict(zip(("job", "kind"), each.split(), strict=True)) for each in story]
    assert [list(map(events.index, group)) for group in rounds(events)] == [[1], [0, 2], [3, 4, 5]]


async def test_history_keeps_what_is_not_published_and_the_user_is_told(tmp_path, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "aio_pika", None)
    manager = Manager(home := Home.at(tmp_path), Database(None))
    queue, publisher = manager.queue, Publisher(manager)
    manager.reconfigured.append(publisher.configure)

    async def kept(config, new=None):
        home.config.write_text(config)
        await manager.reload()
        if new:
            queue.add(new, f"key{new}", AD, [{}])
            queue.apply(queue.get(JobId(new, 0)), Remove("by the test"))
        await forget(queue, queue.clock() + 100)
        return [tally.cluster for tally in queue.store.tallies(range(9))]

    assert await kept('[amqp]\nurl = "amqp://me:secret@127.0.0.1/lab"', 1) == [1]
    while not publisher.notes():
        await asyncio.sleep(0.01)
    later = queue.clock() + 60
    queue.clock = lambda: later
    missing, late = publisher.notes()
    assert missing.endswith("amqp://127.0.0.1/lab: it needs aio-pika: pip install 'gridmanager[amqp]'")
    assert "has not confirmed the events since" in late

    assert await kept("") == [] and not publisher.notes()
    assert "the events from 1 on are not published" in caplog.text
    await manager.stop()
