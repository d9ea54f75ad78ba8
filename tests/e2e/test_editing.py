"""`grid edit` and `grid retry` mean what they say, and an inherited environment stays private."""

from tests.researcher import until

SECRET = "hunter2-0123456789"


def holders(grid):
    """The manager's files that hold the secret."""
    files = (path for path in grid.home.rglob("*") if path.is_file())
    return [path for path in files if SECRET.encode() in path.read_bytes()]


def test_a_retry_builds_on_each_jobs_own_values(grid):
    grid.submit('echo "$@"', "", "--wait", count=3)
    (grid.folder / "job0.sub").unlink()
    for _ in range(2):
        grid("retry", 1, "arguments=$(arguments) -v", "output=$(output).v")
        grid("wait")
    for number in range(3):
        texts = [grid.read(f"out.1.{number}{ending}") for ending in ("", ".v", ".v.v")]
        assert texts == [f"{number}\n", f"{number} -v\n", f"{number} -v -v\n"]


def test_an_edit_keeps_the_settings_beside_it(grid):
    grid.env["COLOUR"] = "red"
    commands = "shell = echo $COLOUR $SIZE; exit 7\ngetenv = COLOUR\nretry_until = 7\nhold = true"
    grid.write("job.sub", f"{commands}\noutput = out\nqueue\n")
    grid("submit", "job.sub")
    grid.env["COLOUR"] = "blue"
    assert "beside 'shell'" in grid("edit", 1, "arguments=-v", code=2).stderr
    grid("edit", 1, "environment=SIZE=9", "max_retries=4")
    grid("release", 1)
    grid("wait", code=1)
    assert (grid.read("out"), grid.job("1.0")["NumJobStarts"]) == ("red 9\n", 1)


def test_a_node_of_a_dag_is_edited_with_its_variables(grid):
    grid.write("node.sub", "shell = echo $(word) >made\nhold = true\nqueue\n")
    grid.write("flow.dag", 'JOB a node.sub\nVARS a word="given"\n')
    grid("dag", "submit", "flow.dag")
    grid.await_state("1.0", "held")
    grid("edit", 2, "shell=$(shell); echo $(JOB) >>made")
    grid("release", 2)
    grid.await_state("1.0", "completed")
    assert grid.read("made") == "given\na\n"


def test_a_name_means_its_latest_batch_to_a_retry(grid):
    grid.write("fit.sh", '#!/bin/sh\necho "$1" >result; [ "$1" = new ]\n', 0o755)
    grid.write("fit.sub", "executable = fit.sh\narguments = $(which)\nqueue\n")
    grid("submit", "fit.sub", "which=old", "--wait", code=1)
    grid("submit", "fit.sub", "which=new", "--wait")
    assert grid("retry", "fit.sh", "--failed").stdout == "0 jobs queued again.\n"
    assert grid.client.act("retry", ["fit.sh"], failed=True)["changed"] == 0
    assert "In batch 2 (fit.sh)." in grid("retry", "fit.sh").stderr
    grid("wait")
    assert grid.read("result") == "new\n"


def test_empty_input_never_widens_the_choice(grid):
    grid.submit("", "hold = true", count=2)
    for words in (["rm", 1], ["rm"], ["edit", 1, "priority=1"], ["retry"]):
        assert "--constraint is empty" in grid(*words, "--constraint", " ", code=2).stderr
    grid("rm", "", code=2)
    assert grid.client.act("remove", [])["changed"] == 0
    assert [ad["GridState"] for ad in grid.jobs()] == ["held", "held"]


def test_an_inherited_environment_reaches_the_job_and_no_record(grid):
    grid.env["API_KEY"] = SECRET
    script = 'printf %s "$API_KEY" | wc -c; [ -z "$FAIL" ]'
    grid.submit(script, "getenv = true\nenvironment = FAIL=1\nlog = events")
    grid.write("flow.dag", "JOB a job0.sub\n")
    grid("dag", "submit", "flow.dag")
    grid("wait", code=1)
    assert int(grid.read("out.1.0")) == int(grid.read("out.3.0")) == len(SECRET)
    assert SECRET not in grid("history", "--json").stdout + grid.read("events")
    private = grid.home / "spool/environments"
    assert all(path.is_relative_to(private) and path.stat().st_mode & 0o77 == 0 for path in holders(grid))
    grid.env["API_KEY"] = "other"
    grid("retry", 1, "environment=")
    grid("wait", 1)
    assert int(grid.read("out.1.0")) == len(SECRET)
    until(lambda: not (private / "1").exists(), what="a batch that succeeded to lose its file")
    grid("retry", 1)
    grid("wait", 1)
    assert int(grid.read("out.1.0")) == len("other")
    until(lambda: not (private / "1").exists())
    grid.client.act("retry", ["1"])
    assert "no longer kept" in grid.await_state("1.0", "held")["HoldReason"]


def test_a_dag_that_succeeded_is_retried_in_the_present_environment(grid):
    grid.env["COLOUR"] = "red"
    grid.write("flow.dag", "JOB a {\nshell = echo $COLOUR >made\ngetenv = true\n}\n")
    grid("dag", "submit", "flow.dag", "--wait")
    until(lambda: not list((grid.home / "spool/environments").iterdir()))
    grid.env["COLOUR"] = "blue"
    grid("retry", 1)
    grid("wait", 1)
    assert grid.read("made") == "blue\n"


def test_a_table_and_matched_names_reach_the_program_as_they_are(grid):
    grid.write("runs.csv", 'Study 4,\nname,note\nx,"lasso, $$(Machine) $ENV(HOME)"\n')
    grid.write("x$(y) $$(z).in", "matched\n")
    lines = ["shell = echo $(note) >$(name).out", "queue from runs.csv"]
    lines += ["shell = cat $(f) >matched.out", "transfer_input_files = $(f)", "queue f matching *.in"]
    grid.write("job.sub", "\n".join(lines))
    grid("submit", "job.sub", "--wait")
    assert (grid.read("x.out"), grid.read("matched.out")) == ("lasso, $$(Machine) $ENV(HOME)\n", "matched\n")
