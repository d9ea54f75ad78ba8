"""What the ancestors of a job with a `dependency` wrote. It all blocks.

A batch has a log once it has outputs, or another job depends on it. The log also names its jobs' ancestors.
A DAG logs its outputs itself, so a node has a log only if a later snapshot might not find its outputs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from gahp.store import Store
from glidein.durable import sync_folders
from gridmanager.jobs import project
from gridmanager.jobs.dependency import Ancestor
from gridmanager.jobs.job import Job, JobId
from gridmanager.sandbox import written
from gridmanager.sandbox.written import LineFile, Period, Piece, Writes, Written

FOLDER = "written"
"""In the spool."""


class Lineage(NamedTuple):
    procs: Sequence[int]
    ancestors: Sequence[Ancestor]
    periods: Sequence[Period]
    """When those ancestors could write anywhere."""


class _Run(NamedTuple):
    proc: int
    outputs: dict[str, Written]
    home: str
    """A remote user's job has a folder of its own, whose files count as in a dependent's."""


class _BatchLog:
    def __init__(self, path: Path) -> None:
        self.file = LineFile(path)
        self._runs: dict[int, _Run] = {}
        """The last of each job, in the order of their ends."""
        self._lineages: dict[int, Lineage] = {}
        self.fetched: dict[int, dict[str, str]] = {}
        """For each job, the paths of the intermediate files that came home later, by their sandbox names."""

    def of(self, proc: int | None) -> tuple[list[_Run], list[Lineage]]:
        """Of one job, or of all."""
        with self.file.lock:
            for line in self.file.new_lines():
                if "procs" in line:
                    lineage = Lineage((), [Ancestor(*each) for each in line["ancestors"]], line["periods"])
                    self._lineages |= dict.fromkeys(line["procs"], lineage)
                    continue
                if "fetched" in line:
                    self.fetched[line["proc"]] = self.fetched.get(line["proc"], {}) | line["fetched"]
                    continue
                self.fetched.pop(line["proc"], None)
                last = self._runs.pop(line["proc"], None)
                outputs = written.outputs_in(line)
                if last and line["late"]:  # they were kept at a site, perhaps by an earlier attempt
                    outputs |= last.outputs
                self._runs[line["proc"]] = _Run(line["proc"], outputs, line["home"])
            if proc is None:
                return list(self._runs.values()), list(
                    {id(each): each for each in self._lineages.values()}.values()
                )
            run, own = self._runs.get(proc), self._lineages.get(proc)
            return [run] if run else [], [own] if own else []


_log_at = functools.lru_cache(maxsize=64)(_BatchLog)


class BatchLogs:
    def __init__(self, store: Store) -> None:
        self._spool = store.folder.parent / "spool"

    def has(self, cluster: int) -> bool:
        return self._path(cluster).exists()

    def begin(self, cluster: int) -> None:
        if not self.has(cluster):
            (path := self._path(cluster)).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.touch()
            sync_folders([path.parent])

    def drop(self, is_forgotten: Callable[[int], bool]) -> None:
        for path in (self._spool / FOLDER).glob(f"*{written.SUFFIX}"):
            if is_forgotten(int(path.stem)):
                path.unlink()

    def note_outputs(
        self,
        job: Job,
        placed: Mapping[Path, Path],
        pieces: Mapping[Path, Piece],
        known: Mapping[str, Written],
        changed: set[Path],
    ) -> None:
        """After a stage-out. They replace those of the job's earlier attempt.

        `known` are further outputs, which need no look. The log is added to `changed`, to be made durable
        with the outputs' folders.
        """
        is_plain = not job.text(project.ATTRIBUTE) and all(meant == got for meant, got in placed.items())
        has_kept = any(output.kept for output in known.values())
        if has_kept or not is_plain or (placed and not job.number("DAGManJobId")):
            self.begin(job.id.cluster)
        elif not self.has(job.id.cluster):
            return
        line = {"proc": job.id.proc, "late": job.attempt is None, "home": _home(job)}
        changed.add(path := self._path(job.id.cluster))
        LineFile(path).append(
            line | {"outputs": {**known, **written.as_they_are(placed, pieces)}}, sync=False
        )

    def note_fetched(self, id: JobId, paths: Mapping[str, Path]) -> None:
        """Intermediate files have come home. The logs go on referring to them as they did."""
        self.begin(id.cluster)
        fetched = {name: str(path) for name, path in paths.items()}
        LineFile(self._path(id.cluster)).append({"proc": id.proc, "fetched": fetched})

    def fetched(self, id: JobId) -> Mapping[str, str]:
        (log := _log_at(self._path(id.cluster))).of(id.proc)
        return log.fetched.get(id.proc, {})

    def note_dag(self, cluster: int, log: written.WriteLog, failed: bool) -> None:
        """At a DAG's end, all that its steps wrote counts as its own job's, less what its success frees."""
        log.update()
        self.begin(cluster)
        outputs = {meant: one for meant, one in log.latest().items() if failed or not one.kept}
        run = {"proc": 0, "late": False, "home": "", "outputs": outputs}
        periods = Lineage([0], (), [period[1:] for period in log.periods])
        LineFile(self._path(cluster)).append(run, periods._asdict())

    def add_lineages(self, cluster: int, lineages: Sequence[Lineage]) -> set[Ancestor]:
        """Returns all the ancestors of these jobs, near and far."""
        self.begin(cluster)
        LineFile(self._path(cluster)).append(*(lineage._asdict() for lineage in lineages))
        return set(self._climb(ancestor for lineage in lineages for ancestor in lineage.ancestors)[0])

    def own(self, job: Job) -> Writes:
        """What it wrote in its last run."""
        writes = Writes()
        for run in _log_at(self._path(job.id.cluster)).of(job.id.proc)[0]:
            writes.note(str(job.id), run.outputs)
        return writes

    def inherited(self, job: Job, unfinished: Container[JobId] = ()) -> Writes:
        """What all its ancestors wrote. Of two batches, the later one has the last word.

        Earlier runs of the `unfinished` are left out. Each writer's name is its batch's id.
        """
        _, own = _log_at(self._path(job.id.cluster)).of(job.id.proc)
        runs, periods = self._climb(ancestor for lineage in own for ancestor in lineage.ancestors)
        writes = Writes()
        writes.note("", {}, [*periods, *(period for lineage in own for period in lineage.periods)])
        for ancestor in sorted(runs, key=lambda ancestor: ancestor.cluster):
            for proc, outputs, home in runs[ancestor]:
                if JobId(ancestor.cluster, proc) in unfinished:
                    continue
                moved = {_home(job) + meant.removeprefix(home): each for meant, each in outputs.items()}
                writes.note(str(ancestor.cluster), moved if home else outputs)
        return writes

    def _climb(self, nearest: Iterable[Ancestor]) -> tuple[dict[Ancestor, list[_Run]], list[Period]]:
        runs, periods, waiting = dict[Ancestor, list[_Run]](), list[Period](), list(nearest)
        while waiting:
            if (ancestor := waiting.pop()) not in runs:
                runs[ancestor], lineages = _log_at(self._path(ancestor.cluster)).of(ancestor.proc)
                for lineage in lineages:
                    waiting += lineage.ancestors
                    periods += lineage.periods
        return runs, periods

    def _path(self, cluster: int) -> Path:
        return self._spool / FOLDER / f"{cluster}{written.SUFFIX}"


def _home(job: Job) -> str:
    return str(Path(job.text("Iwd")).resolve()) if job.cluster.remote_user else ""
