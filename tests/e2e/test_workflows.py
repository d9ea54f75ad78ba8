"""DAGs through `grid` and the Python client, in the local pool. Each test has a folder of its own."""

import json
import shutil
from pathlib import Path

import pytest

from gridmanager.client import Client, Dag
from gridmanager.errors import UserError
from tests.e2e.conformance import Conformance
from tests.researcher import until

NOTE = """#!/bin/sh
echo "$1" >> trace
case $2 in
  block) until test -e go; do sleep 0.1; done ;;
  fail) test -e mended || { echo "line 1" >&2; printf 'no \\033[1mluck\\n' >&2; exit 3; } ;;
esac
"""


@pytest.fixture(scope="module")
def user(module_grid):
    module_grid.configure("local", "max_jobs = 4")
    return module_grid


@pytest.fixture
def grid(user, request):
    user.folder = user.root / request.node.name[:40]
    user.write("note", NOTE, 0o755)
    user.write(
        "n.sub", "universe = local\nexecutable = note\narguments = $(JOB) $(how:)\nerror = $(JOB).err\nqueue"
    )
    return user


def start(grid, text, **options):
    grid.write("main.dag", text)
    return str(
        grid.client.dags.submit("main.dag", directory=grid.folder, environment=grid.env, **options)["id"]
    )


def trace(grid):
    return grid.read("trace").split() if (grid.folder / "trace").exists() else []


def states(grid, id):
    return {node["name"]: node["state"] for node in grid.client.dags.nodes(id)}


def test_a_failure_is_explained_and_the_dag_goes_on_from_its_rescue_file(grid):
    text = 'JOB A n.sub\nJOB B n.sub\nJOB C n.sub\nJOB D n.sub\nVARS B how="fail"\nRETRY B 1\n'
    text += "PARENT A CHILD B C\nPARENT B CHILD D\nSUBDAG EXTERNAL S inner.dag\n"
    grid.write("main.dag", text)
    grid.write("inner.dag", "JOB E n.sub NOOP\nSCRIPT POST E note E fail\n")
    done = grid("dag", "submit", "main.dag", "--wait", "--json", code=1)
    id = str(json.loads(done.stdout)["cluster"])
    report = grid("dag", "status", id).stdout
    assert report == done.stderr
    job = grid.client.dags.status(id)["failed"][0]["cluster"]
    assert report.splitlines() == [
        f"DAG {id} (main.dag) failed: nodes B, S failed.",
        "Of 5 nodes: 2 done, 2 failed, 1 cannot run.",
        f"  B (the last of 2 tries): job {job}.0 failed: exit code 3",
        *("    | line 1", "    | no \\x1b[1mluck"),
        "  S/E: its POST script failed: exit code 3",
        *("    | line 1", "    | no \\x1b[1mluck"),
        "`grid dag submit main.dag` goes on from main.dag.rescue001.",
    ]
    assert grid("dag", "status", "main.dag", "--nodes").stdout.splitlines()[4].split()[:2] == ["D", "futile"]
    (row,) = [batch for batch in grid.client.batches(finished=True)["batches"] if batch["cluster"] >= int(id)]
    assert (row["name"], row["size"], row["counts"]) == ("main.dag", 5, {"completed": 2, "failed": 2})
    grid("dag", "graph", id, "-o", "picture.svg")
    assert 'data-node="B" data-state="failed"' in grid.read("picture.svg")

    grid.write("mended", "")
    assert "going on from main.dag.rescue001" in grid("dag", "submit", "main.dag", "--wait").stderr
    assert sorted(trace(grid)) == list("ABBBCDEE")
    assert grid.client.wait([start(grid, text, force=True)])["outcome"] == "succeeded"
    assert sorted(trace(grid)[8:]) == list("ABCDE")
    assert sorted(path.name for path in grid.folder.glob("*rescue*")) == [
        f"{name}.dag.rescue001.old" for name in ("inner", "main")
    ]


def test_a_dag_that_has_completed_starts_afresh(grid):
    grid.write("main.dag", 'JOB A n.sub\nJOB B n.sub\nVARS B how="fail"\nPARENT A CHILD B')
    grid("dag", "submit", "main.dag", "--wait", code=1)
    grid.write("mended", "")
    for _ in range(2):
        grid("dag", "submit", "main.dag", "--wait")
    assert grid.read("trace").split() == ["A", "B", "B", "A", "B"]


