"""The commands and attributes that name a job's container."""

from __future__ import annotations

import re

from glidein.container import RUNSCRIPT, is_pulled
from gridmanager.attributes import Universe
from gridmanager.client.paths import sandbox_name, split_list
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.locations import Location, absolute, is_url

from . import values
from .job import Ad, JobCommands

ATTRIBUTES = ("my.containerimage", "my.singularityimage", "my.apptainerimage", "my.dockerimage")
"""Other pools' ways to name an image. It is then never sent, unless `transfer_input_files` does that."""
_DOCKER = ("docker_image", "my.dockerimage")
_DOCKER_NAME = re.compile(r"[\w$][^\s]*")


def container(job: JobCommands) -> Ad:
    key, image = _named(job)
    if not image:
        for name in ("container_target_dir", "universe"):
            needs_one = job[name] and (
                name != "universe" or job.text(name).lower() in values.CONTAINER_UNIVERSES
            )
            if needs_one and not job.is_partial:
                raise job.error(
                    name, "there is no image; add 'container_image = FILE' or 'docker_image = NAME'"
                )
        return _options(job, key)
    if job["universe"] in (*Universe.BESIDE_THE_MANAGER, Universe.DATA):
        raise job.error(key, "a job of this universe runs in no container; remove its 'universe'")
    if job.has("software") and job.text("software"):
        raise job.error(key, "'software' is given too; install that in the image, and keep one of them")
    try:
        return _placed(job, key, image) | _options(job, key)
    except Invalid as error:
        raise job.error(key, error) from None


def own_program(job: JobCommands) -> Ad:
    """For a job with no `executable`: its image's program, if it has an image."""
    return {"Cmd": RUNSCRIPT, "TransferExecutable": False} if _named(job)[1] else {}


def _named(job: JobCommands) -> tuple[str, str]:
    """The command or attribute that names its image, and that image."""
    given = {key: job[key] for key in ("container_image", "docker_image")}
    for key in (key for key in ATTRIBUTES if job.has(key) and job.text(key).lower() not in ("", "undefined")):
        if not isinstance(value := values.constant(job.text(key)), str):
            raise job.error(
                key, "the value must be text in double quotes; or use the command 'container_image'"
            )
        given[key] = value
    given = {key: image for key, image in given.items() if image}
    if len(set(given.values())) > 1:
        first, second, *_ = given
        raise job.error(second, f"'{job.definition(first).name}' names another image; keep one of them")
    return next(iter(given.items()), ("", ""))


def _placed(job: JobCommands, key: str, image: str) -> Ad:
    """Its attributes for where the image is: in a registry, at a URL, at the site, or here."""
    elsewhere: Ad = {"ContainerImage": image, "TransferContainer": False}
    if key in _DOCKER:
        if not _DOCKER_NAME.fullmatch(name := image.removeprefix("docker://")) or is_url(name):
            raise Invalid(
                f"{shown(image)} is not a name such as python:3.12; for a file, use 'container_image'"
            )
        return elsewhere | {"ContainerImage": f"docker://{name}"}
    if is_pulled(image):
        return elsewhere
    inputs = split_list(job["transfer_input_files"] or "")
    if is_url(image):  # which no runtime can read, so it comes as an input
        if job.is_partial or not (name := Location.parse(image).name):
            raise Invalid("list the file's URL in transfer_input_files, and give only its name here")
        return elsewhere | {
            "ContainerImage": name,
            "TransferInput": ",".join(dict.fromkeys([*inputs, image])),
        }
    if (is_sent := job["transfer_container"]) is None:
        is_input = image.removeprefix("./") in (sandbox_name(path, False) for path in inputs if is_url(path))
        is_there = image.startswith(("/cvmfs/", "~/")) or job["should_transfer_files"] == "NO"
        is_sent = key == "container_image" and not (is_there or is_input)
    return (
        {"ContainerImage": absolute(job.directory, image), "TransferContainer": True}
        if is_sent
        else elsewhere
    )


def _options(job: JobCommands, key: str) -> Ad:
    ad: Ad = {}
    if target := job["container_target_dir"]:
        if not re.fullmatch(r"/[^:,]+", target):
            raise job.error("container_target_dir", "give an absolute path with no ':' or ',', such as /srv")
        if job["remote_initialdir"]:
            raise job.error(
                "container_target_dir", "the job works in its 'remote_initialdir'; keep one of them"
            )
        ad["ContainerTargetDir"] = target.rstrip("/")
    if key in _DOCKER and (job["executable"] or job["shell"]):
        ad["DockerOverrideEntrypoint"] = bool(job["docker_override_entrypoint"])
    return ad
