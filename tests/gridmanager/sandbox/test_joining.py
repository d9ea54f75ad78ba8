"""What is added to files at home: streams in append mode, and the lines that jobs add to their inputs."""

import dataclasses
import errno
import os

import pytest

from classads.arguments import join_arguments
from gridmanager.jobs.job import Attempt
from gridmanager.sandbox import appends, streams
from gridmanager.sandbox.checkpoints import Checkpoints
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.destinations import RunOutcome
from tests.gridmanager.sandbox.deliveries import contents


class Killed(BaseException):
    pass


APPENDING = "echo >>r.csv; echo >>r.bin; echo >>a; echo >>b; echo >>rows"


def tasks(place, count=2, shell=APPENDING, **attributes):
    attributes = {"Arguments": join_arguments(["-c", shell])} | attributes
    return [place.submit(proc, ProjectDir=str(place.home), **attributes) for proc in range(count)]


@pytest.mark.parametrize(
    ("name", "before", "first", "second", "joined"),
    [
        ("r.csv", "h\n", "h\n0\n", "h\n1\n", "h\n0\n1\n"),
        ("r.csv", "", "done\n", "done\n", "done\ndone\n"),
        ("r.csv", "h\n", "h\n0\n", "new\n1\n", None),
        ("r.csv", "1", "12\n", "13\n", None),
        ("r.csv", "h\n", "h\n0", "h\n1", None),
        ("r.bin", "", "\0a\n", "\0b\n", None),
        ("r.csv", None, "0\n", "1\n", None),
    ],
)
def test_only_whole_lines_at_the_end_of_an_input_are_joined(place, name, before, first, second, joined):
    place.write({} if before is None else {name: before})
    for job, text in zip(tasks(place), (first, second), strict=True):
        for _ in range(2):  # as after a restart
            place.deliver({name: text}, job=job)
    assert place.landed() == (
        {name: joined} if joined else {name: first, name.replace(".", ".job-1.1."): second}
    )


@pytest.mark.parametrize(
    ("before", "text", "is_joined"),
    [
        ("1\n", "seq $n >r.csv", False),
        ("", "./model --out r.csv", False),
        ("", "./model", False),
        ("", "./model # >>r.csv", False),
        ("", "./model -o r.csv; echo end >>r.csv", False),
        ("", "out=r.csv\necho heading >$out\necho row >>$out", False),
        ("", "rm -f r.csv; echo row >>r.csv", False),
        ("", "./model >>$log; ./model >>$name.csv; echo >>other/r.csv", False),
        ("", "[ -s r.csv ] || echo heading >r.csv; echo row >>r.csv", False),
        ("", "open('r.csv', 'w').write('a')", False),
        ("1\n", "[ -f r.csv ] || echo heading >r.csv; echo row >>r.csv", True),
        ("1\n", "if [ ! -e r.csv ]; then\n echo heading > r.csv\nfi\necho row >> r.csv", True),
        ("", 'export OUT="$SLURM_SUBMIT_DIR/r.csv"\n./model >> "${OUT}" 2>&1; wc -l $OUT', True),
        ("", 'echo row >>"$2"', True),
        ("", "./model | tee -a r.csv", True),
        ("", "OUT = 'r.csv'\nwith open(OUT, 'a') as file:", True),
        ("", 'write.table(x, file="r.csv", append=TRUE)', True),
        ("", ": >>r.csv\n./model --out r.csv", True),
    ],
)
def test_lines_are_joined_only_if_the_jobs_scripts_append_them(place, before, text, is_joined):
    place.write({"r.csv": before, "main": "sh lib/step.sh", "lib/step.sh": text})
    jobs = tasks(place, Cmd=str(place.home / "main"), Arguments="1 r.csv")
    for job, added in zip(jobs, ("2\n", "2\n3\n"), strict=True):
        place.deliver({"r.csv": before + added}, job=job)
    landed = {name: text for name, text in place.landed().items() if name.startswith("r.")}
    if is_joined:
        assert landed == {"r.csv": f"{before}2\n2\n3\n"}
        assert place.recoverable() == [("r.job-1.0.csv", "2\n"), ("r.job-1.1.csv", "2\n3\n")]
    else:
        assert landed == {"r.csv": f"{before}2\n", "r.job-1.1.csv": f"{before}2\n3\n"}


def test_a_batch_script_that_fails_adds_its_lines(place):
    place.write({"rows": "h\n"})
    for job in tasks(place, GridScript='{"system": "slurm"}'):
        place.deliver({"rows": f"h\n{job.id.proc}\n"}, job=job, outcome=RunOutcome.FAILED)
    assert place.landed() == {"rows": "h\n0\n1\n"}


