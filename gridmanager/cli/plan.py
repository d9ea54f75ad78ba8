"""`grid plan`: from an abstract workflow to a DAG."""

from __future__ import annotations

import gc
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from gridmanager.cli.options import AsJson, Timeout
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = typer.Typer()


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help, show_default=False)


@app.command()
def plan(
    file: Annotated[str, typer.Argument(help="A workflow in Pegasus 5's YAML.", show_default=False)],
    want: Annotated[list[str] | None, _option("--want", "FILE", "Only what this needs. Repeatable.")] = None,
    sites: Annotated[list[str] | None, _option("--site", "NAME", "Where jobs may run. Repeatable.")] = None,
    to: Annotated[str, _option("--output", "LOCATION", "The folder for results; else ./output.")] = "output",
    collection: Annotated[
        str | None, _option("--collection", "NAME", "For the workflow's files; else the workflow's name.")
    ] = None,
    inputs: Annotated[
        list[str] | None, _option("--inputs", "COLLECTION", "Look for inputs here too. Repeatable.")
    ] = None,
    replicas: Annotated[
        str | None, _option("--replicas", "FILE", "A replica catalog; else replicas.yml beside the workflow.")
    ] = None,
    transformations: Annotated[
        str | None, _option("--transformations", "FILE", "Else transformations.yml beside the workflow.")
    ] = None,
    folder: Annotated[
        str | None, _option("--dir", "FOLDER", "For the DAG, logs and scratch; else COLLECTION.plan.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Reuse no result.")] = False,
    keep: Annotated[bool, typer.Option("--no-cleanup", help="Keep the scratch files.")] = False,
    submit: Annotated[bool, typer.Option(help="Start the DAG, or only write it.")] = True,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan, and change nothing.")] = False,
    wait: Annotated[bool, typer.Option("--wait", help="Wait for it, and exit as `grid wait` does.")] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Make a workflow's results, reusing whatever already exists.

    Example: grid plan workflow.yml --want summary.csv --wait
    """
    from gridmanager.catalog import names
    from gridmanager.planner import pegasus
    from gridmanager.planner.concrete import to_dag
    from gridmanager.planner.graph import Graph
    from gridmanager.planner.planning import Layout, make_plan
    from gridmanager.planner.survey import Survey

    if (timeout is not None and not wait) or (wait and not submit):
        raise UserError("--timeout limits --wait, and that needs a DAG that is submitted")
    gc.disable()  # all that is built is kept to the end, so collecting it would only take ever longer
    client, workflow = Client(), pegasus.read(file, transformations, replicas)
    graph = Graph(workflow, want or ())
    collection = names.collection_name(collection or workflow.name)
    layout = Layout(
        collection, Path(folder or f"{collection}.plan").resolve(), names.location(to, os.getcwd())
    )
    layout.check()
    survey = Survey(client, graph, collection, inputs or (), dry_run)
    made = make_plan(graph, survey.files, survey.sites(sites or (), layout.output), layout, force)
    dag, report = to_dag(made, layout, clean=not keep and not want), made.report()
    if made.empty or dry_run:
        return (
            print(json.dumps(report)) if as_json else output.show(map(output.plain, _told(report, dry_run)))
        )
    survey.register()
    (layout.folder / "logs").mkdir(parents=True, exist_ok=True)
    path = dag.write(layout.dag)
    if not as_json:
        output.show(_told(report, False))
    if submit:
        return run_dag(client, path, collection, wait, timeout, report if as_json else None)
    return print(json.dumps(report | {"dag": str(path)}) if as_json else f"Wrote {path}.")


def run_dag(
    client: Client,
    path: Path,
    name: str,
    wait: bool,
    timeout: float | None,
    report: dict[str, Any] | None = None,
) -> None:
    """A new plan knows what exists, so it passes over any rescue file."""
    from gridmanager.cli.dag import wait_for_dag

    dag = client.dags.submit(path, directory=path.parent, name=name, force=True)
    said = f"DAG {dag['id']} submitted, with {output.plural(sum(dag['counts'].values()), 'node')}."
    print(json.dumps(report | {"dag": str(path), "cluster": dag["id"]}) if report else said)
    sys.stdout.flush()
    if wait:
        gc.enable()
        raise typer.Exit(wait_for_dag(client, dag, timeout))


def _told(report: dict[str, Any], in_full: bool) -> Iterator[str]:
    if in_full:
        yield from (f"reuse  {file['name']} ({file['location']})" for file in report["reused"])
        yield from (f"copy   {each['name']} to {each['to']}" for each in report["stage_in"])
        yield from (
            f"run    {job['id']} ({job['name']}) at {job['site']}: {job['why']}" for job in report["jobs"]
        )
        yield from (f"copy   {each['name']} to {each['to']}" for each in report["stage_out"])
    transfers = len(report["stage_in"]) + len(report["stage_out"])
    if report["jobs"] or transfers:
        work = f"{output.plural(len(report['jobs']), 'job')} and {output.plural(transfers, 'transfer')}"
        yield f"Planned {work}; pruned {output.plural(report['pruned'], 'job')}."
    else:
        yield "Nothing to do: the results exist."
