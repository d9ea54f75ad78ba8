"""Our reader of tar headers, beside `tarfile`, on what the system's tar writes."""

import contextlib
import io
import os
import random
import subprocess
import tarfile

import pytest

from gahp import archives


def packed(folder, form, *options):
    (deep := folder / ("d" * 90) / ("e" * 50)).mkdir(parents=True)
    (deep / "f").write_bytes(bytes(range(256)) * 5)
    for name in ("empty", "caf\udce9", "two\nlines", "30 mtime=1\n"):
        (folder / name).touch(0o751)
    os.link(folder / "empty", folder / "twin")
    os.mkfifo(folder / "pipe")
    (folder / "link").symlink_to("t" * (99 if form == "ustar" else 300))
    if form != "ustar":
        os.utime(folder / "empty", (0, -1000))
    return subprocess.check_output(["tar", "-cf", "-", f"--format={form}", *options, "."], cwd=folder)


@pytest.mark.parametrize("form", ["posix", "gnu", "ustar"])
def test_it_reads_what_tarfile_does(tmp_path, form):
    data = packed(tmp_path, form) * 2
    with tarfile.open(fileobj=io.BytesIO(data), ignore_zeros=True) as tar:
        theirs = [
            (m.name, b"?" if m.isfifo() else m.type, m.mode, m.mtime, m.linkname, m.offset_data, m.size)
            for m in tar
        ]
    assert [(name.rstrip("/"), *rest) for name, *rest in archives.members(io.BytesIO(data))] == theirs
    assert len(theirs) == 22


@pytest.mark.parametrize("form", ["posix", "gnu"])
def test_a_sparse_member_is_no_file(tmp_path, form):
    (tmp_path / "holes").touch()
    os.truncate(tmp_path / "holes", 1 << 20)
    found = archives.members(io.BytesIO(packed(tmp_path, form, "--sparse")))
    assert [member.kind for member in found if member.name.endswith("holes")] == [archives.OTHER]


def test_damage_is_refused_or_harmless(tmp_path):
    data, choose = packed(tmp_path, "posix"), random.Random(1)
    largest = max(archives.members(io.BytesIO(data)), key=lambda member: member.size)
    with pytest.raises(ValueError, match="cut short"):
        list(archives.members(io.BytesIO(data[: largest.start + 512])))
    with pytest.raises(ValueError, match="damaged"):
        list(archives.members(io.BytesIO(b"x" + data[1:])))
    for _ in range(500):
        damaged = bytearray(data)
        damaged[choose.randrange(40) * 512 + choose.randrange(160)] = choose.choice(b"\0\xff-09 =\n")
        with contextlib.suppress(ValueError):
            assert all(0 <= m.size <= len(data) - m.start for m in archives.members(io.BytesIO(damaged)))
