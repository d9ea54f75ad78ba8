"""Slurm as real sites set it up, in both of the releases that run here, over real OpenSSH."""

import subprocess

import pytest

from tests.patience import slack
from tests.researcher import Researcher, until
from tests.testbeds import Cluster, Missing, Slurm
from tests.testbeds.machine import find_program, make_folder, write_file

CONFIG = """
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,max_array_tasks=3
GresTypes=gpu
JobSubmitPlugins=lua
PartitionName=percpu Nodes=node1
PartitionName=noarrays Nodes=node1
PartitionName=moody Nodes=node1
PartitionName=closed Nodes=node1 State=DRAIN
PartitionName=unmeasured Nodes=node2
PartitionName=secret Nodes=node1 Hidden=YES
PartitionName=long Nodes=node1 MaxTime=60
PartitionName=short Nodes=node1 MaxTime=1
"""
RULES = """
function slurm_job_submit(job, partitions, uid)
    if job.partition == "percpu" and job.min_mem_per_node then
        slurm.log_user("Ask for memory by the core here.")
        return slurm.ERROR
    elseif job.partition == "noarrays" and job.array_inx then
        return 2081 -- ESLURM_INVALID_ARRAY
    elseif job.partition == "moody" and not refused then
        refused = true
        slurm.log_user("The allocation database is away.")
        return slurm.ERROR
    end
    return slurm.SUCCESS
end
function slurm_job_modify() return slurm.SUCCESS end
"""
FILES = {"job_submit.lua": RULES, "gres.conf": "NodeName=node1 Name=gpu Type=a100 File=/dev/null\n"}
NODES = ["RealMemory=16000 Gres=gpu:a100:1", ""]
MPIRUN = "mpirun --mca oob_tcp_if_include lo --bind-to none"
ONCE = pytest.mark.parametrize("site", ["24.11"], indirect=True)


@pytest.fixture(scope="module", params=["24.11", "22.05"])
def site(request):
    try:
        slurm = Slurm(CONFIG, cpus=8, nodes=2, node_config=NODES, files=FILES, newer=request.param == "24.11")
    except Missing as missing:
        pytest.skip(str(missing))
    with Cluster(slurm) as cluster:
        assert request.param in slurm.run("sinfo", "--version").stdout
        yield cluster


@pytest.fixture(scope="module")
def user(site):
    with Researcher() as grid:
        grid.add_site("north", site)
        yield grid


@pytest.fixture
def north(user):
    with user.turn():
        yield user


def outputs(grid, id, count=1):
    """Those of jobs that succeed, and were never held."""
    until(lambda: all(ad["JobStatus"] > 2 for ad in grid.jobs(id)), what="the jobs to end")
    ads = grid.jobs(id)
    texts = [[path.read_text() for path in grid.folder.glob(f"err.{id}.*")], ads[0].get("HoldReason")]
    assert [(ad["GridState"], ad.get("NumHolds")) for ad in ads] == [("completed", None)] * count, texts
    return [grid.read(f"out.{id}.{n}") for n in range(count)]


def test_the_site_passes_its_own_test_though_its_arrays_are_small(north, site):
    report = north.json("site", "test", "north", "--timeout", slack(120), code=None)
    assert [check for check in report["checks"] if not check["passed"]] == []
    assert any("--array=1-3" in call for call in site.arguments("sbatch"))


def test_a_job_has_a_rank_for_each_core(north):
    script = f"""
        echo $({MPIRUN} echo a) $({MPIRUN} -np $SLURM_CPUS_PER_TASK echo b)
        echo $(srun -n $SLURM_CPUS_PER_TASK -c 1 echo c) $(srun echo d)"""
    four = north.submit(script, "request_cpus = 4")
    hybrid = north.submit(f"{MPIRUN} echo a", "request_cpus = 2\nbatch_extra_submit_args = -n 1")
    assert outputs(north, four) == ["a a a a b b b b\nc c c c d\n"]
    assert outputs(north, hybrid) == ["a\n"]


