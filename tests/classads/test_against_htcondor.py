"""Generated expressions, evaluated both here and by HTCondor's own library."""

import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import classads
from classads.functions import BUILT_IN
from classads.values import AbsTime

classad2 = pytest.importorskip("classad2")
pytest.importorskip("htcondor2")  # Registers the string-list and job functions.

MY = """[Cpus = 2; Name = "job"; Need = TARGET.Memory / Cpus; Loop = Loop + 1; Sizes = {1, 2.5};
    Gpu = [Count = Cpus; Far = TARGET.Memory; Lost = Memory]]"""
TARGET = '[Memory = 4096; Name = "slot1@host"; Guest = TARGET.Name; Label = Name; Spare = Memory - Cpus]'
OURS = classads.ClassAd.parse(MY), classads.ClassAd.parse(TARGET)
THEIRS = classad2.ClassAd(MY), classad2.ClassAd(TARGET)


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


def plain(value):
    """A value of either library, in a form that compares by type as well."""
    if isinstance(value, classad2.ExprTree):
        return plain(value.eval(*THEIRS))
    if isinstance(value, classad2.Value) or value is classads.ERROR or value is classads.UNDEFINED:
        return value.name.upper()
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, (classad2.ClassAd, classads.ClassAd)):
        return {name: plain(value[name]) for name in value}
    if isinstance(value, (datetime.datetime, AbsTime)):
        return "time", int(value) if isinstance(value, AbsTime) else int(value.timestamp())
    return repr(value)


def check(text):
    expected = plain(classad2.ExprTree(text).eval(*THEIRS))
    expression = classads.parse(text)
    assert plain(expression.evaluate(*OURS)) == expected, text
    assert plain(classad2.ExprTree(str(expression)).eval(*THEIRS)) == expected, text


def words(text):
    return st.sampled_from(text.split())


def strings(alphabet, size=6):
    return st.lists(st.sampled_from(alphabet), max_size=size).map("".join).map(classads.quote)


def lists(items):
    return st.lists(items, max_size=4).map(lambda found: "{" + ", ".join(found) + "}")


def call(names, *arguments):
    return st.builds(lambda name, *rest: f"{name}({', '.join(rest)})", words(names), *arguments)


NUMBERS = st.integers(-9, 70).map(str) | words("0.0 2.5 -0.5 1e3 true false undefined")
REFERENCES = st.builds(
    str.__add__,
    st.sampled_from(["", "MY.", "target."]),
    words(
        "Cpus NAME Need Loop Memory Guest Label Spare Missing Sizes[1] Gpu.Count Gpu.Far Gpu.Lost Gpu.Cpus"
    ),
)
EXTREMES = words('error 9223372036854775807 -9223372036854775808 1e308 real("nan") {1} absTime(5,0)')
OPERATORS = words("+ - * / % & | ^ << >> >>> == != < <= > >= =?= =!= is isnt && ||")
EXPRESSIONS = st.recursive(
    NUMBERS | REFERENCES | EXTREMES | strings("aAb_é", 2),
    lambda inner: st.one_of(
        st.builds("{} {} {}".format, inner, OPERATORS, inner),
        st.builds("({} {} {})".format, inner, OPERATORS, inner),
        st.builds("{} {}".format, words("- + ! ~"), inner),
        st.builds("{} ? {} : {}".format, inner, inner, inner),
        st.builds("{} ?: ({})".format, inner, inner),
        st.builds("[a = {}; b = a].b".format, inner),
        call("ifThenElse", inner, inner, inner),
    ),
    max_leaves=8,
)


@examples(500)
@given(EXPRESSIONS)
def test_operators_and_scopes(text):
    check(text)


ODD_ARGUMENTS = [
    *["undefined", "error", "true", "0", "2", "2.5", '"a"', '"12"', '"A b,c"', '"<"'],
    *["{}", "{1, 2.5}", '{"a", undefined}', "[a = 1]"],
]
# These depend on chance or the clock, are aliases that HTCondor lacks, or read text as the manual says.
UNCOMPARABLE = {"random", "time", "currenttime", "daytime", "formattime", "abstime", "reltime"}
ALIASES = {"splitargs", "joinargs"}


