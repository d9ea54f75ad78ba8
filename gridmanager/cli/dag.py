"""`grid dag`: submitting workflows, and looking at them."""

from __future__ import annotations

import json
import os
import shlex
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.offline import report_after_submit
from gridmanager.cli.options import AsJson, Timeout, Wait, require_wait
from gridmanager.cli.progress import submit_progress
from gridmanager.cli.waiting import EXIT_CODES, progress_bar
from gridmanager.client import ApiError, Client, NotRunning
from gridmanager.errors import UserError
from gridmanager.reporting import output

if TYPE_CHECKING:
    from gridmanager.workflows.plan import DagPlan

app = Group(
    name="dag",
    help="Run workflows from DAGMan files.\n\nExample: grid dag submit analysis.dag --wait",
)

Json = Mapping[str, Any]

_ENDED = ("completed", "failed", "removed")
_MOST_SHOWN = 20
_RECENT = 5
_STATES = {
    "done": "done",
    "failed": "failed",
    "futile": "cannot run",
    "pre": "at their PRE script",
    "submitted": "submitted",
    "post": "at their POST script",
    "ready": "ready",
    "waiting": "waiting",
}


def _limit(what: str) -> Any:
    return option(f"At most this many {what}; 0 is no limit.", "N", min=0)


@app.command()
def submit(
    file: Annotated[str, argument("A DAG file.")],
    wait: Wait = False,
    timeout: Timeout = None,
    site: Annotated[str | None, option("For the nodes that name no site.", "NAME", "--site")] = None,
    name: Annotated[str | None, option("Its batch name.", "NAME", "--name")] = None,
    force: Annotated[bool, flag("Start afresh, past any rescue file.", "--force", "-f")] = False,
    rescue: Annotated[str | None, option("Resume from this rescue or save file.", "FILE", "--rescue")] = None,
    use_dag_dir: Annotated[bool, flag("Run in the file's own folder.", "--use-dag-dir")] = False,
    max_jobs: Annotated[int | None, _limit("nodes with jobs in the queue")] = None,
    max_idle: Annotated[int | None, _limit("idle jobs (1,000 unless set)")] = None,
    max_pre: Annotated[int | None, _limit("PRE scripts at once (20 unless set)")] = None,
    max_post: Annotated[int | None, _limit("POST scripts at once (20 unless set)")] = None,
    priority: Annotated[int | None, option("Added to every node's.", "N")] = None,
    always_run_post: Annotated[
        bool, flag("Run POST scripts even after a failed PRE script.", "--always-run-post")
    ] = False,
    dry_run: Annotated[bool, flag("Check the file, and queue nothing.", "--dry-run")] = False,
    as_json: AsJson = False,
) -> None:
    """Run a DAG. If an earlier run left a rescue file, go on from there.

    Example: grid dag submit analysis.dag --max-jobs 200 --wait
    """
    require_wait(wait, timeout)
    if force and rescue:
        raise UserError("give either --force or --rescue")
    directory, file = os.path.split(os.path.abspath(file)) if use_dag_dir else (".", file)
    rescue = rescue and os.path.abspath(rescue)
    if dry_run:
        return _check(_read(file, directory, force=force, rescue=rescue), as_json)
    client = Client()
    options: dict[str, Any] = {"site": site, "name": name, "force": force, "rescue": rescue}
    options |= {"max_jobs": max_jobs, "max_idle": max_idle, "max_pre": max_pre, "max_post": max_post}
    options |= {"priority": priority, "always_run_post": always_run_post or None}
    with submit_progress(client, lambda: "reading the DAG and its submit files"):
        dag = client.dags.submit(file, directory=directory, **options)
    output.warn(dag["warnings"])
    if dag["resumed_from"] and not rescue:
        output.warn([f"going on from {dag['resumed_from']}; --force starts afresh"], "note")
    nodes = sum(dag["counts"].values())
    facts = {"cluster": dag["id"], "nodes": nodes, "resumed_from": dag["resumed_from"]}
    return report_submitted(client, dag, facts if as_json else None, wait, timeout)


