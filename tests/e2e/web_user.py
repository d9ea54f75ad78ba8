"""What the tests of the web page share: a manager and a browser for each file, and a signed-in page."""

import contextlib
import http.client
import json
import re
from urllib.parse import urlsplit

import pytest

from tests.patience import slack
from tests.testbeds import Missing
from tests.testbeds.browser import chromium, see

HELD = {"Cmd": "/bin/true", "JobStatus": 5}
# The table of jobs and the DAGs also look again every 30 s, which would hide it if events did not reach them.
NO_POLLING = "{ const set = setTimeout; setTimeout = (work, ms) => (ms > 25000 ? 0 : set(work, ms)); }"


@pytest.fixture(scope="module")
def grid(module_grid):
    module_grid.env |= {
        "X509_USER_PROXY": str(module_grid.folder / "proxy"),
        "BEARER_TOKEN_FILE": str(module_grid.folder / "token"),
    }
    module_grid.home.mkdir()
    (module_grid.home / "config.toml").write_text('[pool]\nlisten = "127.0.0.1"\n')
    return module_grid


@pytest.fixture(scope="module")
def tab():
    try:
        with chromium() as browser:
            context = browser.new_context(viewport={"width": 1200, "height": 600}, color_scheme="light")
            context.set_default_timeout(1000 * slack(120))
            context.add_init_script(NO_POLLING)
            yield context.new_page()
    except Missing as missing:
        pytest.skip(str(missing))


@pytest.fixture
def page(grid, tab):
    """Signed in. The test fails if a script does, if the page's policy blocks anything, or if it goes out."""
    url, code = invitation(grid)
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(error),
        "console": lambda said: re.search("Security Policy|Trusted", said.text) and faults.append(said.text),
        "request": lambda request: request.url.startswith(url) or faults.append(request.url),
    }
    if not tab.url.startswith(f"{url}#"):
        tab.goto(f"{url}enter#code={code}", wait_until="commit")
    see(tab.locator("#connection"), "Live")
    show(tab, "throughput")  # leaving a view forgets all about it, and is cheaper than a reload
    see(tab.locator("main h2"), ["Throughput"])
    show(tab, "jobs")
    see(tab.locator("main h1"), ["All batches"])
    for event, listener in listeners.items():
        tab.on(event, listener)
    yield tab
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def invitation(grid):
    given = grid.client.connection.call("POST", "web")
    return f"http://127.0.0.1:{given['port']}/", given["code"]


def show(page, address):
    page.evaluate("address => location.hash = address", f"#/{address}")


def submit(grid, script, count=1, **attributes):
    """Its jobs can call `gate NAME`, which returns when the test has written that file."""
    name = f"program{len(list(grid.folder.glob('program*')))}"
    gate = f'gate() {{ until [ -e "{grid.folder}/$1" ]; do sleep 0.5; done; }}'
    program = grid.write(name, f"#!/bin/sh\n{gate}\n{script}\n", 0o755)
    shared = grid.client.template(str(program)) | {"Iwd": str(grid.folder)} | attributes
    own = [
        {"Arguments": f"seed{n}", "Out": f"out.{name}.{n}", "Err": f"err.{name}.{n}"} for n in range(count)
    ]
    return grid.client.submit_ads([shared | own[0], *own[1:]])["cluster"]


def ask(url, method, path, bearer=None, body=None, **headers):
    if bearer:
        headers["Authorization"] = f"Bearer {bearer}"
    with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response


def sign_in(grid):
    url, code = invitation(grid)
    return url, json.loads(ask(url, "POST", "/page/enter", code).text)["secret"]


def builds(grid):
    """The state and detail of each build of software as the page gets them, the latest first."""
    url, secret = sign_in(grid)
    return [
        (row["state"], row["detail"])
        for row in json.loads(ask(url, "POST", "/page/places", secret).text)["builds"]
    ]
