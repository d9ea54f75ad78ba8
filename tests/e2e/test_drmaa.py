"""DRMAA sessions on this computer's pool, and the same program on Grid Engine's own library."""

import importlib.util
import json
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from gridmanager import drmaa
from gridmanager.drmaa import JobControlAction, JobState, JobTemplate
from tests.researcher import until

PROGRAM = Path(__file__).with_name("drmaa_program.py")
LIBRARY = Path("/usr/lib/gridengine-drmaa/lib/libdrmaa.so.1.0")
SEEN = {
    "before": "NoActiveSessionException",
    "version": "1.0",
    "second session": "AlreadyActiveSessionException",
    "held": "user_on_hold",
    "no wait": "ExitTimeoutException",
    "short synchronize": "ExitTimeoutException",
    "resume": "ResumeInconsistentStateException",
    "later": ["queued_active", "user_on_hold", "queued_active"],
    "states": ["done", "failed", "failed", "done", "failed", "failed"],
    "endings": [3, "SIGALRM", "aborted", 0, "aborted", "aborted"],
    "reaped": "InvalidJobException",
    "unknown": "InvalidJobException",
    "any": [1, 2],
    "usage": True,
    "none left": "InvalidJobException",
    "files": {
        "in": "fed\n",
        "out": "fed\n[two words][$(Cluster)][$$(Name)][it's][7][$(HOME) $$(Arch)]",
        "err": "FOLDER\n",
        **dict.fromkeys(("part.2", "part.5", "part.8"), "out\nerr\n"),
    },
    "after": "NoActiveSessionException",
}
ONLY_GRID_ENGINE = {
    "later": ["system_on_hold", "user_system_on_hold", "system_on_hold"],
    "states": ["done", "done", "failed", "done", "failed", "failed"],
    "endings": [3, "SIGALRM", "aborted", 0, "code 24", "code 24"],
}


def run_here(grid, name):
    (folder := grid.folder / name).mkdir()
    command = [sys.executable, PROGRAM, "gridmanager.drmaa", folder]
    return json.loads(subprocess.run(command, env=grid.env, stdout=subprocess.PIPE, check=True).stdout)


@pytest.fixture
def session(module_grid, monkeypatch):
    module_grid.client.status()
    for name in ("GRID_HOME", "HOME"):
        monkeypatch.setenv(name, module_grid.env[name])
    monkeypatch.chdir(module_grid.folder)
    with drmaa.Session() as session:
        yield session


def shell(script, **attributes):
    return JobTemplate(remoteCommand="sh", args=["-c", script], **attributes)


def test_a_program_written_for_any_drmaa_library(module_grid):
    assert run_here(module_grid, "program")["seen"] == SEEN


@pytest.mark.soak
def test_grid_engines_library_agrees(module_grid, sge):
    package = importlib.util.find_spec("drmaa")
    if not (package and LIBRARY.exists()):
        pytest.skip("it needs PyPI's drmaa and Debian's gridengine-drmaa1.0")
    # The test account may not be able to read the checkout, or to run its Python.
    room = sge.batch.folder / "drmaa-comparison"
    shutil.copytree(Path(package.origin).parent, room / "drmaa")
    shutil.copy(PROGRAM, room)
    (folder := room / "work").mkdir()
    folder.chmod(0o777)
    # Debian's build uses jemalloc, which cannot be loaded once a program has started.
    variables = f"DRMAA_LIBRARY_PATH={LIBRARY}", "LD_PRELOAD=libjemalloc.so.2"
    command = [*variables, "python3", room / PROGRAM.name, "drmaa", folder]
    theirs = json.loads(sge.batch.run("env", *command, user=True).stdout)
    assert theirs["interface"].items() <= run_here(module_grid, "compared")["interface"].items()
    assert theirs["seen"] == SEEN | ONLY_GRID_ENGINE


def test_a_session_says_that_it_does_not_use_a_remote_manager(session, module_grid, monkeypatch):
    session.exit()
    monkeypatch.setenv("GRID_URL", "not a manager")
    with pytest.warns(UserWarning, match="not the one at GRID_URL"):
        session.initialize()
    assert module_grid.job(session.wait(session.runJob(shell("exit 4"))).jobId)["ExitCode"] == 4


