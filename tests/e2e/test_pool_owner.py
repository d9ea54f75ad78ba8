"""An owner's policy on a real invited startd. A stand-in for `xprintidle` plays the owner."""

import contextlib
import os
import time

import psutil

from tests.e2e.pool_members import await_file, configure_pool, desktop, finish, states, story
from tests.patience import slack
from tests.processes import Pid
from tests.researcher import until
from tests.testbeds.machine import write_file

AT_LAB = 'requirements = TARGET.Site == "lab"\n'


@contextlib.contextmanager
def lab(grid, policy, **options):
    configure_pool(grid)
    grid.write("desktop.policy", policy)
    grid("glidein", "invite", "lab", "--policy", "desktop.policy", "--cpus", 1)
    assert (grid.folder / "lab.pyz").stat().st_mode & 0o077 == 0
    with desktop(grid, "lab.pyz", **options) as startd:
        until(grid.client.slots)
        yield startd


def test_jobs_give_way_to_the_person_at_the_keyboard(grid):
    def idle_for(seconds):
        write_file(grid.folder / "xprintidle", f"#!/bin/sh\necho {seconds * 1000}\n", 0o755)

    def slot(constraint):
        return until(lambda: grid.client.slots(constraint), what=constraint)[0]

    def stopped():
        return [pid.process().status() == psutil.STATUS_STOPPED for pid in pids]

    policy = """
        Away = KeyboardIdle > 15 * $(MINUTE)
        START = $(Away) && NonCondorLoadAvg < 1000
        SUSPEND = KeyboardIdle < 5 * $(MINUTE)
        CONTINUE = $(Away)
        PREEMPT = Activity == "Suspended" && KeyboardIdle < 150
        KILL = KeyboardIdle < 50
    """
    idle_for(200)
    # Its own mount namespace hides the terminals of whoever runs the tests.
    grid.write("dev/null", "")
    only_null = 'mount --bind /dev/null dev/null && mount --rbind dev /dev && exec "$@"'
    hide = ["unshare", "-rm", "sh", "-c", only_null, "sh"]
    with lab(grid, policy, prefix=hide, DISPLAY=":stand-in", PATH=f"{grid.folder}:{os.environ['PATH']}"):
        script = f"""
            trap 'echo asked >{grid.folder}/asked' TERM
            child=$(trap '' TERM; setsid sleep 600 >/dev/null & echo $!)
            (trap '' TERM; exec sleep 600) &
            echo $$ $! $child >{grid.folder}/pids
            while :; do wait; done
        """
        cluster = grid.submit(script, AT_LAB)
        ad = slot('State == "Owner" && KeyboardIdle == 200')
        assert (ad["CondorLoadAvg"], ad["NonCondorLoadAvg"]) == (0, ad["LoadAvg"])
        assert states(grid) == ["idle"]
        idle_for(1000)
        pids = list(map(Pid, await_file(grid.folder / "pids").split()))
        idle_for(200)
        slot('Activity == "Suspended"')
        until(lambda: all(stopped()))
        idle_for(1000)
        until(lambda: not any(stopped()))
        idle_for(100)
        await_file(grid.folder / "asked")
        for seconds in (90, 80, 70, 60):  # longer than it would get with no KILL
            idle_for(seconds)
            slot(f"KeyboardIdle <= {seconds + 1}")
        assert not any(map(Pid.has_ended, pids))
        idle_for(10)
        until(lambda: all(map(Pid.has_ended, pids)) and states(grid) == ["idle"])
        assert "PREEMPT" in story(grid, f"{cluster}.0")


def test_rank_evicts_and_start_reads_the_job_on_python_39(grid, python39):
    policy = """
        START = TARGET.Project =!= "banned"
        RANK = TARGET.Project =?= "ours"
        Building = "Physics"
    """
    with lab(grid, policy, python=python39):
        banned = grid.submit("", AT_LAB + '+Project = "banned"')
        script = f"echo >>{grid.folder}/starts; [ -e {grid.folder}/ours ] || sleep 600"
        guest = grid.submit(script, AT_LAB)
        await_file(grid.folder / "starts")
        commands = AT_LAB + '+Project = "ours"\narguments = $$(Building) $$(PythonVersion)'
        ours = grid.submit(f"echo $@ >{grid.folder}/ours", commands)
        finish(grid, guest, ours)
        assert (grid.read("ours"), grid.read("starts")) == ("Physics 3.9\n", "\n\n")
        assert "RANK" in story(grid, f"{guest}.0")
        assert states(grid, banned) == ["idle"]


def test_a_short_lease_is_renewed_before_its_job_starts(grid):
    with lab(grid, "START = true"):
        joined, lease = time.time(), slack(10)
        until(lambda: time.time() > joined + lease)  # the last renewal is now older than the lease
        finish(grid, cluster := grid.submit("sleep 1.5", f"{AT_LAB}job_lease_duration = {lease}"))
        assert "lease" not in story(grid, f"{cluster}.0")


def test_a_patient_owner_cannot_keep_a_job_past_a_revocation(grid):
    with lab(grid, "PREEMPT = $(ActivityTimer) > 1\nKILL = false") as startd:
        script = f"trap 'echo $$ >{grid.folder}/asked' TERM; while :; do sleep 1; done"
        grid.submit(script, AT_LAB)
        pid = Pid(await_file(grid.folder / "asked"))
        grid("glidein", "stop", "lab")
        assert startd.wait(60) == 0
        assert pid.has_ended()
        until(lambda: states(grid) == ["idle"])
