"""`grid web` in real Chromium, with real jobs on this computer."""

# ruff: noqa: F811

import contextlib
import http.client
import http.server
import json
import re
import socket
import threading
from urllib.parse import urlsplit

import psutil
import pytest

from gridmanager.api.loopback import MOST_CONNECTIONS
from gridmanager.web.listener import OFFERED
from tests.credentials.peers import make_token
from tests.e2e.conformance import Conformance
from tests.e2e.web_user import HELD, ask, grid, invitation, page, show, sign_in, submit, tab  # noqa: F401
from tests.testbeds.browser import expect, see

MARKUP = "<img/src=x/onerror=document.title=1><b>bold</b>&amp;"


def test_a_jobs_own_progress_and_messages_are_shown_as_text(grid, page):
    script = f"condor_chirp set_job_attr Progress '\"{MARKUP}\"'; condor_chirp ulog 'warmed up'; gate warm"
    batch = submit(grid, script, 1, JobBatchName="chirps", WantIOProxy=True)
    page.get_by_role("navigation", name="Batches").get_by_text("chirps").click()
    see(page.locator(f"tr[data-id='{batch}.0']"), f"progress {MARKUP}")
    page.locator("a.row").first.click()
    see(page.get_by_role("complementary").locator(".story"), "warmed up")
    grid.write("warm", "")
    grid.await_state(f"{batch}.0", "completed")


def test_following_a_sweep_filtering_it_and_holding_and_releasing_a_job(grid, page):
    script = 'echo "begun $1"; gate open.$1; echo "ended $1"; [ $1 != seed2 ] || { echo oops >&2; exit 3; }'
    sweep = submit(grid, script, 4, JobBatchName="sweep")
    rows, chips = page.locator("a.row"), page.get_by_role("navigation", name="States")
    panel = page.get_by_role("complementary")

    page.get_by_role("navigation", name="Batches").get_by_text("sweep").click()
    see(page.locator("h1"), "sweep")
    see(rows, [f"{sweep}.{n}" for n in range(4)])
    see(page.locator(f"tr[data-id='{sweep}.0']"), "running")

    rows.first.click()
    see(panel.locator(".story .badge"), ["submitted", "started"])
    panel.get_by_role("button", name="Hold").click()
    page.get_by_role("dialog").get_by_role("button", name="Hold").click()
    see(panel.locator("header .badge"), ["held"])
    see(panel.locator(".reasons"), "held from the web page")
    see(panel.locator(".advice"), "Next: grid release")
    see(chips, "Held1")
    assert grid.job(f"{sweep}.0")["JobStatus"] == 5
    panel.locator(".advice").get_by_role("button", name="Release").click()
    see(panel.locator(".story"), "released")
    for n in (1, 2, 3):
        grid.write(f"open.seed{n}", "")
    assert grid.await_state(f"{sweep}.0", "running")["NumJobStarts"] == 2

    panel.get_by_role("link", name="Output", exact=True).click()
    see(panel.get_by_role("log"), ["begun seed0"])
    grid.write("open.seed0", "")
    see(panel.get_by_role("log"), ["begun seed0\nended seed0"])
    see(chips.get_by_role("link"), ["All4", "Done3", "Failed1", "Running0", "Idle0", "Held0", "Removed0"])
    see(page.locator(".cause"), "exit code 3")

    chips.get_by_text("Failed").click()
    see(rows, [f"{sweep}.2"])
    rows.first.click()
    see(panel.locator("h2"), f"{sweep}.2")
    panel.get_by_role("link", name="Errors", exact=True).click()
    see(panel.get_by_role("log"), ["oops"])
    panel.get_by_role("link", name="Ad", exact=True).click()
    panel.get_by_role("searchbox").fill("exitcode")
    see(panel.locator(".ad dt, .ad dd"), ["ExitCode", "3"])

    chips.get_by_text("All").click()
    page.get_by_label("Search").fill("SWEEP seed1")
    see(rows, [f"{sweep}.1"])
    page.get_by_label("Search").fill("")
    constraint = page.get_by_label("Constraint")
    constraint.fill("ExitCode == 0 && ProcId > 0")
    constraint.press("Enter")
    see(rows, [f"{sweep}.1", f"{sweep}.3"])
    constraint.fill("ExitCode ==")
    constraint.press("Enter")
    see(page.locator("main").get_by_role("alert"), "not a ClassAd expression")
    page.go_back()
    page.reload()
    see(rows, [f"{sweep}.1", f"{sweep}.3"])

    page.get_by_role("link", name="Throughput").click()
    see(page.locator("tr[data-id=local]"), "local")
    finished = [ad["ExitCode"] == 0 for ad in grid.jobs() if "ExitCode" in ad and ad["JobUniverse"] == 5]
    for place, count in ((1, finished.count(True)), (2, finished.count(False))):
        see(page.locator("tr[data-id=local] td").nth(place), [str(count)])
    expect(page.locator(".chart rect[data-tone=failed]").first).to_be_attached()


