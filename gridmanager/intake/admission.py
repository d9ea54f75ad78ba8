"""What a job must pass to enter the queue or to be edited there, and the attributes that we add."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import classads
from classads.arguments import split_environment
from gridmanager.attributes import BY_NAME, SOFTWARE_VARIABLES, Universe
from gridmanager.client import series
from gridmanager.errors import UserError
from gridmanager.intake.authorisation import Authorisation
from gridmanager.intake.callers import Caller
from gridmanager.jobs import intermediates, keywords
from gridmanager.jobs.dependency import SINGLETON_SINCE, WAITING
from gridmanager.jobs.job import FOR_SITES, LOCAL, REMOTE_USER, SNAPSHOT, SNAPSHOT_TIME
from gridmanager.jobs.placename import is_inner
from gridmanager.sites.driver import Driver
from gridmanager.sites.registry import Sites
from gridmanager.submit import transfers

_OURS = frozenset({"clusterid", "procid", "owner", "qdate", "gridstate", "griduser"})
_OURS |= set(map(str.lower, (SNAPSHOT, SNAPSHOT_TIME, WAITING, SINGLETON_SINCE)))
_OURS |= set(map(str.lower, (intermediates.AWAITS, intermediates.REMAKING)))
_PLAIN = frozenset({str, int, float, bool})
_TEXTS = frozenset(name for name, row in BY_NAME.items() if row.literal is str)
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class Occasion(NamedTuple):
    caller: Caller
    site: str | None
    """The one at which the request keeps its jobs."""
    memo: dict[object, Any]
    """Where a rule may keep, under itself, what it learned from the cluster's first job."""
    shared: Mapping[str, Any] | None = None
    """The first job's ad, when a rule is shown a later job's differences from it."""
    editing: bool = False


JUDGED = "judged"
"""The key in a memo of the attributes, in lower case, whose every value a rule must be shown."""
Rule = Callable[[dict[str, Any], Occasion], None]
"""Changes an ad in place, or raises UserError. What it adds is trusted, whoever the caller is."""


