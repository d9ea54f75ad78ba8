"""The one way into the queue, for the API and for whatever in the manager submits jobs."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import itertools
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sqlalchemy import bindparam, insert, select

from gahp.messages import Code
from gahp.server import Failure
from gridmanager.attributes import DESCRIPTION, INHERITED, SOFTWARE_VARIABLES
from gridmanager.client import umask
from gridmanager.config.sites import is_resource
from gridmanager.delegation.credential import WatchedCredential
from gridmanager.delegation.monitor import CredentialMonitor
from gridmanager.errors import OverQuota, UserError
from gridmanager.intake.admission import Admission, Rule
from gridmanager.intake.callers import Caller
from gridmanager.intake.extension import Extensions
from gridmanager.jobs.credentials import ATTRIBUTES, JobCredential, credentials_of
from gridmanager.jobs.job import Attributes, Cluster, Job, JobId, State
from gridmanager.jobs.script import is_bound
from gridmanager.queue.changes import Write
from gridmanager.queue.database import Prepared
from gridmanager.queue.queue import AT_ONCE, Queue
from gridmanager.queue.schema import digests
from gridmanager.queue.store import ADD_DESCRIPTION
from gridmanager.sandbox import commits
from gridmanager.sandbox.environments import Environments
from gridmanager.sandbox.snapshots import Recorder, Snapshots, names_sources, sources_of
from gridmanager.sandbox.spools import Spools
from gridmanager.sites.registry import Sites

Ads = Callable[[int], Iterable[Any]]
"""Given the cluster's id, it yields the first job's ad and then each other job's differences, in JSON
form. It may be called more than once."""

ANSWER_SECONDS = 20
"""How long a submit waits for sites to say whether they have what its jobs name."""
_CREDENTIALS = frozenset(map(str.lower, ATTRIBUTES.values()))
_CIRCUMSTANCES = (DESCRIPTION, INHERITED, SOFTWARE_VARIABLES, umask.ATTRIBUTE)
"""They may differ when a program is run again, from another shell, and submits the same jobs."""
_ADD_DIGEST = Prepared(insert(digests))
_DIGEST = Prepared(select(digests.c.digest).where(digests.c.cluster == bindparam("cluster")))


@dataclass(frozen=True)
class Receipt:
    cluster: int
    count: int
    warnings: list[str] = field(default_factory=list)
    repeated: bool = False
    """The token had been used, and this is what became of it then."""


class Submissions:
    def __init__(
        self,
        queue: Queue,
        sites: Sites,
        credential_monitor: CredentialMonitor,
        spools: Spools,
        snapshots: Snapshots,
        environments: Environments,
    ) -> None:
        self._extensions = Extensions(queue, snapshots)
        self._environments = environments
        self._snapshots = snapshots
        self._spools = spools
        self.rules: list[Rule] = []
        self.advisers: list[Callable[[Attributes], list[str]]] = []
        """Each is given the ad of a cluster that has been admitted, and returns warnings."""
        self._queue = queue
        self._sites = sites
        self._credential_monitor = credential_monitor
        self._arriving: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """For each user, the sizes so far of the clusters that are not yet committed."""
        self._under_way: dict[str, asyncio.Event] = {}

    def admission(self, caller: Caller, site: str | None = None, folder: str | None = None) -> Admission:
        def spool(cluster: int) -> str:
            return folder or self._spools.folder(caller.remote_user, cluster)

        return Admission(self._sites, site, caller, self.rules, spool)

    def find(self, token: str, caller: Caller | None = None) -> Receipt | None:
        done = self._queue.store.submitted_as(_qualified(token, caller))
        return Receipt(*done, repeated=True) if done else None

    async def repeat(self, ads: Ads, token: str, caller: Caller) -> Receipt | None:
        """What became of this token. Raises UserError if it queued other jobs; giving none only asks."""
        if (done := self.find(token, caller)) is None or next(iter(ads(done.cluster)), None) is None:
            return done
        rows = self._queue.store.database.rows(_DIGEST, {"cluster": done.cluster})
        if rows and rows[0].digest != (await _survey(ads(done.cluster))).digest:
            raise UserError(
                f"the key {token} was used for other jobs, in batch {done.cluster}; choose a new one"
            )
        return done

    def require_room(self, caller: Caller, jobs: int) -> None:
        """Raises OverQuota unless the caller may have this many more unfinished jobs."""
        had = self._queue.counters.owners[caller.user] + sum(self._arriving[caller.user].values())
        if caller.grants and had + jobs > caller.grants.max_jobs:
            raise OverQuota(f"{caller.user} can have {caller.grants.max_jobs:,} unfinished jobs at most")

    async def submit(
        self,
        ads: Ads,
        token: str,
        caller: Caller | None = None,
        *,
        site: str | None = None,
        cluster: int | None = None,
        folder: str | None = None,
        writes: Sequence[Write] = (),
        recorder: Recorder | None = None,
        snapshot: str = "",
    ) -> Receipt:
        """Queue one cluster durably, whole or not at all, and only once for each of a caller's tokens.

        With no caller it is the operator's. `cluster` is from `Queue.reserve`. A remote caller's jobs are
        confined to `folder`, or with none to a spool of their own. `writes` share the commit.
        The jobs' inputs go into a snapshot: as they are now, unless a `recorder` knows better, or an
        earlier `snapshot` has them.
        Raises UserError if the jobs are refused.
        """
        is_ours, caller = caller is None, caller or Caller.operator()
        key = _qualified(token, caller)
        while earlier := self._under_way.get(key):
            await earlier.wait()
        if done := self.find(token) if is_ours else await self.repeat(ads, token, caller):
            return done
        self._under_way[key] = asyncio.Event()
        id = cluster or self._queue.reserve()
        try:
            async with contextlib.AsyncExitStack() as until_queued:
                until_queued.enter_context(self._snapshots.collector.paused())
                admission = self.admission(caller, site, folder)
                return await self._add(
                    ads, key, id, admission, caller, writes, recorder, snapshot, until_queued
                )
        except UserError:
            self._environments.discard(id)
            if not cluster:
                await self._spools.discard(caller.remote_user, id)  # the folder of a log
                self._queue.unreserve(id)
            raise
        finally:
            self._under_way.pop(key).set()

    async def _add(
        self,
        ads: Ads,
        key: str,
        id: int,
        admission: Admission,
        caller: Caller,
        writes: Sequence[Write],
        recorder: Recorder | None,
        snapshot: str,
        until_queued: contextlib.AsyncExitStack,
    ) -> Receipt:
        described: list[Write] = []

        def admitted() -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
            given = iter(ads(id))
            if isinstance(ad := next(given, None), dict) and isinstance(ad.get(DESCRIPTION), str):
                described[:] = [(ADD_DESCRIPTION, {"cluster": id, "record": ascii(ad[DESCRIPTION])[1:-1]})]
                ad = {name: value for name, value in ad.items() if name != DESCRIPTION}
            shared = admission.shared(ad, id, int(self._queue.clock()))
            return shared, itertools.chain([{}], admission.others(given))

        varying, digest = await _survey(ads(id))
        writes = [*writes, (_ADD_DIGEST, {"cluster": id, "digest": digest})]
        (shared, differences), warnings = admitted(), list[str]()
        await self._meet_new_sites(admission)
        cluster = Cluster(0, shared)
        sources, uses = set(sources_of(first := _job(cluster, {}))), set(credentials_of(first))
        warnings += await self._check_sites(first)
        if (own_sources := names_sources(varying)) or varying & _CREDENTIALS:
            async for some in _in_turns(differences):
                for job in (_job(cluster, own) for own in some):
                    sources.update(sources_of(job) if own_sources else ())
                    uses.update(credentials_of(job))
            shared, differences = admitted()
        if extension := await until_queued.enter_async_context(self._extensions.admitting(first)):
            recorder, writes = extension.recorder(), [*writes, extension.write(id)]
        if snapshot:
            shared |= await self._snapshots.extend(snapshot, sources)
        else:
            shared |= await self._snapshots.take(sources, "", recorder, warnings, admission.variables)
            shared |= await commits.attributes_of(first)
        if extension:
            shared |= await extension.check(_job(Cluster(0, shared), {}))
        if uses:
            credentials = await self._credential_monitor.examine(uses)
            warnings += self._credential_monitor.adopt(id, credentials)
            shared, differences = _described(credentials, shared, differences)
        shared = self._environments.filed(id, shared)
        if INHERITED.lower() in varying:
            differences = (self._environments.filed(id, own) for own in differences)
        warnings += (warning for advise in self.advisers for warning in advise(shared))
        try:
            counted = self._within_quota(caller, id, differences) if caller.grants else differences
            return Receipt(
                *await self._queue.submit(id, key, shared, counted, [*writes, *described]), warnings
            )
        finally:
            self._arriving[caller.user].pop(id, None)

    def _within_quota(self, caller: Caller, id: int, jobs: Iterator[Attributes]) -> Iterator[Attributes]:
        for number, job in enumerate(jobs, 1):
            self.require_room(caller, 1)
            self._arriving[caller.user][id] = number
            yield job

    async def _check_sites(self, job: Job) -> list[str]:
        """Says which sites lack what the job names. Raises UserError if all of them do."""
        if not (lacking := await self._sites.eligibility.settle(job, ANSWER_SECONDS)):
            return []
        causes = "; ".join(f"{driver.name}: {obstacle.text}" for driver, obstacle in lacking.items())
        only_kind = is_bound(job) and all(one.text.startswith("the script needs") for one in lacking.values())
        if len(lacking) < len(self._sites.candidates(job)) or any(one.passing for one in lacking.values()):
            return [] if only_kind else [f"not every site can run it ({causes})"]  # a note has named its kind
        mend = "If one can all the same, name it with --site, or map the name in its `names` setting"
        if only_kind:
            mend = "`grid site add NAME HOST` adds a site"
        raise UserError(f"no site is known to be able to run it ({causes}). {mend}")

    async def _meet_new_sites(self, admission: Admission) -> None:
        """A `grid_resource` that was never reached is more likely a typo than an outage, so it is tried."""
        for driver in admission.named.values():
            if is_resource(driver.name) and not driver.facts:
                try:
                    await driver.probe(thorough=True)
                except Failure as failure:
                    if failure.code != Code.NEEDS_LOGIN:
                        await self._sites.drop(driver)
                        mend = "`grid site add NAME HOST` sets a site up and checks it"
                        raise UserError(f"grid_resource = {driver.name}: {failure}. {mend}") from None


def _qualified(token: str, caller: Caller | None) -> str:
    """No user's name has a space, and no key that comes through the API."""
    return f"{caller.user} {token}" if caller and caller.remote else token


