"""Chooses conda packages, with rattler."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence

import rattler
from rattler import exceptions

from gridmanager.errors import UserError
from gridmanager.software.model import CondaPackage, CondaSolution, File, Platform
from gridmanager.software.passwords import Passwords, expanded, hidden

FORGE = "conda-forge"
_DEFAULTS = ("https://repo.anaconda.com/pkgs/main", "https://repo.anaconda.com/pkgs/r")
_ANY_CUDA = "99"


def channel_urls(names: Sequence[str], specs: Sequence[str]) -> list[str]:
    """With no passwords. conda-forge is always among them, because the installers come from there."""
    alias = os.environ.get("CONDA_CHANNEL_ALIAS", "https://conda.anaconda.org").rstrip("/")
    named = [*map(expanded, names), *(spec.partition("::")[0] for spec in specs if "::" in spec), FORGE]
    each = (url for name in named for url in (_DEFAULTS if name == "defaults" else [name]))
    return list(dict.fromkeys(hidden(url if "://" in url else f"{alias}/{url}") for url in each))


def name_of(spec: str) -> str:
    try:
        return str(rattler.MatchSpec(spec).name.normalized)
    except exceptions.InvalidMatchSpecError as error:
        raise UserError(f"{spec!r} names no conda package: {error}") from None


class Solver:
    def __init__(self, channels: Sequence[str], passwords: Passwords) -> None:
        self._channels = [passwords.restored(url) for url in channels]
        self._gateway = rattler.Gateway(client=rattler.Client.authenticated_client())

    def agree(self, specs: Sequence[str], platforms: Sequence[Platform]) -> list[CondaSolution]:
        """One set of versions for all the platforms or, failing that, for as many as can have one.

        Each platform is tried as the one that chooses, since a new release reaches some before others.
        """
        best, failures = list[CondaSolution](), []
        for leader in platforms:
            solutions: list[CondaSolution] = []
            for platform in (leader, *(other for other in platforms if other != leader)):
                try:
                    solutions.append(self.solve(specs, platform, *solutions[:1]))
                except UserError as error:
                    failures.append(error)
                    if not solutions:
                        break
            if len(best := max(best, solutions, key=len)) == len(platforms):
                break
        if not best:
            raise failures[0]
        return best

    def solve(
        self, specs: Sequence[str], platform: Platform, like: CondaSolution | None = None
    ) -> CondaSolution:
        pins = [f"{each.name} =={each.version}" for each in (like.packages if like else ()) if each.is_pinned]
        try:
            try:
                records = self._solve(specs, pins, platform, os.environ.get("CONDA_OVERRIDE_CUDA"))
            except exceptions.SolverError as error:
                if "__cuda" not in str(error) or "CONDA_OVERRIDE_CUDA" in os.environ:
                    raise
                records = self._solve(specs, pins, platform, _ANY_CUDA)  # only builds for GPUs will do
        except (exceptions.SolverError, exceptions.GatewayError, exceptions.InvalidChannelError) as error:
            raise UserError(f"for {platform}: {error}") from None
        named = set(map(name_of, specs)) - {"uv"}
        packages = {record.name.normalized: _package(record, named) for record in records}
        in_order = rattler.PackageRecord.sort_topologically(list(records))
        return CondaSolution(platform, [packages[record.name.normalized] for record in in_order])

    def _solve(
        self, specs: Sequence[str], pins: Sequence[str], platform: Platform, cuda: str | None
    ) -> list[rattler.RepoDataRecord]:
        release = "{}.{}".format(*platform.release)
        offered = (
            {"__glibc": release, "__linux": "4.18"} if platform.system == "Linux" else {"__osx": release}
        )
        offered |= {"__unix": "0", "__archspec": "1"} | ({"__cuda": cuda} if cuda else {})
        virtual = [
            rattler.GenericVirtualPackage(
                rattler.PackageName(name),
                rattler.Version(version),
                # The nodes of a cluster differ, so nothing may need more than the processor's base line.
                rattler.BuildString(platform.machine if name == "__archspec" else "0"),
            )
            for name, version in offered.items()
        ]
        return asyncio.run(
            rattler.solve(
                self._channels,
                specs,
                self._gateway,
                [rattler.Subdir(platform.subdir), rattler.Subdir("noarch")],
                virtual_packages=virtual,
                constraints=pins,
                channel_priority=rattler.ChannelPriority.Flexible,
            )
        )


def _package(record: rattler.RepoDataRecord, named: set[str]) -> CondaPackage:
    name, needs = record.name.normalized, {depends.split()[0] for depends in record.depends}
    file = File(record.file_name, hidden(record.url), record.sha256.hex() if record.sha256 else "")
    return CondaPackage(name, str(record.version), file, name in named or "python" in needs)
