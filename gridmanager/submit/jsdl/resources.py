"""<Resources> as requests and requirements."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import classads
from gridmanager.errors import shown

from ..translation import Setting
from ..values import literal
from .document import Element

_NUMBER = re.compile(r"\+?(?:(?:[0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][-+]?[0-9]{1,3})?|INF)")
_LARGEST = 1e17
_MOST_PARTS = 20
_MORE_NODES = 256
"""How far to look, past the fewest nodes that are enough, for a number that divides the cores evenly."""
_SYSTEMS = ("LINUX", "MACOS", "FreeBSD", "NetBSD", "OpenBSD", "AIX")
# JSDL's names, and what `uname -m` prints on such a processor.
_PROCESSORS = {
    "x86_64": "x86_64 amd64",
    "x86_32": "i386 i486 i586 i686",
    "x86": "x86_64 amd64 i386 i486 i586 i686",
    "arm": "aarch64 arm64 armv6l armv7l armv8l",
    "powerpc": "ppc ppc64 ppc64le powerpc",
    "sparc": "sparc sparc64 sun4u sun4v",
    "mips": "mips mips64",
    "parisc": "parisc parisc64",
    "ia64": "ia64",
}


class Span(NamedTuple):
    """The whole numbers from `low` to `high`. A `low` of 0 means that no least amount was named."""

    low: int
    high: float


def number(element: Element) -> float:
    if not _NUMBER.fullmatch(element.text):
        raise element.error(f"{shown(element.text)} is not an amount; write a plain number, with no unit")
    if (value := float(element.text)) > _LARGEST and (value != math.inf or "Upper" not in element.name):
        raise element.error(f"{shown(element.text)} is too large; check the unit")
    return value


def settings(resources: Element, memory_limit: Element | None) -> Iterator[Setting]:
    nodes, cores = _shape(resources)
    if nodes > 1:
        yield Setting("universe", "parallel", resources.place)
        yield Setting("machine_count", str(nodes), resources.place)
    yield Setting("request_cpus", str(cores), resources.place)
    memory = _bytes(resources, "PhysicalMemory", nodes)
    if memory_limit:
        memory = max(memory, math.ceil(number(memory_limit)))
    for command, size in ("request_memory", memory), ("request_disk", _bytes(resources, "DiskSpace", nodes)):
        if size:
            yield Setting(command, f"{size}B", resources.place)
    if clauses := list(_requirements(resources)):
        yield Setting("requirements", " && ".join(clauses), resources.place)
    if (exclusive := resources.find("ExclusiveExecution")) and exclusive.truth():
        raise exclusive.error("true is not supported; ask for all of a node's cores with IndividualCPUCount")


def _requirements(resources: Element) -> Iterator[str]:
    if hosts := resources.find("CandidateHosts"):
        names = ", ".join(literal(host.text, is_last=False) for host in hosts.all("HostName"))
        tests = (f'member(TARGET.{name} ?: "", {{{names}}})' for name in ("Site", "Host", "Machine"))
        yield f"({' || '.join(tests)})"
    if system := resources.find("OperatingSystem", "OperatingSystemType", "OperatingSystemName"):
        yield f'TARGET.OpSys == "{system.choice(*_SYSTEMS).upper()}"'
    if processor := resources.find("CPUArchitecture", "CPUArchitectureName"):
        machines = ", ".join(map(classads.quote, _PROCESSORS[processor.choice(*_PROCESSORS)].split()))
        yield f"member(TARGET.Arch, {{{machines}}})"


def _shape(resources: Element) -> tuple[int, int]:
    """The fewest nodes, and then the fewest cores on each, that give a total which the document allows."""
    counts = ("TotalResourceCount", "IndividualCPUCount", "TotalCPUCount")
    node_spans, core_spans, total_spans = (_spans(resources.find(name)) for name in counts)
    most_cores = max(span.high for span in core_spans)
    for total in sorted(total_spans):
        enough = max(math.ceil(total.low / most_cores), 1)
        for wanted in range(enough, enough + 1 + _MORE_NODES):
            if nodes := _least(node_spans, wanted):
                cores = _least(core_spans, max(math.ceil(total.low / nodes), 1))
                if cores and nodes * cores <= total.high:
                    return nodes, cores
    raise resources.error(f"no number of like nodes meets all of {', '.join(counts)}; change one")


def _bytes(resources: Element, what: str, nodes: int) -> int:
    """For each node: the least that the document asks for, or else the most that it allows."""
    sizes = [0]
    for name, share in (f"Individual{what}", 1), (f"Total{what}", nodes):
        spans = _spans(resources.find(name))
        most = max(span.high for span in spans)
        size = min((span.low for span in spans if span.low), default=0 if most == math.inf else int(most))
        sizes.append(-(-size // share))
    return max(sizes)


def _least(spans: list[Span], wanted: int) -> int | None:
    return min((max(span.low, wanted) for span in spans if span.high >= wanted), default=None)


def _spans(amount: Element | None) -> list[Span]:
    """A range value allows whatever any of its parts allows."""
    if amount is None:
        return [Span(0, math.inf)]
    if sum(map(len, amount.children.values())) > _MOST_PARTS:
        raise amount.error(f"it has more than the limit of {_MOST_PARTS} parts; join them into ranges")
    spans = [
        *(Span(math.ceil(value), math.ceil(value)) for value in map(number, amount.all("Exact"))),
        *(Span(_low(part["LowerBound"]), _high(part["UpperBound"])) for part in amount.all("Range")),
        *(Span(_low(bound), math.inf) for bound in amount.all("LowerBoundedRange")),
        *(Span(0, _high(bound)) for bound in amount.all("UpperBoundedRange")),
    ]
    if not (possible := [span for span in spans if max(span.low, 1) <= span.high]):
        raise amount.error("it allows no amount above zero; give one, as in <Exact>2</Exact>")
    return possible


def _low(bound: Element) -> int:
    return math.floor(number(bound)) + 1 if bound.truth("exclusiveBound") else math.ceil(number(bound))


def _high(bound: Element) -> float:
    if (value := number(bound)) == math.inf:
        return value
    return math.ceil(value) - 1 if bound.truth("exclusiveBound") else math.floor(value)
