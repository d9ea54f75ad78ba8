"""Files to and from a plain host, over real SSH."""

import hashlib
import os
import random

import psutil
import pytest

from tests.folders import files_in, matching
from tests.researcher import until


@pytest.fixture
def workdir(grid, plain_host):
    return grid.add_site("far", plain_host)


def mode(path):
    return path.stat().st_mode & 0o7777


def leftovers(workdir):
    parts = ("attempts", "submissions", "tmp")
    return [path for part in parts for path in matching(workdir, f"*/{part}/*")]


def test_inputs_arrive_with_their_shape_and_modes_and_only_the_store_is_left(grid, workdir):
    grid.write("tree/deep/tool", "#!/bin/sh\necho tool ran\n", 0o750)
    grid.write("tree/.hidden", "hidden\n", 0o444)
    (grid.folder / "tree/empty").mkdir()
    (grid.folder / "tree/link").symlink_to(grid.write("elsewhere", "followed\n"))
    grid.write("spill/one", "1\n")
    grid.write("spill/$(odd) 'é'\nname", "odd\n")
    grid.write("far/away/two", "2\n")
    grid.write("in.txt", "from stdin\n")
    script = """
        cat - tree/.hidden tree/link one two *name; tree/deep/tool
        stat -c '%a %F' tree/deep/tool tree/.hidden tree/empty tree/link
    """
    grid.submit(script, "transfer_input_files = tree, spill/, far/away/two\ninput = in.txt", "--wait")
    assert grid.read("out.1.0").splitlines() == [
        *("from stdin", "hidden", "followed", "1", "2", "odd", "tool ran"),
        *("750 regular file", "444 regular file", "755 directory", "644 regular file"),
    ]
    assert "OutputSkipped" not in grid.job("1.0")
    until(lambda: not leftovers(workdir), what="the site to be tidy")


def test_what_is_written_above_the_sandbox_is_named_and_comes_home_from_each_run(grid, workdir):
    for word in ("first", "second"):  # the second has the first one's in its project
        script = f"mkdir ../results; echo {word} >../results/x.csv"
        said = grid("wait", grid.submit(script, "project_dir = .", "--site", "far")).stderr
        assert "(../results/x.csv), and that is now in above-sandbox; with `project_dir = ..`" in said
        assert grid.read("above-sandbox/results/x.csv") == f"{word}\n"


def test_a_read_only_file_may_be_in_two_inputs(grid, workdir):
    grid.write("bin/run", "#!/bin/sh\necho ran\n", 0o555)
    grid.submit("", "executable = bin/run\ntransfer_input_files = bin/", "--wait")
    assert grid.read("out.1.0") == "ran\n"


def test_new_changed_and_renamed_files_come_back_and_untouched_ones_do_not(grid, workdir):
    inputs = {name: grid.write(name, f"{name}\n") for name in ("same", "changed", "moved")}
    before = inputs["same"].stat().st_ino
    script = """
        echo more >>changed; mv moved renamed; echo new >'new $file'; chmod 751 new*; ln -s renamed link
        : >empty; echo old >dated; touch -t 200001010000 dated; echo one; echo two >&2; echo three
    """
    grid.submit(
        script, "transfer_input_files = same, changed, moved\noutput = both\nerror = ./both", "--wait"
    )
    assert inputs["same"].stat().st_ino == before
    found = [grid.read(name) for name in ("changed", "renamed", "new $file", "empty", "dated", "both")]
    assert found == ["changed\nmore\n", "moved\n", "new\n", "", "old\n", "one\ntwo\nthree\n"]
    assert mode(grid.folder / "new $file") == 0o751
    assert os.readlink(grid.folder / "link") == "renamed"
    assert not list(grid.folder.glob(".*"))


def test_the_user_is_told_of_all_that_is_not_where_it_was_made(grid, workdir):
    grid.write("read/file", "")
    grid.write("written/file", "")
    script = """
        mkdir plots; echo 1 >plots/a; echo 2 >.state; ln -s "$0" outward; echo 3 >job0.sub
        sleep 0.1; echo 4 >written/new
    """
    grid.submit(script, "transfer_input_files = read, written")
    told = "kept under another name: job0.sub as job0.job-1.0.sub; not brought back: outward"
    waited = grid("wait").stderr
    assert told in waited and "transfer_output_files" in waited
    assert told in grid("history").stdout
    mine = ["job0.sh", "job0.sub", "read/file", "written/file"]
    made = [".state", "err.1.0", "job0.job-1.0.sub", "out.1.0", "plots/a", "written/new"]
    assert files_in(grid.folder) == sorted(mine + made)
    assert grid.read("job0.sub").startswith("executable")
    assert ".bashrc as .bashrc.job-2.0" in grid("run", "--", "touch", ".bashrc").stderr


