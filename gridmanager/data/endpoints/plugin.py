"""Schemes that a program serves by HTCondor's file-transfer plugin protocol, version 2.

The protocol moves whole files and nothing else, so each passes through a file on this computer.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import classads
from gridmanager.data.endpoints.base import (
    CHUNK,
    OVERWRITE,
    UNSEEN,
    Endpoint,
    FileEntry,
    PartialFile,
    TransferError,
)
from gridmanager.data.endpoints.local import doing
from gridmanager.jobs.locations import Checksum, Location

_LONGEST_REPORT = 1 << 20


class _Absent(TransferError):
    """The server answered that there is no such file or, to an upload, that there can be none."""


def schemes_of(program: str) -> list[str]:
    try:
        said = subprocess.run(
            [program, "-classad"], stdin=subprocess.DEVNULL, capture_output=True, timeout=60, check=True
        ).stdout
        ad = classads.ClassAd.parse(said.decode(errors="replace"))
    except (OSError, subprocess.SubprocessError, classads.ParseError) as error:
        raise TransferError(f"the plugin {program} does not answer -classad: {error}") from None
    methods = ad.evaluate("SupportedMethods")
    if not isinstance(methods, str) or ad.evaluate("MultipleFileSupport") is not True:
        raise TransferError(
            f"the plugin {program} must declare SupportedMethods and MultipleFileSupport = true"
        )
    return methods.lower().replace(",", " ").split()


def request(url: str, path: str) -> str:
    return f"[ Url = {classads.quote(url)}; LocalFileName = {classads.quote(path)} ]\n"


class Plugin(Endpoint):
    faithful = True

    def __init__(
        self, program: str, variables: Mapping[str, str], scratch: Path, check: Callable[[], None]
    ) -> None:
        """`check` raises once the transfer is no longer wanted."""
        self._program = program
        self._variables = variables
        self._scratch = scratch
        self._check = check

    def stat(self, location: Location) -> FileEntry:
        return UNSEEN

    def holds_other(self, location: Location, wanted: Checksum | None) -> bool:
        advice = "if none is, use `grid data copy --overwrite` and then `grid data register`"
        there = self._fetched(location, wanted.algorithm if wanted else "sha256", advice)
        return there is not None and there.checksum != wanted

    def probe(self, location: Location, algorithm: str) -> FileEntry | None:
        return self._fetched(location, algorithm, f"to write it anyway, {OVERWRITE}")

    def _fetched(self, location: Location, algorithm: str, advice: str) -> FileEntry | None:
        """The only way to look is to fetch the file."""
        try:
            return FileEntry(checksum=self.checksum(location, algorithm))
        except _Absent:
            return None
        except TransferError as error:
            said = f"cannot tell whether a file is in the way ({str(error)[:600]}); {advice}"
            raise TransferError(said, error.passing) from None

    def read(self, location: Location, entry: FileEntry, offset: int = 0) -> Iterator[bytes]:
        with doing("fetch", location), tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            self._run(location, path := Path(folder, location.name or "file"))
            with path.open("rb") as file:
                file.seek(offset)
                while chunk := file.read(CHUNK):
                    yield chunk

    def write(self, draft: PartialFile, chunks: Iterable[bytes]) -> None:
        with doing("write in", self._scratch), open(self._scratch / draft.key, "wb") as file:
            file.writelines(chunks)

    def publish(self, draft: PartialFile) -> None:
        with doing("upload", draft.target):
            self._run(draft.target, self._scratch / draft.key, "-upload")
        self.discard(draft)

    def discard(self, draft: PartialFile) -> None:
        (self._scratch / draft.key).unlink(missing_ok=True)

    def delete(self, location: Location, folder: bool = False) -> None:
        raise TransferError(f"{location} cannot be deleted, because plugins have no way to do that")

    def _run(self, location: Location, path: Path, *options: str) -> None:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            asked, told = Path(folder, "in"), Path(folder, "out")
            asked.write_text(request(str(location), str(path)), encoding="utf-8")
            told.write_text(" " * 4096)  # plugins may count on finding it, with room for their report
            status = self._finish(
                [self._program, "-infile", str(asked), "-outfile", str(told), *options], folder
            )
            with told.open(encoding="utf-8", errors="replace") as file:
                text = file.read(_LONGEST_REPORT)
        report = classads.ClassAd()
        with contextlib.suppress(classads.ParseError, StopIteration):
            report = next(iter(classads.ClassAd.parse_all(text)))
        if status or report.evaluate("TransferSuccess") is not True:
            said = report.evaluate("TransferError")
            why = said if isinstance(said, str) else f"it exited with {status}, and reported no success"
            kind = _Absent if _is_absent(report) else TransferError
            raise kind(f"{location}: {os.path.basename(self._program)} failed: {why}", _retryable(report))

    def _finish(self, command: list[str], folder: str) -> int:
        """What it prints is dropped, because it might hold a secret."""
        null, variables = subprocess.DEVNULL, {**os.environ, **self._variables}
        with doing("run the plugin", self._program):
            process = subprocess.Popen(
                command,
                stdin=null,
                stdout=null,
                stderr=null,
                cwd=folder,
                env=variables,
                start_new_session=True,
            )
        try:
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    return process.wait(0.5)
                self._check()
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _retryable(report: classads.ClassAd) -> bool:
    """`Retryable` is a number of seconds to wait, or -1 for never."""
    return any(type(wait) is int and wait >= 0 for wait in _of_causes(report, "Retryable"))


def _is_absent(report: classads.ClassAd) -> bool:
    """HTCondor's own `curl_plugin` may give no cause, but only the server's status."""
    if kinds := _of_causes(report, "ErrorType"):
        return all(kind == "Specification" for kind in kinds)
    details = report.evaluate("DeveloperData")
    return isinstance(details, classads.ClassAd) and details.evaluate("TransferHTTPStatusCode") == 404


def _of_causes(report: classads.ClassAd, name: str) -> list[object]:
    causes = report.evaluate("TransferErrorData")
    return [
        cause.evaluate(name)
        for cause in (causes if isinstance(causes, list) else ())
        if isinstance(cause, classads.ClassAd)
    ]
