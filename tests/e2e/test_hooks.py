"""Hooks on real startds and in real batch jobs. The programs are the manual's, and ones that misbehave."""

import pytest

from tests.e2e.manual import configure, home, install, lines, program
from tests.e2e.pool_members import await_file, desktop, finish
from tests.processes import Pid
from tests.researcher import until

BATCH = "universe = grid\ngrid_resource = batch fork"


@pytest.fixture
def grid(module_grid):
    with module_grid.turn():
        yield module_grid


def slots(grid, constraint):
    return until(lambda: grid.client.slots(constraint), what=constraint)


def test_a_wrapper_starts_pool_and_batch_jobs(grid):
    def both(script):
        return grid.submit(script), grid.submit(script, BATCH, "--site", "local")

    configure(grid, install(grid, "A job wrapper"))
    finish(grid, *(jobs := both('echo "$LICENCE_SERVER $1"')))
    assert [grid.read(f"out.{id}.0") for id in jobs] == ["licences.example.org 0\n"] * 2
    assert ["GridJobId" in grid.job(id) for id in jobs] == [False, True]

    (home(grid) / "maintenance").touch()
    for id in (jobs := both("true")):
        reason = grid.await_state(id, "held")["HoldReason"]
        assert "the job wrapper ~/hooks/wrap failed: the node is in maintenance" in reason

    (home(grid) / "hooks/wrap").unlink()
    grid.client.act("release")
    for id in jobs:
        assert "the job wrapper ~/hooks/wrap is missing" in grid.await_state(id, "held")["HoldReason"]


def test_job_hooks_prepare_watch_and_tidy(grid):
    configure(grid, install(grid, "Job hooks").replace('"5m"', "1"))
    script = 'test -d "$TMPDIR" && until [ -s ~/progress ]; do sleep 0.1; done; echo "$TMPDIR"; exit 3'
    hooked, plain = grid.submit(script, '+HookKeyword = "Scratch"'), grid.submit("ls -d tmp")
    assert grid.await_state(hooked, "failed")["ExitCode"] == 3
    assert grid.read(f"out.{hooked}.0").endswith("/tmp\n") and "HookWarning" not in grid.job(hooked)
    assert 'JobState = "Running"' in lines(home(grid) / "progress")
    grid.await_state(plain, "failed")
    assert lines(endings := home(grid) / "endings") == ['exit: ExitReason = "exited normally with status 3"']

    id = str(grid.submit("echo >>~/starts; sleep 600", '+HookKeyword = "scratch"'))
    for starts, (action, state) in enumerate([("hold", "held"), ("remove", "removed")], 1):
        until(lambda starts=starts: len(lines(home(grid) / "starts")) == starts)
        grid.client.act(action, [id])
        grid.await_state(id, state)
        assert lines(endings)[starts].startswith(f"{action}: ")
        grid.client.act("release", [id])


