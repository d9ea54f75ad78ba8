"""When a connection tries again. A site that refuses is a fake, and then the clock is moved by hand."""

import asyncio
import itertools
import os
from shutil import which

import pytest

from backends.shell.connection import SiteConnection
from backends.shell.requests import ShellProfile
from backends.transports.local import LocalTransport
from gahp.messages import Code
from gahp.server import Failure
from tests.backends.connections import local_connection


async def tries_in_ten_minutes(code, monkeypatch):
    tries, now = [], 0

    class Refusing(LocalTransport):
        async def connect(self, ask):
            tries.append(now)
            raise Failure("refused", code)

    connection = SiteConnection(Refusing(), ShellProfile("true", None))
    with monkeypatch.context() as patch:
        patch.setattr(asyncio.get_running_loop(), "time", lambda: now)
        for now in range(600):  # noqa: B007
            with pytest.raises(Failure, match="refused"):
                await connection.run("true")
    return tries


async def test_pauses_grow_to_half_a_minute(monkeypatch):
    pauses = [b - a for a, b in itertools.pairwise(await tries_in_ten_minutes(Code.UNREACHABLE, monkeypatch))]
    assert pauses[0] == 1 and pauses[:7] == sorted(pauses[:7])
    assert len(pauses) > 8 and all(21 <= pause <= 30 for pause in pauses[6:])


@pytest.mark.parametrize("code", [Code.NEEDS_LOGIN, Code.DENIED])
async def test_a_refused_login_is_not_repeated(code, monkeypatch):
    assert await tries_in_ten_minutes(code, monkeypatch) == [0]


async def test_a_request_whose_input_is_cut_short_at_the_site_is_made_again(tmp_path, monkeypatch):
    """The shell is real. Its `dd` dies once, as under a login node's process killer."""
    dies = f"mkdir {tmp_path}/died 2>/dev/null && head -c 10 && exit 137"
    (tmp_path / "dd").write_text(f'#!/bin/sh\n[ "$2" = count=1000 ] && {dies}\nexec {which("dd")} "$@"\n')
    (tmp_path / "dd").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    async with local_connection() as connection:
        reply = await connection.transfer("wc -c", b"x" * 1000)
    assert (tmp_path / "died").exists() and int(reply.text) == 1000
