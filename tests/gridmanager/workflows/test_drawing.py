import itertools
from xml.etree import ElementTree

import pytest

from gridmanager.errors import UserError
from gridmanager.workflows import drawing
from gridmanager.workflows.graph import DagGraph
from gridmanager.workflows.parser import DagParser
from gridmanager.workflows.progress import DagProgress, StepOutcome

ODD = '<b>"x\\&\x07'
TEXT = f"""JOB top s
JOB a s
JOB b s
JOB {ODD} s
JOB d s
JOB e s
FINAL last s
PARENT top CHILD a b {ODD} e
WEAK PARENT a b {ODD} CHILD d e"""


@pytest.fixture
def progress():
    progress = DagProgress(DagParser(DagGraph("d", "/"), {"/d": TEXT}).read())
    progress.ended(*progress.take(0, 0, 1), StepOutcome(0), 0)
    progress.ended(*progress.take(0, 0, 1), StepOutcome(1, "</title><script>"), 0)
    return progress


def test_svg_has_each_node_in_its_colour_after_its_parents_and_clear_of_the_others(progress):
    picture = ElementTree.fromstring(drawing.svg(progress))
    groups = picture.findall("*[@data-node]")
    assert not picture.findall(".//{*}script")
    rects = {group.get("data-node"): group.find("{*}rect").attrib for group in groups}
    assert rects.keys() == {"top", "a", "b", '<b>"x\\&\\x07', "d", "e", "last"}
    assert [rects[name]["fill"] for name in ("top", "a")] == [drawing.COLOURS[s] for s in ("done", "failed")]
    boxes = {
        name: [float(rect[key]) for key in ("x", "y", "width", "height")] for name, rect in rects.items()
    }
    assert boxes["top"][0] < boxes["a"][0] == boxes["b"][0] < boxes["d"][0] < boxes["last"][0]
    for (x, y, width, height), (x2, y2, _, _) in itertools.combinations(sorted(boxes.values()), 2):
        assert x + width < x2 or y + height < y2
    for x, y, width, height in boxes.values():
        assert 0 < x < float(picture.get("width")) - width and 0 < y < float(picture.get("height")) - height


def test_dot_quotes_names_and_joins_many_to_many(progress):
    text = drawing.dot(progress)
    assert '"top" -> "<b>\\"x\\\\&\\\\x07";' in text
    assert '"a" -> "join 7" [style=dashed];' in text and '"join 7" -> "d" [style=dashed];' in text
    assert text.count("->") == 4 + 3 + 2


def test_svg_has_a_limit(progress, monkeypatch):
    monkeypatch.setattr(drawing, "MAX_SVG_NODES", 6)
    with pytest.raises(UserError, match="ask for DOT"):
        drawing.svg(progress)
