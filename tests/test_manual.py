"""The manual's links and paths lead somewhere, and its index has every page."""

import re
from pathlib import Path

import pytest

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", TOP / "CHANGELOG.md", *sorted((TOP / "docs").rglob("*.md"))]


def links(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(TOP)))
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_index_has_every_page():
    index = TOP / "docs/README.md"
    assert set(PAGES[1:]) - {target for target, _ in links(index)} == {index}


def test_the_architecture_names_real_files():
    names = re.findall(r"`(\w+/[\w/]+\.(?:py|sh))`", (TOP / "docs/architecture.md").read_text())
    assert len(names) > 20
    assert [
        name for name in names if not (TOP / name).exists() and not (TOP / "gridmanager" / name).exists()
    ] == []
