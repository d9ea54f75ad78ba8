"""What the pool keeps across an eviction, and what it refuses to go on with. The startds are real."""

from tests.credentials.peers import make_token
from tests.e2e.pool_members import await_file, configure_pool, desktop, finish, states
from tests.folders import matching
from tests.researcher import until


def test_a_default_checkpoint_has_folders_and_dotfiles(grid):
    grid.write("data/log", "given\n")
    script = f"""
        if [ ! -e .seed ]; then
            mkdir state; echo deep >state/x; echo hidden >.seed; echo changed >>data/log
            exit 85
        fi
        [ -e {grid.folder}/go ] || sleep 200
        cat state/x .seed data/log
    """
    cluster = grid.submit(script, "checkpoint_exit_code = 85\ntransfer_input_files = data")
    until(lambda: matching(grid.home, f"store/roots/checkpoints/{cluster}.0"))
    grid("hold", cluster)
    grid.await_state(cluster, "held")
    (grid.folder / "go").touch()
    grid("release", cluster)
    grid("wait", cluster)
    assert grid.read(f"out.{cluster}.0") == "deep\nhidden\ngiven\nchanged\n"
    assert grid.job(cluster)["NumJobStarts"] == 2


def test_a_job_that_ends_its_own_startd_is_held(grid):
    cluster = grid.submit("kill -TERM $PPID; sleep 200")
    assert "evicted 20 times in a row" in grid("wait", cluster, code=1).stderr
    assert grid.job(cluster)["NumJobStarts"] == 20


def test_an_untrusted_invitation_gets_no_token_and_a_drain_revokes_it(grid):
    configure_pool(grid)
    grid("glidein", "invite", "lab", "--cpus", 2)
    grid.write("token", make_token(3600), 0o600)
    at_lab = 'requirements = TARGET.Site == "lab"\n'
    with_token = grid.submit("true", at_lab + "scitokens_file = token")
    script = f"echo >{grid.folder}/up; until [ -e {grid.folder}/go ]; do sleep 0.1; done"
    plain = grid.submit(script, at_lab)
    with desktop(grid, "lab.pyz") as startd:
        await_file(grid.folder / "up")
        assert states(grid, with_token) == ["idle"]
        grid.kill_manager()  # so the drain finds no link
        grid("glidein", "stop", "lab", "--drain")
        (grid.folder / "go").touch()
        finish(grid, plain)
        startd.wait(90)
    until(lambda: not grid.client.glideins()["glideins"])
    with desktop(grid, "lab.pyz") as late:
        grid("glidein", "invite", "other")  # opens the port again
        assert late.wait(90) == 1
    assert grid.job(plain)["NumJobStarts"] == 1


def test_limits_on_auto_must_be_amounts(grid):
    assert "limit on glide-ins" in grid("glidein", "auto", "--max", 0, code=2).stderr
    for hours in ("inf", "nan", "-5"):
        assert "'core_hours' must be" in grid("glidein", "auto", "--core-hours", hours, code=2).stderr
