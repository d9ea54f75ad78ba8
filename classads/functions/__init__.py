"""The built-in functions. Importing each module enters its functions in the tables."""

from classads.functions import contexts, jobs, lists, numbers, patterns, stringlists, strings, times  # noqa: F401
from classads.functions.registry import FORMS, FUNCTIONS

# The compiler builds ifThenElse and eval itself.
BUILT_IN = frozenset((*FUNCTIONS, *FORMS, "ifthenelse", "eval"))

__all__ = ["BUILT_IN", "FORMS", "FUNCTIONS"]
