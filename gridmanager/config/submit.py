"""The `[submit]` table: default attributes and admission rules."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any

import classads
from gridmanager.config.readers import Expression, Line, Table, attributes, expression
from gridmanager.config.sites import check_job_attribute

_OURS = ("clusterid", "procid", "owner", "qdate", "gridstate", "griduser")


class SubmitRule(Table, frozen=True):
    when: Expression | None = None
    set: Annotated[Mapping[str, classads.Expr], attributes(Expression, _check_name)] = {}
    require: Expression | None = None
    reason: Line | None = None

    def __post_init__(self) -> None:
        if not self.set and self.require is None:
            raise ValueError("each needs `set` or `require`")


class SubmitConfig(Table, frozen=True):
    defaults: Annotated[Mapping[str, classads.Expr], attributes(_default, _check_name)] = {}
    rules: tuple[SubmitRule, ...] = ()


def _check_name(name: str) -> None:
    if name.lower() in _OURS:
        raise ValueError(f"{name} is set by the manager")
    check_job_attribute(name)


def _default(value: Any) -> classads.Expr:
    if str(given := expression(value)).lower() in given.references() and "." not in str(given):
        raise ValueError(
            f"text needs quotes of its own, as in '\"{value}\"'; for an attribute, write MY.{value}"
        )
    return given