def test_threads_share_the_ends_and_each_is_given_once(session):
    def work(number):
        own = session.runJob(shell(f"exit {number}"))
        return own, session.wait(session.JOB_IDS_SESSION_ANY)

    with ThreadPoolExecutor(4) as threads:
        done = list(threads.map(work, range(4)))
    assert {info.jobId: info.exitStatus for _, info in done} == {id: n for n, (id, _) in enumerate(done)}


def test_placeholders_transfers_and_native_commands(session, module_grid):
    home = Path(module_grid.env["HOME"])
    (home / "run4").mkdir()
    module_grid.write("fed", "from here\n")
    module_grid.write("extra4", "sent\n")
    template = shell(
        f"cat - extra4; echo $DRMAA_INDEX {JobTemplate.PARAMETRIC_INDEX}; pwd >&2",
        jobName="my job",
        workingDirectory=f"{JobTemplate.HOME_DIRECTORY}/run{JobTemplate.PARAMETRIC_INDEX}",
        inputPath=":fed",
        outputPath=":./",
        errorPath=f":{JobTemplate.HOME_DIRECTORY}/errors",
        transferFiles="io",
        nativeSpecification="request_memory=64MB transfer_input_files=extra$(Index)",
    )
    (id,) = session.runBulkJobs(template, 4, 4, 1)
    assert session.wait(id).hasExited
    assert module_grid.read(f"my job.o{id}") == "from here\nsent\n4 4\n"
    assert (home / "errors").read_text() == f"{home}/run4\n"
    assert module_grid.job(id)["RequestMemory"] == 64


def test_limits_in_time_and_stopping_a_running_job(session, module_grid):
    def stamp(seconds):
        return time.strftime("%Y/%m/%d %H:%M:%S +00:00", time.gmtime(seconds))

    start = int(time.time()) + 2
    deferred = session.runJob(shell("true", startTime=stamp(start)))
    overdue = session.runJob(shell("true", deadlineTime=stamp(start), jobSubmissionState="drmaa_hold"))
    assert float(session.wait(deferred).resourceUsage["start_time"]) >= start
    assert session.wait(overdue).wasAborted

    slow = session.wait(session.runJob(shell("sleep 600", hardWallclockTimeLimit=1)))
    assert (slow.hasExited, slow.hasSignal, slow.wasAborted) == (False, True, False)
    assert "time limit" in slow.resourceUsage["reason"]
    assert module_grid.job(slow.jobId)["JobStatus"] == 3

    running = session.runJob(shell("sleep 600"))
    until(lambda: session.jobStatus(running) == JobState.RUNNING)
    for action, error in (
        (JobControlAction.HOLD, drmaa.HoldInconsistentStateException),
        (JobControlAction.RELEASE, drmaa.ReleaseInconsistentStateException),
        (JobControlAction.SUSPEND, drmaa.SuspendInconsistentStateException),
    ):
        with pytest.raises(error):
            session.control(running, action)
    session.control(session.JOB_IDS_SESSION_ALL, JobControlAction.TERMINATE)
    assert session.wait(running).terminatedSignal == "SIGKILL"


def test_jobs_outlive_the_session_and_the_manager(session, module_grid):
    id = session.runJob(shell("exit 5", jobSubmissionState="drmaa_hold"))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(session.wait, id)
        session.exit()
        assert isinstance(waiting.exception(), drmaa.NoActiveSessionException)
    with pytest.raises(drmaa.InvalidContactStringException, match="no site 'nowhere'"):
        session.initialize("nowhere")
    session.initialize("local")
    assert drmaa.Session.contact == "local"
    session.control(session.JOB_IDS_SESSION_ALL, JobControlAction.TERMINATE)
    assert session.jobStatus(id) == JobState.USER_ON_HOLD
    with pytest.raises(drmaa.ExitTimeoutException):
        session.wait(id, 0.05)
    module_grid.kill_manager()
    session.control(id, JobControlAction.RELEASE)
    assert session.wait(id).exitStatus == 5
    with pytest.raises(drmaa.DeniedByDrmException, match="nativeSpecification: request_memory: 'lots of'"):
        session.runJob(shell("true", nativeSpecification="'request_memory=lots of'"))
