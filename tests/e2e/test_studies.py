"""Studies: parameters, `grid results`, `grid submit --extend` and `grid why FILE`, on this computer."""

import csv
import io
import json
import shutil
import sqlite3
import subprocess
from contextlib import closing

import pytest

from gridmanager.client import ApiError
from gridmanager.submit import Description, extension
from tests.credentials.peers import running
from tests.e2e.terminal import Terminal
from tests.researcher import Researcher, until
from tests.testbeds.grid_security import Authority
from tests.testbeds.service import Service

MODEL = """
    #!/bin/sh
    [ "$1" != 13 ] || [ -e lucky ] || { echo "unlucky" >&2; exit 3; }
    echo "{\\"alpha\\": $1, \\"fit\\": {\\"loss\\": $1}, \\"by\\": \\"first\\"}" >result.json
    echo "ran $1"
"""
STUDY = """
    executable = model.sh
    arguments = $(alpha)
    project_dir = .
    output = out.$(Process)
    queue from points.csv
"""


@pytest.fixture
def user(module_grid):
    with module_grid.turn():
        yield module_grid


def begin(user, *alphas, code=0, study=STUDY):
    user.write("model.sh", MODEL, 0o755)
    user.write("study.sub", study)
    table(user, *alphas)
    return user.json("submit", "study.sub", "--wait", code=code)["cluster"]


def table(user, *alphas):
    user.write("points.csv", "alpha,Owner\n" + "".join(f"{alpha},=x{alpha}\n" for alpha in alphas))


def edit_model(user):
    user.write("model.sh", MODEL.replace("first", "second"), 0o755)


def column(user, batch, name, file="result.json"):
    return [row[name] for row in user.client.results(batch, file)]


def test_constraints_and_listings_have_the_parameters(user):
    batch = begin(user, "1", "2.0", "10")

    def chosen(constraint):
        return [ad["ProcId"] for ad in user.client.jobs([str(batch)], constraint, "history")]

    listing = user("history", batch, "--constraint", "alpha == 2").stdout.splitlines()
    assert [line.split()[0] for line in listing[1:]] == [f"{batch}.1"]
    assert "alpha=2.0 owner==x2.0" in listing[1]
    assert chosen("Alpha > 3") == chosen('Parameters.owner == "=x10"') == [2]
    assert chosen('ParameterText.alpha == "2.0"') == [1]
    assert chosen('owner == "=x10"') == []  # the attribute keeps its name


def test_a_decimal_comma_is_not_passed_over_in_silence(user):
    user.write("commas.csv", "rate;seed\n1,5;1\n2;2\n")
    user.write("commas.sub", "shell = true $(rate) $(seed)\nhold = true\nqueue from commas.csv")
    batch = user.json("submit", "commas.sub")["cluster"]
    said = user("q", batch, "--constraint", "rate > 1", code=2).stderr
    advice = said.partition("write ")[2].strip()
    assert len(list(user.client.jobs([str(batch)], f"{advice} > 1"))) == 2


def test_a_retried_point_is_one_row_and_takes_no_other_points_file(user):
    batch = begin(user, "1", "13", "-2", code=1)
    assert column(user, batch, "fit.loss") == [1, None, -2]
    assert column(user, batch, "problem")[1].startswith("exit code 3")
    user.write("lucky", "")
    user("retry", batch, "--failed")
    user("wait", batch)
    assert sorted(json.loads(path.read_text())["alpha"] for path in user.folder.glob("result*.json")) == [
        -2,
        1,
        13,
    ]
    done = user("results", batch, "--from", "result.json", "--csv")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert list(rows[0])[:6] == ["job", "alpha", "owner", "fit.loss", "by", "outcome"]
    assert [(row["alpha"], row["owner"], row["fit.loss"]) for row in rows] == [
        (alpha, f"'=x{alpha}", alpha) for alpha in ("1", "13", "-2")
    ]
    assert (rows[2]["job.batch"], rows[2]["job.proc"]) == (str(batch), "2")
    assert (done.stderr, {row["outcome"] for row in rows}) == ("", {"completed"})

    edit_model(user)
    user("retry", f"{batch}.1")
    user("wait", batch)
    done = user("results", batch, "--from", "result.json", "--json")
    assert [(row["code"], row["by"]) for row in json.loads(done.stdout)] == [
        (1, "first"),
        (2, "second"),
        (1, "first"),
    ]
    assert "different code: 2 from code 1, 1 from code 2 (changed: model.sh)" in done.stderr


