"""What the page's three buttons do, and to jobs in which states."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from aiohttp import web

from gridmanager.api import actions
from gridmanager.api.routing import Json
from gridmanager.jobs.job import LIVE, State

_HELD = frozenset({State.HELD, State.HOLDING})


class Verb(NamedTuple):
    done: str
    states: frozenset[State]
    handler: Callable[[web.Request, actions.ActionRequest], Awaitable[Json]]
    to_running: str = ""
    """What becomes of a job that is running."""


VERBS = {
    "hold": Verb(
        "held",
        LIVE - _HELD - {State.REMOVING},
        actions.hold,
        "A running job is stopped. When released, it starts over, or from its checkpoint.",
    ),
    "release": Verb("released", _HELD, actions.release),
    "remove": Verb(
        "removed",
        LIVE - {State.REMOVING},
        actions.remove,
        "A running job is stopped, and the files that it has made are lost.",
    ),
}


def useful(states: Iterable[State]) -> list[str]:
    """The verbs that would change some of the jobs."""
    present = set(states)
    return [name for name, verb in VERBS.items() if verb.states & present]
