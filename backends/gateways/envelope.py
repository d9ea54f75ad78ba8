"""Packs an attempt as two files that any gateway can carry, and reads the record that it leaves.

A gateway never sees the user's arguments, environment or file names, and chooses no name on this computer.
"""

from __future__ import annotations

import os
import tarfile
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from backends.errors import NotSubmitted
from backends.gateways.base import INPUTS, PROGRAM
from backends.runner.entries import EntryReader
from backends.runner.jobfile import job_file, submission_files
from backends.runner.statefile import StateFile
from backends.shell.requests import script
from gahp.inputs import InputSet, StoreEntry
from gahp.store import Store
from glidein import packs
from glidein.durable import write_whole
from glidein.plan import CHECKPOINT, Launch
from glidein.status import Cause, Result, summary

_LONG_AGO = 10**18
"""In nanoseconds. tar warns of a time that is in the node's future, or of none."""
_SEAL = """[ "$gm_command" != gm_command_run ] ||
trap 'sh "$gm_root/envelope" seal "$gm_root/.."
[ -s "$gm_run/sizes" ] || [ ! -e "$gm_run/started" ] ||
    { (gm_outputs gm_pack) && sh "$gm_root/envelope" seal "$gm_root/.."; }
exit 0' EXIT
"""
"""A job that was stopped gets its record first, in case there is no time to pack what it has made so far."""
_MAX_RECORD = 1 << 20


def pack(launch: Launch, folder: Path, store: Store | None = None) -> None:
    """Write PROGRAM and INPUTS in the folder. It blocks. Raises NotSubmitted."""
    try:
        plans = [InputSet(item, store).plan((), ()) for item in launch["inputs"]]
        entries = {entry.key: entry for _, own in plans for entry in own}
        (folder / PROGRAM).write_text(script(f"gateways/{PROGRAM}"))
        (folder / PROGRAM).chmod(0o755)
        with (folder / INPUTS).open("wb") as archive:
            names = {key: _add(archive, entry) for key, entry in entries.items()}
            job = job_file(
                launch, "only", [packs.renamed(own, names) for own, _ in plans], "", at_gateway=True
            )
            texts = {
                "envelope": script(f"gateways/{PROGRAM}").encode(),
                **{f"submissions/only/{name}": text for name, text in submission_files([launch]).items()},
                "inbox/unread": b"",
                f"attempts/{launch['tag']}/job": os.fsencode(job + _SEAL),
                f"attempts/{launch['tag']}/ticket": b"",
            }
            archive.writelines(packs.member(name, text, 0o600, _LONG_AGO) for name, text in texts.items())
            archive.write(packs.END)
    except OSError as error:
        raise NotSubmitted(
            Cause.BAD_INPUT, f"{error.filename or folder}: {error.strerror or error}"
        ) from None


def _add(archive: BinaryIO, entry: StoreEntry) -> str:
    """Returns its name, which is known only at its end, so its header is written last."""
    reader, start = EntryReader(entry), archive.tell()
    archive.seek(packs.BLOCK, os.SEEK_CUR)
    while not reader.ended:
        archive.write(reader.read(1 << 20))
    archive.write(bytes(-reader.size % packs.BLOCK))
    header = tarfile.TarInfo(f"store/{reader.name}")
    header.size, header.mode, header.mtime = reader.size, 0o400, _LONG_AGO // 10**9
    archive.seek(start)
    archive.write(header.tobuf(tarfile.GNU_FORMAT))
    archive.seek(0, os.SEEK_END)
    return reader.name


def take_checkpoint(pack: Path) -> bool:
    """Replace a stopped job's pack by that of its checkpoint. False if it has none. It blocks."""
    try:
        with tarfile.open(pack, "r:") as archive:
            member = next((member for member in archive if member.name == CHECKPOINT), None)
            if member is None or not member.isreg() or (content := archive.extractfile(member)) is None:
                return False
            write_whole(pack, iter(lambda: content.read(1 << 20), b""))
    except tarfile.TarError:
        return False
    return True


@dataclass(frozen=True)
class ExitRecord:
    """The file in which the job reports how it ended. It comes from the site, and is untrusted."""

    state_file: StateFile
    log: str
    left: list[bytes]
    """What the job made and the envelope did not pack."""

    @classmethod
    def read(cls, path: Path) -> ExitRecord:
        with path.open("rb") as file:
            text, *listed = file.read(_MAX_RECORD).split(b"\0")
        name, _, log = text.decode(errors="replace").partition("\n")
        left = [entry.removeprefix(b"0 left ") for entry in listed[:-1] if entry.startswith(b"0 left ")]
        return cls(StateFile.parse(name), summary(log), left)

    def outcome(self, known: tuple[Cause, str] | None) -> Result | tuple[Cause, str]:
        """The program's result, or why there is none. `known` is why the gateway, or we, ended the job."""
        fields, result = self.state_file.fields, self.state_file.result()
        if self.state_file.has_expired:
            return Cause.DURATION_LIMIT, ""
        if self.state_file.state != "done":
            if "overtime" in fields and (known is None or known[0] in (Cause.LOST, Cause.CANCELLED)):
                return Cause.TIME_LIMIT, ""
            signal = summary(fields.get("interrupted", ""))
            return known or (Cause.LOST, f"it was stopped by SIG{signal}" if signal else "")
        if fault := self.state_file.fault(self.log):
            return fault
        if result is None:
            return Cause.LOST, "its exit record is damaged"
        if known and ("signal" in result or result["exit_code"] > 128):  # the scheduler's doing
            return known
        if self.state_file.number("pack") is None:
            return Cause.DISK_LIMIT, f"its outputs could not be packed: {self.log}".removesuffix(": ")
        return result
