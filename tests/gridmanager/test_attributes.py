import pytest

from gridmanager.attributes import ATTRIBUTES, PATHS
from gridmanager.submit import rules, values


@pytest.mark.parametrize("row", ATTRIBUTES, ids=lambda row: row.name or row.command)
def test_a_row_is_whole(row):
    assert callable(getattr(values, row.syntax))
    assert callable(getattr(rules, row.rule)) if row.rule else row.name
    assert not row.path or row.remote in (PATHS, None), "a remote user could name any file"


def test_no_name_or_spelling_has_two_rows():
    names = [row.name.lower() for row in ATTRIBUTES if row.name]
    keys = [key for row in ATTRIBUTES for key in set(row.keys)]
    assert (len(set(names)), len(set(keys))) == (len(names), len(keys))
