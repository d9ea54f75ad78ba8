"""`grid site`."""

from __future__ import annotations

import contextlib
import json
import os
import re
import sys
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import AsJson, SiteName
from gridmanager.client import ApiError, Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group(
    name="site",
    help="Add and look after the places where jobs run.\n\nExample: grid site add north me@login.example.edu",
)


@app.command()
def add(
    name: Annotated[str, argument("What you will call it.")],
    target: Annotated[
        list[str],
        argument("[user@]host, or a grid_resource such as 'batch slurm HOST'.", metavar="TARGET"),
    ],
    ssh_config: Annotated[str | None, option("Use this file instead of ~/.ssh/config.", "FILE")] = None,
    workdir: Annotated[str | None, option("Scratch space that the compute nodes share.", "FOLDER")] = None,
    setup: Annotated[str | None, option("Shell text that puts the scheduler on PATH.", "LINE")] = None,
    transport: Annotated[str | None, option("asyncssh, in place of the system's ssh.", "NAME")] = None,
    queue: Annotated[str | None, option("For jobs that name no batch_queue.", "NAME")] = None,
    project: Annotated[str | None, option("For jobs that name no batch_project.", "NAME")] = None,
    credential: Annotated[str | None, option("The proxy or token for a gateway.", "FILE")] = None,
    own: Annotated[list[str] | None, option("One of its `settings`.", "KEY=VALUE", "--set")] = None,
    as_json: AsJson = False,
) -> None:
    """Reach a host or a gateway, find its batch system and queues, and save it as a site.

    Example: grid site add north me@login.example.edu --workdir '$SCRATCH/grid'
    """
    from gahp.messages import Code

    if ssh_config and not os.path.isfile(ssh_config):
        raise UserError(f"there is no file {ssh_config}")
    given = {"ssh_config": ssh_config and os.path.abspath(ssh_config), "workdir": workdir, "setup": setup}
    given |= {"transport": transport, "queue": queue, "project": project}
    given |= {"credential": credential and os.path.abspath(credential)}
    settings: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    if own:
        settings["settings"] = dict(map(_assignment, own))
    client, attended = Client(), sys.stdin.isatty()
    try:
        site = client.add_site(name, " ".join(target), settings, without_login=not attended)
    except ApiError as error:
        if error.code not in (Code.NEEDS_LOGIN, Code.UNTRUSTED):
            raise
        try:
            if not attended:
                raise UserError(f"{error}. `grid site add` accepts a new key only in a terminal") from None
            client.log_in(name, _ask)
        except BaseException:
            with contextlib.suppress(UserError):
                client.remove_site(name)
            raise
        site = client.add_site(name, " ".join(target), settings)
    if as_json:
        print(json.dumps(site))
    elif site["State"] == "needs login":
        print(output.plain(f"Added {name}, but could not look at it yet: {site['Reason']}."))
    else:
        print(output.plain(f"Added {name}: {output.site_summary(site)}."))
        print(f"Try it with `grid site test {name}`.")


def _assignment(text: str) -> tuple[str, Any]:
    """The value is a number, true or false if it looks like one, and otherwise text."""
    key, equals, value = text.partition("=")
    if not (key and equals):
        raise UserError(f"--set takes KEY=VALUE, not {text!r}")
    return key, json.loads(value) if re.fullmatch(r"true|false|(0|[1-9][0-9]*)(\.[0-9]+)?", value) else value


@app.command("list")
def listing(as_json: AsJson = False) -> None:
    """List the sites. --json gives their ads, which a job's requirements are matched against.

    Example: grid site list
    """
    sites = Client().sites()
    if as_json:
        return output.show_json_list(sites)
    keys = {"NAME": "Name", "HOST": "Host", "BATCH": "BatchSystem", "STATE": "State"}
    keys |= {"RUNNING": "BatchJobsRunning", "IDLE": "BatchJobsIdle", "IN POOL": "PoolJobsRunning"}
    output.show_table(
        [*keys, "STORED"],
        ([*(site.get(key) or "-" for key in keys.values()), output.stored(site) or "-"] for site in sites),
    )
    return output.show(f"{site['Name']}: {site['Reason']}" for site in sites if site["Reason"])


@app.command()
def clean(name: SiteName) -> None:
    """Free the inputs that a site keeps for later jobs. For `local`, also the snapshots of finished jobs.

    Whatever a job still needs stays, and so do outputs that wait for `grid fetch`.

    Example: grid site clean north
    """
    report = Client().clean_site(name)
    left = f" Jobs there need {output.stored(report['site'])}." if report["site"]["StoreFiles"] else ""
    print(output.plain(f"Freed {output.amount(report['freed'])} at {name}.{left}"))


@app.command()
def login(name: SiteName) -> None:
    """Log in, answering any prompts for a password, code or host key. The login lasts.

    Example: grid site login north
    """
    client = Client()
    client.log_in(name, _ask)
    client.probe_site(name)
    print(output.plain(f"Logged in to {name}."))


@app.command()
def test(
    name: SiteName,
    timeout: Annotated[
        float, option("How long to wait for the scheduler.", "SECONDS", show_default=True)
    ] = 900,
    as_json: AsJson = False,
) -> None:
    """Run a few tiny jobs at a site, and print a report that is fit for a bug report. Exit 1 on a failure.

    Example: grid site test north
    """
    from gridmanager.cli.sitetest import SiteTest

    report = SiteTest(Client(), name, timeout, quiet=as_json).run()
    if as_json:
        print(json.dumps(report))
    raise SystemExit(0 if report["passed"] else 1)


@app.command()
def trust(name: SiteName, off: Annotated[bool, flag("Trust it no longer.", "--off")] = False) -> None:
    """Let Python tasks run at a site. Their results are pickles, with which the site could run code here.

    Example: grid site trust north
    """
    Client().trust_site(name, not off)
    print(output.plain(f"Python tasks {'no longer' if off else 'may now'} run at {name}."))


@app.command()
def remove(
    name: SiteName,
    force: Annotated[bool, flag("Remove its unfinished jobs too.", "--force")] = False,
) -> None:
    """Forget a site, and remove what we left there.

    Example: grid site remove north
    """
    notes = Client().remove_site(name, force)["notes"]
    print(output.plain(f"Removed {name}."))
    output.warn(notes, "note")


def _ask(challenge: dict[str, Any]) -> list[str]:
    import getpass

    for line in challenge["instructions"].splitlines():
        print(output.plain(line), file=sys.stderr)
    answers = []
    for prompt, visible in challenge["prompts"]:
        if sys.stdin.isatty() and not visible:
            answers.append(getpass.getpass(output.plain(prompt)))
            continue
        print(output.plain(prompt), end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline()):
            raise UserError("the site asked a question and there was no answer; run this in a terminal")
        if not sys.stdin.isatty():  # no echo has ended the prompt's line
            print(file=sys.stderr)
        answers.append(answer.rstrip("\r\n"))
    return answers
