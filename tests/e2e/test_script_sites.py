"""Batch scripts over several sites. Slurm and Lmod are real; PBS and LSF are fakes."""

import subprocess

import pytest

from tests.researcher import GRID, Researcher, until
from tests.testbeds import Cluster, Missing, Slurm
from tests.testbeds.machine import find_program, make_folder, write_file

LMOD = "/usr/share/lmod/lmod/init/bash"
WHERE = 'echo "$(cat ~/site)"'
SEES = 'echo "${SLURM_ARRAY_TASK_ID-none} $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK" >"$SLURM_SUBMIT_DIR/saw.$1"'


@pytest.fixture(scope="module")
def sites():
    """north has the partition `big`, the node `node2`, the module `solver`, and ~/data. south has `other`."""
    try:
        find_program("/usr/share/lmod/lmod/libexec/lmod", "Lmod")
        batches = Slurm("PartitionName=big Nodes=ALL", nodes=2), Slurm("PartitionName=large Nodes=ALL")
    except Missing as missing:
        pytest.skip(str(missing))
    with Cluster(batches[0]) as north, Cluster(batches[1]) as south:
        for name, cluster, module in (("north", north, "solver"), ("south", south, "other")):
            home, account = cluster.sshd.home, cluster.sshd.account
            write_file(home / "site", name)
            write_file(make_folder(home / "modules") / f"{module}.lua", f'setenv("LOADED", "{module}")\n')
            write_file(
                home / ".profile", f"{(home / '.profile').read_text()}. {LMOD}; module use ~/modules\n"
            )
            write_file(make_folder(home / ("data" if name == "north" else "store"), account) / "set", name)
        yield north, south


@pytest.fixture(scope="module")
def user(sites):
    with Researcher() as grid:
        grid.add_site("north", sites[0])
        grid.add_site("south", sites[1])
        yield grid


@pytest.fixture
def both(user):
    with user.turn():
        yield user


def sbatch(grid, text, *options, name="job.sh", **settings):
    grid.write(name, f"#!/bin/bash\n{text}\n")
    return grid("sbatch", "--parsable", *options, name, **settings)


def outputs(grid, text, *options, tasks=4):
    """The different texts that the tasks of an array print."""
    id = sbatch(grid, text, f"--array=1-{tasks}", "--wait", *options).stdout.strip()
    return {grid.read(f"slurm-{id}_{index}.out").strip() for index in range(1, tasks + 1)}


def check_an_array_over_two_sites(grid, sites, tasks):
    script = 'echo "$SLURM_ARRAY_TASK_ID" >>~/ran.$SLURM_ARRAY_JOB_ID; echo "$SLURM_ARRAY_TASK_ID"'
    id = sbatch(grid, script, f"--array=1-{tasks}", "--wait", "-o", "logs/%a", timeout=3000).stdout.strip()
    ran = [(site.sshd.home / f"ran.{id}").read_text().split() for site in sites]
    assert sorted(map(int, ran[0] + ran[1])) == list(range(1, tasks + 1))
    assert all(grid.read(f"logs/{index}") == f"{index}\n" for index in range(1, tasks + 1))


def test_an_array_spreads_over_the_sites_and_runs_each_index_once(both, sites):
    check_an_array_over_two_sites(both, sites, 70)


@pytest.mark.soak
def test_an_array_is_larger_than_any_site_allows(both, sites):
    assert [both.site(name)["MaxArraySize"] for name in ("north", "south")] == [1001, 1001]
    check_an_array_over_two_sites(both, sites, 3000)


@pytest.mark.parametrize(
    ("text", "site"),
    [
        ("#SBATCH -p large", "south"),
        ("#SBATCH -w node[2]", "north"),
        ("module purge; module load other", "south"),
        (". ./settings.sh", "north"),
        ("test -e ~/data/set", "north"),
        ("mkdir -p $HOME/store/new/run", "south"),
    ],
)
def test_a_script_goes_only_where_its_names_mean_something(both, text, site):
    both.write("settings.sh", "ml solver\n")
    both.write("job.sh", f"#!/bin/bash -e\n{text}\n{WHERE}\n")
    (job,) = both.json("submit", "job.sh", "--dry-run")
    assert [each["site"] for each in job["sites"] if each["command"]] == [site]
    assert outputs(both, f"{text}\n{WHERE}", tasks=2) == {site}


def test_what_cannot_be_known_is_asked_of_the_user(both, sites):
    for text, cause in [
        ("#SBATCH -A physics", "cannot tell whether you have the account physics"),
        ("#SBATCH -p gpu", "no partition gpu"),
        ("module load solver other", "`module load other` fails there"),
    ]:
        said = sbatch(both, text, code=2).stderr
        assert cause in said and "--site" in said
    assert outputs(both, "#SBATCH -A physics\necho $SLURM_JOB_ACCOUNT", "--site=south", tasks=1) == {
        "physics"
    }
    fake = write_file(sites[0].sshd.bin / "sacctmgr", "#!/bin/sh\necho chemistry\n", 0o755)
    try:
        assert outputs(both, f"#SBATCH -A chemistry\n{WHERE}") == {"north"}
    finally:
        fake.unlink()


