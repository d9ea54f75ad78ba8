"""`grid plan`: from an abstract workflow to a DAG."""

from __future__ import annotations

import gc
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import AsJson, Timeout, Wait
from gridmanager.client import Client
from gridmanager.client.client import Json
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()


@app.command()
def plan(
    file: Annotated[str, argument("A workflow in Pegasus 5's YAML.")],
    want: Annotated[list[str] | None, option("Only what this needs. Repeatable.", "FILE", "--want")] = None,
    sites: Annotated[list[str] | None, option("Where jobs may run. Repeatable.", "NAME", "--site")] = None,
    to: Annotated[str, option("The folder for results; else ./output.", "LOCATION", "--output")] = "output",
    collection: Annotated[
        str | None, option("For the workflow's files; else the workflow's name.", "NAME", "--collection")
    ] = None,
    inputs: Annotated[
        list[str] | None, option("Look for inputs here too. Repeatable.", "COLLECTION", "--inputs")
    ] = None,
    replicas: Annotated[
        str | None, option("A replica catalog; else replicas.yml beside the workflow.", "FILE", "--replicas")
    ] = None,
    transformations: Annotated[
        str | None, option("Else transformations.yml beside the workflow.", "FILE", "--transformations")
    ] = None,
    folder: Annotated[
        str | None, option("For the DAG, logs and scratch; else COLLECTION.plan.", "FOLDER", "--dir")
    ] = None,
    force: Annotated[bool, flag("Reuse no result.", "--force")] = False,
    keep: Annotated[bool, flag("Keep the scratch files.", "--no-cleanup")] = False,
    submit: Annotated[bool, flag("Start the DAG, or only write it.")] = True,
    dry_run: Annotated[bool, flag("Show the plan, and change nothing.", "--dry-run")] = False,
    wait: Wait = False,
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
    place = Path(folder or f"{collection}.plan").resolve()
    layout = Layout(collection, place, names.location(to, os.getcwd()))
    layout.check()
    survey = Survey(client, graph, collection, inputs or (), dry_run)
    made = make_plan(graph, survey.files, survey.sites(sites or (), layout.output), layout, force)
    output.warn(
        f"{at} differs from {name}, so another replica is used" for at, name in made.passed_over.items()
    )
    dag, report = to_dag(made, layout, clean=not keep and not want), made.report()
    if made.empty or dry_run:
        return output.show([json.dumps(report)] if as_json else _summary(report, dry_run))
    survey.register()
    (layout.folder / "logs").mkdir(parents=True, exist_ok=True)
    path = dag.write(layout.dag)
    if not as_json:
        output.show(_summary(report, False))
    if submit:
        return run_dag(client, path, collection, wait, timeout, report if as_json else None)
    return print(json.dumps(report | {"dag": str(path)}) if as_json else f"Wrote {path}.")


def run_dag(
    client: Client, path: Path, name: str, wait: bool, timeout: float | None, report: Json | None = None
) -> None:
    """Submit a planned DAG. It ignores rescue files, because the plan leaves out what is done."""
    from gridmanager.cli.dag import report_submitted

    dag = client.dags.submit(path, directory=path.parent, name=name, force=True)
    gc.enable()
    report_submitted(client, dag, report and report | {"dag": str(path), "cluster": dag["id"]}, wait, timeout)


def _summary(report: Json, in_full: bool) -> Iterator[str]:
    if in_full:
        yield from (f"reuse  {file['name']} ({file['location']})" for file in report["reused"])
        yield from (f"copy   {each['name']} to {each['to']}" for each in report["stage_in"])
        yield from ("run    {id} ({name}) at {site}: {why}".format(**job) for job in report["jobs"])
        yield from (f"copy   {each['name']} to {each['to']}" for each in report["stage_out"])
    transfers = len(report["stage_in"]) + len(report["stage_out"])
    if report["jobs"] or transfers:
        work = f"{output.plural(len(report['jobs']), 'job')} and {output.plural(transfers, 'transfer')}"
        yield f"Planned {work}; pruned {output.plural(report['pruned'], 'job')}."
    else:
        yield "Nothing to do: the results exist."
