"""HTCondor's submit language: from a description to job ads. docs/reference/submit-files.md is its manual."""

from .assignments import attributes, command_ad
from .description import Description
from .errors import NoJobs, SubmitError
from .preview import dry_run
from .revision import reread, revise
from .translation import ScriptCall

__all__ = [
    "Description",
    "NoJobs",
    "ScriptCall",
    "SubmitError",
    "attributes",
    "command_ad",
    "dry_run",
    "reread",
    "revise",
]
