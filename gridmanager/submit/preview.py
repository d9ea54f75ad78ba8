"""What `grid submit --dry-run` shows."""

import re
from collections.abc import Iterator
from typing import Any

import classads
from classads.arguments import split_arguments, split_environment
from gridmanager.attributes import BY_NAME, INHERITED, SOFTWARE_VARIABLES

from .description import Description
from .job import Ad

_POLICIES = frozenset(name for name in BY_NAME if name.startswith(("onexit", "periodic")))
_UNSETTLED = re.compile(r"\b(time|random)\s*\(|\btarget\s*\.", re.IGNORECASE)
_STRING = re.compile(r'"(?:[^"\\]|\\.)*"')


def dry_run(description: Description) -> Iterator[dict[str, Any]]:
    """Each job's arguments, environment and whole ad, as cluster 1."""
    first: Ad = {}
    for process, differences in enumerate(description.jobs(1)):
        first = first or differences
        ad: Ad = {"ClusterId": 1, "ProcId": process} | first | differences
        ad = {name: value for name, value in ad.items() if value is not None and name != SOFTWARE_VARIABLES}
        inherited = split_environment(str(classads.from_json(ad.pop(INHERITED, ""))))
        job = classads.ClassAd.from_json(ad)
        expressions = {
            name.lower(): parsed
            for name, value in ad.items()
            if isinstance(parsed := classads.from_json(value), classads.Expr)
        }
        settled = _settled(expressions, {name.lower() for name in ad})
        for name in ad:
            if name.lower() in settled and name.lower() in expressions:
                value = expressions[name.lower()].evaluate(job)
                if value is not classads.ERROR:
                    ad[name] = classads.to_json(value)
        yield {
            "argv": split_arguments(_unescaped(job.evaluate("Arguments"))),
            "env": inherited | split_environment(_unescaped(job.evaluate("Environment"))),
            "ad": ad,
        }


def _unescaped(text: str) -> str:
    """Of the `$$(…)` that a match fills in, this one alone is known already."""
    return text.replace("$$(DOLLARDOLLAR)", "$$")


def _settled(expressions: dict[str, classads.Expr], names: set[str]) -> set[str]:
    """The attributes whose values need neither a machine, nor the clock, nor the job's progress."""
    settled = names - {"jobstatus", *expressions}
    waiting = {
        name: {reference.lower() for reference in expression.references()}
        for name, expression in expressions.items()
        if name not in _POLICIES and not _UNSETTLED.search(_STRING.sub("", str(expression)))
    }
    while ready := [name for name, needs in waiting.items() if needs <= settled and name not in settled]:
        settled.update(ready)
    return settled
