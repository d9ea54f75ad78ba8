"""Each command, on this computer's own site."""

import json
import signal

from tests.folders import files_in
from tests.researcher import until


def ids(ads):
    return [f"{ad['ClusterId']}.{ad['ProcId']}" for ad in ads]


def gated(grid):
    return f"until [ -e {grid.root}/go ]; do sleep 0.1; done"


def test_a_dry_run_needs_no_manager_and_an_override_wins(grid):
    grid.write("a.sub", "executable = /bin/echo\narguments = \"'a b' $(x)\"\nx = file\nqueue 2\n")
    jobs = grid.json("submit", "a.sub", "x=$(Process)", "--dry-run")
    assert [job["argv"] for job in jobs] == [["a b", "0"], ["a b", "1"]]
    assert "1.1  /bin/echo 'a b' file" in grid("submit", "a.sub", "--dry-run").stdout
    assert not grid.home.exists()
    queued = grid.json("submit", "-", "output=o.$(Process)", "--wait", input=grid.read("a.sub"))
    assert (queued, grid.read("o.1")) == ({"cluster": 1, "count": 2}, "a b file\n")


def test_a_wrong_submit_queues_nothing(grid):
    grid.write("in.0", "")
    grid.write("a.sub", "executable = /bin/cat\ninput = in.$(Process)\nqueue 2\n")
    refusal = grid("submit", "a.sub", code=2).stderr
    assert "a.sub, line 2" in refusal and "in.1" in refusal
    assert "nowhere" in grid("submit", "a.sub", "input=in.0", "--site", "nowhere", code=2).stderr
    assert grid.jobs() == []
    assert grid("submit", "a.sub", "input=in.0").stdout == "2 jobs submitted to cluster 1.\n"


def test_run(grid):
    done = grid(
        "run", "--", "sh", "-c", 'echo "$1"; echo err >&2; echo new >made; exit 7', "sh", "$(x) 'y'", code=7
    )
    assert (done.stdout, grid.read("unfinished/1.0/made")) == ("$(x) 'y'\n", "new\n")
    assert done.stderr == "err\ngrid: note: its files so far are in unfinished/1.0\n"
    assert grid("run", "--", "echo", "$$(OpSys)", "$$$([1])").stdout == "$$(OpSys) $$$([1])\n"
    grid.write("tool", "#!/bin/sh\necho $A; kill -SEGV $$\n", 0o755)
    assert grid("run", "-s", "environment=A=1", "./tool", code=128 + signal.SIGSEGV).stdout == "1\n"
    assert "not found" in grid("run", "--", "no-such-program", code=1).stderr
    assert grid("wait").stderr == "Finished: no jobs.\n"
    left = {path.name for path in (grid.home / "spool").iterdir()}
    assert left == {"provisional", "written", "outputs.sqlite", "outputs.sqlite-wal"}  # notes on outputs


def test_run_passes_on_what_is_piped_to_it(grid):
    assert grid("run", "--", "wc", "-l", input="line\n" * 5).stdout == "5\n"
    assert grid("run", "-n", "--", "wc", "-l", input="line\n").stdout == "0\n"
    assert list(grid.folder.iterdir()) == []


def test_a_programs_name_is_text(grid):
    tool = grid.write("$$(OpSys) $(x)", "#!/bin/sh\necho ran\n", 0o755)
    for program in (f"./{tool.name}", str(tool)):
        assert grid("run", "--", program).stdout == "ran\n"


def test_an_imported_variable_is_text(grid):
    grid.env["AWKWARD"] = text = "$$(OpSys) $$([1 + 1]) $(x) $ENV(HOME) $RANDOM_CHOICE(a,b)"
    assert grid("run", "-s", "getenv=AWKWARD", "--", "printenv", "AWKWARD").stdout == f"{text}\n"


def test_the_words_of_an_ads_template_are_text(grid):
    tool = grid.write("$$(OpSys)", '#!/bin/sh\necho "$@"\n', 0o755)
    words = ["$$(OpSys)", "$$([1 + 1])", "$(x)"]
    ad = grid.client.connection.call("POST", "ads/template", {"program": str(tool), "arguments": words})
    grid("wait", str(grid.client.submit_ads([ad | {"Iwd": str(grid.folder)}])["cluster"]))
    assert grid.read("stdout") == f"{' '.join(words)}\n"


def test_an_interrupted_run_removes_its_job(grid):
    with grid.start("run", "--", "sh", "-c", "echo begun; exec sleep 600") as run:
        assert run.stdout.readline() == "begun\n"
        run.send_signal(signal.SIGINT)
        assert run.wait() == 130
        assert "Traceback" not in run.stderr.read()
    grid.await_state("1.0", "removed")