@ONCE
def test_a_job_in_a_glidein_has_ranks_for_its_own_cores_alone(grid, site):
    grid.add_site("north", site)
    grid("glidein", "start", "north", "--cpus", "4")
    id = grid.submit(f"{MPIRUN} echo a", "request_cpus = 2\nrequirements = TARGET.Glidein =!= undefined")
    assert outputs(grid, id) == ["a\na\n"]
    grid("glidein", "stop")
    until(lambda: not site.batch.run("squeue", "-h").stdout, what="the glide-in to leave")


@ONCE
def test_the_site_test_shows_a_refusal_that_we_do_not_know(grid, site):
    grid.add_site("north", site)
    with site.replace("sbatch", "echo 'sbatch: error: Sign the new terms of use.' >&2; exit 1"):
        assert "FAILED  run a job" in (said := grid("site", "test", "north", code=1).stdout)
    assert "Sign the new terms of use" in said


def test_srun_works_where_nothing_is_exported(north, site):
    with site.replace("sbatch", 'SBATCH_EXPORT=NONE exec "$real" "$@"'):
        id = north.submit(f"{site.batch.programs['srun']} printenv MINE", "environment = MINE=1")
        assert outputs(north, id) == ["1\n"]


def test_the_users_gpu_options_and_the_schedulers_devices_win(north):
    options = ["--gpus=a100:1", "--cpus-per-gpu=2", "--gpus-per-task=1"]
    commands = "request_gpus = 1\nenvironment = CUDA_VISIBLE_DEVICES=7\nbatch_extra_submit_args = "
    ids = [north.submit("echo $CUDA_VISIBLE_DEVICES", commands + option) for option in options]
    assert [outputs(north, id) for id in ids] == [["0\n"]] * 3


def test_memory_is_asked_for_in_the_form_that_the_site_takes(north, site):
    def submit(queue, memory):
        script = 'echo "$SLURM_MEM_PER_NODE|$SLURM_MEM_PER_CPU"'
        return north.submit(script, f"batch_queue = {queue}\nrequest_cpus = 2\nrequest_memory = {memory}")

    per_cpu, unmeasured, whole = submit("percpu", 500), submit("unmeasured", 500), submit("long", 0)
    assert outputs(north, per_cpu) == ["|250\n"]
    assert outputs(north, unmeasured) == ["|\n"]
    assert outputs(north, whole)
    assert any("--mem=0M" in call for call in site.arguments("sbatch"))
    # It would be taken with no word of its memory, and then run out of it.
    for queue in ("percpu", "long"):
        assert "Memory specification" in north.await_state(submit(queue, "1TB"), "held")["HoldReason"]


@ONCE
def test_jobs_go_singly_where_arrays_are_forbidden(north):
    assert outputs(north, north.submit("echo $1", "batch_queue = noarrays", count=3), 3) == [
        "0\n",
        "1\n",
        "2\n",
    ]


@ONCE
def test_an_unknown_refusal_and_a_closed_queue_are_waited_out(north, site):
    moody, closed = (north.submit("true", f"batch_queue = {queue}") for queue in ("moody", "closed"))
    until(lambda: "closed for now" in north.job(closed).get("GridMessage", ""))
    site.batch.run("scontrol", "update", "partition=closed", "state=up")
    assert outputs(north, moody) == outputs(north, closed) == [""]
    assert sum("--partition=moody" in call for call in site.arguments("sbatch")) == 2


def test_a_job_is_cancelled_only_if_it_can_never_start(north, site):
    site.batch.run(
        "sbatch", "-J", "busy", "-w", "node1", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 300"
    )
    site.batch.run("scontrol", "update", "node=node2", "state=drain", "reason=repair")
    either = north.submit("true", "batch_queue = long,short\nbatch_runtime = 600")
    wide = north.submit("true", "universe = parallel\nmachine_count = 2")
    # Slurm gives these reasons only between its passes, so they are made to stay.
    edits = [
        f"-e '/^gm|{north.await_state(id, 'queued')['GridJobId']}|/s/|PENDING|[^|]*/|PENDING|{reason}/'"
        for id, reason in ((either, "PartitionTimeLimit"), (wide, "PartitionNodeLimit"))
    ]
    with site.replace("squeue", f'"$real" "$@" | sed {" ".join(edits)}'):
        never = north.submit("true", "batch_queue = short\nbatch_runtime = 600")
        assert "PartitionTimeLimit" in north.await_state(never, "held")["HoldReason"]
    site.batch.run("scancel", "--name=busy")
    site.batch.run("scontrol", "update", "node=node2", "state=resume")
    assert outputs(north, either) == outputs(north, wide) == [""]


