"""How a credential file stands, whether or not a job names it: its state, what renews it, and any warning."""

from __future__ import annotations

import math
from typing import NamedTuple

from gridmanager.delegation.credential import WatchedCredential
from gridmanager.delegation.monitor import WARN_SECONDS
from gridmanager.delegation.reading import Reading
from gridmanager.errors import timestamp
from gridmanager.jobs.credentials import JobCredential


class Standing(NamedTuple):
    state: str
    """Valid, ends soon, expired, unusable, or end unknown."""
    renewal: str
    """Automatic, when needed, failing, or by hand."""
    warning: str


def of_watched(credential: WatchedCredential, now: float) -> Standing:
    """The manager renews one that an unfinished job names, if it can."""
    seen, warning = credential.reading, credential.warning(now, WARN_SECONDS)
    renewal = "by hand" if not seen.renewable else "failing" if credential.failure else "automatic"
    return Standing(_state(seen, now, bool(warning)), renewal, warning)


def of_unwatched(use: JobCredential, seen: Reading, failure: str, now: float) -> Standing:
    """Any other is renewed only when it is about to be used. `failure` is that of the last such try."""
    if seen.renewable and not seen.lapses and not failure:
        return Standing(_state(seen, now, False), "when needed", "")
    title, expires = f"the {use.kind} in {use.path}", seen.expires or 0
    if seen.problem:
        trouble = seen.problem
    elif now + WARN_SECONDS > expires or (failure and expires < math.inf):
        trouble = f"{title} {'expires' if now < expires else 'expired'} at {timestamp(expires)}"
    else:
        trouble = f"{title} may expire" * bool(failure)
    if failure:
        trouble += f"; renewing it failed: {failure}"
    elif trouble and seen.lapses and now < expires:
        trouble += ". Nothing renews it while no job uses it, and after that MyProxy will not"
    warning = trouble and f"{trouble}. {seen.mend(failure)}"
    return Standing(_state(seen, now, bool(warning)), "failing" if failure else "by hand", warning)


def _state(seen: Reading, now: float, is_warned_of: bool) -> str:
    if seen.expires is not None and now >= seen.expires:
        return "expired"
    if seen.problem:
        return "unusable"
    return "end unknown" if seen.expires == math.inf else "ends soon" if is_warned_of else "valid"