def test_a_sites_settings_map_the_names(grid, sites):
    grid.add_site("south", sites[1])
    grid.configure(
        "south",
        """names.queue.big = "large"
        names.project.physics = ""
        names.module.solver = "other"
        names.path."~/data" = "~/store"
        """,
    )
    grid.write("settings.sh", settings := "module load solver # solver-2 and my/solver stay\n")
    text = "#SBATCH -p big -A physics\n. settings.sh\necho $LOADED $SLURM_JOB_PARTITION $(cat ~/data/set)"
    assert outputs(grid, f"{text} $(cut -d '#' -f 2 settings.sh)", tasks=1) == {
        "other large south solver-2 and my/solver stay"
    }
    assert grid.read("settings.sh") == settings and text in grid.read("job.sh")


def test_modules_are_loaded_and_choose_the_site(both):
    id = both.submit(f"echo $LOADED; {WHERE}", "modules = other", "--wait", count=3)
    assert {both.read(f"out.{id}.{proc}") for proc in range(3)} == {"other\nsouth\n"}
    both.write("none.sub", "shell = true\nmodules = absent\nqueue")
    assert "`module load absent` fails there" in both("submit", "none.sub", code=2).stderr


def test_a_dry_run_shows_what_each_site_would_be_asked(both):
    both.env["SEED"] = "7"
    both.write("job.sh", "#!/bin/bash\n#SBATCH -n 2 -p big --qos=fast\necho $SEED >/scratch/me/out\n")
    done = both("submit", "job.sh", "--dry-run")
    assert "north would be asked: sbatch --job-name=NAME --partition=big --qos=fast --ntasks=2" in done.stdout
    assert "south would get none: it has no partition big" in done.stdout
    assert "it reads SEED" in done.stderr and "/scratch/me/out stays at the site" in done.stderr
    assert not both.jobs() or all(ad["Iwd"] != str(both.folder) for ad in both.jobs())


def test_what_sbatch_refuses_holds_the_job_with_its_message(both):
    id = sbatch(both, "#SBATCH --constraint=none-has-it").stdout.strip()
    reason = both.await_state(id, "held")["HoldReason"]
    assert "Invalid feature specification" in reason and f"directives, then `grid retry {id}.0`" in reason
    assert "grid release" not in both("why", id).stdout
    both.write("job.sh", "#!/bin/bash\n#SBATCH --mem=70M\necho $SLURM_MEM_PER_NODE\n")
    both("retry", f"{id}.0")
    both("wait", id)
    assert both.read(f"slurm-{id}.out") == "70\n"


def test_a_submit_files_jobs_see_nothing_of_our_array(both):
    id = both.submit(SEES, "batch_name = mine", "--wait", count=3)
    assert "_" in both.job(f"{id}.0")["GridJobId"]
    assert [both.read(f"saw.{proc}") for proc in range(3)] == ["none mine 1\n"] * 3


def test_the_directives_of_a_submit_files_executable_count(both):
    both.write(
        "job.sh", f"#!/bin/sh\n#SBATCH -c 2 --array=4,6 -J theirs\nset -- $SLURM_ARRAY_TASK_ID\n{SEES}\n"
    )
    both.write("job.sub", "executable = job.sh\nbatch_name = mine\nqueue\n")
    both("submit", "job.sub", "--wait")
    assert [both.read(f"saw.{index}") for index in (4, 6)] == ["4 mine 2\n", "6 mine 2\n"]


def test_a_task_goes_by_its_index(both):
    id = sbatch(both, "echo $SLURM_ARRAY_TASK_ID", "--array=3-9:3", "--hold").stdout.strip()
    both("release", f"{id}_6")
    both("wait", f"{id}_6")
    assert both("logs", f"{id}_6").stdout == "6\n"
    assert [ad["GridState"] for ad in both.jobs(id)] == ["held", "completed", "held"]
    both("rm", f"{id}_5", code=2)
    assert both("retry", f"{id}_3").stdout == "0 jobs queued again.\n"


def test_a_pipeline_script_needs_only_a_function(both):
    steps = {
        "split": 'n=$(cat "$1") && [ "$n" -gt 0 ] && mkdir -p parts &&\n'
        "seq $n >parts/1 && seq $((2 * n)) >parts/2",
        "sum": "#SBATCH -a 1-2\ni=$SLURM_ARRAY_TASK_ID; awk '{ s += $1 } END { print s }' parts/$i >sum.$i",
        "report": 'echo $(cat sum.1 sum.2) >"$1"',
    }
    for name, text in steps.items():
        both.write(f"{name}.sh", f"#!/bin/sh\n{text}\n")
    pipeline = """
        first=$(sbatch --parsable split.sh input)
        second=$(sbatch --parsable --dependency=afterok:$first sum.sh)
        sbatch --dependency afterok:$second report.sh "$1"
        """
    both.write("pipeline.sh", pipeline)

    def run(number, report):
        both.write("input", f"{number}\n")
        line = f'sbatch() {{ {GRID} sbatch "$@"; }}; export -f sbatch; bash -e pipeline.sh {report}'
        said = subprocess.check_output(["bash", "-c", line], cwd=both.folder, env=both.env, text=True)
        return said.removeprefix("Submitted batch job ").strip()

    both("wait", run(3, "three"), run(10, "ten"))
    assert (both.read("three"), both.read("ten")) == ("6 21\n", "55 210\n")
    last = both.await_state(run(0, "zero"), "held")
    assert not last["NumJobStarts"] and not (both.folder / "zero").exists()


