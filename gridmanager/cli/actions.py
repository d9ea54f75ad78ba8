"""`grid rm`, `hold`, `release`, `edit`, `retry` and `reschedule`."""

from __future__ import annotations

import shlex
from typing import Annotated, Any

import typer

from gridmanager.cli.options import Constraint, Ids, SiteOption, flag, option
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = typer.Typer()

Everything = Annotated[bool, flag("Every job in the queue.", "--all", "-a")]
Reason = Annotated[str | None, option("Recorded with the job.", "TEXT")]
Words = Annotated[list[str] | None, typer.Argument(metavar="ID|KEY=VALUE", show_default=False)]


@app.command()
def rm(
    ids: Ids = None,
    constraint: Constraint = None,
    everything: Everything = False,
    force: Annotated[bool, flag("Forget the jobs without a word from their sites.", "--force")] = False,
    reason: Reason = None,
) -> None:
    """Remove jobs. If a site is down, they are removed there when it returns.

    Example: grid rm 12 13.4
    """
    _act("remove", "removed", ids, constraint, everything, reason=reason, force=force)


@app.command()
def hold(
    ids: Ids = None, constraint: Constraint = None, everything: Everything = False, reason: Reason = None
) -> None:
    """Keep jobs from running until they are released. A running job is stopped.

    Example: grid hold 12 --reason 'wrong input'
    """
    _act("hold", "held", ids, constraint, everything, reason=reason)


@app.command()
def release(ids: Ids = None, constraint: Constraint = None, everything: Everything = False) -> None:
    """Let held jobs go on. One that has already finished is fetched, not run again.

    A job that was held for a fault of its files takes them as they are now. Any other keeps its snapshot.

    Example: grid release 12
    """
    _act("release", "released", ids, constraint, everything)


@app.command()
def edit(
    words: Words = None,
    constraint: Constraint = None,
    everything: Everything = False,
    site: SiteOption = None,
) -> None:
    """Change jobs, by submit commands or by attributes. Those waiting at a site are submitted afresh.

    Example: grid edit 12 request_memory=8GB batch_queue=long
    """
    ids, attributes = _split(words)
    if not attributes and not site:
        raise UserError("say what to change, as in `grid edit 12 request_memory=4GB`")
    _act("edit", "edited", ids, constraint, everything, attributes=attributes, site=site)


@app.command()
def retry(
    words: Words = None,
    failed: Annotated[bool, flag("Only jobs that failed, or that a fault has held.", "--failed")] = False,
    same_files: Annotated[
        bool, flag("With the program and inputs that they last had.", "--same-files")
    ] = False,
    constraint: Constraint = None,
    site: SiteOption = None,
) -> None:
    """Run finished jobs again, under the same ids, with any changes and with their files as they are now.

    Example: grid retry 12 --failed request_memory=8GB
    """
    ids, attributes = _split(words)
    if not ids and not constraint:
        raise UserError("say which jobs, as in `grid retry 12 --failed`")
    options = {"failed": failed} | ({"same_files": True} if same_files else {})
    _act("retry", "queued again", ids, constraint, False, attributes=attributes, site=site, **options)


@app.command()
def reschedule(ids: Ids = None, constraint: Constraint = None, everything: Everything = False) -> None:
    """Take back jobs that wait at a site, and place them afresh. Running jobs go on.

    Example: grid reschedule 12
    """
    _act("reschedule", "taken back", ids, constraint, everything)


def _split(words: list[str] | None) -> tuple[list[str], dict[str, Any]]:
    from gridmanager.submit import attributes

    given = words or []
    return [word for word in given if "=" not in word], attributes([word for word in given if "=" in word])


def _act(
    action: str, done: str, ids: list[str] | None, constraint: str | None, everything: bool, **more: Any
) -> None:
    if not (ids or constraint or everything):
        raise UserError("say which jobs: give their ids, --constraint or --all")
    if ids and everything:
        raise UserError("give either ids or --all")
    reply = Client().act(action, ids or (), constraint, **more)
    print(f"{output.plural(reply['changed'], 'job')} {done}.")
    output.warn(reply["notes"], "note")
    if ids and not constraint and not reply["changed"]:
        output.warn([f"`grid q --all {shlex.join(ids)}` shows what state they are in"], "note")