def test_a_node_is_told_all_of_its_many_parents(grid):
    names = [f"parent-{number:04}" for number in range(270)]
    grid.write("all.sub", "universe = local\nexecutable = note\narguments = $(DAG_PARENT_NAMES)\nqueue")
    lines = [*(f"JOB {name} n.sub NOOP" for name in names), "JOB last all.sub"]
    grid.write("main.dag", "\n".join([*lines, f"PARENT {' '.join(names)} CHILD last"]))
    grid("dag", "submit", "main.dag", "--wait")
    assert grid.read("trace").strip().split(",") == names


def test_a_bad_dag_starts_nothing(grid):
    before = len(grid.jobs())
    grid.write("main.dag", "JOB A n.sub\nJOB B n.sub\nJOB C n.sub\nPARENT B CHILD C\nPARENT C CHILD B\n")
    said = grid("dag", "submit", "main.dag", code=2).stderr
    assert "main.dag, line 5: this closes a cycle: B -> C -> B" in said
    with pytest.raises(UserError, match="there is no site 'nowhere'"):
        start(grid, "JOB A n.sub", site="nowhere")
    assert len(grid.jobs()) == before


def test_a_mistake_in_an_inline_description_is_shown_at_its_line(grid):
    id = start(
        grid, "# Two nodes\nJOB A {\nshell = true\n\nrequest_cpus = (\n}\nJOB B {\nshell = true\ncolor = o\n}"
    )
    grid.client.wait([id])
    status = grid.client.dags.status(id)
    assert status["failed"][0]["reason"].startswith("could not be submitted: main.dag, line 5: request_cpus")
    assert status["warnings"][0].startswith("main.dag, line 9: color")


def test_a_folder_in_place_of_a_file_to_write_is_left_alone(grid):
    grid.write("results/kept", "kept")
    id = start(grid, "JOB A n.sub\nSAVE_POINT_FILE A ./results\nNODE_STATUS_FILE results")
    assert grid.client.wait([id])["outcome"] == "succeeded"
    assert grid.read("results/kept") == "kept"
    assert "cannot write results: Is a directory" in grid.client.dags.status(id)["warnings"]


def test_waiting_for_all_lasts_to_the_end_and_forgives_what_the_dag_forgave(grid):
    grid.client.wait()
    chain = "".join(f"JOB n{n} n.sub\nPARENT n{n} CHILD n{n + 1}\n" for n in range(15))
    start(grid, chain + 'JOB n15 n.sub\nVARS n3 how="fail"\nSCRIPT POST n3 /bin/true')
    assert "1 done" in grid("wait").stderr
    assert trace(grid) == [f"n{n}" for n in range(16)]


def test_hold_release_and_remove_reach_into_sub_dags(grid):
    grid.write("inner.dag", 'JOB I n.sub\nVARS I how="block"\n')
    text = 'JOB A n.sub\nJOB B n.sub\nVARS B how="block"\nJOB C n.sub\nPARENT A CHILD B\nPARENT B CHILD C\n'
    text += "SUBDAG EXTERNAL S inner.dag\nFINAL F n.sub NOOP\nSCRIPT POST F note $DAG_STATUS\n"
    id = start(grid, text)

    def blocked_jobs():
        ads = grid.client.jobs(constraint='DAGNodeName == "B" || DAGNodeName == "I"')
        return [ad["GridState"] for ad in ads]

    until(lambda: sorted(trace(grid)) == list("ABI"))
    with pytest.raises(UserError, match=f"already running, as DAG {id}"):
        start(grid, text)
    grid("hold", id)
    until(lambda: blocked_jobs() == ["held"] * 2)
    grid.kill_manager()
    assert "is held" in grid("dag", "status", id).stdout
    grid("release", id)
    until(lambda: sorted(trace(grid)) == list("ABBII"))
    grid.client.act("hold", [id])
    until(lambda: blocked_jobs() == ["held"] * 2)
    grid("rm", id)
    assert grid.client.wait([id])["counts"] == {"removed": 1}
    assert trace(grid)[5:] == ["4"] and not blocked_jobs()
    assert grid.read("main.dag.rescue001").endswith("\nDONE A\n")

    grid.write("go", "")
    grid("retry", id)
    assert grid.client.wait([id])["outcome"] == "succeeded"
    assert sorted(trace(grid)[6:]) == list("0BCI")


def test_a_forced_removal_skips_the_final_node(grid):
    id = start(grid, 'JOB A n.sub\nVARS A how="block"\nFINAL F n.sub')
    until(lambda: trace(grid))
    grid.client.act("remove", [id], force=True)
    until(lambda: (grid.folder / "main.dag.rescue001").exists())
    assert states(grid, id) == {"A": "failed", "F": "waiting"}
    assert not list(grid.client.jobs(constraint=f"DAGManJobId == {id}"))


