"""`grid glidein`."""

from __future__ import annotations

import os
import re
import time
from typing import Annotated, Any

from gridmanager.cli.declarations import Group, argument, flag, option
from gridmanager.cli.options import AsJson, Constraint, Ids, SiteName
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

app = Group(
    name="glidein",
    help="Batch jobs that join your personal pool and run your jobs back to back.\n\n"
    "Example: grid glidein start north --count 4",
)

_UNITS = {"s": 1, "m": 60, "": 60, "h": 3600, "d": 86400}


Memory = Annotated[str | None, option("On each node, such as 16GB. Default: the site's.", "SIZE")]
Lease = Annotated[str | None, option("Stop jobs after this long with no word from the manager.", "TIME")]


def _spec(
    cpus: Annotated[int | None, option("Cores on each node. Default: a node's, up to 8.", "N")] = None,
    memory: Memory = None,
    gpus: Annotated[int | None, option("On each node.", "N")] = None,
    nodes: Annotated[int | None, option("Nodes in each glide-in.", "N")] = None,
    length: Annotated[str | None, option("Such as 90m, 4h or 4:00. Default: 1h.", "TIME", "--time")] = None,
    queue: Annotated[str | None, option("The site's queue or partition.", "NAME")] = None,
    link: Annotated[str | None, option("tunnel (the default), tls or folder.", "LINK")] = None,
    idle: Annotated[str | None, option("Leave after this long with no work.", "TIME")] = None,
    lease: Lease = None,
) -> dict[str, Any]:
    """The options that describe a glide-in, as the fields of a request."""
    from gridmanager.submit import attributes

    size = attributes([f"request_memory={memory}"])["RequestMemory"] if memory else None
    if not isinstance(size, int | None):
        raise UserError(f"{memory!r} is not a size, such as 16GB")
    times = {"seconds": _seconds(length), "idle": _seconds(idle), "lease": _seconds(lease)}
    return dict(times, cpus=cpus, memory_mb=size, gpus=gpus, nodes=nodes, queue=queue, link=link)


@app.command(options_of=_spec)
def start(
    site: SiteName,
    count: Annotated[int, option("How many glide-ins.", "N", min=1, show_default=True)] = 1,
    as_json: AsJson = False,
    **spec: Any,
) -> None:
    """Start glide-ins at a site. Each leaves after ten minutes with no work.

    Example: grid glidein start north --count 4 --cpus 32 --time 8h
    """
    started = Client().start_glideins(site, count, **_spec(**spec))
    if as_json:
        return output.show_json_list(started)
    first, last = started[0], started[-1]
    names = first["name"] if count == 1 else f"{first['name']} to {last['name']}"
    return output.show([f"Asked {site} for {output.plural(count, 'glide-in')} ({names}): {_size(first)}."])


@app.command(options_of=_spec)
def auto(
    sites: Annotated[list[str] | None, argument("Default: all your sites.")] = None,
    most: Annotated[
        int | None, option("Glide-ins at once, over all sites. Default: 10.", "N", "--max")
    ] = None,
    core_hours: Annotated[float | None, option("The most to spend, from now on.", "HOURS")] = None,
    off: Annotated[bool, flag("Start no more.", "--off")] = False,
    **spec: Any,
) -> None:
    """From now on, start glide-ins for the jobs that wait. Each leaves after 20 seconds with no work.

    Example: grid glidein auto north south --max 20 --core-hours 5000
    """
    if off:
        Client().provision(None)
        return print("No more glide-ins will be started. Those that run leave when they are idle.")
    plan = {"sites": sites, "most": most, "core_hours": core_hours, **_spec(**spec)}
    return output.show([_plan(Client().provision(plan))])


@app.command("list")
def listing(as_json: AsJson = False) -> None:
    """List the glide-ins.

    Example: grid glidein list
    """
    pool = Client().glideins()
    if as_json:
        return output.show_json_list(pool["glideins"])
    rows = [
        [one["name"], one["site"], one["state"], one["link"], _size(one), one["jobs"], one["batch_id"] or "-"]
        for one in pool["glideins"]
    ]
    heads = ["NAME", "SITE", "STATE", "LINK", "SIZE", "JOBS", "BATCH ID"]
    output.show_table(heads, rows, "There are no glide-ins.")
    return output.show([*([_plan(pool["auto"])] if pool["auto"] else []), *pool["notes"]])


