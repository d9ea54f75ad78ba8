"""What gridmanager's own commands carry. Each takes one JSON object and returns one JSON value.

| Command        | Takes                      | Returns                                          |
|----------------|----------------------------|--------------------------------------------------|
| `GRID_OPEN`    | site, attempts: [Tracked]  | nothing; comes first, once                       |
| `GRID_PROBE`   | thorough, python           | attributes for the site's ad                     |
| `GRID_PING`    |                            | nothing, once a shell at the site has answered   |
| `GRID_LOOKUP`  | modules, paths, projects   | a LookupAnswer: which of these the site has      |
| `GRID_WORD`    | request, count             | the command that would submit so many such jobs  |
| `GRID_LOGIN`   | answers, environment       | the next Challenge, or null when logged in       |
| `GRID_SUBMIT`  | launches: [Launch], mark   | nothing; a tag is submitted once, ever           |
| `GRID_COMMIT`  | tags                       | nothing; a gateway may start these, see below    |
| `GRID_CANCEL`  | tags, gently, fate         | nothing                                          |
| `GRID_STATUS`  |                            | a Report, as soon as there is something new      |
| `GRID_FETCH`   | fetch: Fetch               | a Delivery                                       |
| `GRID_CHECKPOINT` | tag, folder             | a Delivery of the attempt's last checkpoint      |
| `GRID_KEEP`    | tag                        | nothing; a Delivery's `kept` outlives DISCARD    |
| `GRID_RECOVER` | tag, paths, folder         | a Delivery of those kept paths, or of all        |
| `GRID_FREE`    | tag, paths                 | the KeptOutputs that remain, or null             |
| `GRID_PEEK`    | tag, stream, offset        | the next part of stdout or stderr, in base64     |
| `GRID_EXCHANGE`| files, inboxes: {tag: text}| by tag, the first line of each file, TAG/NAME    |
| `GRID_DISCARD` | tags                       | nothing; their sandboxes are gone                |
| `GRID_SWEEP`   | budget: StoreBudget        | the bytes and entries left in the site's store   |
| `GRID_HOLDS`   | key                        | whether the site's store has it, and its path    |
| `GRID_STOCK`   | item: Input, urls          | the Recipe that makes it from the site's store   |
| `GRID_MARK`    | mark                       | nothing; it goes to the site with the next step  |
| `GRID_MARKS`   |                            | the marks in the site's folder; nothing changes  |
| `GRID_RECORDS` |                            | the SiteRecords, for a queue that was recovered  |
| `GRID_DELEGATE`| credentials: {name: text}  | nothing; the site is to have these and no others |
| `GRID_TUNNEL`  | see `PoolFolder.tunnel`    | nothing; the site's nodes can reach the manager  |
| `GRID_FILES`   | write, remove, folders     | the sizes of the files in those folders          |
| `GRID_READ`    | ranges                     | each part of a file, in base64                   |
| `GRID_USERFILES` | see `UserFiles.perform`  | the outcome of an operation on the user's files  |
| `GRID_ATTACH`  | see `Terminals.attach`     | a session with `glidein.terminal` beside a job   |
| `GRID_SEND`    | session, data              | nothing                                          |
| `GRID_RECEIVE` | session                    | its next data, as soon as there is any           |
| `GRID_DETACH`  | session                    | nothing                                          |

All that becomes of an attempt arrives through `GRID_STATUS`, so the manager sees it in order. At a gateway,
a job waits for `GRID_COMMIT`, which says that its `batch_id` is in the manager's database.
"""

from __future__ import annotations

from collections.abc import Mapping
from enum import IntEnum
from typing import Any, Literal, NotRequired, TypedDict

from glidein.messages import KeptOutputs
from glidein.status import StatusUpdate

STAGING_PREFIX = ".grid-landing-"
"""Begins the name of a folder in which outputs gather beside their destination. It is never an input."""


class Code(IntEnum):
    """The codes of a failed command."""

    FAULT = 1
    """The site was reached, and refused."""
    UNREACHABLE = 2
    NEEDS_LOGIN = 3
    """A person could log in by answering prompts. The helper does not try again by itself."""
    UNTRUSTED = 4
    """The host's key is unknown or has changed."""
    DENIED = 5
    """The site refused our credentials, and offers no prompt."""
    LOCAL_FAULT = 6
    """A file on this computer could not be written."""
    PURGED = 7
    """The site no longer has all that a job left there."""
    SUPERSEDED = 8
    """The site's folder has a mark that is not in the queue's history, so nothing is done there."""


