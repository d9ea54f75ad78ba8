"""Which jobs of a description a study lacks."""

import pytest

from gridmanager.errors import UserError
from gridmanager.submit import Description, extension, revise

ONE = "arguments = $(a)\nqueue from t.csv"


@pytest.fixture
def extend(describe, folder):
    """Gives the arguments of the jobs that are added, and the description."""

    def extend(old, new, text=ONE, later=None):
        (folder / "t.csv").write_text(old.replace(" ", "\n"))
        first, *rest = describe(text).jobs(1)
        ads = [{"ClusterId": 1, "GridState": "idle"} | first | own for own in ({}, *rest)]
        (folder / "t.csv").write_text(new.replace(" ", "\n"))
        if not extension.extend(description := describe(later or text), ads).lacking:
            return [], description
        jobs = list(description.jobs(2))
        return [(jobs[0] | own)["Arguments"] for own in jobs], description

    return extend


@pytest.mark.parametrize(
    ("old", "new", "added"),
    [
        ("a 1 2 3", "a 3 9 1", ["9"]),
        ("a 1.0 0.001", "a 1 1.00E-03 2", ["2"]),
        ("a,n 0.5,x 1000,x -2,x", "a;n 0,5;x 1.000;x \u22122;x 7;x", ["7"]),
        ("a 1000", "a 1.000", ["1.000"]),
        ("a 3.1", "a 3.10 3.1", ["3.10"]),
        ("a 007", "a 7", ["7"]),
        ("a 9007199254740992.0", "a 9007199254740993", ["9007199254740993"]),
        ("a 1 1 2", "a 1 2 1 1 2", ["1", "2"]),
        ("a,note 1,good 2,odd", "note,a fine,2 new,3 fine,1", ["3"]),
        ("a,note 1,good", "a 1 2", ["2"]),
        ("a 1", "a,note 1,x", []),
    ],
)
def test_only_the_points_that_it_lacks_are_added(extend, old, new, added):
    assert extend(old, new)[0] == added


def test_a_column_that_only_sizes_a_request_is_not_compared(extend):
    assert extend("a,mb 1,100", "a,mb 1,900 2,100", f"request_memory = $(mb)\n{ONE}")[0] == ["2"]


def test_counts_and_further_statements_go_on_from_where_they_were(extend):
    text = "arguments = $(a) $(Step) $(Process) $(JobId)\nqueue {} from t.csv\narguments = last\nqueue"
    added, _ = extend("a x y", "a x y", text.format(1), text.format(2))
    assert added == ["x 1 3 2.0", "y 1 4 2.1"]


def test_a_new_column_is_empty_for_the_old_points(extend):
    later = "arguments = $(a) $(seed:1)\nqueue from t.csv"
    assert extend("a 1", "a,seed 1, 1,2", later=later)[0] == ["1 2"]
    with pytest.raises(UserError, match="batch 1 has no seed"):
        extend("a 1", "a,seed 1,1 1,2", later=later)
    with pytest.raises(UserError, match="differ in seed, which these do not have"):
        extend("a,seed 1,1", "a 1", later, ONE)


@pytest.mark.parametrize(
    ("text", "added"),
    [(f"output = out.$(Row)\n{ONE}", "3"), ("arguments = $(Process)\noutput = $(a)\nqueue from t.csv", "2")],
)
def test_no_row_number_is_given_twice(extend, text, added):
    assert extend("a 1 2", "a 1 2 3", text)[0] == [added]
    for new in ("a 1 3 2", "a 1 3"):
        with pytest.raises(UserError, match="may have had row 2"):
            extend("a 1 2", new, text)


def test_an_edit_of_an_added_job_builds_on_its_own_row(extend):
    _, description = extend("a 1 3", "a 1 2 3 4")
    edits = revise(description.record(), 2, {1: {}}, ["arguments=$(a) $(Process)"], False)
    assert edits[1]["Arguments"] == "4 3"


def test_a_batch_with_no_record_of_its_parameters_is_refused():
    description = Description.parse("executable = /bin/true\nqueue 2", source="text")
    with pytest.raises(UserError, match="no record of its parameters"):
        extension.extend(description, [{"ClusterId": 1, "GridState": "completed"}])
