"""Reads Pegasus 5's workflows and catalogs. A field is honoured, known to change nothing here, or refused."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from typing import Any

from gridmanager.catalog import names
from gridmanager.client.quoting import literal
from gridmanager.errors import Invalid, UserError
from gridmanager.jobs.locations import Checksum, Location
from gridmanager.planner import document
from gridmanager.planner.document import LocatedMapping
from gridmanager.planner.workflow import AbstractJob, Executable, Output, Profile, Transformation, Workflow

_LACKING = {
    "hooks": "notification hooks",
    "containers": "containers",
    "container": "containers",
    "siteCatalog": "site catalogs; `grid site add` sets sites up",
    "requires": "transformations that require others",
    "regex": "replicas that are regular expressions",
    "optional": "optional files",
    "executable": "executables among a job's files",
    "forPlanning": "sub-workflows",
}
_FIELDS = {
    kind: frozenset(fields.split())
    for kind, fields in {
        "workflow": "pegasus name version jobs jobDependencies profiles metadata replicaCatalog "
        "transformationCatalog",
        "job": "type id name namespace version nodeLabel arguments uses profiles metadata "
        "stdin stdout stderr",
        "use": "lfn type stageOut registerReplica metadata size bypass namespace version",
        "dependency": "id children",
        "transformation catalog": "pegasus transformations",
        "transformation": "name namespace version sites profiles metadata checksum",
        "site": "name pfn type profiles metadata bypass arch os.type os.release os.version",
        "replica catalog": "pegasus replicas",
        "replica": "lfn pfns checksum metadata",
        "pfn": "site pfn",
    }.items()
}
_RESOURCES = {
    "cores": "request_cpus",
    "gpus": "request_gpus",
    "memory": "request_memory",
    "diskspace": "request_disk",
    "runtime": "batch_runtime",
    "queue": "batch_queue",
    "project": "batch_project",
    "glite.arguments": "batch_extra_submit_args",
}
_CONDOR = re.compile(r"request_(cpus|gpus|memory|disk)|requirements|rank|priority|periodic_\w+|(\+|my\.)\w+")
_NODE = {"retry": "retries", "priority": "priority"}
_STREAMS = ("stdin", "stdout", "stderr")
_ID = re.compile(r"[\w-]{1,200}", re.A)
_VARIABLE = re.compile(r"\$\{\w+\}")
_KINDS: dict[type, str] = {LocatedMapping: "a mapping", list: "a list", str: "one value"}


def read(path: str, transformations: str | None = None, replicas: str | None = None) -> Workflow:
    """A catalog that is not named is looked for beside the workflow. The workflow's own entries win."""
    top = _Reader(path)
    root = top.root("workflow")
    known: dict[tuple[str, ...], Transformation] = {}
    files: dict[str, list[dict[str, Any]]] = {}
    for reader, catalog in _catalogs(top, root, "transformation", transformations):
        known |= reader.transformations(catalog)
    for reader, catalog in _catalogs(top, root, "replica", replicas):
        files |= reader.replicas(catalog)
    jobs: dict[str, AbstractJob] = {}
    shared = top.profile(root)
    for entry in top.items(root, "jobs", LocatedMapping, needed=True):
        job = top.job(entry, known, shared)
        if jobs.setdefault(job.id, job) is not job:
            raise top.error(entry, f"two jobs have the id {job.id}")
    dependencies: list[tuple[AbstractJob, AbstractJob]] = []
    for entry in top.each(root, "jobDependencies", "dependency"):
        parent, *children = ids = [top.get(entry, "id", str, True), *top.items(entry, "children", str)]
        if unknown := [id for id in ids if id not in jobs]:
            raise top.error(entry, f"no job has the id {unknown[0]}")
        dependencies += ((jobs[parent], jobs[child]) for child in children)
    return Workflow(top.get(root, "name", str, True), list(jobs.values()), dependencies, files)


def _catalogs(
    top: _Reader, root: LocatedMapping, kind: str, path: str | None
) -> Iterator[tuple[_Reader, LocatedMapping]]:
    usual = os.path.join(os.path.dirname(top.path), f"{kind}s.yml")
    if path or os.path.exists(usual):
        reader = _Reader(path or usual)
        yield reader, reader.root(f"{kind} catalog")
    if inline := top.get(root, f"{kind}Catalog", LocatedMapping):
        yield top, top.checked(inline, f"{kind} catalog")


