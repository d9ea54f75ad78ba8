"""After a seeded mix of real jobs, the page in Chromium, `grid q`, `grid history` and `grid usage` agree."""

# ruff: noqa: F811

import random
import re
from collections import Counter

import pytest

from tests.e2e.web_user import grid, page, show, tab  # noqa: F401
from tests.researcher import until
from tests.testbeds.browser import see

# Each job's argument is its fate. Its number of earlier starts tells it what to do.
SCRIPT = """
    mkdir -p "$BOARD/$1"; start=$(ls "$BOARD/$1" | wc -l); touch "$BOARD/$1/$start"
    case $2,$start in
    failed,* | retried,0) exit 1 ;;
    held,* | removed,* | evicted,0) exec sleep 600 ;;
    lacking*) exit 3 ;;
    esac
    touch result; exit 3
"""
FATES = {  # the job's group, and how its runs end
    "done": ("done", ["Done"]),
    "retried": ("done", ["Retried", "Done"]),
    "failed": ("failed", ["Retried", "Failed"]),
    "evicted": ("done", ["Evicted", "Done"]),
    "held": ("held", ["Evicted"]),
    "removed": ("removed", ["Removed"]),
    "lacking": ("held", []),
    "lacking_removed": ("removed", ["Removed"]),
}
GROUPS = {"completed": "done", "failed": "failed", "held": "held", "removed": "removed"}


def seconds(text):
    """Of `0:01:05`, or of the page's `1m 05s`."""
    if ":" in text:
        return sum(int(part) * 60**power for power, part in enumerate(reversed(text.split(":"))))
    units = {"ms": 0.001, "s": 1, "m": 60}
    return sum(float(number) * units[unit] for number, unit in re.findall(r"([\d.]+) ?(ms|s|m)", text))


def listed(grid, *command):
    """The state and run time of each job in a table."""
    rows = (re.split(r"\s{2,}", line) for line in grid(*command).stdout.splitlines()[1:])
    return {id: (state, seconds(time)) for id, state, _, time, *_ in rows}


def steer(grid, id, fate):
    """Do to a job what its fate needs of its user."""
    if fate in ("held", "removed", "evicted"):
        until((grid.folder / f"board/{id.partition('.')[2]}/0").exists)
        grid.await_state(id, "running")
        grid.client.act("remove" if fate == "removed" else "hold", [id])
    if fate in ("evicted", "lacking_removed"):
        grid.await_state(id, "held")
        grid.client.act("release" if fate == "evicted" else "remove", [id])


@pytest.mark.parametrize("seed", [7])
def test_every_view_counts_the_same_jobs_and_runs(grid, page, seed):
    chance = random.Random(seed)
    fates = [*FATES, *chance.choices(list(FATES), k=12)]
    chance.shuffle(fates)
    grid.configure("local", "max_jobs = 20")
    grid.write("job.sh", f"#!/bin/sh\n{SCRIPT}", 0o755)
    grid.write(
        "mix.sub",
        f"executable = job.sh\narguments = $(Process) $(fate)\nenvironment = BOARD={grid.folder}/board\n"
        "success_exit_code = 3\nmax_retries = 1\ntransfer_output_files = result\n+PauseAfterFailures = 0\n"
        f"output_directory = $(Process)\nqueue fate in {' '.join(fates)}\n",
    )
    batch = grid.json("submit", "mix.sub")["cluster"]
    jobs = {f"{batch}.{proc}": fate for proc, fate in enumerate(fates)}
    for id, fate in jobs.items():
        steer(grid, id, fate)
    groups = {id: FATES[fate][0] for id, fate in jobs.items()}
    until(lambda: [GROUPS.get(ad["GridState"]) for ad in grid.jobs(batch)] == list(groups.values()))
    counts, endings = Counter(groups.values()), Counter(end for fate in fates for end in FATES[fate][1])

    heads, cells = (re.split(r"\s{2,}", line) for line in grid("q").stdout.splitlines()[:2])
    assert {
        head.lower(): int(n) for head, n in zip(heads[3:-1], cells[3:-1], strict=True) if n != "-"
    } == counts
    rows = listed(grid, "q", batch) | listed(grid, "history", batch)
    assert {id: GROUPS[state] for id, (state, _) in rows.items()} == groups

    (usage,) = grid.json("usage", "--by", "batch")["rows"]
    ads = grid.jobs(batch)
    assert [usage[name] for name in ("completed", "failed", "evictions", "starts")] == [
        *(endings[name] for name in ("Done", "Failed", "Evicted")),
        sum(ad["NumJobStarts"] for ad in ads),
    ]
    total = sum(ad["RemoteWallClockTime"] for ad in ads)
    assert usage["core_hours"] * 3600 == pytest.approx(total, abs=0.5)

    show(page, f"jobs?batch={batch}")
    table = page.get_by_role("table", name="Jobs").locator("tbody tr")
    see(table, [re.compile(rf"{re.escape(id)}.*{rows[id][0]}", re.S) for id in jobs])
    for id, shown in zip(jobs, table.locator("td.time").all_inner_texts(), strict=True):
        assert seconds(shown) == pytest.approx(rows[id][1], abs=1), id
    show(page, "throughput")
    see(page.locator(".figures .card"), [re.compile(".")] * 7)
    figures = dict(text.split("\n") for text in page.locator(".figures .card").all_inner_texts())
    assert seconds(figures.pop("Total run time")) == pytest.approx(total, abs=1)
    del figures["Mean run time"]
    assert {name: int(count) for name, count in figures.items()} == endings
