"""The same jobs give the same results on every route. Slurm, Apptainer and the second manager are real."""

import contextlib
import os
import re
import tempfile
import textwrap
from pathlib import Path

import pytest

from tests.e2e.launch_cases import CASES, CONTAINER, HOOKS, SETTINGS, USUAL, WRAPPED, Case
from tests.e2e.project_cases import *  # noqa: F403
from tests.e2e.stage_out_cases import *  # noqa: F403
from tests.processes import Pid
from tests.researcher import Researcher, until
from tests.testbeds.containers import APPTAINER, make_root
from tests.testbeds.machine import make_folder, write_file

HERE = ["pool", "batch job here"]
ELSEWHERE = ["glide-in", "batch job", "parked", "second manager"]
ATTRIBUTES = ("ExitCode", "ExitSignal", "HoldReasonCode", "NumJobStarts", "OutputSkipped", "HookWarning")
CORES = 4


class Route:
    """A user whose jobs all take one route. `shared` is the folder that the cases call SITE."""

    def __init__(self, name, grid, shared, request):
        self.name, self.grid, self.shared = name, grid, shared
        self.site = "local" if name == "pool" else "north"
        self.workdir = grid.root / "home"
        """Where the results of a job outside the pool wait to be fetched."""
        if name == "second manager":
            peer = request.getfixturevalue("peer")
            grid.env |= peer.env
            grid("site", "add", "north", peer.target, *peer.options)
            self.workdir = peer.operator.home / "spool"
        elif name in ELSEWHERE:
            self.workdir = grid.add_site("north", request.getfixturevalue("slurm"))
        own = {"pool": f"max_jobs = {CORES}", "batch job here": 'batch = "fork"', "second manager": ""}
        grid.configure(self.site, own.get(name, 'relay_address = "127.0.0.1"'))
        with (grid.home / "config.toml").open("a") as config:
            settings = textwrap.dedent(SETTINGS).replace("NAME", self.site)
            config.write(self.fill(settings).replace("TOOLS", str(APPTAINER.parent)))
            config.write('[pool]\nlisten = "127.0.0.1"\n')
        for hook, text in HOOKS.items():
            write_file(shared / hook, self.fill(f"#!/bin/sh\n{text}\n"), 0o755)
        make_folder(shared / "own").chmod(0o777)
        write_file(shared / "own/stream", "from an earlier job\n", 0o666)
        if name in ("glide-in", "parked"):
            grid("glidein", "start", "north", "--cpus", CORES, "--time", "20m")
            until(grid.client.slots)

    @property
    def shares(self):
        """Whether its jobs share large files. They do not at a gateway, or as root, whom no mode stops."""
        return self.name != "second manager" and (self.name not in HERE or os.getuid() != 0)

    def fill(self, text):
        return text.replace("SITE", str(self.shared))

    @contextlib.contextmanager
    def taken(self):
        """Jobs that become idle in this block take the route."""
        if self.name != "parked":
            yield
            return
        gate = Path(tempfile.mkdtemp(dir=self.shared))  # parked jobs get only room that the manager leaves
        gate.chmod(0o755)
        cores = f"request_cpus = {self.grid.client.slots()[0]['Cpus']}"
        self.grid.await_state(self.grid.submit(f"while [ -e {gate} ]; do sleep 0.1; done", cores), "running")
        yield
        self.grid("glidein", "park", "north")
        gate.rmdir()

    def submit(self, cases):
        """Returns their job ids."""
        statements, used = [], {}
        for name, case in cases.items():
            for path, (text, mode) in case.given.items():
                self.grid.write(f"{name}/{path}", text, mode)
            self.grid.write(f"{name}/job", self.fill(f"#!/bin/sh\n{case.script}\n"), 0o755)
            own = dict(line.split(" = ", 1) for line in self.fill(case.commands).splitlines())
            commands = {"initialdir": name, "output": "out", "error": "err", "+Case": f'"{name}"'} | own
            program = own.get("executable", "job")
            commands["executable"] = f"{name}/{program}" if program in (*case.given, "job") else program
            statements += [*(f"{key} = {value}" for key, value in (used | commands).items()), "queue"]
            used |= dict.fromkeys(commands, "")
        self.grid.write("cases.sub", "\n".join(statements))
        with self.taken():
            cluster = self.grid.json("submit", "cases.sub", "--site", self.site)["cluster"]
        return {name: f"{cluster}.{number}" for number, name in enumerate(cases)}

    def seen(self, id, name, case):
        ad = self.grid.await_state(id, "completed", "failed", "held", seconds=180)
        batch_id = {"pool": "", "glide-in": "", "parked": r"parked\..*"}.get(self.name, r"\d.*")
        assert re.fullmatch(batch_id, ad.get("GridJobId", "")), f"it took another route: {ad}"
        folder = self.grid.folder / name
        files = {
            str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()
        }
        seen = {key: ad[key] for key in ATTRIBUTES if key in ad} | {"state": ad["GridState"]}
        seen |= {"out": files.pop("out", None), "err": files.pop("err", None)}
        del files["job"]
        seen["made"] = {path: text for path, text in files.items() if text != case.given.get(path, [None])[0]}
        if "HoldReason" in ad:
            seen["reason"] = re.fullmatch(r".*? at \w+: (.*)\. Mend that, .*", ad["HoldReason"])[1]
        if "stamps" in case.sees:
            found = {path: (folder / path).stat() for path in case.sees["stamps"]}
            seen["stamps"] = {path: (each.st_mode & 0o777, each.st_mtime) for path, each in found.items()}
        if "usage" in case.sees:
            usage = ad["MemoryUsage"], ad["DiskUsage"], ad["RemoteUserCpu"] + ad["RemoteSysCpu"]
            seen["usage"] = (57 <= usage[0] < 140 and 2900 < usage[1] < 3200 and usage[2] > 0) or usage
        if "small" in case.sees:  # and not the size of whatever started it
            seen["small"] = ad["MemoryUsage"] < 12 or ad["MemoryUsage"]
        return {key: value for key, value in seen.items() if value is not None}

    def check(self, id, name, case):
        expected = {key: value for key, value in (USUAL | case.sees).items() if value is not None}
        expected |= {key: self.fill(expected[key]) for key in ("reason", "HookWarning") if key in expected}
        if self.name == "second manager":  # a gateway counts a start before any hook can refuse it
            expected["NumJobStarts"] = 1
        seen = self.seen(id, name, case)
        assert seen == expected, str(seen)


