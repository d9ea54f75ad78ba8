"""The judge. It is told what really happens at the sites, and reads what the database has committed."""

import json
from collections import Counter, defaultdict

from gridmanager.jobs.events import HoldCode
from gridmanager.jobs.job import SNAPSHOT
from tests.simulation.store import VERSIONS

_INNOCENT = (HoldCode.USER, HoldCode.SYSTEM_POLICY, HoldCode.DEPENDENCY)
_JOB = "cluster + proc - 1"
"""A job's number. The jobs are all of one cluster, or each has its own."""


class Violation(AssertionError):
    pass


class Promise:
    def __init__(self, sql, errors, parents):
        self.states = {}
        """The committed state of each job."""
        self.stories = defaultdict(list)
        """The kinds of each job's committed events."""
        self.starts = defaultdict(list)
        """The tag and number of each time that a job's program really started."""
        self.stopped = set()
        """The tags for which a hold or removal is committed."""
        self.to_remove = set()
        """The jobs whose removal the user asked for."""
        self.recalls = []
        """Why attempts were taken back."""
        self.salvaged = set()
        """The tags of attempts with no result whose files so far have come home."""
        self._parents = parents
        self._sql = sql
        self._errors = errors
        self._last_event = 0
        self._attempts = {}
        self._jobs = {}
        self._snapshots = {}
        """That of each attempt's job, when the attempt was committed."""
        self._false_starts = Counter()
        """By job: its wrapper claimed an attempt, and could make no sandbox."""
        self._tickets = set()
        self._running = set()
        self._results = {}
        """The run and result in each exit record that was written."""
        self._landed = {}
        self._recorded = {}
        self._abandoned = set()
        """The tags of removed jobs, whose results nobody wants."""
        self._harmed = set()
        """The jobs to which a site did something that may end in a hold."""

    def require(self, condition, message):
        if not condition:
            self._errors.append(Violation(message))

    def followed(self, tag):
        return [attempt["batch_id"] for attempt in self._attempts.values() if attempt["tag"] == tag]

    def is_ahead(self, tag):
        return any(self.states[parent] != "completed" for parent in self._parents.get(self._jobs[tag], ()))

    def harm(self, *tags):
        self._harmed.update(self._jobs[tag] for tag in tags)

    def harm_all(self):
        self._harmed.update(self.states)

    def sandbox_failed(self, tag):
        self.harm(tag)
        self._false_starts[self._jobs[tag]] += 1

    def ticket_made(self, tag):
        self.require(tag in self._jobs, f"{tag} reached a site before it was committed")
        self.require(tag not in self._tickets, f"the ticket of {tag} was made twice")
        self._tickets.add(tag)

    def program_started(self, tag, run, files):
        job, snapshot = self._jobs[tag], self._snapshots[tag]
        self.require(files == VERSIONS.get(snapshot, {}), f"{tag} started with inputs other than {snapshot}")
        self.require((tag, run) not in self.starts[job], f"attempt {tag}, run {run}, started twice")
        self.starts[job].append((tag, run))
        succeeded = {
            self._jobs[old] for old, (_, result) in self._results.items() if result == {"exit_code": 0}
        }
        self.require(succeeded >= set(self._parents.get(job, ())), f"job {job} started before its parents")
        if tag in self._abandoned:  # `grid rm --force` does not wait for the site
            self._running.add(tag)
            return
        current = self._attempts.get(job, {}).get("tag")
        self.require(tag == current, f"{tag} started after the manager had given it up")
        earlier = {old for old, _ in self.starts[job]} - self._abandoned
        self.require(self._running.isdisjoint(earlier), f"job {job} runs twice at once")
        self._running.add(tag)
        for old in earlier & self._results.keys():
            settled = old in self._recorded or "signal" in self._results[old][1]
            self.require(settled, f"job {job} started again although {old} had a result")
        if run == 1:
            self._compare_starts(job, self.starts[job][:-1])

    def program_ended(self, tag, record):
        self._running.discard(tag)
        if record:
            self._results[tag] = record

    def revoked(self, tag):
        self.require(tag not in self._running or tag in self.stopped, f"{tag} was stopped, and nobody asked")

    def sandbox_removed(self, tag):
        kept = any(attempt["tag"] == tag for attempt in self._attempts.values())
        self.require(not kept, f"the sandbox of {tag} was removed before its end was committed")

    def landed(self, job, tag, run):
        self._landed[job] = (tag, run)
        for parent in self._parents.get(job, ()):
            self.require(parent in self._landed, f"the outputs of job {job} came home before its parent's")

    def committed(self, queue):
        rows = self._sql.execute(f"SELECT {_JOB}, state, attempt, shape FROM jobs").fetchall()
        before = self._attempts
        self._attempts = {job: json.loads(attempt) for job, _, attempt, _ in rows if attempt}
        self.states = {job: state for job, state, _, _ in rows}
        self.states.update(self._sql.execute(f"SELECT {_JOB}, state FROM history"))
        unsuccessful = {
            job for job, state in self.states.items() if state in ("failed", "removed", "removing")
        }
        self.to_remove.update(job for job, parents in self._parents.items() if unsuccessful & set(parents))
        for job, attempt in self._attempts.items():
            if (tag := attempt["tag"]) not in self._jobs:
                self._jobs[tag], self._snapshots[tag] = job, queue.placed[attempt["site"]][tag].text(SNAPSHOT)
            if self.states[job] in ("holding", "removing", "vacating") and not attempt["gently"]:
                self.stopped.add(attempt["tag"])
        new = f"SELECT id, {_JOB}, kind, data FROM events WHERE id > ? AND kind != 'submitted' ORDER BY id"
        for id, job, kind, data in self._sql.execute(new, [self._last_event]).fetchall():
            self._last_event = id
            self._event(job, kind, json.loads(data), before.get(job, {}).get("tag"))
        for job, attempt in before.items():
            tag = attempt["tag"]
            given_up = self._attempts.get(job, {}).get("tag") != tag and tag not in self._recorded
            if given_up and tag in self.stopped - self._abandoned and attempt["runs"]:
                self.require(tag in self.salvaged, f"{tag} was held, and its files so far were given up")
        self._compare_counters(queue, rows)

    def finish(self):
        for job, state in self.states.items():
            if state == "removed":
                self.require(job in self.to_remove, f"job {job} was removed, and nobody asked")
                continue
            self._compare_starts(job, self.starts[job])
            result = self._recorded.get(self.starts[job][-1][0]) if self.starts[job] else None
            right = result and ("completed" if result.get("exit_code") == 0 else "failed")
            self.require(state == right, f"job {job} is {state}, but its last run gave {result}")

    def _event(self, job, kind, data, tag):
        story = self.stories[job]
        if kind == "started":
            last = [k for k in story if k in ("started", "evicted", "retried")][-1:]
            self.require(last != ["started"], f"job {job} started again with no logged reason")
        elif kind == "evicted":
            self.require(
                job in self._harmed or tag in self.stopped or not tag, f"job {job}: a false eviction"
            )
        elif kind == "held" and data["code"] not in _INNOCENT:
            if data["code"] in (HoldCode.TOO_LONG, HoldCode.OUT_OF_RESOURCES):  # which fails a dependency
                self.to_remove.update(child for child, parents in self._parents.items() if job in parents)
            self.require(job in self._harmed, f"job {job} was held for nothing: {data['reason']}")
        elif kind == "removed" and tag:
            self.stopped.add(tag)
            self._abandoned.add(tag)
        elif kind == "recalled":
            self.recalls.append(data["reason"])
        elif kind == "exited":
            told = {key: data[key] for key in ("exit_code", "signal") if key in data}
            run, true = self._results.get(tag, (0, None))
            self.require(told == true, f"job {job} was recorded with {told}, but gave {true}")
            self.require(self._landed.get(job) == (tag, run), f"job {job} was recorded without its outputs")
            once = tag not in self._recorded and story.count("exited") <= story.count("retried")
            self.require(once, f"job {job} was recorded twice")
            self._recorded[tag] = told
        story.append(kind)

    def _compare_starts(self, job, starts):
        """Every start is in the log, except those of an attempt that was removed."""
        logged, wanted = self.stories[job].count("started"), sum(t not in self._abandoned for t, _ in starts)
        most = len(starts) + self._false_starts[job]
        self.require(wanted <= logged <= most, f"job {job} started as {starts}; {logged} are logged")

    def _compare_counters(self, queue, rows):
        counters = queue.counters
        stored = (
            Counter(state for _, state, _, _ in rows),
            Counter(autocluster for _, state, _, autocluster in rows if state == "idle" and autocluster >= 0),
            Counter((attempt["site"], self.states[job]) for job, attempt in self._attempts.items()),
            {attempt["tag"] for attempt in self._attempts.values()},
        )
        counted = (
            counters.total,
            counters.autoclusters,
            Counter({(site, s): n for site, counts in counters.sites.items() for s, n in counts.items()}),
            {tag for placed in queue.placed.values() for tag in placed},
        )
        self.require(counted == stored, f"the census says {counted}, and the database {stored}")
