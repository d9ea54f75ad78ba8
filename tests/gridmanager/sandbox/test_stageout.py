"""Deliveries as a faulty or hostile site could make them."""

import errno
import random
import tarfile

import pytest

from gridmanager.sandbox import delivery, outputwriter
from gridmanager.sandbox.destinations import RunOutcome
from gridmanager.sandbox.stageout import StageOutError
from tests.gridmanager.sandbox.deliveries import FOLDER, SubmitFolder, contents, link


@pytest.mark.parametrize("declared", [{}, {"TransferOutput": "."}, {"TransferOutput": "d/"}])
def test_no_name_leads_outside(place, declared):
    names = ["../outside/secret", f"{place.outside}/new", "d/../../escaped", "..", "//escaped"]
    report = place.deliver(dict.fromkeys(names, "x"), ["../big"], outcome=RunOutcome.FAILED, **declared)
    assert len(report.skipped) == 6
    assert place.landed() == {}


def test_what_would_be_run_or_obeyed_gets_its_other_name(place):
    place.write({".git/config": "mine", "env/pyvenv.cfg": "mine"})
    others = {
        ".bashrc": ".bashrc.job-1.0",
        ".git/hooks/pre-commit": ".git.job-1.0/hooks/pre-commit",
        "sub/.SSH/config": "sub/.SSH.job-1.0/config",
        "env/lib/a.pth": "env.job-1.0/lib/a.pth",
        "run.sh": "run.job-1.0.sh",
        "job.sub": "job.job-1.0.sub",
        "log": "log.job-1.0",
        "out": "out.job-1.0",
        ".hidden": ".hidden",
        "bin/tool": "bin/tool",
    }
    place.deliver(dict.fromkeys(others, "x"), UserLog="log", Out="out")
    mine = {".git/config": "mine", "env/pyvenv.cfg": "mine", "out": ""}
    assert place.landed() == dict.fromkeys(others.values(), "x") | mine


def test_no_setting_is_planted_in_the_users_home_or_the_managers(place, monkeypatch):
    monkeypatch.setenv("HOME", str(place.home))
    names = ["home/.config/a", "home/bin/ls", "state/config.toml", "home/project/.state"]
    written = place.deliver(dict.fromkeys(names, "x"), Iwd=str(place.root)).written
    assert [str(written[name].relative_to(place.root)) for name in names] == [
        "home/.config.job-1.0/a",
        "home/bin.job-1.0/ls",
        "state.job-1.0/config.toml",
        "home/project/.state",
    ]


def test_an_input_among_the_users_settings_is_not_changed(place):
    (settings := place.root / "state/.ssh").mkdir()
    (settings / "config").write_text("mine")
    place.deliver({".ssh/config": "x", ".ssh/rc": "x"}, TransferInput=str(settings))
    assert contents(settings) == {"config": "mine"}
    assert place.landed() == {".ssh.job-1.0/config": "x", ".ssh.job-1.0/rc": "x"}


def test_a_link_is_made_only_to_another_output(place):
    stray = {"up": link("../outside/secret"), "root": link("/etc"), "via": link("up"), "loop": link("loop")}
    stray |= {"program": link("job.sub"), "self": link(".")}
    sound = {"good": "x", "fine": link("good"), "chain": link("fine")}
    assert place.deliver(stray | sound | {".bashrc": "x", "dot": link(".bashrc")}).skipped == sorted(stray)
    assert place.landed() == sound | {".bashrc.job-1.0": "x", "dot": link(".bashrc.job-1.0")}


def test_the_program_is_protected_under_any_name(place):
    (place.home / "alias").symlink_to("run.sh")
    place.deliver({"run.sh": "x"}, Cmd=f"{place.home}/alias")
    assert place.landed() == {"alias": link("run.sh"), "run.job-1.0.sh": "x"}


def test_a_link_follows_its_target(place):
    place.deliver({"d": FOLDER, "d/x": "x", "d/l": link("../d/x")}, TransferOutput="d/")
    assert place.landed() == {"x": "x", "l": link("x")}


def test_nothing_is_written_through_a_link(place):
    (place.home / "d").mkdir()
    (place.home / "d/mine").symlink_to(place.outside)
    (place.home / "d/file").symlink_to(place.outside / "secret")
    members = {"d": FOLDER, "d/theirs": link("../../outside"), "d/theirs/secret": "x", "d/mine/secret": "x"}
    assert place.deliver(members | {"d/file": "x"}, TransferOutput="d").skipped == ["d/theirs"]
    made = dict.fromkeys(["d/file", "d/mine.job-1.0/secret", "d/theirs/secret"], "x")
    assert place.landed() == made | {"d/mine": link(str(place.outside))}
    assert place.recoverable() == [("d/file", str(place.outside / "secret"))]


