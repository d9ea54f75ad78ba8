"""Routes, and changes to config.toml while the manager runs."""

from glob import glob

from tests.researcher import until
from tests.testbeds.machine import write_file
from tests.testbeds.witness import Witness


def test_routes_rewrite_the_jobs_that_they_apply_to(grid, slurm):
    grid.add_site("north", slurm)
    routes = """
        attributes = { MemoryPerCore = 100 }
        [[sites.north.routes]]
        set = { RequestMemory = "RequestCpus * TARGET.MemoryPerCore" }
        setup = "export FIRST=one"
        [[sites.north.routes]]
        when = "RequestMemory > 100"
        options = ["--comment=large job"]
        setup = "export SECOND=$FIRST-two"
    """
    grid.configure("north", routes)
    script = 'echo "$SLURM_MEM_PER_NODE $FIRST $SECOND $(squeue -h -j $SLURM_JOB_ID -o %k)"'
    id = grid.submit(script, "request_memory = 7\nn = $(Process) + 1\nrequest_cpus = $INT(n)", count=2)
    grid("wait", id)
    assert grid.read(f"out.{id}.0") == "100 one  (null)\n"
    assert grid.read(f"out.{id}.1") == "200 one one-two large job\n"
    assert [ad["RequestMemory"] for ad in grid.jobs(id)] == [7, 7]


def test_a_route_that_cannot_work_holds_the_job_with_the_cause(grid):
    routes = """
        [[sites.local.routes]]
        when = "ProcId == 0"
        set = { BatchQueue = "gpu" }
        [[sites.local.routes]]
        when = "ProcId == 1"
        setup = "echo no such module >&2; false"
    """
    grid.configure("local", routes)
    id = grid.submit("true", count=3)
    grid("wait", id, code=1)
    unquoted, failed, untouched = grid.jobs(id)
    assert "sets BatchQueue to gpu, which has no value" in unquoted["HoldReason"]
    assert "no such module" in failed["HoldReason"]
    assert untouched["GridState"] == "completed"


def test_an_edit_takes_effect_with_no_command_and_a_bad_one_stops_no_job(grid, plain_host):
    grid.add_site("north", plain_host)
    grid.configure("north", "max_jobs = 1")
    jobs = Witness(grid, plain_host)
    id = jobs.submit("pause", count=4)
    jobs.await_starts(id)
    path = grid.home / "config.toml"
    good = path.read_text().replace("max_jobs = 1", "max_jobs = 3")
    write_file(path, good)
    jobs.await_starts(id, 3)

    write_file(path, good.replace("max_jobs", "max_job"))
    assert "north: unknown setting 'max_job'; did you mean 'max_jobs'?" in grid("q", code=2).stderr
    jobs.go()
    jobs.await_starts(id, 4)
    write_file(path, good)
    grid("wait", id)
    assert jobs.starts(id) == [1] * 4


def test_jobs_stay_with_their_folder_and_later_ones_use_the_new(grid, plain_host):
    old = grid.add_site("north", plain_host)
    new = old.with_name(f"{old.name}-new")
    jobs = Witness(grid, plain_host)
    first = jobs.submit("pause; pwd")
    jobs.await_starts(first)
    path = grid.home / "config.toml"
    write_file(path, path.read_text().replace(str(old), str(new)))
    grid("q")
    jobs.go()
    grid("wait", first)
    second = jobs.submit("pwd")
    grid("wait", second)
    assert grid.read(f"out.{first}.0").startswith(f"{old}/")
    assert grid.read(f"out.{second}.0").startswith(f"{new}/")
    until(lambda: not any(glob(f"{old}/*/{part}/*", include_hidden=True) for part in ("attempts", "store")))


def test_a_site_that_leaves_the_file_still_delivers_its_jobs(grid, plain_host):
    grid.add_site("north", plain_host)
    jobs = Witness(grid, plain_host)
    id = jobs.submit("pause; echo done")
    grid.await_state(id, "running")
    (grid.home / "config.toml").write_text("")
    grid.kill_manager()
    jobs.go()
    grid("wait", id)
    assert (grid.read(f"out.{id}.0"), jobs.starts(id)) == ("done\n", [1])


def test_a_batch_systems_setting_of_the_wrong_type_is_named(grid):
    grid.configure("local", 'settings = { grace = "90s" }')
    said = grid("site", "login", "local", code=2, timeout=50).stderr
    assert "the setting grace must be a number of seconds, not '90s'" in said


def test_a_setting_that_the_batch_system_lacks_is_named_and_can_be_mended(grid):
    grid.configure("local", "settings = { flavor = 1 }")
    id = grid.submit("true", "grid_resource = batch fork")
    until(lambda: "local: faulty: fork has no setting 'flavor'" in grid("q").stdout)
    assert "no setting 'flavor'" in grid("site", "login", "local", code=2, timeout=50).stderr
    (grid.home / "config.toml").write_text("")
    grid("wait", id)
