"""A site's state follows real OpenSSH servers as they stop, freeze and return."""

from tests.researcher import until


def test_the_state_of_a_site_is_never_stale(grid, make_sshd):
    servers = {name: make_sshd() for name in ("tested", "idle", "frozen")}
    for name, sshd in servers.items():
        grid("site", "add", name, sshd.alias, "--ssh-config", sshd.ssh_config, "--workdir", sshd.workdir)

    def await_states(state):
        until(lambda: {grid.site(name)["State"] for name in servers} == {state}, 120, f"all to be {state}")

    job = grid.submit("sleep 600", "", "--site", "frozen")
    grid.await_state(job, "running")
    servers["tested"].kill()
    assert "Connection refused" in grid("site", "test", "tested", code=1).stdout
    servers["idle"].kill()
    frozen = servers["frozen"].freeze()
    await_states("unreachable")
    for process in frozen:
        process.resume()
    for sshd in servers.values():
        sshd.start()
    await_states("ready")
    grid("rm", job)
    grid.await_state(job, "removed")


def test_jobs_get_the_python_that_was_named_last(grid, slurm, python39):
    grid.add_site("north", slurm)
    first = grid.submit('echo "$P"', 'environment = "P=$$(Python)"')
    grid("wait")
    grid.configure("north", f'python = "{python39}"')
    second = grid.submit('echo "$P"', 'environment = "P=$$(Python)"')
    grid("wait")
    assert grid.read(f"out.{first}.0") != grid.read(f"out.{second}.0") == f"{python39}\n"