@ONCE
def test_a_job_that_one_site_refuses_tries_the_other(grid, site, slurm):
    grid.add_site("north", site)
    grid.add_site("south", slurm)
    south_first = 'rank = Name == "south"\n'
    hidden = grid.submit("true", f"{south_first}batch_queue = secret", count=2)
    refused = grid.submit("true", f"{south_first}batch_extra_submit_args = -p secret", count=2)
    wrong = grid.submit("true", f"{south_first}batch_queue = nowhere")
    assert outputs(grid, hidden, 2) == outputs(grid, refused, 2) == ["", ""]
    reason = grid.await_state(wrong, "held")["HoldReason"]
    assert reason.startswith("north refused the job") and "refused by south too" in reason


@ONCE
@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".profile", ". /etc/profile.d/lmod.sh; module use {}"),
        (".bashrc", "case $- in *i*) ;; *) return ;; esac; . {1}; export MODULEPATH={0}; unset BASH_ENV"),
    ],
    ids=["profile", "bashrc"],
)
def test_a_script_finds_the_modules_of_a_login(grid, site, file, text):
    find_program("/usr/share/lmod/lmod/libexec/lmod", "Lmod")
    with Cluster(environment=site.sshd.environment) as login:
        home = site.sshd.home
        modules = make_folder(login.sshd.folder / "modules")
        write_file(modules / "solver.lua", 'setenv("SOLVER", "loaded")\n')
        # Debian's /etc/profile sets Lmod up too, and sites that rely on ~/.bashrc have no such line.
        profile = "unset BASH_ENV; unset -f module ml; . ~/.bashrc" if file == ".bashrc" else ""
        lines = {".bashrc": "", ".profile": profile}
        lines[file] += text.format(modules, "/usr/share/lmod/lmod/init/bash")
        path = (home / ".profile").read_text()
        write_file(home / ".bashrc", lines[".bashrc"] + "\n")
        write_file(home / ".bash_profile", f"{path}echo >>~/logins\n{lines['.profile']}\n")
        try:
            grid.add_site("north", login)
            grid.write("job.sh", "#!/bin/bash\nmodule load solver && echo $SOLVER $SLURMD_NODENAME\n", 0o755)
            for _ in range(2):
                id = grid.submit("./job.sh", "transfer_input_files = job.sh\nbatch_queue = long")
                assert outputs(grid, id) == ["loaded node1\n"]
            assert (home / "logins").read_text() == "\n"
        finally:
            for name in (".bashrc", ".bash_profile", "logins"):
                (home / name).unlink(missing_ok=True)


def test_a_workdir_that_is_mounted_noexec_is_named(grid, make_sshd, folder):
    mount = f'mount --bind -o noexec {folder} {folder} && exec "$@"'
    sshd = make_sshd(enter=["unshare", "--mount", "sh", "-c", mount, "sh"])
    cause = f"{folder} is mounted noexec"
    refusal = grid(
        "site",
        "add",
        "north",
        sshd.alias,
        "--ssh-config",
        sshd.ssh_config,
        "--workdir",
        folder,
        code=None,
    )
    assert refusal.returncode and cause in refusal.stderr
    grid.configure("north", f'host = "{sshd.alias}"\nssh_config = "{sshd.ssh_config}"\nworkdir = "{folder}"')
    assert cause in grid("site", "test", "north", code=1).stdout
    assert (
        "mounted noexec" in grid.await_state(grid.submit("true", "", "--site", "north"), "held")["HoldReason"]
    )


@pytest.fixture
def folder(make_sshd):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("a mount of one's own needs root")
    return make_sshd().workdir
