"""Remote I/O with HTCondor's `condor_chirp`, with htchirp and with our client, here and on real Slurm."""

import json
import random
import shutil
import stat
from pathlib import Path

import htchirp
import pytest

from tests.e2e.pool_user import ONLY_IN_POOL, Site
from tests.researcher import until
from tests.testbeds.htcondor import RELEASE
from tests.testbeds.machine import find_program

WANT = "want_io_proxy = true\n"
DATA = random.Random(1).randbytes(300_000)


@pytest.fixture(scope="module")
def north(module_grid, slurm):
    return Site(module_grid, "north", slurm)


@pytest.fixture
def grid(module_grid):
    with module_grid.turn():
        yield module_grid


@pytest.fixture
def real():
    """Shell text that defines the command `real`."""
    program = find_program(str(RELEASE / "libexec/condor/condor_chirp"), "HTCondor")
    return f'real() {{ {program} "$@"; }}\n'


def ended(grid, cluster):
    ad = grid.await_state(f"{cluster}.0", "completed", "failed", "held")
    assert ad["GridState"] == "completed", ad.get("HoldReason") or grid.read(f"err.{cluster}.0")
    return ad


def messages(grid, cluster):
    return [event["text"] for event in grid.client.events(f"{cluster}.0") if event["kind"] == "noted"]


@pytest.mark.parametrize("route", ["batch", "glide-in"])
def test_all_three_clients_reach_the_folder_the_ad_and_the_log(grid, north, real, route):
    (grid.folder / "big data").write_bytes(DATA)
    grid.write("notes", "mine\n")
    (grid.folder / "way out").symlink_to(grid.home)
    shutil.copy(Path(htchirp.__file__).with_name("htchirp.py"), grid.folder)
    grid.write(
        "client.py",
        r"""
        from htchirp import HTChirp
        with HTChirp() as chirp:
            assert chirp.getfile("big data", "got") == 300000
            chirp.mkdir("made")
            assert chirp.putfile("got", "made/a\\ b\nc") == 300000
            chirp.rename("made/a\\ b\nc", "made/py")
            assert chirp.getdir("made") == ["py"] and chirp.getlongdir("made")["py"]["size"] == 300000
            chirp.write(b"abcdef", "made/small", "wc", offset=1, stride_length=2, stride_skip=3)
            assert chirp.read("made/small", 99) == b"\0ab\0cd\0ef"
            assert chirp.read("made/small", 99, 1, 1, 3) == b"ace"
            chirp.set_job_attr_delayed("ChirpRate", "-1.5")
            assert chirp.get_job_attr_delayed("chirprate") == "-1.5"
            for call, error in (
                (lambda: chirp.stat("../anything"), chirp.NotAuthorized),
                (lambda: chirp.getdir("way out"), chirp.NotAuthorized),
                (lambda: chirp.stat("absent"), chirp.DoesntExist),
                (lambda: chirp.rmdir("made"), chirp.NotEmpty),
                (lambda: chirp.set_job_attr("Cmd", '"/bin/id"'), chirp.NotAuthorized),
                (lambda: chirp.set_job_attr("Some", "1 +"), chirp.InvalidRequest),
            ):
                try:
                    call()
                except error:
                    continue
                raise SystemExit(f"no {error}")
        """,
    )
    script = r"""
        set -e
        /usr/bin/python3 client.py
        real get_job_attr Colour
        real get_job_attr Absent
        real set_job_attr Said '"a \\ \"b\""'
        real get_job_attr Said
        real ulog 'half way'
        real read -offset 1 notes 3 | head -c 3
        real stat notes | grep ^size
        real fetch 'way out/config.toml' - 2>&1 && exit 1
        condor_chirp fetch ../x - 2>&1 || true
        echo added | condor_chirp put -mode wa - notes
        condor_chirp get_job_attr ChirpRate
        condor_chirp remove made/small
        real fetch 'big data' copy
        real set_job_attr Last 7
        real put copy 'made/at the end'
    """
    if route == "glide-in":
        north.start("--cpus", "1", "--idle", "2")
    commands = f'{WANT}+Colour = "red"\nlog = log\ntransfer_input_files = client.py, htchirp.py\n'
    commands += f'transfer_output_files = ""\n{ONLY_IN_POOL * (route == "glide-in")}'
    ad = ended(grid, cluster := grid.submit(real + script, commands, "--site", "north"))
    assert grid.read(f"out.{cluster}.0").splitlines() == [
        '"red"',
        "UNDEFINED",
        r'"a \\ \"b\""',
        "inesize: 5",
        "chirp: couldn't getfile: Permission denied",
        "condor_chirp fetch ../x -: a job may not use that (-2)",
        "-1.5",
    ]
    assert (ad["Said"], ad["ChirpRate"], ad["Last"]) == ('a \\ "b"', -1.5, 7)
    assert {path.name: path.read_bytes() for path in (grid.folder / "made").iterdir()} == {
        "py": DATA,
        "at the end": DATA,
    }
    assert grid.read("notes") == "mine\nadded\n"
    until(lambda: "\n005 " in grid.read("log"))
    events = [line for line in grid.read("log").splitlines() if line[:3] in ("001", "008", "005")]
    assert [line[:3] for line in events] == ["001", "008", "005"] and events[1].endswith(" half way")


