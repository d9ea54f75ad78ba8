"""Logical files in jobs and transfers: where they are read from, and what a finished job adds.

The catalog changes in the commit that completes the job, so neither is ever seen without the other.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import classads
from classads.arguments import split_arguments
from gridmanager.catalog import names
from gridmanager.catalog.model import DAMAGED, GOOD, File, Verified, site_of
from gridmanager.catalog.store import CatalogStore
from gridmanager.client.paths import split_list, split_remaps
from gridmanager.data.endpoints.base import TransferError
from gridmanager.data.logical import Resolved, StoredFile
from gridmanager.errors import UserError
from gridmanager.intake.admission import Occasion
from gridmanager.intake.callers import Caller
from gridmanager.jobs import events
from gridmanager.jobs.job import Job, State
from gridmanager.jobs.locations import LOGICAL, Checksum, Location
from gridmanager.manager import Manager
from gridmanager.queue.queue import Change

log = logging.getLogger(__name__)

MARK = f"{LOGICAL}://"
_TO_RUN_AGAIN = frozenset(
    """Cmd TransferExecutable Arguments Environment Iwd RemoteIwd In Out Err ContainerImage JobSuccessExitCode
    TransferIn TransferOut TransferErr TransferInput TransferInputRemaps TransferPlugins PreserveRelativePaths
    TransferOutput TransferOutputRemaps OutputDestination CatalogStore x509userproxy ScitokensFile
    RequestCpus RequestMemory RequestDisk RequestGPUs RequireGPUs GridCustomRequests MinHosts Requirements
    GridSite OutputDirectory ProjectDir OpenMode TransferContainer ContainerTargetDir DockerOverrideEntrypoint
    BatchQueue BatchProject BatchRuntime BatchExtraSubmitArgs TokenServers AllowedExecuteDuration
    RetryRequestMemory NextRequestMemory MaxRequestMemory RetryBatchRuntime NextBatchRuntime MaxBatchRuntime
    """.lower().split()
)
"""The attributes that are kept with a derived file, so that `grid data remake` can repeat its job."""


class Jobs:
    def __init__(self, store: CatalogStore, manager: Manager) -> None:
        self._store = store
        self._manager = manager
        self._made: dict[str, list[StoredFile]] = {}
        """Each attempt's outputs, by tag, from their upload to the job's end. A crash repeats the upload."""

    def admit(self, ad: dict[str, Any], occasion: Occasion) -> None:
        """Refuse what could never work, and make the job prefer the sites that hold its inputs."""
        caller, whole = occasion.caller, {**(occasion.shared or {}), **ad}
        inputs = [self._with_replica(caller, url) for url in _inputs(ad)]
        if occasion.editing:
            return
        kept: dict[str, str] = {}
        for url in _outputs(ad):
            self._check_output(caller, url)
            if url.name and kept.setdefault(url.plain_path, url.host) != url.host:
                other = kept[url.plain_path] + url.plain_path
                raise UserError(f"{other} and {_path(url)} would be stored in one place; rename one")
        if (source := str(whole.get("DataSource"))).startswith(MARK):
            file = self._with_replica(caller, Location.parse(source))
            if whole.get("DataChecksum"):
                raise UserError(f"{file.path} is checked against the catalog's checksum; give no other")
            if whole.get("DataRegister"):
                self._store.writable(caller, file.collection)
        elif whole.get("DataRegister"):
            raise UserError(
                f"data_register needs a data_source that is a logical file, {MARK}COLLECTION/NAME"
            )
        if inputs or ("TransferInput" in ad and "CatalogRank" in whole):
            ad["CatalogRank"] = _rank(inputs)
            if "rank" not in map(str.lower, whole):
                ad["Rank"] = "/Expr(MY.CatalogRank)/"

    def resolve(self, job: Job, urls: list[Location], near: Location | str) -> list[Resolved]:
        with _as_transfer_error():
            files = [self._with_replica(self._caller(job), url) for url in urls]
            if not isinstance(near, str):
                self._check_vacant(job, near, files[0].path, files[0].checksum)
        site = near if isinstance(near, str) else site_of(near)
        if job.attempt and (current := self._manager.queue.placed[job.attempt.site].get(job.attempt.tag)):
            read = {"CatalogInputs": " ".join(file.checksum for file in files)}
            self._manager.queue.apply(current, events.Edit(read, quietly=True))
        left = None if isinstance(near, str) else files[0].verified.get(str(near))
        outdated = Checksum.parse(left.checksum) if left else None
        return [
            Resolved(tuple(file.best_first(site)), Checksum.parse(file.checksum), outdated) for file in files
        ]

    def place(self, job: Job, url: Location) -> Location:
        with _as_transfer_error():
            self._check_output(self._caller(job), url)
            folder = names.location(job.text("CatalogStore") or ".", job.text("Iwd"))
            self._check_vacant(job, place := folder.child(names.split(_path(url))[1]), _path(url))
            return place

    def expected(self, job: Job, url: Location) -> Checksum | None:
        file = self._store.get(_path(url)) if job.flag(names.REMAKE) else None
        return Checksum.parse(file.checksum) if file else None

    def stored(self, tag: str, outputs: list[StoredFile]) -> None:
        self._made[tag] = outputs

    def record(self, change: Change) -> None:
        before, job, _ = change
        if not before.attempt or job.attempt:
            return
        outputs = self._made.pop(before.attempt.tag, ())
        if job.state is not State.COMPLETED:
            return
        careful = not job.flag("DataOverwrite", True)
        try:
            if outputs:
                self._derive(job, before.attempt.tag, before.attempt.place.site, outputs)
            elif job.flag("DataRegister") or (careful and job.text("DataSource").startswith(MARK)):
                self._add_copy(job)
        except UserError as error:  # the catalog has changed since the job was let in
            log.warning("the files of job %s are not registered: %s", job.id, error)

    def _add_copy(self, job: Job) -> None:
        """Make it a replica, or else only remember it, so that a newer version may replace it."""
        file = self._store.find(self._caller(job), _path(Location.parse(job.text("DataSource"))), write=True)
        place = names.location(job.text("DataDestination"), job.text("Iwd"))
        if place.path.endswith("/"):
            place = place.child(Location.parse(job.text("DataSourceUsed")).name)
        copied = job.text("DataVerifiedChecksum")
        after = replace(file, verified={**file.verified, str(place): Verified(copied)})
        if job.flag("DataRegister"):
            after = after.with_replica(str(place), GOOD if copied == file.checksum else DAMAGED)
        self._store.note(file, after, self._store.collections[file.collection])
        self._displace(place, after)

    def _derive(self, job: Job, tag: str, site: str, outputs: list[StoredFile]) -> None:
        caller, ad = self._caller(job), job.attributes()
        paths = list(map(_path, _inputs(ad)))
        others = [name for name in split_list(job.text("TransferInput")) if not name.startswith(MARK)]
        record = {
            "job": str(job.id),
            "site": site,
            "time": int(job.number("CompletionDate")),
            "program": job.text("Cmd"),
            "arguments": split_arguments(job.text("Arguments")),
            "inputs": dict(zip(paths, job.text("CatalogInputs").split(), strict=False)),
            "other_inputs": others,
            "outputs": {_path(output.url): str(output.location) for output in outputs},
            "user": caller.remote_user,
            "ad": {name: value for name, value in ad.items() if name.lower() in _TO_RUN_AGAIN},
        }
        self._store.note_derivation(tag, record)
        for url, location, size, checksum in outputs:
            collection, name = names.split(_path(url))
            before = self._store.get(f"{collection}/{name}")
            file = (before or File(collection, name, size, str(checksum))).with_content(size, str(checksum))
            metadata = names.merged(file.metadata, names.metadata_in(url))
            after = replace(file.with_replica(str(location)), metadata=metadata, derivation=tag)
            self._store.note(before, after, self._store.writable(caller, collection))
            self._displace(location, after)

    def _occupants(self, place: Location, path: str, checksum: str | None) -> list[File]:
        """The other files that would lose a good replica if this one were written there."""
        return [
            file
            for file in self._store.holders(str(place))
            if file.path != path and file.checksum != checksum and file.replicas[str(place)] == GOOD
        ]

    def _check_vacant(self, job: Job, place: Location, path: str, checksum: str | None = None) -> None:
        for file in self._occupants(place, path, checksum):
            other = file.path if self._store.readable(self._caller(job), file.collection) else "another file"
            raise UserError(
                f"{path} would overwrite {place}, which is a replica of {other} until `grid data delete` "
                "takes it away"
            )

    def _displace(self, place: Location, written: File) -> None:
        """Mark the replicas that were overwritten as damaged. Two jobs at once can each find a place free."""
        for file in self._occupants(place, written.path, written.checksum):
            collection = self._store.collections[file.collection]
            self._store.note(file, file.with_replica(str(place), DAMAGED), collection)

    def _caller(self, job: Job) -> Caller:
        return Caller.named(job.cluster.remote_user, self._manager.config)

    def _with_replica(self, caller: Caller, url: Location) -> File:
        file = self._store.find(caller, _path(url))
        if not file.good:
            mend = "`grid data remake` makes it again" if file.derivation else "no job is known to make it"
            raise UserError(f"{file.path} has no good replica; {mend}")
        return file

    def _check_output(self, caller: Caller, url: Location) -> None:
        self._store.writable(caller, names.collection_name(url.host))
        names.metadata_in(url)
        if name := url.plain_path.removeprefix("/").removesuffix("/"):
            names.file_name(name)


def _inputs(ad: Mapping[str, Any]) -> list[Location]:
    return [Location.parse(name) for name in split_list(_text(ad, "TransferInput")) if name.startswith(MARK)]


def _outputs(ad: Mapping[str, Any]) -> list[Location]:
    try:
        targets = [_text(ad, "OutputDestination"), *split_remaps(_text(ad, "TransferOutputRemaps")).values()]
    except ValueError:  # which is reported when the outputs are fetched
        return []
    return [Location.parse(target) for target in targets if target.startswith(MARK)]


def _text(ad: Mapping[str, Any], name: str) -> str:
    return value if isinstance(value := ad.get(name), str) else ""


def _path(url: Location) -> str:
    return url.host + url.plain_path


def _rank(inputs: list[File]) -> Any:
    """The tenths of the inputs' bytes that a site holds. Finer steps would split up autoclusters."""
    held: Counter[str] = Counter()
    for file in inputs:
        held.update(dict.fromkeys((site for site in file.sites() if "://" not in site), file.size + 1))
    total = sum(file.size + 1 for file in inputs)
    tenths = {site: round(10 * size / total) for site, size in sorted(held.items())}
    terms = [f"(TARGET.Site =?= {classads.quote(site)} ? {n} : 0)" for site, n in tenths.items() if n]
    return classads.to_json(classads.parse(" + ".join(terms) or "0"))


@contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise TransferError(str(error)) from None
