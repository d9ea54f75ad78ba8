"""Copying from a site, which is this machine's own `sh`."""

import asyncio
import errno
import random

import pytest

from backends.files import pieces, repeats
from backends.files.folder import Folder
from backends.runner.listing import LargeOutput
from gahp.messages import Code
from gahp.server import Failure
from tests.backends.connections import local_connection

CONTENT = random.Random(1).randbytes(1_500_001)


@pytest.fixture
async def copier(tmp_path):
    (tmp_path / "data").write_bytes(CONTENT)
    async with local_connection() as connection:
        yield pieces.Copier(Folder(connection, str(tmp_path / "site"), 1), {}, grace=0)


async def test_pieces_are_written_and_watched_in_order(copier, tmp_path):
    watched = []
    await copier.copy(str(tmp_path / "data"), len(CONTENT) - 5, tmp_path / "copy", "data", watched.append)
    assert (tmp_path / "copy").read_bytes() == b"".join(watched) == CONTENT[:-5]
    assert len(watched) > 2


async def test_any_part_can_be_read_alone_or_with_others(copier, tmp_path):
    parts = [(0, 7), (3, 65536), (65536, 65536), (22 * 65536, 2 * 65536), (30 * 65536, 65536), (-9, 9)]
    ranges = [(str(tmp_path / "data"), *part) for part in parts]
    expected = [CONTENT[start:][:length] for start, length in parts]
    assert [await copier.read(each) for each in ranges] == expected
    assert await asyncio.gather(*map(copier.read, ranges)) == expected


async def test_a_file_that_is_too_short_was_purged(copier, tmp_path):
    with pytest.raises(Failure, match="only 1500001 of the 3000000 bytes") as raised:
        await copier.copy(str(tmp_path / "data"), 3_000_000, tmp_path / "copy", "data")
    assert raised.value.code == Code.PURGED


async def test_a_write_that_fails_late_is_not_missed(copier, tmp_path, monkeypatch):
    faults = [OSError(errno.EIO, "Input/output error")]

    def sync(path):
        if faults:
            raise faults.pop()

    monkeypatch.setattr(pieces, "_LONG", 0)
    monkeypatch.setattr(pieces, "sync", sync)
    with pytest.raises(Failure, match="Input/output error"):
        await copier.copy(str(tmp_path / "data"), len(CONTENT), tmp_path / "copy", "data")


async def test_samples_tell_files_of_one_size_apart(copier, tmp_path):
    (tmp_path / "same").write_bytes(CONTENT)
    (tmp_path / "other").write_bytes(CONTENT[::-1])
    files = [
        LargeOutput(str(tmp_path / name), name, len(CONTENT), 0, 0) for name in ("data", "same", "other")
    ]
    data, same, other = (await repeats.samples(copier, files)).values()
    assert data == same != other
