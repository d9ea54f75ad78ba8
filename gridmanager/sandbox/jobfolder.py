"""Carries out a job's Chirp calls, which are untrusted, on the files of its own folder."""

import errno
import os
import stat
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from gahp.store import Store
from gahp.trees import identity
from glidein import chirp
from gridmanager.client import umask
from gridmanager.jobs.job import Job
from gridmanager.sandbox import replaced
from gridmanager.sandbox.destinations import Destinations, RunOutcome
from gridmanager.sandbox.drafts import OWN_UMASK
from gridmanager.sandbox.names import ReservedNames, in_real_folder

_READING = ("pread", "fsync", "getdir", "getlongdir", "stat", "lstat", "statfs", "readlink", "access")
_ON_LINKS = ("lstat", "readlink", "unlink", "rename", "mkdir", "rmdir", "rmall")
_FIELDS = ("dev", "ino", "mode", "nlink", "uid", "gid", "rdev", "size", "blksize", "blocks")
_NEW = os.O_CREAT | os.O_EXCL
_one_at_a_time = threading.RLock()


class JobFolder:
    def __init__(self, job: Job, store: Store) -> None:
        self._root, self._store, self._by = Path(os.path.realpath(job.text("Iwd"))), store, str(job.id)
        self._unwritable = Destinations(job, RunOutcome.STOPPED, store).reserved
        self._unreadable = ReservedNames((), "", store.folder.parent)
        self._permitted = 0o775 & ~int(job.number(umask.ATTRIBUTE, OWN_UMASK))
        self._own: dict[Path, str] = {}  # how it left each file that it made, or whose old content is kept

    def perform(self, verb: str, path: str, *words: str, data: bytes = b"") -> int | bytes | str:
        """Returns Chirp's result, data whose length is that, or a line of status."""
        writes = verb not in _READING and (verb != "open" or bool(set(words[0]) & set("wct")))
        with _one_at_a_time, ExitStack() as opened:
            real, at = self._reach(opened, path, writes, follows=verb not in _ON_LINKS)
            name = real.name if real != self._root else "."
            match verb, *words:
                case "open", flags, mode:
                    if "c" in flags:
                        with suppress(*[] if "x" in flags else [FileExistsError]):
                            _open(opened, name, at, _NEW, int(mode) & self._permitted | 0o600)
                            self._keep(real, at)
                    file = _file(opened, name, at, os.O_WRONLY if "w" in flags else os.O_RDONLY)
                    if "t" in flags:
                        self.perform("truncate", path, "0")
                    return _described(os.fstat(file))
                case "pread", length, offset:
                    return os.pread(_file(opened, name, at), min(int(length), chirp.PIECE), int(offset))
                case "append" | "pwrite" | "truncate", *_, number:
                    file = _file(opened, name, at, os.O_WRONLY | os.O_APPEND * (verb == "append"))
                    if verb == "truncate" or (verb == "pwrite" and real not in self._own):
                        self._keep(real, at, may_link=False)
                    is_own = self._own.get(real) == identity(os.fstat(file))
                    if verb == "truncate":
                        os.ftruncate(file, int(number))
                    count = os.write(file, data) if verb == "append" else os.pwrite(file, data, int(number))
                    os.fsync(file)
                    self._own |= {real: identity(os.fstat(file))} if is_own else {}
                    return count
                case "chmod", mode:
                    os.chmod(_file(opened, name, at, os.O_WRONLY), int(mode) & self._permitted | 0o600)
                case "utime", accessed, modified:
                    os.utime(_file(opened, name, at, os.O_WRONLY), (int(accessed), int(modified)))
                case "rename", to:
                    _file(opened, name, at)  # and no folder, which may hold links and reserved files
                    new, new_at = self._reach(opened, to, writes=True, follows=False)
                    is_own = self._own.get(real) == identity(os.lstat(name, dir_fd=at))
                    with suppress(FileNotFoundError):
                        self._keep(new, new_at, may_link=new != real)
                    os.rename(name, new.name, src_dir_fd=at, dst_dir_fd=new_at)
                    self._own |= {new: identity(os.lstat(new.name, dir_fd=new_at))} if is_own else {}
                case "mkdir", mode:
                    os.mkdir(name, int(mode) & self._permitted | 0o700, dir_fd=at)
                case ("rmdir" | "rmall",) if verb == "rmdir" or (real.is_dir() and not real.is_symlink()):
                    for each in os.listdir(_open(opened, name, at)) if verb == "rmall" else ():
                        self.perform(verb, str(real / each))
                    os.rmdir(name, dir_fd=at)
                case ("unlink" | "rmall",):
                    self._keep(real, at)
                    os.unlink(name, dir_fd=at)
                case ("getdir" | "getlongdir",):
                    names = sorted(os.listdir(at := _open(opened, name, at, os.O_DIRECTORY)))
                    more = {n: _described(os.lstat(n, dir_fd=at)) for n in names if verb == "getlongdir"}
                    return os.fsencode("".join(f"{n}\n{more.get(n, '')}" for n in names) + "\n")
                case ("stat" | "lstat",):
                    return _described(os.lstat(name, dir_fd=at))
                case ("statfs",):
                    return "0 {1} {2} {3} {4} {5} {6}\n".format(*os.statvfs(at))
                case "readlink", length:
                    return os.readlink(os.fsencode(name), dir_fd=at)[: int(length)]
                case "access", mode:
                    os.lstat(name, dir_fd=at)
                    return 0 if os.access(name, int(mode), dir_fd=at, follow_symlinks=False) else -2
                case _ if verb != "fsync":  # a link, above all, could make a later submit send any file
                    raise OSError(errno.EACCES, verb)
        return 0

    def _reach(self, opened: ExitStack, path: str, writes: bool, follows: bool) -> tuple[Path, int]:
        """Where it leads, and its folder. That is opened by no link, as one may be swapped in meanwhile."""
        asked = self._root / path
        real = Path(os.path.realpath(asked)) if follows or asked.name == ".." else in_real_folder(asked)
        if not real.is_relative_to(self._root) or (writes and real == self._root):
            raise OSError(errno.EACCES, path)
        above, at = self._root, _open(opened, str(self._root), None, os.O_DIRECTORY)
        for part in real.relative_to(above).parts:
            if (self._unwritable if writes else self._unreadable).covers(above, part, writes):
                raise OSError(errno.EACCES, path)
            at = at if (above := above / part) == real else _open(opened, part, at, os.O_DIRECTORY)
        return real, at

    def _keep(self, path: Path, at: int, may_link: bool = True) -> None:
        """Put a file that is about to lose its content where `grid recover` finds it."""
        if stat.S_ISDIR((status := os.lstat(path.name, dir_fd=at)).st_mode):
            raise OSError(errno.EISDIR, path)
        is_new = status.st_size and self._own.get(path) != identity(status)
        if is_new and not replaced.keep(self._store, {path: status}, self._by, may_link):
            raise OSError(errno.EAGAIN, path)
        self._own[path] = identity(status)


def _open(opened: ExitStack, name: str, at: int | None, flags: int = os.O_RDONLY, mode: int = 0) -> int:
    opened.callback(os.close, file := os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK, mode, dir_fd=at))
    return file


def _file(opened: ExitStack, name: str, at: int, flags: int = os.O_RDONLY) -> int:
    """One that is to be changed must have no other name, which might be outside the folder."""
    status = os.fstat(file := _open(opened, name, at, flags))
    if not stat.S_ISREG(status.st_mode) or (flags and status.st_nlink > 1):
        raise OSError(errno.EISDIR if stat.S_ISDIR(status.st_mode) else errno.EACCES, name)
    return file


def _described(status: os.stat_result) -> str:
    return " ".join(map(str, [*(getattr(status, f"st_{field}") for field in _FIELDS), *status[7:10]])) + "\n"
