"""Whatever is done to a tree, the sandbox that is made from its recipe equals it, by either runner."""

import itertools
import os
import random
import shutil
import subprocess

import pytest

from backends.runner import jobfile
from backends.runner.entries import EntryReader
from gahp import inputs
from gahp.inputs import InputSet, StoreEntry
from gahp.store import Store
from glidein import packs
from glidein.store import NodeStore
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.launch import launch_for

LARGE = 3000
NAMES = ["a", "b", "c", "-rf", ".dot", "..two", "it's $(x) *", "new\nline", "back\\slash", "é", "n" * 200]
NAMES += [os.fsdecode(b"\xff\xfe")] * (os.uname().sysname == "Linux")


def listing(folder):
    return {
        str(path.relative_to(folder)): (
            path.stat().st_mode,
            path.stat().st_mtime_ns,
            path.is_file() and path.read_bytes(),
        )
        for path in folder.rglob("*")
    }


def edit(dice, top):
    """One random change. Nothing happens in `ballast`, which makes a pack of the changes worth sending."""
    there = sorted(path for path in top.rglob("*") if "ballast" not in path.parts)
    folders = [top, *(path for path in there if path.is_dir() and len(str(path)) < 500)]
    path = dice.choice(there) if there and dice.random() < 0.5 else dice.choice(folders) / dice.choice(NAMES)
    kind = dice.choice(["file", "file", "large", "folder", "remove", "remove", "touch"])
    if kind != "touch" and path.exists():
        if kind != "remove" and dice.random() < 0.8:
            kind = "touch" if path.is_dir() else kind.replace("folder", "file")
        if kind != "touch":
            (shutil.rmtree if path.is_dir() else os.unlink)(path)
    if kind == "folder":
        path.mkdir()
    elif kind in ("file", "large"):
        path.write_bytes(dice.randbytes(LARGE + 1 if kind == "large" else dice.choice([0, 1, 512, 700])))
    if path.exists():
        path.chmod(dice.choice([0o700, 0o755, 0o775] if path.is_dir() else [0o400, 0o444, 0o666, 0o751]))
        os.utime(path, ns=(0, dice.randrange(1, 10**9) * 10**9 + dice.choice([0, 1, 999_999_999])))


class Destination:
    """A startd's store and a site's, with the same entries."""

    def __init__(self, folder):
        self.folder, self.node = folder, NodeStore(str(folder / "node"))
        self.names = {}
        (folder / "store").mkdir(parents=True)

    def receive(self, input_set, earlier):
        held = [key for key in reversed(self.names) if key.startswith(input_set.family)]
        recipe, entries = input_set.plan(held, earlier)
        for entry in (entry for entry in entries if entry.key not in self.names):
            data = (reader := EntryReader(entry)).read(1 << 30)
            self.node.append(entry.key, data)
            assert self.node.seal(entry.key)
            self.names[entry.key] = reader.name
            (self.folder / "store" / reader.name).write_bytes(data)
        return recipe

    def by_startd(self, recipes, run):
        (work := self.folder / f"startd.{run}").mkdir()
        for recipe in recipes:
            self.node.fill(str(work), recipe)
        return work

    def by_wrapper(self, recipes, run):
        launch = launch_for(
            Job(JobId(1, 0), Cluster(1, {"Cmd": "/bin/true", "Iwd": "/"}), State.IDLE, {}), "tag"
        )
        text = jobfile.job_file(launch, "", [packs.renamed(recipe, self.names) for recipe in recipes], "")
        (work := self.folder / f"attempts/tag/run.{run}/_/work").mkdir(parents=True)
        (self.folder / "attempts/tag/job").write_bytes(os.fsencode(text))
        fill = f'gm_command_fill() {{ gm_open tag {run}; gm_check_entries && cd "$gm_work" && gm_inputs; }}\n'
        script = fill + jobfile.submission_files([launch])["wrapper"].decode()
        subprocess.run(["sh", "-c", script, f"{self.folder}/submissions/x/wrapper", "fill"], check=True)
        return work


@pytest.mark.parametrize("seed", range(6))
def test_a_sandbox_equals_the_tree_after_any_edits(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(inputs, "LARGE", LARGE)
    monkeypatch.setattr(inputs, "MOST_PACKS", 4)
    monkeypatch.setattr("gahp.store.sync_all", lambda paths: None)
    dice, store, destination = random.Random(seed), Store(tmp_path / "home"), Destination(tmp_path / "far")
    (ballast := tmp_path / "sent/project/ballast").mkdir(parents=True)
    for number in range(15):
        (ballast / str(number)).write_bytes(bytes(LARGE))
    project, earlier, seen = ballast.parent, tmp_path / "earlier", []
    for run in range(10):
        sources = [project]
        if run % 4 == 3:  # an input with the same name comes first, and has what is about to be removed
            shutil.rmtree(earlier, ignore_errors=True)
            sources.insert(0, shutil.copytree(project, earlier / "project"))
        for _ in range(4 if run else 15):
            edit(dice, project)
        wanted = listing(project.parent)
        if len(sources) > 1:
            first = listing(earlier)
            if any((first.get(name, now)[2] is False) != (now[2] is False) for name, now in wanted.items()):
                del sources[0]  # a file and a folder cannot share a name
            else:
                wanted = first | wanted
        with store.writing() as writer:
            writer.keep(
                f"test/{run}", {str(one): writer.put_tree(writer.record(str(one))) for one in sources}
            )
        sets = [
            InputSet({"source": str(one), "name": "project", "root": f"test/{run}"}, store) for one in sources
        ]
        recipes = [destination.receive(one, sets[:number]) for number, one in enumerate(sets)]
        assert listing(destination.by_startd(recipes, run)) == wanted
        assert listing(destination.by_wrapper(recipes, run)) == wanted
        seen.append(recipes[-1])
        if dice.random() < 0.15:
            del destination.names[dice.choice(list(destination.names))]
    assert any(len(recipe["packs"]) > 1 for recipe in seen)


@pytest.mark.parametrize("size", [0, 1, 255, 256, 65_535, 65_536, 300_001])
@pytest.mark.parametrize("by_program", [False, True])
def test_an_entry_is_named_as_cksum_would(size, by_program, monkeypatch):
    if by_program:
        monkeypatch.setattr("backends.runner.entries._WORTH_A_PROCESS", 0)
    dice = random.Random(size)
    data, cuts = dice.randbytes(size), sorted({0, size, *(dice.randint(0, size) for _ in range(5))})
    reader = EntryReader(
        StoreEntry("key", size, "", lambda: (data[a:b] for a, b in itertools.pairwise(cuts)))
    )
    pieces = []
    while not reader.ended:
        pieces.append(reader.read(256))
    assert b"".join(pieces) == data and all(len(piece) == 256 for piece in pieces[:-1])
    checksum, length = subprocess.check_output(["cksum"], input=data).decode().split()
    assert reader.name == f"key-{length}-{checksum}"
