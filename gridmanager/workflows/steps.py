"""The jobs that carry out a node's steps. All of this reads or writes files, so it belongs in a thread.

A script is an ordinary job of the local universe. So it outlives the manager, and runs only once.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
import re
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import classads
from classads.arguments import join_arguments, join_environment
from gridmanager.attributes import DEFAULTS, DESCRIPTION, ENVIRONMENT_FILE, Universe
from gridmanager.client.quoting import unmatched
from gridmanager.errors import UserError
from gridmanager.jobs.job import SNAPSHOT_TIME, Job
from gridmanager.jobs.launch import works_in_place
from gridmanager.sandbox import protected, written
from gridmanager.sandbox.destinations import POST_SCRIPT
from gridmanager.sandbox.fileclock import FileClock
from gridmanager.sandbox.streams import StoredStream
from gridmanager.submit import Description, values
from gridmanager.submit.sources import Sources, split_lines
from gridmanager.workflows import jobrules
from gridmanager.workflows.graph import DagNode, Inline, NodeKind, Script
from gridmanager.workflows.intermediates import Legacy
from gridmanager.workflows.plan import DagPlan, DagRequest
from gridmanager.workflows.progress import DagProgress, NodeState
from gridmanager.workflows.rescue import replace_file

Ad = dict[str, Any]

SCRIPT_PRIORITY = 1 << 30
"""Scripts are short and hold up whole branches, so they go ahead of other jobs of their universe."""
TAIL_BYTES, TAIL_LINES = 2000, 10
_FEW_PARENTS = 200
"""More are listed only for a node that asks, or one PARENT line could cost parents times children."""
_ASKS_FOR_PARENTS = re.compile("DAG_PARENT_NAMES|DAGParentNodeNames|include", re.IGNORECASE)
_USES_RETRY = re.compile(r"\bRETRY\b", re.IGNORECASE)
_TOO_EARLY = re.compile(r"\b(DAG_STATUS|FAILED_COUNT)\b|^\s*dependency\b|--dependency", re.IGNORECASE)
_UNCHANGING = ("variable", "template", "script", "program", "folder", "behind", "spellings")
"""The kinds of a description's sources that no node is expected to write."""
_QUEUE = re.compile(r"^\s*queue\b", re.IGNORECASE | re.MULTILINE)