class History(TypedDict):
    """What tells this copy of the queue from others; see `gahp.marks`."""

    mark: str
    runs: list[tuple[str, int]]
    take_over: bool
    """The queue was recovered, and takes the site's folder whatever mark that has."""


class GatewaySite(TypedDict):
    resource: str
    """`KIND ADDRESS`; see `gahp.gateways`."""
    credential: str | None
    folder: str
    """The helper's own, on this computer."""


class SiteSettings(TypedDict):
    batch: str | None
    """The dialect, or None to find it out."""
    host: str | None
    transport: str
    ssh_config: str | None
    environment: Mapping[str, str]
    """That of the shell in which the user last logged in, which an SSH configuration may read."""
    setup: str | None
    folder: str
    """This queue's own, at the site. It may start with `~` and hold `$VARIABLES`."""
    settings: dict[str, Any]
    generation: int
    """Greater than that of any earlier helper, which can make no ticket once this one has connected."""
    private_dir: str
    """A folder on this computer, for control sockets."""
    store: str
    """The folder of the store on this computer."""
    history: NotRequired[History]
    gateway: NotRequired[GatewaySite]
    """With this, only `settings` and `store` count besides."""


class StoreBudget(TypedDict):
    """For a site's or a startd's store. Entries that jobs need stay whatever it says."""

    keep: float
    """Seconds for which an entry may go unused."""
    size: int
    files: int


NO_BUDGET = StoreBudget(keep=0, size=0, files=0)


class Tracked(TypedDict):
    """An attempt that an earlier helper was given."""

    tag: str
    batch_id: str | None
    credentials: NotRequired[dict[str, str]]
    """As in its Launch."""


class LookupAnswer(TypedDict):
    modules: int
    """How many of the `module` commands worked, before one failed."""
    paths: list[int | None]
    """How many names at the end of each do not exist. None if no part of it does."""
    projects: list[str] | None
    """None if the site cannot tell."""


class SiteRecords(TypedDict):
    attempts: list[Tracked]
    """All that are at the site, and are not revoked."""
    cluster: int
    """The highest cluster id in the marks that were taken over."""


class StatusReport(TypedDict):
    updates: list[StatusUpdate]
    trouble: tuple[int, str] | None
    """The Code and message of what keeps the helper from following its attempts."""
    transfers: list[tuple[str, int, int]]
    """Name, bytes moved and bytes in all, for each large transfer under way."""
    holds: NotRequired[tuple[int, int]]
    """The bytes and entries in the site's store, if they have been seen."""
    nodes_submit: NotRequired[bool]
    """Whether the site's nodes can submit jobs, when that has just been found out."""


class Fetch(TypedDict):
    tag: str
    unfinished: NotRequired[bool]
    """The attempt has ended with no result, and what it made so far is wanted."""
    folder: str
    """An empty folder on this computer, on the file system that the outputs are bound for."""
    outputs: list[str] | None
    again: bool
    """Look for `outputs` afresh, rather than take what the job found when it ended."""
    cache: NotRequired[str]
    """The folder of the `ArrivalCache` for this site and user, if the outputs are undeclared."""
    store: NotRequired[StoreBudget]
    """With this, the large outputs also stay in the site's store."""
    bound: NotRequired[list[str] | Literal["all"]]
    """As in a Launch, for the job as it is now."""


class Delivery(TypedDict):
    """What a fetch left in its folder. Every name in it is the site's word, and is checked before use.

    The folder holds `stdout`, `stderr` and `pack.tar` (folders, links and small files) where they are
    not empty, and `large.N` for each of `large`. `left` has the names of what the job made and the site
    did not send, with NUL between.
    """

    large: list[tuple[str, int]]
    """Name and mode."""
    mtimes: NotRequired[dict[str, float]]
    """When each was last modified, by its name. `pack.tar` has its members' own."""
    kept: NotRequired[KeptOutputs]
    intermediates: NotRequired[dict[str, int | None]]
    """The size of each file in `kept`, if those are the launch's `intermediates`. A folder has none."""
    bound: NotRequired[dict[str, int | None]]
    """The same for the launch's `bound` outputs."""
    bound_in: NotRequired[str]
    """The site's folder that has those, until the attempt is discarded."""
    keys: NotRequired[dict[str, str]]
    """The helper's own hash of each `large.N` that it has left in the site's store."""


class Challenge(TypedDict):
    instructions: str
    prompts: list[tuple[str, bool]]
    """Each prompt, and whether its answer may be shown."""
