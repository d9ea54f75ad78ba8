"""`project_dir` at the submit: its note and its refusals."""

import os

import pytest

from gridmanager.submit import SubmitError


def test_the_note_says_what_goes_and_what_is_left_out(describe, folder):
    (folder / ".gridignore").write_text("b\n")
    (folder / ".env").touch()
    description = describe("project_dir = .\nqueue 2")
    assert next(description.jobs(1))["ProjectDir"] == str(folder)
    left = "Left out: .env (secret); b (in .gridignore)"
    assert description.notes == [f"each job gets a copy of {folder}: 4 files, 32 B. {left}"]


def test_paths_through_a_link_are_still_in_the_project(describe, folder):
    (folder / "alias").symlink_to("b")
    ad = next(describe("project_dir = alias\ninitialdir = alias\nexecutable = alias/job.sh\nqueue").jobs(1))
    assert (ad["ProjectDir"], ad["Iwd"], ad["Cmd"]) == (f"{folder}/b", f"{folder}/b", f"{folder}/b/job.sh")


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("project_dir = absent", "absent': No such file or directory$"),
        (
            "project_dir = $ENV(HOME)",
            "it is your home folder, or holds it; give the project a folder of its own",
        ),
        ("project_dir = .\nremote_initialdir = /x", "keep one of them"),
        ("project_dir = .\nuniverse = local", "this job transfers no files"),
        ("project_dir = a\ntransfer_input_files = b/x.dat", "would both arrive as 'x.dat'"),
        ("project_dir = .\nscitokens_file = in.txt", "would be copied with the project"),
        ("open_mode = add", "write append or truncate"),
    ],
)
def test_refusals(describe, text, told):
    with pytest.raises(SubmitError, match=told):
        list(describe(f"{text}\nqueue").jobs(1))


def test_a_large_tree_is_refused_with_its_largest_parts(describe, folder):
    os.truncate(folder / "b/x.dat", 11 << 30)
    with pytest.raises(SubmitError, match=r"more than 10 GiB. Its largest parts are b \(3 files, 11.0 GiB\)"):
        list(describe("project_dir = .\nqueue").jobs(1))
