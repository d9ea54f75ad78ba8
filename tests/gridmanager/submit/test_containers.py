"""From the commands that name an image to the launch plan."""

import subprocess

import pytest

from classads import ClassAd
from glidein import planscript
from gridmanager.config.sites import SiteConfig
from gridmanager.jobs import matching
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.sites.routes import routed_launch

SITE = SiteConfig.read({"routes": [{"image": "/usual.sif"}]})


def job_of(describe, text):
    return Job(JobId(1, 0), Cluster(1, next(describe(f"{text}\nqueue").jobs(1))), State.IDLE, {})


@pytest.mark.parametrize(
    ("text", "image"),
    [
        ("container_image = a/x.dat", ".grid-image/x.dat"),
        ("container_image = /at/site.sif\ntransfer_container = false", "/at/site.sif"),
        ("container_image = /cvmfs/images/x", "/cvmfs/images/x"),
        (
            "container_image = oras://host/x:1\ngrid_resource = batch slurm\nuniverse = container",
            "oras://host/x:1",
        ),
        ("container_image = s3://bucket/x.sif", "x.sif"),
        ("universe = docker\ndocker_image = python:3.12", "docker://python:3.12"),
        ('+SingularityImage = "./in.txt"\ntransfer_input_files = in.txt', "./in.txt"),
        ('+ContainerImage = "/at/site.sif"', "/at/site.sif"),
    ],
)
def test_a_job_with_an_image_runs_in_that_and_only_where_it_can(describe, text, image):
    job = job_of(describe, text)
    launch = routed_launch(job, "tag", SITE, ClassAd())
    assert launch["image"] == image
    assert [item["name"] for item in launch["inputs"]][1:] == [
        name for name in (".grid-image/x.dat", "in.txt") if image.endswith(name)
    ]
    assert matching.agree(job, ClassAd({"HasSingularity": True})) and not matching.agree(job, ClassAd())


def test_an_image_at_a_url_is_an_input(describe):
    job = job_of(describe, "container_image = s3://bucket/x.sif\ntransfer_input_files = in.txt")
    assert job.text("TransferInput") == "in.txt,s3://bucket/x.sif"


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_request_for_gpus_passes_them_into_a_routes_image(describe, tmp_path, gpus):
    """The runtime is a fake, which prints its options."""
    launch = routed_launch(job_of(describe, f"request_gpus = {gpus}"), "tag", SITE, ClassAd())
    (tmp_path / "script").write_text(planscript.script(launch, "", ""))
    (tmp_path / "apptainer").write_text('#!/bin/sh\necho "$@" >options')
    (tmp_path / "apptainer").chmod(0o755)
    command = ["/bin/sh", "script", "start", tmp_path, tmp_path]
    subprocess.run(command, env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, check=True)
    options = (tmp_path / "options").read_text().split()
    assert "/usual.sif" in options and len({"--nv", "--rocm"} & set(options)) == gpus