def test_listings_and_the_exit_codes_of_wait(grid):
    grid.submit("exit $1", "batch_name = mixed", count=2)
    assert "1 failed (1.1): exit code 1" in grid("wait", "mixed", code=1).stderr
    grid("wait", "1.0")
    grid.submit(
        "", 'hold = true\n+RemoteWallClockTime = "text"\n+NumJobStarts = 1\nbatch_name = \x1b[2J', count=2
    )
    grid("wait", 2, code=1)
    grid.submit("sleep 600", "requirements = false")
    assert "matches no site" in grid("wait", 3, "--timeout", 0.1, code=124).stderr
    assert ids(grid.json("q")) == ["2.0", "2.1", "3.0"]
    assert ids(grid.json("q", "--all", "--constraint", "ProcId == 1")) == ["1.1", "2.1"]
    assert ids(grid.json("history", "--limit", 1)) == ["1.0"]
    table = grid("q").stdout
    assert table.splitlines()[1].split()[4:] == ["1", "1", "-", "-", "-", "-", "2"]
    assert "\x1b" not in table
    assert [row.split()[:2] for row in grid("q", 2).stdout.splitlines()[1:]] == [
        ["2.0", "held"],
        ["2.1", "held"],
    ]
    assert "--all" in grid("q", 1).stdout
    assert grid("rm", "--all").stdout == "3 jobs removed.\n"
    grid("wait", 3, code=1)


def test_hold_edit_release_and_rm(grid):
    grid.submit('echo "$1"; [ "$1" = quick ] || exec sleep 600', count=2)
    grid.await_state("1.0", "running")
    grid("hold", "1.0", "--reason", "wrong input")
    assert grid.await_state("1.0", "held")["HoldReason"] == "wrong input"
    grid("edit", "1.0", "arguments=quick", "+Colour=1+1")
    grid("rm", 1, "--constraint", "Colour =!= 2", "--reason", "not needed")
    assert grid("release", 1).stdout == "1 job released.\n"
    assert "1 removed (1.1): not needed" in grid("wait", 1, code=1).stderr
    assert (grid.read("out.1.0"), grid.job("1.0")["NumJobStarts"]) == ("quick\n", 2)
    assert "grid q --all 1" in grid("release", 1).stderr


def test_logs_follow_a_job_through_a_restart_of_the_manager(grid):
    grid.submit(f"echo first; {gated(grid)}; echo second; echo trouble >&2")
    with grid.start("logs", "1.0", "-f") as logs:
        assert logs.stdout.readline() == "first\n"
        grid.kill_manager()
        (grid.root / "go").touch()
        assert logs.communicate() == ("second\n", "trouble\n")
    assert grid("logs", 1).stdout == "first\nsecond\n"


def test_logs_follow_a_job_through_an_outage(grid, plain_host, make_relay):
    relay, gate = make_relay(plain_host.sshd), plain_host.sshd.workdir / f"{grid.root.name}.go"
    grid.add_site("far", plain_host, via=relay)
    grid.submit(f"echo first; until [ -e {gate} ]; do sleep 0.1; done; echo second")
    with grid.start("logs", "1.0", "-f") as logs:
        assert logs.stdout.readline() == "first\n"
        relay.cut()
        assert "note" in logs.stderr.readline()
        gate.touch()
        relay.restore()
        assert (logs.stdout.read(), logs.wait()) == ("second\n", 0)


def test_long_logs_are_whole_at_the_site_and_at_home(grid, plain_host):
    grid.add_site("far", plain_host)
    gate, text = plain_host.sshd.workdir / f"{grid.root.name}.go", "".join(f"{n}\n" for n in range(900_000))
    grid.submit(f"seq 0 899999; echo end >&2; until [ -e {gate} ]; do sleep 0.1; done")
    until(lambda: grid.client.output("1.0", "stderr", 0)["data"])
    for _ in ("running", "ended"):
        printed = grid("logs", "1.0")
        assert (printed.stdout == text, printed.stderr) == (True, "end\n")
        assert b"".join(grid.client.more_output("1.0", "stdout", 7, starts=1)) == text[7:].encode()
        assert not list(grid.client.more_output("1.0", "stdout", 7, starts=0))
        gate.touch()
        grid("wait")
    assert not list(grid.home.glob("spool/arriving-*"))


