"""A time limit is reported as such on every batch system, whatever the program makes of the warning."""

from tests.patience import slack
from tests.researcher import until
from tests.testbeds.witness import Witness

SIGNALS = "INT TERM USR1 USR2"
SCRIPT = f"""echo half >result; case $1 in
1) trap 'exit 0' {SIGNALS} ;;
2) trap '' {SIGNALS} ;;
3) sleep 2; ulimit -c 0; kill -s SEGV $$ ;;
esac
while :; do sleep 1; done"""


def test_a_time_limit_is_never_a_result(grid, make_cluster, sge, condor, pbs, torque, plain_host):
    """All systems at once, because this is mostly waiting. The manager is away until Slurm has forgotten."""
    slurm = make_cluster("slurm", min_job_age=2)
    seconds = slack(10)
    clusters = {"slurm": slurm, "sge": sge, "condor": condor, "pbs": pbs, "torque": torque}
    clusters |= {"lsf": make_cluster("lsf", minute=seconds), "fork": plain_host}
    for name, cluster in clusters.items():
        grid.add_site(name, cluster)
        grid.configure(name, "max_jobs = 4")  # a plain host would get one for each core
    submitted = {}
    for name, cluster in clusters.items():
        jobs, limit = Witness(grid, cluster), f"batch_runtime = {600 if cluster is slurm else seconds}"
        if cluster is sge:  # It gives no reason, so the wrapper must have started in time to note one.
            limit += f"\nbatch_extra_submit_args = -l h_rt={2 * seconds}"
        submitted[name] = jobs, jobs.submit(SCRIPT, limit, "--site", name, count=4)
    for jobs, id in submitted.values():
        jobs.await_starts(id, 4)
    grid.stop()
    # Slurm counts in minutes, so its administrator brings the limit forward.
    for id in slurm.batch.run("squeue", "-h", "-o", "%i").stdout.split():
        slurm.batch.run("scontrol", "update", f"job={id}", "EndTime=now+3", check=False)
    until(lambda: not slurm.batch.run("squeue", "-h", "-t", "all").stdout, 200, "Slurm to forget")

    for name, (jobs, id) in submitted.items():
        until(lambda id=id: all(ad["JobStatus"] > 2 for ad in grid.jobs(id)), what=f"the jobs at {name}")
        *late, crashed = grid.jobs(id)
        for ad in late:
            assert f"reached its time limit at {name}" in ad.get("HoldReason", ""), ad
            assert ad["NumJobCompletions"] == 0
            assert grid.read(f"unfinished/{id}.{ad['ProcId']}/result") == "half\n"
        assert crashed.get("ExitSignal") == 11, crashed
        assert jobs.starts(id) == [1] * 4
        assert not jobs.running(id)
