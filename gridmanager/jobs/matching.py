"""Whether a slot, a site or one of its nodes has what a job needs. All places share these rules."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping

from classads import ClassAd, Expr
from gridmanager.attributes import CUSTOM_REQUESTS, SOFTWARE
from gridmanager.jobs import container, software
from gridmanager.jobs.job import ACTIVE, STOPPING, Job

ATTRIBUTES = ("RequireGPUs", SOFTWARE, container.IMAGE, CUSTOM_REQUESTS)
"""What is read of a job here, beside its requirements and sizes."""
ANY_NODE = "*"
"""Stands for a node that the job does not name."""
_REQUEST = re.compile(r"([A-Za-z]\w*):([0-9]{1,18})", re.ASCII)
_HOST = re.compile(r'(?<=[", ])[\w-]+(?:\.[\w-]+)*(?=[", ])', re.ASCII)
_TEXT = re.compile(r'"(?:[^"\\]|\\.)*"')
_GPU_PREFIX = "gpus_"


class Clause:
    """One of the terms that `&&` joins in a job's Requirements."""

    def __init__(self, expression: Expr, job: ClassAd) -> None:
        self.expression = expression
        self.reads: set[str] = set()
        """The attributes that it refers to, also by way of the job's own."""
        self._job = job
        parts = [expression]
        for part in parts:
            names, self.reads = part.references() - self.reads, self.reads | part.references()
            parts += (found for name in names if (found := job.lookup(name)) is not None)
        self._source = " ".join(map(str, parts)) if "machine" in self.reads else ""
        self.hosts = [host for text in _TEXT.findall(self._source) for host in _HOST.findall(text)]
        """The words in it that could be nodes' names."""

    def holds(self, ad: ClassAd) -> bool:
        """Where the ad names no Machine, the job could land on any, so it must hold for all."""
        if "machine" not in self.reads:
            return self.expression.holds(self._job, ad)
        if isinstance(machine := ad.evaluate("Machine"), str):
            return self.holds_on(machine, ad)
        return all(self.holds_on(name, ad) for name in (ANY_NODE, *self.hosts)) and (
            "regexp" not in self._source.lower()
        )

    def holds_on(self, machine: str, ad: ClassAd) -> bool:
        """A node has its name with and without its domain, since schedulers and hosts differ in that."""
        own = machine.lower()
        alike = (h for h in self.hosts if h.lower().startswith(f"{own}.") or own.startswith(f"{h.lower()}."))
        name = machine if machine in self.hosts else next(alike, machine)
        return self.expression.holds(self._job, ClassAd({"Machine": name}, ad))


def clauses(job: Job) -> list[Clause]:
    requirements = _given(job, "Requirements")
    return [Clause(each, job.ad) for each in requirements.clauses()] if requirements else []


def names_nodes(job: Job) -> bool:
    return any("machine" in clause.reads for clause in clauses(job))


def agree(job: Job, slot: ClassAd) -> bool:
    """Whether each meets the other's requirements, and the slot has the job's resources."""
    if any(shortfalls(job, slot)):
        return False
    return all(clause.holds(slot) for clause in clauses(job)) and welcomes(slot, job)


def welcomes(ad: ClassAd, job: Job) -> bool:
    return (requirements := ad.lookup("Requirements")) is None or requirements.holds(ad, job.ad)


def is_particular(job: Job) -> bool:
    """Whether it needs custom resources, or a kind of GPU."""
    return bool(custom_requests(job)) or _gpu_condition(job) is not None


def shortfalls(job: Job, ad: ClassAd) -> Iterator[str]:
    """In words, the custom resources, the kind of GPU and the runtime that it needs and the ad lacks."""
    yield from filter(None, [software.obstacle(job, ad), container.obstacle(job, ad)])
    for name, asked in custom_requests(job).items():
        if asked > (there := _amount(ad, name)):
            known = f"there are {there:g}" if name in ad else f"no attribute {name} says that there are any"
            yield f"it asks for {asked} {name}, and {known}"
    if (condition := _gpu_condition(job)) is not None:
        needs = f"it needs GPUs for which {condition} holds"
        if not (gpus := _gpus(ad)):
            yield f"{needs}, and no attribute such as GPUs_Capability describes those there"
        # A job is given whichever are free, so all must do.
        elif odd := [gpu for gpu in gpus if not condition.holds(ClassAd.from_json(gpu.to_json(), job.ad))]:
            said = (
                f"{name} is {odd[0].lookup(name)}"
                for name in odd[0]
                if name.lower() in condition.references()
            )
            yield f"{needs}, and for one there {', '.join(said)[:200] or 'that is not known'}"


def custom_requests(job: Job) -> Mapping[str, int]:
    text = job.text(CUSTOM_REQUESTS)
    return {name: int(count) for name, count in _REQUEST.findall(text)} if text else {}


def has_room(job: Job, ad: ClassAd, there: Iterable[Job]) -> bool:
    """Whether the attempts that are there leave enough of its custom resources."""
    if not (wanted := {name.lower(): count for name, count in custom_requests(job).items()}):
        return True
    for other in (other for other in there if other.state in ACTIVE or other.state in STOPPING):
        for name, count in custom_requests(other).items():
            if name.lower() in wanted:
                wanted[name.lower()] += count
    return all(count <= _amount(ad, name) for name, count in wanted.items())


def _amount(ad: ClassAd, name: str) -> float:
    return value if isinstance(value := ad.evaluate(name), int | float) else 0


def _gpu_condition(job: Job) -> Expr | None:
    return _given(job, "RequireGPUs") if job.number("RequestGPUs") else None


def _given(job: Job, name: str) -> Expr | None:
    """An attribute that an edit, or a later `queue`, has taken away reads as `undefined`."""
    found = job.ad.lookup(name)
    return None if found is None or str(found) == "undefined" else found


def _gpus(ad: ClassAd) -> list[ClassAd]:
    """The properties of each GPU, or else those that the `GPUs_` attributes give for all."""
    if isinstance(listed := ad.evaluate("AvailableGPUs"), list) and listed:
        return [gpu if isinstance(gpu, ClassAd) else ClassAd() for gpu in listed]
    common = {
        name[len(_GPU_PREFIX) :]: value
        for name, value in ad.to_json().items()
        if name.lower().startswith(_GPU_PREFIX)
    }
    return [ClassAd.from_json(common)] if common else []
