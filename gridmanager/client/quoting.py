"""Escapes for `$(…)`, which is expanded when a description is read, and `$$(…)`, when a job is matched."""


def unexpanded(text: object) -> str:
    """Escape `$(…)` alone, for a description with no match, or text that is already `unmatched`."""
    return str(text).replace("$", "$(DOLLAR)")


def unmatched(text: str) -> str:
    """Escape `$$(…)`, for an attribute of a job's ad."""
    return text.replace("$$(", "$$(DOLLARDOLLAR)(")


def literal(text: object) -> str:
    """Escape both, for a submit description whose job will be matched."""
    return unexpanded(unmatched(str(text)))