class Admission:
    """For one request. With `site`, every job in it is kept at that site."""

    def __init__(
        self,
        sites: Sites,
        site: str | None,
        caller: Caller,
        rules: Sequence[Rule],
        folder: Callable[[int], str],
    ) -> None:
        """`folder` gives a cluster's spool: the Iwd of a job that has none, and a remote user's bounds."""
        self.named: dict[str, Driver] = {}
        """The sites that the jobs name."""
        self.variables: dict[str, str] | None = None
        """What the jobs had as SOFTWARE_VARIABLES."""
        self._caller = caller
        self._rules = rules
        self._folder = folder
        self._occasion = Occasion(caller, site, {})
        self._authorisation = Authorisation(caller, None) if caller.remote else None
        if site and self._authorisation:
            self._authorisation.check_site(site)
        self._sites = sites
        self._site = site and self._note(sites.named(site))
        self._resources: dict[str, str] = {}

    def shared(self, ad: Any, cluster: int, now: int) -> dict[str, Any]:
        self._occasion = Occasion(self._caller, self._site, {})
        self._authorisation = (
            Authorisation(self._caller, self._folder(cluster)) if self._caller.remote else None
        )
        admitted = self.own(ad)
        if "iwd" not in map(str.lower, admitted):
            admitted["Iwd"] = self._folder(cluster)
        self._occasion = self._occasion._replace(shared=admitted)
        keywords.check(admitted)
        for name in ("Cmd", "Iwd"):
            if not isinstance(admitted.get(name), str):
                raise UserError(f"a job needs the attribute {name}")
        ours = {"ClusterId": cluster, "Owner": self._caller.user, "QDate": now, "EnteredCurrentStatus": now}
        if self._caller.remote:
            ours[REMOTE_USER] = self._caller.user
        if self._sites.others(self._caller.remote_user):
            ours[FOR_SITES] = True
        # A pin has already replaced any site that the job names, but for a part of the manager.
        return {"MyType": "Job", "NumJobStarts": 0, "NumJobCompletions": 0} | self._pin() | admitted | ours

    def others(self, ads: Iterable[Any]) -> Iterator[dict[str, Any]]:
        """The differences of the jobs after the first. A series stays one if it can be judged as one."""
        proc = 1
        for ad in ads:
            if self._caller.remote or not isinstance(ad, dict) or series.SIZE not in ad:
                yield self.own(ad)
            elif type(size := ad[series.SIZE]) is not int or not 0 < size <= series.LONGEST:
                raise UserError(f"a series has from 1 to {series.LONGEST:,} jobs")
            elif series.is_sound(ad) and self._occasion.memo.get(JUDGED, set()).isdisjoint(
                map(str.lower, ad)
            ):
                yield self.own({k: v for k, v in ad.items() if k != series.SIZE}) | {series.SIZE: size}
            else:
                yield from map(self.own, series.jobs_of(ad, proc))
            proc += series.size_of(ad)

    def own(self, ad: Any) -> dict[str, Any]:
        if not isinstance(ad, dict):
            raise UserError("a job must be a JSON object")
        if SOFTWARE_VARIABLES in ad:
            ad = dict(ad)
            self._take_variables(ad.pop(SOFTWARE_VARIABLES))
        if self._authorisation:
            ad = self._authorisation.passed(ad, self._occasion.shared)
        for name, value in ad.items():
            _check_name(name)
            if not isinstance(value, str | None) and name.lower() in _TEXTS:
                raise UserError(f"the attribute {name} must be text")
            if type(value) not in _PLAIN or (type(value) is str and value.startswith("/Expr(")):
                _check(name, value)
        if self._rules:
            ad = dict(ad)
            for rule in self._rules:
                rule(ad, self._occasion)
        return {**ad, **self._site_of(ad)}

    def edits(self, attributes: Any) -> dict[str, Any]:
        self._occasion = Occasion(self._caller, self._site, {}, editing=True)
        self._authorisation = Authorisation(self._caller, None) if self._caller.remote else None
        edits = self.own(attributes or {}) | self._pin()
        if "jobstatus" in map(str.lower, edits):
            raise UserError("a job's status cannot be edited; use `grid hold`, `grid release` or `grid rm`")
        return edits

    def _take_variables(self, value: Any) -> None:
        try:
            self.variables = (self.variables or {}) | split_environment(str(classads.from_json(value or "")))
        except (ValueError, TypeError):
            raise UserError(f"the attribute {SOFTWARE_VARIABLES} must be written as Environment is") from None

    def _pin(self) -> dict[str, str]:
        return {"GridSite": self._site} if self._site else {}

    def _site_of(self, ad: Mapping[str, Any]) -> dict[str, Any]:
        inner = transfers.SITE if ad.get("JobUniverse") == Universe.DATA else None
        if not self._caller.remote and is_inner(str(ad.get("GridSite"))):
            inner = inner or ad["GridSite"]
        if inner:
            self._sites.inner.add(inner)
            return {"GridSite": inner}
        if self._site:
            return self._pin() if "GridSite" in ad else {}
        if isinstance(site := ad.get("GridSite"), str):
            self._note(self._sites.named(site))
        elif isinstance(resource := ad.get("GridResource"), str):
            if resource not in self._resources:
                self._resources[resource] = self._note(self._sites.for_resource(resource))
            return {"GridSite": self._resources[resource]}
        elif ad.get("JobUniverse") in Universe.BESIDE_THE_MANAGER:
            return {"GridSite": LOCAL}
        elif "GridResource" in ad:
            return {"GridSite": None}
        return {}

    def _note(self, driver: Driver) -> str:
        self.named[driver.name] = driver
        return driver.name


@functools.lru_cache(maxsize=1024)
def _check_name(name: str) -> None:
    if name.lower() in _OURS or not _NAME.fullmatch(name):
        raise UserError(f"a job cannot set the attribute {name!r}")


def _check(name: str, value: Any) -> None:
    try:
        classads.from_json(value)
    except (ValueError, TypeError) as error:
        raise UserError(f"the attribute {name} is not valid: {error}") from None
