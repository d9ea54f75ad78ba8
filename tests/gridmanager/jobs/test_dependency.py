import pytest

from gridmanager.errors import Invalid
from gridmanager.jobs.dependency import Ancestor, Outcome, Phase, Progress, judge, parse


@pytest.mark.parametrize(
    ("typed", "kept"),
    [
        ("afterok:20:21,afterany:23", None),
        ("afterok:20:21?afterany:23.4", None),
        ("after:7+10:8_3,singleton", None),
        ("afterany:name=step?_*:5?afternotok:6", None),
        ("12,13", "afterany:12:13"),
        (" AfterOK:5 , afterok:6_*:5", "afterok:5:6"),
    ],
)
def test_the_text_is_read_as_sbatch_does(typed, kept):
    assert str(parse(typed)) == (kept or typed)


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("afterok:", "needs a job"),
        ("afterok", "needs a job"),
        ("afterok:Submitted batch job 12", "needs a job"),
        ("afterok:1,afterok:2?afterok:3", "not both"),
        ("afterburstbuffer:1", "not a type"),
        ("afterok:1+5", "only 'after'"),
        ("singleton:4", "takes no job"),
    ],
)
def test_a_mistake_is_named(typed, cause):
    with pytest.raises(Invalid, match=cause):
        parse(typed)


def verdict(text, now=1000):
    """Cluster 1 waits, 2 runs, 3 succeeded, 4 failed, 5 is held by a fault, and 6 for its own dependency."""
    phases = [Phase.PENDING, Phase.PENDING, Phase.SUCCEEDED, Phase.FAILED, Phase.STUCK, Phase.DOOMED]

    def look(condition):
        id = condition.ancestor.cluster
        return Progress(phases[id - 1], "", 900 if id in (2, 3, 4) else None)

    return judge(parse(text), look, now)


@pytest.mark.parametrize(
    ("kind", "outcomes"),
    [
        ("after", "WAITING MET MET MET STUCK DOOMED"),
        ("afterany", "WAITING WAITING MET MET STUCK DOOMED"),
        ("afterok", "WAITING WAITING MET NEVER STUCK DOOMED"),
        ("aftercorr", "WAITING WAITING MET NEVER STUCK DOOMED"),
        ("afternotok", "WAITING WAITING NEVER MET STUCK DOOMED"),
    ],
)
def test_each_kind(kind, outcomes):
    assert [verdict(f"{kind}:{id}").outcome.name for id in range(1, 7)] == outcomes.split()


def test_all_or_any():
    assert verdict("afterok:2:4").outcome is Outcome.NEVER
    assert verdict("afterok:2?afterok:4").outcome is Outcome.WAITING
    met = verdict("afterok:2:3?afterok:4")
    assert (met.outcome, met.ancestors) == (Outcome.MET, (Ancestor(3),))


def test_minutes_count_from_the_start():
    early = verdict("after:2+2")
    assert (early.outcome, early.until) == (Outcome.WAITING, 1020)
    assert verdict("after:2+2", 1020).outcome is Outcome.MET
