"""Turns the KEY=VALUE words of `grid edit` and `grid retry` into each job's own changes."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gridmanager.attributes import ENVIRONMENT_FILE, INHERITED, OVERRIDES, REREAD, SCRIPT
from gridmanager.client import Client

AT_ONCE = 2000
"""Jobs in one request."""

Ad = dict[str, Any]


def requests(
    client: Client,
    ids: Sequence[str],
    constraint: str | None,
    cause: str | None,
    words: Sequence[str],
    retrying: bool,
    afresh: bool,
) -> list[tuple[list[str], Ad]]:
    """The ids and the changes of each request. All are made before any is sent, so a mistake changes nothing.

    A job that is retried after its inherited environment was deleted inherits this process's. With `afresh`,
    one of a batch script gets what that says now.
    """
    from classads.arguments import join_environment
    from gridmanager.submit import reread, revise, values

    asked = ["ClusterId", "ProcId", "DAGFile", OVERRIDES, ENVIRONMENT_FILE, REREAD, SCRIPT]
    jobs: defaultdict[tuple[int, bool], dict[int, Ad]] = defaultdict(dict)
    for ad in client.jobs(ids, constraint, "all" if retrying else "queue", attributes=asked, cause=cause):
        file = ad.get(ENVIRONMENT_FILE, "") if retrying else ""
        jobs[ad["ClusterId"], bool(file) and (bool(client.connection.url) or not os.path.exists(file))][
            ad["ProcId"]
        ] = ad
    made: list[tuple[list[str], Ad]] = []
    for (cluster, inheriting), ads in jobs.items():
        rereading = afresh and any(SCRIPT in ad for ad in ads.values())
        record = client.submit_record(cluster) if words or inheriting or rereading else None
        edits = revise(record if words or inheriting else None, cluster, ads, words, inheriting)
        if record and rereading:
            anew = reread(record, cluster, {proc: ad | edits[proc] for proc, ad in ads.items()})
            edits = {proc: edits[proc] | anew[proc] for proc in ads}
        if inheriting and "DAGFile" in ads.get(0, ()):
            own = {name: value for name, value in os.environ.items() if values.is_text(name + value)}
            edits[0] = edits[0] | {INHERITED: join_environment(own)}
        made += _in_parts(cluster, edits)
    return made


def _in_parts(cluster: int, edits: Mapping[int, Ad]) -> Iterator[tuple[list[str], Ad]]:
    """What the jobs of a request share is said once."""
    procs = list(edits)
    for part in (procs[start : start + AT_ONCE] for start in range(0, len(procs), AT_ONCE)):
        first = edits[part[0]].items()
        shared = {
            name: value for name, value in first if all(_has(edits[proc], name, value) for proc in part)
        }
        own = ((proc, {k: v for k, v in edits[proc].items() if k not in shared}) for proc in part)
        each = {f"{cluster}.{proc}": ad for proc, ad in own if ad}
        yield (
            [f"{cluster}.{proc}" for proc in part],
            {"attributes": shared} | ({"each": each} if each else {}),
        )


def _has(ad: Ad, name: str, value: object) -> bool:
    return name in ad and ad[name] == value and type(ad[name]) is type(value)
