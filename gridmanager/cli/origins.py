"""`grid why FILE` and `grid snapshot`."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from gridmanager import parameters
from gridmanager.cli.declarations import Group, argument
from gridmanager.client import Client
from gridmanager.errors import UserError, listed, timestamp
from gridmanager.reporting import output

app = Group()

_NOW = {
    "same": "It has not changed since.",
    "changed": "It has changed since.",
    "touched": "It may have changed since: it has the same size and ends, but another time.",
    "gone": "It has since been deleted or moved.",
}


@app.command()
def snapshot(
    id: Annotated[str, argument("A snapshot, as `grid why FILE` and `grid results` show it, or a job.")],
    folder: Annotated[str, argument("A new or empty folder.")],
) -> None:
    """Put the code and inputs that a job ran with in a folder.

    Example: grid snapshot 12.3 as-it-ran
    """
    done = Client().check_out(id, folder)
    output.show([f"Wrote {output.plural(done['files'], 'file')} of snapshot {done['snapshot']} in {folder}."])
    if done["lacking"]:
        output.warn([f"not in the store, which does not keep all large files: {listed(done['lacking'])}"])


def explain_file(client: Client, word: str, as_json: bool) -> bool:
    """Tell which job wrote it. False if the word is to be taken for a job or a batch's name."""
    if re.fullmatch(r"[0-9]+([._][0-9]+)?", word):
        return False
    if origin := client.origin(word):
        output.show([json.dumps(origin)] if as_json else _lines(word, origin))
        return True
    if (os.path.lexists(word) or "/" in word) and not any(
        client.jobs([word], scope="all", limit=1, missing_ok=True)
    ):
        what = "is a folder; name a file in it" if os.path.isdir(word) else "came home from no job in history"
        raise UserError(f"{word} {what}")
    return False


def _lines(word: str, origin: Mapping[str, Any]) -> Iterator[str]:
    node = f", node {origin['node']}" if origin["node"] else ""
    job = f"job {origin['job']} ({origin['name']}{node})"
    if origin["now"] == "copy":
        yield f"{word} has the content that {job} wrote as {origin['path']}."
    else:
        verb = "last added to" if origin["appended"] else "written"
        yield f"{word} was {verb} by {job}. {_NOW[origin['now']]}"
    is_stream = origin["output"].startswith("/")
    facts = {
        "output": origin["output"][is_stream:]
        + ", of a run that did not succeed" * (not origin["succeeded"]),
        "came home": timestamp(origin["time"]),
        "site": origin["site"],
        "parameters": parameters.shown(origin["parameters"]),
        "snapshot": origin["snapshot"]
        and origin["snapshot"] + ", which is no longer kept" * (not origin["kept"]),
        "software": origin["software"]
        and origin["software"] + f", lock {origin['lock']}" * bool(origin["lock"]),
        "git commit": origin["commit"],
        "uncommitted": listed(origin["uncommitted"] or ()),
        "also from": origin["others"] and output.some_jobs(origin["others"]),
    }
    yield from (f"  {name:<12} {text}" for name, text in facts.items() if text)
    if origin["kept"]:
        yield f"Next: grid snapshot {origin['snapshot']} snapshot-{origin['snapshot']}"
