import asyncio
import time

import pytest

from gridmanager.sites.prober import Prober


@pytest.mark.parametrize("pings", [True, False])
async def test_a_site_is_probed_whenever_that_is_wanted(pings):
    """The broker gives no job to competing sites until they have told it their load."""
    prober, asked = Prober(time.time, asyncio.Event()), asyncio.Queue()

    async def probe():
        prober.wanted.clear()
        asked.put_nowait("probe")

    async def ping():
        asked.put_nowait("ping")

    running = asyncio.create_task(prober.run(probe, ping if pings else None))
    for _ in range(3):
        assert await asyncio.wait_for(asked.get(), 60) == "probe"
        prober.wanted.set()
    running.cancel()
