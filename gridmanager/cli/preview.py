"""What `--dry-run` prints."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, Any

from gridmanager.attributes import SCRIPT
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.reporting import output

if TYPE_CHECKING:
    from gridmanager.submit import Description


def show_dry_run(description: Description, site: str | None, as_json: bool) -> None:
    """Only a batch script's dry run starts a manager, to ask the sites."""
    from gridmanager.config import Config
    from gridmanager.config.sites import is_resource
    from gridmanager.home import Home
    from gridmanager.jobs.job import LOCAL
    from gridmanager.submit import dry_run

    jobs = list(dry_run(description))
    is_script = SCRIPT in jobs[0]["ad"]
    known = dict.fromkeys([*(Config.read(Home.find().config).sites if site or is_script else ()), LOCAL])
    if site and site not in known and not is_resource(site):
        raise UserError(f"there is no site {site!r}; you have {', '.join(known)}")
    output.warn(description.warnings)
    output.warn(description.notes, "note")
    sites: list[dict[str, Any]] = []
    if is_script and len(known) > 1:
        sites = Client().preview(next(description.jobs(1)), len(jobs), site)
    if as_json:
        return output.show_json_list([jobs[0] | {"sites": sites}, *jobs[1:]] if sites else jobs)
    commands = (shlex.join([str(job["ad"]["Cmd"]), *job["argv"]]) for job in jobs)
    output.show_table(["ID", "COMMAND"], ([f"1.{n}", line] for n, line in enumerate(commands)))
    for each in sites:
        said = (
            f"would be asked: {each['command']}" if each["command"] else f"would get none: {each['obstacle']}"
        )
        print(output.plain(f"{each['site']} {said}"))
    return None