@pytest.fixture(
    scope="module", params=[*HERE, *(pytest.param(name, marks=pytest.mark.testbed) for name in ELSEWHERE)]
)
def route(request):
    with Researcher() as grid, tempfile.TemporaryDirectory(prefix="grid-site-") as shared:
        Path(shared).chmod(0o777)
        yield Route(request.param, grid, Path(shared).resolve(), request)
        grid.client.act("remove")
        if request.param in ("glide-in", "parked"):
            grid("glidein", "stop")
            until(lambda: not grid.client.glideins()["glideins"])
        until(lambda: not list(grid.client.jobs()))
        assert "Traceback" not in grid.log(), grid.log()


@pytest.fixture(scope="module")
def ids(route):
    return route.submit(CASES)


@pytest.mark.parametrize("name", CASES)
def test_a_job_ends_alike(route, ids, name):
    route.check(ids[name], name, CASES[name])


def test_a_job_that_is_stopped_leaves_no_process_and_its_hook_is_told(route):
    fates, script = route.shared / "fates", "sleep 600 & echo $! >SITE/pid.$1; wait"
    write_file(fates, "", 0o666)
    cases = {
        action: Case(script, f'+HookKeyword = "noted"\narguments = {action}') for action in ("hold", "remove")
    }
    for number, (action, id) in enumerate(route.submit(cases).items()):
        mark = route.shared / f"pid.{action}"
        pid = Pid(until(lambda mark=mark: mark.exists() and mark.read_text().strip()))
        route.grid.await_state(id, "running")
        route.grid.client.act(action, [id])
        route.grid.await_state(id, "held", "removed")
        # A gateway tells its node nothing of why a job must stop.
        assert fates.read_text().split()[number:] == ["evict" if route.name == "second manager" else action]
        until(pid.has_ended)


@pytest.mark.testbed
def test_a_container_sees_only_its_own_job(route):
    make_root(route.shared / "image")
    wait = "until [ -e SITE/seen ]; do sleep 0.1; done"
    neighbour = Case(wait, "scitokens_file = token", given={"token": ("another\n", 0o600)})
    ids = route.submit({"neighbour": neighbour, "container": CONTAINER})
    route.grid.await_state(ids["container"], "completed", "failed", "held")
    (route.shared / "seen").touch()
    route.check(ids["container"], "container", CONTAINER)
    route.check(ids["neighbour"], "neighbour", neighbour)


def test_what_passes_the_budget_is_kept_until_it_is_fetched(route):
    grid, folder = route.grid, route.grid.folder / "flood"
    grid.configure(route.site, "output_files = 20")
    case = Case("mkdir tools; cd tools; seq 30 | xargs touch -d @1000000000; echo 1 >../result")
    (id,) = route.submit({"flood": case}).values()
    waited = grid("wait", id).stderr
    assert (folder / "result").read_text() == "1\n"
    if route.name != "second manager":  # a gateway has no lasting folder
        told = f"0 B in 31 files kept at {route.site} (tools)"
        assert all(told in text for text in (waited, grid("q").stdout, grid("history", id).stdout))
        assert not (folder / "tools").exists()
        grid("fetch", id)
    assert [path.stat().st_mtime for path in (folder / "tools").iterdir()] == [1e9] * 30
    assert "KeptOutputs" not in grid.job(id)


def test_a_wrapper_starts_each_job(route):
    route.grid.configure(route.site, route.fill('wrapper = "SITE/wrap"'))
    for name, id in route.submit(WRAPPED).items():
        route.check(id, name, WRAPPED[name])


def test_a_job_gets_its_files_as_they_were_at_the_submit_with_their_times(route):
    grid, large = route.grid, "x" * (1 << 20) + "!"
    given = {"edited": "as submitted\n", "tree/deleted": "deleted\n", "tree/large": large}
    script = "cat edited tree/deleted; tail -c 1 tree/large; ls tree; stat -c %.9Y edited tree/*"
    for number, (name, text) in enumerate(given.items()):
        os.utime(grid.write(f"frozen/{name}", text), ns=(0, 10**18 + 250_000_000 * number))
    grid.write("frozen/job", f"#!/bin/sh\n{script}\n", 0o755)
    lines = ["initialdir = frozen", "executable = frozen/job", "transfer_input_files = edited, tree"]
    grid.write("frozen.sub", "\n".join([*lines, "output = out", "hold = true", "queue"]))
    cluster = grid.json("submit", "frozen.sub", "--site", route.site)["cluster"]
    for name in ("job", "edited", "tree/large", "tree/added"):
        grid.write(f"frozen/{name}", "exit 1\n")
    (grid.folder / "frozen/tree/deleted").unlink()
    with route.taken():
        grid("release", cluster)
    grid("wait", cluster)
    times = ["1000000000.000000000", "1000000000.250000000", "1000000000.500000000"]
    assert grid.read("frozen/out").splitlines() == ["as submitted", "deleted", "!deleted", "large", *times]
    assert grid.read("frozen/edited") == grid.read("frozen/tree/large") == "exit 1\n"
