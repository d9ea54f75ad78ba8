"""A job's own image under real Apptainer on real Slurm. The registry is ours, and no GPU is real."""

import subprocess

import pytest

from tests.e2e.terminal import Terminal
from tests.folders import matching
from tests.researcher import Researcher, until
from tests.testbeds.containers import APPTAINER, Registry, make_root
from tests.testbeds.machine import make_folder, write_file

pytestmark = pytest.mark.testbed
TOOLS = APPTAINER.parent
OPTIONS = "APPTAINER_USERNS=1 APPTAINER_NO_HTTPS=1 APPTAINER_UNSQUASH=1"
"""Images are unpacked rather than mounted, since the account that runs jobs may have no FUSE."""


class Site:
    def __init__(self, grid, slurm, route):
        self.grid, self.is_batch = grid, route == "batch job"
        self.shared = make_folder(slurm.sshd.workdir / f"{grid.root.name}-shared")
        self.root = make_root(self.shared / "root")
        write_file(make_folder(self.shared / "bin") / "nvidia-smi", "#!/bin/sh\necho the driver\n", 0o755)
        self.workdir = grid.add_site("north", slurm)
        self.setup = f"export PATH={TOOLS}:{self.shared}/bin:$PATH {OPTIONS}"

    def submit(self, commands, count=1):
        text = f"output = out.$(Cluster).$(Process)\nerror = err\n{commands}\nqueue {count}"
        return self.grid.json("submit", self.grid.write("job.sub", text), "--site", "north")["cluster"]

    def ending(self, cluster, process=0):
        """Its output, or the reason for its hold."""
        ad = self.grid.await_state(f"{cluster}.{process}", "completed", "failed", "held")
        if ad["GridState"] == "held":
            return ad["HoldReason"]
        assert ("GridJobId" in ad) == self.is_batch, "it took another route"
        return self.grid.read(f"out.{cluster}.{process}")


@pytest.fixture(scope="module", params=["batch job", "glide-in"])
def site(request, slurm):
    with Researcher() as grid:
        site = Site(grid, slurm, request.param)
        waiting = site.submit(f'+SingularityImage = "{site.root}"\nshell = cat /mark\nhold = true')
        if site.is_batch:  # it must not run on the bare host meanwhile
            grid("release", waiting)
            assert "no apptainer or singularity was found there" in grid("why", f"{waiting}.0").stdout
        grid.configure("north", f"setup = '{site.setup}'\nrelay_address = '127.0.0.1'")
        with (grid.home / "config.toml").open("a") as config:  # the route stands in for a scheduler with GPUs
            config.write(
                f"[[sites.north.routes]]\nwhen = 'Gpu'\nsetup = '{site.setup} CUDA_VISIBLE_DEVICES=0'\n"
            )
            config.write('[pool]\nlisten = "127.0.0.1"\n')
        until(lambda: grid.client.probe_site("north")["HasSingularity"])
        if not site.is_batch:
            grid("glidein", "start", "north", "--cpus", 4, "--time", "20m")
            until(grid.client.slots)
            grid("release", waiting)
        assert site.ending(waiting) == "inside\n"
        yield site
        grid.client.act("remove")
        if not site.is_batch:
            grid("glidein", "stop")
            until(lambda: not grid.client.glideins()["glideins"])
        until(lambda: not list(grid.client.jobs()))
        assert "Traceback" not in grid.log(), grid.log()


def test_a_job_in_a_container_finds_its_chirp_proxy(site):
    look = "read host rest <$_CONDOR_CHIRP_CONFIG && command -v condor_chirp >/dev/null && echo $host"
    cluster = site.submit(f'+SingularityImage = "{site.root}"\nwant_io_proxy = true\nshell = {look}')
    assert site.ending(cluster) == "127.0.0.1\n"


def test_an_image_from_here_runs_a_project_with_the_gpu_driver(site):
    grid = site.grid
    env = grid.env | {"PATH": f"{TOOLS}:{grid.env['PATH']}"}
    subprocess.run(
        [APPTAINER, "--silent", "build", "tiny.sif", site.root], cwd=grid.folder, env=env, check=True
    )
    grid.write(
        "project/sub/job",
        '#!/bin/sh\ncat /mark; echo "$PWD $1 $A" ../.*/; echo 1 >made; echo 2 >&2; nvidia-smi; exit 3',
    )
    cluster = site.submit("""
        universe = container
        container_image = tiny.sif
        container_target_dir = /srv
        project_dir = project
        initialdir = project/sub
        executable = project/sub/job
        output = ../../out.$(Cluster).0
        transfer_output_files = made
        arguments = $(DOLLAR)(a)
        environment = "A=`b`"
        +Gpu = true
    """)
    assert site.ending(cluster) == "inside\n/srv/sub $(a) `b` ../../ .././\nthe driver\n"
    assert (grid.read("project/sub/made"), grid.read("project/sub/err")) == ("1\n", "2\n")
    assert grid.job(f"{cluster}.0")["ExitCode"] == 3


def test_a_tag_is_pulled_once_and_again_when_it_has_moved(site):
    script = 'echo "$0 $A $B $*"'
    with Registry() as registry:
        image = f"universe = docker\ndocker_image = {registry.address}/tiny\nenvironment = A=job\n"
        settings = {"Env": ["A=image", "B=image"], "Cmd": ["usual"]}
        registry.push("tiny", site.root, Entrypoint=["/bin/sh", "-c", script, "first"], **settings)
        cluster = site.submit(image + "arguments = $(Process) `a`", 3)
        assert [site.ending(cluster, n) for n in range(3)] == [f"first job image {n} `a`\n" for n in range(3)]
        own = site.submit(image + "shell = cat /mark\ndocker_override_entrypoint = true")
        assert site.ending(own) == "inside\n"
        assert registry.downloads == 1
        assert len({path.stat().st_ino for path in matching(site.workdir, "*/images/*/*.sif")}) == 1
        registry.push("tiny", site.root, Entrypoint=["/bin/sh", "-c", script, "second"], **settings)
        absent = site.submit(f"container_image = docker://{registry.address}/absent")
        assert site.ending(site.submit(image)) == "second job image usual\n"
        assert f"cannot pull docker://{registry.address}/absent: " in site.ending(absent)
    if site.is_batch:  # they stay for as long as a glide-in does
        until(lambda: site.grid.client.clean_site("north") and not matching(site.workdir, "*/images/*"))


def test_a_container_that_cannot_start_holds_its_job(site):
    site.grid.write("broken.sif", "no image\n")
    at_site = f"transfer_container = false\ncontainer_image = {site.shared}"
    cases = {
        "container_image = broken.sif\nshell = true": "image format not recognized",
        f"{at_site}/absent.sif\nshell = true": "absent.sif is not there",
        f"{at_site}/root\nexecutable = /usr/bin/env\ntransfer_executable = false": "not in the container",
    }
    for cluster, reason in [(site.submit(commands), reason) for commands, reason in cases.items()]:
        assert reason in site.ending(cluster)


def test_a_shell_is_in_the_jobs_container(site):
    with Terminal(
        site.grid, "shell", "--site", "north", "-s", f'+SingularityImage="{site.root}"'
    ) as terminal:
        terminal.prompt()
        assert terminal.ask("cat /mark") == "inside"
        terminal.type("echo made >by-hand; exit\r")
        assert terminal.exit_code() == 0
    assert site.grid.read("by-hand") == "made\n"
