"""DRMAA 1, with the interface of the `drmaa` package. docs/reference/drmaa.md is its manual."""

from .const import *  # noqa: F403
from .errors import *  # noqa: F403
from .outcome import JobInfo as JobInfo
from .session import Session as Session
from .template import JobTemplate as JobTemplate

# Of the `drmaa` package whose interface this is. Programs test it before they use a feature.
VERSION = (0, 7, 9)
__version__ = "0.7.9"
