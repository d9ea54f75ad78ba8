"""Why a job is as it is, and the command that would help."""

from gridmanager.reporting.why.finding import Finding
from gridmanager.reporting.why.places import UNMATCHED, obstacle
from gridmanager.reporting.why.states import explain

__all__ = ["UNMATCHED", "Finding", "explain", "obstacle"]
