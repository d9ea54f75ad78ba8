import shlex

import pytest

from backends.dialects.base import Ending, Phase, Refusal, Request, Submission
from backends.dialects.lsf import Lsf

HEADER = "JOBID|JOBINDEX|STAT|EXIT_REASON|SUB_CWD|JOB_NAME|PEND_REASON\n"


def command(settings=None, **request):
    return " ".join(shlex.split(Lsf(settings).submit(Submission("g1", "/work", 3, Request(**request)))))


def test_resources():
    line = command(
        cpus=4, nodes=2, memory_mb=100, gpus=1, seconds=61, queue="q", project="p", avoid=("a", "b']")
    )
    requirement = "select[hname!='a'] rusage[mem=100MB] span[ptile=4]"
    assert f"-n 8 -M 100MB -R {requirement} -gpu num=1 -W 2 -q q -P p -J g1[1-3]" in line


@pytest.mark.parametrize(
    ("settings", "amount"),
    [({"memory_unit": "KB"}, "3072000"), ({"memory_unit": "gb"}, "3"), ({"memory_per_core": True}, "750MB")],
)
def test_memory_habits(settings, amount):
    assert f"-M {amount} -R rusage[mem={amount}] " in command(settings, cpus=4, memory_mb=3000)


def test_an_unknown_unit_is_refused():
    with pytest.raises(ValueError, match="memory_unit"):
        command({"memory_unit": "pages"}, memory_mb=1)


def test_the_users_options_win_but_cannot_undo_the_array():
    line = command(seconds=60, options=("-W", "5", "-R", "span[ptile=1]", "-J", "mine"))
    assert (line.count("-W"), line.count("span[")) == (1, 1)
    assert "-J mine -J g1[1-3]" in line


@pytest.mark.parametrize(
    ("output", "refusal"),
    [
        ("night: Not activated because queue windows are closed", Refusal.CLOSED),
        ("Master batch daemon internal error", Refusal.UNSURE),
        ("Connection refused by server", Refusal.UNSURE),
        ("No job Id can be used now", Refusal.BUSY),
        ("RUNLIMIT: Cannot exceed queue's hard limit(s)", Refusal.INVALID),
        ("The accounts database is being rebuilt", Refusal.UNKNOWN),
    ],
)
def test_refusals(output, refusal):
    assert Lsf().refusal(f"{output}. Job not submitted.") is refusal


def test_the_id_is_found_among_other_text():
    output = "Cannot connect to LSF. Please wait ...\nJob <12> is submitted to default queue <normal>.\n"
    assert Lsf().parse_submit(output, 2) == ["12[1]", "12[2]"]


@pytest.mark.parametrize(
    ("phase", "states"),
    [
        (Phase.PENDING, "PEND PSUSP WAIT PROV"),
        (Phase.RUNNING, "RUN USUSP SSUSP UNKWN ZOMBI NOVEL"),
        (Phase.ENDED, "DONE EXIT"),
    ],
)
def test_states(phase, states):
    rows = "".join(f"{n}|0|{state}|-|/w|g1|-\n" for n, state in enumerate(states.split()))
    entries = Lsf().parse_query(HEADER + rows)
    assert [(entry.state, entry.phase) for entry in entries] == [(state, phase) for state in states.split()]


def test_rows_survive_long_reasons_and_odd_names():
    rows = (
        "7|10|PEND|-|/w|g1[10]|New job is waiting for scheduling;\n Not enough hosts;\n"
        "7|2|EXIT|job killed after reaching LSF memory usage limit|/w|g1[2]|-\n"
        "8|0|RUN|-|/w|sort | uniq|-\n"
    )
    ended, pending, other = Lsf().parse_query(HEADER + rows)
    assert (ended.id, ended.name, ended.ending) == ("7[2]", "g1", Ending.MEMORY_LIMIT)
    assert (pending.id, pending.reason) == ("7[10]", "New job is waiting for scheduling")
    assert (other.id, other.name) == ("8", "sort | uniq")


def test_an_empty_list_must_say_so():
    assert Lsf().parse_query("No unfinished job found\n") == []
    with pytest.raises(ValueError, match="no list of jobs"):
        Lsf().parse_query("\n")


def test_cancel_never_names_every_job():
    assert Lsf().cancel(["0", "7[1]"]).endswith("bkill '7[1]'")
