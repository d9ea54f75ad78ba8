"""The envelope, run by the real `sh` as a gateway would run it; and what a false record can do."""

import shutil
import signal
import subprocess
import sys
import tarfile

import pytest

from backends.errors import NotSubmitted
from backends.gateways.envelope import ExitRecord, pack
from glidein.status import Cause
from tests.researcher import until


def launch(script, **changes):
    usual = {"tag": "t1", "program": "/bin/sh", "program_is_input": False, "argv": ["-c", script], "env": {}}
    usual |= dict.fromkeys(("directory", "stdin", "outputs", "restart_code", "setup", "image"))
    return usual | {"stdout": True, "stderr": True, "inputs": [], "request": {}} | changes


def run(folder):
    done = subprocess.run(["./envelope.sh"], cwd=folder, env={}, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr, ExitRecord.read(folder / "record").outcome(None)


def test_a_requeue_in_the_same_folder_counts_and_a_repeat_does_nothing(tmp_path):
    pack(
        launch(f"echo out; echo err >&2; mkdir {tmp_path}/once 2>&- && exec sleep 600; echo >new; exit 7"),
        tmp_path,
    )
    with subprocess.Popen(["./envelope.sh"], cwd=tmp_path, stdout=subprocess.DEVNULL) as first:
        until((tmp_path / "once").exists)
        first.send_signal(signal.SIGTERM)
    record = ExitRecord.read(tmp_path / "record")
    assert record.outcome(None) == (Cause.LOST, "it was stopped by SIGTERM")
    assert record.outcome((Cause.EVICTED, "")) == (Cause.EVICTED, "")

    out, err, result = run(tmp_path)
    assert (out, err, result["exit_code"]) == ("out\n", "err\n", 7)
    assert ExitRecord.read(tmp_path / "record").state_file.runs == 2
    assert run(tmp_path) == ("", "", result)
    with tarfile.open(tmp_path / "pack.tar") as outputs:
        assert outputs.getnames() == ["./new"]


def test_a_job_wrapper_runs_the_program_or_says_why_not(tmp_path):
    pack(launch("echo $A", wrapper=["env", "A=it's set"]), tmp_path)
    assert run(tmp_path)[0] == "it's set\n"
    (other := tmp_path / "other").mkdir()
    pack(launch("", wrapper=["sh", "-c", 'echo not today >"$_CONDOR_WRAPPER_ERROR_FILE"']), other)
    assert run(other)[2] == (Cause.CANNOT_RUN, "the job wrapper sh failed: not today")


def test_faults_are_not_results(tmp_path):
    with pytest.raises(NotSubmitted, match="absent: No such file"):
        pack(launch("", inputs=[{"source": str(tmp_path / "absent"), "name": "a"}]), tmp_path)
    pack(launch("", setup="echo no such module >&2; false"), tmp_path)
    shutil.copytree(tmp_path, damaged := tmp_path / "damaged")
    cause, detail = run(tmp_path)[2]
    assert cause is Cause.CANNOT_RUN and "no such module" in detail
    (damaged / "inputs.tar").write_bytes((damaged / "inputs.tar").read_bytes()[:3000])
    assert run(damaged)[2][0] is Cause.NODE_FAULT


@pytest.mark.parametrize(
    ("text", "known", "cause"),
    [
        (b"", None, Cause.LOST),
        (b"\xff\x1b[2J" * 500_000, None, Cause.LOST),
        (b"done,exit=nan,pack=0\n", None, Cause.LOST),
        (b"done,exit=0,sizes=\n", None, Cause.DISK_LIMIT),
        (b"claim,interrupted=TERM,overtime=1\n", (Cause.CANCELLED, ""), Cause.TIME_LIMIT),
        (b"done,signal=9,pack=0\n", (Cause.MEMORY_LIMIT, ""), Cause.MEMORY_LIMIT),
    ],
    ids=lambda value: repr(value)[:24],
)
def test_records_that_give_no_result(tmp_path, text, known, cause):
    (tmp_path / "record").write_bytes(text)
    assert ExitRecord.read(tmp_path / "record").outcome(known)[0] is cause


def test_the_schedds_client_can_write_only_in_its_folder(tmp_path):
    (tmp_path / "own").mkdir()
    (tmp_path / "precious").write_text("kept")
    script = """
import os, sys
from backends.gateways.confinement import confine
confine("own") or sys.exit(77)
open("own/output", "w").write("fine")
for act in ("open('precious', 'w')", "open('own/../new', 'x')", "os.remove('precious')"):
    try:
        eval(act)
    except PermissionError:
        print("refused")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    if done.returncode == 77:
        assert sorted(path.name for path in tmp_path.rglob("*")) == ["own", "precious"]
        return  # this kernel has no Landlock, which is all that `confine` had to say
    assert done.stdout.split() == ["refused"] * 3, done.stderr
    assert ((tmp_path / "precious").read_text(), (tmp_path / "own/output").read_text()) == ("kept", "fine")
