import random

import pytest

from glidein.status import Cause
from gridmanager.jobs import events as e
from gridmanager.jobs import failures, policy
from gridmanager.jobs.job import ACTIVE, FINISHED, STOPPING, Cluster, Job, JobId, State
from gridmanager.jobs.lifecycle import TABLE, step

ASSIGN, QUEUED = e.Assign("north", "t"), e.Queued("t", batch_id="7")
RUNNING = e.Running("t", batch_id="7", runs=1)
HOLD, PAUSE = e.Hold("mine"), e.Hold("the guard's", e.HoldCode.SYSTEM_POLICY, gently=True)
RELEASE, REMOVE, RECALL = e.Release("go"), e.Remove("no more"), e.Recall("edited")


def finished(runs=1, **result):
    return e.Finished("t", batch_id="7", runs=runs, result=result or {"exit_code": 0})


def gone(cause, runs=0, **remains):
    return e.Gone("t", batch_id="7", runs=runs, cause=cause, **remains)


def after(*events, **attributes):
    """The job after these events, and the effects of the last."""
    job, effects = Job(JobId(1, 0), Cluster(1, attributes), State.IDLE, {}), []
    for event in events:
        job, effects = step(job, event, 100)
    return job, effects


def names(effects):
    return " ".join(x.kind if isinstance(x, e.Record) else type(x).__name__ for x in effects)


WAITS, RUNS = (ASSIGN, QUEUED), (ASSIGN, RUNNING)
ENDS = (*RUNS, finished())
MISSING = e.NotCollected("t", "no out.dat", missing="out.dat")
SAVED, UNSAVED = gone(Cause.REVOKED, 1, notes={}), gone(Cause.TIME_LIMIT, 1, unsaved="no room")

# fmt: off
STORIES = [
    ((ASSIGN,),                                 "submitting",   "Submit"),
    (WAITS,                                     "queued",       "queued"),
    ((*WAITS, RUNNING),                         "running",      "started"),
    (ENDS,                                      "collecting",   "Collect"),
    ((*ENDS, e.Collected("t")),                 "completed",    "exited Discard"),
    ((ASSIGN, finished(runs=2)),                "collecting",   "queued started evicted started Collect"),
    ((*RUNS, e.Queued("t", runs=1)),            "queued",       "evicted"),
    ((*RUNS, gone(Cause.EVICTED, 1)),           "idle",         "evicted Discard"),
    ((*WAITS, gone(Cause.BUSY)),                "idle",         "Discard"),
    ((*WAITS, gone(Cause.REFUSED)),             "held",         "held Discard"),
    ((*RUNS, gone(Cause.LOST, 1)),              "held",         "evicted held"),
    ((*RUNS, gone(Cause.LOST, 1), RELEASE),     "idle",         "released Discard"),
    ((*RUNS, gone(Cause.LOST, 1, notes={})),    "held",         "evicted held Discard"),
    ((*RUNS, gone(Cause.TIME_LIMIT, 1, resumes=True)), "idle",  "evicted Discard"),
    ((*RUNS, gone(Cause.EVICTED, 1, unsaved="no room")), "held", "evicted held"),
    ((*RUNS, UNSAVED),                          "held",         "evicted held"),
    ((*RUNS, HOLD, UNSAVED),                    "held",         "evicted"),
    ((*RUNS, UNSAVED, RELEASE),                 "vacating",     "released Cancel"),
    ((*RUNS, UNSAVED, RELEASE, gone(Cause.UNSENT)), "vacating", ""),
    ((*RUNS, UNSAVED, RELEASE, UNSAVED),        "held",         "held"),
    ((*RUNS, UNSAVED, RELEASE, SAVED),          "idle",         "Discard"),
    ((HOLD,),                                   "held",         "held"),
    ((*RUNS, HOLD),                             "holding",      "held Cancel"),
    ((*RUNS, HOLD, RUNNING),                    "holding",      ""),
    ((*RUNS, HOLD, gone(Cause.REVOKED, 1)),     "held",         "evicted Discard"),
    ((*RUNS, HOLD, RELEASE),                    "vacating",     "released"),
    ((*RUNS, HOLD, finished()),                 "held",         ""),
    ((*RUNS, HOLD, finished(), RELEASE),        "collecting",   "released Collect"),
    ((*RUNS, HOLD, RELEASE, finished()),        "collecting",   "Collect"),
    ((*ENDS, HOLD, e.Collected("t")),           "held",         ""),
    ((*RUNS, PAUSE),                            "running",      ""),
    ((*WAITS, PAUSE, PAUSE),                    "holding",      ""),
    ((*WAITS, PAUSE, RUNNING),                  "running",      "started released"),
    ((*WAITS, PAUSE, HOLD, RUNNING),            "holding",      "started"),
    ((*WAITS, RECALL),                          "vacating",     "recalled Cancel"),
    ((*WAITS, RECALL, gone(Cause.REVOKED)),     "idle",         "Discard"),
    ((*WAITS, RECALL, RUNNING),                 "running",      "started"),
    ((*WAITS, RECALL, gone(Cause.LOST, 1)),     "held",         "started evicted held"),
    ((*WAITS, RECALL, REMOVE, RUNNING),         "removing",     "started"),
    ((REMOVE,),                                 "removed",      "removed"),
    ((*RUNS, REMOVE),                           "removing",     "Cancel"),
    ((*RUNS, REMOVE, finished()),               "removed",      "removed Discard"),
    ((*RUNS, e.Forget("now")),                  "removed",      "removed Discard"),
    ((*ENDS, MISSING),                          "held",         "held"),
    ((*ENDS, MISSING, RELEASE),                 "collecting",   "released Collect"),
    ((*ENDS, MISSING, RELEASE, MISSING),        "idle",         "evicted Discard"),
    ((HOLD, REMOVE, e.Retry("again")),          "idle",         "retried"),
    ((*RUNS, e.Gone("u", cause=Cause.LOST)),    "running",      ""),
]
# fmt: on


