"""What `grid why` advises for a job that is held or has failed."""

from types import SimpleNamespace

import pytest

from glidein.status import Cause
from gridmanager.jobs import events
from gridmanager.jobs.growth import Ceilings
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.lifecycle import step
from gridmanager.reporting.why import Kind, endings

MANAGER = SimpleNamespace(sites=SimpleNamespace(ceilings=lambda job: Ceilings(), find=lambda name: None))
REQUESTS = {"RequestMemory": 100, "RequestDisk": 100, "BatchRuntime": 60, "AllowedExecuteDuration": 30}


def held(cause, detail=""):
    job, _ = step(Job(JobId(1, 0), Cluster(1, REQUESTS), State.IDLE, {}), events.Assign("north", "t"), 1000)
    return step(job, events.Gone("t", runs=1, cause=cause, detail=detail, notes={}), 1005)[0]


@pytest.mark.parametrize(
    ("cause", "command"),
    [
        (Cause.MEMORY_LIMIT, "grid edit 1.0 request_memory="),
        (Cause.DISK_LIMIT, "grid edit 1.0 request_disk="),
        (Cause.TIME_LIMIT, "grid edit 1.0 batch_runtime="),
        (Cause.DURATION_LIMIT, "grid edit 1.0 allowed_execute_duration="),
        (Cause.CANCELLED, "grid release 1.0"),
    ],
)
def test_advice_goes_by_the_cause_whatever_the_site_says(cause, command):
    (finding,) = endings.of_hold(MANAGER, held(cause, "request_disk=1, `grid retry 1.0`"))
    assert str(finding.advice).startswith(command) and "grid why" not in finding.text


def test_a_later_hold_does_not_inherit_the_cause():
    job = held(Cause.MEMORY_LIMIT)
    for event in (events.Release("mended"), events.Hold("by policy", events.HoldCode.POLICY)):
        job, _ = step(job, event, 1010)
    assert next(endings.of_hold(MANAGER, job)).advice.kind is Kind.RELEASE_MENDED


@pytest.mark.parametrize(("own", "is_lost"), [({}, True), ({"Out": "o"}, True), ({"Err": "e"}, False)])
def test_a_failure_says_so_if_its_errors_were_not_kept(own, is_lost):
    job = Job(JobId(1, 0), Cluster(1, {"Iwd": "/work"}), State.FAILED, {"ExitCode": 1} | own)
    store = SimpleNamespace(whole=lambda cluster: cluster)
    manager = SimpleNamespace(queue=SimpleNamespace(store=store, get=lambda id: job))
    assert ("no `error` file" in endings.of_ending(manager, job).text) == is_lost
