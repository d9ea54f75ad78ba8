"""Every kind of advice that `grid why` gives is followed as it is printed, and the jobs then run."""

import subprocess
import time

import pytest

from gridmanager.reporting.why import Kind
from tests.credentials.peers import running
from tests.e2e.ssh_user import ASKS_FOR_CODE, adding, at_terminal
from tests.researcher import Researcher, until
from tests.testbeds.grid_security import Authority
from tests.testbeds.service import Service

SETTINGS = """
sites = ["local"]
users.tight.max_spool = "100KB"
[pool.limits]
licence = 1
[sites.local]
max_jobs = 4
attributes = { Bandwidth = 10 }
"""
FOLLOWED = set()


def follows(*kinds):
    """The test fails unless it follows advice of just these kinds."""

    def mark(test):
        FOLLOWED.update(kinds)
        test.kinds = set(kinds)
        return test

    return mark


class Reader:
    """A user who pastes what `grid why` prints."""

    def __init__(self):
        self.kinds = set()

    def __call__(self, grid, kind, *which, jobs=1, run=None):
        """Returns what the last command gave. `run` takes the place of `grid` for each of them."""

        def step():
            advice = grid.client.why(*map(str, which), typical=True)["advice"]
            return next(
                (one for one in advice if (one["kind"], one["jobs"]) == (kind.name.lower(), jobs)), None
            )

        command = until(step, what=f"{kind.name} for {jobs} jobs")["command"]
        assert any(line.endswith(f": {command}") for line in grid("why", *which).stdout.splitlines())
        self.kinds.add(kind)
        # A real shell splits the line, and the quicker stand-in for `grid` gets its words.
        splitter = rf"""grid() {{ printf '%s\0' "$@"; echo; }}; {command}"""
        calls = subprocess.run(["sh", "-c", splitter], capture_output=True, text=True, check=True).stdout
        return [(run or grid)(*call.split("\0")[:-1]) for call in calls.splitlines()][-1]


@pytest.fixture
def follow(request):
    yield (reader := Reader())
    assert reader.kinds == request.function.kinds


@pytest.fixture(scope="module")
def service(module_grid):
    with running(Authority) as authority, Service(module_grid, authority, SETTINGS) as service:
        authority.user.save_pair(module_grid.root / "home/.globus")
        module_grid.env |= authority.environment
        yield service


@pytest.fixture
def here(service):
    with service.operator.turn() as grid:
        yield grid


@pytest.fixture(scope="module")
def _with_sites(slurm):
    with Researcher() as grid:
        grid.add_site("east", slurm)
        yield grid
        assert "Traceback" not in grid.log(), grid.log()


@pytest.fixture
def away(_with_sites):
    with _with_sites.turn() as grid:
        yield grid


def settle(grid, *ids):
    return grid.client.wait(list(map(str, ids)))


def succeed(grid, *ids):
    def is_done():
        return all(ad["GridState"] == "completed" for ad in grid.jobs(*ids))

    until(is_done, what=f"{ids} to succeed")


def values(grid, id, name):
    return [ad.get(name) for ad in grid.jobs(id)]


def test_every_kind_is_followed():
    assert set(Kind) == FOLLOWED


@follows(Kind.LOGS, Kind.RETRY_MENDED)
def test_failures_of_two_causes_are_run_again_apart(here, follow):
    script = f"""
        [ -e {here.folder}/mended ] || [ $1 = 0 ] && exit
        if [ $1 -lt 4 ]; then echo "KeyError: $1 in $PWD "'$$(x)'; else echo "bad $API_KEY"; fi >&2; exit 1"""
    here.env["API_KEY"] = "hunter2hunter2"
    id = here.submit(script, "getenv = API_KEY", count=6)
    first, second = settle(here, id)["causes"]
    assert (first["count"], second["count"], second["cause"]) == (3, 2, "exit code 1: bad $API_KEY")
    assert f"exit code 1: bad $API_KEY [--cause {second['id']}]" in here("q").stdout
    assert "KeyError: 1 in" in follow(here, Kind.LOGS, id).stderr
    here.write("mended", "")
    follow(here, Kind.RETRY_MENDED, id, jobs=3)
    assert [cause["id"] for cause in settle(here, id)["causes"]] == [second["id"]]
    assert values(here, id, "ErrorLine") == [None] * 4 + ["bad $API_KEY"] * 2
    follow(here, Kind.RETRY_MENDED, id, jobs=2)
    succeed(here, id)


@follows(Kind.RETRY_PAUSED)
def test_a_batch_that_was_paused(here, follow):
    id = here.submit(
        f"test -e {here.folder}/mended", "+PauseAfterFailures = 2\nmax_materialize = 1", count=12
    )
    assert settle(here, id)["counts"]["held"]
    here.write("mended", "")
    follow(here, Kind.RETRY_PAUSED, id, jobs=12)
    succeed(here, id)


