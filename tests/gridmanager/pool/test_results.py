"""Files that arrive from startds."""

import asyncio
import random
import threading
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

from gahp.store import Store
from gridmanager.pool import received as receiving
from gridmanager.pool.lanes import LANES, TOGETHER, Lanes, PendingResult
from gridmanager.pool.results import Results


async def test_a_saved_result_is_neither_cut_by_a_dropped_link_nor_doubled_by_a_second_reading(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(receiving, "IN_MEMORY", 0)
    results, worker = Results(None, tmp_path, Store(tmp_path), None, None, None, None), Mock()

    def receive(start, data):
        results.file(worker, {"set": "one", "name": "work/made", "mode": 0o644, "start": start}, data)

    def received():
        return [path.read_bytes() for path in tmp_path.glob("arriving-*/*")]

    with results.replaying():
        receive(0, b"first ")
    with results.replaying():
        receive(0, b"first ")
        results.disconnected(worker)
        receive(6, b"second")
        assert received() == [b"first second"]
    assert received() == []


def lanes_for(stage_out, finish=lambda *_: None):
    """Each tag is that of a job, and begins with its cluster's digit."""
    jobs = Mock(get=lambda tag: SimpleNamespace(id=SimpleNamespace(cluster=tag[0])))
    queue = SimpleNamespace(placed=defaultdict(lambda: jobs))
    return Lanes(queue, SimpleNamespace(start=asyncio.create_task), stage_out, finish)


async def test_landings_that_hang_do_not_hold_up_another_startd():
    """The landings are fakes, and all but the last hang as on a dead file server."""
    mended = threading.Event()
    lanes = lanes_for(lambda turn: ["hangs" in item.tag and mended.wait(120) for item, _ in turn])
    workers = [Mock(unrecorded=0) for _ in range(LANES + 1)]
    for number, worker in enumerate(workers):
        lanes.add(PendingResult(worker, f"{number} {'hangs' * (number < LANES)}", None, None, {}))
    try:
        await asyncio.wait_for(lanes.settled(workers[-1]), 60)
        assert [worker.unrecorded for worker in workers] == [1] * LANES + [0]
    finally:
        mended.set()
    await asyncio.gather(*map(lanes.settled, workers))


async def test_startds_share_turns_and_each_keeps_its_order():
    turns, finished, chance = [], defaultdict(list), random.Random(1)
    lanes = lanes_for(
        lambda turn: turns.append(turn) or turn, lambda item, *_: finished[item.worker].append(item)
    )
    workers, sent = [Mock(unrecorded=0) for _ in range(60)], defaultdict(list)
    for number in range(1500):
        worker = workers[index := chance.randrange(60)]
        tag = f"{chance.choice('1111111112')} {index} {chance.randrange(30)}"
        sent[worker].append(item := PendingResult(worker, tag, None, None, {"at": number}))
        lanes.add(item)
        if number % 500 == 0:
            await asyncio.sleep(0)
    await asyncio.gather(*map(lanes.settled, workers))
    assert finished == sent and not lanes.waiting and not any(worker.unrecorded for worker in workers)
    assert all(len({item.tag for item, _ in turn}) == len(turn) <= TOGETHER for turn in turns)
    assert max(len({item.worker for item, _ in turn}) for turn in turns) > 10
