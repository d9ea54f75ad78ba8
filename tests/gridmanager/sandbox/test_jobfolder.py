"""A job's Chirp calls on its folder, as a node that lies could send them."""

import os

import pytest

from gridmanager.sandbox import jobfolder, replaced
from gridmanager.sandbox.jobfolder import JobFolder

READS = ["open r 0", "pread 9 0", "stat", "statfs", "access 4", "getdir", "getlongdir"]
WRITES = ["open wct 420", "open rt 0", "pwrite 1 0", "append 1 0", "truncate 0", "chmod 511", "utime 0 0"]
ON_NAMES = ["unlink", "rmall", "rmdir", "mkdir 511", "rename moved"]


@pytest.fixture
def call(place):
    folder = JobFolder(place.submit(), place.store)

    def call(request, path, data=b"x"):
        verb, *words = request.split()
        return folder.perform(verb, str(path), *words, data=data * (verb in ("pwrite", "append")))

    return call


@pytest.mark.parametrize("request_", [*READS, *WRITES, *ON_NAMES, "lstat", "readlink 99"])
def test_no_path_leads_outside(place, call, request_):
    (place.home / "folder").symlink_to(place.outside)
    (place.home / "file").symlink_to(place.outside / "secret")
    paths = ["..", "../outside/secret", place.outside / "secret", "folder/secret", "folder/new", "folder/.."]
    for path in [*paths, f"{place.home}-too/x", ".ssh/id", *["file"] * (request_ in READS + WRITES)]:
        with pytest.raises(PermissionError):
            call(request_, path)
    assert set(place.landed()) == {"folder", "file"}


@pytest.mark.parametrize("swapped", ["in", "in/secret"])
@pytest.mark.parametrize("request_", ["pread 9 0", "open wt 0", "append 1 0", "chmod 511"])
def test_a_link_that_is_swapped_in_after_the_check_leads_nowhere(place, call, monkeypatch, swapped, request_):
    place.write({"in/secret": "mine"})
    opening = jobfolder._open

    def swap_and_open(*arguments):
        if not (path := place.home / swapped).is_symlink():
            path.rename(place.home / "aside")
            path.symlink_to(place.outside / swapped[3:])
        return opening(*arguments)

    monkeypatch.setattr(jobfolder, "_open", swap_and_open)
    with pytest.raises(OSError, match=r"symbolic links|Not a directory"):
        call(request_, "in/secret")
    place.landed()


def test_it_makes_no_link_and_changes_nothing_that_is_run_or_has_another_name(place, call):
    place.write({"a": "mine", "sub/.git/config": "mine"})
    os.link(place.outside / "secret", place.home / "twin")
    os.mkfifo(place.home / "pipe")
    refused = [("symlink b", "a"), ("link b", "a"), ("chown 0 0", "a"), ("pread 1 0", "pipe"), ("rmall", ".")]
    refused += [(f"rename {to}", "a") for to in ("run.sh", "../b", "sub/.git/b")] + [("rmall", "sub")]
    refused += [(each, path) for each in WRITES + ON_NAMES for path in ("run.sh", "job.sub", ".envrc")]
    for request, path in [*refused, *((each, "twin") for each in WRITES)]:
        with pytest.raises(PermissionError):
            call(request, path)
    with pytest.raises(IsADirectoryError):
        call("rename other", "sub")
    (place.home / "pipe").unlink()
    assert place.landed() == {"a": "mine", "sub/.git/config": "mine", "twin": "secret"}


@pytest.mark.parametrize("largest_copy", [1, 100])
def test_what_the_user_wrote_is_kept_and_the_jobs_own_drafts_are_not(place, call, monkeypatch, largest_copy):
    monkeypatch.setattr(replaced, "_LARGEST_COPY", largest_copy)
    names = ["emptied", "gone/deep/file", "patched", "renamed-over"]
    place.write({name: name for name in [*names, "log"]})
    (place.home / "near").symlink_to("patched")
    (place.home / "gone/link").symlink_to(place.outside)
    for text in (b"one", b"two"):
        for name in ("emptied", "draft"):
            call(f"open wct {0o6777}", name)
            call("pwrite 3 0", name, text)
        call("rename renamed-over", "draft")
        call("pwrite 3 0", place.home / "near", text)
        call("append 3 0", "log", text)
    call("rmall", "gone")
    (place.home / "near").unlink()
    assert place.landed() == {
        "emptied": "two",
        "renamed-over": "two",
        "patched": "twoched",
        "log": "logonetwo",
    }
    assert (place.home / "renamed-over").stat().st_mode & 0o7002 == 0
    assert place.recoverable() == sorted(
        [*((name, name) for name in names), ("gone/link", str(place.outside))]
    )
    place.write({"emptied": "edited meanwhile"})
    call("truncate 0", "emptied")
    assert ("emptied", "edited meanwhile") in place.recoverable()
