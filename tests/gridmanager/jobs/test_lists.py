import pytest

from gridmanager.client.paths import split_list, split_remaps


def test_names_may_have_spaces():
    assert split_list(" a b.txt ,, c/,\nd") == ["a b.txt", "c/", "d"]
    assert split_list("") == []


def test_remaps():
    assert split_remaps(r" a = x/y=1 ; b\;\=c=d e;") == {"a": "x/y=1", "b;=c": "d e"}


@pytest.mark.parametrize("text", ["a", "a =", "= b", "a = b; c"])
def test_malformed_remaps(text):
    with pytest.raises(ValueError, match="name = new name"):
        split_remaps(text)
