"""The terms on which a site's backlog runs an attempt while the manager is away."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypedDict

IN_BACKLOG = "in the site's backlog"
"""Begins the status of an attempt that the site's scheduler does not have yet."""
FOR_PARENTS = "for the jobs before it"
"""Is part of it, if it waits for other attempts."""
FOR_ROOM = "for room under the scheduler's limit on jobs"
"""Or if that limit has room for only one of ours, which then cannot submit the next."""

Moves = Sequence[Sequence[str]]
"""Pairs of a name in a sandbox and a path at home. The name "" is the whole sandbox."""


class Heritage(TypedDict):
    """How a job gets its ancestors' outputs from their attempts at the site."""

    layers: Sequence[Sequence[tuple[Sequence[str], Moves]]]
    """The tags of ancestors, with where their outputs belong. Each layer ran after all the ones before."""
    inputs: Sequence[Sequence[str]]
    """The path at home of each of the job's inputs, and its name in the sandbox."""
    joined: Sequence[str]
    """Patterns for the names of the files to which they add lines. `*` is the only special character."""


class _Optional(TypedDict, total=False):
    heritage: Heritage
    budget: tuple[int, int]
    """It may wait only if the inputs of all that do stay within these bytes and entries of the store."""
    tries: Sequence[dict[str, Any]]
    """For each retry, the fields of the launch that differ."""


class Terms(_Optional):
    waits: bool
    """It goes to the backlog, and not at once to the scheduler."""
    priority: int
    limits: Sequence[tuple[str, int, int]]
    """The name of each, how much of it the job uses, and the most that the site's jobs may."""
    parents: Sequence[str]
    """The tags of the attempts that must succeed before it starts."""
    batch: str
    pause: int
    """After so many failures in its batch, and no success, it does not start. 0 is never."""
    success: int
    retries: int
    final: Sequence[int]
    """The exit codes, beside `success`, after which it is not tried again."""
    untried: bool
    """It is not known whether the site's nodes can submit jobs."""
