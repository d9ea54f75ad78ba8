"""The user of the upgrade test, whose jobs keep their own record and wait for the test's word to end."""

import re
from collections import Counter

from tests.e2e.pool_user import Site
from tests.researcher import until

SCRIPT = """#!/bin/sh
echo $$ >>"$NOTES/started.$1"
until [ -e "$NOTES/go.$1" ]; do sleep 0.2; done
echo "$1 [$2] $COLOUR $(cat shared) $(cat)"
echo "trouble in $1" >&2
echo "made by $1" >made
echo $$ >>"$NOTES/ended.$1"
exit "${CODE:-0}"
"""
SUBMIT_FILE = """
executable = job.sh
arguments = "$(name) 'two words'"
environment = "COLOUR=green CODE=$(code:0) NOTES={notes}"
input = typed
output = $(name).out
error = $(name).err
transfer_input_files = shared
transfer_output_remaps = "made = results/$(name)"
log = events.log
+Name = "$(name)"
queue name in ($(names))
"""
SETTINGS = """
[sites.local]
max_jobs = 2

[pool.limits]
licence = 1
"""


class Work:
    """Three sites on one cluster: `north` for batch jobs, `south` for glide-ins and `west` for parked jobs.

    Jobs go by names. The queue is reached only through `grid`, which is the release's until the upgrade.
    """

    def __init__(self, grid, cluster):
        self.grid, self.cluster = grid, cluster
        self.north = Site(grid, "north", cluster, "attributes = { Cost = 2 }")
        self.south, self.west = Site(grid, "south", cluster), Site(grid, "west", cluster)
        with open(grid.home / "config.toml", "a") as config:
            config.write(SETTINGS)
        grid.write("job.sh", SCRIPT, 0o755)
        grid.write("job.sub", SUBMIT_FILE.format(notes=self.north.notes))
        grid.write("shared", "common")
        grid.write("typed", "keys")
        (grid.folder / "results").mkdir()

    def submit(self, site, names, *commands):
        """Queue a job for each name, at the site unless that is None. Returns the batch's id."""
        arguments = [f"names={' '.join(names)}", *commands, *(["--site", site] if site else [])]
        return self.grid.json("submit", "job.sub", *arguments)["cluster"]

    def ads(self):
        return {ad["Name"]: ad for ad in self.grid.json("q", "--all") if "Name" in ad}

    def await_state(self, state, *names):
        def reached():
            ads = self.ads()
            return all(ads.get(name, {}).get("GridState") == state for name in names)

        until(reached, what=f"{names} to be {state}")

    def started(self, *names):
        """Those of the jobs whose program has started."""
        return [name for name in names if self.north.marks(f"started.{name}")]

    def await_running(self, *names):
        until(lambda: self.started(*names) == list(names), what=f"{names} to start")
        self.await_state("running", *names)

    def allow(self, *names):
        for name in names:
            self.north.open(f"go.{name}")

    def finish(self, *names):
        """Let the programs end, and wait until they have. It needs no manager."""
        self.allow(*names)
        until(lambda: all(self.north.marks(f"ended.{name}") for name in names), what=f"{names} to end")

    def glidein(self, site, *options):
        (glidein,) = self.grid.json("glidein", "start", site, *options)
        return glidein["name"]

    def batch_id(self, glidein):
        def ids():
            return {one["name"]: one["batch_id"] for one in self.grid.json("glidein", "list")}

        return until(lambda: ids()[glidein], what=f"Slurm to accept {glidein}")

    def set_partition(self, state):
        """While it is down, Slurm accepts jobs and starts none."""
        self.cluster.batch.run("scontrol", "update", "partition=main", f"state={state}")

    def check_ran_once(self, name, ad):
        """By the job's own record, its files, its ad and the event log."""
        grid = self.grid
        assert len(self.north.marks(f"started.{name}")) == len(self.north.marks(f"ended.{name}")) == 1, name
        assert grid.read(f"{name}.out") == f"{name} [two words] green common keys\n"
        assert grid.read(f"{name}.err") == f"trouble in {name}\n"
        assert grid.read(f"results/{name}") == f"made by {name}\n"
        assert ad["NumJobStarts"] == 1, ad
        id = rf"0*{ad['ClusterId']}\.0*{ad['ProcId']}\.000"
        events = Counter(re.findall(rf"(?m)^(\d\d\d) \({id}\)", grid.read("events.log")))
        submitted, started, evicted, ended = (events[code] for code in ("000", "001", "004", "005"))
        assert (submitted, started, evicted, ended) == (1, 1, 0, 1), (name, events)
