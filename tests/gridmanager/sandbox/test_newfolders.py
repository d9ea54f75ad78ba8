"""A folder that takes its name in one step gives what its files would have given one by one."""

import errno
import json
import os
import random

import pytest

from gridmanager.sandbox import newfolders
from gridmanager.sandbox.provenance import index_of
from gridmanager.sandbox.stageout import StageOutError
from tests.gridmanager.sandbox.deliveries import FOLDER, SubmitFolder, link

TREE = {".": FOLDER, "d": FOLDER, "d/a": "a", "d/s": FOLDER, "d/s/b": "b", "d/s/empty": ""}


def outcome(root, members, rules):
    """All that a user or a later job could see of a stage-out."""
    place = SubmitFolder(root)
    report = place.deliver(members, ["d/large"], mode=0o751, GridUmask=0o002, **rules)
    statuses = {path: path.lstat() for path in place.home.rglob("*")}
    (indexed,) = index_of(place.store).last_runs(1, 0, 0, "").values()
    (log,) = (root / "state/spool/written").iterdir()
    logged = json.loads(log.read_text().splitlines()[-1])["outputs"]
    assert all(
        file.mtime_ns == os.stat(file.path).st_mtime_ns == logged.get(file.path, [0, 0, file.mtime_ns])[2]
        for file in indexed
    )
    seen = (
        sorted(place.landed().items()),
        sorted(
            (str(path), status.st_mode, status.st_mtime == 1_500_000_000) for path, status in statuses.items()
        ),
        sorted(report.written.items()),
        sorted(report.renamed.items()),
        report.skipped,
        sorted(file[:4] for file in indexed),
        sorted((meant, fields[:2], fields[5]) for meant, fields in logged.items()),
    )
    return [repr(part).replace(str(root), "") for part in seen]


@pytest.mark.parametrize(
    "rules",
    [
        {},
        {"TransferOutput": "d"},
        {"TransferOutput": "d/"},
        {"TransferOutput": "d, d/s"},
        {"TransferOutput": ".", "TransferOutputRemaps": "d = e"},
        {"TransferOutputRemaps": "d = deep/e"},
        {"TransferOutputRemaps": "d/s/b = elsewhere"},
        {"Out": "d/a"},
    ],
)
def test_it_is_as_if_each_file_had_come_alone(tmp_path, monkeypatch, rules):
    choose = random.Random(str(rules))
    odd = {"d/.git": FOLDER, "d/.git/config": "c", "d/l": link("s/b"), "d/out": link("../job.sub")}
    odd |= {"d/unlisted/x": "x", "d/" + "n" * 300: "long", "d/s/.bashrc": "rc", "d/s/t": FOLDER}
    for number in range(4):
        members = TREE | dict(choose.sample(sorted(odd.items()), 6))
        whole = outcome(tmp_path / f"whole{number}", members, rules)
        with monkeypatch.context() as patch:
            patch.setattr(newfolders.NewFolders, "begin", lambda *_: False)
            assert whole == outcome(tmp_path / f"singly{number}", members, rules)


def test_it_is_durable_before_it_is_seen_and_loses_nothing_if_its_name_is_taken_meanwhile(place, monkeypatch):
    synced = []

    def sync_all(files, folders):
        assert not (place.home / "d").exists()
        synced.extend(path.partition(".grid-")[2].partition("/")[2] for path in (*files, *folders))
        place.write({"d/a": "mine"})

    monkeypatch.setattr(newfolders, "sync_all", sync_all)
    place.deliver(TREE)
    assert sorted(synced) == ["", "a", "s", "s/b"]
    assert place.landed() == {"d/a": "mine", "d/a.job-1.0": "a", "d/s/b": "b", "d/s/empty": ""}


def test_a_full_disk_leaves_no_part_of_it(place, monkeypatch):
    def write(draft, *rest, write=newfolders.write_content):
        if draft.endswith("/b"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(draft, *rest)

    monkeypatch.setattr(newfolders, "write_content", write)
    with pytest.raises(StageOutError, match="d/s/b: No space") as raised:
        place.deliver(TREE)
    assert raised.value.passing
    assert sorted(os.listdir(place.home)) == ["job.sub", "run.sh"]