@pytest.mark.parametrize("name", sorted(BUILT_IN - UNCOMPARABLE - ALIASES))
def test_every_function_with_odd_arguments(name):
    calls = [[], *([a] for a in ODD_ARGUMENTS), *([a, b] for a in ODD_ARGUMENTS for b in ODD_ARGUMENTS[::2])]
    calls += [[a, b, '"a"'] for a in ODD_ARGUMENTS[::3] for b in ODD_ARGUMENTS[1::3]]
    calls += [['"a"'] * count for count in (4, 5)]
    for arguments in calls:
        if name != "userhome" or len(arguments) in (1, 2):  # The wheel raises for other counts.
            check(f"{name}({', '.join(arguments)})")


TEXT = strings("aAb ,;\t")
DELIMITERS = strings(" ,;", 2)
PATTERNS = strings(["a", "b+", ".", "(a|b)", "[[:upper:]]", "\\s", "\\w{2}", "(?i)a"], 3).filter(
    lambda pattern: pattern != '""'
)
ARGUMENTS = strings(["a", " ", "'", '"', "\t", "\\", ";", " x=", " Y="])
MOMENTS = st.builds("absTime({}, {})".format, st.integers(0, 2**31 - 1), words("0 3600 -23400"))
CALLS = st.one_of(
    call("int real floor ceiling round", strings("019.e-x ")),
    call("quantize", NUMBERS, NUMBERS | lists(NUMBERS)),
    call("pow", st.integers(0, 40).map(str) | words("-2.5 0.5"), NUMBERS),
    call("sum avg min max string join", lists(NUMBERS)),
    call("member identicalMember", NUMBERS, lists(NUMBERS)),
    call("anyCompare allCompare", words('"<" ">=" "!=" "is"'), lists(NUMBERS), NUMBERS),
    call("strcat join", TEXT, TEXT | NUMBERS, TEXT | NUMBERS),
    call("size toUpper toLower splitUserName splitSlotName", strings("aZé@")),
    call("substr", TEXT, NUMBERS, NUMBERS),
    call("versioncmp versionLT strcmp stricmp", strings("0019.aA"), strings("0019.aA")),
    call("split stringListSize", TEXT, DELIMITERS),
    call("stringListSum stringListAvg stringListMin", strings("12., -")),
    call("stringListMember stringListISubsetMatch stringListsIntersect", TEXT, TEXT, DELIMITERS),
    call("regexp stringList_regexpMember", PATTERNS, TEXT),
    call("regexps replace replaceAll", PATTERNS, TEXT, strings(["x", "\\0", "\\"], 1), strings("ifg", 2)),
    call("argsToList envV1ToV2 mergeEnvironment", ARGUMENTS),
    call("listToArgs", lists(ARGUMENTS)),
    call("interval", st.integers(-(10**7), 10**7).map(str)),
    call("string splitTime formatTime getDayOfWeek getDayOfYear getHours", MOMENTS),
    call("formatTime", MOMENTS, strings(["%Y", "%j", "%a", "%H:%M", "%b %e"], 3)),
    call("string splitTime getDays getMinutes", call("relTime", st.integers(-(10**6), 10**6).map(str))),
    call("relTime", words('"1+02:03:04.5" "1d2h" "-90m" "5"')),
    call("absTime", words('"2030-01-25T09:00:00-06:00" "20300125" "2030-13-40T25:61:00Z"')),
    call("unparse", words("Cpus Need Sizes Gpu Missing")),
    call("unresolved", words("Cpus Need Loop")),
    call("evalInEachContext countMatches", words("a>1 a+Cpus Need"), lists(words("[a=1] [a=2;Cpus=8] 3"))),
)


@examples(1000)
@given(CALLS)
def test_functions(text):
    check(text)


def test_each_side_reads_what_the_other_prints():
    theirs = THEIRS[0]
    for text in (str(theirs), repr(theirs), theirs.printOld(), theirs.printJson()):
        assert classads.ClassAd.parse(text) == OURS[0]
    assert repr(classad2.ClassAd(str(OURS[0]))) == repr(theirs)
    assert repr(classad2.parseOne(OURS[0].to_old())) == repr(theirs)