async def _in_turns(ads: Iterable[Any]) -> AsyncIterator[list[Any]]:
    """A million take seconds to read, and other work goes on meanwhile."""
    remaining = iter(ads)
    while len(some := list(itertools.islice(remaining, AT_ONCE))) == AT_ONCE:
        yield some
        await asyncio.sleep(0.001)
    yield some


class _Survey(NamedTuple):
    varying: set[str]
    """The attributes in which later jobs differ from the first, in lower case."""
    digest: str


async def _survey(ads: Iterable[Any]) -> _Survey:
    given, names, digest = iter(ads), set[str](), hashlib.blake2b(digest_size=16)
    if isinstance(first := next(given, None), dict):
        first = {name: value for name, value in first.items() if name not in _CIRCUMSTANCES}
    digest.update(json.dumps(first, sort_keys=True).encode())
    async for some in _in_turns(given):
        names.update(*(ad for ad in some if isinstance(ad, dict)))
        digest.update(json.dumps(some, sort_keys=True).encode())
    return _Survey(set(map(str.lower, names)), digest.hexdigest())


def _job(cluster: Cluster, own: Mapping[str, Any]) -> Job:
    return Job(JobId(0, 0), cluster, State.IDLE, own)


def _described(
    credentials: Mapping[JobCredential, WatchedCredential],
    shared: dict[str, Any],
    differences: Iterator[dict[str, Any]],
) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    """The same ads, with the attributes of their proxies."""
    cluster = Cluster(0, shared)

    def attributes(own: Mapping[str, Any]) -> dict[str, Any]:
        uses = credentials_of(_job(cluster, own))
        return {k: v for use in uses for k, v in credentials[use].attributes.items()}

    usual = {name: value for name, value in attributes({}).items() if value is not None}

    def differing(own: dict[str, Any]) -> dict[str, Any]:
        theirs = dict.fromkeys(usual) | attributes(own)
        return own | {name: value for name, value in theirs.items() if value != usual.get(name)}

    return shared | usual, map(differing, differences)
