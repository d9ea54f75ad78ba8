"""The credential files that a job names."""

from __future__ import annotations

import hashlib
import os
from typing import NamedTuple

from gridmanager.jobs.job import Job

ATTRIBUTES = {"proxy": "x509userproxy", "token": "ScitokensFile"}
_VARIABLES = {"proxy": "X509_USER_PROXY", "token": "BEARER_TOKEN_FILE"}


class JobCredential(NamedTuple):
    kind: str
    path: str

    @property
    def variable(self) -> str:
        """By which a job finds its copy."""
        return _VARIABLES[self.kind]

    @property
    def name(self) -> str:
        """Of the one copy that all its jobs at a site share."""
        return f"{self.kind}-{hashlib.sha256(ascii(self.path).encode()).hexdigest()[:24]}"


def credentials_of(job: Job) -> list[JobCredential]:
    named = ((kind, job.text(attribute)) for kind, attribute in ATTRIBUTES.items())
    return [JobCredential(kind, os.path.join(job.text("Iwd"), path)) for kind, path in named if path]
