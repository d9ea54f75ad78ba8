"""From a file to the job that wrote it, and to what that job ran."""

from __future__ import annotations

import asyncio
import contextlib
import os
from pathlib import Path
from typing import Any

from gahp.store import Store
from gridmanager import parameters
from gridmanager.attributes import PARAMETERS, SOFTWARE
from gridmanager.client.results import HASHED
from gridmanager.jobs.job import SNAPSHOT, Job
from gridmanager.jobs.software import LOCK
from gridmanager.jobs.study import COMMIT
from gridmanager.manager import Manager
from gridmanager.sandbox import abridged, commits
from gridmanager.sandbox.names import in_real_folder
from gridmanager.sandbox.provenance import OutputFile, Run, index_of

MOST_WRITERS = 1000


async def origin_of(manager: Manager, path: str, digest: str, owner: str | None) -> dict[str, Any] | None:
    """The run that wrote there or, failing that, one that wrote this content elsewhere.

    A remote user, `owner`, has only copies of their outputs, so theirs are known by content alone.
    """
    index, queue = index_of(manager.store), manager.queue
    found = [] if owner else await asyncio.to_thread(_at, manager.store, path)
    if (is_copy := not found) and digest:
        found = await asyncio.to_thread(index.writers_of_content, digest, MOST_WRITERS)
        found.sort(key=lambda each: os.path.basename(each[1].path) != os.path.basename(path))
    jobs = ((queue.get(run.job), run, file) for run, file in found)
    known = [(job, run, file) for job, run, file in jobs if job and owner in (None, job.cluster.remote_user)]
    if not known:
        return None
    job, run, file = known[0]
    whole = queue.get(job.id._replace(cluster=queue.store.whole(job.cluster).id, proc=0)) or job
    holder = job if run.facts[COMMIT] else whole  # a DAG's nodes have its commit
    commit = run.facts[COMMIT] or (whole.text(COMMIT) if whole.id.cluster != job.id.cluster else "")
    others = (r.job for _, r, f in known if is_copy or f.start is not None or f.digest == file.digest)
    return {
        "job": str(run.job),
        "name": job.cluster.name,
        "node": job.text("DAGNodeName") or None,
        "output": file.name,
        "path": os.path.relpath(file.path, job.text("Iwd")) if owner else file.path,
        "time": run.time,
        "succeeded": run.succeeded,
        "appended": file.start is not None,
        "now": "copy" if is_copy else await asyncio.to_thread(_condition, file),
        "others": [str(id) for id in dict.fromkeys(others) if id != run.job],
        "site": run.facts["AssignedSite"],
        "parameters": parameters.decode(run.facts[PARAMETERS]),
        "commit": commit or None,
    } | await asyncio.to_thread(_code, manager.store, run, holder, commit)


def _at(store: Store, path: str) -> list[tuple[Run, OutputFile]]:
    """The latest first; but if the file is again as an earlier run left it, that one."""
    for real in dict.fromkeys((os.path.realpath(path), str(in_real_folder(Path(path))))):
        if found := index_of(store).writers(real, MOST_WRITERS):
            now = OutputFile.at("", Path(real))
            is_whole = now and found[0][1].start is None
            return sorted(found, key=lambda each: bool(now and is_whole and each[1].digest != now.digest))
    return []


def _condition(file: OutputFile) -> str:
    """A large file is not read whole, so one with another time may or may not have changed."""
    if not (now := OutputFile.at("", Path(file.path), file.start, file.size)):
        return "gone"
    if now.digest != file.digest:
        return "changed"
    return (
        "touched" if file.size > HASHED and file.start is None and now.mtime_ns != file.mtime_ns else "same"
    )


def _code(store: Store, run: Run, job: Job, commit: str) -> dict[str, Any]:
    trees, software = abridged.trees_of(store, run.facts[SNAPSHOT]), run.facts[SOFTWARE]
    lock, uncommitted = (trees or {}).get(LOCK + software), None
    if trees and commit and (top := commits.repository_of(commits.folder_of(job))):
        with contextlib.suppress(OSError):  # its files have just been freed
            uncommitted = commits.uncommitted(store, trees, top, commit)
    return {
        "snapshot": run.facts[SNAPSHOT] or None,
        "kept": trees is not None,
        "software": software or None,
        "lock": lock[0].content[:14] if lock else None,
        "uncommitted": uncommitted,
    }
