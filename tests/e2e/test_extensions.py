"""What extends the manager itself: route hooks, submit rules, produced settings and entry points."""

import tomllib

import pytest

from tests.e2e.manual import configure, examples, home, install, lines, program
from tests.e2e.pool_members import await_file, finish
from tests.processes import Pid
from tests.researcher import until

BATCH = "universe = grid\ngrid_resource = batch fork"


@pytest.fixture(scope="module")
def extended(module_grid):
    """The manual's package, laid out as an installer would, and a broken one beside it."""
    files, folder = examples("A dialect"), module_grid.root / "packages"
    project = tomllib.loads(files["pyproject.toml"])["project"]
    (info := folder / "grid_extras-1.0.dist-info").mkdir(parents=True)
    (folder / "grid_extras.py").write_text(files["grid_extras.py"])
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    groups = {name: points | {"broken": "no_such:thing"} for name, points in project["entry-points"].items()}
    text = "".join(
        f"[{name}]\n" + "".join(f"{k} = {v}\n" for k, v in own.items()) for name, own in groups.items()
    )
    (info / "entry_points.txt").write_text(text)
    module_grid.env["PYTHONPATH"] = str(folder)
    return module_grid


@pytest.fixture
def grid(extended):
    with extended.turn():
        yield extended


def test_routes_translate_and_finalize(grid):
    configure(grid, install(grid, "Route hooks"))
    checked = "+Checked = true\n"
    jobs = grid.submit('echo "$@"', checked), grid.submit('echo "$@"', checked + BATCH, "--site", "local")
    finish(grid, *jobs, other := grid.submit('echo "$@"'))
    assert [grid.read(f"out.{id}.0") for id in (*jobs, other)] == ["--verify 0\n", "--verify 0\n", "0\n"]
    assert [grid.job(id).get("Verified") for id in (*jobs, other)] == [True, True, None]
    assert grid.job(jobs[0])["Arguments"] == "0"


def test_route_hooks_that_fail_hang_or_meet_a_restart(grid):
    configure(grid, install(grid, "Route hooks"))
    program(
        grid, "translate", "head -n 1 >~/route; [ -e ~/hang ] && echo $$ >~/hang && sleep 600; cat ~/answer"
    )
    program(grid, "finalize", "echo not yet >&2; exit 4")
    (answer := home(grid) / "answer").write_text("GridUser = 1\n")
    id = str(grid.submit("echo >>~/runs; echo done", "+Checked = true"))
    assert (
        "the TRANSLATE_JOB hook ~/hooks/translate changed 'GridUser'"
        in grid.await_state(id, "held")["HoldReason"]
    )
    assert lines(home(grid) / "route") == ['[Name = "checked"; Site = "local"]']

    (hang := home(grid) / "hang").touch()
    grid.client.act("release", [id])
    pid = Pid(await_file(hang))
    grid.client.act("hold", [id])
    grid.await_state(id, "held")
    until(pid.has_ended)

    hang.unlink()
    answer.write_text("Extra = 1\n")
    grid.client.act("release", [id])
    ad = grid.await_state(id, "held")
    assert "the JOB_FINALIZE hook ~/hooks/finalize exited with 4: not yet" in ad["HoldReason"]
    assert ad["HoldReasonCode"] == 19 and grid.read(f"out.{id}.0") == "done\n"

    program(
        grid,
        "finalize",
        "[ -e ~/hang ] && exec echo Tries = $(grep -c '^Extra = 1'); echo $$ >~/hang; sleep 600",
    )
    grid.client.act("release", [id])
    pid = Pid(await_file(hang))
    grid.stop()
    until(pid.has_ended)
    finish(grid, id)
    assert grid.job(id)["Tries"] == 1 and len(lines(home(grid) / "runs")) == 1


def test_submit_rules_give_defaults_and_refuse(grid):
    configure(grid, install(grid, "Submit rules"))
    id = grid.submit("true", "hold = true\nrequest_memory = 1 + 64 * $(Process)", count=2)
    assert [(ad["BatchProject"], ad["RequestMemory"]) for ad in grid.jobs(id)] == [
        ("astro", 64),
        ("astro", 128),
    ]
    file = grid.write("big.sub", "executable = /bin/true\nrequest_cpus = $(n)\nqueue n in 1 65")
    assert "rule 2 in config.toml refuses the job: no site has more" in grid("submit", file, code=2).stderr
    assert len(list(grid.client.jobs())) == 2


def test_a_rule_sees_each_job_of_a_series(grid):
    configure(grid, """[[submit.rules]]\nrequire = 'Arguments =!= "177"'""")
    file = "executable = /bin/true\nhold = true\narguments = $(Process)\nqueue {}"
    assert "refuses the job" in grid("submit", grid.write("a.sub", file.format(178)), code=2).stderr
    id = grid.json("submit", grid.write("a.sub", file.format(177)))["cluster"]
    assert grid.job(f"{id}.176")["Arguments"] == "176"
    configure(grid)


def test_a_program_gives_settings(grid):
    settings = install(grid, "Settings from a program"), "[sites.local.attributes]\nRoom = 4"
    configure(grid, *settings)
    assert (grid.site("local")["Kernel"], grid.site("local")["Room"]) == ("Linux", 4)
    program(grid, "settings", "echo the database is down >&2; exit 1")
    configure(grid, *settings)
    assert "include_command ~/hooks/settings exited with 1: the database is down" in grid("q", code=2).stderr
    configure(grid)


def test_a_package_adds_a_dialect_and_a_function(grid):
    configure(grid)
    (home(grid) / ".use-nohup").touch()
    grid("site", "add", "mine", "local")
    assert grid.site("mine")["BatchSystem"] == "nohup"
    id = grid.submit("echo $NOHUP_ID", "requirements = isPrime(ProcId + 1) && isError(broken())", count=2)
    finish(grid, f"{id}.1")
    assert grid.read(f"out.{id}.1") == grid.job(f"{id}.1")["GridJobId"] + "\n"
    assert grid.job(f"{id}.0")["GridState"] == "idle"
    assert "the function broken (no_such:thing) failed" in grid.log()
    said = grid("site", "add", "other", "batch broken", code=None)
    assert said.returncode and "the dialect broken (no_such:thing) cannot be loaded" in said.stderr
    file = grid.write(
        "named.sub", "executable = /bin/true\nuniverse = grid\ngrid_resource = batch NOHUP\nqueue"
    )
    assert grid.json("submit", file, "--dry-run")[0]["ad"]["GridResource"] == "batch nohup"
