"""A renewal under a very large cluster. The proxy file is a fake."""

import asyncio
import time

from gridmanager.delegation import monitor, reading
from gridmanager.delegation.reading import DelegatedCopy, Reading
from gridmanager.jobs.credentials import JobCredential
from gridmanager.jobs.events import Assign, Edit
from gridmanager.jobs.job import JobId
from gridmanager.queue.database import Database
from gridmanager.queue.queue import AT_ONCE, Queue

EXPIRATION = "x509UserProxyExpiration"


async def test_a_renewal_edits_only_the_jobs_that_the_clusters_ad_does_not_cover(monkeypatch):
    now = int(time.time())
    proxy = {EXPIRATION: now + 9000, "x509userproxysubject": "/CN=A"}

    def read(*_):
        return Reading(dict(proxy), False, now, now + 9000, dict(proxy), DelegatedCopy("", now, now + 9000))

    monkeypatch.setattr(reading, "version", lambda *_: proxy)
    monkeypatch.setattr(reading, "read", read)
    monkeypatch.setattr(monitor, "LOOK_SECONDS", 0.01)
    queue, edited = Queue(Database(None)), []
    watcher = monitor.CredentialMonitor(queue, lambda: 3600)
    watcher.adopt(1, await watcher.examine([JobCredential("proxy", "/p")]))
    await queue.submit(
        1, "token", {"Cmd": "x", "Iwd": "/", "x509userproxy": "/p"} | proxy, [{}] * AT_ONCE * 2
    )
    queue.apply(queue.get(JobId(1, 0)), Assign("a", "tag"))
    queue.apply(queue.get(JobId(1, 1)), Edit({EXPIRATION: 1}, quietly=True))
    queue.recorders.append(lambda change: edited.append(change.after.id.proc))

    proxy[EXPIRATION] += 1
    while 1 not in edited:
        await asyncio.sleep(0.01)
    await watcher.tasks.stop()
    queue.commit()
    assert edited == [1]
    for seen in (queue, Queue(queue.store.database)):
        assert [seen.get(JobId(1, proc)).number(EXPIRATION) for proc in (0, 1, 2)] == [now + 9001] * 3
