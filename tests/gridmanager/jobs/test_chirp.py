"""The updates of a job, as a node that lies could send them."""

import json
import re
from pathlib import Path

import pytest

import gridmanager
from glidein.status import Cause
from gridmanager.jobs import chirp, growth
from gridmanager.jobs import events as e
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.jobs.lifecycle import step

AD = {
    "WantIOProxy": True,
    "TransferInput": "$$([Chosen])",
    "Chosen": "/Expr(Deeper)/",
    "PeriodicHold": "/Expr(Loss > 9)/",
}


def after(*events, ad=AD):
    job, kinds = Job(JobId(1, 0), Cluster(1, ad), State.IDLE, {}), []
    for event in (e.Assign("north", "t"), *events):
        job, effects = step(job, event, 100)
        kinds += [each.data.get("text", each.kind) for each in effects if isinstance(each, e.Record)]
    return job, kinds


def outbox(*updates):
    return json.dumps({"updates": [[number, *each] for number, each in enumerate(updates, 1)]})


def test_each_update_counts_once_and_between_the_start_and_the_end():
    first, both = outbox(("", "one\n..."), ("Loss", "2*2")), outbox(("", ""), ("Loss", "4"), ("", "two"))
    end = e.Gone("t", runs=1, cause=Cause.EVICTED, outbox=both)
    job, kinds = after(e.Updated("t", first), e.Running("t", runs=1), *[e.Updated("t", first)] * 2, end)
    assert kinds[-4:] == ["started", "one ...", "two", "evicted"] and job.value("loss") == 4


@pytest.mark.parametrize(
    "mail",
    [
        *(
            outbox((name, '"/etc/passwd"'))
            for name in (
                "cmd",
                "Iwd",
                "GridSite",
                "MATCH_EXP_In",
                "Chosen",
                "Deeper",
                "Owner",
                "a b",
                "x" * 99,
            )
        ),
        *(
            outbox(("Some", text))
            for text in (
                "Cmd",
                'userHome("root")',
                '"$$([1])"',
                r'"$\44("',
                "1 +",
                "1" + " " * 2000,
                '"\ud800"',
            )
        ),
        *("[", "[1]", "[" * 100_000, '{"updates": 1}', '{"updates": [[1e99, "A", "1"], 1, [1, 2, 3]]}'),
    ],
    ids=lambda mail: mail[:50],
)
def test_what_a_job_may_not_set_changes_nothing(mail):
    running = e.Running("t", runs=1)
    assert after(running, e.Updated("t", mail))[0].own == after(running)[0].own


def test_updates_are_bounded_and_only_for_a_job_that_asked(monkeypatch):
    monkeypatch.setattr(chirp, "MOST_ATTRIBUTES", 20)
    monkeypatch.setattr(chirp, "MOST_MESSAGES", 2)
    flood = e.Running("t", runs=1, outbox=outbox(*[("", "said")] * 5, *((f"A{n}", "1") for n in range(50))))
    job, kinds = after(flood)
    assert kinds.count("said") == 2 and "A0" in job.own and "A20" not in job.own
    assert "A0" not in after(flood, ad={})[0].own


def test_every_attribute_that_the_manager_reads_or_writes_is_reserved():
    """If this fails, add the name to `jobs/chirp.py`, or begin it with `Grid`."""
    source = "".join(path.read_text() for path in Path(gridmanager.__file__).parent.rglob("*.py"))
    words = set(re.findall(r'\.(?:text|number|flag|value|add)\((?:\w+\.)?"?(\w+)\b(?![(.])', source))
    names = words | {resource.raises for resource in growth.BY_CAUSE.values()}
    names |= set(re.findall(r"(\w+)=", " ".join(re.findall(r"\.set\(((?:[^()]|\([^()]*\))*)", source))))
    for constants, texts in re.findall(r'^([A-Z_, ]+) = ("\w+".*)', source, re.M):
        pairs = zip(constants.split(", "), re.findall(r'"(\w+)"', texts), strict=False)
        names |= {text for constant, text in pairs if constant in words}
    pattern = chirp.reserved_names(after()[0])
    names = {name for name in names if re.fullmatch(r"[A-Z]\w*[a-z]\w*", name)}
    assert {"ProtectedFileList", "UsesUrls", "ReleaseAt", "SoftwareError", "HookWarning"} <= names
    assert {name for name in names if not re.fullmatch(pattern, name, re.I)} == {"Progress"}
