"""A JSDL document as a tree that holds only elements that we support, each with its line."""

from __future__ import annotations

import difflib
import io
from dataclasses import dataclass, field
from xml.sax import SAXParseException
from xml.sax.handler import ContentHandler, feature_namespaces
from xml.sax.xmlreader import AttributesNSImpl

from defusedxml import DefusedXmlException
from defusedxml.expatreader import DefusedExpatParser

from gridmanager.errors import shown

from .. import limits
from ..errors import SourceLine, SubmitError

CORE = "http://schemas.ggf.org/jsdl/2005/11/jsdl"
POSIX = f"{CORE}-posix"

_AMOUNTS = "IndividualCPUCount IndividualPhysicalMemory IndividualDiskSpace TotalResourceCount"
_AMOUNTS += " TotalCPUCount TotalPhysicalMemory TotalDiskSpace"
_RANGE = "Exact* Range* LowerBoundedRange UpperBoundedRange"

# Each element's children. `*` allows several, and `!` needs one. An element with no row holds text. No
# element lies within itself, so this table also limits the depth.
_GRAMMAR = {
    "": "JobDefinition!",
    "JobDefinition": "JobDescription!",
    "JobDescription": "JobIdentification Application! Resources DataStaging*",
    "JobIdentification": "JobName Description JobAnnotation* JobProject",
    "Application": "ApplicationName ApplicationVersion Description POSIXApplication!",
    "POSIXApplication": "Executable! Argument* Input Output Error WorkingDirectory Environment*"
    " WallTimeLimit MemoryLimit",
    "Resources": f"CandidateHosts FileSystem* ExclusiveExecution OperatingSystem CPUArchitecture {_AMOUNTS}",
    "CandidateHosts": "HostName*!",
    "FileSystem": "FileSystemType Description MountPoint",
    "OperatingSystem": "OperatingSystemType Description",
    "OperatingSystemType": "OperatingSystemName!",
    "CPUArchitecture": "CPUArchitectureName!",
    **dict.fromkeys(_AMOUNTS.split(), _RANGE),
    "Range": "LowerBound! UpperBound!",
    "DataStaging": "FileName! FilesystemName CreationFlag! DeleteOnTermination Source Target",
    "Source": "URI!",
    "Target": "URI!",
}
_CHILDREN = {parent: {word.rstrip("*!"): word for word in row.split()} for parent, row in _GRAMMAR.items()}
_ATTRIBUTES = {
    "JobDefinition": {"id"},
    **{name: {"name"} for name in ("POSIXApplication", "FileSystem", "DataStaging")},
    **{
        name: {"filesystemName"}
        for name in ("Executable", "Argument", "Input", "Output", "Error", "WorkingDirectory")
    },
    "Environment": {"name", "filesystemName"},
    "Exact": {"epsilon"},
    **{
        name: {"exclusiveBound"}
        for name in ("LowerBound", "UpperBound", "LowerBoundedRange", "UpperBoundedRange")
    },
}
_SCHEMA_HINTS = "http://www.w3.org/2001/XMLSchema-instance"
_MENDS = {
    name: mend
    for names, mend in {
        "CPUTimeLimit IndividualCPUTime TotalCPUTime": "limit the job's time with WallTimeLimit",
        "VirtualMemoryLimit IndividualVirtualMemory TotalVirtualMemory": "ask for physical memory",
        "FileSizeLimit CoreDumpLimit DataSegmentLimit LockedMemoryLimit OpenDescriptorsLimit PipeSizeLimit"
        " StackSizeLimit ProcessCountLimit ThreadCountLimit": "call ulimit in the job's own script",
        "UserName GroupName": "jobs run under the site's login; remove it",
        "DiskSpace": "ask for IndividualDiskSpace",
        "IndividualCPUSpeed IndividualNetworkBandwidth OperatingSystemVersion MountSource": (
            "sites do not advertise it; choose among them with CandidateHosts"
        ),
    }.items()
    for name in names.split()
}


