import pytest

from gridmanager.submit import Description


@pytest.fixture
def folder(tmp_path, tmp_path_factory, monkeypatch):
    """The current folder, with a program and some inputs. There is a site `north`."""
    for name in ("job.sh", "in.txt", "a/x.dat", "b/x.dat", "b/job.sh"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("#!/bin/sh\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GRID_HOME", str(home := tmp_path_factory.mktemp("home")))
    (home / "config.toml").write_text('[sites.north]\nhost = "north.invalid"\n')
    return tmp_path


@pytest.fixture
def describe(folder):
    """A description whose first line names the program, so that `text` starts on line 2."""

    def describe(text, *overrides, environ=None):
        text = f"executable = job.sh\n{text}"
        return Description.parse(text, source="job.sub", overrides=overrides, environ=environ)

    return describe
