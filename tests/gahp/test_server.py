import asyncio
from pathlib import Path

import pytest

from gahp import codec
from gahp.server import Failure, GahpCommand, GahpServer


class Peer:
    def __init__(self, commands):
        self.input, self.output = asyncio.StreamReader(), asyncio.StreamReader()
        self.serving = asyncio.create_task(GahpServer(commands, self.output.feed_data).serve(self.input))

    async def hear(self):
        return await asyncio.wait_for(codec.read(self.output), 30)

    async def say(self, line):
        self.input.feed_data(line.encode() + b"\r\n")
        return await self.hear()


@pytest.fixture
async def peer():
    async def echo(text):
        if text == "fail":
            raise Failure("it failed", 7)
        if text == "forever":
            await asyncio.Event().wait()
        return [text] if text != "bug" else [][0]

    peer = Peer({"ECHO": GahpCommand(echo, 1, on_failure=["N/A"])})
    await peer.hear()
    yield peer
    peer.input.feed_eof()
    await peer.serving


async def test_it_answers_a_recorded_dialogue_in_the_shape_that_blahpd_did():
    def answer(*fields):
        async def run(argument):
            if "nosuch" in argument or argument == "notanad":
                raise Failure("refused")
            return fields

        return GahpCommand(run, 1, on_failure=["N/A"])

    peer = Peer(
        {"BLAH_PING": answer(), "BLAH_JOB_CANCEL": answer()}
        | {"BLAH_JOB_SUBMIT": answer("id"), "BLAH_JOB_STATUS": answer("2", "[]")}
    )
    script = Path(__file__).with_name("dialogue.txt").read_text().partition("driven by a script\n")[2]
    for line in filter(None, script.splitlines()):
        wire = line[2:].replace("<CR>", "\r").replace("<LF>", "\n").encode()
        if line[0] == ">":
            peer.input.feed_data(wire)
            continue
        theirs, ours = codec.decode(wire.rstrip()), await peer.hear()
        assert ours[0] == theirs[0], line
        if theirs[0].isdigit() or (len(theirs) == 2 and theirs[1].isdigit()):
            assert (ours[1], len(ours)) == (theirs[1], len(theirs)), line
    await peer.serving


async def test_no_command_blocks_and_results_are_announced_once(peer):
    for line in ("ECHO 1 forever", "echo 2 a\\ b", "ECHO 3 fail", "ECHO 4 bug", "ASYNC_MODE_ON"):
        assert await peer.say(line) == ["S"]
    assert await peer.hear() == ["R"]
    assert await peer.say("ECHO 5 late") == ["S"]
    assert await peer.say("RESULTS") == ["S", "4"]
    assert [await peer.hear() for _ in range(4)] == [
        ["2", "0", "No error", "a b"],
        ["3", "7", "it failed", "N/A"],
        ["4", "1", "internal error: IndexError", "N/A"],
        ["5", "0", "No error", "late"],
    ]
    assert await peer.say("RESULTS") == ["S", "0"]


@pytest.mark.parametrize(
    "line", ["", "NULL", "NOTHING", "ECHO", "ECHO 1 a b", "ECHO 0 a", "ECHO x a", "ECHO NULL a"]
)
async def test_a_wrong_line_is_not_understood(peer, line):
    assert (await peer.say(line))[0] == "E"
    assert "ECHO" in await peer.say("COMMANDS")
