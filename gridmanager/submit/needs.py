"""The rules for what a job needs beyond cores and memory: time, kinds of GPU, and custom resources."""

from __future__ import annotations

import math
import re

import classads
from gridmanager.attributes import BY_COMMAND, CUSTOM_REQUESTS
from gridmanager.errors import Invalid, shown

from . import times, values
from .job import Ad, JobCommands
from .spelling import meant

_LIMITS = ("batch_runtime", "allowed_job_duration")
_HOUR = 3600
# The attributes by which well-known pools take a time limit, the first foremost, each with its unit in
# seconds or its choices.
TIME_ATTRIBUTES: dict[str, int | dict[str, int]] = {
    "my.allowedjobduration": 1,
    "my.maxruntime": 1,
    "my.requestruntime": 1,
    "my.maxwalltimemins": 60,
    "my.maxwalltime": 60,
    "my.jobflavour": {
        "espresso": 20 * 60,
        "microcentury": _HOUR,
        "longlunch": 2 * _HOUR,
        "workday": 8 * _HOUR,
        "tomorrow": 24 * _HOUR,
        "testmatch": 72 * _HOUR,
        "nextweek": 168 * _HOUR,
    },
    "my.jobdurationcategory": {"medium": 20 * _HOUR, "long": 40 * _HOUR},
}
_GPU_BOUNDS = {
    "gpus_minimum_capability": "Capability >=",
    "gpus_maximum_capability": "Capability <=",
    "gpus_minimum_memory": "GlobalMemoryMb >=",
    "gpus_minimum_runtime": "MaxSupportedVersion >=",
}
_CUSTOM = re.compile(r"request_[a-z]\w+", re.ASCII)


def time_limit(job: JobCommands) -> Ad:
    """The least that the commands give, or else the attributes' limit. An override outranks the file."""
    limits = {name: limit for name in _LIMITS if (limit := job[name]) is not None}
    pools = {key: _pool_limit(job, key) for key in TIME_ATTRIBUTES if job.has(key) and job.text(key)}
    overrides = {BY_COMMAND[key].command if key in BY_COMMAND else key for key in job.macros.overrides}
    chosen = [limit for name, limit in (limits | pools).items() if name in overrides]
    chosen = chosen or [*limits.values()] or [*pools.values()][:1]
    if chosen[1:]:
        least = classads.parse(f"min({{{', '.join(map(str, chosen))}}})")
        chosen = [least if least.references() else least.evaluate()]
    return {"BatchRuntime": chosen[0]} if chosen else {}


def _pool_limit(job: JobCommands, key: str) -> object:
    text, unit = job.text(key), TIME_ATTRIBUTES[key]
    try:
        if isinstance(unit, int):
            return (
                values.seconds(text) if unit == 1 else math.ceil(values.number(values.unquoted(text)) * unit)
            )
        if (choice := values.unquoted(text).lower()) not in unit:
            raise Invalid(f"{shown(text)} is not one of {', '.join(unit)}; or use 'batch_runtime'")
        return unit[choice]
    except Invalid as error:
        raise job.error(key, error) from None


def deferral(job: JobCommands) -> Ad:
    """The time is settled at the submit, so that `time() + 60` does not move on."""
    attribute = "my.deferraltime"
    name, text = (
        (attribute, job.text(attribute)) if job.has(attribute) else ("deferral_time", job["deferral_time"])
    )
    try:
        ad: Ad = {"DeferralTime": times.moment(text, job.macros.now)} if text else {}
    except Invalid as error:
        raise job.error(name, error) from None
    if (window := job["deferral_window"]) is not None:
        if not (text or job.is_partial):
            raise job.error("deferral_window", "it counts from a 'deferral_time'; add one")
        if not isinstance(seconds := values.constant(str(window)), int | float) or seconds < 1:
            raise job.error(
                "deferral_window", "no job starts in no time; give a time such as 10m, or remove it"
            )
        ad["DeferralWindow"] = math.ceil(seconds)
    return ad


def gpus(job: JobCommands) -> Ad:
    given = {name: value for name in ("require_gpus", *_GPU_BOUNDS) if (value := job[name]) is not None}
    if given and job["request_gpus"] is None and not job.has("my.requestgpus") and not job.is_partial:
        raise job.error(next(iter(given)), "the job asks for no GPU; add 'request_gpus = 1'")
    terms = [
        f"{_GPU_BOUNDS.get(name, '')} "
        + (f"({value})" if isinstance(value, classads.Expr) and not _is_number(value) else str(value))
        for name, value in given.items()
    ]
    return {"RequireGPUs": classads.parse(" && ".join(terms))} if terms else {}


def _is_number(value: classads.Expr) -> bool:
    return str(value).replace(".", "").isdigit()


def is_custom_resource(key: str) -> bool:
    return key not in BY_COMMAND and bool(_CUSTOM.fullmatch(key))


def custom_resources(job: JobCommands) -> Ad:
    amounts = {}
    for key in filter(is_custom_resource, dict.fromkeys((*job.macros.definitions, *job.macros.items))):
        if command := meant(key):
            if job.macros.refers_to(key):
                continue
            raise job.error(key, f"not a command; did you mean '{command}'?")
        try:
            if (text := job.text(key)) and text.lower() != "undefined":
                amounts[job.definition(key).name[len("request_") :]] = values.count(text)
        except Invalid as error:
            raise job.error(key, error) from None
    wanted = ",".join(f"{name}:{amount}" for name, amount in sorted(amounts.items()) if amount)
    return {f"Request{name}": n for name, n in amounts.items()} | (
        {CUSTOM_REQUESTS: wanted} if wanted else {}
    )