def test_a_link_cannot_climb_from_another_link(place):
    members = {"d": FOLDER, "d/s": FOLDER, "d/s/top": link(".."), "d/s/x": "x", "d/s/l": link("top/../x")}
    assert place.deliver(members, TransferOutput="d").skipped == ["d/s/l"]


def test_only_plain_files_with_harmless_modes(place):
    members = {
        "a": "x",
        "twin": (tarfile.LNKTYPE, "a"),
        "stolen": (tarfile.LNKTYPE, f"{place.outside}/secret"),
    }
    place.deliver(members | {"pipe": (tarfile.FIFOTYPE, ""), "disk": (tarfile.BLKTYPE, "")}, ["b"], 0o7777)
    assert place.landed() == {"a": "x", "twin": "x", "b": "large"}
    statuses = [(place.home / name).stat() for name in ("a", "twin", "b")]
    assert {(status.st_mode & 0o7777, status.st_nlink) for status in statuses} == {(0o775, 1)}


def test_only_what_was_declared_lands(place):
    assert place.deliver({"a": "x", "b": "x", "ab": "x"}, TransferOutput="a").skipped == ["ab", "b"]
    assert place.landed() == {"a": "x"}


def test_nothing_lands_while_a_declared_output_is_missing(place):
    with pytest.raises(StageOutError, match="did not make its output b"):
        place.deliver({"a": "x"}, TransferOutput="a, b", Out="out")
    assert place.landed() == {}


@pytest.mark.parametrize(
    ("members", "remaps", "others"),
    [
        ({"taken": "y"}, "", ["taken.job-1.0"]),
        ({"b": "y"}, "b = run.sh/b", ["run.sh.job-1.0/b"]),
        ({"b": "y"}, "b = a", ["a.job-1.0"]),
        ({"b" * 300 + ".csv": "y"}, "", ["b" * 40 + "~*.job-1.0.csv"]),
        ({"b" * 300 + "/c": "y"}, "", ["b" * 40 + "~*.job-1.0/c"]),
        ({"/".join(["b" * 200] * 25): "y"}, "", ["b" * 40 + "~*.job-1.0"]),
    ],
)
def test_a_name_that_cannot_be_had_costs_nothing(place, members, remaps, others):
    (place.home / "taken").mkdir()
    report = place.deliver({"a": "x"} | members, TransferOutputRemaps=remaps)
    (other,) = (str(path.relative_to(place.home)) for path in place.home.glob(*others))
    assert place.landed() == {"a": "x", other: "y"}
    assert len(report.renamed) == 1


def test_a_place_that_cannot_be_written_costs_no_other_file(place, monkeypatch):
    """The refusal is injected, because root can write anywhere."""

    def write(item, draft, mode, write=outputwriter.write_draft):
        if draft.parent.name == "closed":
            raise PermissionError(errno.EACCES, "Permission denied", str(draft))
        write(item, draft, mode)

    monkeypatch.setattr(outputwriter, "write_draft", write)
    with pytest.raises(StageOutError, match="closed: Permission denied"):
        place.deliver({"a": "x", "b": "x"}, TransferOutputRemaps="a = closed/a")
    assert place.landed() == {"b": "x"}


def test_too_many_files(place, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_FILES", 2)
    with pytest.raises(StageOutError, match="more than 2 files"):
        place.deliver(dict.fromkeys("abc", "x"))


@pytest.mark.parametrize("declared", [None, ".", "d", "d/", "d/, e/"])
def test_random_deliveries_stay_inside(tmp_path, declared):
    choose = random.Random(str(declared))
    parts = ["d", "d", "e", "a", "a", "..", ".", ".ssh", "run.sh", "outside"]

    def path():
        return "/".join(choose.choices(parts, k=choose.randint(1, 3)))

    landed = 0
    for number in range(40):
        place = SubmitFolder(tmp_path / str(number))
        members = {path(): choose.choice(["x", FOLDER, link(path())]) for _ in range(12)}
        outcome = RunOutcome.FAILED if declared else RunOutcome.SUCCEEDED
        place.deliver(members, outcome=outcome, **({"TransferOutput": declared} if declared else {}))
        for name in place.landed():
            landed += 1
            assert ".ssh" not in name.split("/")
            assert (place.home / name).resolve(strict=True).is_relative_to(place.home.resolve())
    assert landed > 10
