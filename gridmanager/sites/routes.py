"""The launch of a job at one site: its ad, rewritten by the site's defaults and routes."""

from __future__ import annotations

import contextlib
import os
import shlex
from typing import Any

import classads
from glidein import attach, terminal
from glidein.plan import Launch
from gridmanager.attributes import INTERACTIVE, IO_PROXY, MODULES
from gridmanager.config.hooks import hook
from gridmanager.config.sites import Route, SiteConfig
from gridmanager.jobs import bound, container, interactive, intermediates, kept, keywords, reuse, software
from gridmanager.jobs.chirp import reserved_names
from gridmanager.jobs.job import LOCAL, Attributes, Job
from gridmanager.jobs.launch import launch_for, private_names
from gridmanager.jobs.project import ProjectLayout
from gridmanager.jobs.script import adapt, script_of


def routed_launch(job: Job, tag: str, config: SiteConfig, site: classads.ClassAd) -> Launch:
    """The queue's ad does not change."""
    job, _, applied = _follow(job, config, site)
    if job.attempt and job.attempt.routing:
        job = job.overlaid(job.attempt.routing["changes"])
    launch = launch_for(job, tag)
    software.add_to(launch, job)
    request = launch["request"]
    names = config.names
    request["queue"] = ",".join(names.queues(request["queue"] or "")) or config.queue
    request["project"] = names.project.get(request["project"], request["project"]) or config.project
    launch["name"] = job.text("JobBatchName") or os.path.basename(job.text("Cmd"))
    setup = [route.setup for route in applied if route.setup]
    if modules := list(filter(None, map(names.renamed, job.text(MODULES).split()))):
        setup.append(f"module load {shlex.join(modules)}")
    is_batch_job = not (job.parked or config.gateway or "Glidein" in site)
    if script := script_of(job):
        adapt(launch, job, script, is_batch_job and site.evaluate("BatchSystem"), names)
        if script.modules and not config.host:  # this computer's startd has had no login
            setup.append(":")
    request["options"] = [*(option for route in applied for option in route.options), *request["options"]]
    launch["setup"] = "\n".join(setup) or None
    if not job.id.is_glidein:  # the rest is for the jobs that a glide-in runs, and not for itself
        if _can_keep(job, launch, config):
            if staying := intermediates.names(job):
                launch["intermediates"] = staying
            if leaving := bound.names(job):
                launch["bound"] = leaving
        if launch["outputs"] is None and "intermediates" not in launch and kept.has_budget(job):
            launch["budget"] = (max(config.output_size, 1), config.output_files)
        container.add_to(launch, job, next((route.image for route in reversed(applied) if route.image), None))
        if ProjectLayout.of(job) or container.sent_image(job):
            launch["sharing"] = {"above": config.share_above, "private": private_names(job)}
        if is_batch_job and site.evaluate("HasBacklog") is True:
            reuse.add_to(launch, job, _default_runtime(request["queue"], site))
        if job.flag(IO_PROXY):
            launch["chirp"] = reserved_names(job)
        if config.wrapper:
            launch["wrapper"] = config.wrapper
        if keyword := keywords.of(job.ad):
            launch["hooked"] = job.attributes()
            if keyword in config.hooks:  # an invited computer has its own
                launch["hooks"] = config.hooks[keyword]
    if job.flag(INTERACTIVE):
        command = interactive.waiting_command(terminal.ALIVE, terminal.FINISHED, terminal.PATIENCE_SECONDS)
        return attach.with_command(launch, command)
    return launch


def fetch_options(job: Job, config: SiteConfig) -> Any:
    """The fields of a `Fetch` that say what is to stay at the site."""
    if config.gateway or job.text("AssignedSite") == LOCAL:
        return {}
    with contextlib.suppress(ValueError):  # which the stage-out reports
        if staying := bound.names(job):
            return {"store": config.store_budget, "bound": staying}
    return {"store": config.store_budget}


def routing_for(job: Job, name: str, config: SiteConfig, site: classads.ClassAd) -> Attributes | None:
    """For `Attempt.routing`."""
    if job.id.is_glidein or not any(route.translate or route.finalize for route in config.routes):
        return None
    try:
        _, changes, applied = _follow(job, config, site)
    except ValueError:  # which its launch reports
        return None
    translate = [
        [
            {"Name": route.name or name, "Site": name},
            hook("TRANSLATE_JOB hook", route.translate, route.timeout),
        ]
        for route in applied
        if route.translate
    ]
    finalize = [
        hook("JOB_FINALIZE hook", route.finalize, route.timeout) for route in applied if route.finalize
    ]
    return (
        {"translate": translate, "finalize": finalize, "changes": changes} if translate or finalize else None
    )


def value_for(
    setter: str,
    name: str,
    expression: classads.Expr,
    job: classads.ClassAd,
    site: classads.ClassAd | None = None,
) -> Any:
    value = expression.evaluate(job, site)
    if value is classads.ERROR or (value is classads.UNDEFINED and str(expression) != "undefined"):
        raise ValueError(
            f"{setter} in config.toml sets {name} to {expression}, which has no value for this job; "
            f"text needs quotes of its own, as in {name} = '\"text\"'"
        )
    return classads.to_json(value)


def _default_runtime(queues: str | None, site: classads.ClassAd) -> int:
    """The least time that a job which asks for none may get in these queues. 0 if that is not known."""
    listed: Any = site.evaluate("QueueLimits")
    limits = listed if isinstance(listed, list) else ()
    known = {each.evaluate("Name"): each.evaluate("DefaultRuntime") for each in limits}
    seconds = (known.get(name) for name in (queues or str(site.evaluate("DefaultQueue"))).split(","))
    return min(each if isinstance(each, int) else 0 for each in seconds)


def _can_keep(job: Job, launch: Launch, config: SiteConfig) -> bool:
    """Whether its sandbox lies in a site's folder, from which its user's later jobs can take files."""
    if job.attempt is None or job.attempt.in_pool or job.attempt.place.site == LOCAL:
        return False
    return not (config.gateway or launch["directory"] or job.cluster.remote_user)


def _follow(job: Job, config: SiteConfig, site: classads.ClassAd) -> tuple[Job, Attributes, list[Route]]:
    """Each route that applies sees the job as the ones before it left it."""
    changes: dict[str, Any] = {}
    applied = []
    for route in config.routes:
        if route.when is None or route.when.holds(job.ad, site):
            values = {
                name: value_for("a route", name, given, job.ad, site) for name, given in route.set.items()
            }
            job, changes = job.overlaid(values), changes | values
            applied.append(route)
    return job, changes, applied
