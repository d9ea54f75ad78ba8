"""Which failures are one cause, and that the counts are true."""

import random
from collections import Counter

import pytest

from gridmanager.jobs import events as e
from gridmanager.jobs.causes import TROUBLED, cause_id, cause_of, last_line
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.queue.selection import Selection
from gridmanager.reporting.causes import causes


def failed(errors, **more):
    own = {"ExitCode": 1, "ErrorLine": last_line(errors), **more}
    return Job(JobId(1, 0), Cluster(1, {}), State.FAILED, own)


@pytest.mark.parametrize(
    ("errors", "line"),
    [
        ('Traceback:\n  File "a.py", line 3\nKeyError: 7\n\n', "KeyError: 7"),
        ("\x1b[31mError\x1b[0m: no\tluck\a\r\n", "Error: no luck?"),
        ("10%\r20%\rout of disk", "out of disk"),
        (
            "Error in f() : object 'x' not found\nCalls: g -> f\nExecution halted\n",
            "Error in f() : object 'x' not found",
        ),
        (
            "Error: old\nError in f(x) : \n  no lines\nIn addition: Warning:\nNAs\nExecution halted\n",
            "Error in f(x) : no lines",
        ),
        ("Error in `g()`:\n! no x\nBacktrace:\n 1. g()\nExecution halted\n", "Error in `g()`: ! no x"),
        ("Error: no x\nExecution halted\ncp: no result\n", "cp: no result"),
        ("Fehler: kein x\nExecution halted\n", "Fehler: kein x"),
        (f"/{'deep/' * 70}a.sh: line 8: fit: command not found", "a.sh: line 8: fit: command not found"),
        ("/scratch/run.1/a.sh: 8: /opt/fit: not found", "a.sh: 8: /opt/fit: not found"),
        ("/data/in.csv: no such file", "/data/in.csv: no such file"),
        ("java.io.IOException: full\n\tat A.main(A.java:3)\n\t... 2 more\n", "java.io.IOException: full"),
        ("bad rank\n-----\nsrun: error: n1: tasks 0-3: Exited with exit code 1\n", "bad rank"),
        ("x" * 9000, "x" * 300),
        ("\n \n", ""),
    ],
)
def test_the_last_line_that_says_something(errors, line):
    assert last_line(errors) == line


def test_numbers_and_paths_are_set_aside_and_nothing_else():
    alike = [
        ["ValueError: alpha is -0.5, not 1e-3", "ValueError: alpha is 1,024, not 7"],
        [
            "cannot read /scratch/a1/in.csv now",
            "cannot read data/other.txt now",
            "cannot read '/my files/x' now",
        ],
        ["[Errno 2] No such file or directory: 'a.csv'", "[Errno 2] No such file or directory: 'in/b.h5'"],
        ["<Fit at 0x7f3a9c> of run 9f3ab2c4d1", "<Fit at 0xdead00> of run 00c0ffee12"],
        ["KeyError: 'alpha'"],
        ["KeyError: 'beta'"],
        ["No module named 'scipy.stats'"],
        ["No module named 'numpy.core'"],
        [""],
    ]
    ids = [{cause_id(failed(line)) for line in lines} for lines in alike]
    ids += [{cause_id(failed("", **ending))} for ending in ({"ExitCode": 2}, {"ExitBySignal": True})]
    assert [len(each) for each in ids] == [1] * len(ids) and len(set.union(*ids)) == len(ids)


def test_a_job_that_its_policy_holds_for_failing_has_the_failure_as_its_cause():
    held = {"HoldReasonCode": 3, "HoldReason": "by policy", "NumJobCompletions": 1, "OnExitHold": True}
    one, other = (Job(JobId(1, 0), Cluster(1, {}), State.HELD, failed(line).own | held) for line in "ab")
    assert cause_of(one) == "exit code 1: a; by policy" and cause_id(one) != cause_id(other)


async def test_every_job_is_counted_once_and_its_cause_selects_it(place):
    queue, choose, expected = place.queue(), random.Random(1), {}

    def fail(job):
        word, tag = choose.choice("aaaabbbccdefghijklmn"), f"{job.id}.{job.number('NumRetries')}"
        line = f"{word}Error in /tmp/{tag}: row {job.id.proc}"
        ended = e.Finished(tag, runs=1, result={"exit_code": 1})
        for event in (e.Assign("(test)", tag), ended, e.Collected(tag, {"ErrorLine": line})):
            job = queue.apply(job, event)
        expected[job.id] = word
        return job

    for cluster in range(1, 9):
        queue.add(cluster, str(cluster), {"Cmd": "fit"}, [{}] * 30)
        for job in (fail(queue.get(JobId(cluster, proc))) for proc in range(27)):
            if job.id.proc % 5 == 0:
                queue.commit()
                fail(queue.apply(job, e.Retry("again")))
    queue.add(9, "9", {"Cmd": "fit", "JobStatus": 5}, [{"HoldReason": "ab"[n % 2]} for n in range(40)])
    expected |= {JobId(9, n): "ab"[n % 2].upper() for n in range(40)}

    *groups, rest = causes(queue, Selection(), TROUBLED)
    assert [group["count"] for group in groups] == [n for _, n in Counter(expected.values()).most_common(10)]
    assert (rest["cause"], rest["count"]) == ("6 other causes", 256 - sum(g["count"] for g in groups))
    for group in groups:
        word = expected[JobId(*map(int, group["jobs"][0].split(".")))]
        theirs = [id for id in sorted(expected) if expected[id] == word]
        assert group["jobs"] == list(map(str, theirs[:5]))
        for chosen in (Selection(cause=group["id"]), Selection(jobs=frozenset(expected), cause=group["id"])):
            assert [job.id async for page in chosen.pages(queue, State) for job in page] == theirs
    some = Selection(frozenset({2}), frozenset({JobId(3, 0), JobId(3, 29)}))
    assert sum(group["count"] for group in causes(queue, some, TROUBLED)) == 28
