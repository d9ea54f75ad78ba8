"""Checks a job's files before it is queued."""

import codecs
import functools
import os
import re
import stat
from collections.abc import Callable, Iterable
from typing import Any

from gridmanager.attributes import BY_NAME, SCRIPT, SOFTWARE, WRITTEN, paths
from gridmanager.client.paths import paths_in, sandbox_name, split_list, split_remaps
from gridmanager.errors import Invalid, shown
from gridmanager.imports import library
from gridmanager.jobs import intermediates
from gridmanager.jobs.lists import split_plugins
from gridmanager.jobs.locations import Location, is_url
from gridmanager.jobs.project import ProjectLayout

from . import projects
from .intermediates import check_intermediates
from .job import Ad, JobCommands
from .scripts.directives import PREFIXES, system_of
from .sitepaths import site_names
from .sources import read_program
from .transfers import KEY_FILES

_REMEMBERED = 100_000
_PLACEMENT = ("Iwd", "ShouldTransferFiles", "GridResource", "GridSite", "RemoteIwd")
_ARRIVAL = ("TransferInput", "TransferInputRemaps", "PreserveRelativePaths")
_WRITTEN = paths(WRITTEN)
_NO_TILDE = "~ is not expanded here, so write $ENV(HOME)"
_ELSEWHERE = re.compile(r"([\w.@-]+):(.*)")

Check = Callable[[JobCommands, Ad], None]


def _at_site(ad: Ad) -> bool:
    elsewhere = ad.get("GridResource") or ad.get("GridSite") or ad.get("RemoteIwd")
    return ad.get("ShouldTransferFiles") == "NO" and bool(elsewhere)


def _local(ad: Ad, name: Any) -> str | None:
    """The path of a file on this computer, or None if there is none to check."""
    if not name or name == "/dev/null" or "$$(" in name or _at_site(ad):
        return None
    return str(name) if name[0] == "/" else f"{ad['Iwd']}/{name}"


def _mend(path: str, otherwise: str) -> str:
    """What to do about a path that is not there, and that a shell might have found."""
    if "/~/" in f"{path}/":
        return _NO_TILDE
    return "* is not expanded here, so name the files or their folder" if "*" in path else otherwise


def _mode(path: str) -> int:
    try:
        return os.stat(path).st_mode
    except OSError:
        return 0


