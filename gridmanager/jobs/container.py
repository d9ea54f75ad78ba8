"""A job's own container: where it can run, and its part of the launch plan."""

from __future__ import annotations

import os
import re

from classads import ClassAd
from classads.arguments import split_environment
from glidein import container
from glidein.plan import NODE_VARIABLE, Launch
from gridmanager.jobs.job import SNAPSHOT_TIME, Job

IMAGE = "ContainerImage"
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def obstacle(job: Job, place: ClassAd) -> str | None:
    if not job.text(IMAGE) or place.evaluate("HasSingularity") is True:
        return None
    return (
        "it needs a container, and no apptainer or singularity was found there; load one in the site's "
        "`setup`, or set HasSingularity = true in its `attributes` if the nodes have one"
    )


def sent_image(job: Job) -> str | None:
    """The path of its image, if that is a file on this computer."""
    image = job.text(IMAGE)
    return image if image and "://" not in image and job.flag("TransferContainer", True) else None


def sandbox_name(image: str) -> str:
    return f"{container.FOLDER}/{os.path.basename(image)}"


def add_to(launch: Launch, job: Job, usual: str | None) -> None:
    """`usual` is the image of the site's routes, for a job that has none. Raises ValueError."""
    sent = (item["name"] for item in launch["inputs"] if container.is_sent(item["name"]))
    launch["image"] = next(sent, None) or job.text(IMAGE) or usual
    if not launch["image"]:
        return
    if "software" in launch:
        raise ValueError(f"its `software` would be out of reach in the image {launch['image']}")
    written = split_environment(job.text("Environment"))
    ours = {NODE_VARIABLE, "PWD", "_CONDOR_SCRATCH_DIR", *launch.get("credentials", ())}
    dag = int(job.number("DAGManJobId"))
    launch["container"] = {
        "batch": str(dag) if dag else f"{job.id.cluster}.{job.number(SNAPSHOT_TIME):.0f}",
        "variables": [name for name in written if _NAME.fullmatch(name) and name not in ours],
        "entry_point": not job.flag("DockerOverrideEntrypoint", True),
    }
    if (target := job.text("ContainerTargetDir")) and not launch["directory"]:
        launch["container"]["target"] = target
