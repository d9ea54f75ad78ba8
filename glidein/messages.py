"""The messages between a startd and the manager. Keys in a `total=False` class may be absent.

The manager checks each message as it arrives, since these types bind only a startd that is honest.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict, Union

from glidein.attach import Attach
from glidein.packs import Recipe
from glidein.plan import Launch
from glidein.status import StatusUpdate


class Hello(TypedDict):
    """The startd's first message."""

    op: Literal["hello"]
    version: int
    glidein: str
    secret: str
    worker: str
    link: str


class HelloReply(TypedDict):
    """Answers `hello`."""

    op: Literal["welcome", "refused"]
    why: str


class StartdState(TypedDict):
    """Follows `welcome`. `news` covers every attempt that the startd has, and `inputs` its entries' sizes."""

    op: Literal["state"]
    ad: dict[str, Any]
    asks: list[str]
    """The job attributes that the owner's policy reads."""
    left: float | None
    """Seconds until the allocation ends."""
    news: list[StatusUpdate]
    inputs: dict[str, int]


class Advertise(TypedDict):
    op: Literal["ad"]
    ad: dict[str, Any]


class KeptOutputs(TypedDict):
    """Outputs that did not fit in the launch's `budget`, and lie in the site's folder under `kept/TAG`."""

    bytes: int
    files: int
    names: list[str]
    """Some of the entries at the top of the sandbox, the largest first."""


class _AfterFiles(TypedDict, total=False):
    set: str
    """The set of files that has just been sent."""
    unreadable: str
    """Why that set is not whole."""
    left: list[str]
    """What the job made and cannot be sent."""
    kept: KeptOutputs
    stored: dict[str, int]
    """The sizes of the outputs that it has also kept as entries of its store."""


class Updates(_AfterFiles):
    op: Literal["news"]
    news: list[StatusUpdate]


class CheckpointSaved(_AfterFiles):
    op: Literal["saved"]
    tag: str
    at: float


class InputSent(_AfterFiles):
    op: Literal["whole"]


class EntryPart(TypedDict):
    """It carries the next bytes of an entry for the startd's store. `whole` follows the last."""

    op: Literal["entry"]
    set: str


class InputAbsent(TypedDict):
    """`lacks`: the startd could not store this entry, or has lost it. `drop`: it is not on its way."""

    op: Literal["lacks", "drop"]
    set: str


class _FileKind(TypedDict, total=False):
    folder: bool
    link: str
    mtime: float
    size: int
    """Of the whole file. It asks the manager to remember the content."""
    same: str
    """In place of its pieces: the SHA-256 of a file with a `size` that crossed this link before."""
    withdrawn: bool
    """The rest of this file could not be read, so any pieces that came are void."""
    start: int
    """Of this piece. 0 begins a file, and its other pieces follow with nothing else of the set between."""


class FilePart(_FileKind):
    """A folder, a link or a piece of a file, in a set of outputs."""

    op: Literal["file"]
    set: str
    name: str
    mode: int


class Ping(TypedDict):
    """A `pong` answers each `ping`, and renews the leases, which count from `sent`."""

    op: Literal["ping", "pong"]
    sent: float
    round_trip: float


class Peek(TypedDict):
    """Its `output` repeats it, and carries the stream from `offset` on. It may carry a Chirp inbox itself."""

    op: Literal["peek", "output"]
    request: int
    tag: str
    stream: str
    offset: int


class _Opening(TypedDict, total=False):
    wanted: Attach
    """In the manager's first of a session."""


class Terminal(_Opening):
    """It carries lines of `glidein.terminal`, in either direction. With none, it ends the session."""

    op: Literal["terminal"]
    session: int
    tag: str


class Bye(TypedDict):
    """The startd has ended. An attempt that is not `known` never started."""

    op: Literal["bye"]
    known: list[str]


class _RunOptions(TypedDict, total=False):
    inputs: list[Recipe]
    restore: Recipe
    """It makes a checkpoint: `work/`, `stdout` and `stderr`."""
    checkpoint: dict[str, Any]
    """The `files` to save, and whether also `on_evict`."""
    credentials: dict[str, str]
    """The content of each, by the variable that names its file."""
    disk: int
    """KiB that it may use."""
    expected: float
    """Seconds that it will take."""
    lease: float
    """Seconds that it may run with no word from the manager."""
    ad: dict[str, Any]
    """The attributes that the startd `asks` for."""


class Run(_RunOptions):
    op: Literal["run"]
    launch: Launch


class CancelAttempt(TypedDict):
    """Answered by an update. With `gently`, a program that has started is spared."""

    op: Literal["cancel"]
    tag: str
    gently: bool
    fate: str


class ForgetAttempts(TypedDict):
    """Their ends are recorded, or they are not wanted."""

    op: Literal["forget"]
    tags: list[str]


class RenewCredential(TypedDict):
    """It carries new content for the job's credential with this variable."""

    op: Literal["renew"]
    tag: str
    name: str


class Configure(TypedDict):
    op: Literal["configure"]
    settings: dict[str, Any]
    """See `glidein.extensions`."""


class Leave(TypedDict):
    """`leave` evicts the jobs. After `drain`, the startd takes no more and leaves when they have ended."""

    op: Literal["leave", "drain"]


Message = Union[
    Hello, HelloReply, StartdState, Advertise, Updates, CheckpointSaved, InputSent, InputAbsent, FilePart,
    EntryPart, Ping, Peek, Bye, Run, CancelAttempt, ForgetAttempts, RenewCredential, Configure, Leave,
    Terminal,
]  # fmt: skip
