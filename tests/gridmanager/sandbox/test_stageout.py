"""Deliveries as a faulty or hostile site could make them."""

import io
import os
import random
import tarfile

import pytest

from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.sandbox.delivery import OutputSandbox
from gridmanager.sandbox.stageout import StageOutError, stage_out, staging_folder

FOLDER = (tarfile.DIRTYPE, "")


def link(target):
    return tarfile.SYMTYPE, target


def snapshot(folder):
    return {
        str(path.relative_to(folder)): link(os.readlink(path)) if path.is_symlink() else path.read_text()
        for path in folder.rglob("*")
        if path.is_symlink() or not path.is_dir()
    }


class Destination:
    """`home` is the job's folder, and `outside` lies beside it."""

    def __init__(self, root):
        self.root, self.home, self.outside = root, root / "home", root / "outside"
        for folder in (self.home, self.outside):
            folder.mkdir(parents=True)
        (self.outside / "secret").write_text("secret")
        for name in ("run.sh", "job.sub"):
            (self.home / name).write_text("mine")

    def deliver(self, members, large=(), mode=0o644, strict=True, **attributes):
        ad = {"Iwd": str(self.home), "Cmd": f"{self.home}/run.sh", "JobSubmitFile": f"{self.home}/job.sub"}
        job = Job(JobId(1, 0), Cluster(1, ad | attributes), State.COLLECTING, {})
        with staging_folder(job, "tag", self.root) as folder:
            with tarfile.open(folder / "pack.tar", "w") as pack:
                for name, content in members.items():
                    member = tarfile.TarInfo(name)
                    member.mode = mode
                    if isinstance(content, str):
                        member.size = len(content)
                        pack.addfile(member, io.BytesIO(content.encode()))
                    else:
                        member.type, member.linkname = content
                        pack.addfile(member)
            for number in range(len(large)):
                (folder / f"large.{number}").write_text("large")
            return stage_out(job, OutputSandbox(folder, {"large": [(name, mode) for name in large]}), strict)

    def landed(self):
        """What is new at home. All else must be as it was."""
        assert sorted(os.listdir(self.root)) == ["home", "outside"]
        assert snapshot(self.outside) == {"secret": "secret"}
        found = snapshot(self.home)
        assert (found.pop("run.sh"), found.pop("job.sub")) == ("mine", "mine")
        return found


@pytest.fixture
def place(tmp_path):
    return Destination(tmp_path)


@pytest.mark.parametrize("declared", [{}, {"TransferOutput": "."}, {"TransferOutput": "d/"}])
def test_no_name_leads_outside(place, declared):
    names = ["../outside/secret", f"{place.outside}/new", "d/../../escaped", "..", "//escaped"]
    assert len(place.deliver(dict.fromkeys(names, "x"), large=["../big"], strict=False, **declared)) == 6
    assert place.landed() == {}


def test_what_an_undeclared_output_can_never_be(place):
    members = dict.fromkeys([".bashrc", "run.sh", "job.sub", "log", "out", "sub/file"], "x")
    members |= {
        "up": link("../outside/secret"),
        "root": link("/etc"),
        "via": link("up"),
        "loop": link("loop"),
    }
    members |= {"program": link("run.sh"), "dot": link(".bashrc"), "self": link(".")}
    refused = place.deliver(members | {"good": "x", "fine": link("good")}, UserLog="log", Out="out")
    assert refused == sorted(members)
    assert place.landed() == {"good": "x", "fine": link("good"), "out": ""}


def test_the_program_is_protected_under_any_name(place):
    (place.home / "alias").symlink_to("run.sh")
    assert place.deliver({"run.sh": "x"}, Cmd=f"{place.home}/alias") == ["run.sh"]
    assert place.landed() == {"alias": link("run.sh")}


@pytest.mark.parametrize(
    "attributes", [{"TransferOutput": "d/"}, {"TransferOutput": "d", "TransferOutputRemaps": "d = e"}]
)
def test_a_link_is_judged_from_where_it_lands(place, attributes):
    assert place.deliver({"d": FOLDER, "d/x": "x", "d/l": link("../d/x")}, **attributes) == ["d/l"]
    assert list(place.landed().values()) == ["x"]


