"""Which batches make up a study."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from sqlalchemy import insert, select

from gridmanager.jobs.study import study_of
from gridmanager.queue.database import Prepared
from gridmanager.queue.schema import clusters, extensions
from gridmanager.queue.selection import Selection
from gridmanager.queue.store import QueueStore, Tally

ADD_EXTENSION = Prepared(insert(extensions))


def batches_of(store: QueueStore, cluster: int) -> list[Tally]:
    """All those in history of the study that this batch begins or extends, in order."""
    study = study_of(store.cluster(cluster))
    later = store.database.rows(select(extensions.c.cluster).where(extensions.c.study == study))
    return store.tallies([study, *(id for (id,) in later)])


def is_extended(store: QueueStore, cluster: int) -> bool:
    """Whether history has a later batch of its study."""
    later = (extensions.c.study == study_of(store.cluster(cluster))) & (extensions.c.cluster > cluster)
    return bool(store.database.rows(select(extensions.c.cluster).where(later).limit(1)))


def whole(store: QueueStore, chosen: Selection) -> Selection:
    """The selection with the rest of each batch's study."""
    ids = frozenset(tally.cluster for id in chosen.clusters for tally in batches_of(store, id))
    return replace(chosen, clusters=ids, jobs=frozenset(job for job in chosen.jobs if job.cluster not in ids))


def nodes_of(store: QueueStore, dag: int, prefix: str = "") -> Iterator[tuple[str, int]]:
    """The name and the cluster of each try of a DAG's nodes, in order, and of those of its sub-DAGs."""
    for (id,) in store.database.rows(
        select(clusters.c.id).where(clusters.c.part_of == dag).order_by(clusters.c.id)
    ):
        ad = store.cluster(id).attributes
        name = f"{prefix}{ad.get('DAGNodeName', id)}"
        if "DAGFile" in ad:
            yield from nodes_of(store, id, f"{name}+")
        elif "DAGScript" not in ad:
            yield name, id
