"""Durable single-job submissions from many clients over mutual TLS: `python -m benchmarks.service`.

Each client is a user with a proxy and a connection, and sends its next job when the last is acknowledged.
The jobs wait for a slot that never comes, so only taking them is timed. The manager is then killed, and
every acknowledged job must be there.
"""

import argparse
import os
import sqlite3
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.researcher import Researcher
from tests.testbeds.grid_security import Authority
from tests.testbeds.service import Service

JOB = {
    "Cmd": "/bin/sleep",
    "TransferExecutable": False,
    "Out": "out",
    "Err": "err",
    "RequestCpus": 1,
    "Requirements": '/Expr(TARGET.Site == "later")/',
}


def submit_until(client, deadline):
    """How long each submission took."""
    seconds = []
    while (start := time.perf_counter()) < deadline:
        client.submit_ads([JOB | {"Arguments": str(len(seconds))}])
        seconds.append(time.perf_counter() - start)
    return seconds


def single_commits(path, seconds):
    """The rate of bare SQLite with a durable commit for each row, on the same disk."""
    database = sqlite3.connect(path, isolation_level=None)
    database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; CREATE TABLE jobs (ad TEXT)")
    rows, deadline = 0, time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        database.execute("INSERT INTO jobs VALUES (?)", [str(JOB)])
        rows += 1
    database.close()
    return rows / seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clients", type=int, default=30)
    parser.add_argument("--seconds", type=float, default=10, help="of each round")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    settings = 'sites = ["local"]\nmax_rate = 100_000\nmax_jobs = 10_000_000'
    with (
        Researcher() as operator,
        Authority() as authority,
        Service(operator, authority, settings) as service,
    ):
        clients = [service.client(f"user{number}") for number in range(options.clients)]
        for client in clients:
            client.status()
        manager, acknowledged = psutil.Process(operator.manager()["pid"]), 0
        print(
            f"{options.clients} clients over mutual TLS, on the manager's {os.cpu_count()} cores", flush=True
        )
        for _ in range(options.rounds):
            start, used, own = time.perf_counter(), sum(manager.cpu_times()[:2]), time.process_time()
            with ThreadPoolExecutor(len(clients)) as threads:
                each = threads.map(submit_until, clients, [start + options.seconds] * len(clients))
                seconds = [one for some in each for one in some]
            rate, count = len(seconds) / (time.perf_counter() - start), len(seconds)
            used, own = sum(manager.cpu_times()[:2]) - used, time.process_time() - own
            cuts = statistics.quantiles(seconds, n=100)
            print(
                f"  {rate:6,.0f} a second; median {cuts[49] * 1e3:.0f} ms, 99% within {cuts[98] * 1e3:.0f}; "
                f"CPU for each: manager {used / count * 1e6:.0f} µs, client {own / count * 1e6:.0f}",
                flush=True,
            )
            acknowledged += count
        operator.kill_manager()
        kept = operator.client.status()["jobs"]["idle"]
        print(f"{acknowledged:,} jobs were acknowledged, and {kept:,} are there after a kill")
        assert kept == acknowledged
        bare = single_commits(operator.root / "bare.sqlite", min(options.seconds, 3))
        print(f"Bare SQLite, with a commit for each row: {bare:,.0f} a second")


if __name__ == "__main__":
    main()