def test_a_bad_result_marks_only_its_own_row(user):
    script = """case $1 in 0) echo '{"x": 1}' ;; 1) echo '{"x":' ;; *) echo $1; esac"""
    batch = user.submit(f"mkdir d$1; [ $1 = 2 ] || {script} >d$1/r.json", "", "--wait", count=5)
    (user.folder / "d3/r.json").unlink()
    user.write("d4/r.json", '{"x": 5}')
    assert (
        column(user, batch, "x", "r.json")
        == column(user, batch, "x", "d*/r.*")
        == [1, None, None, None, None]
    )
    assert column(user, batch, "problem", "r.json") == [
        None,
        "d1/r.json is not JSON: Expecting value at line 1",
        "it brought home no r.json",
        "d3/r.json is missing",
        "d4/r.json has changed since the job wrote it",
    ]
    assert "no result could be read for 4 jobs" in user("results", batch, "--from", "r.json").stderr


def test_a_rerun_leaves_each_study_its_own_results(user):
    study = STUDY.replace("queue", 'transfer_output_remaps = "result.json = r/$(alpha).json"\n    queue')
    first = begin(user, 1, 2, study=study)
    edit_model(user)
    second = user.json("submit", "study.sub", "--wait")["cluster"]
    assert (column(user, first, "by"), column(user, second, "by")) == (["first"] * 2, ["second"] * 2)
    same = [user.submit("echo 7 >seven$1.csv", "project_dir = .", "--wait") for _ in range(2)]
    assert column(user, same[1], "result", "seven0.csv") == [7]  # as its snapshot had it already


def test_rows_that_jobs_add_to_one_file_and_their_standard_output(user):
    user.write("all.csv", "n,square\n")
    batch = user.submit(
        """echo $1,$(($1 * $1)) >>all.csv; echo '{"n": '$1'}'""", "project_dir = .", "--wait", count=3
    )
    assert column(user, batch, "square", "all.csv") == [0, 1, 4]
    assert column(user, batch, "n", "stdout") == [0, 1, 2]
    assert "was last added to by job" in user("why", "all.csv").stdout


def test_a_job_that_works_in_place_needs_a_name_of_its_own(user):
    batch = user.submit("echo $1 >r$1.json; echo $1 >r.json", "universe = local", "--wait", count=2)
    assert column(user, batch, "result", "r$(Process).json") == [0, 1]
    assert all("no record of which job" in problem for problem in column(user, batch, "problem", "r.json"))


def test_an_extension_runs_only_the_new_points_and_replaces_nothing(user):
    batch = begin(user, "1.0", 2, 5)
    table(user, 1, 2, 3, 4, 5)
    user.write("table.csv", "a file that is only new\n")
    added = user.json("submit", "study.sub", "--extend", batch, "--wait")
    assert added["count"] == 2
    assert [user.read(f"out.{n}") for n in range(5)] == [f"ran {alpha}\n" for alpha in ("1.0", 2, 5, 3, 4)]
    assert len(list(user.folder.glob("result*.json"))) == 5
    for name in (batch, added["cluster"]):
        assert column(user, name, "alpha") == column(user, name, "fit.loss") == [1, 2, 5, 3, 4]
    assert user.client.results(batch).notes == []
    assert "lacks none of these 5 points" in user("submit", "study.sub", "--extend", batch).stderr

    user("retry", f"{added['cluster']}.1", "alpha=6")
    user("wait", added["cluster"])
    assert f"`grid wait {batch} {added['cluster']}`" in user("wait", batch).stderr
    assert f"`grid retry {batch} {added['cluster']} " in user("retry", batch, "--failed").stderr
    assert (user.read("out.4"), column(user, batch, "alpha")[4]) == ("ran 6\n", 6)