class _Reader:
    def __init__(self, path: str) -> None:
        self.path = path
        self._folder = os.path.dirname(os.path.abspath(path))

    def error(self, table: LocatedMapping, message: str) -> UserError:
        return UserError(f"{self.path}, line {table.line}: {message}")

    def root(self, kind: str) -> LocatedMapping:
        root = document.load(self.path)
        if not isinstance(root, LocatedMapping) or "pegasus" not in root:
            raise UserError(f"{self.path} is not a Pegasus {kind}, which has a line such as `pegasus: '5.0'`")
        if (version := self.get(root, "pegasus", str, True)).partition(".")[0] != "5":
            raise self.error(root, f"this is version {version} of Pegasus's format, and only 5 is supported")
        return self.checked(root, kind)

    def checked(self, table: LocatedMapping, kind: str) -> LocatedMapping:
        for key in sorted(table.keys() - _FIELDS[kind]):
            if key in _LACKING:
                if table[key] and str(table[key]).lower() != "false":
                    raise self.error(table, f"{key}: there is no support for {_LACKING[key]}")
            elif not key.startswith("x-"):
                raise self.error(
                    table, f"a {kind} has no field {key!r}, but {', '.join(sorted(_FIELDS[kind]))}"
                )
        return table

    def get(self, table: LocatedMapping, key: str, kind: type, needed: bool = False) -> Any:
        value = table.get(key)
        if needed and not value:
            raise self.error(table, f"{key} is missing")
        if value is not None and not isinstance(value, kind):
            raise self.error(table, f"{key} must be {_KINDS[kind]}")
        return self._constant(table, value) if isinstance(value, str) else value

    def items(self, table: LocatedMapping, key: str, kind: type, needed: bool = False) -> list[Any]:
        values = self.get(table, key, list, needed) or []
        if not all(isinstance(value, kind) for value in values):
            raise self.error(table, f"each item of {key} must be {_KINDS[kind]}; put null or ~ in quotes")
        return list(values)

    def each(self, table: LocatedMapping, key: str, kind: str, needed: bool = False) -> list[LocatedMapping]:
        return [self.checked(item, kind) for item in self.items(table, key, LocatedMapping, needed)]

    def job(
        self, entry: LocatedMapping, known: dict[tuple[str, ...], Transformation], shared: Profile
    ) -> AbstractJob:
        if (kind := self.get(entry, "type", str, True)) != "job":
            why = "there is no support for sub-workflows" if kind.endswith("Workflow") else "it must be `job`"
            raise self.error(entry, f"type: {kind}: {why}")
        if not _ID.fullmatch(id := self.get(self.checked(entry, "job"), "id", str, True)):
            raise self.error(entry, f"the id {id!r} must be letters, digits, - and _")
        if (transformation := known.get(key := self._key(entry))) is None:
            raise self.error(entry, f"job {id} runs {_label(key)}, which is in no transformation catalog")
        uses: dict[str, dict[str, LocatedMapping]] = {"input": {}, "output": {}}
        for use in self.each(entry, "uses", "use"):
            if (link := self.get(use, "type", str, True)) not in uses:
                raise self.error(
                    use, f"type: {link}: there is no support for that; a file is input or output"
                )
            uses[link][self._lfn(use)] = use
        streams = {name: file for name in _STREAMS if (file := self.get(entry, name, str))}
        for name, file in streams.items():
            if file not in uses[link := "input" if name == "stdin" else "output"]:
                raise self.error(entry, f"{name} is {file}, which is not an {link} in the job's `uses`")
        outputs = {
            name: Output(self._flag(use, "stageOut"), self._flag(use, "registerReplica"), self._metadata(use))
            for name, use in uses["output"].items()
        }
        profile = self.profile(entry).over(shared)
        return AbstractJob(
            id, transformation, self._arguments(entry), [*uses["input"]], outputs, streams, profile
        )

    def transformations(self, catalog: LocatedMapping) -> dict[tuple[str, ...], Transformation]:
        found = {}
        for entry in self.each(catalog, "transformations", "transformation"):
            if entry.get("checksum"):
                raise self.error(entry, "checksum: there is no support for checking a program against one")
            if (key := self._key(entry)) in found:
                raise self.error(entry, f"the transformation {_label(key)} comes twice")
            programs = (
                self._program(site, self.profile(entry)) for site in self.each(entry, "sites", "site", True)
            )
            found[key] = Transformation(_label(key), tuple(programs))
        return found

    def replicas(self, catalog: LocatedMapping) -> dict[str, list[dict[str, Any]]]:
        found: dict[str, list[dict[str, Any]]] = {}
        for entry in self.each(catalog, "replicas", "replica"):
            sums = self.get(entry, "checksum", LocatedMapping) or {}
            try:
                checksums = [str(Checksum.parse(f"{name}:{digits}")) for name, digits in sums.items()]
            except Invalid as error:
                raise self.error(entry, str(error)) from None
            name = self._lfn(entry)
            shared = {
                "name": name,
                "checksum": next(iter(checksums), None),
                "metadata": self._metadata(entry),
            }
            for pfn in self.each(entry, "pfns", "pfn", True):
                location = self._location(pfn, self.get(pfn, "site", str, True))
                found.setdefault(name, []).append({**shared, "location": str(location)})
        return found

    def profile(self, entry: LocatedMapping) -> Profile:
        if not (profiles := self.get(entry, "profiles", LocatedMapping)):
            return Profile()
        environment, commands, node = {}, {}, dict[str, Any]()
        for space in profiles:
            for name in (table := self.get(profiles, space, LocatedMapping) or LocatedMapping()):
                key, value = name.lower(), self.get(table, name, str) or ""
                if space == "env":
                    environment[name] = value
                elif space == "pegasus" and key in _RESOURCES:
                    commands[_RESOURCES[key]] = (
                        f"{value}M" if key == "diskspace" and value.isdecimal() else literal(value)
                    )
                elif space == "condor" and _CONDOR.fullmatch(key):
                    commands[name] = value
                elif space == "dagman" and key in _NODE:
                    if not re.fullmatch(r"-?[0-9]{1,9}", value):
                        raise self.error(table, f"{name} must be a whole number")
                    node[_NODE[key]] = int(value)
                elif (space, key) == ("selector", "execution.site"):
                    node["site"] = value
                else:
                    raise self.error(table, f"there is no support for the profile {space}: {name}")
        return Profile(environment, commands, node)

    def _program(self, entry: LocatedMapping, shared: Profile) -> Executable:
        site, profile = self.get(entry, "name", str, True), self.profile(entry).over(shared)
        if (kind := self.get(entry, "type", str, True)) not in ("installed", "stageable"):
            raise self.error(entry, f"type is {kind}, and must be installed or stageable")
        location = self._location(entry, site)
        if location.scheme != "file" and (location.scheme or kind == "stageable"):
            raise self.error(
                entry, f"there is no support for staging a program from {location}, but only from local"
            )
        return Executable(location.path, site if kind == "installed" else None, profile)

    def _location(self, entry: LocatedMapping, site: str) -> Location:
        """A path or a file URL is at the entry's site."""
        pfn = self.get(entry, "pfn", str, True)
        try:
            if site != "local" and "://" not in pfn:
                return names.location(f"{site}:{pfn}")
            location = names.location(pfn if "://" in pfn else os.path.join(self._folder, pfn))
        except UserError as error:
            raise self.error(entry, str(error)) from None
        at_site = site != "local" and location.scheme == "file"
        return Location("", site, location.path) if at_site else location

    def _constant(self, table: LocatedMapping, text: str) -> str:
        """Pegasus would fill in a variable from the planner's environment."""
        if "${" in text and (variable := _VARIABLE.search(text)):
            raise self.error(table, f"{variable[0]}: there is no support for variables; write the value")
        return text

    def _key(self, entry: LocatedMapping) -> tuple[str, ...]:
        name = self.get(entry, "name", str, True)
        return self.get(entry, "namespace", str) or "", name, self.get(entry, "version", str) or ""

    def _lfn(self, entry: LocatedMapping) -> str:
        name = self.get(entry, "lfn", str, True)
        try:
            if "," in name or "$$(" in name or name != name.strip():
                raise UserError(f"the name {name!r} cannot have a comma, $$(, or a space at either end")
            return str(names.file_name(name))
        except UserError as error:
            raise self.error(entry, str(error)) from None

    def _flag(self, entry: LocatedMapping, key: str) -> bool:
        if (text := (self.get(entry, key, str) or "true").lower()) not in ("true", "false"):
            raise self.error(entry, f"{key} is {text!r}, and must be true or false")
        return bool(text == "true")

    def _metadata(self, entry: LocatedMapping) -> dict[str, Any]:
        """Pegasus's API writes numbers as text, and adds the size, which the catalog works out itself."""
        values = {}
        for name in (given := self.get(entry, "metadata", LocatedMapping) or LocatedMapping()):
            if (text := self.get(given, name, str)) is not None and name != "size":
                values[re.sub(r"\W", "_", name)] = names.typed(text)
        try:
            return names.checked(values)
        except UserError as error:
            raise self.error(entry, f"metadata: {error}") from None

    def _arguments(self, entry: LocatedMapping) -> list[str]:
        """Pegasus joins them with spaces into one command line, so `-n 5` in one item is two arguments."""
        line = self._constant(entry, " ".join(self.items(entry, "arguments", str)))
        if not re.search(r"['\"\\]", line):
            return line.split()
        try:
            return shlex.split(line)
        except ValueError as error:
            raise self.error(entry, f"arguments: {str(error).lower()}; quote as in a shell") from None


def _label(key: tuple[str, ...]) -> str:
    namespace, name, version = key
    return f"{namespace}{'::' * bool(namespace)}{name}{':' * bool(version)}{version}"
