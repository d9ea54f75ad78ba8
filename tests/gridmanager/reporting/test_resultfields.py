"""Result files, as programs and spreadsheets write them."""

import pytest

from gridmanager.errors import Invalid
from gridmanager.reporting.resultfields import fields_of


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("r.json", '\ufeff{"loss": 0.25,\r\n "steps": 30}\r\n'),
        ("r.json", '[{"loss": 2.5e-1, "steps": 30}]'),
        ("out.3", ' {"loss": 0.25, "steps": 30}'),
        ("r.csv", "loss,steps\n0.25,30"),
        ("r.csv", '"","loss","steps"\r\n"1",0.25,30\r\n\r\n'),
        ("r.csv", "# made by fit.py\nRun 7,\n,\nloss, steps\n 0.25, 30\n"),
        ("r.csv", "loss;steps\n0,25;30\n"),
        ("r.csv", "sep=|\nloss|steps\n0.25|30\n"),
        ("r.tsv", "\tloss\tsteps\n0\t0.25\t30\n"),
        ("r.csv", "loss,0.25\nsteps,30\n"),
        ("r.csv", "metric,value,\nloss,0.25,\nsteps,30,\n"),
        ("r.csv", ",0\nloss,0.25\nsteps,30\n"),
    ],
)
def test_every_form_gives_the_same_fields(name, text):
    assert fields_of(text.encode(), name) == {"loss": 0.25, "steps": 30}


def test_values_that_a_cell_cannot_hold_as_they_are():
    text = b'{"a": {"b": NaN, "c": -Infinity}, "list": [1, 2], "id": "007"}'
    assert fields_of(text, "r.json") == {"a.b": None, "a.c": "-inf", "list": "[1, 2]", "id": "007"}
    assert fields_of(b"id;n;ok\n007;1,234;TRUE", "r.csv") == {"id": "007", "n": "1,234", "ok": True}
    assert fields_of(b"a;b;c\n0,5;1,234;3.000", "r.csv") == {"a": 0.5, "b": 1.234, "c": 3000}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("r.json", b" \n", "is empty"),
        ("r.json", b'{"a": 1}\n{"a": 2}', "is not JSON: Extra data at line 2"),
        ("r.json", b"[" * 100_000, "nested too deeply"),
        ("r.json", '{"a": 1}'.encode("utf-16"), "is not UTF-8"),
        ("r.json", b'{"a.b": 1, "a": {"b": 2}}', "two fields named 'a.b'"),
        ("r.csv", b"step,loss\n1,0.5\n2,0.4\n", "has 2 rows"),
        ("r.csv", b"model,loss\nlinear,0.5\ntree,0.4\n", "has 2 rows"),
        ("r.csv", b"loss,steps\n", "has no row of values"),
        ("r.csv", b"0.25,30\n", "has no heading"),
        ("r.csv", b"loss,steps\n0,25,30\n", "has 3 values under 2 headings"),
        ("r.csv", b'loss,steps\n"0.25,30\n', "is not CSV"),
    ],
)
def test_what_is_wrong_is_named(name, content, cause):
    with pytest.raises(Invalid, match=cause):
        fields_of(content, name)
