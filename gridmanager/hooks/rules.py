"""Applies `[submit]` to each job: its defaults first, and then its rules in order."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import classads
from classads.jsonform import is_expression
from gridmanager.attributes import BY_NAME, Universe, ValueKind
from gridmanager.config.submit import SubmitConfig
from gridmanager.errors import Forbidden, UserError
from gridmanager.intake.admission import JUDGED, Occasion
from gridmanager.jobs.job import REMOTE_USER
from gridmanager.jobs.placename import is_inner
from gridmanager.sites.routes import value_for


class Rules:
    def __init__(self, config: SubmitConfig) -> None:
        self._config = config
        used = [
            e for rule in config.rules for e in (rule.when, rule.require, *rule.set.values()) if e is not None
        ]
        named = {name for given in used for name in given.references()}
        self._judged = _reached(named, classads.ClassAd(config.defaults))
        self._guarded = self._judged | {name.lower() for rule in config.rules for name in rule.set}
        self._read = self._guarded | {"jobuniverse", "gridsite", *map(str.lower, config.defaults)}

    def __call__(self, ad: dict[str, Any], occasion: Occasion) -> None:
        if occasion.editing:
            self._check_edit(ad, occasion)
            return
        if occasion.caller.remote:
            self._check_amounts(ad)
        if occasion.shared is None:
            first = dict(ad)
            changes = self._changes(first, occasion)
            _put(ad, changes, ad)
            occasion.memo[self] = first, changes
            occasion.memo[JUDGED] = _reached(self._read, classads.ClassAd.from_json(ad | first))
        else:
            (first, usual), read = occasion.memo[self], occasion.memo[JUDGED]
            if not read.isdisjoint(map(str.lower, ad)):  # otherwise the first job's outcome is this one's too
                _put(whole := dict(first), ad, first)
                _put(whole, own := self._changes(whole, occasion), whole)
                wanted = {name.lower(): value for name, value in whole.items()}
                _put(
                    ad, {name: wanted.get(name.lower()) for name in (*usual, *own)}, {**occasion.shared, **ad}
                )

    def _check_edit(self, edits: Mapping[str, Any], occasion: Occasion) -> None:
        """An edit is made to many jobs unseen, so it cannot be judged as a submit is."""
        for name in (*edits, *["GridSite"] * bool(occasion.site)) if occasion.caller.remote else ():
            if name.lower() in self._guarded:
                raise Forbidden(f"the operator's rules depend on {name}; submit the job again to change it")

    def _check_amounts(self, ad: Mapping[str, Any]) -> None:
        """An expression could pass the rules now, and have another value when the job runs."""
        for name, value in ad.items():
            judged = name.lower() in self._judged and isinstance(value, str) and is_expression(value)
            if judged and BY_NAME[name.lower()].remote is ValueKind.AMOUNT:
                raise Forbidden(f"the operator's rules depend on {name}; give it as a number")

    def _changes(self, given: Mapping[str, Any], occasion: Occasion) -> dict[str, Any]:
        job = classads.ClassAd.from_json({name: value for name, value in given.items() if value is not None})
        # Judged as admission will judge it, so that no spelling gets a program past the rules.
        if given.get("JobUniverse") == Universe.DATA or is_inner(str(given.get("GridSite"))):
            return {}
        job["Owner"] = occasion.caller.user
        if occasion.caller.remote:
            job[REMOTE_USER] = occasion.caller.user
        if occasion.site:
            job["GridSite"] = occasion.site
        defaults = {name: value for name, value in self._config.defaults.items() if name not in job}
        job.update(defaults)
        changes = classads.ClassAd(defaults)
        for number, rule in enumerate(self._config.rules, 1):
            if rule.when is not None and not rule.when.holds(job):
                continue
            try:
                values = {
                    name: value_for(f"submit rule {number}", name, e, job) for name, e in rule.set.items()
                }
            except ValueError as error:
                raise UserError(str(error)) from None
            for target in (job, changes):
                target.update(classads.ClassAd.from_json(values))
            if rule.require is not None and not rule.require.holds(job):
                why = rule.reason or f"it requires {rule.require}"
                raise UserError(f"submit rule {number} in config.toml refuses the job: {why}")
        return changes.to_json()


def _reached(names: set[str], ad: classads.ClassAd) -> set[str]:
    """These attributes, and those that they read in this ad, also by way of others."""
    read = set[str]()
    while names:
        read |= names
        found = (ad.lookup(name) for name in names)
        names = {name for given in found if given is not None for name in given.references()} - read
    return read


def _put(ad: dict[str, Any], values: Mapping[str, Any], spelled: Mapping[str, Any]) -> None:
    spellings = {name.lower(): name for name in spelled}
    ad.update({spellings.get(name.lower(), name): value for name, value in values.items()})
