"""Sites with other tools than this machine's: each kind of `sh`, with and without perl."""

import pytest

from tests.researcher import until
from tests.testbeds.machine import Missing, find_program, make_folder, write_file
from tests.testbeds.sshd import ordinary_programs
from tests.testbeds.witness import Witness


@pytest.mark.parametrize(
    ("shell", "perl"),
    [("dash", False), ("bash", True), ("bash", False), ("busybox", True), ("busybox", False)],
)
def test_any_shell_will_do(grid, make_cluster, make_sshd, shell, perl):
    programs = make_folder(make_sshd().folder / "programs")
    for program in ordinary_programs().iterdir():
        if program.name != "sh" and (perl or program.name != "perl"):
            (programs / program.name).symlink_to(program)
    try:
        (programs / "sh").symlink_to(find_program(shell, shell))
    except Missing as missing:
        pytest.skip(str(missing))
    host = make_cluster("fork", environment={"PATH": str(programs)})
    write_file(host.sshd.home / ".profile", f"PATH={programs}\n")
    grid.add_site("north", host)
    jobs = Witness(grid, host)

    grid.write("folder/in put", "data " * 500_000)
    script = """case $1 in
        0) cp "folder/in put" large; echo small >"sm all"; echo out ;;
        1) trap '' TERM; kill 0; exit 3 ;;
        2) kill -s USR1 $$ ;;
        3) trap 'echo >>"$notes/terms"; touch "$notes/go"' TERM; touch "$notes/ready"; pause; sleep 2 ;;
        esac"""
    id = jobs.submit(script, "transfer_input_files = folder\nbatch_runtime = 600", count=4)
    absent = grid.submit("", "executable = /no/such/program\ntransfer_executable = false")
    until((jobs.folder / "ready").exists)
    [wrapper] = [p for p in jobs.running(id)[-1].parents() if "run" in p.cmdline()][-1:]
    wrapper.terminate()
    until(lambda: all(ad["JobStatus"] > 2 for ad in grid.jobs()))

    copied, failed, signalled, stopped = grid.jobs(id)
    assert copied["GridState"] == "completed", copied
    assert grid.read("large") == grid.read("folder/in put")
    assert (grid.read("sm all"), grid.read(f"out.{id}.0")) == ("small\n", "out\n")
    assert (failed["ExitCode"], failed.get("ExitUnsure")) == (3, None)
    ending = [signalled.get(name) for name in ("ExitSignal", "ExitCode", "ExitUnsure")]
    assert ending == ([10, None, None] if perl else [None, 138, True])
    assert grid.read(f"err.{id}.2") == ""
    assert "SIGTERM" in stopped["HoldReason"]
    assert (jobs.folder / "terms").read_text() == "\n"
    assert "program: it, or the interpreter on its #! line, was not found" in grid.job(absent)["HoldReason"]
