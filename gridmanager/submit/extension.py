"""Chooses the jobs of a description that a study lacks."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

from gridmanager import parameters
from gridmanager.attributes import PARAMETERS, RECIPE, STUDY
from gridmanager.errors import UserError, listed, plural

from . import numerals
from .description import Description
from .points import Extension, Point

ASKED = ("ClusterId", "GridState", "DAGFile", "DAGManJobId", PARAMETERS, RECIPE, STUDY)
"""What `extend` needs of each job of the study."""

Parameters = Mapping[str, str]
Key = Callable[[Parameters], Hashable]


class Comparison(NamedTuple):
    study: int
    known: int
    """How many of the description's jobs the study has."""
    lacking: int
    notes: list[str]


def extend(
    description: Description, ads: Iterable[Mapping[str, Any]], files: str | None = None
) -> Comparison:
    """Keep the description to the jobs that these lack. Raises UserError if that cannot be told.

    A point that is listed twice is wanted twice. Numbers are the same if they are equal, and columns that the
    jobs do not use are passed over, but a point that agrees in all its text is taken first.
    """
    had, states, recipes, study = list[Parameters](), Counter[str](), set[str](), 0
    for ad in ads:
        study = ad.get(STUDY, ad["ClusterId"])
        if "DAGFile" in ad or "DAGManJobId" in ad:
            raise UserError(f"batch {study} belongs to a DAG; add the new nodes to its file")
        if RECIPE not in ad:
            raise UserError(
                f"batch {study} has no record of its parameters, as it came from an earlier version or from "
                "no submit file; submit the new rows as a batch of their own"
            )
        had.append(parameters.decode(ad.get(PARAMETERS)))
        states[ad["GridState"]] += 1
        recipes.add(ad[RECIPE])
    wanted = list(description.all_points())
    telling = sorted({name for point in wanted for name in point.telling})
    before, now = set[str]().union(*had), set[str]().union(*(point.parameters for point in wanted))
    used = {
        name for recipe in recipes for name, mark in parameters.decode(recipe).items() if name and not mark
    }
    if wanted and (dropped := sorted(used - now)):
        raise UserError(
            f"the jobs of batch {study} differ in {listed(dropped)}, which these do not have; "
            "put that column back under its name, or submit a new study"
        )
    lacking, left, notes = dict(enumerate(wanted)), had, list[str]()
    for names in (sorted(before & now | set(telling)), telling):
        left = _pair(lacking, left, _key(names), _key(names))
    unpaired, lists = len(lacking), (had, [point.parameters for point in wanted])
    left = _pair(lacking, left, *(_key(telling, _decimal_mark(points)) for points in lists))
    if respelt := unpaired - len(lacking):
        notes.append(f"the study has {plural(respelt, 'point')} with the same numbers written another way")
    known = len(wanted) - len(lacking)
    if left and not known:
        _refuse_added(study, [name for name in telling if name not in before])
    _check_rows(wanted, lacking, len(had))
    if left:
        notes.append(f"the study keeps its {plural(len(left), 'point')} that the file does not list")
    if ended := states["failed"] + states["removed"]:
        notes.append(
            f"the study has {plural(ended, 'failed or removed job')}, which only `grid retry` runs again"
        )
    description.extension = Extension(study, len(had), list(lacking), files)
    return Comparison(study, known, len(lacking), notes)


def _pair(lacking: dict[int, Point], had: Sequence[Parameters], old: Key, new: Key) -> list[Parameters]:
    """Take from `lacking` a point for each of the study's that has its key, and return the study's others."""
    alike: defaultdict[Hashable, list[Parameters]] = defaultdict(list)
    for own in had:
        alike[old(own)].append(own)
    for number, point in list(lacking.items()) if had else ():
        if theirs := alike.get(new(point.parameters)):
            theirs.pop()
            del lacking[number]
    return [own for theirs in alike.values() for own in theirs]


def _key(names: Sequence[str], mark: str | None = None) -> Key:
    """With a decimal `mark`, a number counts by its value."""

    def value(text: str) -> str | Decimal:
        is_number = mark and parameters.quantity(digits := numerals.plain(text, mark)) is not None
        return Decimal(digits) if is_number else text

    return lambda own: tuple([value(own.get(name, "")) for name in names])


def _decimal_mark(points: Sequence[Parameters]) -> str:
    return "," if numerals.has_decimal_comma(text for own in points for text in own.values()) else "."


def _refuse_added(study: int, added: Sequence[str]) -> None:
    if added:
        raise UserError(
            f"batch {study} has no {listed(added)}, so none of its points is among these. Leave that cell "
            f"empty in the rows that it has run, with a default as in $({added[0]}:1), or submit a new study"
        )


def _check_rows(wanted: Sequence[Point], lacking: Mapping[int, Point], had: int) -> None:
    """A row's place may name a job's files or choose its data, so it is never given twice."""
    if not (rows := {point.row for point in lacking.values() if point.row is not None}):
        return
    kept = {
        point.row for number, point in enumerate(wanted) if number not in lacking and point.row is not None
    }
    missing = had - (len(wanted) - len(lacking))
    if (new := rows - kept) and (missing or min(new) < max(kept, default=0)):
        raise UserError(
            f"the jobs go by the place of their row, and an earlier one may have had row {min(new) + 1}; "
            "keep the study's rows and put the new ones below them"
        )
