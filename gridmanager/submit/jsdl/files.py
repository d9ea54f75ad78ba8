"""The job's files: <DataStaging>, and the program and streams, which may be among the staged files."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import unquote

from gridmanager.errors import shown

from ..translation import Setting
from .document import Element

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*):")
_FILE_URI = re.compile(r"file:(?://([^/]*))?(.*)", re.IGNORECASE | re.DOTALL)
_WELL_KNOWN = {"ROOT": "/", "HOME": "~", "TMP": "/tmp"}


class End(NamedTuple):
    """Where a staged file comes from or goes to: a path on this computer, or a URL."""

    location: str
    is_url: bool
    element: Element


class Paths:
    """Paths at the site, which a document may give from the mount point of a named file system."""

    def __init__(self, resources: Element) -> None:
        self._mounts = dict(_WELL_KNOWN)
        for system in resources.all("FileSystem"):
            if not (name := system.attributes.get("name")):
                raise system.error('it has no name; add name="..."')
            if kind := system.find("FileSystemType"):
                kind.choice("normal", "temporary")
            if mount := system.find("MountPoint"):
                if not mount.text.startswith("/"):
                    raise mount.error(f"{shown(mount.text)} is not an absolute path; start it with /")
                self._mounts[name] = mount.text

    def of(self, element: Element, system: str | None = None) -> str:
        if not (system := system or element.attributes.get("filesystemName")):
            return element.text
        if system not in self._mounts:
            raise element.error(
                f"the place of the file system {shown(system)} is not known; "
                "add a <FileSystem> of that name, with a <MountPoint>, to <Resources>"
            )
        return posixpath.join(self._mounts[system], element.content.strip().lstrip("/") or ".")

    def word(self, element: Element) -> str:
        """An argument or a variable's value. Nothing at the site would expand a `~` in it."""
        if "filesystemName" not in element.attributes:
            return element.content
        if (path := self.of(element)).startswith("~"):
            raise element.error("the place of HOME is not known; give its <FileSystem> a <MountPoint>")
        return path.removesuffix("/.") or "/"