class Steps:
    def __init__(self, id: int, plan: DagPlan, progress: DagProgress, spool: Path) -> None:
        self.folder = spool / "dags" / str(id)
        self.log = written.WriteLog(written.dag_log(spool, id))
        self.is_site_bound = False
        """Its jobs may go to a site that keeps a backlog, and so carry the DAG's rules for them."""
        self.legacy = Legacy(self.log, plan.request.path)
        self._id = id
        self._request = plan.request
        self._dag = plan.dag
        self._progress = progress
        self._environment = {**plan.request.environment, **plan.dag.environment}
        self._environment_file = self.folder / "environment"
        self._own_files = spool / "dags" / str([*plan.request.outer, id][0]) / protected.NAME

    def write_files(self) -> None:
        """Write the files that the DAG's jobs name in their ads."""
        for folder in (self.folder, self._own_files.parent):  # a sub-DAG may be retried on its own
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        plain = {name: value for name, value in self._environment.items() if values.is_text(name + value)}
        replace_file(self._environment_file, join_environment(plain))
        self._protect()

    def _protect(self) -> None:
        """List the DAG's own files. One that is not there yet is for a node to make."""
        dag = self._dag
        names = set(dag.texts)
        for node in dag.nodes:
            if isinstance(node.description, str):
                names.add(os.path.join(node.directory, node.description))
            for script in filter(None, (node.pre, node.post, node.hold)):
                names.add(os.path.join(node.directory, script.words[0]))
        protected.add(self._own_files, (os.path.join(dag.directory, name) for name in names))

    def jobs(
        self, node: DagNode, cluster: int, locate: Callable[[str], str], parents: Sequence[int] | None = None
    ) -> tuple[list[Ad], list[str]]:
        """The node's ads, as `Description.jobs` gives them, and the warnings about its description.

        With the clusters of its `parents`, they are for a node whose turn has not come.
        """
        is_early = parents is not None
        sources = Sources(self._directory(node), self._environment, locate=locate, runs_commands=not is_early)
        waits = (
            {"dependency": ":".join(["afterok", *map(str, parents)]), "dependency_failure": "remove"}
            if parents
            else {}
        )
        description = self._surrounded(node, sources, waits)
        ads = list(description.jobs(cluster))
        if is_early:
            _check_early(node, self._description(node, sources), sources)
            ads[0]["DAGWentAhead"] = True
        if self.is_site_bound and not ads[1:]:
            done, own = self._progress[node].retries, dict(ads[0])

            def tries(retry: int) -> list[Ad]:
                uses_retry = retry != done and any(map(_USES_RETRY.search, _texts(node, description)))
                again = self._surrounded(node, sources, waits, retry).jobs(cluster) if uses_retry else [own]
                return [ad | {"DAGWentAhead": True} if is_early else ad for ad in again]

            ads[0] |= jobrules.left_to_its_job(self._id, node, self._progress, tries)
        ads[0] |= self.marks(node) | {"DAGManNodeRetry": self._progress[node].retries}
        if (names := _parent_names(node, description)) is not None:
            ads[0]["DAGParentNodeNames"] = classads.to_json(names)
        lists = {protected.ATTRIBUTE: self._own_files, written.ATTRIBUTE: self.log.path}
        ads[0] |= {name: classads.to_json(str(path)) for name, path in lists.items()}
        if node.post:
            ads[0][POST_SCRIPT] = True
        ads[0][DESCRIPTION] = description.record()
        if isinstance(node.description, Inline):
            ads[0]["JobSubmitFile"] = classads.to_json(os.path.join(self._dag.directory, node.place.source))
        return ads, description.warnings

    def preview(self, node: DagNode, locate: Callable[[str], str]) -> Iterator[Ad]:
        """Its ads as far as they can be known ahead: with no check of their files, and no command run."""
        sources = Sources(self._directory(node), self._environment, False, locate, runs_commands=False)
        return self._surrounded(node, sources).jobs(0)

    def has_single_jobs(self, locate: Callable[[str], str]) -> bool:
        """Whether each node is known to have only one job, so that a limit on nodes is one on jobs."""
        try:
            nodes = (node for node in self._dag.nodes if node.ordinary and not node.noop)
            return all(
                node.kind is not NodeKind.SUBDAG
                and len(list(itertools.islice(self.preview(node, locate), 2))) == 1
                for node in nodes
            )
        except (UserError, OSError):
            return False

    def _surrounded(
        self, node: DagNode, sources: Sources, more: Mapping[str, object] = {}, retry: int | None = None
    ) -> Description:
        """Its description, with the macros that the DAG gives it."""
        description, variables = self._description(node, sources), {v.name.lower(): v for v in node.variables}
        before = {
            "JOB": node.name,
            "RETRY": self._progress[node].retries if retry is None else retry,
            "DAGManJobId": self._id,
            "DAG_STATUS": int(self._progress.status),
            "FAILED_COUNT": self._progress.counts[NodeState.FAILED],
        }
        if (parents := _parent_names(node, description)) is not None:
            before["DAG_PARENT_NAMES"] = parents
        before |= {"priority": priority} if (priority := self._priority(node)) else {}
        before |= {"universe": "data"} if node.kind is NodeKind.DATA else {}
        after = dict(more)
        for name, value, append in variables.values():
            late = self._dag.settings.append_variables if append is None else append
            (after if late else before)[name] = value
        description.surround(before, after, node.place)
        description.given = {key.lstrip("+").removeprefix("my."): one.value for key, one in variables.items()}
        return description

    def subdag(self, node: DagNode) -> DagRequest:
        assert isinstance(node.description, str)
        inherited = {name: v for name, v in self._request.settings.items() if name == "always_run_post"}
        return dataclasses.replace(
            self._request,
            file=node.description,
            directory=self._directory(node),
            environment=self._environment,
            name=None,
            settings=inherited | ({"priority": priority} if (priority := self._priority(node)) else {}),
            force=self._request.force and self._progress[node].cluster == 0,
            rescue=None,
            outer=(*self._request.outer, self._id),
        )

    def script(self, node: DagNode, script: Script, kind: str, cluster: int) -> Ad:
        macros = self._macros(node)
        arguments = [str(macros.get(word.upper(), word)) for word in script.words[1:]]
        ad = {
            "JobUniverse": Universe.LOCAL,
            "Cmd": unmatched(script.words[0]),
            "TransferExecutable": False,
            "Arguments": unmatched(join_arguments(arguments)),
            ENVIRONMENT_FILE: str(self._environment_file),
            "Iwd": self._directory(node),
            "Out": f"{self.folder}/{cluster}.out" if script.debug else os.devnull,
            "Err": f"{self.folder}/{cluster}.err",
            "JobPrio": SCRIPT_PRIORITY,
            "DAGScript": kind,
        }
        return DEFAULTS | {k: classads.to_json(v) for k, v in ad.items()} | self.marks(node)

    def marks(self, node: DagNode) -> Ad:
        marks = {"DAGManJobId": self._id, "DAGNodeName": classads.to_json(node.name)}
        return marks if self._request.umask is None else marks | {"GridUmask": self._request.umask}

    def add_to_debug_file(self, node: DagNode, script: Script, kind: str, cluster: int, code: int) -> None:
        assert script.debug
        file, streams = script.debug
        banner = f"*** Node={node.name} Type={kind} Status={code} Completion={int(time.time())} "
        with open(os.path.join(self._directory(node), file), "ab") as debug:
            debug.write(f"{banner}Cmd={shlex.quote(' '.join(script.words))}\n".encode())
            for stream in ("out", "err"):
                path = self.folder / f"{cluster}.{stream}"
                if streams in ("ALL", f"STD{stream.upper()}") and path.exists():
                    with path.open("rb") as written:
                        debug.writelines(iter(lambda: written.read(1 << 20), b""))

    def note_end(self, node: DagNode, job: Job) -> None:
        """Log what a step that `writes_directly` may have written. `job` is the first of the step."""
        if "DAGFile" in job.ad:
            self.log.add_all(
                node.name, written.WriteLog(written.dag_log(self.folder.parent.parent, job.id.cluster))
            )
        else:
            clock, start = FileClock.of(self._dag.directory), job.number(SNAPSHOT_TIME, job.number("QDate"))
            self.log.add(node.name, {}, (start + clock.ahead - clock.tick, time.time() + clock.ahead))

    def forget_script(self, cluster: int) -> None:
        for stream in ("out", "err"):
            (self.folder / f"{cluster}.{stream}").unlink(missing_ok=True)

    def _description(self, node: DagNode, sources: Sources) -> Description:
        if isinstance(given := node.description, Inline):
            text = given.text if _QUEUE.search(given.text) else f"{given.text}\nqueue"
            description = Description(split_lines(text), given.place.source, (), sources)
            description.first_line = given.place.line + 1
            return description
        if not os.path.isfile(sources.path(given)):
            raise UserError(
                f"there is no submit file {os.path.normpath(os.path.join(sources.directory, given))}"
            )
        return Description.from_file("./-" if given == "-" else given, (), sources)

    def _directory(self, node: DagNode) -> str:
        return str(Path(self._dag.directory, node.directory))

    def _priority(self, node: DagNode) -> int:
        return node.priority + self._dag.settings.priority

    def _macros(self, node: DagNode) -> dict[str, object]:
        record, counts = self._progress[node], self._progress.counts
        codes = record.exit_codes or []
        tally = sorted(Counter(code for code in codes if code is not None).items())
        return {
            **dict.fromkeys(("$NODE", "$JOB"), node.name),
            "$RETRY": record.retries,
            "$MAX_RETRIES": node.retries,
            "$DAGID": self._id,
            "$DAG_STATUS": int(self._progress.status),
            "$NODE_COUNT": counts.total(),
            "$QUEUED_COUNT": counts[NodeState.SUBMITTED],
            "$DONE_COUNT": counts[NodeState.DONE],
            "$FAILED_COUNT": counts[NodeState.FAILED],
            "$FUTILE_COUNT": counts[NodeState.FUTILE],
            "$JOBID": f"{record.cluster}.{len(codes) - 1}" if codes else "-1.-1",
            "$CLUSTERID": record.cluster if codes else -1,
            "$JOB_COUNT": len(codes),
            "$JOB_ABORT_COUNT": codes.count(None),
            "$SUCCESS": not record.job_result,
            "$RETURN": record.job_result,
            "$PRE_SCRIPT_RETURN": record.pre_result,
            "$EXIT_CODES": ",".join(str(code) for code, _ in tally),
            "$EXIT_CODE_COUNTS": ",".join(f"{code}:{count}" for code, count in tally),
            "$EXIT_CODE_LIST": ",".join("" if code is None else str(code) for code in codes),
        }


