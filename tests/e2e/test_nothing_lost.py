"""Random jobs make random trees while their user edits at home and the manager is killed. No byte is lost.

Every write is of a new token, and no writer overwrites one of its own. So each token must be found
afterwards: in the user's folder, or by `grid recover`.
"""

import contextlib
import os
import random
import re
import shlex
import time

import pytest

from tests.researcher import until

PARTS = [
    "a",
    "a",
    "A",
    "d",
    "d",
    "result.txt",
    ".dot",
    "..two",
    "-n",
    "sp ace",
    "new\nline",
    "é$(x)*",
    "n" * 250,
]
INPUTS = ["in/a", "in/d/result.txt", "given"]
JOBS = 6
TOKEN = re.compile(rb"<\d+>")


class Story:
    def __init__(self, grid, seed):
        self.grid, self.choose, self.count = grid, random.Random(seed), 0
        self.notes = grid.root / "written"
        self.notes.touch()

    def token(self):
        self.count += 1
        return f"<{self.count}>"

    def path(self):
        own = "/".join(self.choose.choices(PARTS, k=self.choose.choice([1, 1, 2, 3])))
        return "./" + self.choose.choice([own, own, own, f"in/{own}", self.choose.choice(INPUTS)])

    def edit_at_home(self, path):
        """What is in the way, such as a file where a folder should be, is left as it is."""
        target, token = self.grid.folder / path, self.token()
        with contextlib.suppress(NotADirectoryError, FileExistsError, IsADirectoryError, PermissionError):
            target.parent.mkdir(parents=True, exist_ok=True)
            with target.open("a") as file:
                file.write(token)
            with self.notes.open("a") as notes:
                notes.write(token)

    def program(self):
        """It notes each token that it did write. The modes come last, so that they hinder no write."""
        choose, lines, modes, seen = self.choose, [], [], set()
        for _ in range(choose.randint(4, 12)):
            path, token = self.path(), self.token()
            word, kind = shlex.quote(path), choose.choice(["file"] * 5 + ["folder", "link", "stream"])
            write = f"echo '{token}' {'>>' if path in seen else choose.choice(['>', '>>'])}{word}"
            note = f"echo '{token}' >>{self.notes}"
            actions = {
                "file": f"[ ! -h {word} ] && {write} && {note}",
                "folder": f"mkdir {word}",
                "link": f"[ -e {word} ] || ln -s {shlex.quote(choose.choice([*PARTS, '/nowhere']))} {word}",
                "stream": f"echo '{token}' && {note}",
            }
            above = shlex.quote(os.path.dirname(path))
            inside = (
                f'[ "$(cd {above} && pwd -P)" = "$(cd {above} && pwd -L)" ]'  # not through one of its links
            )
            lines.append(f"{{ mkdir -p {above} && {inside} && {{ {actions[kind]}; }}; }} 2>/dev/null")
            seen.add(path)
            modes += [f"chmod {choose.choice(['000', '400', '755'])} {word} 2>/dev/null"] * (
                choose.random() < 0.2
            )
        ending = [f"sleep {choose.random():.2f}", f"exit {choose.choice([0, 0, 0, 1])}"]
        return "\n".join(["cd -P .", *lines, *modes, *ending])

    def found(self):
        for file in self.grid.json("recover"):
            self.grid.client.recover(file["path"], file["version"])
        tokens = set()
        for folder, _, names in os.walk(self.grid.folder):
            for path in (os.path.join(folder, name) for name in names if not name.startswith("job")):
                if not os.path.islink(path):
                    assert ".grid-" not in path, "a temporary file is left"
                    with open(path, "rb") as file:
                        tokens.update(TOKEN.findall(file.read()))
        return tokens


@pytest.mark.parametrize("route", ["pool", "batch"])
@pytest.mark.parametrize("seed", range(int(os.environ.get("GRID_TEST_SEEDS", 2))))
def test_every_byte_can_be_found(grid, route, seed):
    story = Story(grid, f"{route}{seed}")
    site = "local" if route == "pool" else "north"  # only `local` runs its jobs in the pool
    grid.configure(site, f'max_jobs = 3\nbatch = "fork"\nworkdir = "{grid.root}/site"')
    for path in (*INPUTS, *(story.path() for _ in range(6))):
        story.edit_at_home(path)
    cases = "\n".join(f"{number})\n{story.program()} ;;" for number in range(JOBS))
    grid.write("job.sh", "", 0o755).write_text(f"#!/bin/sh\ncase $1 in\n{cases}\nesac\n")
    commands = [
        "executable = job.sh",
        "arguments = $(Process)",
        "transfer_input_files = in, given",
        "output = out",
    ]
    grid.write("job.sub", "\n".join([*commands, f"queue {JOBS}"]))
    for _ in range(2):  # the second sweep meets the first one's results
        grid("submit", "job.sub")
        for _ in range(2):
            for _ in range(story.choose.randint(2, 8)):
                time.sleep(story.choose.random() / 5)
                story.edit_at_home(story.path())
            grid.kill_manager()
            grid("daemon", "start")
        until(lambda: all(ad["JobStatus"] >= 4 for ad in grid.jobs()))
        assert [ad.get("HoldReason") for ad in grid.jobs() if ad["JobStatus"] == 5] == []
    assert {ad["AssignedSite"] for ad in grid.jobs()} == {site}
    written = set(TOKEN.findall(story.notes.read_bytes()))
    assert len(written) > 3 * JOBS
    assert written - story.found() == set()
