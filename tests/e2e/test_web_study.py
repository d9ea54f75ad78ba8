"""The web page's view of a study, in real Chromium."""

# ruff: noqa: F811

from tests.e2e.web_user import grid, page, show, tab  # noqa: F401
from tests.testbeds.browser import expect, see


def test_a_study_is_sorted_and_plotted_by_its_address(grid, page):
    grid.write("fit.sh", '#!/bin/sh\n[ $1 = 3 ] || echo "{\\"loss\\": $((100 - $1))}" >fit-$1.json\n', 0o755)
    grid.write(
        "fit.sub", "executable = fit.sh\narguments = $(n)\nqueue n, kind from (\n9 <b>x</b>\n10 y\n3 y\n)\n"
    )
    grid("submit", "fit.sub", "--wait")
    show(page, "jobs?batch=1")
    page.locator("main").get_by_role("link", name="Results").click()
    page.get_by_role("link", name="fit-*.json").click()

    def column(number):
        return page.locator(f"tbody td:nth-child({number})")

    see(column(4), ["91", "90", ""])
    see(column(3), ["<b>x</b>", "y", "y"])
    see(page.locator("tbody tr").last, "it brought home no fit-*.json")
    expect(page.get_by_role("img", name="loss against n").locator("circle")).to_have_count(2)
    page.get_by_role("link", name="n", exact=True).click()
    see(column(2), ["3", "9", "10"])
    page.get_by_role("link", name="loss", exact=True).click()
    see(column(4), ["90", "91", ""])
    page.get_by_role("link", name="loss", exact=True).click()
    page.get_by_label("Against", exact=True).select_option("kind")
    see(page.locator(".scatter"), "<b>x</b>")
    page.reload()
    see(column(4), ["91", "90", ""])
    page.get_by_role("img", name="loss against kind").locator("circle").last.click()
    see(page.locator(".panel"), "1.1")
