"""Loads results so that their classes are the main program's own.

cloudpickle sends such a class by value. It would make a second class of it for an earlier program's result,
and otherwise overwrite the attributes of the caller's with those that come back.
"""

from __future__ import annotations

import operator
import pickle
import sys
from typing import Any


def namesake(kind: type) -> type | None:
    """The class that the main program has under this one's name, if this one is of a main program."""
    try:
        found = operator.attrgetter(kind.__qualname__)(sys.modules["__main__"])
    except AttributeError:
        return None
    return found if isinstance(found, type) and kind.__module__ == found.__module__ == "__main__" else None


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if module.startswith("cloudpickle") and name.startswith("_make_skeleton_"):
            return lambda *arguments: namesake(made := found(*arguments)) or made
        if module.startswith("cloudpickle") and name == "_class_setstate":
            return lambda kind, state: namesake(kind) or found(kind, state)
        return found