def test_paging_selecting_and_removing_by_keyboard(grid, page):
    ads = [HELD | {"JobBatchName": "many"}, *({"Arguments": "odd" * (n % 2)} for n in range(1, 230))]
    batch = grid.client.submit_ads(ads)["cluster"]
    rows, keys, footer = page.locator("a.row"), page.keyboard, page.locator("footer")
    see(page.locator(".entry").nth(1), "many")
    keys.press("]")
    see(page.locator("h1"), "many")
    for key, first, last in ((None, 0, 99), ("n", 100, 199), ("n", 200, 229), ("p", 100, 199), ("p", 0, 99)):
        key and keys.press(key)
        see(rows, [f"{batch}.{n}" for n in range(first, last + 1)])
        expect(page.locator(".jobs")).to_have_attribute("aria-busy", "false")

    for key in ("j", "j", "Enter"):
        keys.press(key)
    see(page.locator(".panel h2"), f"Job {batch}.1")
    keys.press("j")
    see(page.locator(".panel h2"), f"Job {batch}.2")
    keys.press("Escape")
    expect(page.locator(".panel")).to_be_hidden()
    keys.press("x")
    see(footer, "1 selected")
    keys.press("d")
    see(page.get_by_role("dialog"), f"Remove job {batch}.2 of batch {batch} (many)?")
    keys.press("Enter")  # on Cancel

    keys.press("/")
    keys.type("odd")
    keys.press("Enter")
    see(rows.nth(1), [f"{batch}.3"])
    keys.press("Escape")
    keys.press("a")
    see(footer, "115 selected")
    keys.press("d")
    expect(page.get_by_role("dialog")).to_be_visible()
    for key in ("Tab", "Enter"):
        keys.press(key)
    see(page.locator("#toast"), "Removed 115 jobs")
    assert [ad["ProcId"] for ad in grid.jobs(batch) if ad["JobStatus"] == 3] == list(range(1, 230, 2))

    page.get_by_label("Search").fill("")
    page.get_by_role("button", name="Remove all").click()
    page.get_by_role("dialog").get_by_role("button", name="Remove").click()
    see(page.get_by_role("navigation", name="States"), "Removed230")

    def brightness():
        return int(
            page.evaluate("getComputedStyle(document.documentElement).backgroundColor")[4:].split(",")[0]
        )

    assert brightness() > 200
    keys.type("tt")
    assert brightness() < 50
    keys.press("t")
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50


def test_markup_in_a_job_or_a_dag_stays_text(grid, page):
    def stays_text(locator):
        see(locator, MARKUP)
        assert page.locator("main :is(img, b, script)").count() == 0

    script = f"printf '\\033[31m%s\\033[0m\\n10%%\\r100%%\\n' '{MARKUP}'"
    batch = submit(grid, script, JobBatchName=MARKUP, JobStatus=5, HoldReason=MARKUP)
    show(page, f"jobs?batch={batch}&job={batch}.0")
    for place in (".entry[aria-current]", "h1", ".panel .facts", "tbody", ".reasons"):
        stays_text(page.locator(place))
    grid.client.act("release", [str(batch)], reason=MARKUP)
    stays_text(page.locator(".story"))
    page.get_by_role("link", name="Ad", exact=True).click()
    stays_text(page.locator(".ad"))
    page.get_by_role("link", name="Output", exact=True).click()
    see(page.get_by_role("log"), [f"{MARKUP}\n100%"])

    grid.write("node.sub", "executable = /bin/true\nhold = $(held:false)\nqueue\n")
    name = f"</text></svg>{MARKUP}"
    lines = [
        f"JOB {name} node.sub",
        f'VARS {name} held="true"',
        "JOB last node.sub",
        f"PARENT {name} CHILD last",
    ]
    dag = grid.client.dags.submit(
        grid.write("two.dag", "\n".join(lines)), directory=grid.folder, environment={}
    )
    show(page, f"dags?dag={dag['id']}")
    first, last = (page.locator(".canvas g").nth(n) for n in (0, 1))
    expect(first).to_have_attribute("data-tone", "held")
    expect(last).to_have_attribute("data-tone", "idle")
    stays_text(first)
    assert page.locator(".canvas .edge").count() == 1
    first.click()
    stays_text(page.locator("tr[aria-current]"))
    grid.client.act("release", [str(next(grid.client.dags.nodes(dag["id"]))["cluster"])])
    expect(last).to_have_attribute("data-tone", "done")
    page.locator(".centre").get_by_role("link", name="Jobs").click()
    see(page.locator("td.name"), ["last", name, "two.dag"])


