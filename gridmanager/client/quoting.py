"""Escapes for `$(…)`, which is expanded when a description is read, and `$$(…)`, when a job is matched."""


def unexpanded(text: object) -> str:
    """For a submit description, where no match follows or the text is already `unmatched`."""
    return str(text).replace("$", "$(DOLLAR)")


def unmatched(text: str) -> str:
    """For an attribute of a job's ad."""
    return text.replace("$$(", "$$(DOLLARDOLLAR)(")


def literal(text: object) -> str:
    """For a submit description whose job will be matched."""
    return unexpanded(unmatched(str(text)))