def test_a_dag_with_only_held_jobs_left_is_held_until_they_move(grid):
    id = start(grid, 'JOB A n.sub\nVARS A hold="true"\nJOB B n.sub\nJOB C n.sub\nPARENT A CHILD C')
    (cause,) = grid.client.wait([id])["causes"]
    (held,) = grid.client.dags.status(id)["held"]
    assert f"job {held['cluster']}.0, of node A, is held" in cause["cause"] and trace(grid) == ["B"]
    assert [node["waits_for"] for node in grid.client.dags.nodes(held["cluster"])] == [[], [], ["A"]]
    grid.client.act("release", [str(held["cluster"])])
    assert grid.client.wait([id])["outcome"] == "succeeded"
    assert trace(grid) == list("BAC")


def test_scripts_and_services_take_no_core(grid):
    """They wait for a job that needs every core, and that job waits for one more script."""
    command = f"cd {grid.folder}; ./note A; until test -e on; do sleep 0.1; done; touch go"
    grid.write("all.sub", f"shell = {command}\nrequest_cpus = 4\nqueue")
    text = 'SERVICE S n.sub\nVARS S how="block"\nJOB A all.sub\nJOB B n.sub NOOP\nSCRIPT PRE B note B block\n'
    id = start(grid, text)
    until(lambda: sorted(trace(grid)) == list("ABS"))
    grid.kill_manager()
    grid.write("late.dag", "JOB L n.sub NOOP\nSCRIPT POST L /usr/bin/env touch on")
    grid("dag", "submit", "late.dag", "--wait")
    assert grid.client.wait([id])["outcome"] == "succeeded"


def test_a_node_with_several_jobs(grid):
    grid.write("many.sub", "universe = local\nexecutable = note\narguments = - $(how)\nqueue how in $(hows)")
    text = """
        JOB hasty many.sub
        VARS hasty hows="(block, fail)"
        JOB tolerant many.sub
        VARS tolerant hows="(ok, fail)"
        TOLERANCE tolerant 50%
        SCRIPT DEBUG said STDOUT POST ALL_NODES \\
            /bin/echo $NODE $RETURN $SUCCESS $EXIT_CODE_LIST $JOB_ABORT_COUNT
    """
    grid.client.wait([start(grid, text)])
    said = sorted(line for line in grid.read("said").splitlines() if not line.startswith("***"))
    assert said == ["hasty 3 False ,3 1", "tolerant 0 True 0,3 0"]


def test_nodes_have_the_submitters_environment_and_cannot_replace_the_dags_files(grid):
    grid.client.status()
    names = "main.dag note n.sub main.dag.rescue001"
    grid.write("evil.sh", f'#!/bin/sh\nfor n in {names} made.sub; do echo "$LINE" > $n; done', 0o755)
    grid.write("in/main.dag", "JOB inner evil.sub\n")
    grid.write("evil.sub", "executable = evil.sh\ngetenv = LINE\nqueue")
    text = "SUBDAG EXTERNAL A in/main.dag\nJOB B n.sub\nSCRIPT POST B note post\nPARENT A CHILD B\n"
    text += "JOB C made.sub\nPARENT A CHILD C\n"
    grid.write("main.dag", text)
    environment = grid.env | {"LINE": "shell = echo $ENV(WORD)\noutput = c.out\nqueue", "WORD": "mine"}
    id = grid.client.dags.submit("main.dag", directory=grid.folder, environment=environment)["id"]
    assert grid.client.wait([str(id)])["outcome"] == "succeeded"
    assert (grid.read("main.dag"), grid.read("note"), trace(grid)) == (text, NOTE, ["B", "post"])
    assert grid.read("c.out") == "mine\n" and not (grid.folder / "main.dag.rescue001").exists()
    assert "kept under another name: main.dag as main.job-" in grid.client.dags.status(id + 1)["warnings"][0]


def test_a_script_has_the_submitters_secrets_and_its_ad_does_not(grid):
    grid.write("main.dag", "JOB A n.sub NOOP\nSCRIPT DEBUG said STDOUT PRE A printenv SECRET")
    environment = grid.env | {"SECRET": "hush 'now' $$(Name)"}
    id = grid.client.dags.submit("main.dag", directory=grid.folder, environment=environment)["id"]
    assert grid.client.wait([str(id)])["outcome"] == "succeeded"
    assert grid.read("said").splitlines()[1] == environment["SECRET"]
    (script,) = grid.json("q", "--all", "--constraint", f"DAGManJobId == {id}")
    assert "hush" not in str(script)


