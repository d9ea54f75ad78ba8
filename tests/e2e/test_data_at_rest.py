"""What transfers, the catalog and the planner do to files that are there: content, modes and times."""

import os
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gahp.store import Store
from tests.disks import umask
from tests.testbeds.machine import make_folder

PAST = 1_100_000_000
WORKFLOW = """
pegasus: "5.0"
name: {name}
transformationCatalog:
  transformations:
    - {{name: echo, sites: [{{name: local, pfn: /bin/echo, type: installed}}]}}
jobs:
  - type: job
    id: say
    name: echo
    arguments: [{word}]
    stdout: result
    uses:
      - {{lfn: given, type: input}}
      - {{lfn: result, type: output, registerReplica: {register}}}
"""


@pytest.fixture(scope="module")
def researcher(module_grid, plain_host):
    module_grid.add_site("north", plain_host)
    return module_grid


@pytest.fixture
def grid(researcher):
    with researcher.turn():
        yield researcher


@pytest.fixture(params=["here", "at a site"])
def there(request, grid, plain_host):
    """A folder, and its location."""
    if request.param == "here":
        return SimpleNamespace(folder=make_folder(grid.folder / "there"), url="there")
    folder = plain_host.sshd.workdir / f"{grid.root.name}-{grid.folder.name}"
    return SimpleNamespace(folder=make_folder(folder, plain_host.sshd.account), url=f"north:{folder}")


def modes(folder):
    return {str(path.relative_to(folder)): path.stat().st_mode & 0o7777 for path in folder.rglob("*")}


def edit_in_disguise(path, text):
    """The file keeps its size and time."""
    before = path.stat()
    assert path.write_text(text) == before.st_size
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def settle(there):
    """At a site, a file counts as changed if it is younger than an answer from there takes."""
    time.sleep(1.1 if ":" in there.url else 0)


def test_a_copy_keeps_times_and_is_never_more_open(grid, there):
    files = {"private": 0o600, "plain": 0o644, "fixed": 0o444, "run": 0o755, "closed/file": 0o644}
    for name, mode in files.items():
        os.utime(grid.write(f"tree/{name}", name, mode), (PAST, PAST))
    (grid.folder / "tree/closed").chmod(0o700)
    with umask(0o022):
        grid("data", "copy", "tree", f"{there.url}/tree", "--wait")
        grid("data", "copy", f"{there.url}/tree", "back", "--wait")
        for folder in (there.folder / "tree", grid.folder / "back"):
            assert modes(folder) == files | {"closed": 0o700}
            assert {(folder / name).stat().st_mtime for name in files} == {PAST}
        grid("data", "copy", "tree/plain", f"{there.url}/tree/private", "--wait")
    replaced = there.folder / "tree/private"
    assert (replaced.read_text(), replaced.stat().st_mode & 0o777) == ("plain", 0o600)

    grid("data", "register", "tree/plain", "--collection", name := grid.folder.name.replace("-", "_"))
    with umask(0o077):
        grid("data", "copy", "tree/run", f"{there.url}/own/new/deep/", "--wait")
        grid("data", "replicate", f"{name}/plain", "--to", f"{there.url}/own", "--wait")
    expected = dict.fromkeys(("new", "new/deep", "new/deep/run", name), 0o700) | {f"{name}/plain": 0o600}
    assert modes(there.folder / "own") == expected


def test_a_copy_replaces_only_what_was_there_at_its_submit(grid, there):
    source, names = grid.write("source", "first"), ("untouched", "edited", "same", "appeared")
    for name in names[:3]:
        (there.folder / name).write_text("older")
    settle(there)
    lines = ["data_source = source", f"data_destination = {there.url}/$(n)", "hold = true"]
    grid.write("t.sub", "\n".join([*lines, f"queue n in ({', '.join(names)})"]))
    id = grid.json("submit", "t.sub")["cluster"]
    time.sleep(0.02)  # a kernel's times of files lag by a tick
    edit_in_disguise(there.folder / "edited", "mine!")
    (there.folder / "same").write_text("first")
    (there.folder / "appeared").write_text("new")
    grid("release", id)
    assert "has changed since the submit" in grid("wait", id, code=1).stderr
    assert [ad["GridState"] for ad in grid.jobs(id)] == ["completed", "failed"] * 2
    found = {path.name: path.read_text() for path in there.folder.iterdir()}
    assert found == {"untouched": "first", "edited": "mine!", "same": "first", "appeared": "new"}

    source.write_text("second")
    grid("retry", id)
    grid("wait", id, code=1)
    assert [(there.folder / name).read_text() for name in names] == ["second", "mine!", "second", "new"]
    settle(there)
    grid("data", "copy", "source", f"{there.url}/edited", "--wait")
    assert (there.folder / "edited").read_text() == "second"


def test_a_file_that_a_copy_replaces_here_is_kept_in_the_store(grid):
    grid.write("source", "new")
    target, store = grid.write("target", "old"), Store(grid.home / "store")
    for _ in range(2):  # the second has nothing to lose
        grid("data", "copy", "source", "target", "--wait")
    roots = map(store.root, store.roots("replaced"))
    ((member,),) = (store.tree(root[str(target)]) for root in roots if str(target) in root)
    assert (target.read_text(), Path(store.path(member.content)).read_text()) == ("new", "old")


def test_a_replica_that_changes_is_noticed_whatever_its_size_and_time(grid, there):
    name = grid.folder.name.replace("-", "_")
    (there.folder / "settled").write_text("old")
    time.sleep(2.1)  # only then does the catalog count on a change to show
    (there.folder / "fresh").write_text("old")
    grid("data", "register", there.url, "--collection", name)
    for file in there.folder.iterdir():
        edit_in_disguise(file, "new")
    said = grid("data", "verify", "--quick", "--collection", name, code=1).stdout
    assert f"damaged: {name}/settled" in said and f"damaged: {name}/fresh" in said


@pytest.mark.parametrize("register", ["true", "false"])
def test_a_plan_replaces_only_its_own_results_and_reuses_none_of_a_changed_input(grid, register):
    def plan(word, code=0):
        grid.write("workflow.yml", WORKFLOW.format(name=f"says_{register}", word=word, register=register))
        return grid(
            "plan", "workflow.yml", "--site", "local", "--inputs", f"in_{register}", "--wait", code=code
        )

    grid("data", "register", given := grid.write("given", "old"), "--collection", f"in_{register}")
    result = grid.write("output/result", "mine")
    plan("one", code=1)
    assert result.read_text() == "mine"
    result.write_text("one\n")
    plan("one")
    plan("two")
    assert result.read_text() == "two\n"

    edit_in_disguise(given, "new")
    assert f"{given} changed after being registered" in plan("two", code=2).stderr
    grid("data", "register", given, "--collection", f"in_{register}", "--replace")
    edit_in_disguise(result, "own\n")
    plan("two", code=1)
    assert result.read_text() == "own\n"