@app.command()
def status(
    dag: Annotated[str | None, argument("A DAG's id or name; with none, list the DAGs.")] = None,
    nodes: Annotated[bool, flag("List each of its nodes.", "--nodes", "-n")] = False,
    everything: Annotated[bool, flag("List all that have ended, too.", "--all", "-a")] = False,
    as_json: AsJson = False,
) -> None:
    """Show a DAG's progress, and each failed node with its reason and the end of its stderr.

    Example: grid dag status 12 --nodes
    """
    client = Client()
    if dag is None and not nodes:
        return _overview(client, everything, as_json)
    dag = dag or _latest(client)
    if nodes and as_json:
        output.show_json_list(client.dags.nodes(dag))
    elif nodes:
        rows = map(_node_row, client.dags.nodes(dag))
        output.show_table(["NODE", "STATE", "BATCH", "RETRIES", "DETAIL"], rows)
    elif as_json:
        print(json.dumps(client.dags.status(dag)))
    else:
        output.show(_report(client, found := client.dags.status(dag)))
        output.warn(found["warnings"])
    return None


@app.command()
def graph(
    dag: Annotated[str | None, argument("A DAG's id, name or file; with none, the latest.")] = None,
    file: Annotated[Path | None, option("Write it there.", "FILE", "--output", "-o")] = None,
    format: Annotated[
        str | None, option("DOT, unless the output ends in .svg.", "dot|svg", "--format")
    ] = None,
) -> None:
    """Draw a DAG, coloured by state. A file that has not been submitted is drawn as it would start.

    Example: grid dag graph 12 -o progress.svg
    """
    format = (format or ("svg" if file and file.suffix.lower() == ".svg" else "dot")).lower()
    if format not in ("dot", "svg"):
        raise UserError("the format must be dot or svg")
    client = Client()
    if dag and not dag.isdecimal() and os.path.isfile(dag):
        picture = _draw_file(client, dag, format)
    else:
        picture = client.dags.graph(dag or _latest(client), format)
    if file:
        file.write_text(picture, encoding="utf-8")
    else:
        sys.stdout.write(picture)


def _draw_file(client: Client, file: str, format: str) -> str:
    from gridmanager.workflows import drawing
    from gridmanager.workflows.progress import DagProgress

    try:
        runs = (Client(start=False) if not client.home.database.exists() else client).dags.all()
    except NotRunning:
        runs = []
    for run in reversed(runs):
        same = os.path.realpath(os.path.join(run["directory"], run["file"])) == os.path.realpath(file)
        if same and (run["state"] not in _ENDED or os.path.getmtime(file) < run["submitted"] + 1):
            return client.dags.graph(run["id"], format)
    return (drawing.svg if format == "svg" else drawing.dot)(DagProgress(_read(file, ".").dag))


def _read(file: str, directory: str, **options: Any) -> DagPlan:
    from gridmanager.workflows.plan import DagPlan, DagRequest

    plan = DagPlan.read(DagRequest(file, os.path.abspath(directory), os.environ, **options))
    plan.warn_of_missing_files()
    output.warn(plan.dag.warnings)
    return plan


def _check(plan: DagPlan, as_json: bool) -> None:
    nodes = plan.dag.nodes
    if as_json:
        return output.show_json_list(
            {
                "name": node.name,
                "kind": node.kind,
                "done": node.done,
                "parents": list(dict.fromkeys(parent.name for parent in node.parents())),
                "variables": {variable.name: variable.value for variable in node.variables},
            }
            for node in nodes
        )
    done = sum(node.done for node in nodes)
    after = f" It would go on from {plan.resumed_from}." if plan.resumed_from else ""
    return output.show([f"{plan.dag.file} has {output.plural(len(nodes), 'node')}, {done:,} done.{after}"])