def _entries(folder: str) -> dict[str, bool]:
    """Each name in a folder, and whether it is a folder itself."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry.is_dir() for entry in entries}
    except OSError:
        return {}


def _first_line(path: str) -> bytes | None:
    try:
        with open(path, "rb") as stream:
            return stream.readline(512)
    except OSError:
        return None


class FileChecks:
    """The checks for one submit, which remember what they have seen of the file system."""

    def __init__(self, look: bool = True, locate: Callable[[str], str] = str) -> None:
        self.expected = 1
        """How many jobs are about to be checked."""
        self.notes: list[str] = []
        """What the user should know of the files that are sent."""
        self._look = look
        self._projects: dict[str, set[str]] = {}
        """The names of the files of each project."""
        remember = functools.lru_cache(_REMEMBERED)
        self._mode = remember(lambda path: _mode(locate(path)))
        self._entries = remember(_entries)
        self._first_line = remember(lambda path: _first_line(locate(path)))
        self._batch_system = remember(lambda path: system_of(read_program(locate(path)) or ()))
        self._real_path = remember(os.path.realpath)
        self._allows = remember(lambda path, mode: os.access(locate(path), mode))
        self._checks: list[tuple[Check, tuple[str, ...]]] = [
            (self._initial_directory, ("Iwd",)),
            (self._project, ("ProjectDir",)),
            (self._software, (SOFTWARE,)),
            (self._destinations, _WRITTEN),
            (check_intermediates, (intermediates.ATTRIBUTE, "TransferOutput", "TransferOutputRemaps")),
            (self._output_directory, ("Iwd", "OutputDirectory")),
            (self._program, ("Cmd", "TransferExecutable")),
            (self._image, ("ContainerImage", "TransferContainer")),
            (self._stdin, (*_PLACEMENT, "In", "TransferIn")),
            (self._inputs, (*_PLACEMENT, *_ARRIVAL, "Cmd", "In", "ProjectDir")),
            (functools.partial(self._stream, "output", "Out"), (*_PLACEMENT, "Out", "TransferOut")),
            (functools.partial(self._stream, "error", "Err"), (*_PLACEMENT, "Err", "TransferErr")),
            (self._log, ("UserLog",)),
            (self._for_urls, ("TransferPlugins", *KEY_FILES.values())),
            (self._credentials, ("x509userproxy", "ScitokensFile", "ProjectDir")),
        ]
        self._concerned: dict[tuple[str, ...], list[Check]] = {}

    def check(self, job: JobCommands, ad: Ad, changed: Iterable[str]) -> None:
        """Run the checks that read any of the `changed` attributes."""
        names = tuple(changed) if self._look else ()
        checks = self._concerned.get(names)
        if checks is None:
            checks = [check for check, reads in self._checks if not set(reads).isdisjoint(names)]
            self._concerned[names] = checks
        for check in checks:
            check(job, ad)

    def _initial_directory(self, job: JobCommands, ad: Ad) -> None:
        if not stat.S_ISDIR(self._mode(ad["Iwd"])):
            mend = _mend(ad["Iwd"], "create it first")
            raise job.error("initialdir", f"there is no folder {shown(ad['Iwd'])}; {mend}")

    def _software(self, job: JobCommands, ad: Ad) -> None:
        if (path := ad.get(SOFTWARE)) and not (
            stat.S_ISREG(self._mode(path)) and self._allows(path, os.R_OK)
        ):
            raise job.error(
                "software", f"cannot read the file {shown(path)}; {_mend(path, 'check its name')}"
            )

    def _project(self, job: JobCommands, ad: Ad) -> None:
        if (folder := ad.get("ProjectDir")) and folder not in self._projects:
            try:
                found, note = projects.examine(folder)
            except Invalid as error:
                raise job.error("project_dir", error) from None
            self._projects[folder] = {member.name[1:] for member in found.members if member.size is not None}
            if len(self.notes) < projects.MOST_NOTES:
                self.notes.append(note)

    def _destinations(self, job: JobCommands, ad: Ad) -> None:
        """`site:path`, as scp takes it, would name a file on this computer, and `~/path` a folder `~`."""
        for name in (name for name in _WRITTEN if "~/" in f"{ad.get(name)}/"):
            for path in paths_in(name, ad[name]):
                if f"{path}/".startswith("~/") and ad.get("Transfer" + name, True) and not _at_site(ad):
                    raise job.error(BY_NAME[name.lower()].command, f"{shown(path)}: {_NO_TILDE}")
        for name in (name for name in _WRITTEN if ":" in (ad.get(name) or "")):
            for path in paths_in(name, ad[name]):
                parts = None if is_url(path) else _ELSEWHERE.match(path)
                if parts and ("@" in parts[1] or parts[2].startswith(("/", "~")) or parts[1] in site_names()):
                    is_site = parts[1] in site_names()
                    why = (
                        "only remaps and output_destination go to sites"
                        if is_site
                        else "no site has that name"
                    )
                    raise job.error(
                        BY_NAME[name.lower()].command,
                        f"{shown(path)} would be a file on this computer, as {why}; "
                        f"write {shown('./' + path)} if you mean that",
                    )

    def _output_directory(self, job: JobCommands, ad: Ad) -> None:
        """It is made when the first file arrives."""
        if path := _local(ad, ad.get("OutputDirectory")):
            while not self._mode(path):
                path = os.path.dirname(path)
            if not stat.S_ISDIR(self._mode(path)) or not self._allows(path, os.W_OK):
                raise job.error("output_directory", f"cannot write in {shown(path)}; choose another folder")

    def _program(self, job: JobCommands, ad: Ad) -> None:
        path = ad.get("Cmd")
        if not path:
            raise job.place.error("the job has no program; add 'executable = FILE' before this line")
        if not ad["TransferExecutable"] or "$$(" in path or self._is_awaited(ad, path):
            return
        mend = "correct the path, or add 'transfer_executable = false' if the program is at the site"
        if not stat.S_ISREG(self._mode(path)):
            raise job.error("executable", f"there is no file {shown(path)}; {_mend(path, mend)}")
        line = self._first_line(path)
        if line is None:
            raise job.error("executable", f"cannot read {shown(path)}; change its permissions")
        is_script = ad.get(SCRIPT) or line.removeprefix(codecs.BOM_UTF8).startswith(b"#!")
        if is_script and (b"\r" in line or line.startswith(codecs.BOM_UTF8)):
            cause = "Windows line ends" if b"\r" in line else "a byte-order mark"
            raise job.error(
                "executable", f"{shown(path)} has {cause}, so it cannot start; run dos2unix on it"
            )
        if not ad.get(SCRIPT) and line.startswith(b"#") and (system := self._batch_system(path)):
            raise job.error(
                "executable",
                f"the {PREFIXES[system]} lines of {shown(path)} would be ignored here; give it to "
                "`grid submit`, or name it in an 'executable' that is the same for all the jobs of a 'queue'",
            )

    def _is_awaited(self, ad: Ad, path: str) -> bool:
        """Whether it is missing, and a job that this one depends on may yet make it."""
        if awaited := bool(ad.get("GridDependency")) and not self._mode(path):
            note = f"{shown(path)} does not exist yet; a job that this one waits for must make it"
            if len(self.notes) < projects.MOST_NOTES and note not in self.notes:
                self.notes.append(note)
        return awaited

    def _image(self, job: JobCommands, ad: Ad) -> None:
        if not (path := ad.get("TransferContainer") and ad.get("ContainerImage")) or "$$(" in path:
            return
        if self._is_awaited(ad, path):
            return
        at_site = "add 'transfer_container = false' if it is at the site"
        if stat.S_ISDIR(mode := self._mode(path)):
            mend = f"make one with `apptainer build`, or {at_site}"
            raise job.error("container_image", f"{shown(path)} is a folder, and only a file is sent; {mend}")
        if not mode:
            mend = f"correct the path, write docker://NAME for an image in a registry, or {at_site}"
            raise job.error("container_image", f"there is no file {shown(path)}; {mend}")
        self._readable(job, "container_image", path)

    def _readable(self, job: JobCommands, command: str, path: str) -> int:
        mode = self._mode(path)
        if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):
            commas = ", with commas between names" if command.endswith("_files") and " " in path else ""
            mend = _mend(path, f"create it or correct the path{commas}")
            raise job.error(command, f"there is no file {shown(path)}; {mend}")
        if not self._allows(path, os.R_OK):
            raise job.error(command, f"cannot read {shown(path)}; change its permissions")
        return mode

    def _stdin(self, job: JobCommands, ad: Ad) -> None:
        path = _local(ad, ad["In"])
        if not path or not ad.get("TransferIn", True) or self._is_awaited(ad, path):
            return
        if stat.S_ISDIR(self._readable(job, "input", path)):
            raise job.error("input", f"{shown(path)} is a folder; list it in transfer_input_files")

    def _inputs(self, job: JobCommands, ad: Ad) -> None:
        stdin = ad.get("TransferIn", True) and _local(ad, ad["In"])
        program = ad["TransferExecutable"] and ad["Cmd"]
        project = ProjectLayout(ad["ProjectDir"], ad["Iwd"]) if ad.get("ProjectDir") else None
        remaps = split_remaps(ad.get("TransferInputRemaps") or "")
        renamed = {os.path.normpath(os.path.join(ad["Iwd"], old)): new for old, new in remaps.items()}
        taken = {
            renamed.get(os.path.normpath(path), path.rpartition("/")[2]): path
            for path in (stdin, program)
            if path and not project
        }
        for name in split_list(ad.get("TransferInput") or ""):
            if not (path := _local(ad, name)):
                continue
            if is_url(name):
                target = remaps.get(name) or Location.parse(name).name
                if not target and not name.endswith("/"):
                    raise job.error("transfer_input_files", f"{shown(name)} does not end in a file's name")
                arrivals = [] if name.endswith("/") else [(target, name)]
            else:
                if not self._is_awaited(ad, path):
                    self._readable(job, "transfer_input_files", path)
                keep, new = bool(ad.get("PreserveRelativePaths")), renamed.get(os.path.normpath(path))
                if project and not new and project.name_of(name):
                    continue
                if keep and not new and name[0] != "/" and ".." in name.split("/"):
                    said = f"{shown(name)} would leave the sandbox with preserve_relative_paths"
                    raise job.error("transfer_input_files", f"{said}; give its absolute path")
                arrivals = [(target := os.path.normpath(new or sandbox_name(name, keep)), path)]
                if target == ".":
                    arrivals = [(entry, os.path.join(path, entry)) for entry in self._entries(path)]
            for target, source in arrivals:
                if project and (own := project.from_top(target)) in self._projects[project.folder]:
                    taken.setdefault(target, f"{project.folder}/{own}")
                other = taken.setdefault(target, source)
                if other != source and self._collide(other, source):
                    raise job.error(
                        "transfer_input_files",
                        f"{shown(other)} and {shown(source)} would both arrive as {shown(target)}; "
                        "rename one, or set 'preserve_relative_paths = true'",
                    )

    def _collide(self, one: str, other: str) -> bool:
        if self._real_path(one) == self._real_path(other):
            return False
        if stat.S_ISDIR(self._mode(one)) and stat.S_ISDIR(self._mode(other)):
            shared = self._entries(one).keys() & self._entries(other).keys()
            return any(self._collide(f"{one}/{name}", f"{other}/{name}") for name in shared)
        return True

    def _stream(self, command: str, attribute: str, job: JobCommands, ad: Ad) -> None:
        path = _local(ad, ad[attribute])
        is_made = ad.get("OutputDirectory") and not os.path.isabs(ad[attribute])
        is_made = is_made or (path and ad.get(SCRIPT) and not self._mode(os.path.dirname(path)))
        if path and ad.get("Transfer" + attribute, True) and not is_made:
            self._writable(job, command, path)

    def _log(self, job: JobCommands, ad: Ad) -> None:
        if (path := ad.get("UserLog")) and path != "/dev/null":
            self._writable(job, "log", path)

    def _writable(self, job: JobCommands, command: str, path: str) -> None:
        folder, _, name = path.rpartition("/")
        folder = folder or "/"
        if not stat.S_ISDIR(self._mode(folder)):
            raise job.error(
                command, f"there is no folder {shown(folder)}; {_mend(folder, 'create it first')}"
            )
        # One listing of the folder saves a stat for every job's output, but costs more than a few.
        many = self.expected > 100
        if not name or (self._entries(folder).get(name) if many else stat.S_ISDIR(self._mode(path))):
            raise job.error(command, f"{shown(path)} is a folder; name a file")
        if not self._allows(folder, os.W_OK):
            raise job.error(command, f"cannot write in {shown(folder)}; choose another folder")

    def _for_urls(self, job: JobCommands, ad: Ad) -> None:
        files = [
            ("transfer_plugins", path) for path in split_plugins(ad.get("TransferPlugins") or "").values()
        ]
        for command, path in (*files, *((command, ad.get(name)) for command, name in KEY_FILES.items())):
            if isinstance(path, str):
                self._readable(job, command, os.path.join(ad["Iwd"], path))

    def _credentials(self, job: JobCommands, ad: Ad) -> None:
        for command, attribute in (("x509userproxy", "x509userproxy"), ("scitokens_file", "ScitokensFile")):
            if isinstance(path := ad.get(attribute), str) and (self._mode(path) or not _is_renewed(path)):
                self._readable(job, command, path)
                if (top := ad.get("ProjectDir")) and os.path.relpath(path, top) in self._projects[top]:
                    raise job.error(
                        command, f"{shown(path)} would be copied with the project; name it in .gridignore"
                    )


def _is_renewed(path: str) -> bool:
    """Whether the manager can make this credential anew, as it must after /tmp has been emptied."""
    with library():
        from credentials import can_renew
    return path.isprintable() and can_renew(path)