def test_an_extension_asks_which_code_is_meant(user):
    batch = begin(user, 1)
    edit_model(user)
    table(user, 1, 2)
    extend = ("submit", "study.sub", "--extend", batch, "--wait")
    assert "changed: model.sh. Add --same-files" in user(*extend, code=2).stderr
    with Terminal(user, *extend) as terminal:
        terminal.expect(r"\[n\]ow\?")
        terminal.type("s\n")
        assert terminal.exit_code() == 0
    table(user, 1, 2, 3)
    user(*extend, "--new-files")
    assert column(user, batch, "by") == ["first", "first", "second"]
    assert column(user, batch, "code") == [1, 1, 2]
    table(user, 1, 2, 3, 4)
    assert (
        "`arguments` in the submit file"
        in user(*extend, "arguments=$(alpha) -v", "--same-files", code=2).stderr
    )
    user(*extend, "request_memory=50MB")


def test_of_two_extensions_at_once_one_is_refused(user):
    batch = begin(user, 1)
    table(user, 1, 2)
    both = [Description.read("study.sub", ["hold=true"], directory=user.folder) for _ in range(2)]
    for description in both:
        extension.extend(description, user.jobs(batch))
    user.client.submit(both[0].jobs)
    with pytest.raises(ApiError, match="has changed meanwhile"):
        user.client.submit(both[1].jobs)


def test_an_array_is_extended_by_its_directive(user):
    script = "#!/bin/sh\n#SBATCH --array={}\necho $SLURM_ARRAY_TASK_ID >r$SLURM_ARRAY_TASK_ID.json\n"
    user.write("job.sh", script.format("2,4"))
    batch = user.json("submit", "job.sh", "--wait")["cluster"]
    user.write("job.sh", script.format("1-5"))
    added = user.json("submit", "job.sh", "--extend", batch, "--wait")["cluster"]
    assert column(user, batch, "index") == column(user, batch, "result", "r*.json") == [2, 4, 1, 3, 5]
    assert user.job(f"{added}_5")["ProcId"] == 2


def test_a_dag_has_a_row_for_each_node_with_its_vars(user):
    user.write("node.sh", '#!/bin/sh\n[ $1$2 != 20 ] && echo "{\\"y\\": $1}"\n', 0o755)
    user.write("node.sub", "executable = node.sh\narguments = $(x) $(RETRY)\noutput = $(JOB).out\nqueue\n")
    lines = [
        f'JOB n{x} node.sub\nVARS n{x} x="{x}"\nRETRY n{x} 1\nSCRIPT PRE n{x} /bin/true\n' for x in (1, 2)
    ]
    user.write("study.dag", "".join(lines))
    dag = user.json("dag", "submit", "study.dag", "--wait")["cluster"]
    rows = sorted((row["node"], row["x"], row["y"]) for row in user.client.results(dag, "stdout"))
    assert rows == [("n1", 1, 1), ("n2", 2, 2)]