def report_submitted(
    client: Client, dag: Json, facts: Json | None, wait: bool, timeout: float | None
) -> None:
    """Say that the DAG is submitted, or print `facts` as JSON. With `wait`, then exit as `grid wait` does."""
    said = f"DAG {dag['id']} submitted, with {output.plural(sum(dag['counts'].values()), 'node')}."
    print(json.dumps(facts) if facts else said, flush=True)
    if not wait:
        return None if facts else report_after_submit(client)
    with progress_bar() as show:
        report = client.wait([str(dag["id"])], timeout, show)
    now = client.dags.status(dag["id"])
    output.warn(warning for warning in now["warnings"] if warning not in dag["warnings"])
    sys.stderr.writelines(f"{output.plain(line)}\n" for line in _report(client, now))
    raise SystemExit(EXIT_CODES[report["outcome"]])


def _latest(client: Client) -> str:
    if not (outermost := [dag for dag in client.dags.all() if not dag["part_of"]]):
        raise UserError("no DAG has been submitted")
    return str(outermost[-1]["id"])


def _overview(client: Client, everything: bool, as_json: bool) -> None:
    dags = [dag for dag in client.dags.all() if everything or not dag["part_of"]]
    older = [dag for dag in dags[:-_RECENT] if everything or dag["state"] not in _ENDED]
    shown = older + dags[-_RECENT:]
    if as_json:
        return output.show_json_list(shown)
    rows = [[d["id"], d["name"], output.moment(d["submitted"]), d["state"], _tally(d)] for d in shown]
    output.show_table(["DAG", "NAME", "SUBMITTED", "STATE", "NODES"], rows, "There is no DAG.")
    if shown and shown[-1]["state"] != "completed":
        output.show(["", *_report(client, client.dags.status(shown[-1]["id"]))])
    return None


def _tally(dag: Json) -> str:
    counts = dag["counts"]
    return ", ".join(f"{counts[state]:,} {words}" for state, words in _STATES.items() if counts[state])


def _report(client: Client, dag: Json) -> Iterator[str]:
    why = f": {dag['reason'].rstrip('.')}" if dag["reason"] and not dag["held"] else ""
    yield f"DAG {dag['id']} ({dag['name']}) {'' if dag['state'] in _ENDED else 'is '}{dag['state']}{why}."
    yield f"Of {output.plural(sum(dag['counts'].values()), 'node')}: {_tally(dag)}."
    yield from _troubles(client, dag, "")
    if dag["rescue_file"] and dag["state"] != "completed":
        yield f"`grid dag submit {shlex.quote(dag['file'])}` goes on from {dag['rescue_file']}."


def _troubles(client: Client, dag: Json, scope: str) -> Iterator[str]:
    troubled = [*dag["failed"], *dag["held"]]
    for node in troubled[:_MOST_SHOWN]:
        if node["kind"] == "subdag" and (inner := _inner(client, node)):
            yield from _troubles(client, inner, f"{scope}{node['name']}/")
            continue
        tries = f" (the last of {node['retries'] + 1} tries)" if node["retries"] else ""
        held = f"batch {node['cluster']} is held: " if node["activity"] == "held" else ""
        yield f"  {scope}{node['name']}{tries}: {held}{node['reason']}"
        yield from (f"    | {line.expandtabs()}" for line in node["stderr"].splitlines())
    if len(troubled) > _MOST_SHOWN:
        yield f"  ... and more; `grid dag status {dag['id']} --nodes` lists all."


def _inner(client: Client, node: Json) -> Json | None:
    """A sub-DAG, if its own nodes explain its trouble."""
    try:
        inner = client.dags.status(node["cluster"]) if node["cluster"] else None
    except ApiError:
        return None
    return inner if inner and inner["id"] == node["cluster"] and (inner["failed"] or inner["held"]) else None


def _node_row(node: Json) -> list[object]:
    state = (
        node["activity"] if node["state"] in ("submitted", "waiting") and node["activity"] else node["state"]
    )
    parents = ", ".join(node["waits_for"])
    detail = parents and f"{'needed' if state == 'futile' else 'waits for'} {parents}"
    return [node["name"], state, node["cluster"] or "-", node["retries"] or "-", detail or node["reason"]]
