"""What the manager and its resolver process tell each other. A lock is also what a snapshot holds."""

from __future__ import annotations

import hashlib
import re
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct

from gridmanager.errors import UserError

if TYPE_CHECKING:
    from classads import ClassAd

Release = tuple[int, int]
MACOS = (13, 0)
"""The release that a Mac is taken to have."""


class Platform(Struct, frozen=True, order=True):
    system: str
    """As Python's markers have it: Linux or Darwin."""
    release: Release
    """Of glibc, or of macOS."""
    machine: str

    @classmethod
    def of(cls, ad: ClassAd) -> Platform:
        """Raises UserError if the ad does not say."""
        system, machine = ad.evaluate("OpSys"), str(ad.evaluate("Arch")).lower()
        if system == "MACOS":
            return cls("Darwin", MACOS, machine)
        glibc = re.fullmatch(r"2\.([0-9]{1,2})", str(ad.evaluate("GlibcVersion")))
        if system != "LINUX" or not glibc or not machine.isidentifier():
            raise UserError("software needs macOS, or Linux with glibc, and no GlibcVersion is known there")
        return cls("Linux", (2, int(glibc[1])), machine)

    @property
    def subdir(self) -> str:
        """Conda's name for it."""
        return f"{'linux' if self.system == 'Linux' else 'osx'}-{self.machine.replace('x86_64', '64')}"

    def __str__(self) -> str:
        library = "glibc" if self.system == "Linux" else "macOS"
        return f"{self.machine} with {library} {self.release[0]}.{self.release[1]}"


class File(Struct, frozen=True):
    name: str
    url: str
    """With no password. A file on this computer has its path, and a repository `git+URL@COMMIT#FOLDER`."""
    sha256: str = ""


class CondaPackage(Struct, frozen=True):
    name: str
    version: str
    file: File
    is_pinned: bool
    """It was asked for, or is Python or a library for it, and so has this version on every platform."""


class CondaSolution(Struct, frozen=True):
    platform: Platform
    packages: list[CondaPackage]
    """In the order in which they are installed."""


class PypiPackage(Struct, frozen=True):
    name: str
    version: str
    marker: str
    wheels: list[File]
    """Those for the lock's Python, on any platform."""
    source: File | None


class Environment(Struct, frozen=True):
    """All that decides what is installed."""

    channels: list[str]
    specs: list[str]
    solutions: list[CondaSolution]
    """For the platforms that were known at the submit. The first has the versions for any other."""
    pypi: list[PypiPackage]
    build_requirements: list[list[str]]
    """Of each of the user's own packages."""
    variables: dict[str, str]

    @property
    def python(self) -> str:
        return next(package.version for package in self.solutions[0].packages if package.name == "python")


class Lock(Struct, frozen=True):
    environment: Environment
    packages: list[str]
    """The folders of the user's own."""
    read: list[str]
    """The files that it was made from, besides those packages' own."""
    index_options: list[str]
    """The lines of its requirements that name indexes, with no password."""


class LockRequest(Struct, tag=True):
    file: str
    platforms: list[Platform]


class KitRequest(Struct, tag=True):
    file: str
    lock: Lock
    platform: Platform
    folder: str
    """Gets the kit's files, but for those that are in `objects`."""
    objects: str


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value, order="deterministic")).hexdigest()[:32]
