"""The shell commands behind SITE:path, on this machine's own `sh`."""

import hashlib
import os
import time

import pytest

from backends.files import userfiles
from tests.backends.connections import local_connection


@pytest.fixture
async def perform():
    async with local_connection() as connection:
        yield userfiles.UserFiles(connection).perform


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


@pytest.mark.parametrize(("resume", "left"), [(False, False), (True, False), (True, True)])
async def test_a_draft_is_private_from_its_first_byte(perform, tmp_path, resume, left):
    draft, carrier = tmp_path / "draft", tmp_path / "carrier"
    carrier.write_text("secret")
    if left:
        draft.touch()
        draft.chmod(0o644)
    await perform(
        "begin", folder=str(tmp_path), draft=str(draft), target=f"{tmp_path}/x", resume=resume, umask=0
    )
    await perform("write", path=str(draft), offset=0, carrier=str(carrier))
    assert (draft.read_text(), draft.stat().st_mode & 0o777) == ("secret", 0o600)


async def test_a_file_has_a_stamp_only_once_a_write_would_change_it():
    line = "7 5 1000 2000 -rwsr-S---"
    fresh, settled = (userfiles._entry(line, "file", now) for now in ("2001", "2010"))
    assert (fresh["stamp"], settled["stamp"]) == ("", "7 5 1000 2000")
    assert settled["mode"] == 0o740


async def test_a_change_is_never_dated_before_it_happened(perform, tmp_path):
    before = time.time()
    (tmp_path / "file").write_text("mine")
    entry = (await perform("occupant", path=f"{tmp_path}/file", probe=f"{tmp_path}/probe"))["value"]
    assert before <= entry["modified_by"] <= time.time() + 0.02
    assert os.listdir(tmp_path) == ["file"]
