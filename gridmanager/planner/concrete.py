"""Writes a plan as an ordinary DAG. Its jobs name logical files, so each registers its outputs as it ends."""

from __future__ import annotations

import sys
from pathlib import Path

import classads
from classads.arguments import join_arguments, join_environment
from gridmanager.catalog import names
from gridmanager.client import Dag
from gridmanager.client.paths import join_remaps
from gridmanager.client.quoting import literal, unexpanded
from gridmanager.errors import UserError
from gridmanager.planner.planning import Layout, PlannedStep, WorkflowPlan
from gridmanager.planner.workflow import AbstractJob, Profile
from gridmanager.submit.values import double_quoted

_STREAMS = {"stdin": "input", "stdout": "output", "stderr": "error"}
_FINDING_THE_MANAGER = "GRID_HOME, HOME, XDG_STATE_HOME, XDG_CONFIG_HOME, XDG_RUNTIME_DIR, TMPDIR, PYTHONPATH"


def to_dag(plan: WorkflowPlan, layout: Layout, clean: bool = True) -> Dag:
    """The names of the nodes that are added have a `.`, which no job's id has."""
    dag, producers = Dag(), plan.graph.producers
    nodes: list[str] = []
    copies: dict[tuple[str, str], str] = {}

    def url(name: str) -> str:
        own = name in producers
        return names.url(f"{layout.collection}/{name}" if own else plan.files[name].path)

    def copy(kind: str, name: str, commands: dict[str, object]) -> str:
        after = [_node(producer)] if (producer := producers.get(name)) and producer in plan.steps else []
        nodes.append(node := dag.job(f"{kind}.{len(nodes)}", commands, after=after))
        return node

    for job, step in plan.steps.items():
        after = [_node(parent) for parent in plan.graph.parents[job] if parent in plan.steps]
        for key in ((name, step.site) for name in job.inputs if (name, step.site) in plan.stage_in):
            copies[key] = copies.get(key) or copy(
                "stage-in", key[0], transfer(url(key[0]), plan.stage_in[key])
            )
            after.append(copies[key])
        options = {name: value for name, value in _profile(job, step).node.items() if name != "site"}
        try:
            commands = _commands(job, step, {name: url(name) for name in job.inputs}, layout)
            nodes.append(dag.job(_node(job), commands, after=after, **options))
        except UserError as error:
            raise UserError(f"job {job.id}: {error}") from None
    for name, to in plan.stage_out.items():
        commands = transfer(url(name), to, producers[name].outputs[name].register)
        copy("stage-out", name, commands | {"+DataOverwrite": False})
    if clean and nodes:
        dag.job("clean.up", _cleaning(plan, layout), after=nodes)
    return dag


def transfer(url: str, to: str, register: bool = True) -> dict[str, object]:
    return {"data_source": unexpanded(url), "data_destination": unexpanded(to), "data_register": register}


def _node(job: AbstractJob) -> str:
    return f"job.{job.id}" if job.id.upper() in ("PARENT", "CHILD", "ALL_NODES") else job.id


def _profile(job: AbstractJob, step: PlannedStep) -> Profile:
    """As in Pegasus, the transformation catalog overrides the workflow."""
    return step.program.profile.over(job.profile)


def _commands(
    job: AbstractJob, step: PlannedStep, inputs: dict[str, str], layout: Layout
) -> dict[str, object]:
    profile = _profile(job, step)
    # A stream is opened before the program could make its folder.
    flat = {name: name.replace("/", "%2F") for stream, name in job.streams.items() if stream != "stdin"}
    outputs = {
        flat.get(name, name): names.url(
            f"{layout.collection}/{name}", {**output.metadata, "Recipe": step.recipe}
        )
        for name, output in job.outputs.items()
    }
    commands: dict[str, object] = {
        "executable": literal(step.program.path),
        "transfer_executable": step.program.installed_at is None,
        "arguments": double_quoted(literal(join_arguments(job.arguments))),
        "+GridSite": classads.quote(step.site),
        "output": f"logs/{job.id}.out",
        "error": f"logs/{job.id}.err",
        "transfer_output_files": list(outputs) or '""',
        **profile.commands,
    }
    for stream, name in job.streams.items():  # these are files in its sandbox
        commands |= {_STREAMS[stream]: literal(flat.get(name, name)), f"transfer_{_STREAMS[stream]}": False}
    if profile.environment:
        commands["environment"] = double_quoted(literal(join_environment(profile.environment)))
    if inputs:
        commands["transfer_input_files"] = list(inputs.values())
    if nested := {url: name for name, url in inputs.items() if "/" in name}:
        commands["transfer_input_remaps"] = f'"{literal(join_remaps(nested))}"'
    if outputs:
        commands |= {
            "transfer_output_remaps": f'"{literal(join_remaps(outputs))}"',
            "catalog_store": "scratch",
        }
    return commands


def _cleaning(plan: WorkflowPlan, layout: Layout) -> dict[str, object]:
    """The job that erases the scratch files, even last replicas, as provenance can make them again."""
    places = [layout.scratch(), *sorted({layout.scratch(site) for _, site in plan.stage_in})]
    collections = {layout.collection} | {
        names.split(plan.files[n].path)[0] for n, _ in plan.stage_in if n in plan.files
    }
    chosen = " || ".join(f'Collection =?= "{name}"' for name in sorted(collections))
    arguments = ["-P", "-m", "gridmanager.cli", "data", "delete", "--constraint", chosen, "--last-replica"]
    return {
        "universe": "local",
        "executable": Path(sys.executable),
        "arguments": [*arguments, *(f"--from={place}" for place in places)],
        "getenv": _FINDING_THE_MANAGER,
        "error": "logs/clean.up.err",
    }