@follows(Kind.RELEASE, Kind.RETRY, Kind.WAIT, Kind.FOLLOW)
def test_jobs_that_their_user_held_or_removed_and_one_that_waits_its_turn(here, follow):
    gate = f"until [ -e {here.folder}/go ]; do sleep 0.1; done; echo went"
    id = here.submit(gate, "hold = true\nconcurrency_limits = licence", count=4)
    here.client.act("remove", [f"{id}.2", f"{id}.3"])
    follow(here, Kind.RELEASE, id, jobs=2)
    here.await_state(f"{id}.0", "running")

    def opening(*words):
        here.write("go", "")
        return here(*words)

    waits = []
    follow(here, Kind.WAIT, f"{id}.1", run=lambda *words: waits.append(words))
    assert follow(here, Kind.FOLLOW, f"{id}.0", run=opening).stdout == "went\n"
    here(*waits[0])
    follow(here, Kind.RETRY, f"{id}.3", jobs=2)
    succeed(here, id)


@follows(Kind.MORE_MEMORY, Kind.MORE_TIME, Kind.MORE_DISK)
def test_jobs_that_ran_out_get_what_the_neediest_of_them_needs(here, follow):
    # Until there is the file, each stays for long enough to be measured.
    take = f"""exec perl -e 'vec($x, $ARGV[0] << 20, 8) = 1; -e "{here.folder}/go" or sleep 100'"""
    hungry = here.submit(f"{take} $((60 + 80 * $1))", "request_memory = 30", count=2)
    stay = f"[ -e {here.folder}/go ] || exec sleep 100"
    slow = here.submit(stay, "batch_runtime = 1", count=2)
    large = here.submit(f"head -c 1500000 /dev/zero >big; {stay}; rm big", "request_disk = 1MB")
    settle(here, hungry, slow, large)
    here.write("go", "")
    used = max(values(here, hungry, "MemoryUsage"))
    follow(here, Kind.MORE_MEMORY, f"{hungry}.0", jobs=2)
    follow(here, Kind.MORE_TIME, slow, jobs=2)
    follow(here, Kind.MORE_DISK, large)
    succeed(here, hungry, slow, large)
    assert min(values(here, hungry, "RequestMemory")) >= 2 * used > 60
    assert min(values(here, slow, "BatchRuntime")) >= 2 and here.job(large)["RequestDisk"] >= 2048


@follows(Kind.FIT, Kind.LOWER_LIMIT)
def test_only_the_jobs_that_fit_nowhere_are_changed(here, follow):
    everywhere = here.submit("true", 'requirements = Bandwidth > 40 && Name != "it\'s"', count=30)
    assert follow(here, Kind.FIT, everywhere, jobs=30).stdout == "30 jobs edited.\n"
    mixed = here.submit("true", "request_cpus = 3 + $(Process)", count=5)
    succeed(here, everywhere, f"{mixed}.0")
    here.client.act("hold", [f"{mixed}.4"])
    follow(here, Kind.FIT, f"{mixed}.2", jobs=2)
    greedy = here.submit("true", "concurrency_limits = licence:2", count=2)
    follow(here, Kind.LOWER_LIMIT, greedy, jobs=2)
    succeed(here, greedy, *(f"{mixed}.{proc}" for proc in range(4)))
    cores = values(here, mixed, "RequestCpus")
    assert [cpus == 4 for cpus in (cores[0], *cores[2:])] == [False, True, True, False]


@follows(Kind.START_LATE, Kind.RELEASE_MENDED)
def test_a_missed_window_and_a_program_that_cannot_start(here, follow):
    late = here.submit("true", f"deferral_time = {int(time.time()) - 100}\ndeferral_window = 1", count=2)
    here.write("p", "#!/no/such/shell\n", 0o755)
    broken = here.submit("", "executable = p", count=2)
    follow(here, Kind.START_LATE, late, jobs=2)
    settle(here, broken)
    here.write("p", "#!/bin/sh\n", 0o755)
    follow(here, Kind.RELEASE_MENDED, broken, jobs=2)
    succeed(here, late, broken)


@follows(Kind.RENEW)
def test_an_expired_proxy(here, service, follow):
    holder, path = service.authority.user, here.folder / "my proxy"
    holder.proxy(3600).save(path)
    id = here.submit("true", f"x509userproxy = {path}\nrequirements = MY.Go =?= true")
    holder.proxy(-60).save(path)
    here.await_state(id, "held")
    here.client.act("edit", [str(id)], attributes={"Go": True})
    follow(here, Kind.RENEW, id)
    succeed(here, id)


@follows(Kind.FREE_SPOOL)
def test_a_remote_user_whose_spool_is_full(here, service, follow):
    with Researcher() as tight:
        tight.env |= service.environment("tight")
        tight.client = service.client("tight")
        make = {
            "Cmd": "/bin/sh",
            "TransferExecutable": False,
            "Arguments": "-c 'head -c 60000 /dev/zero >made'",
        }
        settle(tight, tight.client.submit_ads([make])["cluster"])
        settle(tight, second := tight.client.submit_ads([make])["cluster"])
        third = tight.client.submit_ads([make | {"Arguments": "-c true"}])["cluster"]
        follow(tight, Kind.FREE_SPOOL, third)
        assert (tight.folder / "made").stat().st_size == 60000
        succeed(tight, second, third)


