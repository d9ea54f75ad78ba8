"""DAGs to rows and back."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import insert, select

from gridmanager.queue.changes import Write
from gridmanager.queue.database import encode
from gridmanager.queue.queue import Queue
from gridmanager.workflows.plan import DagPlan
from gridmanager.workflows.progress import DagProgress, NodeRecord, NodeState, Summary
from gridmanager.workflows.tables import dag_nodes, dag_plans, dags

_DEFAULTS = dataclasses.asdict(NodeRecord())


class StoredDag(NamedTuple):
    packed: bytes
    summary: str
    records: list[tuple[int, str]]

    def load(self, environment: Mapping[str, str] | None = None) -> tuple[DagPlan, DagProgress]:
        """Parse the stored DAG. That is as slow as reading its files, so call it in a thread."""
        plan = DagPlan.unpack(self.packed, environment or {})
        records = {index: _record(json.loads(text)) for index, text in self.records}
        return plan, DagProgress(plan.dag, records, Summary(**json.loads(self.summary)))


class DagStore:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._database = queue.store.database
        self._put_dag = self._database.upsert(dags)
        self._put_node = self._database.upsert(dag_nodes)

    def creation(self, id: int, packed: bytes, summary: Summary) -> list[Write]:
        return [(insert(dag_plans), {"id": id, "plan": packed}), (self._put_dag, _dag_row(id, summary))]

    def save_summary(self, id: int, summary: Summary) -> None:
        self._queue.write(self._put_dag, _dag_row(id, summary))

    def save_nodes(self, id: int, progress: DagProgress) -> None:
        for node in progress.changed:
            values = ((name, getattr(progress[node], name)) for name in _DEFAULTS)
            record = encode({name: value for name, value in values if value != _DEFAULTS[name]})
            self._queue.write(self._put_node, {"dag": id, "node": node.index, "record": record})
        progress.changed.clear()

    def read(self, id: int) -> StoredDag | None:
        self._queue.commit()
        rows = self._database.rows
        query = select(dag_plans.c.plan, dags.c.summary).where(dags.c.id == id, dag_plans.c.id == dags.c.id)
        for packed, summary in rows(query):
            records = rows(select(dag_nodes.c.node, dag_nodes.c.record).where(dag_nodes.c.dag == id))
            return StoredDag(packed, summary, [(row.node, row.record) for row in records])
        return None

    def ids(self) -> list[int]:
        return [row.id for row in self._database.rows(select(dags.c.id).order_by(dags.c.id))]


def _dag_row(id: int, summary: Summary) -> dict[str, Any]:
    return {"id": id, "live": summary.exit_code is None, "summary": encode(dataclasses.asdict(summary))}


def _record(fields: dict[str, Any]) -> NodeRecord:
    return NodeRecord(NodeState(fields.pop("state", NodeState.WAITING)), **fields)