def tail(source: str | StoredStream) -> str:
    """The last few lines of a file, or nothing if there is none to read."""
    stream = StoredStream(Path(source)) if isinstance(source, str) else source
    if not os.path.isfile(stream.path):
        return ""
    try:
        return "\n".join(stream.read(-TAIL_BYTES).decode(errors="replace").splitlines()[-TAIL_LINES:])
    except OSError:
        return ""


def _texts(node: DagNode, description: Description) -> Iterator[str]:
    return itertools.chain(description.lines(), (variable.value for variable in node.variables))


def _check_early(node: DagNode, description: Description, sources: Sources) -> None:
    """Raises UserError if its jobs might be other ones at its turn. No node can replace a submit file."""
    read = (key for key in sources.seen if key.partition(" ")[0] not in _UNCHANGING)
    if any(key != f"file {node.description}" for key in read) or any(
        map(_TOO_EARLY.search, _texts(node, description))
    ):
        raise UserError("their submit files read what may yet change")


def _parent_names(node: DagNode, description: Description) -> str | None:
    """The names of the node's parents; or None if they are many, and its jobs have no use for them."""
    many = next(itertools.islice(node.parents(), _FEW_PARENTS, None), None)
    if many and not any(map(_ASKS_FOR_PARENTS.search, _texts(node, description))):
        return None
    return ",".join(dict.fromkeys(parent.name for parent in node.parents()))


def writes_directly(job: Job) -> bool:
    """Whether it may write at home other than by a stage-out."""
    return "DAGFile" in job.ad or works_in_place(job)
