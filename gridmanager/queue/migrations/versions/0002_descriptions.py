"""Adds descriptions, digests, studies, events' delays and jobs' causes. Files inherited environments.

An old ad does not say which variables were inherited. So its whole Environment moves if that looks like a
shell's, or names a secret.
"""

import json
import os
import re
import zlib
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from alembic import context, op

from classads.arguments import join_environment, split_environment
from glidein.durable import sync_folders, write_whole
from gridmanager.jobs.causes import cause_id
from gridmanager.jobs.job import Cluster, Job, JobId, State

revision = "0002"
down_revision = "0001"

_SHELLS_OWN = {"HOME", "PWD", "SHLVL", "USER", "_"}
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASSW", re.IGNORECASE)
_FILE = "GridEnvironmentFile"


def upgrade() -> None:
    op.create_table(
        "descriptions",
        sa.Column("cluster", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("record", sa.Text, nullable=False),
    )
    op.create_table(
        "digests",
        sa.Column("cluster", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("digest", sa.Text, nullable=False),
    )
    op.create_table(
        "extensions",
        sa.Column("cluster", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("study", sa.BigInteger, nullable=False),
    )
    op.add_column("events", sa.Column("delay", sa.BigInteger, nullable=False, server_default="0"))
    for table in ("jobs", "history"):
        _add_causes(table)
    for table, cluster, proc in (
        ("clusters", "id", "0"),
        ("jobs", "cluster", "proc"),
        ("history", "cluster", "proc"),
    ):
        keys = _run(
            f"SELECT {cluster}, {proc} FROM {table} WHERE ad LIKE :some", some='%"Environment":"%=%'
        ).all()
        where = f"WHERE {cluster} = :cluster AND {proc} = :proc"
        for id, number in keys:
            ad = json.loads(_run(f"SELECT ad FROM {table} {where}", cluster=id, proc=number).scalar_one())
            if moved := _moved(ad, id, f"{table}.{number}"):
                _run(f"UPDATE {table} SET ad = :ad {where}", ad=_encoded(moved), cluster=id, proc=number)
    for (id,) in _run("SELECT id FROM dag_plans").all():
        request, *rest = json.loads(
            zlib.decompress(_run("SELECT plan FROM dag_plans WHERE id = :id", id=id).scalar_one())
        )
        plain = {name: value for name, value in request.pop("environment").items() if _is_text(name + value)}
        ad = json.loads(_run("SELECT ad FROM clusters WHERE id = :id", id=id).scalar_one())
        _run(
            "UPDATE clusters SET ad = :ad WHERE id = :id",
            ad=_encoded(ad | {_FILE: _write(id, "dag", plain)}),
            id=id,
        )
        packed = zlib.compress(json.dumps([request, *rest]).encode())
        _run("UPDATE dag_plans SET plan = :plan WHERE id = :id", plan=packed, id=id)


def _add_causes(table: str) -> None:
    op.add_column(table, sa.Column("cause", sa.Text))
    # The notes that give a job which succeeded a cause are OutputMoved and OutputSkipped.
    telling = "(state IN ('failed', 'held', 'holding', 'removed') OR ad LIKE :notes)"
    store = sa.text(f"UPDATE {table} SET cause = :cause WHERE cluster = :id AND proc = :proc")
    notes = '%"Output%'
    for (id,) in _run(f"SELECT DISTINCT cluster FROM {table} WHERE {telling}", notes=notes).all():
        shared = _run("SELECT ad FROM clusters WHERE id = :id", id=id).scalar()
        cluster = Cluster(id, json.loads(shared or "{}"))
        rows = _run(
            f"SELECT proc, state, ad FROM {table} WHERE cluster = :id AND {telling}", id=id, notes=notes
        )
        jobs = (Job(JobId(id, proc), cluster, State(state), json.loads(ad)) for proc, state, ad in rows)
        op.get_bind().execute(
            store, [{"id": id, "proc": job.id.proc, "cause": cause_id(job)} for job in jobs]
        )
    where = sa.text("cause IS NOT NULL")
    columns = ["cluster", "state", "cause", "proc"]
    op.create_index(f"{table}_by_cause", table, columns, sqlite_where=where, postgresql_where=where)


def _moved(ad: dict[str, Any], cluster: int, name: str) -> dict[str, Any] | None:
    try:
        variables = split_environment(ad.get("Environment") or "")
    except ValueError:  # which its launch reports
        return None
    if not (("PATH" in variables and _SHELLS_OWN & variables.keys()) or any(map(_SECRET.search, variables))):
        return None
    matched = {key: text for key, text in variables.items() if "$$(" in text.replace("$$(DOLLARDOLLAR)", "")}
    plain = {
        key: text.replace("$$(DOLLARDOLLAR)", "$$") for key, text in variables.items() if key not in matched
    }
    kept = {key: value for key, value in ad.items() if key != "MATCH_EXP_Environment"}
    return kept | {"Environment": join_environment(matched), _FILE: _write(cluster, name, plain)}


def _write(cluster: int, name: str, variables: dict[str, str]) -> str:
    path = Path(context.config.attributes["spool"], "environments", str(cluster), name)
    os.makedirs(path.parent, 0o700, exist_ok=True)
    write_whole(path, join_environment(variables).encode())
    sync_folders(path.parents[:3])
    return str(path)


def _is_text(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)


def _encoded(ad: dict[str, Any]) -> str:
    return json.dumps(ad, separators=(",", ":"))


def _run(statement: str, **parameters: object) -> Any:
    return op.get_bind().execute(sa.text(statement), parameters)
