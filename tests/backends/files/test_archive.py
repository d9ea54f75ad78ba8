"""The archives that we write, as `tarfile` and the real `tar` programs read them."""

import io
import os
import random
import shutil
import subprocess
import tarfile

import pytest

from backends.files.folder import Archive


def sample():
    """Names on both sides of the 100 bytes that a header holds, and sizes on both sides of a block."""
    chance, archive, files = random.Random(1), Archive(), {}
    archive.add("top", None, 0o750)
    for length in (1, 94, 95, 96, 97, 200):
        for size in (0, 1, 511, 512, 513):
            stem = str(len(files)).ljust(length, "x")
            files[f"top/{stem}"] = chance.randbytes(size), chance.choice((0o400, 0o644, 0o755))
    files["top/" + "é" * 60] = files["top/a b\n'$c"] = b"text", 0o600
    for name, (content, mode) in files.items():
        archive.add(name, content, mode)
    return archive.finish(), files | {"complete": (b"", 0o600)}


def test_tarfile_reads_it():
    data, files = sample()
    with tarfile.open(fileobj=io.BytesIO(data)) as pack:
        folder, *members = pack.getmembers()
        assert (folder.name, folder.isdir(), folder.mode) == ("top", True, 0o750)
        assert {one.name: (pack.extractfile(one).read(), one.mode) for one in members} == files


@pytest.mark.parametrize("tar", ["tar", "busybox tar"])
def test_tar_unpacks_it(tar, tmp_path):
    if not shutil.which(tar.split()[0]):
        pytest.skip(f"{tar} is not installed; run scripts/install-test-systems")
    data, files = sample()
    subprocess.run([*tar.split(), "-xpf", "-", "-C", tmp_path], input=data, check=True)
    found = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {os.path.relpath(p, tmp_path): (p.read_bytes(), p.stat().st_mode & 0o777) for p in found} == files