@app.command()
def stop(
    names: Annotated[list[str] | None, argument("Glide-ins or sites. Default: all.")] = None,
    drain: Annotated[bool, flag("Let their running jobs finish first.", "--drain")] = False,
    everything: Annotated[bool, flag("", "--all", "-a", hidden=True)] = False,
) -> None:
    """Stop glide-ins, and revoke their secrets. Their jobs return to the queue.

    Example: grid glidein stop g3 south
    """
    reply = Client().stop_glideins(names or (), drain)
    print(f"{output.plural(reply['changed'], 'glide-in')} {'draining' if drain else 'stopped'}.")
    output.warn(reply["notes"], "note")


@app.command()
def park(
    site: SiteName,
    ids: Ids = None,
    constraint: Constraint = None,
    limit: Annotated[int | None, option("Park at most this many.", "N", min=1)] = None,
) -> None:
    """Put idle jobs in a site's folder, where its glide-ins run them even with this computer off.

    Example: grid glidein park north 12
    """
    client = Client()
    parked = client.act("park", ids or None, constraint, site=site, limit=limit)["changed"]
    moving = 'Parked =?= true && GridState == "submitting"'
    while list(client.jobs(ids or (), moving, limit=1)):
        time.sleep(0.5)
    sent = "Parked =?= true && JobStatus != 5 && GridJobId =!= undefined"
    there = sum(1 for _ in client.jobs(ids or (), sent, "all"))
    print(output.plain(f"{output.plural(min(parked, there), 'job')} parked at {site}."))
    if there < parked:
        raise UserError(f"{parked - there:,} more could not be sent; `grid q` says why")


@app.command()
def invite(
    name: Annotated[str, argument("The Site attribute of the computers that join.")],
    out: Annotated[str | None, option("Default: NAME.pyz.", "FILE", "--out", "-o")] = None,
    policy: Annotated[str | None, option("Lines such as START = KeyboardIdle > 900.", "FILE")] = None,
    trusted: Annotated[bool, flag("Let these computers send back pickles.", "--trusted")] = False,
    cpus: Annotated[int | None, option("Cores to use on each. Default: all.", "N")] = None,
    memory: Memory = None,
    lease: Lease = None,
) -> None:
    """Write a program that joins any computer to your pool. It holds a secret; `stop NAME` revokes it.

    Example: grid glidein invite lab --policy desktop.policy
    """
    from gridmanager.pool.ownerpolicy import read_policy

    rules, path = read_policy(policy) if policy else {}, out or f"{name}.pyz"
    spec = _spec(cpus, memory, lease=lease)
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o700), "wb") as file:
        try:
            invitation = Client().invite(name, policy=rules, trusted=trusted, **spec)
        except BaseException:
            os.unlink(path)
            raise
        file.write(invitation["program"])
    host, port = invitation["addresses"][0]
    print(
        f"Copy {path} to each computer that can reach {host}:{port}, keep it private, and run: python3 {path}"
    )


def _seconds(text: str | None) -> int | None:
    """A bare number is minutes, as it is for sbatch."""
    if text is None:
        return None
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,5}):([0-5]?\d)(?::([0-5]?\d))?", text):
        return sum(int(part) * _UNITS[unit] for part, unit in zip(clock.groups("0"), "dhms", strict=True))
    if not re.fullmatch(r"(\d{1,8}(\.\d+)?[smhd])*(\d{1,8}(\.\d+)?[smhd]?)", text.lower()):
        raise UserError(f"{text!r} is not a time, such as 30s, 90m, 4h or 4:00")
    parts = re.findall(r"([\d.]+)(\D?)", text.lower())
    return round(sum(float(number) * _UNITS[unit] for number, unit in parts))


def _size(spec: dict[str, Any]) -> str:
    cores = output.plural(spec["cpus"], "core") if spec["cpus"] else "all cores"
    parts = [f"{spec['nodes']} nodes of {cores}" if spec["nodes"] > 1 else cores]
    parts += [output.plural(spec["gpus"], "GPU")] * bool(spec["gpus"])
    return ", ".join(parts) + (f" for {output.span(spec['seconds'])}" if spec["seconds"] else "")


def _plan(plan: dict[str, Any]) -> str:
    budget = "no limit on core-hours"
    if plan["core_hours"] is not None:
        budget = f"{plan['committed']:,.1f} of {plan['core_hours']:,g} core-hours spent or reserved"
    return f"Starting up to {plan['most']} glide-ins on demand at {', '.join(plan['sites'])}; {budget}."
