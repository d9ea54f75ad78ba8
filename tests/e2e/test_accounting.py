"""`grid usage`, snapshots and `/metrics`, with real jobs."""

import csv
import http.client
import io
import socket
import sqlite3
from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gridmanager.client import ApiError
from tests.credentials.peers import running
from tests.e2e.conformance import Conformance
from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.researcher import until
from tests.testbeds.grid_security import Authority
from tests.testbeds.service import Service

MEASURES_ITSELF = """exec python3 -IS -c '
import time
start = time.time()
while time.process_time() < 0.2:
    pass
time.sleep(1)
print(start, time.time() - start, time.process_time())'
"""
NAME = "=cmd|' /C calc'!A0;@SUM(1)"


def test_totals_agree_with_what_jobs_measured_in_a_glidein_and_as_batch_jobs(grid, plain_host):
    north = Site(grid, "north", plain_host)
    batch = grid.submit(MEASURES_ITSELF, f"batch_name = {NAME}", count=2)
    grid.client.wait()
    north.start("--cpus", 2)
    pooled = grid.submit(MEASURES_ITSELF, f"request_cpus = 2\n{ONLY_IN_POOL}", count=2)
    grid.client.wait()
    north.client.stop_glideins()
    until(lambda: not north.glideins())
    grid.kill_manager()

    told = grid.json("usage", "--by", "site,batch", "--since", "1d")
    glideins, *rows = told["rows"]
    for row, (id, cores) in zip(rows, [(batch, 1), (pooled, 2)], strict=True):
        own = [list(map(float, grid.read(f"out.{id}.{n}").split())) for n in range(2)]
        wall, cpu = sum(one[1] for one in own), sum(one[2] for one in own)
        ads = grid.jobs(id)
        assert (row["site"], row["batch"], row["starts"], row["completed"]) == ("north", id, 2, 2)
        # A job cannot time its own start-up, and a batch job's wrapper has only whole seconds.
        assert wall - 2 * (id == batch) <= row["core_hours"] * 3600 / cores
        assert row["core_hours"] * 3600 / cores <= sum(
            ad["CompletionDate"] + 1 - ad["JobStartDate"] for ad in ads
        )
        assert row["core_hours"] * 3600 == pytest.approx(
            cores * sum(ad["RemoteWallClockTime"] for ad in ads), abs=0.01
        )
        assert row["cpu_hours"] * 3600 == pytest.approx(cpu, abs=0.2)
        assert row["wait_hours"] * 3600 <= sum(one[0] - ads[0]["QDate"] for one in own) + 0.01
    assert (glideins["batch"], glideins["name"], glideins["core_hours"]) == (None, "(glide-ins)", 0)

    sheet = list(csv.DictReader(io.StringIO(grid("usage", "--by", "Batch", "--csv").stdout)))
    assert sheet[1]["name"] == "'=cmd|' /C calc'!A0;'@SUM(1)"
    assert float(sheet[2]["core_hours"]) == rows[1]["core_hours"]
    assert grid("usage", "--by", "batch").stdout.splitlines()[-1].split()[:3] == ["total", "4", "4"]

    grid("database", "snapshot", "now.sqlite")
    with closing(sqlite3.connect(grid.folder / "now.sqlite")) as copy:
        assert copy.execute("SELECT count(*) FROM grid_jobs WHERE name = ?", [NAME]).fetchone() == (2,)
        ((held, filled),) = copy.execute("SELECT sum(glidein_seconds), sum(filled_seconds) FROM usage")
    assert held > 0 and filled == pytest.approx(rows[1]["core_hours"] * 3600, abs=0.01)
    assert glideins["idle_hours"] * 3600 == pytest.approx(max(held - filled, 0), abs=0.01)
    for path, refusal in ((grid.home / "queue.sqlite", "own folder"), (grid.folder / "now.sqlite", "exists")):
        with pytest.raises(ApiError, match=refusal):
            grid.client.connection.call("POST", "snapshot", {"path": str(path)})


def test_metrics_and_usage_reach_only_those_who_may_have_them_and_outlive_history(grid):
    def samples(text):
        families = text_string_to_metric_families(text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    def scrape(token):
        with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
            reply = connection.getresponse()
            return reply.status, reply.read().decode()

    def listening():
        try:
            return scrape("wrong")
        except ConnectionError:
            return None

    with running(Authority) as authority, Service(grid, authority) as service:
        port = service.reserve_ports()[0]
        service.configure(f'sites = ["local"]\nusers.bob.permissions = ["metrics"]\n[metrics]\nport = {port}')
        alice = Conformance(grid.client.description()).watch(service.client("alice"))
        alice.submit_ads([failing := {"Cmd": "/bin/false", "TransferExecutable": False}], key="once")
        grid.submit("true", count=2)
        grid.client.wait()
        grid.submit("true", "hold = true")
        assert until(listening) == (401, "")
        token = grid.home / "metrics.token"
        assert token.stat().st_mode & 0o077 == 0
        seen = samples(scrape(token.read_text())[1])
        assert seen["grid_jobs", "held"] == seen["grid_jobs_failed_total", "local"] == 1
        assert seen["grid_jobs_completed_total", "local"] == 2
        with socket.create_connection(("127.0.0.1", port)) as malformed:
            malformed.sendall(b"GET / HTTP/1.1\r\nAuthorization Bearer " + token.read_bytes() + b"\r\n\r\n")
            assert b" 400 " in malformed.recv(100)
        assert token.read_text() not in grid.log()
        grid.client.act("release")
        grid.client.wait()
        assert samples(grid("metrics").stdout)["grid_jobs_completed_total", "local"] == 3

        assert b"grid_jobs" in b"".join(service.client("bob").connection.stream("GET", "metrics"))
        with pytest.raises(ApiError, match="permission 'metrics'"):
            list(service.client("alice").connection.stream("GET", "metrics"))
        assert [(row["user"], row["starts"]) for row in alice.usage(["user"])["rows"]] == [("alice", 1)]
        assert grid.client.usage(["user"])["total"]["starts"] == 4
        with pytest.raises(ApiError, match=r"one of batch, day, .*colour"):
            alice.usage(["colour"])

        alice.submit_ads([{"Cmd": "/bin/pwd", "TransferExecutable": False, "Out": "unfetched"}])
        grid.submit("true")
        grid.client.wait()
        usage = grid.client.usage(["batch"])
        grid.stop()
        with closing(sqlite3.connect(grid.client.home.database)) as database, database:
            database.execute("UPDATE events SET time = time - 7200 WHERE cluster != 3")
            database.execute("UPDATE clusters SET submitted = submitted - 7200")
        service.configure('[history]\nkeep = "1h"')
        until(lambda: 5 not in [ad["ClusterId"] for ad in grid.jobs()])
        assert [ad["ClusterId"] for ad in grid.jobs()] == [3, 4]
        events = [(event["kind"], event["job"]) for event in alice.feed(0)["events"] if event["job"] != "4.0"]
        assert events == [("forgotten", "1.0")]
        assert alice.submit_ads([failing], key="once")["cluster"] == 1
        assert [ad["ClusterId"] for ad in alice.jobs(scope="all")] == [4]
        assert grid.client.usage(["batch"]) == usage