def test_a_remote_user_has_studies_of_their_own(grid):
    with (
        running(Authority) as authority,
        Service(grid, authority, 'sites = ["local"]') as service,
        Researcher() as alice,
    ):
        alice.env |= service.environment("alice")
        batch = begin(alice, 1, 3)
        table(alice, 1, 2, 3)
        alice("submit", "study.sub", "--extend", batch, "--wait")
        edit_model(alice)
        table(alice, 1, 2, 3, 4)
        assert "changed: model.sh. Add" in alice("submit", "study.sub", "--extend", batch, code=2).stderr
        alice("submit", "study.sub", "--extend", batch, "--same-files", "--wait")
        rows = alice.json("results", batch, "--from", "result.json")
        assert [(row["fit.loss"], row["by"]) for row in rows] == [(n, "first") for n in (1, 3, 2, 4)]
        assert alice.json("why", "out.2")["parameters"]["alpha"] == "2"

        bob = service.client("bob")
        assert bob.origin(alice.folder / "out.2") is None
        with pytest.raises(ApiError, match="there is no job"):
            bob.results(batch)
        with pytest.raises(ApiError, match="no study of yours"):
            bob.submit_ads(
                [{"Cmd": "/bin/true", "TransferExecutable": False, "GridStudy": batch, "GridStudySize": 4}]
            )


def test_history_keeps_a_study_whole_and_forgets_outputs_with_their_batch(grid):
    begin(grid, 1)
    table(grid, 1, 2)
    grid("submit", "study.sub", "--extend", 1, "hold=true")
    grid.submit("", "", "--wait")
    forgotten = grid.home / "store/roots/abridged" / grid.job("3.0")["GridSnapshot"]
    grid.stop()
    with closing(sqlite3.connect(grid.client.home.database)) as database, database:
        database.execute("UPDATE events SET time = time - 7200")
        database.execute("UPDATE clusters SET submitted = submitted - 7200")
    (grid.home / "config.toml").write_text('[store]\nkeep = "1s"\n')
    grid("daemon", "start")
    until(forgotten.exists)
    (grid.home / "config.new").write_text('[store]\nkeep = "1s"\n[history]\nkeep = "1h"\n')
    (grid.home / "config.new").replace(grid.home / "config.toml")
    until(lambda: not forgotten.exists())
    assert column(grid, 2, "fit.loss") == [1, None]
    assert grid.client.origin(grid.folder / "out.3.0") is None


def git(user, *words):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *words]
    return subprocess.run(
        command, cwd=user.folder, env=user.env, capture_output=True, check=True
    ).stdout.decode()


def test_from_a_file_to_its_job_and_its_code_long_after(grid):
    grid.write("model.sh", "as it was committed\n", 0o755)
    grid.write("data.bin", "x" * (2 << 20))
    for words in (["init"], ["add", "model.sh"], ["commit", "--no-gpg-sign", "-m", "Begin"]):
        git(grid, *words)
    begin(grid, "0.50")
    snapshot = grid.job("1.0")["GridSnapshot"]
    edit_model(grid)
    (grid.home / "config.toml").write_text('[store]\nkeep = "1s"\n')
    grid("daemon", "stop")
    grid("daemon", "start")
    until(lambda: not (grid.home / "store/roots/snapshots" / snapshot).exists())

    said = " ".join(grid("why", "result.json").stdout.split())
    assert said.startswith("result.json was written by job 1.0 (model.sh). It has not changed since.")
    commit = git(grid, "rev-parse", "HEAD").strip()
    assert f"site local parameters alpha=0.50 owner==x0.50 snapshot {snapshot} git commit {commit}" in said
    assert "uncommitted model.sh" in said
    assert "data.bin" in grid(*said.rpartition("Next: grid ")[2].split()).stderr
    assert '\\"first\\"' in grid.read(f"snapshot-{snapshot}/model.sh")
    assert "is not empty" in grid("snapshot", "1.0", ".", code=2).stderr

    shutil.copy(grid.folder / "result.json", grid.folder / "figure-3.json")
    assert "has the content that job 1.0" in grid("why", "figure-3.json").stdout
    grid.write("result.json", "{}")
    assert grid.json("why", "result.json")["now"] == "changed"
    assert "came home from no job" in grid("why", "points.csv", code=2).stderr
    assert "1.0 is completed" in grid("why", "model.sh").stdout  # which is also the batch's name
