"""What the comparison with HTCondor cannot cover: the clock, chance, extensions and known differences."""

import time

import pytest

from classads import ERROR, UNDEFINED, ClassAd, parse, register_function
from classads.functions import FUNCTIONS


def value(text):
    return parse(text).evaluate()


@pytest.fixture
def chicago(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CST6CDT,M3.2.0,M11.1.0")
        patch.setattr(time, "time", lambda: 1_700_000_000.5)
        time.tzset()
        yield
    time.tzset()


def test_the_clock_and_local_time(chicago):
    assert value("{time(), CurrentTime, int(currentTime())}") == [1_700_000_000] * 3
    assert value("string(absTime())") == "2023-11-14T16:13:20-06:00"
    assert value('string(absTime("2023-07-01 12:00"))') == "2023-07-01T12:00:00-05:00"
    assert value("{string(dayTime()), string(timeZoneOffset())}") == ["16:13:20", "-06:00:00"]
    assert value("formatTime()") == value("formatTime(splitTime(time()))") == "Tue Nov 14 16:13:20 2023"


def test_random():
    assert {value("random(3)") for _ in range(200)} == {0, 1, 2}
    assert 0 <= value("random()") < 1
    assert value("random(0)") is ERROR


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pow(-2, 3)", -8),
        ('stringListMax("-1,-2")', -1),
        ('replaceAll("\\\\s*", "a b", "")', "ab"),
        ("interval(4294967296)", "49710+06:28:16"),
        ('string(absTime(strcat("2030-01-25", "Z")))', "2030-01-25T00:00:00-00:00"),
        ('relTime(strcat("1:", "30"))', 90),
        ('absTime("soon")', ERROR),
        ('splitArgs(joinArgs({"a b", ""}))', ["a b", ""]),
        ("Missing ?: -{1, 2,}[1]", -2),
        ("[a = {1, a[0]}].a[1]", UNDEFINED),
        ('regexp("a\\\\Kb", "ab")', ERROR),
    ],
)
def test_known_differences(text, expected):
    assert value(text) == expected


@pytest.mark.filterwarnings("error::FutureWarning", "error::DeprecationWarning")  # those that `re` gives
@pytest.mark.parametrize(
    ("pattern", "yes", "no"),
    [
        (r"^[[:alpha:][:digit:]]+\z", "a1", "a1\n"),
        (r"^[[:^digit:]]\Z", "a\n", "1"),
        (r"^(a(?i)b|c)d", "Cd", "aBD"),
        (r"(?<x>.)\k<x>", "aa", "ab"),
        (r"\Qa.b\E\h\x{41}", "a.b\tA", "axb A"),
        (r"^\p{Lu}[\P{L}]", "A1", "a1"),
        (r"[[a&&b]", "&", "c"),
    ],
)
def test_pcre_syntax(pattern, yes, no):
    test = parse("regexp(P, T)")
    assert [test.evaluate(ClassAd({"P": pattern, "T": text})) for text in (yes, no)] == [True, False]


def test_a_registered_function(monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "share", None)  # Removed again after the test.
    early = parse("SHARE({4, 2}, [by = 1 + 1]).each[0]")
    assert early.evaluate() is ERROR
    register_function("share", lambda items, ad: {"each": [item // ad["by"] for item in items]})
    assert early.evaluate() == 2
    assert value("share()") is value("share({1}, [by = 0])") is ERROR
    with pytest.raises(ValueError, match="built-in"):
        register_function("strcat", str)
