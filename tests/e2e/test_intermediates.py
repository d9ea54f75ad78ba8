"""Files that stay where they are used, on real Slurm. The sites north and south share one cluster."""

import hashlib
import itertools
import shutil

import pytest

from tests.researcher import Researcher, until
from tests.testbeds.relay import Relay

SIZE = 3_000_000
MAKE = f"head -c {SIZE} /dev/urandom"


@pytest.fixture(scope="module")
def user(slurm):
    with Relay(slurm.sshd) as relay, Researcher() as grid:
        grid.relay = relay
        grid.workdirs = {name: grid.add_site(name, slurm, via=relay) for name in ("south", "north")}
        yield grid


@pytest.fixture
def grid(user):
    with user.turn():
        yield user


def node(grid, name, script, commands="", site="north"):
    grid.write(f"{name}.sh", f"#!/bin/sh\nset -e\n{script}\n", 0o755)
    pin = f'+GridSite = "{site}"\n' if site else ""
    lines = f"executable = {name}.sh\noutput = {name}.out\nerror = {name}.err\n{pin}{commands}\nqueue\n"
    grid.write(f"{name}.sub", lines)


def chain(grid, names, more=""):
    edges = [f"PARENT {one} CHILD {other}" for one, other in itertools.pairwise(names)]
    grid.write("flow.dag", "\n".join([*(f"JOB {name} {name}.sub" for name in names), *edges, more]))


def run(grid, code=0):
    grid("dag", "submit", "flow.dag", "--wait", code=code)


def kept(grid):
    found = (path for folder in grid.workdirs.values() for path in folder.glob("*/kept/**/*"))
    return sorted(path.name for path in found if path.is_file())


def moved(grid):
    return grid.relay.sent + grid.relay.received


def digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest() + "\n"


def ads(grid, name):
    found = (ad for ad in grid.jobs() if ad.get("DAGNodeName") == name and "DAGScript" not in ad)
    return [ad for ad in found if ad["Iwd"] == str(grid.folder)]


def test_a_pipeline_follows_its_files_and_none_crosses_the_home_link(grid):
    grid.write("raw", "a stale file from an earlier run")
    node(grid, "a", f"{MAKE} >raw; cksum <raw", "intermediate_files = raw")
    node(
        grid,
        "b",
        "mkdir -p parts/empty; cp raw 'parts/o ne'; echo b >log\n"
        "echo 'echo ran' >parts/tool; chmod +x parts/tool",
        "transfer_input_files = raw\ntransfer_output_files = log, parts\nintermediate_files = parts",
        site=None,
    )
    node(grid, "c", "cksum <'parts/o ne'; ls parts/empty; parts/tool", "transfer_input_files = parts", None)
    chain(grid, "abc")
    before = moved(grid)
    run(grid)
    assert grid.read("c.out") == grid.read("a.out") + "ran\n" and str(SIZE) in grid.read("c.out")
    assert moved(grid) - before < 1_000_000
    assert [ads(grid, name)[0]["AssignedSite"] for name in "bc"] == ["north", "north"]
    assert grid.read("log") == "b\n" and "stale" in grid.read("raw") and not (grid.folder / "parts").exists()
    until(lambda: not kept(grid), what="the intermediate files to be freed")


def test_a_rescue_run_has_them_and_their_nodes_make_again_what_was_purged(grid):
    node(grid, "a", "echo a >one; echo a >note", "intermediate_files = one")
    node(grid, "b", "cat one one >two", "transfer_input_files = one\nintermediate_files = two")
    node(grid, "c", "exit 1", "transfer_input_files = two")
    chain(grid, "abc")
    run(grid, code=1)
    assert kept(grid) == ["one", "two"]
    shutil.rmtree(*grid.workdirs["north"].glob("*/kept"))
    grid.write("note", "edited since")
    node(grid, "c", "cat two", "transfer_input_files = two")
    run(grid)
    assert grid.read("c.out") == "a\na\n"
    assert [ad["NumJobStarts"] for name in "ab" for ad in ads(grid, name)] == [2, 2]
    assert [path.read_text() for path in grid.folder.glob("note*")] == ["edited since"]
    until(lambda: not kept(grid), what="the intermediate files to be freed")


def test_they_reach_another_site_this_computer_and_a_script_that_names_them(grid):
    node(grid, "a", "for f in u x y z; do echo $f >$f; done", "intermediate_files = u, x, y, z")
    grid.write("d.sub", "universe = data\ndata_source = u\ndata_destination = sent\nqueue\n")
    node(grid, "b", "cat x x >w", "transfer_input_files = x\nintermediate_files = w", "south")
    node(grid, "c", "cat w y z >v", "transfer_input_files = w, y, z\nintermediate_files = v", "local")
    chain(grid, "abcd", "SCRIPT POST a /bin/cp y copy")
    run(grid)
    assert (grid.read("v"), grid.read("copy"), grid.read("sent")) == ("x\nx\ny\nz\n", "y\n", "u\n")
    assert [name for name in "wxyz" if (grid.folder / name).exists()] == ["y"]
    until(lambda: not kept(grid) and not list(grid.workdirs["south"].glob("*/relayed/*")), what="tidy sites")


def test_a_dependent_takes_them_at_the_site_and_they_stay_until_fetched(grid):
    first = grid.submit(
        "mkdir d; echo 1 >d/big; echo 2 >d/small", "intermediate_files = d/big", "--site", "north"
    )
    second = grid.submit("cat d/big d/small", f"dependency = afterok:{first}\ntransfer_input_files = d")
    lacking = grid.submit("true", "intermediate_files = typo", "--site", "north")
    grid("wait", second)
    assert grid.read(f"out.{second}.0") == "1\n2\n" and not (grid.folder / "d/big").exists()
    assert "did not make its output typo" in grid.await_state(lacking, "held")["HoldReason"]
    grid("fetch", first)
    assert grid.read("d/big") == "1\n" and not kept(grid)