def test_updates_wait_for_the_manager_and_file_calls_fail(grid, north):
    script = f"""
        condor_chirp set_job_attr Progress '"3 of 8"'
        condor_chirp ulog first
        {north.gate("away")}
        condor_chirp set_job_attr Progress 100
        condor_chirp ulog second
        echo late | condor_chirp put - late
        echo $? >>{north.notes}/ended
    """
    (north.notes / "ended").touch()
    (north.notes / "ended").chmod(0o666)
    commands = WANT + "on_exit_hold = Progress != 100"
    clusters = [grid.submit(script, commands, "--site", site) for site in ("north", "local")]
    for cluster in clusters:
        until(lambda cluster=cluster: messages(grid, cluster))
        assert "progress 3 of 8" in grid("q", f"{cluster}.0").stdout
    assert "1 job, as with want_io_proxy" in grid("q").stdout
    grid.kill_manager()
    north.open("away")
    until(lambda: north.marks("ended") == ["1", "1"])
    north.restart_manager()
    for cluster in clusters:
        assert ended(grid, cluster)["Progress"] == 100
        assert messages(grid, cluster) == ["first", "second"]
        assert "the manager does not answer" in grid.read(f"err.{cluster}.0")
    assert not (grid.folder / "late").exists()


def test_only_the_cookie_gets_in_and_the_proxy_lasts_through_a_checkpoint(grid):
    script = f"""
        [ -e again ] || {{ touch again; condor_chirp ulog before; exit 85; }}
        condor_chirp ulog after
        condor_chirp set_job_attr Config "\\"$_CONDOR_CHIRP_CONFIG\\""
        until [ -e {grid.folder}/enough ]; do sleep 0.1; done
    """
    cluster = grid.submit(script, WANT + "checkpoint_exit_code = 85", "--site", "local")
    config = Path(until(lambda: grid.job(f"{cluster}.0").get("Config")))
    assert stat.S_IMODE(config.stat().st_mode) == 0o600
    host, port, cookie = config.read_text().split()
    assert host == "127.0.0.1"
    with pytest.raises(htchirp.HTChirp.NotAuthenticated):
        htchirp.HTChirp(host, port, cookie=cookie[:-1])
    with htchirp.HTChirp(host, port, cookie=cookie) as chirp:
        assert json.loads(chirp.get_job_attr("ClusterId")) == cluster
        for number in range(200):  # more than can wait
            chirp.ulog(str(number))
        chirp.write(b"", "enough", "wc")
    ended(grid, cluster)
    assert messages(grid, cluster) == ["before", "after", *map(str, range(200))]
    assert not [one for one in grid.processes() if "chirpproxy" in " ".join(one.cmdline())]


def test_where_it_cannot_work_the_user_is_told(grid, slurm):
    address = f"127.0.0.1:{slurm.sshd.reserve_ports()[0]}"
    grid.configure("bare", 'batch = "fork"\npython = "python0"')
    grid.configure("far", f'gateway = "gridmanager https://{address}"')
    ad = grid.await_state(grid.submit("true", WANT, "--site", "bare"), "held")
    assert "want_io_proxy needs Python, and found no python0" in ad["HoldReason"]
    refusal = grid("run", "--site", "far", "-s", WANT, "--", "true", code=None)
    assert refusal.returncode and "want_io_proxy does not work through a gateway" in refusal.stderr
