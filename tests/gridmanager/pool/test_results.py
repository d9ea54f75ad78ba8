"""Files that arrive from startds."""

import asyncio
import threading
from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import Mock

from gahp.store import Store
from gridmanager.pool.results import LANES, Results


async def test_a_saved_result_is_neither_cut_by_a_dropped_link_nor_doubled_by_a_second_reading(tmp_path):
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


async def test_landings_that_hang_do_not_hold_up_another_startd(tmp_path):
    """The landings are fakes, and all but the last hang as on a dead file server."""
    queue, tasks = SimpleNamespace(placed=defaultdict(dict)), SimpleNamespace(start=asyncio.create_task)
    results, mended = Results(queue, tmp_path, Store(tmp_path), None, tasks, None, None), threading.Event()
    results._stage_out = lambda item, job, changed: item.tag == "hangs" and mended.wait(120)
    workers = [Mock(unrecorded=0) for _ in range(LANES + 1)]
    for worker in workers:
        results.saved(worker, {"tag": "quick" if worker is workers[-1] else "hangs"})
    try:
        await asyncio.wait_for(results.settled(workers[-1]), 60)
        assert [worker.unrecorded for worker in workers] == [1] * LANES + [0]
    finally:
        mended.set()
    await asyncio.gather(*map(results.settled, workers))
