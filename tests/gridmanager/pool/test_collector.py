import os
from unittest.mock import AsyncMock, Mock

import pytest

from glidein.status import Cause
from gridmanager.jobs.job import State
from gridmanager.pool.collector import Collector


@pytest.mark.parametrize(
    ("host", "cause"), [(os.uname().nodename, Cause.EVICTED), ("first", Cause.LOST)], ids=["same", "other"]
)
async def test_a_standby_does_not_run_again_what_another_computer_may_be_running(host, cause):
    collector, worker = Mock(_results=AsyncMock()), Mock(glidein=Mock(host=host))
    collector._queue.placed = {worker.name: {"tag": Mock(state=State.RUNNING)}}
    await Collector.write_off(collector, worker, "its glide-in ended with no word")
    assert collector._queue.apply.call_args.args[1].cause is cause
