import asyncio
import sys

import psutil
import pytest

from gahp.client import GahpClient, HelperDied
from gahp.server import Failure

HELPER = """
import asyncio, os, sys
from gahp import codec
from gahp.server import GahpCommand, Failure, GahpServer

def write(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()

async def do(what):
    if what == "fail":
        raise Failure("it failed", 7)
    if what == "die":
        os._exit(1)
    if what == "babble":
        write(b"a line that nobody asked for\\n")
    if what == "forever":
        await asyncio.Event().wait()
    return [what]

async def main():
    stream = asyncio.StreamReader(limit=codec.MAX_LINE)
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(stream), sys.stdin)
    await GahpServer({"DO": GahpCommand(do, 1)}, write).serve(stream)

asyncio.run(main())
"""


@pytest.fixture
async def client():
    client = await GahpClient.start([sys.executable, "-c", HELPER])
    process = psutil.Process(client.pid)
    yield client
    await client.close()
    assert not process.is_running()


async def test_each_of_many_calls_gets_its_own_result(client):
    slow = asyncio.create_task(client.call("DO", "forever"))
    texts = ["", "NULL", "a \\ b\r\n" * 200_000, *map(str, range(500))]
    assert await asyncio.gather(*(client.call("DO", text) for text in texts)) == [[text] for text in texts]
    assert not slow.done()
    slow.cancel()


async def test_a_failure_or_a_refusal_ends_only_its_own_call(client):
    with pytest.raises(Failure, match="it failed") as failure:
        await client.call("DO", "fail")
    assert failure.value.code == 7
    with pytest.raises(Failure, match="Unknown command"):
        await client.call("NOTHING")
    assert await client.call("DO", "more") == ["more"]


@pytest.mark.parametrize("fault", ["die", "babble"])
async def test_a_dead_or_broken_helper_ends_every_call(client, fault):
    outcomes = await asyncio.gather(
        client.call("DO", "forever"), client.call("DO", fault), return_exceptions=True
    )
    assert [type(outcome) for outcome in outcomes] == [HelperDied, HelperDied]
    with pytest.raises(HelperDied):
        await client.call("DO", "more")
