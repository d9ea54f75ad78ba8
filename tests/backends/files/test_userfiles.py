"""The shell commands behind SITE:path, on this machine's own `sh`."""

import asyncio
import hashlib
import os

import psutil
import pytest

from backends.files import userfiles
from backends.shell.connection import SiteConnection
from backends.shell.requests import ShellProfile
from backends.transports import transport_for
from tests.researcher import until


@pytest.fixture
async def perform():
    connection = SiteConnection(transport_for({"host": None}), ShellProfile("true", None))
    yield userfiles.UserFiles(connection).perform
    shell = psutil.Process(int((await connection.run("echo $$")).text))
    await connection.close()
    await asyncio.to_thread(until, lambda: not shell.is_running())


async def test_a_large_files_checksum_is_worked_out_in_the_background(perform, tmp_path, monkeypatch):
    monkeypatch.setattr(userfiles, "_QUICK_BYTES", 2)
    (tmp_path / "file").write_bytes(b"three")
    answer = await perform("checksum", path=f"{tmp_path}/file", algorithm="sha256")
    assert answer == {"value": hashlib.sha256(b"three").hexdigest()}
    assert "refused" in await perform("checksum", path=f"{tmp_path}/absent", algorithm="sha256")


async def test_odd_names_are_listed_and_a_link_is_deleted_without_what_it_leads_to(perform, tmp_path):
    (tmp_path / "real").mkdir()
    names = ["line\nend", os.fsdecode(b"latin-\xe9"), "back\\slash *"]
    for name in names:
        (tmp_path / "real" / name).write_text("x")
    (tmp_path / "link").symlink_to("real")
    listed = (await perform("walk", path=f"{tmp_path}/link", deep=True))["value"]
    assert {entry["name"]: entry["size"] for entry in listed} == dict.fromkeys(names, 1)
    for name in names:
        assert (await perform("stat", path=f"{tmp_path}/link/{name}"))["value"]["size"] == 1
    await perform("delete", path=f"{tmp_path}/link/", tree=True)
    assert (os.listdir(tmp_path), len(os.listdir(tmp_path / "real"))) == (["real"], 3)
