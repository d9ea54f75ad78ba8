"""The manager's operations as methods. Ads are in JSON form, as `grid q --json` prints them."""

from __future__ import annotations

import base64
import contextlib
import itertools
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict
from urllib.parse import quote

from gridmanager.client import umask
from gridmanager.client.connection import TRIES, ApiError, Connection, NotRunning
from gridmanager.client.dags import Dags
from gridmanager.client.login import Login
from gridmanager.client.silence import LOOK_SECONDS, Silence
from gridmanager.client.studies import StudyCalls
from gridmanager.errors import UserError
from gridmanager.home import Home

if TYPE_CHECKING:
    from gridmanager.client.spool import Spool
    from gridmanager.client.transaction import CommitReply, QueuedCluster, Transaction

Json = dict[str, Any]
_LONGEST_NAME = 500


class Page(TypedDict):
    ads: list[Json]
    next: str | None
    """What to give as `after` for the next page. None on the last."""


class Client(StudyCalls):
    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        *,
        start: bool = True,
        url: str | None = None,
        login: Login | None = None,
    ) -> None:
        """A client of the manager at `url`, or of the user's own in `home`; by default, of $GRID_URL.

        An empty `url` means the user's own, which with `start` is started whenever it is not running.
        """
        self.home = Home.at(home) if home else Home.find()
        self.connection = Connection(self.home, start)
        if url := os.environ.get("GRID_URL") if url is None and not home else url:
            from gridmanager.client.remote import RemoteConnection

            self.connection = RemoteConnection(self.home, url, login or Login.from_environment())

    @property
    def dags(self) -> Dags:
        return Dags(self.connection)

    def submit(
        self,
        jobs: Callable[[int], Iterable[Mapping[str, Any]]],
        site: str | None = None,
        key: str | None = None,
    ) -> CommitReply:
        """Queue one cluster, whole or not at all, and exactly once even if the manager dies meanwhile.

        `jobs` is given the cluster's id. It yields the first job's ad, then each other job's differences.
        Their inputs are sent along to a remote manager. A second submit with the same `key` queues nothing,
        and is refused if its jobs are not the same.
        If it is a `Description`'s own `jobs`, the description is kept too, for `grid edit` to build on.
        """
        for _ in range(TRIES):
            try:
                with self.begin(site, key) as transaction:
                    ads = jobs(transaction.cluster)
                    if self.connection.url:
                        from gridmanager.client.series import expanded
                        from gridmanager.client.spooling import spooled

                        ads = spooled(expanded(ads), transaction, pinned=site is not None)
                    return transaction.commit(ads, getattr(getattr(jobs, "__self__", None), "record", None))
            except ApiError as error:
                if error.status != 410:  # the manager restarted
                    raise
        raise NotRunning(f"the manager keeps restarting, and nothing was queued; see {self.home.log}")

    def submit_ads(
        self,
        ads: Iterable[Mapping[str, Any]],
        site: str | None = None,
        key: str | None = None,
        snapshot: str | None = None,
    ) -> QueuedCluster:
        """As `submit`, in one request, for jobs that need neither their cluster's id nor files sent."""
        ads = ads if self.connection.url else umask.added(ads)
        data = "".join(f"{json.dumps(ad)}\n" for ad in ads).encode()
        query = "&".join(f"{k}={_segment(v)}" for k, v in {"site": site, "snapshot": snapshot}.items() if v)
        path = f"submissions/{_segment(key or _new_key())}" + f"?{query}" * bool(query)
        receipt: QueuedCluster = self.connection.safe_call("PUT", path, file=data)
        return receipt

    def begin(
        self, site: str | None = None, key: str | None = None, timeout: float | None = None
    ) -> Transaction:
        """Open a transaction, or take up the one with this key. It is rolled back after `timeout` seconds
        in which it is not used."""
        from gridmanager.client.transaction import Transaction

        body = {"site": site, "key": key or _new_key(), "timeout": timeout}
        return Transaction(self.connection, self.connection.safe_call("POST", "transactions", body))

    def find(self, key: str) -> Json | None:
        """The `cluster` of the submit with this key, whether it is `committed`, and its `count` of jobs."""
        try:
            return dict(self.connection.safe_call("GET", f"transactions/{_segment(key)}"))
        except ApiError as error:
            if error.status != 410:
                raise
        return None

    def preview(self, ad: Mapping[str, Any], count: int, site: str | None = None) -> list[Json]:
        """For each `site` of so many such jobs: the `command` that would submit them, or the `obstacle`."""
        return list(self.connection.safe_call("POST", "preview", {"ad": ad, "count": count, "site": site}))

    def recording(self) -> list[tuple[str, int, int]]:
        """The source, bytes so far and bytes in all of each input that is going into a snapshot."""
        return list(self.connection.call("GET", "store/recording", start=False))

    def spool(self, cluster: int) -> Spool:
        from gridmanager.client.spool import Spool

        return Spool(self.connection, cluster)

    def template(self, program: str, arguments: Sequence[str] = (), send_program: bool = True) -> Json:
        """An ad to start from, with the defaults of a submit file."""
        body = {"program": program, "arguments": list(arguments), "send_program": send_program}
        return self._object("POST", "ads/template", body)

    def needed_files(self, ad: Mapping[str, Any]) -> list[str]:
        """What must be in the spool before this job is committed."""
        return list(self.connection.call("POST", "ads/files", {"ad": ad})["files"])

    def jobs(
        self,
        ids: Sequence[str] = (),
        constraint: str | None = None,
        scope: str = "queue",
        limit: int | None = None,
        *,
        attributes: Sequence[str] | None = None,
        missing_ok: bool = False,
        cause: str | None = None,
    ) -> Iterator[Json]:
        """`scope` is queue, history or all. With `missing_ok`, an id that names nothing is passed over."""
        body = {"ids": list(ids), "constraint": constraint, "scope": scope, "limit": limit}
        more = {"attributes": attributes, "missing_ok": missing_ok} | ({"cause": cause} if cause else {})
        return map(json.loads, self.connection.lines("jobs/query", body | more))

    def page(
        self,
        of: Literal["jobs", "slots"],
        constraint: str | None = None,
        *,
        after: str | None = None,
        limit: int | None = None,
        **query: Any,
    ) -> Page:
        """A part of a long listing. `query` may have `attributes`, and for jobs `ids` and `scope`."""
        body = {"constraint": constraint, "after": after, "limit": limit, **query}
        page: Page = self.connection.safe_call("POST", f"{of}/page", body)
        return page

    def batches(self, ids: Sequence[str] = (), finished: bool = False) -> Json:
        return self._object("POST", "batches/query", {"ids": list(ids), "finished": finished})

    def wait(
        self,
        ids: Sequence[str] = (),
        timeout: float | None = None,
        progress: Callable[[Json], None] | None = None,
    ) -> Json:
        """Block until the jobs are finished or held. The `outcome` is succeeded, failed or timeout.

        Raises Unresponsive if the time runs out while the manager does not answer.
        """
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)

        def follow() -> Json:
            left = None if timeout is None else max(deadline - time.monotonic(), 0)
            report: Json = {}
            lines = self.connection.lines("jobs/wait", {"ids": list(ids), "timeout": left}, deadline=deadline)
            for report in map(json.loads, lines):
                if progress and "counts" in report:
                    progress(report)
            return report

        report: Json = self.connection.persist(follow)
        if report.get("outcome", "stopped") == "stopped":
            raise NotRunning("the manager was stopped; the jobs are safe, and `grid wait` goes on waiting")
        return report

    def fetch(
        self,
        ids: Sequence[str],
        paths: Sequence[str] = (),
        discard: bool = False,
        progress: Callable[[Json], None] | None = None,
    ) -> Json:
        """Bring home the outputs that are kept at sites, or `discard` them.

        Returns `notes`, and the `counts` of the jobs for which that has completed and failed.
        """
        body = {"ids": list(ids), "paths": list(paths), "discard": discard}
        outcome: Json = {"notes": []}
        for report in map(json.loads, self.connection.lines("jobs/fetch", body)):
            outcome = {"counts": report["counts"], "notes": outcome["notes"] + report["notes"]}
            if progress:
                progress(report)
        return outcome

    def act(
        self, action: str, ids: Sequence[str] | None = None, constraint: str | None = None, **options: Any
    ) -> Json:
        """`action` is hold, release, remove, edit, retry or reschedule.

        With neither ids nor a constraint it acts on all jobs, but an empty list of ids names none.
        """
        if ids is not None and not ids and constraint is None:
            return {"changed": 0, "notes": [], "batches": []}
        return self._object(
            "POST", f"jobs/{action}", {"ids": list(ids or ()), "constraint": constraint, **options}
        )

    def submit_record(self, cluster: int) -> str | None:
        """What `Description.record` gave at its submit, if it came from a submit file."""
        record: str | None = self.connection.safe_call("GET", f"batches/{cluster}/description")["record"]
        return record

    def output(self, id: str, stream: str, offset: int) -> Json:
        """The next part of `stdout` or `stderr`, as bytes in `data`."""
        part: Json = self.connection.safe_call("GET", f"jobs/{_segment(id)}/{stream}/{offset}")
        return part | {"data": base64.b64decode(part["data"])}

    def more_output(self, id: str, stream: str, offset: int, starts: int) -> Iterator[bytes]:
        """The quick way to go on after a long part. It may end early, and then `output` says why."""
        with contextlib.suppress(ApiError, NotRunning):
            yield from self.connection.stream(
                "GET", f"jobs/{_segment(id)}/{stream}/{offset}/rest?starts={starts}"
            )

    def replaced(self, path: str | os.PathLike[str] = "/") -> list[Json]:
        """The kept versions of replaced files at or below this path, the latest first."""
        return list(self.connection.safe_call("POST", "replaced/query", {"path": os.path.abspath(path)}))

    def recover(self, path: str | os.PathLike[str], version: int = 1) -> str:
        """Copy one of those out, and return where to. Nothing that is there is replaced."""
        body = {"path": os.path.abspath(path), "version": version}
        return str(self._object("POST", "replaced/recover", body)["path"])

    def events(self, id: str) -> list[Json]:
        return list(self.why(id)["events"])

    def why(self, id: str, node: str | None = None, typical: bool = False) -> Json:
        """The job's `ad` and `events`, the `reasons` for its state, and the `command` that would help.

        A batch stands for its first job or, if `typical`, for the one that most needs explaining.
        """
        query = f"?node={_segment(node)}" if node else "?typical=1" * typical
        return self._object("GET", f"jobs/{_segment(id)}/why{query}")

    def usage(
        self, by: Sequence[str] = ("site",), since: int | None = None, until: int | None = None
    ) -> Json:
        """The `rows` of `grid usage`, and their `total`. Times are seconds since 1970."""
        return self._object("POST", "usage/query", {"by": list(by), "since": since, "until": until})

    def feed(self, after: int | None, timeout: float = 0, kinds: Sequence[str] = ()) -> Json:
        """The `events` after the one with that id, and the `last` id. It waits up to `timeout` for one.

        With `kinds`, others are passed over.
        """
        body = {"after": after, "timeout": timeout} | ({"kinds": list(kinds)} if kinds else {})
        deadline = math.inf if timeout else None
        connection = self.connection
        return dict(
            connection.persist(lambda: connection.call("POST", "events/query", body, deadline=deadline))
        )

    def follow(self, after: int | None = None) -> Iterator[Json]:
        """Every event after the one with that `id`, or from now on, for ever and across lost connections."""
        last = self.feed(None)["last"] if after is None else after

        def connect() -> tuple[bytes, Iterator[bytes]]:
            lines = self.connection.lines(f"events?after={last}", method="GET", deadline=math.inf)
            return next(lines), lines

        while True:
            first, lines = self.connection.persist(connect)
            with contextlib.suppress(NotRunning):
                for event in map(json.loads, itertools.chain([first], lines)):
                    last = event["id"]
                    if "kind" in event:
                        yield event

    def sites(self) -> list[Json]:
        return list(self.connection.call("GET", "sites"))

    def add_site(
        self, name: str, target: str, settings: Mapping[str, Any], without_login: bool = False
    ) -> Json:
        body = {"target": target, "settings": settings, "without_login": without_login}
        return self._object("PUT", f"sites/{_segment(name)}", body | self._shell())

    def trust_site(self, name: str, trusted: bool) -> None:
        self._object("PUT", f"sites/{_segment(name)}/trust", {"trusted": trusted})

    def remove_site(self, name: str, force: bool = False) -> Json:
        return self._object("DELETE", f"sites/{_segment(name)}", {"force": force})

    def probe_site(self, name: str) -> Json:
        return self._object("POST", f"sites/{_segment(name)}/probe")

    def clean_site(self, name: str) -> Json:
        return self._object("POST", f"sites/{_segment(name)}/clean")

    def log_in(self, name: str, ask: Callable[[Json], list[str]]) -> None:
        """`ask` is given each challenge, and returns an answer for each of its prompts."""
        body = self._shell()
        while challenge := self.connection.call("POST", f"sites/{_segment(name)}/login", body):
            body = {"answers": ask(challenge)}

    def slots(self, constraint: str | None = None) -> list[Json]:
        return list(self.connection.call("POST", "slots/query", {"constraint": constraint}))

    def glideins(self) -> Json:
        return self._object("GET", "glideins")

    def start_glideins(self, site: str, count: int = 1, **spec: Any) -> list[Json]:
        """`spec` may have cpus, memory_mb, gpus, nodes, seconds, queue, link, idle and lease."""
        return list(self.connection.call("POST", "glideins", {"site": site, "count": count, **spec}))

    def stop_glideins(self, names: Sequence[str] = (), drain: bool = False) -> Json:
        return self._object("POST", "glideins/stop", {"names": list(names), "drain": drain})

    def provision(self, plan: Mapping[str, Any] | None, name: str = "") -> Json:
        """Start glide-ins on demand, by a spec with sites, most and core_hours; or with None, no longer.

        A plan with a `name` is only for the jobs whose GlideinPlan that is.
        """
        return self._object(
            "DELETE" if plan is None else "PUT", "glideins/auto", {**(plan or {}), "name": name}
        )

    def invite(self, name: str, **options: Any) -> Json:
        invitation = self._object("PUT", f"invitations/{_segment(name)}", options)
        return invitation | {"program": base64.b64decode(invitation["program"])}

    def status(self) -> Json:
        return self._object("GET", "manager")

    def offline(self, hand_over: bool = False) -> Json:
        """Whether it is `safe` to close this computer, and `lines` that say what keeps work here."""
        return self._object("POST", "offline", {"hand_over": hand_over})

    def description(self) -> Json:
        """The API in OpenAPI form."""
        return self._object("GET", "openapi.json")

    def stop(self) -> None:
        """Returns when the manager has let go of the queue. Its jobs go on running."""
        import fcntl

        pid = self.connection.call("DELETE", "manager", start=False)["pid"]
        with open(self.home.lock, "r+b") as lock, contextlib.closing(Silence(self.home)) as silence:
            for tries in itertools.count(1):
                with contextlib.suppress(BlockingIOError, PermissionError):
                    fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, pid)  # a standby has another byte
                    return
                time.sleep(LOOK_SECONDS / 100)
                if not tries % 100:
                    silence.look()

    def _shell(self) -> Json:
        """What `ssh` would find in its environment here. A remote manager is told none of it."""
        plain = {name: value for name, value in os.environ.items() if (name + value).isprintable()}
        return {} if self.connection.url else {"environment": plain}

    def _object(self, method: str, path: str, body: Any = None) -> Json:
        return dict(self.connection.call(method, path, body))


def _new_key() -> str:
    return os.urandom(16).hex()


def _segment(text: str) -> str:
    if len(text) > _LONGEST_NAME:
        raise UserError(f"{text[:20]!r}... is too long to name a job or a site")
    return quote(os.fsencode(text), safe="") or "%20"