@pytest.mark.parametrize(("events", "state", "effects"), STORIES)
def test_transition(events, state, effects):
    job, last = after(*events)
    assert (job.state, names(last)) == (state, effects)


@pytest.mark.parametrize(
    ("result", "attributes", "state"),
    [
        ({"exit_code": 3}, {}, "failed"),
        ({"signal": 9}, {}, "failed"),
        ({"exit_code": 3}, {"JobSuccessExitCode": 3}, "completed"),
        ({"exit_code": 3}, {"OnExitRemove": "/Expr(ExitCode == 0)/"}, "idle"),
        ({"exit_code": 3}, {"OnExitHold": "/Expr(ExitCode == 3)/"}, "held"),
    ],
)
def test_what_follows_an_exit(result, attributes, state):
    job, effects = after(*RUNS, finished(**result), e.Collected("t"), **attributes)
    assert job.state == state
    told = {
        "site": "north",
        "again": state in ("idle", "held"),
        "succeeded": policy.succeeded(job),
        "wall": 0,
    }
    assert effects[0].data == told | result


def test_software_comes_before_urls():
    both = {"SoftwareFile": "a", "TransferInput": "s3://a/b"}
    events = (ASSIGN, e.Provided("t", {"file": "a"}), e.Staged("t", []))
    assert [names(after(*events[:n], **both)[1]) for n in (1, 2, 3)] == ["Provide", "Stage", "Submit"]


def test_a_job_that_keeps_vanishing_is_held():
    round = (*WAITS, gone(Cause.VANISHED))
    assert after(*round * failures.MAX_FAULTS)[0].state == "idle"
    assert after(*round * (failures.MAX_FAULTS + 1))[0].state == "held"


@pytest.mark.parametrize("cause", Cause)
def test_every_hold_names_the_way_out(cause):
    job, _ = after(*WAITS, gone(cause))
    if job.state != "idle":
        commands = [command for command in job.text("HoldReason").split("`")[1::2] if command != "grid edit"]
        assert commands[-1] in ("grid release 1.0", "grid why 1.0")
        assert not any("=" in command for command in commands), "a blank to fill in"


