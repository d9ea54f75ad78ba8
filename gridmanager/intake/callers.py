"""Who is asking: the operator, whose account the manager runs under, or a user from another computer."""

from __future__ import annotations

import functools
import os
import pwd
from dataclasses import dataclass

from gridmanager.config import Config
from gridmanager.config.remote import PERMISSIONS, Grants
from gridmanager.errors import Forbidden
from gridmanager.jobs.job import Cluster, Job


@dataclass(frozen=True)
class Caller:
    user: str
    grants: Grants | None = None
    """What the operator gave a remote user. The operator has None, and may do anything."""

    @classmethod
    @functools.cache
    def operator(cls) -> Caller:
        try:
            return cls(pwd.getpwuid(os.getuid()).pw_name)
        except KeyError:
            return cls(str(os.getuid()))

    @classmethod
    def named(cls, remote_user: str | None, config: Config) -> Caller:
        """With the grants as they stand now. None is the operator."""
        return cls.operator() if remote_user is None else cls(remote_user, config.remote.grants(remote_user))

    @property
    def remote(self) -> bool:
        return self.grants is not None

    @property
    def remote_user(self) -> str | None:
        """What to store, to act for this caller later through `named`."""
        return self.user if self.remote else None

    def may(self, permission: str) -> bool:
        assert permission in PERMISSIONS
        return self.grants is None or permission in self.grants.permissions

    def require(self, permission: str, what: str = "") -> None:
        if not self.may(permission):
            raise Forbidden(
                f"{what or 'that'} needs the permission {permission!r} (to {PERMISSIONS[permission]}), "
                f"which the operator has not given to {self.user}"
            )

    def owns(self, jobs: Job | Cluster) -> bool:
        cluster = jobs.cluster if isinstance(jobs, Job) else jobs
        return self.grants is None or cluster.remote_user == self.user