def test_lines_are_not_added_to_a_file_that_was_rewritten_and_make_one_that_was_deleted(place):
    place.write({"a": "h\n", "b": "h\n"})
    jobs = tasks(place)
    place.write({"a": "mine\n"})
    (place.home / "b").unlink()
    for job in jobs * 2:
        place.deliver(dict.fromkeys("ab", f"h\n{job.id.proc}\n"), job=job)
    assert place.landed() == {"a": "mine\n", "a.job-1.0": "h\n0\n", "a.job-1.1": "h\n1\n", "b": "h\n0\n1\n"}


def test_a_failed_job_adds_its_streams_and_no_lines(place):
    place.write({"rows": "h\n", "log": "old\n"})
    (job,) = tasks(place, 1, Out="log", Err="log", OpenMode="append")
    place.deliver({"rows": "h\n0\n", "/stdout": "oops\n"}, job=job, outcome=RunOutcome.FAILED)
    assert place.landed() == {"rows": "h\n", "unfinished/1.0/rows": "h\n0\n", "log": "old\noops\n"}


def stopping(monkeypatch, steps, error):
    """The journal writes two bytes at a time, and fails after this many reads of a piece and syncs."""
    left = iter(range(steps))

    def counted(function):
        def call(*arguments):
            if next(left, None) is None:
                raise error
            return function(*arguments)

        return call

    class Slow:
        def __init__(self, file):
            self.fileno, self.truncate, self._file = file.fileno, file.truncate, file
            self.write = counted(lambda data: file.write(data[:2]))

        def __enter__(self):
            return self

        def __exit__(self, *_):
            self._file.close()

    opened = appends._opened
    monkeypatch.setattr(appends, "_opened", lambda *arguments: Slow(opened(*arguments)))
    monkeypatch.setattr(appends, "sync_folders", counted(lambda folders: None))


@pytest.mark.parametrize("steps", range(12))
def test_each_piece_is_added_once_and_whole_wherever_the_manager_is_killed(place, monkeypatch, steps):
    place.write({"rows": "h\n", "log": "old\n"})
    first, second = tasks(place, Out="log", OpenMode="append")
    with monkeypatch.context() as patch, pytest.raises(Killed):
        stopping(patch, steps, Killed)
        place.deliver({"rows": "h\nfirst\n", "/stdout": "first\n"}, job=first)
    for job, word in ((second, "second"), (first, "first"), (second, "second")):
        report = place.deliver({"rows": f"h\n{word}\n", "/stdout": f"{word}\n"}, job=job)
        assert streams.find(job.overlaid(report.streams), "Out", place.store).read(0) == f"{word}\n".encode()
    landed = {name: sorted(text.splitlines()) for name, text in place.landed().items()}
    assert landed == {"rows": ["first", "h", "second"], "log": ["first", "old", "second"]}


def test_a_full_disk_leaves_no_part_and_a_users_line_is_kept(tmp_path, monkeypatch):
    (tmp_path / "spool").mkdir()
    journal, path = appends.AppendJournal(tmp_path), tmp_path / "log"
    for error, left in ((OSError(errno.ENOSPC, ""), ""), (Killed(), "pi")):
        with monkeypatch.context() as patch, pytest.raises(type(error)):
            stopping(patch, 2, error)
            journal.append("key", path, iter([b"piece\n"]), 0o600)
        assert path.read_text() == left
    path.write_text("pimine\n")
    assert journal.append("key", path, iter([b"piece\n"]), 0o600) == 7
    assert path.read_text() == "pimine\npiece\n"


def test_a_run_that_resumes_does_not_repeat_what_a_stopped_one_brought(place):
    job = place.submit(Out="log", OpenMode="append", SuccessCheckpointExitCode=85)
    for tag, saved, stream in (("a", "1\n", "1\nlost\n"), ("b", "1\n2\n", "1\n2\n"), ("c", "", "1\n2\n3\n")):
        attempt = dataclasses.replace(job, attempt=Attempt(tag, "north", 0))
        if saved:
            sandbox = OutputSandbox(None, {"large": []}, {"stdout": saved.encode()})
            Checkpoints(place.store).put(attempt, tag, 0, sandbox)
        for _ in range(2):
            outcome = RunOutcome.STOPPED if saved else RunOutcome.SUCCEEDED
            place.deliver({"/stdout": stream}, job=attempt, outcome=outcome)
    assert place.landed() == {"log": "1\nlost\n2\n3\n"}


def test_a_stream_is_not_added_to_what_is_no_file(place):
    os.mkdir(place.home / "log")
    place.deliver({"/stdout": "kept\n"}, Out="log", OpenMode="append")
    assert contents(place.home)["log.job-1.0"] == "kept\n"
