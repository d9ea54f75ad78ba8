"""`grid rm`, `hold`, `release`, `edit`, `retry` and `reschedule`."""

from __future__ import annotations

import re
import shlex
import sys
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.editing import requests
from gridmanager.cli.extending import note_rest_of_study
from gridmanager.cli.options import CauseOption, Constraint, Ids, SiteOption
from gridmanager.client import Client
from gridmanager.errors import UserError, listed
from gridmanager.reporting import output

app = Group()

Everything = Annotated[bool, flag("Every job in the queue.", "--all", "-a")]
Reason = Annotated[str | None, option("Recorded with the job.", "TEXT")]
Words = Annotated[list[str] | None, argument(metavar="ID|KEY=VALUE")]


@app.command()
def rm(
    ids: Ids = None,
    constraint: Constraint = None,
    cause: CauseOption = None,
    everything: Everything = False,
    force: Annotated[bool, flag("Forget the jobs without a word from their sites.", "--force")] = False,
    reason: Reason = None,
) -> None:
    """Remove jobs. If a site is down, they are removed there when it returns.

    Example: grid rm 12 13.4
    """
    _act("remove", "removed", ids, constraint, everything, cause=cause, reason=reason, force=force)


@app.command()
def hold(
    ids: Ids = None, constraint: Constraint = None, everything: Everything = False, reason: Reason = None
) -> None:
    """Keep jobs from running until they are released. A running job is stopped.

    Example: grid hold 12 --reason 'wrong input'
    """
    _act("hold", "held", ids, constraint, everything, reason=reason)


@app.command()
def release(
    ids: Ids = None, constraint: Constraint = None, cause: CauseOption = None, everything: Everything = False
) -> None:
    """Let held jobs go on. One that has already finished is fetched, not run again.

    A job that was held for a fault of its files takes them as they are now. Any other keeps its snapshot.

    Example: grid release 12
    """
    _act("release", "released", ids, constraint, everything, cause=cause)


@app.command()
def edit(
    words: Words = None,
    constraint: Constraint = None,
    cause: CauseOption = None,
    everything: Everything = False,
    site: SiteOption = None,
) -> None:
    """Change jobs, by submit commands or by attributes. Those waiting at a site are submitted afresh.

    Example: grid edit 12 request_memory=8GB batch_queue=long
    """
    ids, changes = _split(words)
    if not changes and not site:
        raise UserError("say what to change, as in `grid edit 12 request_memory=4GB`")
    _act("edit", "edited", ids, constraint, everything, changes, cause, site=site)


@app.command()
def retry(
    words: Words = None,
    failed: Annotated[bool, flag("Only jobs that failed, or that a fault has held.", "--failed")] = False,
    same_files: Annotated[
        bool, flag("With the program and inputs that they last had.", "--same-files")
    ] = False,
    constraint: Constraint = None,
    cause: CauseOption = None,
    site: SiteOption = None,
) -> None:
    """Run finished jobs again, under the same ids, with any changes and with their files as they are now.

    A name means the latest batch that has it. With --cause, only the jobs that failed in that way.

    Example: grid retry 12 --failed request_memory=8GB
    """
    ids, changes = _split(words)
    if not (ids or cause) and constraint is None:
        raise UserError("say which jobs, as in `grid retry 12 --failed`")
    options = {"failed": failed} | ({"same_files": True} if same_files else {})
    _act("retry", "queued again", ids, constraint, False, changes, cause, site=site, **options)
    if failed or cause or constraint:
        note_rest_of_study(client := Client(), [_latest(client, id) for id in ids], "grid retry {} …")


@app.command()
def reschedule(ids: Ids = None, constraint: Constraint = None, everything: Everything = False) -> None:
    """Take back jobs that wait at a site, and place them afresh. Running jobs go on.

    Example: grid reschedule 12
    """
    _act("reschedule", "taken back", ids, constraint, everything)


def _split(words: list[str] | None) -> tuple[list[str], list[str]]:
    return [word for word in words or () if "=" not in word], [word for word in words or () if "=" in word]


def _act(
    action: str,
    done: str,
    ids: list[str] | None,
    constraint: str | None,
    everything: bool,
    changes: list[str] | None = None,
    cause: str | None = None,
    **more: Any,
) -> None:
    if constraint is not None and not constraint.strip():
        raise UserError("--constraint is empty; give an expression, or leave the option out")
    if not (ids or constraint or cause or everything):
        raise UserError("say which jobs: give their ids, --constraint or --all")
    if ids and everything:
        raise UserError("give either ids or --all")
    client, retrying = Client(), action == "retry"
    parts: list[tuple[Any, dict[str, Any]]] = [(ids or None, {})]
    if changes or retrying:
        chosen = [_latest(client, id) for id in ids or ()] if retrying else ids or []
        parts = requests(
            client, chosen, constraint, cause, changes or [], retrying, retrying and "same_files" not in more
        )
    more |= {"cause": cause} if cause else {}
    replies = [client.act(action, own, constraint, **more, **edits) for own, edits in parts]
    changed = sum(reply["changed"] for reply in replies)
    batches = {
        f"{batch['cluster']} ({batch['name']})": None
        for reply in replies
        for batch in reply.get("batches", ())
    }
    print(f"{output.plural(changed, 'job')} {done}.")
    if batches:
        print(output.plain(f"In batch{'es' * (len(batches) > 1)} {listed(batches, 5)}."), file=sys.stderr)
    output.warn(dict.fromkeys(note for reply in replies for note in reply["notes"]), "note")
    if cause and not changed:
        output.warn(["no job that this applies to has that cause now; `grid why BATCH` lists causes"], "note")
    elif ids and not constraint and not changed:
        output.warn([f"`grid q --all {shlex.join(ids)}` shows what state they are in"], "note")


def _latest(client: Client, id: str) -> str:
    if re.fullmatch(r"[0-9]+([._][0-9]+)?", id):
        return id
    return str(max(batch["cluster"] for batch in client.batches([id])["batches"]))
