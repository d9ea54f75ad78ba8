"""Edits of queued jobs: what their submit file gives with some more KEY=VALUE words, less what it gave."""

from __future__ import annotations

import difflib
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from gridmanager.attributes import ARRAY_INDEX, BY_COMMAND, BY_NAME, INHERITED, OVERRIDES, REREAD
from gridmanager.errors import Invalid

from .assignments import attributes, is_command
from .description import COMMAND_LINE, Description, split_assignment
from .job import Ad
from .review import macros_in


def revise(
    record: str | None, cluster: int, jobs: Mapping[int, Ad], assignments: Sequence[str], inheriting: bool
) -> dict[int, Ad]:
    """The attributes to set for each of a cluster's jobs, which are given as their OVERRIDES by proc.

    `record` is the cluster's description, if it has one. With `inheriting`, `getenv` is applied afresh.
    """
    if record is None:
        return dict.fromkeys(jobs, attributes(assignments))
    words = [_as_in_a_file(word, Description.replay(record)) for word in assignments]
    edits = {}
    for earlier, procs in _by_overrides(jobs).items():
        later = [*_outlasting(earlier, words), *words]
        old, new = Description.replay(record, earlier), Description.replay(record, later)
        named = _named(words) | ({INHERITED.lower()} if inheriting else set())
        for (proc, before), (_, after) in zip(
            _ads(old, cluster, procs), _ads(new, cluster, procs), strict=True
        ):
            changed = (
                name for name in before | after if _differs(before, after, name) or name.lower() in named
            )
            edits[proc] = {name: after.get(name) for name in changed} | (
                {OVERRIDES: json.dumps(later).replace("$", r"\u0024")} if words else {}
            )
        for warning in (warning for warning in new.warnings if warning not in old.warnings):
            raise COMMAND_LINE.error(warning.removeprefix(COMMAND_LINE.say("")))  # retyping costs nothing
        for name in sorted(new.undefined - old.undefined):
            raise COMMAND_LINE.error(f"$({name}) is not defined in the submit file; write the value itself")
    return edits


def reread(record: str, cluster: int, jobs: Mapping[int, Ad]) -> dict[int, Ad]:
    """The attributes to set where a batch script now says otherwise than it did at the submit.

    The jobs are given as their OVERRIDES, which still outrank the script, and their REREAD.
    """
    edits = {}
    for words, procs in _by_overrides(jobs).items():
        old, new = Description.replay(record, words), Description.replay(record, words, afresh=True)
        for (proc, before), (_, after) in zip(
            _ads(old, cluster, procs), _ads(new, cluster, procs), strict=True
        ):
            if _differs(before, after, ARRAY_INDEX):
                raise COMMAND_LINE.error("the script's array has changed since its submit; submit it anew")
            changed = [name for name in before | after if _differs(before, after, name)]
            names = [*changed, *(jobs[proc].get(REREAD) or "").split()]
            edits[proc] = {name: after.get(name) for name in names} | (
                {REREAD: " ".join(changed) or None} if names else {}
            )
    return edits


def _by_overrides(jobs: Mapping[int, Ad]) -> dict[tuple[str, ...], set[int]]:
    alike: defaultdict[tuple[str, ...], set[int]] = defaultdict(set)
    for proc, ad in jobs.items():
        alike[tuple(json.loads(ad.get(OVERRIDES) or "[]"))].add(proc)
    return alike


def _as_in_a_file(word: str, description: Description) -> str:
    """A name that is neither a command nor one of the file's macros stands for an attribute."""
    name, value = split_assignment(word)
    use = re.compile(rf"(^|[(,]|\bdefined\b)\s*{re.escape(name)}\s*([):,=]|$)", re.IGNORECASE)
    if name.lower() not in BY_COMMAND and any(map(use.search, description.lines())):
        return word
    try:
        if is_command(name):
            return word
    except Invalid as error:
        raise COMMAND_LINE.error(error) from None
    if macro := _misspelt_macro(name.lower(), list(description.lines())):
        raise COMMAND_LINE.error(
            f"{name}: the submit file has no such macro; did you mean '{macro}'? "
            f"To set an attribute, write +{name}"
        )
    return f"MY.{name}={value}"


def _misspelt_macro(key: str, lines: list[str]) -> str | None:
    """The macro that a name resembles, unless it is a known attribute or one that the file sets."""
    setting = re.compile(rf"\s*(\+|my\.){re.escape(key)}\s*=", re.IGNORECASE)
    if key in BY_NAME or any(map(setting.match, lines)):
        return None
    return next(iter(difflib.get_close_matches(key, macros_in(lines), 1, 0.8)), None)


def _outlasting(earlier: Sequence[str], words: Sequence[str]) -> list[str]:
    """An attribute outranks its command in a file, but here the later edit is meant."""
    superseded = {
        f"my.{name}" for name in _named([word for word in words if not _key(word).startswith("my.")])
    }
    return [word for word in earlier if _key(word) not in superseded]


def _named(words: Sequence[str]) -> set[str]:
    """The attributes that these set by name, in lower case. A program may have edited those meanwhile."""
    keys = list(map(_key, words))
    own = {key.removeprefix("my.") for key in keys if key.startswith("my.")}
    return own | {BY_COMMAND[key].name.lower() for key in keys if key in BY_COMMAND}


def _key(word: str) -> str:
    return split_assignment(word)[0].lower()


def _differs(before: Ad, after: Ad, name: str) -> bool:
    return before.get(name) != after.get(name) or type(before.get(name)) is not type(after.get(name))


def _ads(description: Description, cluster: int, procs: Collection[int]) -> Iterator[tuple[int, Ad]]:
    """The whole ads of these jobs, in order. Those after the last are not made."""
    first: Ad = {}
    last = max(procs)
    for proc, own in enumerate(description.jobs(cluster)):
        first = first or own
        if proc in procs:
            yield proc, first | own
        if proc == last:
            return
    raise COMMAND_LINE.error(f"with this change, the submit file has no job {cluster}.{last}; submit it anew")
