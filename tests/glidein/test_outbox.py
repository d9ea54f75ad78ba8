"""The outbox, with a fake link that takes frames only when the test does."""

import asyncio
import threading
from types import SimpleNamespace
from unittest.mock import Mock

from glidein import wire
from glidein.outbox import Outbox
from glidein.outputs import FoundOutput
from glidein.sandboxthread import SandboxThread
from glidein.sender import Sender
from glidein.spares import SpareFolders
from glidein.starter import Starter
from tests.researcher import until


async def test_checkpoints_arrive_whole_over_a_link_slower_than_the_job(tmp_path):
    outbox, streams = Outbox("worker", None), []
    attempt = outbox.attempts["tag"] = SimpleNamespace(tag="tag", started=False)
    outbox.connected(SimpleNamespace(stream=streams.append))

    def checkpoint(number):
        (folder := tmp_path / str(number)).mkdir()
        for name in "ab":
            (folder / name).write_text(f"{name}{number}")
        outbox.saved(
            attempt, [FoundOutput(str(folder / name), name, (folder / name).stat()) for name in "ab"]
        )

    checkpoint(1)
    link = asyncio.StreamReader()
    link.feed_data(next(streams[0]))
    checkpoint(2)
    checkpoint(3)
    link.feed_data(b"".join(frame for stream in streams for frame in stream))
    link.feed_eof()

    arrived = []
    while not link.at_eof():
        messages, data = await wire.read(link)
        arrived += [data.decode() if m["op"] == "file" else m.get("unreadable", "whole") for m in messages]
    assert arrived == ["a1", "b1", "whole", "a3", "b3", "whole"]
    assert [path.name for path in tmp_path.iterdir()] == ["3"]


async def test_the_goodbye_follows_a_large_result(tmp_path):
    link, outbox = asyncio.StreamReader(), Outbox("worker", None)
    writer = SimpleNamespace(write=link.feed_data, drain=lambda: asyncio.sleep(0), close=link.feed_eof)
    outbox.connected(sender := Sender(writer))
    attempt = outbox.attempts["tag"] = attempt_in(tmp_path, "tag")
    attempt.launch["outputs"] = None
    attempt.make_early(SpareFolders())
    (tmp_path / "tag/work/large").write_bytes(bytes(5 << 20))
    attempt.result = {"exit_code": 0}
    outbox.finished(attempt)
    await outbox.say_goodbye()
    await sender.flushed()
    sender.close()
    arrived = []
    while not link.at_eof():
        arrived += [message["op"] for message in (await wire.read(link))[0]]
    assert arrived[-3:] == ["file", "news", "bye"]


async def test_a_sandbox_that_cannot_be_removed_does_not_keep_the_others():
    sandboxes, done = SandboxThread(), threading.Event()
    sandboxes.do(Mock(side_effect=PermissionError))
    sandboxes.do(lambda spares: done.set())
    assert await asyncio.to_thread(done.wait, 60)


def attempt_in(scratch, tag):
    request = {"cpus": 1, "memory_mb": 0, "gpus": 0, "seconds": None}
    launch = {"tag": tag, "request": request, "directory": None, "stdout": True, "stderr": False}
    launch["image"] = None
    return Starter({"launch": launch}, str(scratch))


async def test_a_sandbox_made_ahead_goes_with_a_job_that_never_started(tmp_path):
    outbox = Outbox("worker", None)
    for number in range(50):  # each is given back before its sandbox can have been made
        outbox.expect(attempt := attempt_in(tmp_path, f"brief{number}"))
        outbox.gone(attempt, "revoked", "")
        outbox.forget([attempt.tag])
    outbox.expect(attempt_in(tmp_path, "waiting"))
    await asyncio.to_thread(until, (tmp_path / "waiting.stdout").exists)
    assert {path.name for path in tmp_path.iterdir()} == {"waiting", "waiting.stdout"}


async def test_endings_travel_together_until_the_startd_runs_out_of_work(tmp_path):
    outbox, messages = Outbox("worker", None), []
    outbox.connected(SimpleNamespace(send=messages.append))
    for tag in "abc":
        outbox.attempts[tag] = attempt_in(tmp_path, tag)
        outbox.has_work = lambda more=tag != "c": more
        outbox.gone(outbox.attempts[tag], "revoked", "")
    assert [[news["tag"] for news in message["news"]] for message in messages] == [["a", "b", "c"]]