def test_exit_policies(grid):
    count = f"echo >>{grid.root}/runs; [ $(wc -l <{grid.root}/runs) = 2 ]"
    grid.submit(count, "max_retries = 5")
    grid.submit("exit 1", "max_retries = 2")
    grid.submit("exit 9", "max_retries = 2\nretry_until = 9")
    grid.submit("exit 4", "success_exit_code = 4")
    grid.submit("true", "on_exit_remove = NumJobStarts == 2")
    grid.submit(
        "exit 5", 'on_exit_hold = ExitCode == 5\non_exit_hold_reason = "five"\non_exit_hold_subcode = 55'
    )
    grid("wait", code=1)
    ads = grid.jobs()
    assert [(ad["GridState"], ad["NumJobStarts"]) for ad in ads] == [
        *(("completed", 2), ("failed", 3), ("failed", 1)),
        *(("completed", 1), ("completed", 2), ("held", 1)),
    ]
    assert [ads[-1][f"HoldReason{part}"] for part in ("", "Code", "SubCode")] == ["five", 3, 55]


def test_periodic_policies(grid):
    commands = """
        periodic_hold = JobStatus == 2 && NumJobStarts == 1
        periodic_hold_reason = "first start"
        periodic_release = HoldReasonCode == 3
        periodic_remove = JobStatus == 2 && NumJobStarts == 2
    """
    grid.submit("exec sleep 600", commands)
    grid.submit("", "hold = true")
    ad = grid.await_state("1.0", "removed")
    assert (ad["NumJobStarts"], ad["LastHoldReason"]) == (2, "first start")
    assert "PeriodicRemove" in ad["RemoveReason"]
    grid("edit", 2, "periodic_remove=time() > QDate")
    grid.await_state("2.0", "removed")


def test_priority_orders_the_jobs(grid):
    grid.configure("local", "max_jobs = 1")
    grid.submit(f"echo $1 >>{grid.root}/order", "priority = $CHOICE(Process, 0, 5, -1, 9)", "--wait", count=4)
    assert (grid.root / "order").read_text().split() == ["3", "1", "0", "2"]


def test_sites_are_added_listed_and_removed(grid, plain_host):
    workdir = grid.add_site("far", plain_host)
    assert {site["Name"] for site in grid.json("site", "list")} == {"far", "local"}
    grid.submit("exec sleep 600")
    assert grid.await_state("1.0", "running")["AssignedSite"] == "far"
    assert "--force" in grid("site", "remove", "far", code=2).stderr
    grid("rm", 1)
    grid("wait", 1, code=1)
    grid("site", "remove", "far")
    assert "far" not in grid("site", "list").stdout + (grid.home / "config.toml").read_text()
    until(lambda: not files_in(workdir), what="the site to be tidy")


WRONG_CALLS = {
    "submit": "Missing argument",
    "submit nothing.sub": "nothing.sub",
    "submit .": "Is a directory",
    "submit /bin/sh": "/bin/sh",
    "submit job0.sub word": "KEY=VALUE",
    "submit job0.sub request_memory=4XB": "request_memory",
    "submit job0.sub --timeout 5": "--wait",
    "run ./nothing": "no file",
    "run --site nowhere true": "nowhere",
    "q 1.7": "no job 1.7",
    "q 99999999999999999999999": "neither a job id",
    "q \udcff": "neither a job id",
    "q --constraint 1+": "constraint",
    "q --watch --json": "--watch",
    "wait 9": "no job 9",
    "logs ../manager": "neither a job id",
    f"logs {'9' * 9000}": "too long",
    "rm": "which jobs",
    "hold 1 --all": "either",
    "edit 1": "what to change",
    "edit 1 request_memry=1": "request_memory",
    "edit 1 JobStatus=4": "the queue sets this",
    "site remove nowhere": "nowhere",
    "site add a/b local": "name",
}


def test_wrong_calls_say_why_and_change_nothing(grid):
    grid.submit("", "hold = true")
    before = grid.jobs()
    for call, phrase in WRONG_CALLS.items():
        done = grid(*call.split(), code=2)
        assert phrase in done.stderr and not done.stdout, (call, done.stderr)
    assert grid.jobs() == before


def test_a_closed_pipe_is_no_error_message(grid):
    grid.submit("", "hold = true", count=2000)
    with grid.start("q", "--json") as listing:
        listing.stdout.readline()
        assert json.loads(listing.stdout.readline().rstrip(",\n"))["ProcId"] == 0
        listing.stdout.close()
        assert listing.stderr.read() == ""


def test_shell_completion(grid):
    grid.submit("", "hold = true")
    for words, offered in {"grid rel": "release", "grid rm ": "1", "grid run --site l": "local"}.items():
        grid.env |= {
            "_GRID_COMPLETE": "complete_bash",
            "COMP_WORDS": words,
            "COMP_CWORD": str(words.count(" ")),
        }
        assert grid().stdout.split() == [offered]
