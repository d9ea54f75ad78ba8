import json

import pytest

from backends.dialects.base import Ending, Phase, Request, Submission
from backends.dialects.condor import HTCondor


@pytest.mark.parametrize(
    ("ad", "phase", "ending"),
    [
        ({"JobStatus": 1}, Phase.PENDING, None),
        ({"JobStatus": 3}, Phase.RUNNING, None),
        ({"JobStatus": 4}, Phase.ENDED, None),
        ({"JobStatus": 5, "HoldReasonCode": 1}, Phase.PENDING, None),
        ({"JobStatus": 5, "HoldReasonCode": 34}, Phase.STUCK, Ending.MEMORY_LIMIT),
        ({"JobStatus": 5, "HoldReasonCode": [34]}, Phase.STUCK, None),
        ({"JobStatus": 42}, Phase.RUNNING, None),
        ({}, Phase.RUNNING, None),
    ],
)
def test_states(ad, phase, ending):
    [entry] = HTCondor().parse_query(json.dumps([{"ClusterId": 7, "ProcId": 0, **ad}]))
    assert (entry.id, entry.phase, entry.ending) == ("7.0", phase, ending)


def test_tasks_are_sorted_and_bad_ads_skipped():
    ads = [{"ClusterId": 7, "ProcId": 10}, {"ClusterId": "x", "ProcId": 0}, 3, {"ClusterId": 7, "ProcId": 2}]
    assert [entry.id for entry in HTCondor().parse_query(json.dumps(ads))] == ["7.2", "7.10"]


@pytest.mark.parametrize("output", ["-- Failed to fetch ads", '[{"ClusterId": 7', "{}"])
def test_anything_but_a_whole_list_is_refused(output):
    with pytest.raises(ValueError, match="no list of jobs"):
        HTCondor().parse_query(output)


@pytest.mark.parametrize(
    ("folder", "wish", "message"),
    [
        ("/work", {"project": "a\nqueue 9"}, "use only letters"),
        ("/work", {"project": "$ENV(HOME)"}, "use only letters"),
        ("/work", {"nodes": 2}, "one node"),
        ("/work/$$(Arch)", {}, "workdir"),
    ],
)
def test_what_a_submit_description_cannot_hold_is_refused(folder, wish, message):
    with pytest.raises(ValueError, match=message):
        HTCondor().submit(Submission("g1", folder, 1, Request(**wish)))


def test_the_id_is_found_among_other_text():
    assert HTCondor().parse_submit("WARNING: no memory request\n12.0 - 12.1\n", 2) == ["12.0", "12.1"]


def test_describe_counts_each_machine_once():
    facts = HTCondor().parse_describe("a Claimed 1 2 4000 0\na Unclaimed 1 2 4000 0\nb Unclaimed 5 8 900 2\n")
    assert [group["Names"] for group in facts.pop("NodeGroups")] == ["a", "b"]
    assert facts == {"TotalCpus": 10, "IdleCpus": 6, "Cpus": 8, "Memory": 4000, "GPUs": 2}


def test_cancel_never_names_a_user():
    assert HTCondor().cancel(["ann", "7.1"]) == "condor_rm 7.1"
