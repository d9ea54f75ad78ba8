"""The index may only rule out files that the ClassAd language rules out."""

import contextlib
import random
from dataclasses import replace

import pytest

import classads
from gridmanager.catalog import index
from gridmanager.catalog.model import Collection, File
from gridmanager.catalog.store import CatalogStore
from gridmanager.errors import StorageError
from gridmanager.intake.callers import Caller
from tests.gridmanager.queue.conftest import in_postgresql, in_sqlite, place  # noqa: F401

LONG = "x" * 250
VALUES = [0, 1, -1, 2005, 2**53, 2**53 + 1, -(2**62), 0.0, -0.0, 0.5, -1.5, 1e300, True, False]
VALUES += ["", "a", "A", "ab", "a\1", "É", "é", "2005", "/Expr(1)/", LONG + "a", LONG + "B"]
NAMES = ["a", "A", "b", "ab", "Name", "size", "Replicas", "absent", "MY.a", "CurrentTime", "size(Sites)"]
OPERATORS = ["==", "!=", "<", "<=", ">", ">=", "=?=", "=!=", "is", "+"]


def constraint(chance, depth=0):
    if depth < 3 and chance.random() < 0.45:
        parts = [constraint(chance, depth + 1) for _ in range(chance.randint(2, 3))]
        return chance.choice(["({})", "({})", "{}", "!({})"]).format(
            chance.choice([" && ", " || "]).join(parts)
        )
    value = chance.choice(VALUES)
    sides = [chance.choice(NAMES), classads.quote(value) if isinstance(value, str) else repr(value)]
    chance.shuffle(sides)
    return sides[0] if chance.random() < 0.1 else f" {chance.choice(OPERATORS)} ".join(sides)


async def found(store, text):
    pages = store.matching(Caller.operator(), text, classads.parse(text), contextlib.nullcontext)
    return [file.name async for page in pages for file in page]


async def test_answers_are_those_of_evaluating_every_file(place):  # noqa: F811
    chance, queue = random.Random(1), place.queue()
    store = CatalogStore(queue)

    def metadata():
        return {name: chance.choice(VALUES) for name in chance.sample(["a", "B", "ab"], chance.randint(0, 3))}

    made = [
        File("c", f"f{n}", n % 3, "md5:0", metadata(), {"north:x": "good"} if n % 2 else {})
        for n in range(80)
    ]
    store.save([(None, file) for file in made], [collection := Collection("c", None)])
    store.save([(store.get(file.path), None) for file in made[:10]])
    for file in made[10:40] * 2:  # each twice within one commit
        store.note(now := store.get(file.path), replace(now, metadata=metadata()), collection)
    store.settle()
    store = CatalogStore(queue := place.queue())
    ads = {file.name: store.get(file.path).ad() for file in made[10:]}
    narrowed = 0
    for text in (constraint(chance) for _ in range(300)):
        expression = classads.parse(text)
        expected = [name for name, ad in ads.items() if expression.holds(ad)]
        assert await found(store, text) == expected, text
        narrowed += bool(expected and index.candidates(queue.store.database, text))
    assert narrowed > 30


async def test_the_index_narrows_and_a_failed_registration_leaves_nothing(in_sqlite):  # noqa: F811
    store = CatalogStore(queue := in_sqlite.queue())
    made = [File("c", f"f{n}", n, "md5:0", {"year": 2000 + n % 10, "kind": "AB"[n % 2]}) for n in range(200)]
    store.save([(None, file) for file in made], [Collection("c", None)])
    counts = {
        "year == 2005 && Size >= 100 && 130 >= size": 3,
        '(year == 2001 || year == 2002) && kind == "a" && regexp("1", Name)': 20,
        'name == "F7" || year < -3': 1,
    }
    assert {text: len(index.candidates(queue.store.database, text)) for text in counts} == counts
    with pytest.raises(StorageError):
        store.save([(None, replace(made[0], collection="d")), (None, made[1])], [Collection("d", None)])
    assert store.get("d/f0") is None and "d" not in store.collections
    assert len(await found(store, "true")) == 200