def test_an_edit_replaces_what_the_script_asked_for(both):
    text = "#SBATCH --hold --mem-per-cpu=10 -c 2\n"
    text += 'echo "$SLURM_CPUS_PER_TASK,$SLURM_MEM_PER_CPU,$SLURM_MEM_PER_NODE"'
    id = sbatch(both, text).stdout.strip()
    both("edit", id, "request_memory=300")
    both("release", id)
    both("wait", id)
    assert both.read(f"slurm-{id}.out") == "2,,300\n"


def test_a_script_runs_in_a_folder_at_the_site_and_may_submit_itself_there(both, sites):
    folder = make_folder(sites[0].sshd.workdir / "there", sites[0].sshd.account)
    both.write("job.sh", '#!/bin/sh\necho "$SLURM_SUBMIT_DIR" >>runs\n[ "$1" ] || sbatch "$0" again\n')
    assert "it runs sbatch" in both("submit", "job.sh", code=2).stderr
    both("submit", "job.sh", f"remote_initialdir={folder}", "--site", "north", "--wait")
    until(lambda: (folder / "runs").read_text() == f"{folder}\n" * 2)


def test_no_id_of_ours_reaches_scancel(both, sites):
    assert "array's id" in sbatch(both, "scancel $SLURM_ARRAY_JOB_ID", "-a", "1-2", code=2).stderr
    north, waiting = sites[0], "sbatch --parsable --hold -o /dev/null --wrap true"
    bystander = north.sshd.run(waiting).stdout.strip()
    # As a program would that the submit does not read, with an array whose id is the bystander's.
    both.write("stop.txt", f"scancel {bystander}\n")
    sbatch(both, "cat stop.txt | sh", "-a", "1", "--site=north", "--wait", code=None)
    assert bystander in north.batch.run("squeue", "-h", "-o", "%i").stdout.split()
    north.batch.run("scancel", bystander)


def test_tasks_run_in_a_glidein_unless_they_need_an_allocation(grid, sites):
    grid.add_site("south", sites[1])
    grid("glidein", "start", "south", "--cpus", "4")
    text = f'set -- $SLURM_ARRAY_TASK_ID\n{SEES}\nprintenv | grep -c "^SLUR._JOB_ID="; true'
    assert outputs(grid, text, "-J", "short", tasks=2) == {"0"}
    assert [grid.read(f"saw.{index}") for index in (1, 2)] == ["1 short 1\n", "2 short 1\n"]
    plain = grid.submit(SEES, "batch_name = plain", "--wait")
    assert grid.read("saw.0") == "none plain 1\n" and "GridJobId" not in grid.job(plain)
    assert len(outputs(grid, "echo $SLURM_JOB_ID", tasks=2)) == 2
    assert outputs(grid, "#SBATCH -p large\nprintenv | grep _JOB_PARTITION", tasks=1) == {
        "SLURM_JOB_PARTITION=large"
    }
    grid("glidein", "stop")


@pytest.mark.parametrize("cluster", ["fork", "pbs", "torque", "lsf"], indirect=True)
def test_a_script_of_each_kind_runs_on_other_schedulers_and_on_its_own(grid, cluster):
    scripts = {
        "slurm": "#SBATCH -a 3-4 -c 2 -J a\necho $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK "
        ">$SLURM_SUBMIT_DIR/slurm.$SLURM_ARRAY_TASK_ID",
        "pbs": "#PBS -J 3-4 -N a -l select=1:ncpus=2\n"
        "echo $PBS_JOBNAME 2 >$PBS_O_WORKDIR/pbs.$PBS_ARRAY_INDEX",
        "lsf": "#BSUB -J a[3-4] -n 2 -R span[hosts=1]\necho $LSB_JOBNAME 2 >$LS_SUBCWD/lsf.$LSB_JOBINDEX",
        "sge": "#$ -t 3-4 -N a -pe smp 2\necho $JOB_NAME $NSLOTS >$SGE_O_WORKDIR/sge.$SGE_TASK_ID",
    }
    if cluster.batch:
        grid.add_site("north", cluster)
    for system, text in scripts.items():
        grid.write(f"{system}.sh", f"#!/bin/sh\n{text}\n")
        grid("submit", f"{system}.sh")
    grid("wait")
    assert {grid.read(f"{system}.{index}") for system in scripts for index in (3, 4)} == {"a 2\n"}
    assert "needs Slurm, as job.sh, line 2, runs srun" in sbatch(grid, "srun true", code=2).stderr
