"""Jobs that keep their own record at the site, so that a test need not take the queue's word."""

from tests.processes import Pid
from tests.researcher import until

from .machine import make_folder


class Witness:
    """Each start adds the program's pid and start time to a file.

    Scripts may call `pause`, which lasts until `go`. They may also write in "$notes", which is `folder`.
    """

    def __init__(self, grid, cluster):
        self._grid = grid
        self._counts = {}
        name = f"{grid.root.name}-{grid.folder.name}-notes"
        self.folder = make_folder(cluster.sshd.workdir / name, cluster.sshd.account)

    def submit(self, script="", commands="", *options, count=1):
        name = f"{len(self._counts)}"
        prelude = f'notes={self.folder}; read -r stat </proc/$$/stat; echo "$stat" >>"$notes/{name}.$1"\n'
        prelude += 'pause() { until [ -e "$notes/go" ]; do sleep 0.3; done; }\n'
        id = self._grid.submit(prelude + script, commands, *options, count=count)
        self._counts[id] = name, count
        return id

    def go(self):
        (self.folder / "go").touch()

    def pids(self, id):
        name, count = self._counts[id]
        files = (self.folder / f"{name}.{n}" for n in range(count))
        texts = (file.read_text() if file.exists() else "" for file in files)
        return [list(map(Pid.from_stat, text.splitlines())) for text in texts]

    def starts(self, id):
        return [len(pids) for pids in self.pids(id)]

    def await_starts(self, id, total=1):
        until(lambda: sum(self.starts(id)) >= total, 180, f"{total} starts of {id}")

    def running(self, id):
        """The programs that are alive."""
        return [process for pids in self.pids(id) for pid in pids if (process := pid.process())]