def test_a_passing_hold_ends_by_itself_unless_the_user_holds_too():
    full = (*WAITS, gone(Cause.SITE_FAULT))
    assert policy.periodic(after(*full)[0], 100) is None
    assert isinstance(policy.periodic(after(*full)[0], 200), e.Release)
    assert policy.periodic(after(*full, HOLD)[0], 200) is None


@pytest.mark.parametrize("earlier", [(e.Hold("policy", e.HoldCode.POLICY),), (*RUNS, e.Hold("policy", 3))])
def test_periodic_release_does_not_undo_the_users_hold(earlier):
    stopped = gone(Cause.REVOKED, 1)
    assert policy.periodic(after(*earlier, stopped, PeriodicRelease=True)[0], 100)
    assert policy.periodic(after(*earlier, HOLD, stopped, PeriodicRelease=True)[0], 100) is None


def any_event(dice, job):
    attempt = job.attempt
    tag = attempt.tag if attempt and dice.random() < 0.9 else "old"
    seen = {"batch_id": dice.choice([None, "7", "8"]), "runs": (attempt.runs if attempt else 0)}
    seen["runs"] += dice.choice([0, 0, 1, 2])
    started = seen | {"runs": seen["runs"] or 1}
    routing = {"translate": ["a"], "finalize": ["b"], "changes": {}} if "Routed" in job.ad else None
    return dice.choice(
        [
            *[e.Assign("north", f"t{dice.random()}", routing=routing)] * 3,
            *([e.Translated(tag, {}), e.Finalized(tag, {})] if routing else []),
            *[HOLD, PAUSE, RELEASE, RELEASE, RECALL, e.Edit({"X": dice.random()}), e.Retry("again")],
            e.Unblock({"GridSnapshot": str(dice.random())}),
            dice.choice([REMOVE, e.Forget("now")]),
            e.Updated(tag, '{"updates": [[1, "Progress", "1"], [2, "", "a message"]]}'),
            e.Queued(tag, **seen),
            e.Running(tag, **started),
            e.Finished(
                tag, **started, result=dice.choice([{"exit_code": 0}, {"exit_code": 1}, {"signal": 9}])
            ),
            e.Gone(tag, **seen, cause=dice.choice(list(Cause))),
            e.Gone(tag, **started, cause=Cause.LOST, **dice.choice([{"notes": {}}, {"unsaved": "no room"}])),
            dice.choice([e.Collected(tag), e.Collected(tag), e.StagedOut(tag)]),
            e.Staged(tag, []) if "TransferInput" in job.ad else e.Collected(tag),
            *[e.Provided(tag, {"file": "a"})] * 3 * ("SoftwareFile" in job.ad),
            e.NotCollected(tag, "why", dice.choice(["", "out.dat"]), dice.random() < 0.5),
        ]
    )


