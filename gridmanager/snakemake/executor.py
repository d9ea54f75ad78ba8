"""Queues Snakemake's jobs, and tells it how they ended.

Snakemake reads the settings' annotations as objects, so they are not postponed here.
"""

import itertools
import os
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Optional

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import CommonSettings, ExecutorSettingsBase

import classads
from classads.arguments import join_arguments
from gridmanager.client import Client
from gridmanager.client.quoting import unexpanded
from gridmanager.errors import UserError
from gridmanager.executor import modules
from gridmanager.executor.context import own_software
from gridmanager.executor.tracker import without_advice
from gridmanager.jobs.events import HoldCode
from gridmanager.snakemake import node
from gridmanager.snakemake.files import Shipment, Sources, to_update
from gridmanager.submit import command_ad

RUN = "SnakemakeRun"
"""The attribute that names one run of Snakemake."""
_PREFIX, _LOG, _NONE = "grid_", "log", "none"
_REQUESTS = {
    "mem_mib": "request_memory={}",
    "disk_mib": "request_disk={}M",
    "runtime": "batch_runtime={}m",
    "gpu": "request_gpus={}",
}
_OURS = ("transfer_", "output", "error", "initialdir", "project_dir", "should_transfer", "remote_initialdir")
"""The beginnings of commands that would change how files travel."""
_MENDABLE = (HoldCode.USER, HoldCode.SUBMITTED_ON_HOLD, HoldCode.CREDENTIAL, HoldCode.OUTPUT)
"""A job that is held for one of these is waited for."""
_SHOWN = ["ClusterId", "GridState", "ExitCode", "ExitSignal", "HoldReason", "HoldReasonCode", "RemoveReason"]


def _setting(help: str, metavar: str, **more: str) -> Any:
    return field(default=None, metadata={"help": help, "metavar": metavar, **more})


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    site: Optional[str] = _setting("Keep the jobs at this site.", "NAME")  # noqa: UP045
    software: Optional[str] = _setting(  # noqa: UP045
        f"A file of packages, with Snakemake among them, or '{_NONE}' for the site's own Python. "
        "By default, jobs get the packages that are installed here.",
        "FILE",
    )
    commands: Optional[str] = _setting("Submit commands for every job.", "KEY=VALUE", nargs="+")  # noqa: UP045


common_settings = CommonSettings(
    non_local_exec=True,
    implies_no_shared_fs=True,
    job_deploy_sources=False,
    can_transfer_local_files=True,
    pass_envvar_declarations_to_cmd=False,
    auto_deploy_default_storage_provider=False,
)


