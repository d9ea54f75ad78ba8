"""The wrapper's and the starter's gathering of outputs, side by side."""

import os
import subprocess

import pytest

from backends.runner.jobfile import job_file, outputs_script, outputs_words, submission_files
from backends.runner.listing import Listing
from glidein import outputs, plan
from gridmanager.pool.received import ReceivedFiles
from gridmanager.sandbox.delivery import OutputSandbox, unpack

INPUTS = """
    mkdir -p same/deep edited/deep moved/deep a b package; echo >'in
put'
    for folder in same/deep edited/deep moved/deep a b package; do echo old >$folder/f; done
    echo old >sly; echo old >edited/g; echo true >job; find . -exec touch -t 202001010000 {} +
"""


class Runner:
    def __init__(self, root, budget):
        self.launch = plan.bare_launch("job", {}) | {"program_is_input": True, "tag": "tag", "budget": budget}
        self.root, self.run = root, root / "attempts/tag/run.1"
        self.work = self.run / "work"
        self.work.mkdir(parents=True)
        self.shell(INPUTS)
        self.note_inputs()

    def shell(self, script, *words):
        done = subprocess.run(["sh", "-ec", script, *words], cwd=self.work, capture_output=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout


class Wrapper(Runner):
    def note_inputs(self):
        (self.root / "submissions/s").mkdir(parents=True)
        (self.root / "submissions/s/wrapper").write_bytes(submission_files([])["wrapper"])
        (self.run.parent / "job").write_text(job_file(self.launch, "s", [], ""))
        self.shell(
            f"set +e\n{outputs_script()}gm_run=$0 gm_work=$PWD gm_executable=job; gm_note_inputs", self.run
        )
        self.kept = self.run / "kept"

    def gather(self, declared=None):
        self.shell(f'sh "$0" pack tag 1 {outputs_words(declared)}', self.root / "submissions/s/wrapper")
        listing = Listing.parse((self.run / "large").read_bytes())
        (home := self.root / f"home{len(os.listdir(self.root))}").mkdir()
        if (self.run / "pack.tar").stat().st_size:
            (self.run / "pack.tar").rename(home / "pack.tar")
        for number, file in enumerate(listing.large):
            os.link(file.path, home / f"large.{number}")
        self.left = [os.path.normpath(name) for name in listing.left]
        self.report = listing.delivery().get("kept")
        return unpack(OutputSandbox(home, listing.delivery()))


class Starter(Runner):
    def note_inputs(self):
        self.finder = outputs.OutputFinder(self.launch, str(self.work), str(self.work), {}, {})
        self.finder.note_inputs()
        self.kept = self.root / "kept"

    def gather(self, declared=None):
        found, received, self.left = self.finder.find(declared), ReceivedFiles(self.root), []
        staying, self.report = (declared is None and outputs.excess(found, self.launch["budget"])) or (
            [],
            None,
        )
        outputs.keep(staying, str(self.kept))
        for each in (each for each in found if each not in staying):
            try:
                for message, data in outputs.messages("set", each):
                    received.add(message, data)
            except OSError:
                self.left.append(each.name.removeprefix("work/"))
        return unpack(received.close())


@pytest.fixture(params=[Wrapper, Starter])
def runner(request, tmp_path):
    return lambda budget=(1 << 30, 1000): request.param(tmp_path, budget)


def test_a_sandbox_that_was_only_read_has_no_outputs(runner):
    node = runner()
    node.shell("./job; cat sly same/deep/f; ls -R; mkdir package/__pycache__; echo >package/__pycache__/f")
    assert node.gather() == {}


def test_all_that_is_new_or_changed_is_found_and_nothing_else(runner):
    node = runner()
    node.shell("""
        touch -r sly ../../time; echo new >sly; touch -r ../../time sly
        echo new >edited/deep/f; mv moved renamed; mv a c; mv b a; mv c b
        mkdir -p new/empty new/.mypy_cache/x .ipynb_checkpoints; echo >.dot; echo >..two; echo >-n
        echo >'new/two\nlines'; echo >"$(printf 'caf\\351')"; ln -s loop loop; ln -s same link
        mkfifo new/pipe
    """)
    items = node.gather()
    assert set(items) == {
        *("sly", "edited/deep/f", "renamed", "renamed/deep", "renamed/deep/f", "a", "a/f", "b", "b/f"),
        *("new", "new/empty", ".ipynb_checkpoints", ".dot", "..two", "-n", "new/two\nlines", "caf\udce9"),
        *("loop", "link"),
    }
    assert (items["sly"].source.read_text(), items["link"].link, node.left) == ("new\n", "same", ["new/pipe"])


def test_modes_and_times_are_delivered(runner):
    node = runner()
    node.shell("mkdir d; echo >d/small; head -c 2000000 /dev/zero >d/large; chmod 751 d; chmod 640 d/*")
    times = {"d/small": 1e9 + 0.25, "d/large": 1.1e9 + 0.5, "d": 1.2e9}
    for name, time in times.items():
        os.utime(node.work / name, (time, time))
    assert {name: (item.mode, item.mtime) for name, item in node.gather().items()} == {
        name: (0o751 if name == "d" else 0o640, time) for name, time in times.items()
    }


def test_declared_outputs_are_exactly_those_whatever_their_size(runner):
    node = runner(budget=(1, 1))
    node.shell("mkdir -p d/__pycache__; echo 1 >d/__pycache__/f; echo 2 >other")
    assert set(node.gather(["d", "sly"])) == {"d", "d/__pycache__", "d/__pycache__/f", "sly"}


def test_the_smallest_entries_fill_the_budget_and_the_rest_is_kept(runner):
    node = runner(budget=(3000, 10))
    node.shell("""
        mkdir results 'many\nfiles'; echo 1 >results/a; head -c 1000 /dev/zero >medium
        for n in 1 2 3 4 5 6 7 8; do echo >'many\nfiles'/$n; done
        head -c 2500 /dev/zero >edited/deep/new; mkdir edited/__pycache__; echo >edited/__pycache__/f
    """)
    assert set(node.gather()) == {"results", "results/a", "medium"}
    assert node.report == {"bytes": 2508, "files": 10, "names": ["many\nfiles", "edited"]}
    kept = {str(path.relative_to(node.kept)) for path in node.kept.rglob("*") if path.is_file()}
    assert kept == {"edited/deep/new", *(f"many\nfiles/{n}" for n in range(1, 9))}


def test_what_the_wrapper_set_aside_can_still_be_named(tmp_path):
    node = Wrapper(tmp_path, (1, 1))
    node.shell("mkdir d; echo whole >d/f")
    assert node.gather() == {} == node.gather()
    assert node.report["names"] == ["d"]
    assert node.gather(["d/f"])["d/f"].source.read_text() == "whole\n"
    assert node.report is None


def test_the_starter_sees_an_edit_on_a_clock_that_has_not_ticked(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_stamp", lambda status: status.st_size)
    node = Starter(tmp_path, (1 << 30, 1000))
    node.shell("echo TRUE >job")  # it was the last to change, when it was made executable
    assert set(node.gather()) == {"job"}


def test_intermediate_files_are_set_aside_once_and_never_through_a_link(tmp_path):
    wrapper = Wrapper(tmp_path, ())
    wrapper.launch["intermediates"] = ["a/new", "-odd", "linked", "door/theirs", "absent"]
    (wrapper.run.parent / "job").write_text(job_file(wrapper.launch, "s", [], ""))
    (outside := tmp_path / "outside").mkdir()
    wrapper.shell(
        f"""echo 1 >a/new; mkdir ./-odd linked; echo 22 >'./-odd/x\n-r 1 1 1 9 .'; chmod 500 ./-odd
        ln -s ../sly linked/l; ln -s {outside} door; echo >door/theirs"""
    )
    for _ in range(2):
        assert set(wrapper.gather()) == {"linked", "linked/l", "door"}
        aside = Listing.parse((wrapper.run / "large").read_bytes()).aside
        assert aside == {"kept": {"a": None, "a/new": 2, "-odd": None, "-odd/x\n-r 1 1 1 9 .": 3}}
    assert (wrapper.kept / "a/new").read_text() == "1\n" and (outside / "theirs").exists()