def check(before, event, job, effects):
    state, attempt = job.state, job.attempt
    if state is not State.HELD:
        assert (attempt is None) == (state is State.IDLE or state in FINISHED)
        assert bool(attempt and attempt.result is not None) == (state is State.COLLECTING)
    if state not in (State.REMOVING, State.REMOVED):
        assert bool(job.text("HoldReason")) == (state in (State.HOLDING, State.HELD))
    assert not attempt or attempt.runs - attempt.ends in (0, 1)
    assert state not in ACTIVE or not attempt.gently

    def ordered(kind):
        return [x.attempt.tag for x in effects if isinstance(x, kind)]

    begun = [attempt.tag] if attempt and not before.attempt else []
    if "TransferInput" in job.ad:
        staged = before.attempt and attempt and before.attempt.staged is None and attempt.staged is not None
        assert (ordered(e.Stage), ordered(e.Submit)) == (begun, [attempt.tag] if staged else [])
    elif "SoftwareFile" in job.ad:
        provided = before.attempt and attempt and not before.attempt.software and attempt.software
        assert (ordered(e.Provide), ordered(e.Submit)) == (begun, [attempt.tag] if provided else [])
    elif "Routed" in job.ad:
        translated = before.attempt and attempt and before.attempt.routing["translate"]
        translated = translated and not attempt.routing["translate"]
        assert (ordered(e.Translate), ordered(e.Submit)) == (begun, [attempt.tag] if translated else [])
        exited = any(isinstance(x, e.Record) and x.kind == "exited" for x in effects)
        assert not exited or (isinstance(event, e.Finalized) and before.attempt.finalizing)
    else:
        assert (ordered(e.Stage), ordered(e.Submit)) == ([], begun)
    finalizing = bool(attempt and attempt.finalizing)
    landed = attempt and attempt.landed and not before.attempt.landed
    assert bool(ordered(e.Upload)) == bool(landed and not finalizing)
    assert ordered(e.Discard) == ([before.attempt.tag] if before.attempt and not attempt else [])
    assert ordered(e.Cancel) or state not in STOPPING or before.state in STOPPING
    collecting = state is State.COLLECTING and before.state is not State.COLLECTING
    assert bool(ordered(e.Collect)) == (collecting and not finalizing)
    assert bool(ordered(e.Finalize)) == (finalizing and (collecting or not before.attempt.finalizing))
    if ordered(e.Discard) and before.state in ACTIVE | STOPPING:
        assert isinstance(event, e.Gone | e.Finished | e.Forget), "an attempt that may run was let go"
    if isinstance(event, e.StatusEvent):
        assert step(job, event, 100) == (job, []), "news that is repeated changes nothing"


def test_no_sequence_of_events_breaks_an_invariant():
    taken = set()
    jobs = [{}, {"OnExitRemove": False}, {"OnExitHold": True}, {"TransferInput": "s3://a/b"}, {"Routed": 1}]
    jobs.append({"SoftwareFile": "a", "WantIOProxy": True})
    for seed in range(230):
        dice, kinds = random.Random(seed), []
        job, _ = after(**dice.choice(jobs))
        for _ in range(100):
            before, event = job, any_event(dice, job)
            job, effects = step(before, event, 100)
            check(before, event, job, effects)
            taken.add((before.state, type(event)))
            kinds += [x.kind for x in effects if isinstance(x, e.Record)]
        runs = " ".join(kind for kind in kinds if kind in ("started", "evicted", "exited", "removed"))
        assert "started started" not in runs
        assert "exited exited" not in runs
        assert job.number("NumJobStarts") == kinds.count("started")
    assert taken >= {row for row in TABLE if row[1] not in (e.Doubt, e.Found)}


def test_an_unknown_refusal_is_held_in_the_end_and_a_closed_queue_never():
    declines = [ASSIGN, e.Gone("t", cause=Cause.DECLINED, detail="no")] * failures.MAX_DECLINES
    assert after(*declines)[0].state is State.IDLE
    assert after(*declines, *declines[:2])[0].text("HoldReason").startswith("north refused the job: no.")
    assert after(*declines, *declines[:2], RELEASE, *declines)[0].state is State.IDLE
    assert after(*[ASSIGN, e.Gone("t", cause=Cause.CLOSED)] * 50)[0].state is State.IDLE


def test_no_sequence_of_events_makes_a_job_in_doubt_idle():
    taken = set()
    for seed in range(150):
        dice, (job, _) = random.Random(seed), after()
        for _ in range(100):
            recovery = [e.Found("south", f"t{dice.random()}")] if job.flag("InDoubt") else []
            before = job
            event = dice.choice([e.Doubt(), *recovery]) if dice.random() < 0.2 else any_event(dice, job)
            job, effects = step(before, event, 100)
            taken.add((before.state, type(event)))
            if not isinstance(event, e.Found):
                check(before, event, job, effects)
            if before.flag("InDoubt"):
                assert not any(isinstance(effect, e.Submit) for effect in effects)
                told = isinstance(event, e.Release) and "may have run" in before.text("HoldReason")
                assert job.state is not State.IDLE or told
    assert taken >= {row for row in TABLE if row[1] in (e.Doubt, e.Found)}