@follows(Kind.WHY, Kind.RESUME_DAG, Kind.RELEASE, Kind.FIT)
def test_the_nodes_of_a_dag_are_one_group(here, follow):
    here.write("n.sub", "executable = /bin/true\nrequest_cpus = $(cpus:1)\nqueue\n")
    here.write("post", f"#!/bin/sh\ntest -e {here.folder}/mended || ! echo 'no luck' >&2\n", 0o755)
    lines = [*(f"JOB {name} n.sub" for name in "ABC"), 'VARS A cpus="8"', 'VARS B cpus="9"']
    here.write("w.dag", "\n".join([*lines, "SCRIPT POST B post", "PARENT A B CHILD C", ""]))
    id = here.json("dag", "submit", "w.dag")["cluster"]
    until(lambda: len(list(here.client.jobs(constraint="RequestCpus > 7"))) == 2)
    assert "it asks for 8 cores" in follow(here, Kind.WHY, id, "C").stdout
    here.client.act("hold", [str(id)])
    until(lambda: len(list(here.client.jobs(constraint="RequestCpus > 7 && JobStatus == 5"))) == 2)
    follow(here, Kind.RELEASE, id, "A")
    follow(here, Kind.FIT, id, jobs=2)
    here.await_state(id, "failed")
    told = here.client.why(str(id), "B")
    assert (told["ad"]["DAGScript"], told["ad"]["ErrorLine"], told["reasons"][1]) == (
        "POST",
        "no luck",
        "  | no luck",
    )
    here.write("mended", "")
    follow(here, Kind.RESUME_DAG, id)
    follow(here, Kind.FIT, id)
    succeed(here, id)


@follows(Kind.MEND_REQUEST)
def test_requests_that_slurm_refuses(away, follow):
    extras = "batch_extra_submit_args = --comment 'a b' --constraint=none-has-it"
    requests = ("batch_queue = nosuch", "request_cpus = 500", extras)
    ids = [away.submit("true", request, "--site", "east", count=2) for request in requests]
    for id in ids:
        follow(away, Kind.MEND_REQUEST, id, jobs=2)
    succeed(away, *ids)
    assert values(away, ids[2], "BatchExtraSubmitArgs") == ["--comment 'a b'"] * 2


@follows(Kind.RESCHEDULE, Kind.OTHER_SITE, Kind.LOOK)
def test_jobs_that_another_site_would_run(away, slurm, follow):
    config = away.home / "config.toml"
    alone = config.read_text()
    west = f'batch = "fork"\nworkdir = "{away.root}/west"\nattributes = {{ Speed = 2 }}'
    with slurm.replace("sbatch", '"$real" --begin=now+1hour "$@"'):
        late = away.submit("true", "rank = Speed", count=2)
        until(lambda: values(away, late, "GridState") == ["queued"] * 2)
    assert away.client.why(str(late))["advice"][0]["kind"] == "wait"
    away.configure("west", west)
    away.client.probe_site("west")
    follow(away, Kind.RESCHEDULE, late, jobs=2)
    succeed(away, late)

    orphans = away.submit("true", "hold = true", "--site", "west", count=2)
    nowhere = away.submit("true", "request_licences = 1", "--site", "east")
    assert "east" in follow(away, Kind.LOOK, nowhere).stdout
    config.write_text(alone)
    away.client.act("release", [str(orphans)])
    follow(away, Kind.OTHER_SITE, orphans, jobs=2)
    succeed(away, orphans)


@follows(Kind.LOG_IN, Kind.TEST_SITE, Kind.START_GLIDEIN)
def test_a_site_that_needs_a_login_a_look_or_a_glidein(grid, make_sshd, follow):
    sshd = make_sshd(ASKS_FOR_CODE)
    grid(*adding(sshd, "asyncssh"))
    id = grid.submit("true")
    follow(grid, Kind.LOG_IN, id, run=lambda *words: at_terminal(grid, words, ("assword", sshd.issue_code())))
    succeed(grid, id)

    id = grid.submit("true", "requirements = Glidein =!= undefined")
    follow(grid, Kind.START_GLIDEIN, id)
    succeed(grid, id)
    grid.client.stop_glideins()

    other = make_sshd()
    grid("site", "add", "south", other.alias, "--ssh-config", other.ssh_config, "--workdir", other.workdir)
    other.kill()
    id = grid.submit("true", "", "--site", "south")

    def once_it_is_back(*words):
        other.start()
        return grid(*words)

    follow(grid, Kind.TEST_SITE, id, run=once_it_is_back)
    succeed(grid, id)
