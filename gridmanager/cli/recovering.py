"""`grid recover`."""

from __future__ import annotations

import os
from typing import Annotated

from gridmanager.cli.declarations import Group, argument, option
from gridmanager.cli.options import AsJson
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group()


@app.command()
def recover(
    path: Annotated[str | None, argument("A file, or a folder to list.", metavar="PATH")] = None,
    version: Annotated[int | None, option("One from the list.", "N", min=1)] = None,
    as_json: AsJson = False,
) -> None:
    """Get back a file that a job's output replaced, or list such files.

    It is put beside the file that has its name now. If there are several versions, they are listed.

    Example: grid recover results/fit.csv
    """
    if version and not path:
        raise UserError("--version needs the PATH of a file")
    client = Client()
    found = client.replaced(path or "/")
    if path and not as_json and not found:
        raise UserError(f"the store keeps no earlier version of {path}; `grid recover` lists what it has")
    if path and not as_json and (version or (len(found) == 1 and not os.path.isdir(path))):
        return output.show([f"Recovered as {os.path.relpath(client.recover(path, version or 1))}"])
    if as_json:
        return output.show_json_list(found)
    rows = (
        [file["path"], file["version"], f"{file['size']:,}", output.moment(file["replaced"]), file["by"]]
        for file in found
    )
    output.show_table(["PATH", "VERSION", "BYTES", "REPLACED", "BY"], rows, "No replaced file is kept.")
    if path and found:
        output.warn(["`grid recover PATH --version N` gets one back"], "note")
    return None
