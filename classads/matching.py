"""Matchmaking between two ads."""

from __future__ import annotations

import math

from classads.ad import FAILURES, ClassAd
from classads.scope import Program, Scope
from classads.values import NUMBERS, is_true


def matches(a: ClassAd, b: ClassAd) -> bool:
    """Whether each ad's Requirements holds for the other. An ad without one accepts everything."""
    try:
        return _accepts(a, b) and _accepts(b, a)
    except FAILURES:
        return False


def rank(ad: ClassAd, target: ClassAd) -> float:
    """How much `ad` likes `target`: its Rank if that is a number or a boolean, or else 0."""
    value = ad.evaluate("Rank", target)
    return float(value) if type(value) in NUMBERS and not math.isnan(value) else 0.0


def _accepts(ad: ClassAd, target: ClassAd) -> bool:
    found = ad._find("Requirements", "requirements")
    return found is None or is_true(found.code(Scope(ad, target)) if type(found) is Program else found)
