"""Nothing at home is destroyed, whatever an output meets there."""

import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gridmanager.client.othernames import other_name
from gridmanager.jobs.job import SNAPSHOT_TIME
from gridmanager.sandbox import fileclock, installer, streams
from gridmanager.sandbox.destinations import RunOutcome
from tests.gridmanager.sandbox.deliveries import FOLDER, SubmitFolder, contents

FAILED, STOPPED = RunOutcome.FAILED, RunOutcome.STOPPED


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("r.txt", "r.X.txt"),
        ("a.tar.gz", "a.X.tar.gz"),
        (".rc", ".rc.X"),
        ("out.17", "out.17.X"),
        ("r", "r.X"),
    ],
)
def test_the_other_name_keeps_the_extension(name, other):
    assert other_name(name, "X") == other


def test_only_a_file_that_is_as_it_was_at_submit_is_replaced(place):
    place.write({"old": "old", "edited": "old"})
    job = place.submit()
    before = (place.home / "edited").stat()
    place.write({"edited": "odd", "new": "mine", "same": "job's"})
    os.utime(place.home / "edited", ns=(before.st_atime_ns, before.st_mtime_ns))
    place.deliver(dict.fromkeys(["old", "edited", "new", "same"], "job's"), job=job)
    theirs = dict.fromkeys(["old", "edited.job-1.0", "new.job-1.0", "same"], "job's")
    assert place.landed() == theirs | {"edited": "odd", "new": "mine"}
    assert place.recoverable() == [("old", "old")]


def test_a_result_that_came_out_as_before_is_not_taken_for_an_old_one(place):
    place.write({"r": "0"})
    for job in [place.submit(proc) for proc in range(2)]:
        place.deliver({"r": str(job.id.proc)}, job=job)
    assert place.landed() == {"r": "0", "r.job-1.1": "1"}


def test_stage_outs_that_race_lose_nothing(place):
    place.write({f"old{n}": "old" for n in range(10)})
    jobs, names = (
        [place.submit(proc) for proc in range(6)],
        [f"{k}{n}" for k in ("old", "d/new") for n in range(10)],
    )
    with ThreadPoolExecutor(len(jobs)) as threads:
        reports = list(
            threads.map(lambda job: place.deliver(dict.fromkeys(names, str(job.id)), job=job), jobs)
        )
    for job, report in zip(jobs, reports, strict=True):
        assert [report.written[name].read_text() for name in names] == [str(job.id)] * len(names)
    assert len(place.landed()) == len(jobs) * len(names)
    assert place.recoverable() == [(f"old{n}", "old") for n in range(10)]


def test_names_that_differ_only_by_case_on_a_disk_that_ignores_it(place, monkeypatch):
    """The disk is a fake: it folds each name that the installer tries."""
    exact = installer.DraftFile.candidate.fget
    folded = property(lambda file: exact(file).with_name(exact(file).name.lower()))
    monkeypatch.setattr(installer.DraftFile, "candidate", folded)
    place.write({"r.csv": "old"})
    job = place.submit(OnExitRemove=False)
    for _ in range(2):
        place.deliver({"R.csv": "1", "r.csv": "2", "r.CSV": "3"}, job=job)
        assert sorted(place.landed().values()) == ["1", "2", "3"]


@pytest.mark.parametrize("skew", [-3600, 3600])
def test_a_file_server_may_have_another_clock(place, monkeypatch, skew):
    """It is the manager's clock that is made wrong."""
    place.write({"old": "old"})
    job = place.submit()
    place.write({"edited": "mine"})
    monkeypatch.setattr(fileclock, "time", type("Clock", (), {"time": lambda: time.time() + skew}))
    place.deliver(
        {"edited": "x", "old": "x"}, job=job.overlaid({SNAPSHOT_TIME: job.number(SNAPSHOT_TIME) + skew})
    )
    assert place.landed()["edited"] == "mine"
    assert place.landed()["edited.job-1.0"] == "x"
    place.deliver({"old": "y"}, job=job.overlaid({SNAPSHOT_TIME: time.time() + skew + 600}))
    assert place.landed()["old"] == "y"


def test_a_job_that_runs_again_replaces_only_its_own(place):
    job = place.submit(OnExitRemove=False)
    place.deliver({"a": "first", "b": "first"}, job=job)
    place.write({"b": "edited"})
    for text in ("second", "third"):
        place.deliver({"a": text, "b": text}, job=job)
    assert place.landed() == {"a": "third", "b": "edited", "b.job-1.0": "third"}


def test_a_failed_job_replaces_no_good_result_and_its_retry_gets_the_plain_names(place):
    place.write({"good": "good", "out": "good", "err": "old", "other": "good"})
    job = place.submit(Out="out", Err="err", TransferOutputRemaps="good = good; new = new")
    names = ["good", "new", "other", "/stdout", "/stderr"]
    report = place.deliver(dict.fromkeys(names, "bad"), job=job, outcome=FAILED)
    aside = dict.fromkeys(["good.unfinished-1.0", "unfinished/1.0/other", "out.job-1.0"], "bad")
    assert place.landed() == aside | dict.fromkeys(["good", "out", "other"], "good") | {
        "new": "bad",
        "err": "bad",
    }
    assert streams.find(job.overlaid(report.streams), "Out", place.store).path == place.home / "out.job-1.0"
    place.deliver(dict.fromkeys(names, "well"), job=job)
    assert place.landed() == aside | dict.fromkeys(["good", "new", "other", "out", "err"], "well")