def test_nothing_is_written_through_a_link(place):
    (place.home / "d").mkdir()
    (place.home / "d/mine").symlink_to(place.outside)
    (place.home / "d/file").symlink_to(place.outside / "secret")
    members = {"d": FOLDER, "d/theirs": link("../../outside"), "d/theirs/secret": "x", "d/mine/secret": "x"}
    refused = place.deliver(members | {"d/file": "x"}, TransferOutput="d")
    assert refused == ["d/mine/secret", "d/theirs", "d/theirs/secret"]
    assert place.landed() == {"d/mine": link(str(place.outside)), "d/file": "x"}


def test_a_link_cannot_climb_from_another_link(place):
    members = {"d": FOLDER, "d/s": FOLDER, "d/s/top": link(".."), "d/s/x": "x", "d/s/l": link("top/../x")}
    assert place.deliver(members, TransferOutput="d") == ["d/s/l"]


def test_only_plain_files_with_harmless_modes(place):
    members = {
        "a": "x",
        "twin": (tarfile.LNKTYPE, "a"),
        "stolen": (tarfile.LNKTYPE, f"{place.outside}/secret"),
    }
    place.deliver(members | {"pipe": (tarfile.FIFOTYPE, ""), "disk": (tarfile.BLKTYPE, "")}, ["b"], 0o7777)
    assert place.landed() == {"a": "x", "twin": "x", "b": "large"}
    assert {(place.home / name).stat().st_mode & 0o7777 for name in "ab"} == {0o775}


def test_only_what_was_declared_lands(place):
    assert place.deliver({"a": "x", "b": "x", "ab": "x"}, TransferOutput="a") == ["ab", "b"]
    assert place.landed() == {"a": "x"}


@pytest.mark.parametrize(
    ("members", "attributes", "phrase"),
    [
        ({}, {"TransferOutput": "a, b"}, "did not make its output b"),
        ({"taken": "x"}, {}, "taken"),
        ({"b": "x"}, {"TransferOutputRemaps": "a = new/a; b = run.sh/b"}, "run.sh"),
        ({"b": "x"}, {"TransferOutputRemaps": "b = a"}, "a and b"),
        ({"b": "x"}, {"TransferOutputRemaps": "b = c; a = c/deep/er/a"}, "not a file"),
        ({"b" * 300: "x"}, {}, "too long"),
    ],
)
def test_all_or_none(place, members, attributes, phrase):
    (place.home / "taken").mkdir()
    with pytest.raises(StageOutError, match=phrase):
        place.deliver({"a": "x"} | members, Out="out", **attributes)
    assert sorted(os.listdir(place.home)) == ["job.sub", "run.sh", "taken"]


def test_too_many_files(place, monkeypatch):
    monkeypatch.setattr("gridmanager.sandbox.delivery.MAX_FILES", 2)
    with pytest.raises(StageOutError, match="more than 2 files"):
        place.deliver(dict.fromkeys("abc", "x"))


@pytest.mark.parametrize("declared", [None, ".", "d", "d/", "d/, e/"])
def test_random_deliveries_stay_inside(tmp_path, declared):
    choose = random.Random(str(declared))
    parts = ["d", "d", "e", "a", "a", "..", ".", ".dot", "run.sh", "outside"]

    def path():
        return "/".join(choose.choices(parts, k=choose.randint(1, 3)))

    landed = 0
    for number in range(60):
        place = Destination(tmp_path / str(number))
        members = {path(): choose.choice(["x", FOLDER, link(path())]) for _ in range(12)}
        try:
            place.deliver(members, strict=False, **({"TransferOutput": declared} if declared else {}))
        except StageOutError:
            assert place.landed() == {}
        for name in place.landed():
            landed += 1
            assert not name.startswith(".")
            assert (place.home / name).resolve(strict=True).is_relative_to(place.home.resolve())
    assert landed > 10
