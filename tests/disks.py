"""Folders that are full or cannot be written, and the umask."""

import contextlib
import errno
import os
import subprocess

import pytest

from tests.testbeds.machine import ROOT


@contextlib.contextmanager
def mounted(folder, *options):
    folder.mkdir(parents=True, exist_ok=True)
    if not ROOT or subprocess.run(["mount", *options, folder], capture_output=True).returncode:
        pytest.skip("only root can mount a small or read-only disk: run the tests as root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def small_disk(folder, size="8m"):
    return mounted(folder, "-t", "tmpfs", "-o", f"size={size},mode=777", "tmpfs")


@contextlib.contextmanager
def unwritable(folder):
    """Root ignores modes, so for root the folder becomes a read-only mount."""
    if ROOT:
        with mounted(folder, "--bind", "-o", "ro", folder):
            yield
    else:
        folder.chmod(0o555)
        yield
        folder.chmod(0o755)


def fill(folder):
    with (folder / "filler").open("wb", buffering=0) as file, pytest.raises(OSError) as full:
        while True:
            file.write(bytes(4096))
    assert full.value.errno == errno.ENOSPC
    return folder / "filler"


@contextlib.contextmanager
def umask(mask):
    before = os.umask(mask)
    try:
        yield
    finally:
        os.umask(before)
