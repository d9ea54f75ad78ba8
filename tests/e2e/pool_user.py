"""What the glide-in tests share: sites that listen only on loopback, and jobs that count their own starts."""

from collections import Counter

import psutil

from tests.folders import matching
from tests.researcher import until

ONLY_IN_POOL = "requirements = TARGET.Glidein =!= undefined"


class Site:
    """A cluster as one user's site. `notes` is a folder there in which jobs and tests leave marks."""

    def __init__(self, grid, name, cluster, settings="", via=None):
        self.grid, self.name, self.cluster = grid, name, cluster
        self.workdir = grid.add_site(name, cluster, via=via)
        grid.configure(name, f'relay_address = "127.0.0.1"\n{settings}')
        if "[pool]" not in (config := (grid.home / "config.toml").read_text()):
            (grid.home / "config.toml").write_text(config + '\n[pool]\nlisten = "127.0.0.1"\n')
        self.notes = self.workdir.with_name(f"{self.workdir.name}-notes")
        cluster.sshd.run(f"mkdir {self.notes}")
        self.client = grid.client

    def start(self, *options):
        """Returns the names of the new glide-ins, once they have joined."""
        names = [one["name"] for one in self.grid.json("glidein", "start", self.name, *options)]
        for name in names:
            until(lambda name=name: self.glideins()[name]["startds"], what=f"{name} to join")
        return names

    def restart_manager(self):
        self.grid.kill_manager()
        self.client.feed(None)  # it asks again if the dying manager's socket still took the call

    def glideins(self):
        return {one["name"]: one for one in self.client.glideins()["glideins"] if one["site"] == self.name}

    def batch_jobs(self):
        return self.cluster.batch.run("squeue", "-h", "-o", "%i").stdout.split()

    def marks(self, name):
        path = self.notes / name
        return path.read_text().split() if path.exists() else []

    def gate(self, name):
        """Shell text that waits until the test opens this gate."""
        return f"until [ -e {self.notes}/{name} ]; do sleep 0.1; done"

    def open(self, name):
        (self.notes / name).touch()

    def await_state(self, id, state, seconds=90):
        def ad():
            (ad,) = self.client.jobs([id], scope="all")
            return ad["GridState"] == state and ad

        return until(ad, seconds, f"{id} to be {state}")

    def story(self, id):
        """How often each kind of event is in the job's log."""
        return Counter(event["kind"] for event in self.client.events(id))

    def leftovers(self):
        """The files and processes that glide-ins and their jobs have at the site."""
        folders = ("pool", "attempts", "submissions")
        found = [path for folder in folders for path in matching(self.workdir, f"*/{folder}/*")]
        for process in psutil.process_iter(["cwd", "cmdline"]):
            if (process.info["cwd"] or "").startswith(f"{self.workdir}/") and "glidein.pyz" in str(
                process.info["cmdline"]
            ):
                found.append(process.info["cmdline"])
        return found

    def await_nothing_left(self):
        until(lambda: not self.glideins() and not self.batch_jobs(), what="the glide-ins to end")
        try:
            until(lambda: not self.leftovers())
        except AssertionError:
            raise AssertionError(f"left at {self.name}: {self.leftovers()}") from None