class JsdlFiles:
    def __init__(self, posix: Element, stagings: list[Element], paths: Paths) -> None:
        self.warnings: list[str] = []
        self._posix = posix
        self._paths = paths
        self._folder = posixpath.normpath(paths.of(own)) if (own := posix.find("WorkingDirectory")) else None
        """None for a job that runs in a sandbox."""
        self._sources: dict[str, End] = {}
        self._targets: dict[str, End] = {}
        for staging in stagings:
            self._stage(staging)

    def settings(self) -> Iterator[Setting]:
        if self._folder:
            folder = "~/." if self._folder == "~" else self._folder
            yield Setting("remote_initialdir", folder, self._posix["WorkingDirectory"].place)
        sent, fetched = dict(self._sources), dict(self._targets)
        for name, command in ("Executable", "executable"), ("Input", "input"):
            if element := self._posix.find(name):
                yield from self._read(element, command, sent)
        for name, command in ("Output", "output"), ("Error", "error"):
            if element := self._posix.find(name):
                yield from self._written(element, command, fetched)
        if sent:
            listed = ",".join(_listed(end.location, end.element) for end in sent.values())
            yield Setting("transfer_input_files", f'"{listed}"', _first(sent).place)
        if renamed := self._renamed():
            yield Setting("transfer_input_remaps", _remaps(renamed), _first(self._sources).place)
        place = (_first(fetched) if fetched else self._posix).place
        listed = ",".join(_listed(name, end.element) for name, end in fetched.items())
        yield Setting("transfer_output_files", f'"{listed}"', place)
        if moved := {
            name: end.location for name, end in fetched.items() if "/" in name or name != end.location
        }:
            yield Setting("transfer_output_remaps", _remaps(moved), place)

    def _stage(self, staging: Element) -> None:
        system, flag = staging.find("FilesystemName"), staging["CreationFlag"]
        path = self._paths.of(staging["FileName"], system.text if system else None)
        if (name := self._inside(path)) is None:
            raise staging["FileName"].error(
                f"{shown(path)} is not inside the job's working directory, and files are staged only there"
            )
        source, target = staging.find("Source"), staging.find("Target")
        creation = flag.choice("overwrite", "dontOverwrite", "append")
        # A new sandbox has nothing to overwrite or to append to.
        if creation != "overwrite" and (target or (source and self._folder)):
            raise flag.error(
                f"{creation} is supported only for a file on its way into a sandbox; write overwrite"
            )
        for side, ends in (source, self._sources), (target, self._targets):
            if side and ends.setdefault(name, end := _end(side["URI"])) is not end:
                line = ends[name].element.place.line
                raise side.error(f"{shown(name)} has one already, on line {line}, and two are not supported")
        if deleting := staging.find("DeleteOnTermination"):
            if deleting.truth() and self._folder:
                self.warnings.append(deleting.say("not honoured; files in a WorkingDirectory stay there"))
            elif not deleting.truth() and not self._folder:
                self.warnings.append(deleting.say("not honoured; without a WorkingDirectory, no file stays"))

    def _inside(self, path: str) -> str | None:
        """The name from the working directory, of a path within it."""
        name = posixpath.normpath(path)
        if self._folder and self._folder[0] in "/~":
            name = name.removeprefix(self._folder.rstrip("/") + "/")
        return None if name.split("/")[0] in ("", ".", "..", "~") else name

    def _read(self, element: Element, command: str, sent: dict[str, End]) -> Iterator[Setting]:
        """A staged file that becomes the program or the input is taken out of `sent`."""
        path = self._paths.of(element)
        name = self._inside(path) or ""
        source = self._sources.get(name)
        if source and not source.is_url:
            sent.pop(name, None)
            yield Setting(command, source.location, source.element.place)
            return
        if source and command == "executable":
            raise element.error(
                "a program from a URL would not be executable; run it through its interpreter"
            )
        on_path = command == "executable" and "/" not in path
        staged = any(f"{name}/".startswith(f"{staged}/") for staged in self._sources)
        if name and not (self._folder or staged or on_path):
            raise element.error(
                f"the job's sandbox will have no {shown(name)}; "
                "add a <DataStaging> with its <Source>, or give its absolute path at the site"
            )
        yield Setting(command, path, element.place)
        yield Setting(f"transfer_{command}", "false", element.place)

    def _written(self, element: Element, command: str, fetched: dict[str, End]) -> Iterator[Setting]:
        """A staged file that becomes a stream is taken out of `fetched`."""
        path = self._paths.of(element)
        name = self._inside(path) or ""
        target = self._targets.get(name)
        if target and not target.is_url:
            fetched.pop(name, None)
            yield Setting(command, target.location, target.element.place)
            return
        yield Setting(command, path, element.place)
        # One that is not staged comes home all the same, if it would otherwise go with the sandbox.
        if target or self._folder or not name:
            yield Setting(f"transfer_{command}", "false", element.place)

    def _renamed(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for name, end in self._sources.items():
            if (other := names.setdefault(end.location, name)) != name:
                raise end.element.error(f"it is also staged as {shown(other)}; copy it in the job")
        return {location: name for location, name in names.items() if posixpath.basename(location) != name}


def _end(uri: Element) -> End:
    text = uri.text
    if (scheme := _SCHEME.match(text)) and scheme[1].lower() != "file":
        if not text.startswith("//", scheme.end()):
            raise uri.error(f"{shown(text)} is not supported; write a path, a file: URI or SCHEME://...")
        return End(text.replace(",", "%2C"), True, uri)
    if parts := _FILE_URI.fullmatch(text):
        if (parts[1] or "localhost").lower() != "localhost":
            raise uri.error(
                f"{shown(text)} names the host {shown(parts[1])}; write file:///PATH for this one"
            )
        text = parts[2]
    if not text or "?" in text or "#" in text:
        raise uri.error(f"{shown(uri.text)} is not a file's URI; in a name, write %3F for ? and %23 for #")
    path = re.sub("/+", "/", unquote(text, errors="surrogateescape")).removesuffix("/") or "/"
    if path != path.strip():
        raise uri.error(f"{shown(path)} starts or ends with a space, which is not supported; rename it")
    return End(path, False, uri)


def _first(ends: dict[str, End]) -> Element:
    return next(iter(ends.values())).element


def _listed(name: str, element: Element) -> str:
    if "," in name or "\n" in name:
        raise element.error(f"{shown(name)} has a comma or a line end, and cannot be staged; rename it")
    return name


def _remaps(pairs: dict[str, str]) -> str:
    entries = (" = ".join(re.sub(r"[;=\\]", r"\\\g<0>", side) for side in pair) for pair in pairs.items())
    return f'"{"; ".join(entries)}"'