def test_declared_outputs_folders_and_remaps(grid, workdir):
    script = """
        mkdir -p tree/sub/empty spill deep/er; echo a >tree/sub/a; chmod 700 tree/sub/a; ln -s sub/a tree/link
        echo b >spill/b; echo c >deep/er/c; echo d >d; echo e >e; echo f >.f; echo no >undeclared
        ln -s undeclared resolved
    """
    commands = f"""
        transfer_output_files = tree, spill/, deep/er/c, d, e, .f, resolved
        transfer_output_remaps = "d = new/place/d.$(Process); e = {grid.root}/absolute"
    """
    grid.submit(script, commands, "--wait")
    wanted = {"tree/sub/a": "a", "tree/link": "a", "b": "b", "c": "c", "new/place/d.0": "d", ".f": "f"}
    wanted["resolved"] = "no"
    assert {name: grid.read(name).strip() for name in wanted} == wanted
    assert files_in(grid.folder) == sorted([*wanted, "err.1.0", "out.1.0", "job0.sh", "job0.sub"])
    assert (grid.root / "absolute").read_text() == "e\n"
    assert (grid.folder / "tree/sub/empty").is_dir() and (grid.folder / "tree/link").is_symlink()
    assert mode(grid.folder / "tree/sub/a") == 0o700


def test_preserve_relative_paths_from_an_initialdir(grid, workdir):
    grid.write("case/a/x", "1\n")
    grid.write("case/b/x", "2\n")
    commands = """
        initialdir = case
        preserve_relative_paths = true
        transfer_input_files = a/x, b/x
        transfer_output_files = r/s/sum
    """
    grid.submit("mkdir -p r/s; cat a/x b/x >r/s/sum", commands, "--wait")
    assert grid.read("case/r/s/sum") == "1\n2\n"
    assert files_in(grid.folder / "case") == ["a/x", "b/x", "err.1.0", "out.1.0", "r/s/sum"]


@pytest.mark.no_fork
def test_a_large_file_goes_and_returns_in_constant_memory(grid, workdir):
    block, blocks = random.Random(1).randbytes((1 << 20) + 7), 256
    with (grid.folder / "big").open("wb") as file:
        for _ in range(blocks):
            file.write(block)
    grid.submit("mv big back; chmod 640 back", "transfer_input_files = big", "--wait")
    digests = []
    for name in ("big", "back"):
        with (grid.folder / name).open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha1").digest())
    assert digests[0] == digests[1]
    assert mode(grid.folder / "back") == 0o640
    manager = grid.manager()
    if psutil.LINUX:
        for pid in (manager["pid"], manager["helpers"]["far"]):
            with open(f"/proc/{pid}/status") as status:
                peak = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmHWM"))
            assert peak < len(block) * blocks * 3 / 4


def test_data_and_software_that_live_at_the_site(grid, plain_host, workdir):
    there = plain_host.sshd.home / grid.root.name
    plain_host.sshd.run(f"""
        mkdir {there}; cd {there}; echo data >data
        printf '#!/bin/sh\\ncat "$@"; echo made >made.$1\\n' >tool; chmod +x tool
    """)
    grid.write("sent", "sent\n")
    grid.write(
        "site.sub",
        f"""
        executable = {there}/tool
        transfer_executable = false
        transfer_input_files = sent
        arguments = sent
        output = in-sandbox
        queue
        remote_initialdir = ~/{there.name}
        arguments = data sent
        output = in-folder
        queue
        should_transfer_files = NO
        transfer_input_files =
        executable = tool
        arguments = -
        input = data
        output = stays
        queue
        """,
    )
    grid("submit", "site.sub", "--wait")
    assert (grid.read("in-sandbox"), grid.read("in-folder")) == ("sent\n", "data\nsent\n")
    assert (there / "stays").read_text() == "data\n"
    assert files_in(grid.folder) == ["in-folder", "in-sandbox", "made.sent", "sent", "site.sub"]
    assert files_in(there) == ["data", "made.-", "made.data", "sent", "stays", "tool"]
    assert "stay at the site" in grid("logs", "1.2").stderr


def test_a_workdir_is_expanded_at_the_site(grid, plain_host):
    sshd, name = plain_host.sshd, grid.root.name
    add = ("site", "add", "--ssh-config", sshd.ssh_config, "--workdir")
    for site, given, meant in (
        ("tilde", f"~/{name} a", sshd.home / f"{name} a"),
        ("variable", f"$HOME/{name}/${{USER}}", sshd.home / name / sshd.user),
    ):
        grid(*add, given, site, sshd.alias)
        assert grid("run", "--site", site, "--", "pwd").stdout.startswith(f"{meant}/")
    assert "NO_SUCH_VARIABLE" in grid(*add, "$NO_SUCH_VARIABLE/x", "unset", sshd.alias, code=2).stderr