def test_a_failed_jobs_output_replaces_that_of_an_earlier_failure(place):
    for proc in range(2):
        place.deliver({"/stdout": str(proc)}, job=place.submit(proc, Out="out"), outcome=FAILED)
    assert place.landed() == {"out": "1"}


def test_a_stopped_job_takes_no_name(place):
    place.deliver(
        {"d/a": "half", "/stdout": "so far"}, outcome=STOPPED, TransferOutput="d/a", Out="o", Err="e"
    )
    assert place.landed() == {"unfinished/1.0/d/a": "half", "o": "so far"}


def test_each_job_finds_its_own_stream_in_a_shared_file(place):
    texts, jobs = ["", "one", "two", ""], [place.submit(proc, Err="err") for proc in range(4)]
    jobs = [job.overlaid(place.deliver({"/stderr": texts[job.id.proc]}, job=job).streams) for job in jobs]
    assert place.landed() == {"err": "one", "err.job-1.2": "two"}
    place.deliver({"/stderr": "a later sweep's"}, Err="err")
    assert [streams.find(job, "Err", place.store).read(0).decode() for job in jobs] == texts


@pytest.mark.parametrize(
    ("attributes", "name", "source"),
    [
        ({"TransferInput": "raw/t.csv"}, "t.csv", "raw/t.csv"),
        ({"TransferInput": "raw/"}, "t.csv", "raw/t.csv"),
        ({"TransferInput": "raw/"}, "sub/new", "raw/sub/new"),
        ({"TransferInput": "raw/"}, "new", "new"),
        ({"TransferInput": "raw/sub"}, "sub/new", "raw/sub/new"),
        ({"TransferInput": "raw/t.csv", "TransferInputRemaps": "raw/t.csv = in/u"}, "in/u", "raw/t.csv"),
    ],
)
def test_a_change_returns_to_its_source(place, attributes, name, source):
    place.write(given := {"raw/t.csv": "sent", "raw/sub/a": "sent", "t.csv": "unrelated"})
    place.deliver({name: "changed"}, **attributes)
    assert place.landed() == given | {source: "changed"}


def test_what_is_as_it_was_sent_is_not_written(place):
    place.write({"raw/t.csv": "sent"})
    job = place.submit(TransferInput="raw/t.csv", TransferInputRemaps="raw/t.csv = in/u")
    place.write({"raw/t.csv": "edited"})
    assert place.deliver({"in": FOLDER, "in/u": "sent"}, job=job).written == {}
    assert place.landed() == {"raw/t.csv": "edited"}


def test_modes_are_never_made_wider(place):
    place.write({"private": "old", "out": "old"}, 0o600)
    members = {"private": "x", "d": FOLDER, "d/e/f": "x", "/stdout": "x", "/stderr": "x"}
    place.deliver(members, mode=0o755, Out="out", Err="err", GridUmask=0o027)
    modes = {"private": 0o700, "out": 0o600, "err": 0o640, "d": 0o750, "d/e": 0o750, "d/e/f": 0o750}
    assert {name: (place.home / name).stat().st_mode & 0o777 for name in modes} == modes


def test_a_submit_folder_that_is_gone_is_not_made_again(place):
    job = place.submit(Out=f"{place.home}/logs/out")
    place.home.rename(place.root / "renamed")
    place.deliver({"d/a": "x", "/stdout": "said"}, job=job)
    assert not place.home.exists()
    assert contents(place.root / "state/results/1/home") == {"d/a": "x", "logs/out": "said"}


class Killed(BaseException):
    pass


def test_it_can_be_repeated_after_a_kill_at_any_point(tmp_path, monkeypatch):
    """From the kill on, every change to a folder fails, so nothing is tidied."""
    members = {
        "old": "1",
        "edited": "2",
        "d/new": "3",
        "/stderr": "4",
        "a": FOLDER,
        "a/whole": "5",
        "z/x": "6",
    }

    def dying(function, steps):
        def step(*arguments, **options):
            if next(steps) <= 0:
                raise Killed
            return function(*arguments, **options)

        return step

    for moment in itertools.count(1):
        place = SubmitFolder(tmp_path / str(moment))
        place.write({"old": "old", "edited": "old"})
        job, steps = place.submit(Err="err"), itertools.count(moment, -1)
        place.write({"edited": "mine"})
        with monkeypatch.context() as patch, contextlib.suppress(Killed):
            for name in ("link", "replace", "rename", "unlink", "mkdir"):
                patch.setattr(os, name, dying(getattr(os, name), steps))
            place.deliver(members, job=job)
        place.deliver(members, job=job)
        assert place.landed() == {
            "old": "1",
            "edited": "mine",
            "edited.job-1.0": "2",
            "d/new": "3",
            "err": "4",
            "a/whole": "5",
            "z/x": "6",
        }
        assert place.recoverable() == [("old", "old")]
        assert not list(Path(place.home).rglob(".grid-*"))
        if next(steps) > 0:
            break
    assert moment > 20
