"""The rules by which a site's backlog chooses attempts, on the real awk."""

import subprocess

import pytest

from backends.shell.requests import script


def job(tag, state="waiting", priority=0, pause=0, limits="-", parents="-"):
    return f"job {tag} g0 1 {priority} 1.0 {pause} {limits} {parents} {state} -"


@pytest.fixture
def chosen(tmp_path):
    def choose(*lines):
        journal = tmp_path / "journal"
        text = (journal.read_text() if journal.exists() else "") + "\n".join(lines) + "\n"
        command = ["awk", "-v", f"journal={journal}", script("backlog/journal.awk")]
        rows = map(str.split, subprocess.check_output(command, input=text, text=True).splitlines())
        return "".join(tag for row in rows if row[0] == "submit" for tag in row[2:])

    return choose


def test_the_highest_priority_goes_first_within_a_limit(chosen):
    priorities = {"a": 0, "b": -1, "c": 10, "d": 9, "e": 0}
    assert chosen(*(job(tag, priority=own, limits="j:1:3") for tag, own in priorities.items())) == "cda"


def test_a_start_frees_only_a_limit_on_idle_jobs(chosen):
    idle, all_ = "i:1:1", "j:1:1"
    assert not chosen(job("a", "sent", limits=f"{idle},{all_}"), job("b", limits=idle), job("c", limits=all_))
    assert chosen("started,a") == "b"
    assert chosen("sent b p0:1:1", "failed,a") == "c"


def test_a_job_waits_until_all_its_parents_have_succeeded(chosen):
    children = job("x", parents="a,b"), job("y", parents="a,c"), job("z", parents="a,unknown")
    assert not chosen(*(job(tag, "started") for tag in "abc"), *children, "ok,a")
    assert chosen("ok,b", "failed,c") == "x"


def test_an_end_is_final_and_a_retry_waits_again(chosen):
    assert chosen(job("a", "started"), job("b", "started"), "gone,a", "again,b") == "b"
    assert chosen("again,a", job("a")) == "b"


def test_failures_pause_a_batch_until_it_has_a_success(chosen):
    running = (job(tag, "started", pause=2) for tag in "abc")
    assert chosen(*running, job("d", pause=2), "failed,a") == "d"
    assert not chosen("failed,b")
    assert chosen("ok,c") == "d"
