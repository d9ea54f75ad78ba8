"""The order of a workflow's jobs, from the files that they read and write, and the part that is wanted."""

from __future__ import annotations

import graphlib
from collections.abc import Sequence

from gridmanager.errors import UserError, listed
from gridmanager.planner.workflow import AbstractJob, Workflow


class Graph:
    def __init__(self, workflow: Workflow, want: Sequence[str] = ()) -> None:
        self.replicas = workflow.replicas
        self.producers: dict[str, AbstractJob] = {}
        for job in workflow.jobs:
            for name in job.outputs:
                if (other := self.producers.setdefault(name, job)) is not job:
                    raise UserError(f"both {other.id} and {job.id} make {name}")
        self.parents = {
            job: dict.fromkeys(self.producers[name] for name in job.inputs if name in self.producers)
            for job in workflow.jobs
        }
        for parent, child in workflow.dependencies:
            self.parents[child][parent] = None
        try:
            order = list(graphlib.TopologicalSorter(self.parents).static_order())
        except graphlib.CycleError as error:
            cycle = listed(job.id for job in error.args[1][1:])
            raise UserError(f"these jobs wait for each other: {cycle}") from None
        if unknown := [name for name in want if name not in self.producers]:
            raise UserError(f"no job makes {listed(unknown)}")
        read = {name for job in order for name in job.inputs}
        results = (name for job in order for name, output in job.outputs.items() if output.stage_out)
        self.wanted = dict.fromkeys(want or results)
        """The files that are to end up in the output folder."""
        self.for_effect = {
            job
            for job in order
            if not any(name in read or out.stage_out for name, out in job.outputs.items())
        }
        """The jobs that keep no output, so that no file can show that they have run."""
        self.whole = not want
        needed = {self.producers[name] for name in want} or set(order)
        for job in reversed(order):
            if job in needed:
                needed.update(self.parents[job])
        self.jobs = [job for job in order if job in needed]
        """The jobs that the wanted files could need, parents first."""
        self.names = {name for job in self.jobs for name in (*job.inputs, *job.outputs)}
