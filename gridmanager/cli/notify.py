"""`grid notify`."""

from __future__ import annotations

from gridmanager.cli.declarations import Group
from gridmanager.cli.options import AsJson
from gridmanager.client import Client
from gridmanager.reporting import output

app = Group(
    name="notify",
    help="Check the mail, webhook and command under [notify] in config.toml.\n\nExample: grid notify test",
)


@app.command()
def test() -> None:
    """Send each of them a message now, and exit 1 unless all took it.

    Example: grid notify test
    """
    results = Client().connection.call("POST", "notifications/test")
    output.show(f"{one['recipient']}: {one['trouble'] or 'sent'}" for one in results)
    raise SystemExit(int(any(one["trouble"] for one in results)))


@app.command()
def status(as_json: AsJson = False) -> None:
    """List the recipients, with the notices that wait for each, and why the last message did not arrive.

    Example: grid notify status
    """
    rows = Client().connection.call("GET", "notifications")
    if as_json:
        output.show_json_list(rows)
    else:
        empty = "Nobody is notified; see [notify] in config.toml, and `notification` in submit files."
        output.show_table(["RECIPIENT", "WAITING", "TROUBLE"], (list(row.values()) for row in rows), empty)
