"""A job's software. The core only sets it apart; `gridmanager.software` locks and provides it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gridmanager.attributes import SOFTWARE

if TYPE_CHECKING:
    from classads import ClassAd
    from glidein.plan import Launch
    from gridmanager.jobs.job import Job

PYTHON = "(python)"
"""Stands for a file that asks for nothing but an interpreter."""
LOCK = "lock of "
"""Begins the source under which a snapshot holds the lock of a file."""
_MACHINES = {"LINUX": ("X86_64", "aarch64", "ppc64le"), "MACOS": ("X86_64", "arm64")}


def lock_sources(job: Job) -> list[str]:
    return [LOCK + file] if (file := job.text(SOFTWARE)) else []


def obstacle(job: Job, ad: ClassAd) -> str | None:
    """Why the site or slot with this ad cannot give the job its software."""
    if not job.text(SOFTWARE):
        return None
    if ad.evaluate("Transport") == "gateway":
        return "it has software, for which a gateway has no store"
    system, machine = ad.evaluate("OpSys"), ad.evaluate("Arch")
    if isinstance(system, str) and isinstance(machine, str) and machine not in _MACHINES.get(system, ()):
        return f"it has software, which cannot be installed on {system} for {machine}"
    return None


def add_to(launch: Launch, job: Job) -> None:
    """Raises ValueError if its attempt was given other software than the job names now."""
    provided = (job.attempt and job.attempt.software) or {}
    if job.text(SOFTWARE) != provided.get("file", ""):
        raise ValueError("its software was changed on its way there, which no route or hook may do")
    if provided:
        launch["software"] = provided["plan"]
        launch["inputs"] += provided["inputs"]
