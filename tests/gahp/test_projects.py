"""What a project holds and leaves out. git is the reference for the patterns."""

import os
import subprocess

import pytest

from gahp import projects
from gahp.exclusions import Exclusion
from gahp.projects import Project, TooLarge, exclusion_of, project_source
from gahp.store import Store

KEY = "-----BEGIN OPENSSH " + "PRIVATE KEY-----\n" + "b3BlbnNzaC1rZXk" * 5


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def sent(folder):
    return {member.name[1:] for member in Project(str(folder)).members if member.size is not None}


def test_what_is_left_out_and_why(tmp_path):
    top = tmp_path / "project"
    kept = {
        ".gitignore": "*.csv\n",
        "a.csv": "",
        "model.key": "*KEYWORD\n" * 20,
        ".env.example": "",
        "env/x": "",
    }
    kept |= {"slurm-notes.out": "", "unfinished/draft.tex": "", "keys.py": KEY}
    left = {
        Exclusion.SECRET: {".env": "", "a/.env.prod": "", "deploy": KEY, "a/b.pem": KEY, ".ssh/config": ""},
        Exclusion.ENVIRONMENT: {"py/pyvenv.cfg": "", "tools/conda-meta/history": "", "node_modules/x": ""},
        Exclusion.VERSION_CONTROL: {".git/HEAD": ""},
        Exclusion.STATE: {"grid/manager.lock": ""},
        Exclusion.EARLIER_RUN: {"slurm-12.out": "", "a/slurm-12_3.out": "", "unfinished/4.0-2/x": ""},
    }
    make(top, kept | {"a/__pycache__/x.pyc": "", ".grid-landing-1/x": ""})
    make(tmp_path, {"data/x": "", "data/.env": "", ".aws/config": ""})
    links = {"dangling": "absent", "loop": "loop", "up": "..", "a/top": "..", "conf": "../.aws/config"}
    for files in left.values():
        make(top, files)
    for name, target in (links | {"data": "../data"}).items():
        (top / name).symlink_to(target)
    os.mkfifo(top / "pipe")

    assert sent(top) == {*kept, "data/x"}
    reasons = {name: reason for reason, files in left.items() for name in files} | {"pipe": Exclusion.SPECIAL}
    reasons |= dict.fromkeys(links, Exclusion.BAD_LINK) | dict.fromkeys(
        ("conf", "data/.env"), Exclusion.SECRET
    )
    found = {name: exclusion_of(str(top), name) for name in reasons}
    assert {name: reason for name, (_, reason) in found.items()} == reasons
    assert dict(found.values()) == Project(str(top)).left_out


def test_patterns_mean_what_they_do_to_git(tmp_path):
    rules = {
        "": "*.log\n!keep.log\n/top\nbuild/\n!build/x\n**/deep/*.d\n\\#a\nsp \n# c\n",
        "sub/": "!*.log\n/x\n",
    }
    names = [
        "a.log",
        "keep.log",
        "top",
        "build/x",
        "b/build",
        "deep/a.d",
        "deep/e/a.d",
        "#a",
        "sp",
        "x",
        "é.log",
    ]
    make(tmp_path, {folder + name: "" for folder in ("", "sub/", "other/") for name in names})
    make(tmp_path, {f"{folder}.gridignore": text for folder, text in rules.items()})
    subprocess.run(["git", "init", "-q", tmp_path], check=True)
    command = ["git", "ls-files", "-z", "--others", "--exclude-per-directory=.gridignore"]
    listed = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True).stdout
    assert sent(tmp_path) == set(listed.split("\0")[:-1])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_from_windows(tmp_path, encoding):
    make(tmp_path, {".gridignore": "a\r\nb\r\n".encode(encoding), "a": "", "b": "", "c": ""})
    assert sent(tmp_path) == {".gridignore", "c"}


def test_a_pattern_brings_back_old_logs_and_no_secret(tmp_path):
    make(tmp_path, {".gridignore": "!*\n", "slurm-1.out": "", ".env": ""})
    assert sent(tmp_path) == {".gridignore", "slurm-1.out"}


def test_the_count_is_given_up_and_names_the_largest_part(tmp_path, monkeypatch):
    monkeypatch.setattr(projects, "MOST_FILES", 20)
    make(
        tmp_path,
        {f"{folder}/{n}": "" for folder, count in (("a", 3), ("b", 6), ("z", 99)) for n in range(count)},
    )
    with pytest.raises(TooLarge) as caught:
        Project(str(tmp_path))
    assert [(part.name, part.files) for part in caught.value.parts] == [("z", 10), ("b", 7), ("a", 4)]


def test_a_file_that_goes_while_the_snapshot_is_taken_is_left_out(tmp_path):
    make(tmp_path / "project", {"a": "", "b": ""})
    members = projects.members_of(source := project_source(f"{tmp_path}/project"))
    (tmp_path / "project/a").unlink()
    with Store(tmp_path / "store").writing() as writer:
        assert [member.name for member in writer.record(source, only=members)] == ["", "/b"]
