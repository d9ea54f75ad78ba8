"""Proxies and tokens as the page shows them, in real Chromium. The OAuth server is a fake."""

# ruff: noqa: F811

import re
import shlex
import time

import pytest

from credentials import inspect
from tests.credentials.peers import FakeIssuer, authority, make_token  # noqa: F401
from tests.e2e import web_user
from tests.e2e.web_user import grid, page, show, tab  # noqa: F401
from tests.researcher import until
from tests.testbeds.browser import see

BOTH = "use_x509userproxy = true\nuse_scitokens = true\nhold = true"
ISSUER = "https://issuer.example.org"


@pytest.fixture(scope="module", autouse=True)
def certificate(grid, authority):
    """It is where the manager and `grid` look for one."""
    path = authority.user.save(grid.root / "long-term")
    grid.env |= authority.environment | {"X509_USER_CERT": str(path)}


def row(page, kind):
    return page.locator("tbody tr", has=page.locator(".mono", has_text=re.compile(f"/{kind}$")))


def look(page):
    """Coming back to the view asks again at once."""
    for view in ("throughput", "credentials"):
        show(page, view)
        see(page.locator("main h2"), [view.capitalize()])


def shows(page, text):
    look(page)
    for kind in ("proxy", "token"):
        see(row(page, kind), re.compile(f"{kind} *{text}"))


def test_default_credentials_are_renewed_when_a_job_needs_them_and_only_then_called_automatic(
    grid, page, authority
):
    proxy, token = grid.folder / "proxy", grid.folder / "token"

    def spend(seconds):
        authority.user.proxy(seconds).save(grid.folder / "spent")
        (grid.folder / "spent").replace(proxy)
        grid.write("spent", make_token(seconds, iss=issuer.url, iat=int(time.time()) - 9000), 0o600).replace(
            token
        )

    with FakeIssuer(5 * 3600) as issuer:
        grid("proxy", "init")
        grid("token", "init", "--issuer", issuer.url, "--client-id", "me", input=issuer.refresh_token)
        shows(page, "valid.*when needed *the default")
        spend(-5)
        shows(page, "expired.*when needed")
        id = grid.submit("true", BOTH)
        shows(page, f"valid *(11|4)h.*automatic *batch {id}")

        spend(-5)
        until(lambda: all(inspect(path).expires > time.time() + 3600 for path in (proxy, token)))
        shows(page, "valid *(11|4)h.*automatic")
        grid("rm", id)
        until(lambda: not list(grid.client.jobs()))
        token.unlink()
        grid("rm", grid.submit("true", BOTH))
        see(row(page, "token"), re.compile("valid.*when needed"))

        issuer.answer = (400, {}, {"error": "invalid_grant"})
        spend(-5)
        grid.write("late.sub", f"shell = true\n{BOTH}\nqueue\n")
        assert "renewing it failed" in grid("submit", "late.sub", code=2).stderr
        look(page)
        see(row(page, "token"), re.compile("expired.*failing"))
        see(page.locator("main"), re.compile("renewing it failed.*invalid_grant"))
    for kind in ("proxy", "token"):
        grid(kind, "destroy")


def test_the_page_goes_by_the_managers_clock_and_its_advice_works(grid, page, authority):
    grid.write("proxy", "junk\n", 0o600)
    grid.write("token", make_token(8 * 60 + 50), 0o600)
    fast = page.context.new_page()
    fast.clock.set_system_time(time.time() + 600)
    url, code = web_user.invitation(grid)
    fast.goto(f"{url}enter#code={code}")
    see(fast.locator("#connection"), "Live")
    fast.goto(f"{url}#/credentials")
    fast.reload()  # so that no other view has set its clock
    see(row(fast, "token"), re.compile("ends soon *[1-8]m.*by hand"))
    fast.close()

    look(page)
    see(row(page, "proxy"), re.compile("proxy *unusable.*is not a proxy"))
    grid(*shlex.split(page.locator("main code", has_text="grid proxy").inner_text())[1:])
    look(page)
    see(row(page, "proxy"), re.compile("valid"))
