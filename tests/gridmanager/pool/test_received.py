"""A job's files wait in memory while they are short, and are the same wherever they waited."""

import random
import shutil

import pytest

from gahp.store import Store
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.pool.received import IN_MEMORY, Kept, ReceivedFiles
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.quota import SpoolQuota
from gridmanager.sandbox.stageout import StageOutError, stage_out


def send(received, name, content):
    for start in range(0, len(content), 3000):
        received.add({"name": name, "mode": 0o644, "start": start}, content[start : start + 3000])


@pytest.mark.parametrize("size", [0, 1, IN_MEMORY - 10, IN_MEMORY, 3 * IN_MEMORY])
@pytest.mark.parametrize("with_file", [False, True])
@pytest.mark.parametrize("kept_first", [False, True])
def test_files_land_whole(tmp_path, size, with_file, kept_first):
    sent = {"err": b"a warning\n", "out": random.Random(size).randbytes(size)}
    received = ReceivedFiles(spool := tmp_path / "spool")
    send(received, "stderr", sent["err"])
    send(received, "stdout", sent["out"])
    if with_file:
        send(received, "work/made", sent.setdefault("made", b"data"))
    assert spool.exists() == (sum(map(len, sent.values())) > IN_MEMORY)

    if kept_first:
        Kept(spool).put("tag", received)
        (tmp_path / "again").mkdir()
    sandbox = Kept(spool).copy("tag", tmp_path / "again") if kept_first else received.close()
    (home := tmp_path / "home").mkdir()
    ad = {"Iwd": str(home), "Cmd": "/bin/true", "Out": "out", "Err": "err"}
    job = Job(JobId(1, 0), Cluster(1, ad), State.COLLECTING, {})
    assert (
        stage_out(
            job, sandbox, RunOutcome.SUCCEEDED, Store(spool / "store"), SpoolQuota(None, None, None)
        ).skipped
        == []
    )
    assert {path.name: path.read_bytes() for path in home.iterdir()} == sent


def test_a_folder_that_vanished_is_not_taken_for_an_empty_one(tmp_path):
    send(received := ReceivedFiles(tmp_path / "spool"), "stdout", bytes(2 * IN_MEMORY))
    shutil.rmtree(tmp_path / "spool")
    job = Job(JobId(1, 0), Cluster(1, {"Iwd": str(tmp_path), "Out": "out"}), State.COLLECTING, {})
    with pytest.raises(StageOutError, match="No such file"):
        stage_out(
            job,
            received.close(),
            RunOutcome.SUCCEEDED,
            Store(tmp_path / "state/store"),
            SpoolQuota(None, None, None),
        )
    assert not (tmp_path / "out").exists()
