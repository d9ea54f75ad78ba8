"""A job's streams wait in memory while they are short, and are the same wherever they waited."""

import random
import shutil

import pytest

from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.pool.received import SHORT_STREAM, Arrival, Kept
from gridmanager.sandbox.stageout import LandingError, land


def send(arrival, name, content):
    for start in range(0, len(content), 3000):
        arrival.add({"name": name, "mode": 0o644, "start": start}, content[start : start + 3000])


@pytest.mark.parametrize("size", [0, 1, SHORT_STREAM, SHORT_STREAM + 1, 3 * SHORT_STREAM])
@pytest.mark.parametrize("with_file", [False, True])
@pytest.mark.parametrize("kept_first", [False, True])
def test_streams_land_whole(tmp_path, size, with_file, kept_first):
    sent = {"err": b"a warning\n", "out": random.Random(size).randbytes(size)}
    arrival = Arrival(spool := tmp_path / "spool")
    send(arrival, "stderr", sent["err"])
    send(arrival, "stdout", sent["out"])
    if with_file:
        send(arrival, "work/made", sent.setdefault("made", b"data"))
    assert spool.exists() == (with_file or size > SHORT_STREAM)

    if kept_first:
        Kept(spool).put("tag", arrival)
        (tmp_path / "again").mkdir()
    consignment = Kept(spool).copy("tag", tmp_path / "again") if kept_first else arrival.close()
    (home := tmp_path / "home").mkdir()
    ad = {"Iwd": str(home), "Cmd": "/bin/true", "Out": "out", "Err": "err"}
    assert land(Job(JobId(1, 0), Cluster(1, ad), State.COLLECTING, {}), consignment, strict=True) == []
    assert {path.name: path.read_bytes() for path in home.iterdir()} == sent


def test_a_folder_that_vanished_is_not_taken_for_an_empty_one(tmp_path):
    send(arrival := Arrival(tmp_path / "spool"), "stdout", bytes(2 * SHORT_STREAM))
    shutil.rmtree(tmp_path / "spool")
    job = Job(JobId(1, 0), Cluster(1, {"Iwd": str(tmp_path), "Out": "out"}), State.COLLECTING, {})
    with pytest.raises(LandingError, match="No such file"):
        land(job, arrival.close(), strict=True)
    assert not (tmp_path / "out").exists()
