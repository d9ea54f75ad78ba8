"""Functions that a program, or an installed package, adds to the language."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from classads.ad import export
from classads.compiler import FINDERS
from classads.jsonform import compile_json, to_json
from classads.scope import EMPTY, Scope, Trail
from classads.values import ERROR

GROUP = "gridmanager.classad_functions"


def register_function(name: str, function: Callable[..., Any]) -> None:
    """Let expressions call `function` with evaluated arguments, which may be UNDEFINED or ERROR.

    A call is ERROR if the function raises TypeError, ValueError or ArithmeticError.
    """
    from classads.functions import BUILT_IN, FUNCTIONS  # Loaded on first use, as in the compiler.

    if name.lower() in BUILT_IN:
        raise ValueError(f"{name} is a built-in function")

    def call(arguments: list[Any]) -> Any:
        try:
            result = to_json(function(*export(arguments, Trail())))
        except (TypeError, ValueError, ArithmeticError):
            return ERROR
        return compile_json(result).code(Scope(EMPTY))

    FUNCTIONS[name.lower()] = call


def installed(key: str) -> Callable[[list[Any]], Any] | None:
    """Register the function of a package's entry point. Whatever goes wrong in that package is an ERROR."""
    if (point := _entry_points().pop(key, None)) is None:
        return None
    import logging

    from classads.functions import FUNCTIONS

    told = False

    def guarded(*arguments: Any) -> Any:
        nonlocal told
        try:
            return load()(*arguments)
        except Exception as error:
            if not told:
                told = True
                logging.getLogger(__name__).warning(
                    "the function %s (%s) failed: %r", key, point.value, error
                )
            return ERROR

    load = cache(point.load)
    register_function(key, guarded)
    return FUNCTIONS[key]


@cache
def _entry_points() -> dict[str, Any]:
    """Looking takes longer than most commands do, so it is left until an unknown function is called."""
    from importlib.metadata import distributions  # Before Python 3.10, `entry_points` takes no group.

    from classads.functions import BUILT_IN

    points = (point for each in distributions() for point in each.entry_points if point.group == GROUP)
    return {point.name.lower(): point for point in points if point.name.lower() not in BUILT_IN}


FINDERS.append(installed)