def test_a_long_output_shows_its_end_without_being_read_whole(grid, page):
    batch = submit(grid, "yes 0123456789abcde | head -c 40000000; echo the end")
    grid.await_state(f"{batch}.0", "completed")
    reads = []
    page.on("request", count := lambda request: "/stdout/" in request.url and reads.append(request.url))
    show(page, f"jobs?job={batch}.0&tab=stdout")
    see(page.locator(".output .note"), f"grid logs {batch}.0")
    page.remove_listener("request", count)
    assert page.get_by_role("log").evaluate("log => log.textContent.slice(-12)") == "cde\nthe end\n"
    assert len(reads) < 25


def test_sites_slots_and_credentials(grid, page):
    token = make_token(2 * 3600)
    grid.write("token", token, 0o600)
    batch = submit(grid, "gate open.token", ScitokensFile="token")
    grid.await_state(f"{batch}.0", "running")
    page.keyboard.press("2")
    see(page.get_by_role("table", name="Sites").locator("a.row"), ["local"])
    see(page.get_by_role("table", name="Slots"), re.compile("unclaimed.*1 of "))
    page.get_by_label("Constraint").fill("TotalCpus < 0")
    page.keyboard.press("Enter")
    see(page.locator("main"), "No slot matches")

    with page.expect_response("**/page/credentials") as reply:
        page.get_by_role("link", name="Credentials").click()
    assert token.rpartition(".")[2] not in reply.value.text()
    see(page.locator("tbody tr"), re.compile(f"token *ends soon *1h .*by hand *batch {batch}"))
    grid.write("token.new", make_token(50 * 3600), 0o600).replace(grid.folder / "token")
    see(page.locator("tbody tr"), re.compile("valid *2d 01h"))
    grid.write("open.token", "")
    grid.await_state(f"{batch}.0", "completed")


def test_the_listener_wants_its_secret_its_own_origin_and_one_of_its_routes(grid):
    url, code = invitation(grid)
    port = urlsplit(url).port
    listening = [c.laddr for c in psutil.Process(grid.manager()["pid"]).net_connections() if not c.raddr]
    assert [address.ip for address in listening if address.port == port] == ["127.0.0.1"]
    assert ask(url, "GET", "/v1/dags", code).status == 401
    secret = json.loads(ask(url, "POST", "/page/enter", code.lower()).text)["secret"]
    assert ask(url, "POST", "/page/enter", code).status == 401

    def concrete(operation):
        method, path = operation.split()
        return method, re.sub(r"\{.*\}", "1", path.replace("{id}/{stream", "1/stdout/{"))

    pages = "jobs batches job places throughput proposals/verb proposals/advice actions outcomes"
    own = (*(f"POST /page/{name}" for name in pages.split()), "GET /page/credentials")
    for operation in (*OFFERED, *own):
        assert {ask(url, *concrete(operation), wrong).status for wrong in (None, secret[:-1])} == {401}
    others = set(map(concrete, Conformance(grid.client.description()).operations)) - set(
        map(concrete, OFFERED)
    )
    assert ("POST", "/v1/jobs/edit") in others
    for method, path in (
        *others,
        ("POST", "/v1/dags"),
        ("POST", "/v1/web"),
        ("GET", "/../authentication.py"),
    ):
        assert ask(url, method, path, secret).status in (404, 405), path

    for status, headers in (
        (200, {}),
        (200, {"Host": "localhost:1234", "Origin": "http://localhost:1234"}),
        (403, {"Host": f"127.0.0.1.example.org:{port}"}),
        (403, {"Origin": f"http://127.0.0.1:{port + 1}"}),
        (403, {"Origin": "null"}),
        (403, {"Sec-Fetch-Site": "same-site"}),
    ):
        response = ask(url, "GET", "/v1/dags", secret, **headers)
        assert response.status == status, headers
        assert response.headers["Content-Security-Policy"].startswith("default-src 'none'")
    for path, body in (
        *(("jobs", {name: value}) for name, value in (("group", "x"), ("after", "x"), ("batch", 1 << 70))),
        ("batches", {"limit": 0}),
        ("throughput", {"span": 1}),
    ):
        assert ask(url, "POST", f"/page/{path}", secret, body).status == 400, body

    with socket.create_connection(("127.0.0.1", port)) as malformed:
        malformed.sendall(f"GET / HTTP/1.1\r\nAuthorization Bearer {secret}\r\n\r\n".encode())
        assert b" 400 " in malformed.recv(100)
    assert secret not in grid.log()
    assert code not in grid.log()

    with contextlib.ExitStack() as held, pytest.raises(ConnectionError):
        for _ in range(MOST_CONNECTIONS + 1):
            connection = held.enter_context(contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)))
            connection.request("GET", "/icon.svg")
            connection.getresponse().read()
    grid.client.connection.call("DELETE", "web")