def test_a_bad_hook_affects_only_its_own_job(grid):
    held = {
        "hangs": ("sleep 600", "did not end within 1 s"),
        "fails": ("echo no licence >&2; exit 7", "exited with 7: no licence"),
        "babbles": ("echo hello there", "printed no ClassAd"),
        "floods": ("yes", "printed more than 1 MiB"),
        "garbles": ("echo Cmd = 3", "printed an ad that cannot run: its Cmd is not a string"),
        "objects": ("echo HookStatusCode = 5; echo 'HookStatusMessage = \"no\"'", "reported status 5: no"),
    }
    good = {
        "replaces": "cat; echo 'Cmd = \"/bin/echo\"'; echo 'Args = \"from hook\"'",
        "defers": "mkdir ~/deferred 2>/dev/null && echo HookStatusCode = 300; true",
        "lingers": "sleep 600 & echo $! >~/lingering",
    }
    settings = ["[sites.local.hooks.untidy]\njob_exit = \"sh -c 'echo full >&2; exit 1'\""]
    for name, script in ({name: script for name, (script, _) in held.items()} | good).items():
        program(grid, name, script)
        settings += [f'[sites.local.hooks.{name}]\nprepare_job = "~/hooks/{name}"']
        settings += ["timeout = 1"] * (name == "hangs")
    program(grid, "stuck", "echo $$ >~/stuck; sleep 600")
    configure(
        grid,
        "[sites.local]\nmax_jobs = 4",
        *settings,
        '[sites.local.hooks.stuck]\nprepare_job = "~/hooks/stuck"',
    )
    names = ["stuck", *held, *good, "untidy", "unknown"]
    submit = 'executable = /bin/true\noutput = $(k).out\n+HookKeyword = "$(k)"\nqueue k in ' + " ".join(names)
    cluster = grid.json("submit", grid.write("all.sub", submit))["cluster"]
    ids = {name: f"{cluster}.{number}" for number, name in enumerate(names)}

    for name, (_, reason) in held.items():
        ad = grid.await_state(ids[name], "held")
        assert f"the PREPARE_JOB hook ~/hooks/{name} {reason}" in ad["HoldReason"]
        assert (ad["HoldReasonCode"], ad["NumJobStarts"]) == (19, 0)
    finish(grid, *(ids[name] for name in (*good, "untidy")))
    assert grid.read("replaces.out") == "from hook\n"
    assert grid.job(ids["defers"])["NumSiteFaults"] == 1
    assert grid.job(ids["untidy"])["HookWarning"] == "the JOB_EXIT hook sh exited with 1: full"
    assert "the JOB_EXIT hook sh exited" in grid("why", ids["untidy"]).stdout
    assert grid.job(ids["unknown"])["GridState"] == "idle"
    assert "no hooks for the HookKeyword UNKNOWN" in grid("why", ids["unknown"]).stdout
    pids = [Pid(await_file(home(grid) / name)) for name in ("stuck", "lingering")]
    grid.client.act("remove", [ids["stuck"]])
    until(lambda: all(map(Pid.has_ended, pids)))


def test_a_job_never_runs_without_its_hooks(grid):
    program(grid, "count", 'DEPTH=$((DEPTH + 1)) exec "$@"')
    plain = '[sites.plain]\nbatch = "fork"\nwrapper = "~/hooks/count"\nhooks.x.job_exit = "touch seen"'
    bare = '[sites.bare]\nbatch = "fork"\npython = "python0"\nhooks.y.job_exit = "true"'
    configure(grid, plain, bare)
    file = grid.write("bad.sub", "executable = /bin/true\n+HookKeyword = x\nqueue")
    assert "in quotes" in grid("submit", file, code=2).stderr
    hooked = grid.submit("echo $DEPTH", '+HookKeyword = "x"', count=4)
    unknown = grid.submit("true", '+HookKeyword = "z"')
    pinned = grid.submit("true", '+HookKeyword = "x"', "--site", "bare")
    no_python = grid.submit("true", '+HookKeyword = "y"')
    finish(grid, hooked)
    assert {ad["AssignedSite"] for ad in grid.jobs(hooked)} == {"plain"}
    assert grid.read(f"out.{hooked}.0") == "1\n" and (grid.folder / "seen").exists()
    assert "no hooks for the HookKeyword X" in grid.await_state(pinned, "held")["HoldReason"]
    ad = grid.await_state(no_python, "held")
    assert "job hooks need Python, and found no python0" in ad["HoldReason"] and ad["NumJobStarts"] == 0
    assert grid.job(unknown)["GridState"] == "idle"
    assert "no hooks for the HookKeyword Z" in grid("why", unknown).stdout


def test_a_probe_adds_to_the_slot(grid):
    program(grid, "greedy", "echo Cpus = 1000")
    greedy = '[sites.local.probes.greedy]\ncommand = "~/hooks/greedy"\nevery = 0'
    configure(grid, install(grid, "Probes").replace('"5m"', "1"), greedy)
    id = grid.submit("true", "requirements = Data_HasGenomes")
    (slot,) = slots(grid, "Data_HasGenomes == false && HookErrors =!= undefined")
    assert slot["HookErrors"] == "the probe greedy ~/hooks/greedy printed Cpus, which a probe cannot set"
    assert slot["Cpus"] < 1000 and grid.job(id)["GridState"] == "idle"
    (home(grid) / "genomes").mkdir()
    finish(grid, id)
    program(grid, "genomes", "exit 1")
    slots(grid, 'Data_HasGenomes =?= undefined && regexp("genomes exited with 1", HookErrors)')


