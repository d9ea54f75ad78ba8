"""The rules for the `retry_*` commands, which raise a job's request when it runs out of memory or time."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import classads
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.growth import MEMORY, TIME, Resource

from . import values
from .job import Ad, JobCommands


def more_memory(job: JobCommands) -> Ad:
    return _growth(job, MEMORY, values.mebibytes)


def more_time(job: JobCommands) -> Ad:
    return _growth(job, TIME, values.seconds)


def _growth(job: JobCommands, resource: Resource, convert: Callable[[str], object]) -> Ad:
    name = f"retry_{resource.command}"
    step, most = job[f"{name}_increase"], job[f"{name}_max"]
    if text := job[name]:
        for other in (f"{name}_increase", f"{name}_max"):
            if job[other] is not None and name not in job.macros.overrides:
                job.warn(other, f"not honoured, because '{name}' lists the amounts")
        try:
            return {resource.listed: _amounts(text, convert)}
        except Invalid as error:
            raise job.error(name, error) from None
    ad: Ad = {} if most is None else {resource.most: most}
    if isinstance(step, classads.Expr) and resource.request.lower() in step.references():
        return ad | {resource.step: step}
    if step is None:
        return ad
    if not isinstance(amount := values.constant(str(step)), int | float) or amount <= 0:
        mend = f"give an amount to add, or an expression such as 2 * {resource.request}"
        raise job.error(f"{name}_increase", f"{shown(str(step))} would not raise the request; {mend}")
    return ad | {resource.step: classads.parse(f"{resource.request} + {amount}")}


def _amounts(text: str, convert: Callable[[str], object]) -> classads.Expr:
    """Amounts with commas between. The last may be an expression, which may have commas of its own."""
    words, amounts = values.unquoted(text).split(","), list[object]()
    while words:
        count = len(words) if "(" in words[0] or "{" in words[0] else 1
        word, words = ",".join(words[:count]).strip(), words[count:]
        if word and (amount := convert(word)) is not None:
            amounts.append(amount)
    numbers = [amount for amount in amounts if isinstance(amount, int)]
    if any(later <= earlier for earlier, later in itertools.pairwise([0, *numbers])):
        raise Invalid(f"each amount in {shown(text)} must be larger than the one before it")
    return classads.parse(f"{{{', '.join(map(str, amounts))}}}")
