"""A job that misses what its project left out is told so. The errors are real programs'."""

import subprocess
import sys

import pytest

FILES = {
    ".gridignore": "data/\nmy file\nconf.py\n",
    "data/a.csv": "",
    "my file": "",
    "conf.py": "",
    "src/x": "",
}


def hint(place, script, **attributes):
    place.write(FILES | {".venv/pyvenv.cfg": "", ".venv/bin/activate": "", ".venv/bin/tool": ""})
    place.write({".venv/lib/python3.12/site-packages/numpy/x": ""})
    (work := place.root / "run.1/work").mkdir(parents=True)
    errors = subprocess.run(script, shell=True, cwd=work, capture_output=True, text=True).stderr
    job = place.submit(ProjectDir=str(place.home), **attributes)
    return place.deliver({"/stderr": errors}, job=job).hint


@pytest.mark.parametrize(
    ("script", "told"),
    [
        (
            "cat data/a.csv",
            "data/a.csv, and data was left out of its project (in .gridignore); to send it, add",
        ),
        ("cat 'my file'", "`transfer_input_files = my file`"),
        ("cat $PWD/data/a.csv", "`transfer_input_files = data/a.csv`"),
        (f"{sys.executable} -Sc 'open(\"./data/a.csv\")'", "`transfer_input_files = data/a.csv`"),
        (f"{sys.executable} -Sc 'import conf'", "`transfer_input_files = conf.py`"),
        (f"{sys.executable} -Sc 'import numpy'", "name what the job needs with `software`"),
        ("tool", "it looked for .venv/bin/tool"),
        (". .venv/bin/activate", "and .venv was left out of its project (installed software)"),
    ],
)
def test_the_file_is_named(place, script, told):
    assert told in hint(place, script)


def test_the_mend_starts_at_initialdir(place):
    assert "= ../data/a.csv`" in hint(place, "cat ../data/a.csv", Iwd=f"{place.home}/src")


@pytest.mark.parametrize(
    "script", ["cat data/b.csv", "cat src/x", "echo data/a.csv >&2", "cat ../outside/secret"]
)
def test_another_failure_gets_no_hint(place, script):
    assert hint(place, script) == ""


def test_a_file_that_was_added_back_is_not_blamed(place):
    assert hint(place, "cat data/a.csv", TransferInput="data/a.csv") == ""


@pytest.mark.parametrize(("start", "is_told"), [("data", True), ("\x7fELF", False)])
def test_a_refused_write_is_told_from_a_program_with_no_x_bit(place, start, is_told):
    place.write({"large": start + "x" * (1 << 20)})
    assert ("share it read-only" in hint(place, "touch large; ./large")) == is_told
