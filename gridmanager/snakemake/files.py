"""What goes to a job's sandbox, and how its products take their places at home."""

from __future__ import annotations

import json
import os
import shutil
import tarfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from pathspec import GitIgnoreSpec
from snakemake.checkpoints import Checkpoint
from snakemake.io import get_flag_value, is_flagged

from gahp.exclusions import IGNORE_FILE, IgnoreRules
from gahp.projects import Project
from gridmanager.errors import UserError
from gridmanager.snakemake import node
from gridmanager.snakemake.node import plain

LARGEST_SOURCE, ALL_SOURCES = 1 << 20, 16 << 20
_CODE = frozenset({".smk", ".py", ".r", ".rmd", ".jl", ".rs", ".sh", ".ipynb", ".yaml", ".yml", ".json"})
_NOT_SENT = "/not sent: make it an input of the rule"
_OWN_STATE = IgnoreRules((("", GitIgnoreSpec.from_lines([".snakemake/"])),))


class Sources:
    """What Snakemake needs to read the workflow: its folders' small files, and the names of the others."""

    def __init__(self, workflow: Any, archive: Path) -> None:
        self.workdir = Path.cwd()
        self.folders = {self.workdir, _absolute(workflow.main_snakefile).parent}
        named = [each.get_path_or_uri(secret_free=True) for each in workflow.included]
        named += [*workflow.overwrite_configfiles, *workflow.configfiles]
        named += [Path(workflow.workdir_init, each) for each in workflow.configfiles]
        named += [
            get_flag_value(file, "sourcecache_entry") for job in workflow.dag.jobs for file in job.input
        ]
        self.whole = {_absolute(path) for path in named if path and os.path.isfile(path)}
        products = {_absolute(file) for job in workflow.dag.jobs for file in plain(job.products())}
        found = {path: size for path, size in self._found() if products.isdisjoint([path, *path.parents])}
        room = ALL_SOURCES
        for path in sorted(found, key=lambda path: (path.suffix.lower() not in _CODE, len(path.parts), path)):
            if (size := found[path]) is not None and size <= min(room, LARGEST_SOURCE):
                self.whole.add(path)
                room -= size
        with tarfile.open(archive, "w", dereference=True) as tar:
            for path in sorted(self.whole | found.keys()):
                if path in self.whole:
                    tar.add(path)
                else:
                    tar.addfile(_name_only(path, is_folder=found[path] is None))

    def holds(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self.folders))

    def _found(self) -> Iterator[tuple[Path, int | None]]:
        for folder in (each for each in self.folders if self.folders.isdisjoint(each.parents)):
            try:
                members = Project(str(folder), _OWN_STATE, limits_size=False).members
            except OSError as error:
                mend = f"name what the workflow need not see in {IGNORE_FILE}, or give it a folder of its own"
                raise UserError(f"cannot send {error.filename}: {error.strerror}; {mend}") from None
            yield from ((Path(f"{folder}{member.name}"), member.size) for member in members)


def to_update(files: Any) -> list[Any]:
    return [file for file in plain(files) if is_flagged(file, "update")]


def _name_only(path: Path, is_folder: bool) -> tarfile.TarInfo:
    """A link that leads nowhere is listed, as by `glob_wildcards`, but cannot be taken for an empty file."""
    member = tarfile.TarInfo(str(path).lstrip("/"))
    member.type, member.mode = tarfile.DIRTYPE if is_folder else tarfile.SYMTYPE, 0o755
    member.linkname = "" if is_folder else _NOT_SENT
    return member


class Shipment:
    """The files of one job or group, which pass through a folder of their own."""

    def __init__(self, job: Any, sources: Sources, folder: Path) -> None:
        self.folder, self._sources = folder, sources
        self.members = list(job) if job.is_group() else [job]
        """Each comes after those whose outputs it takes."""
        self._targets = [(rule, dict(wildcards)) for rule, wildcards in job.get_target_spec()]
        self._products = [file for each in self.members for file in plain(each.products())]
        for file in self._products:
            if os.path.isabs(file) and not sources.holds(_absolute(file)):
                raise UserError(
                    f"{file} is an absolute path, which would be the site's; "
                    "make it relative, or give its rule `localrule: True`"
                )

    def to_update(self) -> list[Any]:
        return list(filter(os.path.exists, to_update(self._products)))

    def pack(self, arguments: list[str], start: str) -> None:
        """The inputs are links here, which a snapshot follows. So no name needs quoting."""
        products = [_absolute(file) for file in self._products]
        inputs = [file for each in self.members for file in plain(each.input)]
        made = set(self.members[0].dag.workflow.checkpoints.created_output)
        checkpoints = {*_consulted(self.members), *made.intersection(inputs)}
        given = (file for file in [*inputs, *checkpoints] if _absolute(file) not in products)
        wanted = {
            _absolute(file)
            for file in [*given, *self.to_update()]
            if os.path.exists(file) and (not os.path.isabs(file) or self._sources.holds(_absolute(file)))
        }
        sent = sorted(path for path in wanted if wanted.isdisjoint(path.parents))
        (tree := self.folder / node.TREE).mkdir(parents=True)
        for path in sent:
            (link := Path(f"{tree}{path}")).parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path)
        order = node.Order(
            arguments=arguments,
            targets=self._targets,
            start=start,
            workdir=str(self._sources.workdir),
            inputs=[_texts(map(_absolute, plain(each.input))) for each in self.members],
            sent=_texts(sent),
            checkpoints=_texts(checkpoints),
            products=_texts(products),
        )
        (self.folder / node.ORDER).write_text(json.dumps(order))

    def install(self, succeeded: bool) -> None:
        """Only what the rule declares is taken. It gets this computer's time, as a site's may differ."""
        arrived = [self.folder / node.RESULTS, *self.folder.glob(f"unfinished/*/{node.RESULTS}")]
        for number, file in enumerate(self._products):
            source = next((path for each in arrived if (path := each / str(number)).exists()), None)
            if source is None or (is_flagged(file, "update") and not succeeded):
                continue
            if any(path.is_symlink() for path in [source.parent, source, *source.rglob("*")]):
                raise UserError(f"the site sent a link for {file}")
            if os.path.isdir(file) and not os.path.islink(file) and source.is_dir():
                shutil.rmtree(file)
            elif os.path.lexists(file):
                os.unlink(file)
            os.makedirs(os.path.dirname(file) or ".", exist_ok=True)
            shutil.move(source, file)
            file.touch()

    def clean(self) -> None:
        for name in (node.TREE, node.RESULTS, "unfinished"):
            shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / node.ORDER).unlink(missing_ok=True)


def _consulted(jobs: Iterable[Any]) -> list[Any]:
    """The outputs of the checkpoints that these jobs' functions ask for, which need not be inputs."""
    outputs, get = list[Any](), Checkpoint.get

    def noting(checkpoint: Any, **wildcards: Any) -> Any:
        outputs.extend(plain((found := get(checkpoint, **wildcards)).output))
        return found

    with mock.patch.object(Checkpoint, "get", noting):
        for job in (each for each in jobs if each.dag.workflow.checkpoints.created_output):
            group = job.dag.get_job_group(job)
            job.rule.expand_input(job.wildcards_dict, groupid=group and group.jobid)
            job.rule.expand_params(job.wildcards_dict, job.input, job.output, job)
    return outputs


def _absolute(path: Any) -> Path:
    return Path(os.path.abspath(path))


def _texts(paths: Iterable[Any]) -> list[str]:
    return list(map(str, paths))
