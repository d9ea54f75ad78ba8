"""Queues an executor's tasks as jobs, and concludes their futures from the manager's events."""

from __future__ import annotations

import contextlib
import itertools
import queue
import re
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import classads
from gridmanager.attributes import ERROR_LINE, TASK_CALL, TASK_FUNCTION
from gridmanager.client import ApiError, Client
from gridmanager.errors import UserError
from gridmanager.executor import runner
from gridmanager.executor.context import RESULTS, Context
from gridmanager.executor.future import Part, Piece, TaskFuture, TaskLost
from gridmanager.executor.records import Record, Records

AT_ONCE = 1000
"""The most tasks in one submit."""
EXECUTOR = "GridExecutor"
"""The attribute that has the name of an executor's folder."""
_ENDINGS = ("exited", "held", "removed")

Event = dict[str, Any]


def without_advice(reason: str) -> str:
    """A hold's reason ends in advice, which is of no use for a job that is removed."""
    return re.sub(r"\. [^.]*`grid .*", "", reason)


class Task(NamedTuple):
    future: TaskFuture[Any]
    context: Context
    function: str
    arguments: str
    parts: Sequence[Part]
    near: str = ""
    """The glide-in that has its large arguments already."""


class Tracker:
    def __init__(self, client: Client, folder: Path, pin: str | None, records: Records | None) -> None:
        self.failure: TaskLost | None = None
        """Why it has stopped working."""
        self.constraint = f"{EXECUTOR} == {classads.quote(folder.name)}"
        """Its executor's jobs meet it."""
        self._client, self._folder, self._pin, self._records = client, folder, pin, records
        self._unsent: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._jobs: dict[str, tuple[TaskFuture[Any], Sequence[Part]]] = {}
        self._sending = threading.RLock()
        """Held from a submit until its jobs are known here, as they may end before the reply has come."""
        self._open: dict[str, TaskFuture[Any]] = {}
        """By key."""
        self._stopped = False
        self._after = self._catch_up(records) if records else client.feed(None)["last"]
        self._sender = threading.Thread(target=self._guarded, args=[self._send], daemon=True)
        self._sender.start()
        threading.Thread(target=self._guarded, args=[self._watch], daemon=True).start()

    def future_for(self, key: str) -> TaskFuture[Any]:
        future = self._open[key] = TaskFuture[Any](key, self)
        future.add_done_callback(self._close)  # type: ignore[arg-type]
        return future

    def unfinished(self) -> list[TaskFuture[Any]]:
        return list(self._open.values())

    def send(self, task: Task) -> None:
        self._unsent.put(task)
        if self.failure:
            task.future.fail(self.failure)

    def cancel(self, futures: Iterable[TaskFuture[Any]]) -> None:
        """As each one's `cancel`, with one request for all."""
        with self._sending:
            open = [future for future in futures if not future.done()]
            ids = [id for future in open if (id := future.queued_as) and self._jobs.pop(id, None)]
            for future in open:
                future.cancel()
        self._remove(ids, "its task was cancelled")

    def recall(self, key: str) -> TaskFuture[Any] | None:
        """The future of a task that an earlier program queued, unless that has failed."""
        with self._sending:
            if future := self._open.get(key):
                return future
            if not (record := self._records and self._records.find(key)):
                return None
            return self._resume(record)

    def stop(self, removing: bool = False) -> None:
        """What has been sent is first queued, unless its jobs are to be removed."""
        self._stopped = removing
        self._unsent.put(None)
        self._sender.join()
        self._stopped = True
        if removing:
            self._remove(list(self._jobs), "its executor ended")

    def _resume(self, record: Record) -> TaskFuture[Any] | None:
        piece = self._piece(record.value) if record.value else None
        if piece and piece.part and not piece.part.path.exists():
            return None
        (future := self.future_for(record.key)).note_job(record.job)
        if piece:
            future.conclude(piece, True)
        else:
            self._jobs[record.job] = (future, ())
        return future

    def _catch_up(self, records: Records) -> int:
        """Take note of what has ended since an earlier program. Returns the last event."""
        for submit in records.in_doubt():
            if (found := self._client.find(submit)) and found["committed"]:
                records.queued(submit, found["cluster"])
        ads = self._client.jobs(constraint=self.constraint, attributes=["ClusterId", "ProcId"])
        live, last = {f"{ad['ClusterId']}.{ad['ProcId']}" for ad in ads}, self._client.feed(None)["last"]
        self._after = min(last if (after := records.after()) is None else after, last)
        while self._after < last and self._take(self._client.feed(self._after, kinds=_ENDINGS)):
            pass
        records.ended({}, self._after)
        records.keep_only(live)
        return self._after

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self.failure = TaskLost(f"the executor lost its manager: {error}")
            for future in self.unfinished():
                future.fail(self.failure)

    def _send(self) -> None:
        """Tasks that gather while one submit is under way share the next."""
        while task := self._unsent.get():
            with self._sending:
                tasks = [task]
                while len(tasks) < AT_ONCE and not self._unsent.empty() and (task := self._unsent.get()):
                    tasks.append(task)
                wanted = (each for each in tasks if not (each.future.done() or self._stopped))
                for _, alike in itertools.groupby(wanted, lambda each: id(each.context)):
                    self._submit(list(alike))
            if task is None:
                return
            del task, tasks  # which may be all that keeps their files

    def _submit(self, tasks: Sequence[Task]) -> None:
        key, context = secrets.token_hex(16), tasks[0].context
        if self._records:
            self._records.begin(key, [task.future.key for task in tasks])
        try:
            cluster = self._client.submit_ads(self._ads(tasks), self._pin, key, context.snapshot)["cluster"]
        except ApiError as refusal:
            for task in tasks:
                task.future.fail(TaskLost(f"its job was refused: {refusal}"))
            return
        if self._records:
            self._records.queued(key, cluster)
        for proc, task in enumerate(tasks):
            self._jobs[id := f"{cluster}.{proc}"] = (task.future, task.parts)
            task.future.note_job(id)
            if task.future.cancelled():
                self._close(task.future)

    def _ads(self, tasks: Sequence[Task]) -> Iterator[dict[str, Any]]:
        """The first job's, and then what differs in each of the others."""
        first: dict[str, Any] = {}
        for future, context, function, arguments, parts, near in tasks:
            log = f"{self._folder}/logs/{future.key}"
            ad = {
                TASK_FUNCTION: function,
                TASK_CALL: f"{future.key} {arguments}",
                "Out": f"{log}.out",
                "Err": f"{log}.err",
            }
            ad |= context.with_inputs([part.path for part in parts]) if parts else {}
            if near and not context.ad.get("Rank"):
                ad["Rank"] = classads.to_json(classads.parse(f"TARGET.Glidein =?= {classads.quote(near)}"))
            if first:
                usual = {name: context.ad.get(name) for name in first.keys() - ad.keys()}
                yield usual | {name: value for name, value in ad.items() if value != first.get(name)}
            else:
                yield {**context.ad, **(first := ad)}

    def _close(self, future: TaskFuture[Any]) -> None:
        self._open.pop(future.key, None)
        if future.cancelled():
            future.fail(TaskLost())
            if future.queued_as and self._jobs.pop(future.queued_as, None):
                self._remove([future.queued_as], "its task was cancelled")

    def _remove(self, ids: Sequence[str], reason: str) -> None:
        """A refusal is ignored, because a job may have ended by itself meanwhile."""
        with contextlib.suppress(UserError):
            self._client.act("remove", ids, reason=reason)

    def _watch(self) -> None:
        while not self._stopped:
            self._take(self._client.feed(self._after, timeout=2, kinds=_ENDINGS))

    def _take(self, feed: dict[str, Any]) -> bool:
        """False if it had nothing new."""
        ended = [event for event in feed["events"] if not event.get("again")]
        is_unknown = self._records or any(event["job"] not in self._jobs for event in ended)
        with self._sending if ended and is_unknown else contextlib.nullcontext():
            values = {event["job"]: self._value(event) for event in ended}
            if self._records and ended:
                good = (event["job"] for event in ended if event.get("exit_code") == 0)
                self._records.ended(dict.fromkeys(values) | {job: values[job] for job in good}, feed["last"])
            own = [(event, self._jobs.pop(event["job"])[0]) for event in ended if event["job"] in self._jobs]
        held = [event["job"] for event, _ in own if event["kind"] == "held"]
        if held:
            self._remove(held, "it was held, and its executor has given it up")
        for event, future in own:
            future.glidein = "".join(event.get("site", "").split("/")[1:2])
            if value := values[event["job"]]:
                future.conclude(self._piece(value), event["exit_code"] == 0)
            else:
                future.fail(TaskLost(self._why_lost(event)))
        before, self._after = self._after, feed["last"]
        return bool(self._after != before)

    def _value(self, event: Event) -> str | None:
        """That of one of our tasks. Only a lasting worker reports it; otherwise it comes as a file."""
        job, known = event["job"], self._jobs.get(event["job"])
        if "value" in event and not event["value"].startswith("@"):
            return str(event["value"])
        key = known[0].key if known else self._records and self._records.key_of(job)
        if not key or event.get("exit_code") not in (0, 1):
            return None
        try:
            value = event.get("value") or self._arrived(job, key).read_text()
            if not self._records:
                (self._folder / RESULTS / key).unlink(missing_ok=True)
            return value if not value.startswith("@") or self._arrived(job, value[1:]).exists() else None
        except OSError:
            return None

    def _arrived(self, job: str, name: str) -> Path:
        """What passes a site's budget for outputs has to be fetched."""
        if not (path := self._folder / RESULTS / Path(name).name).exists():
            with contextlib.suppress(UserError):
                self._client.fetch([job], [runner.RESULTS])
        return path

    def _piece(self, value: str) -> Piece:
        if not value.startswith("@"):
            return Piece(value)
        return Piece(value, Part(self._folder / RESULTS / Path(value[1:]).name, lasting=bool(self._records)))

    def _why_lost(self, event: Event) -> str:
        job, reason = event["job"], without_advice(event.get("reason", ""))
        if event["kind"] != "exited":
            return f"job {job} was {event['kind']}: {reason}"
        how = f"signal {event['signal']}" if "signal" in event else f"exit code {event['exit_code']}"
        with contextlib.suppress(UserError, StopIteration):
            reason = (
                next(self._client.jobs([job], scope="all", attributes=[ERROR_LINE])).get(ERROR_LINE) or reason
            )
        return f"the process of job {job} ended with {how}" + f": {reason}" * bool(reason)
