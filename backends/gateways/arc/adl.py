"""A job's description in EMI-ES's Activity Description Language."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

from backends.errors import NotSubmitted
from backends.gateways.base import PACK, RECORD, STREAMS
from backends.gateways.sandbox import COMMIT, LAUNCHER
from backends.gateways.sanitising import name, options
from glidein.status import Cause

_NAMESPACES = {
    "xmlns": "http://www.eu-emi.eu/es/2010/12/adl",
    "xmlns:ng": "http://www.nordugrid.org/es/2011/12/nordugrid-adl",
}
_OPTIONS = ("architecture", "disk", "priority", "runtimeenvironment")


def describe(tag: str, inputs: Iterable[str], request: Mapping[str, Any], delegation: str | None) -> bytes:
    """The CE holds the job until every input is uploaded, and the last of them is the commit."""
    job = Element("ActivityDescription", _NAMESPACES)
    _add(job, "ActivityIdentification", Name=tag)
    application, resources, staging = (
        _add(job, part) for part in ("Application", "Resources", "DataStaging")
    )
    _add(application, "Executable", Path="/bin/sh", Argument=LAUNCHER)
    _ask(resources, request)
    for option, value in options(request):
        _apply(application, resources, option, value)
    if delegation:
        SubElement(staging, "ng:DelegationID").text = delegation
    for file in (*inputs, COMMIT):
        _add(staging, "InputFile", Name=file)
    for file in (RECORD, PACK, *STREAMS):
        _add(staging, "OutputFile", Name=file)
    return tostring(job, "unicode").encode()


def _add(parent: Element, tag: str, **children: object) -> Element:
    element = SubElement(parent, tag)
    for child, value in children.items():
        SubElement(element, child).text = str(value)
    return element


def _ask(resources: Element, request: Mapping[str, Any]) -> None:
    cpus, nodes = request.get("cpus", 1), request.get("nodes", 1)
    if cpus * nodes > 1:
        _add(resources, "SlotRequirement", NumberOfSlots=cpus * nodes, SlotsPerHost=cpus)
    if memory := request.get("memory_mb"):  # ARC counts it for each core
        SubElement(resources, "IndividualPhysicalMemory").text = str(-(-memory // cpus) << 20)
    if seconds := request.get("seconds"):
        SubElement(resources, "WallTime").text = str(seconds)
    if queue := request.get("queue"):
        SubElement(resources, "QueueName").text = name("batch_queue", queue)


def _apply(application: Element, resources: Element, option: str, value: str) -> None:
    if option not in _OPTIONS:
        raise NotSubmitted(Cause.REFUSED, f"an ARC CE has no option {option!r}; it has {', '.join(_OPTIONS)}")
    if option == "runtimeenvironment":
        _add(resources, "RuntimeEnvironment", Name=name(option, value))
    elif option == "architecture":
        SubElement(resources, "Platform").text = name(option, value)
    elif not (value.isascii() and value.isdecimal() and len(value) < 12):
        raise NotSubmitted(Cause.REFUSED, f"the option {option} must be a whole number, not {value!r}")
    elif option == "disk":
        SubElement(resources, "DiskSpaceRequirement").text = str(int(value) << 20)
    else:
        SubElement(application, "ng:Priority").text = value
