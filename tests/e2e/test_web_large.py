"""100,000 failures on the page and in `grid`. With `-s` it prints the manager's CPU time for each step."""

# ruff: noqa: F811

import asyncio
import contextlib

import psutil
import pytest

from gridmanager.jobs import events
from gridmanager.jobs.job import State
from gridmanager.queue.database import Database
from gridmanager.queue.queue import Queue
from gridmanager.queue.selection import Selection
from tests.e2e.web_user import grid, invitation, show, tab  # noqa: F401
from tests.testbeds.browser import expect, see

SIZE = 100_000


async def fail_all(path):
    """The failures are written straight into a new queue. Only the last ten are a RareError."""
    queue = Queue(Database(path))
    ad = {"Cmd": "/bin/true", "Iwd": "/", "ClusterId": 1, "QDate": 1, "Requirements": False}
    await queue.submit(queue.reserve(), "1", ad, ({"Arguments": f"--seed {n}"} for n in range(SIZE)))
    async for page in Selection().pages(queue, [State.IDLE]):
        for job in page:
            tag, kind = str(job.id), "Rare" if job.id.proc >= SIZE - 10 else "AABBBCDEFG"[job.id.proc % 10]
            ended = events.Finished(tag, runs=1, result={"exit_code": 1})
            notes = {"ErrorLine": f"{kind}Error: cannot use /scratch/{tag}/in.csv"}
            for event in (events.Assign("(test)", tag), ended, events.Collected(tag, notes)):
                job = queue.apply(job, event)
    queue.commit()
    queue.store.database.close()


@pytest.fixture(scope="module")
def failed(grid):
    asyncio.run(fail_all(grid.home / "queue.sqlite"))
    return grid


@pytest.mark.soak
def test_a_hundred_thousand_failures(failed, tab):
    url, code = invitation(failed)
    manager, rows = psutil.Process(failed.manager()["pid"]), tab.locator("a.row")

    @contextlib.contextmanager
    def step(name):
        before = sum(manager.cpu_times()[:2])
        yield
        print(f"{name}: {sum(manager.cpu_times()[:2]) - before:.2f} s")

    with step("grid q"):
        assert "29,997 failed" in failed("q").stdout
    with step("grid why"):
        assert "for 29,997 jobs: grid retry 1 --cause" in failed("why", 1).stdout
    with step("loading the page"):
        tab.goto(f"{url}enter#code={code}", wait_until="commit")
        see(tab.locator(".cause").first, "29,997 failed")
        expect(rows).to_have_count(100)
    rare = failed.client.batches(["1"])["causes"][-1]["id"]
    with step("choosing the rarest cause"):
        show(tab, f"jobs?batch=1&cause={rare}")
        expect(rows).to_have_count(10)
        see(tab.locator(".causes"), "for 10 jobs")
    with step("a search that only the last job matches"):
        show(tab, "jobs?batch=1&q=RareError+1.99999")
        see(rows, ["1.99999"])
    tab.goto("about:blank")
    with step("grid retry of the rarest cause"):
        assert failed("retry", 1, "--cause", rare).stdout == "10 jobs queued again.\n"
    with step("retrying all the rest"):
        failed.client.act("retry", ["1"])
    with step("holding all from the page"):
        tab.goto(f"{url}#/jobs?batch=1")
        tab.get_by_role("button", name="Hold all").click()
        tab.get_by_role("dialog").get_by_role("button", name="Hold").click()
        see(tab.locator("#toast"), "Held 100,000 jobs")