class Executor(RemoteExecutor):
    def __post_init__(self) -> None:
        if self.workflow.remote_execution_settings.immediate_submit:
            raise WorkflowError("--immediate-submit cannot be used: Snakemake must stay to take the outputs")
        self.next_seconds_between_status_checks = 0.5
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        self._folder = Path(".snakemake", "grid", self._name)
        self._numbers = itertools.count(1)
        self._warned: set[tuple[str, str]] = set()
        self._client = Client(url="")  # it shares files with the manager
        self._sources: Sources | None = None

    def run_job(self, job: Any) -> None:
        """A job that is refused ends the run, as its like would be refused too."""
        try:
            sources = self._sources = self._sources or self._pack_sources()
            shipment = Shipment(job, sources, self._folder / f"{next(self._numbers)}-{min(job.rules)}")
            site = job.resources.get(f"{_PREFIX}site") or self.executor_settings.site
            for each in shipment.members:
                self.workflow.async_run(each.check_protected_output())
            shipment.pack(self._arguments(job), self.workflow.workdir_init)
            ad = self._ad(job, shipment, site, sources)
            cluster = self._client.submit_ads([ad], site)["cluster"]
        except UserError as error:
            raise WorkflowError(f"cannot queue a job of {job.name}: {error}") from None
        self.workflow.async_run(job.remove_existing_output())
        for file in shipment.to_update():  # Snakemake removes a failed job's outputs
            self.workflow.persistence.cleanup_backup(Path(file))
            self.workflow.persistence.backup_output(Path(file))
        self.logger.info(f"Job {job.jobid} is grid job {cluster}.0 (log: {shipment.folder / _LOG}).")
        self.report_job_submission(SubmittedJobInfo(job, f"{cluster}.0", {"shipment": shipment}))

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        ids = [each.external_jobid for each in active_jobs]
        found = ids and self._client.connection.persist(
            lambda: list(self._client.jobs(ids, scope="all", attributes=_SHOWN))
        )
        ads = {f"{ad['ClusterId']}.0": ad for ad in found}
        for id, info in zip(ids, active_jobs, strict=True):
            state, reason = ads[id]["GridState"], ads[id].get("HoldReason", "")
            if state == "held" and ads[id].get("HoldReasonCode") in _MENDABLE:
                if (id, reason) not in self._warned:
                    self._warned.add((id, reason))
                    self.logger.warning(f"Grid job {id} is held, and is waited for: {reason}")
                yield info
            elif state in ("completed", "failed", "held", "removed"):
                self._conclude(info, _trouble(ads[id]))
                if state == "held":
                    self._client.act("remove", [id], reason=f"Snakemake gave it up: {reason}")
            else:
                yield info

    def handle_job_success(self, job: Any) -> None:
        for each in job if job.is_group() else [job]:
            for file in to_update(each.output):
                self.workflow.persistence.cleanup_backup(Path(file))

    def handle_job_error(self, job: Any) -> None:
        for each in job if job.is_group() else [job]:
            for file in to_update(each.output):
                self.workflow.persistence.restore_output(Path(file))

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        """`shutdown` follows. This list lacks the jobs that are just being checked."""

    def shutdown(self) -> None:
        super().shutdown()
        if self._sources:
            ours = f"{RUN} == {classads.quote(self._name)}"
            self._client.act("remove", constraint=ours, reason="Snakemake was stopped")
            for info in self.active_jobs:
                info.aux["shipment"].clean()
            for name in (node.SOURCES, "node.py"):
                (self._folder / name).unlink(missing_ok=True)

    def _pack_sources(self) -> Sources:
        self._folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(node.__file__, self._folder / "node.py")
        sources = Sources(self.workflow, self._folder / node.SOURCES)
        self._has_sites = any(site["Name"] != "local" for site in self._client.sites())
        self._packages: Path | None = None
        return sources

    def _arguments(self, job: Any) -> list[str]:
        """No shell reads them. Of an option that is given twice, the later counts."""
        words = shlex.split(self.workflow.spawned_job_args_factory.general_args(common_settings))
        words += [
            "--target-jobs",
            "in-the-order",
            "--allowed-rules",
            *job.rules,
            "--attempt",
            str(job.attempt),
        ]
        if settings := self.workflow.config_settings.config_args:
            words += ["--config", *settings]
        if self.workflow.storage_settings.notemp:
            words += ["--notemp"]
        elif unneeded := list(self.dag.get_unneeded_temp_files(job)):
            words += ["--unneeded-temp-files", *unneeded]
        words += ["--snakefile", os.path.relpath(self.workflow.main_snakefile, self.workflow.workdir_init)]
        words += ["--mode", "remote", "--executor", "local", "--scheduler", "greedy"]
        words += ["--cores", str(job.threads)]
        if job.is_group():
            words += ["--local-groupid", str(job.jobid)]
        else:
            words += ["--force-use-threads", "--set-threads", f"{job.name}={job.threads}"]
        if configs := self.workflow.overwrite_configfiles:
            words += [
                "--configfiles",
                *(os.path.relpath(each, self.workflow.workdir_init) for each in configs),
            ]
        return words + ["--directory", "."] * bool(self.workflow.overwrite_workdir)

    def _ad(self, job: Any, shipment: Shipment, site: str | None, sources: Sources) -> dict[str, Any]:
        commands = [*_requests(job), *(self.executor_settings.commands or ()), *_own_commands(job)]
        names = {command.partition("=")[0].strip().lower() for command in commands}
        if refused := sorted(name for name in names if name.startswith(_OURS)):
            raise UserError(f"{refused[0]} cannot be set, as the rule's inputs and outputs say what travels")
        python, software = self._python(site, names, sources)
        if variables := self.envvars():  # `getenv` keeps them out of the ad
            os.environ.update(variables)
            commands.append(f"getenv={','.join(variables)}")
        commands += [f"software={unexpanded(software)}"] if software else []
        commands += [
            f"initialdir={shipment.folder}",
            f"transfer_input_files={node.TREE},{node.ORDER},../{node.SOURCES},../node.py",
            f"transfer_output_files={node.RESULTS}",
            f"output={_LOG}",
            f"error={_LOG}",
        ]
        ad = command_ad(["/bin/sh"], commands)
        before = self.workflow.remote_execution_settings.precommand or ":"
        script = f'mkdir -p {node.RESULTS} && top=$PWD && {before} && cd "$top" && exec "$0" node.py'
        ad |= {"Arguments": join_arguments(["-c", script, python]), RUN: self._name, "PauseAfterFailures": 0}
        return {"JobBatchName": job.name} | ad

    def _python(self, site: str | None, commands: set[str], sources: Sources) -> tuple[str, str | None]:
        """The program, and the file of packages that gives it."""
        given = self.executor_settings.software
        if commands & {"software", "container_image", "docker_image"}:
            return "python3", None
        if given and given != _NONE:
            return "python3", os.path.abspath(given)
        if "modules" in commands and given:
            return "python3", None
        if site == "local" or not self._has_sites:
            return sys.executable, None
        if given:
            return "$$(Python)", None
        if not self._packages:
            imported = {"snakemake", *modules.imported_by(sources.whole)}
            self._packages = own_software(self._client.home.state / "tasks", imported)
        return "python3", str(self._packages)

    def _conclude(self, info: Any, trouble: str) -> None:
        shipment: Shipment = info.aux["shipment"]
        try:
            shipment.install(succeeded=not trouble)
            for each in [] if trouble else shipment.members:
                self.dag.handle_protected(each)
        except (OSError, UserError) as error:
            trouble = f"has outputs in {shipment.folder} that cannot be put in place: {error}"
        else:
            shipment.clean()
        if trouble:
            message = f"Grid job {info.external_jobid} {trouble.rstrip('.')}. "
            self.report_job_error(info, message, aux_logs=[str(shipment.folder / _LOG)])
        else:
            self.report_job_success(info)


def _requests(job: Any) -> Iterator[str]:
    yield f"request_cpus={job.threads}"
    for name, command in _REQUESTS.items():
        if isinstance(amount := job.resources.get(name), int | float) and amount > 0:
            yield command.format(amount)


def _own_commands(job: Any) -> Iterator[str]:
    for name, value in job.resources.items():
        if name.startswith(_PREFIX) and name != f"{_PREFIX}site":
            yield f"{name.removeprefix(_PREFIX)}={unexpanded(value)}"


def _trouble(ad: dict[str, Any]) -> str:
    """Empty if it succeeded."""
    if (state := ad["GridState"]) == "failed":
        return (
            f"ended with signal {ad['ExitSignal']}" if "ExitSignal" in ad else f"exited {ad.get('ExitCode')}"
        )
    reason = ad.get("HoldReason" if state == "held" else "RemoveReason", "")
    return "" if state == "completed" else f"was {state}: {without_advice(reason)}"