def test_a_page_on_another_port_gets_nothing_and_chooses_nothing(grid, page):
    url, heard = page.url.partition("#")[0], []

    class Neighbour(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(f'<a href="{url}#/sites?where=true">link</a>'.encode())

        def log_message(self, *_):
            pass

    batch = grid.client.submit_ads([HELD])["cluster"]
    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as server,
        page.context.new_page() as other,
    ):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        other.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
        assert (heard[0]["Cookie"], other.evaluate("localStorage.length")) == (None, 0)
        post = "([url, body]) => fetch(url, {method: 'POST', mode: 'no-cors', body}).catch(() => {})"
        key = json.loads(ask(url, "POST", "/page/proposals/verb", sign_in(grid)[1], {"verb": "remove"}).text)[
            "key"
        ]
        other.evaluate(post, [f"{url}page/actions", json.dumps({"key": key})])
        assert grid.job(batch)["JobStatus"] == 5
        other.get_by_role("link").click()
        see(other.locator("#connection"), "Live")
        assert other.url == f"{url}#/jobs"


def test_the_command_opens_a_browser_with_no_secret_in_its_arguments_and_stops_the_page(grid, tab):
    grid.env["BROWSER"] = str(grid.write("browser", '#!/bin/sh\necho "$@" > arguments\n', 0o755))
    old_url, old_secret = sign_in(grid)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = grid("web", "--port", taken.getsockname()[1], code=2)
    assert "Address already in use" in refused.stderr
    assert ask(old_url, "GET", "/v1/dags", old_secret).status == 200

    said = grid("web", "--browser").stdout
    launcher = grid.client.home.sockets() / "web.html"
    assert grid.read("arguments") == f"{launcher.as_uri()}\n"
    assert launcher.stat().st_mode & 0o777 == 0o600
    tab.goto(f"{old_url}icon.svg")
    tab.evaluate("localStorage.clear()")
    tab.goto(launcher.as_uri(), wait_until="commit")
    see(tab.locator("#connection"), "Live")
    assert tab.url == f"{old_url}#/jobs"

    tab.goto(f"{old_url}icon.svg")
    tab.evaluate("localStorage.secret = 'of an earlier manager'")
    tab.goto(old_url, wait_until="commit")
    tab.get_by_label("Code").fill("2222-2222-2222-2222")
    tab.keyboard.press("Enter")
    see(tab.get_by_role("alert"), "wrong, used or too old")
    tab.get_by_label("Code").fill(re.search(r"code: (\S+)", said)[1])
    tab.keyboard.press("Enter")
    see(tab.locator("#connection"), "Live")

    assert "stopped" in grid("web", "--stop").stdout
    see(tab.get_by_role("alert"), "does not answer")
    tab.goto("about:blank")
    assert ask(invitation(grid)[0], "GET", "/v1/dags", old_secret).status == 401
