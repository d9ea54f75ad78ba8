"""`grid why`."""

from __future__ import annotations

import json
import time
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag
from gridmanager.cli.options import AsJson
from gridmanager.cli.origins import explain_file
from gridmanager.client import Client
from gridmanager.reporting import output
from gridmanager.reporting.rows import event_detail

app = Group()

MOST_EVENTS = 30


@app.command()
def why(
    id: Annotated[str, argument("A job such as 12.3, a batch, a DAG, or a file that a job wrote.")],
    node: Annotated[str | None, argument("A node of that DAG.")] = None,
    everything: Annotated[bool, flag("List every event of a long story.", "--all", "-a")] = False,
    as_json: AsJson = False,
) -> None:
    """Tell a job's story, what it is waiting for, and the command that would help it and its like.

    Of a batch, it takes a job that is held, or else one that waits, runs or has failed. Of a file, it names
    the job that wrote it and what that ran.

    Example: grid why 12.3
    """
    client = Client()
    if node is None and explain_file(client, id, as_json):
        return None
    reply = client.why(id, node, typical=True)
    if as_json:
        return print(json.dumps(reply))
    ad = reply["ad"]
    if node is None or ad.get("DAGNodeName") == node:  # otherwise it has no job, and the story is its DAG's
        print(output.plain(f"{ad['ClusterId']}.{ad['ProcId']} is {ad['GridState']}."))
        output.show(_history([{"time": ad["QDate"], "kind": "submitted"}, *reply["events"]], everything))
    output.show(reply["reasons"])
    told = output.GROUP_OF[ad["GridState"]] in ("failed", "held")
    if len(causes := reply.get("causes", ())) > told:
        output.show(["Its batch has:", *(f"  {line}" for line in output.causes(causes))])
    return output.show(map(_step, reply.get("advice", ())))


def _step(advice: dict[str, Any]) -> str:
    group = f", for {advice['jobs']:,} jobs" * (advice["jobs"] > 1)
    return f"{advice['when']}{group}: {advice['command']}"


def _history(events: list[dict[str, Any]], everything: bool) -> list[str]:
    rows = [
        [time.strftime("%m-%d %H:%M:%S", time.localtime(e["time"])), e["kind"], event_detail(e)]
        for e in events
    ]
    if not everything and len(rows) > MOST_EVENTS + 1:
        rows[1 : 1 - MOST_EVENTS] = [["...", "", f"{len(rows) - MOST_EVENTS:,} more; --all lists them"]]
    return [f"  {line}" for line in list(output.table(["", "", ""], rows))[1:]]