@dataclass
class Element:
    name: str
    place: SourceLine
    attributes: dict[str, str] = field(default_factory=dict)
    children: dict[str, list[Element]] = field(default_factory=dict)
    content: str = ""
    """Its text, exactly."""

    @property
    def text(self) -> str:
        if not (text := self.content.strip()):
            raise self.error("it is empty; give a value, or remove it")
        return text

    def all(self, name: str) -> list[Element]:
        return self.children.get(name, [])

    def find(self, *path: str) -> Element | None:
        found = self.all(path[0])
        return (found[0].find(*path[1:]) if path[1:] else found[0]) if found else None

    def __getitem__(self, name: str) -> Element:
        """A child that the grammar requires."""
        return self.children[name][0]

    def choice(self, *words: str) -> str:
        for word in words:
            if word.lower() == self.text.lower():
                return word
        raise self.error(f"{shown(self.text)} is not supported; write {' or '.join(words)}")

    def truth(self, attribute: str | None = None) -> bool:
        """Its text, or an attribute that is false unless given, as a boolean."""
        text = (self.attributes.get(attribute, "false").strip() if attribute else self.text).lower()
        if text not in ("true", "1", "false", "0"):
            raise self.error(f"{shown(text)} is neither true nor false; write one of those")
        return text in ("true", "1")

    def error(self, message: str) -> SubmitError:
        return self.place.error(f"<{self.name}>: {message}")

    def say(self, message: str) -> str:
        return self.place.say(f"<{self.name}>: {message}")


def parse(data: bytes, source: str) -> Element:
    """The document's JobDescription."""
    if len(data) > limits.XML_BYTES:
        raise SourceLine(source).error(
            f"it is larger than the limit of {limits.XML_BYTES >> 20} MiB for JSDL"
        )
    parser = DefusedExpatParser(forbid_dtd=True)
    parser.setFeature(feature_namespaces, True)
    parser.setContentHandler(builder := _Builder(source, parser))
    try:
        parser.parse(io.BytesIO(data))
    except SAXParseException as error:
        column = (error.getColumnNumber() or 0) + 1
        raise SourceLine(source, error.getLineNumber() or 0).error(
            f"this is not well-formed XML: {error.getMessage()}, at column {column}"
        ) from None
    except DefusedXmlException:
        raise builder.place().error("a DOCTYPE is not allowed, and JSDL needs none; remove it") from None
    except (LookupError, ValueError):  # from the codec that the XML declaration names
        raise SourceLine(source, 1).error("its encoding is not supported; save it as UTF-8") from None
    return builder.top["JobDefinition"]["JobDescription"]


class _Builder(ContentHandler):
    """It refuses an element as it opens, so nothing inside one that we do not know is read."""

    def __init__(self, source: str, parser: DefusedExpatParser) -> None:
        super().__init__()
        self.top = Element("", SourceLine(source))
        self._parser = parser
        self._open = [self.top]
        self._text: list[str] = []

    def place(self) -> SourceLine:
        return SourceLine(self.top.place.source, self._parser.getLineNumber() or 0)

    def startElementNS(self, name: tuple[str | None, str], qname: object, attrs: AttributesNSImpl) -> None:
        parent, element = self._open[-1], Element(name[1][:100], self.place())
        _admit(parent, element, name[0])
        for (space, attribute), value in attrs.items():
            if space == _SCHEMA_HINTS:
                continue
            if space not in (None, name[0]) or attribute not in _ATTRIBUTES.get(element.name, ()):
                raise element.error(f"its attribute {shown(attribute)} is not supported; remove it")
            element.attributes[attribute] = value
        parent.children.setdefault(element.name, []).append(element)
        self._open.append(element)

    def characters(self, content: str) -> None:
        if (element := self._open[-1]).name not in _CHILDREN:
            self._text.append(content)
        elif content.strip():
            example = next(iter(_CHILDREN[element.name]))
            raise self.place().error(
                f"<{element.name}> holds elements such as <{example}>, not text: {shown(content.strip())}"
            )

    def endElementNS(self, name: tuple[str | None, str], qname: object) -> None:
        element = self._open.pop()
        element.content, self._text = "".join(self._text), []
        for child, word in _CHILDREN.get(element.name, {}).items():
            if "!" in word and child not in element.children:
                raise element.error(f"it has no <{child}>; add one")


def _admit(parent: Element, element: Element, space: str | None) -> None:
    known = _CHILDREN.get(parent.name, {})
    if not parent.name and element.name not in known:
        raise element.error("this is not a JSDL document, which starts with <JobDefinition>")
    if element.name not in known:
        close = difflib.get_close_matches(element.name, known, 1, 0.8)
        mend = _MENDS.get(element.name) or (f"did you mean <{close[0]}>?" if close else "remove it")
        of = "" if space in (CORE, POSIX, None) else f" of {shown(space or '')}"
        raise element.place.error(f"<{element.name}>{of} is not supported in <{parent.name}>; {mend}")
    if space != (right := POSIX if "POSIXApplication" in (parent.name, element.name) else CORE):
        raise element.error(f"its namespace is {shown(space) if space else 'not given'}, and must be {right}")
    if (earlier := parent.find(element.name)) and "*" not in known[element.name]:
        raise element.error(f"only one is supported here, and line {earlier.place.line} has another")
