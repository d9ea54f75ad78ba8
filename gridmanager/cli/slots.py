"""`grid status`."""

from __future__ import annotations

from gridmanager.cli.declarations import Group
from gridmanager.cli.options import AsJson, Constraint
from gridmanager.client import Client
from gridmanager.reporting import output

app = Group()


@app.command()
def status(constraint: Constraint = None, as_json: AsJson = False) -> None:
    """List the pool's slots: what each startd has free, and with --json also a slot for each running job.

    Example: grid status --constraint 'GPUs > 0'
    """
    client = Client()
    slots = client.slots(constraint)
    if as_json:
        return output.show_json_list(slots)
    rows = [
        [
            *(slot[key] for key in ("Name", "Site", "State")),
            *(f"{slot[key]}/{slot[f'Total{key}']}" for key in ("Cpus", "Memory", "GPUs")),
            slot.get("JobId") or slot["RunningJobs"],
            output.span(slot["TimeToLive"]) if "TimeToLive" in slot else "-",
        ]
        for slot in output.listed_slots(slots, constraint)
    ]
    heads = ["NAME", "SITE", "STATE", "CPUS", "MEMORY (MiB)", "GPUS", "JOBS", "TIME LEFT"]
    glideins = [] if client.connection.url else client.glideins()["glideins"]
    output.show_table(heads, rows, output.no_slots(constraint, glideins))
    return output.warn(filter(None, [output.unlinked(glideins)]), "note")
