"""Why a job is as it is, and the command that would help."""

from gridmanager.reporting.why.finding import Advice, Finding, Kind
from gridmanager.reporting.why.groups import advice_of
from gridmanager.reporting.why.places import UNMATCHED, obstacle
from gridmanager.reporting.why.states import explain

__all__ = ["UNMATCHED", "Advice", "Finding", "Kind", "advice_of", "explain", "obstacle"]
