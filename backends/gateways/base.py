"""The steps that the exactly-once logic can take at a gateway. A new kind implements these and no more.

A step that raises Failure may or may not have happened, and may even happen later. It is tried again, so all
but `prepare` must be safe to repeat. The code is UNREACHABLE for what may pass, DENIED for a credential that
the gateway will not take, and FAULT for any other refusal.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from gahp.server import Failure
from glidein.status import Cause, Result

PROGRAM, INPUTS = "envelope.sh", "inputs.tar"
"""Every job at a gateway is PROGRAM, with no arguments, started in a folder that holds it and INPUTS."""
RECORD, PACK = "record", "pack.tar"
"""The files that PROGRAM leaves in its folder, even if it is killed. Its exit code means nothing."""
STREAMS = ("stdout", "stderr")
"""The names under which its standard streams are asked for."""
PROXY, TOKEN = "X509_USER_PROXY", "BEARER_TOKEN_FILE"


@dataclass(frozen=True)
class GatewayContext:
    """The arguments of a Gateway."""

    address: str
    settings: Mapping[str, Any]
    """Every one of the class's `defaults`, and `grace`, `poll` and `lease`, in seconds."""
    credential: Path | None
    """The file of our proxy or token. It is renewed in place, so read it for each new connection."""
    folder: Path
    """On this computer. `folder / TAG` is an attempt's own, and goes when that is discarded."""


@dataclass(frozen=True)
class Envelope:
    """An attempt that is ready to send. Nothing in it but `request` is the user's text."""

    tag: str
    folder: Path
    """It holds PROGRAM and INPUTS until the job is committed."""
    request: Mapping[str, Any]
    """As in a Launch. Whatever is not in the gateway's `honours` is unset."""
    credentials: Mapping[str, Path]
    """The job's credential files, by the variable that must name each one when PROGRAM starts."""
    lease_end: int


class Remote(NamedTuple):
    tag: str
    id: str


class RemotePhase(Enum):
    PREPARED = auto()
    """It cannot start until it is committed."""
    QUEUED = auto()
    RUNNING = auto()
    """Also while it is being stopped, or in a state that we do not know."""
    BLOCKED = auto()
    """It will get no further, but somebody could start it again. It is cancelled, and `cause` reported."""
    ENDED = auto()
    """It can never start again. Its record tells how it went, and failing that `cause`."""


@dataclass(frozen=True)
class RemoteStatus:
    phase: RemotePhase
    detail: str = ""
    """The gateway's own words for its state."""
    runs: int = 0
    """How often it has started, if the gateway counts."""
    host: str = ""
    started: int = 0
    cause: Cause | None = None
    usage: Result = field(default_factory=lambda: Result())
    """What only the gateway measures, such as memory_mb."""


class Gateway(ABC):
    defaults: ClassVar[Mapping[str, Any]] = {}
    """The site's `settings` that it takes."""
    identity: ClassVar[Literal["proxy", "token", "either"] | None] = None
    """What is looked for in the usual places if the site names no `credential`. None looks for nothing."""
    honours: ClassVar[frozenset[str]] = frozenset()
    """The fields of a Launch's request that it can pass on. A job that sets another is refused."""
    delegates: ClassVar[frozenset[str]] = frozenset()
    """Of PROXY and TOKEN, those that it can give a job and keep fresh. A job with another is refused."""

    def __init__(self, place: GatewayContext) -> None:
        """It does no I/O. It may raise ValueError for a bad setting."""
        self.place = place

    @abstractmethod
    async def describe(self) -> dict[str, Any]:
        """Check that it takes our credential, and return attributes for the site's ad.

        These have a meaning: BatchVersion, Cpus, Memory, GPUs, TotalCpus, IdleCpus, Queues, OpSys and Arch.
        """

    @abstractmethod
    async def prepare(self, envelope: Envelope) -> str:
        """The first phase: make a job that cannot start yet, and return its id. May raise NotSubmitted.

        The id, of up to 2,000 printable characters, is all that a later helper knows besides the tag.
        """

    @abstractmethod
    async def commit(self, job: Remote) -> None:
        """The second phase. It must never start a job that has run or was cancelled, however late it comes.

        A later helper calls it for a job that it finds PREPARED. If that cannot be done, make sure that the
        job never starts, and raise NotSubmitted.
        """

    @abstractmethod
    async def query(self, jobs: Sequence[Remote]) -> Mapping[str, RemoteStatus | Failure]:
        """By tag. Leave out only a job that the gateway says it does not have.

        Where each job is asked for separately, give the Failure of one that did not answer.
        """

    @abstractmethod
    async def download(self, job: Remote, name: str, target: Path) -> bool:
        """Write RECORD, PACK or one of STREAMS of an ENDED job to `target`. False if there is none."""

    @abstractmethod
    async def peek(self, job: Remote, stream: str, offset: int) -> bytes:
        """Up to PEEK_BYTES of a stream, whether or not the job has ended."""

    @abstractmethod
    async def cancel(self, jobs: Sequence[Remote], gently: bool) -> None:
        """Have them stopped for good, committed or not. Leave the results of one that has ended.

        With `gently` they had not started a moment ago; if the gateway can, spare any that has since.
        """

    @abstractmethod
    async def discard(self, jobs: Sequence[Remote]) -> None:
        """Remove all that is left of jobs that have ended or gone."""

    async def find(self, tags: Sequence[str]) -> Sequence[Remote]:
        """Search by tag for jobs whose ids were lost. They cannot start, so this is only for tidying."""
        return ()

    async def extend(self, jobs: Sequence[Remote], lease_end: int) -> None:  # noqa: B027
        """Ask that the jobs and their results be kept until then, if the gateway has leases."""

    async def refresh(self, job: Remote, variable: str, credential: Path) -> None:
        """Replace the job's copy of a credential. Needed for each of `delegates`."""
        raise NotImplementedError

    async def renewed(self, jobs: Sequence[Remote]) -> None:  # noqa: B027
        """`place.credential` has changed, or is new to this helper. These jobs have not ended."""

    async def close(self) -> None:  # noqa: B027
        """The helper is ending."""