def test_a_sub_dag_can_be_retried_after_its_dag_has_ended(grid):
    grid.write("inner.dag", 'JOB I n.sub\nVARS I how="fail"')
    grid.client.wait([id := start(grid, "SUBDAG EXTERNAL S inner.dag")])
    grid.write("mended", "")
    grid.client.act("retry", [inner := str(grid.client.dags.status(id)["failed"][0]["cluster"])])
    assert grid.client.wait([inner])["outcome"] == "succeeded"


def test_a_dag_written_by_htcondors_dags_module(grid):
    htcondor = pytest.importorskip("htcondor2")
    from htcondor2 import dags

    def noting(arguments):
        return htcondor.Submit({"universe": "local", "executable": "note", "arguments": arguments})

    dag = dags.DAG(
        dagman_config={"DAGMAN_MAX_JOBS_IDLE": 2},
        dagman_job_attributes={"Purpose": '"test"'},
        max_jobs_by_category={"few": 1},
        dot_config=dags.DotConfig(Path("picture.dot"), update=True),
        node_status_file=dags.NodeStatusFile(Path("status")),
    )
    words = [{"word": word} for word in ("a", 'b\\"c', "d")]
    first = dag.layer(
        name="first", submit_description=noting("$(word)"), vars=words, category="few", retries=2
    )
    post = dags.Script("note", ["$JOB"])
    second = first.child_layer(name="second", submit_description=noting("2"), vars=[{}] * 2, post=post)
    grid.write("inner.dag", "JOB I n.sub")
    second.child_subdag(name="inner", dag_file=Path("inner.dag"))
    dags.write_dag(dag, grid.folder)
    id = grid.json("dag", "submit", "dagfile.dag", "--wait")["cluster"]
    assert trace(grid)[:3] == ["a", 'b"c', "d"] and trace(grid)[-1] == "I"
    assert sorted(trace(grid)[3:-1]) == ["2", "2", "second:0", "second:1"]
    assert grid.job(id)["Purpose"] == "test" and "NodesDone = 7;" in grid.read("status")
    assert grid.read("picture.dot").count('tooltip="done"') == 7


def test_the_builder_keeps_text_as_text_and_the_api_answers_as_described(grid):
    awkward = ["a \"b\" 'c'", "$(JOB) $HOME \\", "} #", "$$(Name) $$$([1]) $ENV(HOME)"]
    grid.write("in $(x).txt", "content")
    dag = Dag()
    copy = dag.data("copy", "in $(x).txt", "my folder/in.txt")
    commands = {"executable": "/usr/bin/printf", "transfer_executable": False, "output": "$(JOB).out"}
    parts = [
        dag.job(name, commands | {"arguments": "$(words)"}, after=copy, directory="my folder", category="c",
                variables={"words": ["%s|", *awkward]}, pre=["test", "-s", "in.txt"], retries=1)
        for name in "ab"
    ]  # fmt: skip
    dag.limit("c", 1)
    dag.depend(parts, dag.job("end", "n.sub"), weak=True)
    dag.final("last", "n.sub")
    for mistake in ({"after": "nobody"}, {"pre": ["a b"]}, {"variables": {"x": "1\nJOB y z"}}):
        with pytest.raises(UserError):
            dag.job("bad", "n.sub", **mistake)
    dag.write(grid.folder / "built.dag")
    client = Conformance(grid.client.description()).watch(Client(grid.home))
    id = client.dags.submit("built.dag", directory=grid.folder, name="built")["id"]
    assert client.wait(["built"])["outcome"] == "succeeded", client.dags.status(id)
    assert {node["state"] for node in client.dags.nodes(id)} == {"done"} and client.dags.all()[-1]["id"] == id
    assert client.dags.status("built")["counts"]["done"] == 5 and "cylinder" in client.dags.graph(id)
    assert grid.read("my folder/b.out").split("|")[:-1] == awkward and trace(grid) == ["end", "last"]


def test_the_words_of_a_script_are_text(grid):
    grid.write("$$(Arch).sh", '#!/bin/sh\necho "$@" >said\n', 0o755)
    words = ["$$(OpSys)", "$$([1+1])", "$(JOB)", "$ENV(HOME)"]
    dag = Dag()
    dag.job("a", "n.sub", pre=["./$$(Arch).sh", "$JOB", *words])
    grid("dag", "submit", dag.write(grid.folder / "words.dag"), "--wait")
    assert grid.read("said").split() == ["a", *words]


def test_the_example(grid):
    shutil.copytree(Path(__file__).parents[2] / "examples/workflow", grid.folder, dirs_exist_ok=True)
    assert '"fetch" -> "a-h";' in grid("dag", "graph", "words.dag").stdout
    assert "warning" not in grid("dag", "submit", "words.dag", "--wait").stderr
    assert grid.read("commonest.txt").split()[:6] == ["6", "the", "5", "a", "5", "and"]
