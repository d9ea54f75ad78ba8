"""`grid sbatch`."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import sys
import time

from glidein.durable import replacing
from gridmanager.cli.declarations import Group
from gridmanager.cli.offline import report_after_submit
from gridmanager.cli.preview import show_dry_run
from gridmanager.cli.submitting import queue_jobs, wait_for_cluster
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.home import Home

app = Group()

_KEEP_SECONDS = 30 * 86400
_OURS = ("--site", "--set", "--wrap")
_SWITCHES = ("--parsable", "--quiet", "--test-only", "--wait", "--dry-run")


@app.command(syntax="verbatim", usage="[OPTION...] [SCRIPT [ARG...]]")
def sbatch(rest: list[str]) -> None:
    """Queue a Slurm script, with sbatch's own options and output.

    Among them are --parsable, --array, --dependency, --wrap and --wait. With no script, it is read from
    standard input. There are also --site NAME, and --set KEY=VALUE for a submit command.

    Example: grid sbatch job.sbatch input.dat
    """
    import classads
    from gridmanager.submit import Description, ScriptCall
    from gridmanager.submit.scripts import slurm
    from gridmanager.submit.scripts.directives import Word
    from gridmanager.submit.scripts.translation import COMMAND_LINE

    options, script = slurm.parse([Word(text, COMMAND_LINE) for text in rest], valued=_OURS)
    ours = {name: [option.text for option in options if option.name == name] for name in _OURS}
    theirs = [word for option in options if option.name not in (*_OURS, *_SWITCHES) for word in option.words]
    path, *arguments = [word.text for word in script] or ["-"]
    name = ""
    if ours["--wrap"]:
        if script:
            raise UserError("--wrap stands for the script, so no more words can follow it")
        path = _saved(name := "wrap", os.fsencode(f"#!/bin/sh\n{ours['--wrap'][-1]}\n"))
    elif path == "-":
        path = _saved(name := "sbatch", sys.stdin.buffer.read())
    site = next(reversed(ours["--site"]), None)
    pin = [f"+GridSite={classads.quote(site)}"] if site else []
    call = ScriptCall(arguments, theirs, name, is_certain=True)
    description = Description.read(path, [*ours["--set"], *pin], call=call)
    switches = description.switches | {option.name[2:] for option in options}
    if switches & {"test-only", "dry-run"}:
        return show_dry_run(description, site, as_json=False)
    client, is_quiet = Client(), bool(switches & {"quiet", "parsable"})
    cluster = queue_jobs(client, description, site, with_notes=not is_quiet)["cluster"]
    if "quiet" not in switches or "parsable" in switches:
        print(cluster if "parsable" in switches else f"Submitted batch job {cluster}", flush=True)
    if "wait" in switches and wait_for_cluster(client, cluster, None):
        codes = (job.get("ExitCode") or 0 for job in client.jobs([str(cluster)], scope="all"))
        raise SystemExit(max(1, *codes))
    return None if is_quiet or "wait" in switches else report_after_submit(client)


def _saved(name: str, script: bytes) -> str:
    """The path of a script that had no file. It is kept for a month, so that its jobs can be retried."""
    if not script.strip():
        raise UserError("the script is empty; name one, as in `grid sbatch job.sbatch`")
    home = Home.find()
    home.state.mkdir(0o700, parents=True, exist_ok=True)
    folder = home.spool / "scripts" / hashlib.sha256(script).hexdigest()[:16]
    folder.mkdir(0o700, parents=True, exist_ok=True)
    folder.touch()
    if not (folder / name).exists():
        with replacing(folder / name) as draft:
            draft.write_bytes(script)
    for other in folder.parent.iterdir():
        with contextlib.suppress(OSError):  # another submit is removing it
            if other.stat().st_mtime < time.time() - _KEEP_SECONDS:
                shutil.rmtree(other)
    return str(folder / name)
