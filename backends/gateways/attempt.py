"""One attempt at a gateway: what this helper knows of it, and the notes that it leaves for the next."""

from __future__ import annotations

import asyncio
import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from backends.following import FollowedAttempt
from backends.gateways.base import Remote
from glidein.durable import replacing
from glidein.status import Cause, StatusUpdate

Verdict = tuple[Cause, str]


@dataclass(eq=False)
class GatewayAttempt(FollowedAttempt):
    folder: Path
    id: str | None = None
    credentials: Mapping[str, str] = field(default_factory=dict)
    """The names of the job's credentials, by variable."""
    recorded: bool = False
    """The manager's database has the id. Until then, no helper commits the job."""
    decided: asyncio.Event = field(default_factory=asyncio.Event)
    """Set when it is recorded or over."""
    sending: bool = False
    """Its turn to be prepared has come."""
    committed: float | None = None
    work: asyncio.Task[None] | None = None
    """The step that is under way for it. Queries skip it until that ends."""
    cancelled: bool = False
    """The gateway has agreed to stop it."""
    verdict: Verdict | None = None
    """Why the helper is cancelling it, although the manager did not ask."""
    missing_since: float | None = None
    ended: bool = False
    """The gateway has said that it is over, or gone."""
    runs: int = 0
    host: str = ""
    started: int = 0
    copies: dict[str, str] = field(default_factory=dict)
    """What the gateway is known to have of each of its credentials."""

    @property
    def remote(self) -> Remote:
        assert self.id is not None
        return Remote(self.tag, self.id)

    @property
    def to_cancel(self) -> bool:
        return self.cancel or self.verdict is not None

    def update(self, state: str, **fields: object) -> StatusUpdate:
        known = {"batch_id": self.id, "runs": self.runs, "host": self.host, "started": self.started}
        return super().update(state, **known, **fields)

    def save(self) -> None:
        """Note the id and verdict. If that fails, an unstarted job may stay, or a reason be vaguer."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(self.folder / "notes") as draft:
                draft.write_text(json.dumps([self.id, self.verdict]))

    def load(self) -> None:
        with contextlib.suppress(OSError, ValueError, TypeError, LookupError):
            id, verdict = json.loads((self.folder / "notes").read_text())
            self.id, self.verdict = self.id or id, verdict and (Cause(verdict[0]), verdict[1])
