"""Where an executor's tasks may run, and the glide-ins that are started for them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import classads
from gridmanager.attributes import CUSTOM_REQUESTS
from gridmanager.client import Client
from gridmanager.errors import UserError
from gridmanager.executor.modules import PYTHON

LONG_SECONDS = 1800
"""Tasks that ask for this long are batch jobs, which hold no cores while they have no work."""
_LOCAL = "local"
_FOR_SCHEDULERS = ("BatchExtraSubmitArgs", "BatchProject", CUSTOM_REQUESTS)


class Places:
    """Raises UserError unless one of them is trusted."""

    def __init__(self, client: Client, site: str | None, ad: Mapping[str, Any]) -> None:
        self._client, self._site, self._ad = client, site, classads.ClassAd.from_json(ad)
        sites = {each["Name"]: each for each in client.sites()}
        invited = (one for one in client.glideins()["glideins"] if one["site"] not in sites)
        known = {**sites, **{one["site"]: {"Trusted": one["trusted"]} for one in invited}}
        if site and site not in known:
            raise UserError(f"there is no site {site!r}")
        names = [site] if site else [name for name in known if name != _LOCAL or len(sites) == 1]
        self._trusted = [name for name in names if known[name]["Trusted"]]
        self._hosts = [name for name in self._trusted if name in sites and name != _LOCAL]
        self._logins = [name for name in self._hosts if sites[name]["Transport"] != "gateway"]
        if not self._trusted:
            mend = (
                f"`grid site trust {names[0]}` grants that"
                if names[0] in sites
                else "invite it with --trusted"
            )
            raise UserError(
                f"results are pickles, which can run code here, and {site or 'none of your sites'} is "
                f'{"not " * bool(site)}trusted; {mend}, or give site="local" to use this computer'
            )
        self.is_here = self._trusted == [_LOCAL]
        self.pin = _LOCAL if self.is_here else site if site in sites else None
        is_special = any(map(ad.get, _FOR_SCHEDULERS)) or self._number("MinHosts") > 1
        self.are_batch_jobs = is_special or self._number("BatchRuntime") >= LONG_SECONDS

    def requirements(self, has_own_python: bool) -> classads.Expr:
        wanted = ["TARGET.Trusted =?= true"]
        wanted += [f"TARGET.Site == {classads.quote(self._site)}"] if self._site and not self.pin else []
        wanted += [] if self.are_batch_jobs else ["TARGET.Glidein =!= undefined"]
        wanted += [] if has_own_python else [f'TARGET.PythonVersion == "{PYTHON}"']
        wanted += [f"({own})" for own in [self._ad.lookup("Requirements")] if own]
        return classads.parse(" && ".join(wanted))

    def require_python(self) -> None:
        """For tasks that bring none."""
        probed = self._client.connection.call("GET", "pythons")
        versions = {name: probed.get(name) or PYTHON for name in self._trusted}
        if PYTHON not in versions.values():
            found = ", ".join(f"{name} has {version}" for name, version in versions.items())
            raise UserError(
                f"tasks need Python {PYTHON}, as here, but {found}; name another with its `python` setting"
            )

    def provide(self, name: str, most: int, core_hours: float) -> bool:
        """Have glide-ins started for the jobs with this GlideinPlan. False if none will be."""
        if self.are_batch_jobs or not (self._logins and most):
            return False
        spec = {
            "gpus": self._number("RequestGPUs"),
            "queue": self._ad.to_json().get("BatchQueue"),
            "idle": 60,
        }
        spec |= {"cpus": cpus} if (cpus := self._number("RequestCpus")) > 8 or spec["gpus"] else {}
        self._client.provision({"sites": self._logins, "most": most, "core_hours": core_hours, **spec}, name)
        return True

    def _number(self, name: str) -> int:
        return int(value) if isinstance(value := self._ad.evaluate(name), int | float) else 0
