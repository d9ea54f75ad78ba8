"""What gridmanager's own commands carry. Each takes one JSON object and returns one JSON value.

| Command        | Takes                      | Returns                                          |
|----------------|----------------------------|--------------------------------------------------|
| `GRID_OPEN`    | site, attempts: [Tracked]  | nothing; comes first, once                       |
| `GRID_PROBE`   | thorough, python           | attributes for the site's ad                     |
| `GRID_LOGIN`   | answers, agent             | the next Challenge, or null when logged in       |
| `GRID_SUBMIT`  | launches: [Launch]         | nothing; a tag is submitted once, ever           |
| `GRID_COMMIT`  | tags                       | nothing; a gateway may start these, see below    |
| `GRID_CANCEL`  | tags, gently               | nothing                                          |
| `GRID_STATUS`  |                            | a Report, as soon as there is something new      |
| `GRID_FETCH`   | fetch: Fetch               | a Delivery                                       |
| `GRID_PEEK`    | tag, stream, offset        | the next part of stdout or stderr, in base64     |
| `GRID_DISCARD` | tags                       | nothing; their sandboxes are gone                |
| `GRID_SWEEP`   | linger                     | nothing; inputs that no attempt needs are gone   |
| `GRID_DELEGATE`| credentials: {name: text}  | nothing; the site is to have these and no others |
| `GRID_TUNNEL`  | see `PoolFolder.tunnel`    | nothing; the site's nodes can reach the manager  |
| `GRID_FILES`   | write, remove, folders     | the sizes of the files in those folders          |
| `GRID_READ`    | ranges                     | each part of a file, in base64                   |
| `GRID_USERFILES` | see `UserFiles.perform`  | the outcome of an operation on the user's files  |

All that becomes of an attempt arrives through `GRID_STATUS`, so the manager sees it in order. At a gateway,
a job waits for `GRID_COMMIT`, which says that its `batch_id` is in the manager's database.
"""

from __future__ import annotations

from enum import IntEnum, StrEnum
from typing import Any, Literal, NotRequired, TypedDict

STAGING_PREFIX = ".grid-landing-"
"""Begins the name of a folder in which outputs gather beside their destination. It is never an input."""
FETCH_FOLDER = ".grid-fetch"
"""An input whose `run` is an `sh` script. It fetches further inputs into the sandbox, and removes itself."""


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
    setup: str | None
    folder: str
    """This queue's own, at the site. It may start with `~` and hold `$VARIABLES`."""
    settings: dict[str, Any]
    generation: int
    """Greater than that of any earlier helper, which can make no ticket once this one has connected."""
    private_dir: str
    """A folder on this computer, for control sockets."""
    gateway: NotRequired[GatewaySite]
    """With this, only `settings` counts besides."""


class Input(TypedDict):
    source: str
    """A file or folder on this computer."""
    name: str
    """Its relative path in the sandbox; `.` spills a folder's contents there."""


class Launch(TypedDict):
    """One attempt, with every choice already made. Relative paths start at `directory`."""

    tag: str
    program: str
    program_is_input: bool
    """Then `program` is the name of one of `inputs`."""
    argv: list[str]
    env: dict[str, str]
    directory: str | None
    """Where to run, if not in the sandbox."""
    stdin: str | None
    stdout: str | bool
    """True to capture it, False to drop it, or a path at the site."""
    stderr: str | bool | None
    """The same, or None to join stdout."""
    inputs: list[Input]
    outputs: list[str] | None
    """None stands for the new and changed files at the top of the sandbox."""
    request: dict[str, Any]
    """cpus, memory_mb, gpus, nodes, seconds, queue, project, options, avoid."""
    restart_code: int | None
    """An exit code by which the program says that it has saved its state, and is to be started again."""
    setup: str | None
    image: str | None
    fetches: NotRequired[bool]
    """FETCH_FOLDER is among `inputs`. What its script brings counts as an input."""
    wrapper: NotRequired[list[str]]
    """A command at the site that is given the program and its arguments, and runs them."""
    hooked: NotRequired[dict[str, Any]]
    """The ad of a job with a HookKeyword. Only a startd can run such a launch."""
    credentials: NotRequired[dict[str, str]]
    """Names that `GRID_DELEGATE` has given, by the variable that tells the job where each one is."""