def test_work_is_fetched_from_another_system(grid):
    (inbox := home(grid) / "inbox").mkdir()
    command = f'Cmd = "/bin/sh"\nIwd = "{inbox}"\nOut = "said"\nEnv = "A=b c"\nArguments = "-c \'echo $A\'"\n'
    (inbox / "1.ad").write_text(f"Ticket = 1\n{command}")
    (inbox / "2.ad").write_text(f"Ticket = 2\n{command}RequestCpus = 100000\n")
    configure(grid, install(grid, "Fetched work").replace('"5m"', "1"))
    grid.client.sites()
    wanted = ["accept Ticket = 1", "claim ended Ticket = 1", "reject Ticket = 2"]
    until(lambda: sorted(lines(inbox / "log")) == wanted)
    assert lines(inbox / "said") == ["b c"] and not list(grid.client.jobs())
    program(grid, "fetch", "echo no such ad")
    slots(grid, 'regexp("FETCH_WORK hook ~/hooks/fetch printed no ClassAd", HookErrors)')
    finish(grid, grid.submit("true"))
    configure(grid)


def test_an_owner_names_hooks_and_powers_down(grid):
    """A stand-in for `systemctl` plays the sleep, until the test wakes it."""
    configure(grid)
    program(grid, "systemctl", 'echo "$1" >>~/slept; until [ -e ~/awake ]; do sleep 0.1; done')
    program(grid, "mark", 'OWNER=kim exec "$@"')
    program(
        grid, "tired", 'if [ -e ~/$1 ]; then echo Tired = true; else echo Tired = false; fi; echo "- end"'
    )
    program(grid, "note", "echo >>~/noted $1")
    program(grid, "long", "mv ~/offer ~/offered && echo 'Cmd = \"sleep\"' && echo 'Args = \"600\"'")
    power = install(grid, "Powering down").replace("> 30 * $(MINUTE)", ">= 0 && Tired")
    policy = f"""{power}
        HIBERNATE_CHECK_INTERVAL = 1
        LAB_HOOK_DIR = ~/hooks
        USER_JOB_WRAPPER = $(LAB_HOOK_DIR)/mark
        LAB_HOOK_JOB_EXIT = $(LAB_HOOK_DIR)/note
        LAB_HOOK_FETCH_WORK = $(LAB_HOOK_DIR)/long
        LAB_HOOK_REPLY_FETCH = $(LAB_HOOK_DIR)/note
        LAB_HOOK_EVICT_CLAIM = $(LAB_HOOK_DIR)/note claim
        STARTD_JOB_HOOK_KEYWORD = lab
        FetchWorkDelay = 1
        STARTD_CRON_JOBLIST = $(STARTD_CRON_JOBLIST) tired
        STARTD_CRON_TIRED_EXECUTABLE = $(LAB_HOOK_DIR)/tired
        STARTD_CRON_TIRED_ARGS = bedtime
        STARTD_CRON_TIRED_PERIOD = 1s
    """
    grid("glidein", "invite", "lab", "--policy", grid.write("lab.policy", policy), "--cpus", 1)
    with desktop(grid, "lab.pyz", PATH=f"{home(grid)}/hooks:{grid.env['PATH']}") as startd:
        (home(grid) / "bedtime").touch()
        slots(grid, 'Site == "lab" && State == "Owner"')
        assert await_file(home(grid) / "slept") == "suspend\n"
        id = grid.submit("echo $OWNER", '+HookKeyword = "lab"')
        (home(grid) / "bedtime").unlink()
        slots(grid, 'Site == "lab" && Tired == false')
        assert grid.job(id)["GridState"] == "idle"
        (home(grid) / "awake").touch()
        finish(grid, id)
        assert grid.read(f"out.{id}.0") == "kim\n"

        (home(grid) / "offer").touch()
        until(lambda: "accept" in lines(home(grid) / "noted"))
        startd.terminate()
        startd.wait()
        assert lines(home(grid) / "noted") == ["exit", "accept", "evict", "claim"]
