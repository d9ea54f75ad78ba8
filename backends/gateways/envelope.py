"""Packs an attempt as two files that any gateway can carry, and reads the record that it leaves.

A gateway never sees the user's arguments, environment or file names, and chooses no name on this computer.
"""

from __future__ import annotations

import io
import os
import posixpath
import tarfile
from dataclasses import dataclass
from pathlib import Path

from backends.errors import NotSubmitted
from backends.gateways.base import INPUTS, PROGRAM
from backends.runner.jobfile import job_file, submission_files
from backends.runner.statefile import StateFile
from backends.shell.requests import script
from gahp.inputs import InputSet, Member
from glidein.plan import Launch
from glidein.status import Cause, Result, summary

_LONG_AGO = 1_000_000_000
"""The wrapper takes any file with another time than the job file's for an output."""
_SEAL = """[ "$gm_command" != gm_command_run ] ||
trap 'sh "$gm_root/envelope" seal "$gm_root/.."; exit 0' EXIT
"""
_MAX_RECORD = 1 << 20


def pack(launch: Launch, folder: Path) -> None:
    """Write PROGRAM and INPUTS in the folder. It blocks. Raises NotSubmitted."""
    try:
        input_sets = [InputSet.of(item) for item in launch["inputs"]]
        job = job_file(launch, "only", input_sets, "", at_gateway=True)
        (folder / PROGRAM).write_text(script(f"gateways/{PROGRAM}"))
        (folder / PROGRAM).chmod(0o755)
        texts = {
            "envelope": script(f"gateways/{PROGRAM}").encode(),
            **{f"submissions/only/{name}": text for name, text in submission_files([launch]).items()},
            "inbox/unread": b"",
            f"attempts/{launch['tag']}/job": os.fsencode(job + _SEAL),
            f"attempts/{launch['tag']}/ticket": b"",
        }
        with tarfile.open(folder / INPUTS, "w", format=tarfile.GNU_FORMAT) as archive:
            for name, text in texts.items():
                archive.addfile(_entry(name, 0o600, len(text)), io.BytesIO(text))
            for input_set in {input_set.key: input_set for input_set in input_sets}.values():
                for member in input_set.members:
                    _add(archive, posixpath.normpath(f"cache/{input_set.key}/{member.name}"), member)
    except OSError as error:
        raise NotSubmitted(
            Cause.BAD_INPUT, f"{error.filename or folder}: {error.strerror or error}"
        ) from None


def _entry(name: str, mode: int, size: int | None) -> tarfile.TarInfo:
    entry = tarfile.TarInfo(name)
    entry.type = tarfile.DIRTYPE if size is None else tarfile.REGTYPE
    entry.mode, entry.size, entry.mtime = mode, size or 0, _LONG_AGO
    return entry


def _add(archive: tarfile.TarFile, name: str, member: Member) -> None:
    if member.size is None:
        archive.addfile(_entry(name, member.mode, None))
        return
    try:
        with open(member.source, "rb") as file:
            archive.addfile(_entry(name, member.mode, member.size), file)
    finally:
        member.read(0, 0)  # raises if it has changed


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