class Tracked(TypedDict):
    """An attempt that an earlier helper was given."""

    tag: str
    batch_id: str | None
    credentials: NotRequired[dict[str, str]]
    """As in its Launch."""


class Result(TypedDict, total=False):
    """How a program ended: by `exit_code` or by `signal`."""

    exit_code: int
    signal: int
    unsure: bool
    """The site had only `sh`, which cannot tell exit code 128+N from signal N."""
    ended: int
    wall: float
    user_cpu: float
    system_cpu: float
    memory_mb: int
    disk_kb: int


class Cause(StrEnum):
    """Why an attempt is over with no result. It can never start again."""

    REVOKED = "revoked"
    """The manager asked."""
    UNSENT = "unsent"
    """It never reached the scheduler, through nobody's fault."""
    BUSY = "busy"
    """The site's limit on jobs is reached."""
    REFUSED = "refused"
    BAD_INPUT = "bad-input"
    """An input cannot be read on this computer."""
    SITE_FAULT = "site-fault"
    """The site's folder is full or cannot be written."""
    NODE_FAULT = "node-fault"
    """The sandbox could not be made on the node."""
    NOT_FETCHED = "not-fetched"
    """The node could not fetch a URL."""
    CANNOT_RUN = "cannot-run"
    HOOK_FAILED = "hook-failed"
    HOOK_DECLINED = "hook-declined"
    """PREPARE_JOB asked for another try."""
    VANISHED = "vanished"
    """It left the scheduler without starting."""
    STUCK = "stuck"
    EVICTED = "evicted"
    TIME_LIMIT = "time-limit"
    MEMORY_LIMIT = "memory-limit"
    DISK_LIMIT = "disk-limit"
    CANCELLED = "cancelled"
    """By somebody at the site."""
    LOST = "lost"
    """It may have started, and nothing says how it ended."""


class StatusUpdate(TypedDict):
    """The present state of an attempt. A later one replaces it, so states may be skipped."""

    tag: str
    state: Literal["queued", "running", "finished", "gone"]
    batch_id: NotRequired[str]
    runs: NotRequired[int]
    """How often it has started. More than once means that the scheduler requeued it."""
    host: NotRequired[str]
    started: NotRequired[int]
    detail: NotRequired[str]
    """The scheduler's own state and reason, or what went wrong."""
    cause: NotRequired[str]
    result: NotRequired[Result]


class StatusReport(TypedDict):
    updates: list[StatusUpdate]
    trouble: tuple[int, str] | None
    """The Code and message of what keeps the helper from following its attempts."""
    transfers: list[tuple[str, int, int]]
    """Name, bytes moved and bytes in all, for each large transfer under way."""


class Fetch(TypedDict):
    tag: str
    folder: str
    """An empty folder on this computer, on the file system that the outputs are bound for."""
    outputs: list[str] | None
    again: bool
    """Look for `outputs` afresh, rather than take what the job found when it ended."""


class Delivery(TypedDict):
    """What a fetch left in its folder. Every name in it is the site's word, and is checked before use.

    The folder holds `stdout`, `stderr` and `pack.tar` (folders, links and small files) where they are
    not empty, and `large.N` for each of `large`. `left` has the names of what the job made and the site
    did not send, with NUL between.
    """

    large: list[tuple[str, int]]
    """Name and mode."""


class Challenge(TypedDict):
    instructions: str
    prompts: list[tuple[str, bool]]
    """Each prompt, and whether its answer may be shown."""
