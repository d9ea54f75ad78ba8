import pytest

from gridmanager.errors import UserError
from gridmanager.workflows import parser
from gridmanager.workflows.graph import Tolerance
from gridmanager.workflows.plan import DagPlan, DagRequest

A = "JOB A a.sub\n"
AB = A + "JOB B b.sub\n"


@pytest.fixture
def read(tmp_path):
    def read(text, options=None, **files):
        for name, content in {"main.dag": text, **files}.items():
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return DagPlan.read(DagRequest("main.dag", str(tmp_path), **(options or {})))

    return read


def edges(dag):
    return {(parent.name, node.name) for node in dag.nodes for parent in node.parents()}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            AB + "JOB C c\nPARENT A CHILD B\nPARENT B CHILD C\nPARENT C CHILD A",
            "line 6: .* A -> B -> C -> A;",
        ),
        (AB + "PARENT B CHILD A B", "line 3: this closes a cycle: B -> B;"),
        (AB + "PARENT A CHILD b", "line 3: there is no node 'b'; did you mean 'B'"),
        (A + "RETRY Z 1", "line 2: there is no node 'Z'"),
        (AB + "\n# again\nJOB A c.sub", "line 5: the name 'A' is already used in main.dag, line 1"),
        (A + "INCLUDE other", "other, line 1: the name 'A' is already used in main.dag, line 1"),
        (A + "SPLICE A other", "line 2: the name 'A' is already used"),
        (A + "INCLUDE main.dag", "line 2: 'main.dag' would contain itself"),
        (A + "SPLICE S main.dag", "line 2: 'main.dag' would contain itself"),
        (A + "SPLICE S absent", "line 2: cannot read .*absent"),
        (A + "INCLUDE /dev/zero", "line 2: '/dev/zero' is not a file"),
        ("SPLICE S other\nRETRY S 1", "line 2: 'S' is a splice"),
        ("SPLICE S other\nSPLICE T other\nCONNECT S T", "line 3: T.A has no parent, so it needs a PIN_IN"),
        (A + "PARNT A CHILD B", "line 2: 'PARNT' is not a DAG command; did you mean PARENT"),
        ("executable = x\nqueue", "line 1: this is a line of a submit file"),
        ("# nothing", "main.dag: there is no node"),
        ("JOB A", "line 1: the file is missing; write JOB node file"),
        ("JOB A a.sub # first", "a comment needs a line of its own"),
        ("JOB a+b a.sub", "cannot be a name"),
        ("JOB A {\nexecutable = x", "line 1: the description that starts here never ends"),
        ("SUBDAG S s.dag", "EXTERNAL is missing"),
        (AB + "PARENT A B", "CHILD or the children are missing"),
        (A + "RETRY A -1", "must be from 0"),
        (A + "RETRY A 1.5", "must be a whole number, not '1.5'"),
        (A + 'VARS A x="1" y="2', "'y=\"2' is not name="),
        (A + 'VARS A queue_x="1"', "cannot be a name"),
        (A + "SCRIPT PRE A s $RETURN", "has no value before"),
        (A + "SCRIPT A s", "PRE, POST or HOLD is missing"),
        (A + "FINAL F f\nFINAL G g", "line 3: there can be only one FINAL node"),
        (A + "FINAL F f\nPARENT A CHILD F", "line 3: 'F' is a FINAL node"),
        (A + "FINAL F f\nRETRY F 1", "RETRY cannot be used with the FINAL node"),
        (A + "PROVISIONER P p.sub", "line 2: PROVISIONER is not supported"),
        (A + 'SET_JOB_ATTR GridSite = "x"', "line 2: GridSite cannot be set"),
        (A + "REJECT", "line 2: REJECT marks"),
        (A + "CONFIG config", "config, line 1: DAGMAN_MAX_JOBS_IDLE: its value must be a whole number"),
        (A + "SET_JOB_ATTR X = (", "line 2: "),
        (A.encode("utf-16"), "not UTF-16"),
        (b"JOB caf\xe9 a.sub", "line 1: this line is not UTF-8"),
    ],
)
def test_bad_input_is_refused_with_its_place(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text, other=A, config="DAGMAN_MAX_JOBS_IDLE = many")


@pytest.mark.parametrize(
    "line",
    [
        "JOBSTATE_LOG j",
        "DOT d DONT-OVERWRITE",
        "DOT d INCLUDE head",
        "NODE_STATUS_FILE s 5 ALWAYS-UPDATE",
        "CONFIG config",
        "SPLICE S spliced",
        "SCRIPT POST A s code=$RETURN",
        "CATEGORY big 3\nCATEGORY A big",
        "MAXJOBS unused 3",
    ],
)
def test_what_is_not_honoured_gets_a_warning(read, line):
    assert len(read(A + line, config="DAGMAN_VERBOSITY = 3", spliced=A + "DOT a.dot").dag.warnings) == 1


def test_missing_files_get_a_warning_unless_they_need_not_be_there(read):
    text = (
        "JOB A here\nJOB B gone\nJOB C gone\nJOB D no NOOP\nJOB E made\nSCRIPT PRE E sh\nSCRIPT POST E lost"
    )
    plan = read(text, {"environment": {"PATH": "/bin"}}, here="")
    plan.warn_of_missing_files()
    assert plan.dag.warnings == [
        "main.dag, line 2: B needs 'gone', which is not there yet",
        "main.dag, line 5: E needs 'lost', which is not there yet",
    ]


def test_a_file_as_people_save_it(read):
    text = "\ufeffjob\tA  \"my a.sub\" dir 'a b'\r\n\r\n// note\r\n"
    text += "Job B b.sub\r\nparent A \\\r\n# why\r\n child B\r\n"
    dag = read(text + 'vars A x = "a \\"b\\" \\\\ C:\\temp" +y=3\r\npre-skip A 3\r\n').dag
    node = dag.named["A"]
    assert (node.description, node.directory, node.pre_skip) == ("my a.sub", "a b", 3)
    assert [v[:2] for v in node.variables] == [("x", 'a "b" \\ C:\\temp'), ("+y", "3")]
    assert edges(dag) == {("A", "B")}


def test_what_is_newer_than_the_dagman_of_the_tests(read):
    text = "JOB A @=END\n}\n@END NOOP\nJOB B b\nWEAK PARENT A CHILD B\nTOLERANCE B 10 % WAIT\nDONE B"
    dag = read(text).dag
    assert (dag.named["A"].description.text, dag.named["A"].noop, dag.links[0].weak) == ("}", True, True)
    assert (dag.named["B"].tolerance, dag.named["B"].done) == (Tolerance(10, True, False), True)


@pytest.mark.parametrize("line", ["ENV SET A=1", "CONFIG config"])
def test_what_would_change_the_whole_dag_is_refused_in_a_splice(read, line):
    with pytest.raises(UserError, match=r"line 2: .* move it out of the splice"):
        read("SPLICE S spliced", spliced=A + line)


def test_splices_nest_and_outer_limits_win(read):
    inner = AB + "PARENT A CHILD B\nCATEGORY A own\nCATEGORY B +all\nMAXJOBS own 5\nMAXJOBS +all 1"
    text = (
        "JOB top t\nMAXJOBS S+T+own 9\nMAXJOBS +all 2\nSPLICE S middle\nPARENT top CHILD S\nRETRY ALL_NODES 3"
    )
    dag = read(text, middle="SPLICE T inner\nSPLICE U inner\nPARENT T CHILD U", inner=inner).dag
    assert edges(dag) == {("top", "S+T+A"), ("S+T+A", "S+T+B"), ("S+T+B", "S+U+A"), ("S+U+A", "S+U+B")}
    assert dag.max_jobs == {"S+T+own": 9, "S+U+own": 5, "+all": 2}
    assert [node.name for node in dag.nodes if node.retries] == ["top"]


def test_a_plan_is_kept_whatever_becomes_of_its_files(read, tmp_path):
    rescue = {
        "main.dag.rescue001": "DONE B",
        "main.dag.rescue002": "DONE A\nDONE gone\nDONE _condor_join_node1",
    }
    plan = read("INCLUDE other", {"settings": {"max_jobs": 3}}, other=AB, **rescue)
    assert not any(node.done for node in read("INCLUDE other", {"force": True}).dag.nodes)
    for path in tmp_path.iterdir():
        path.unlink()
    again = DagPlan.unpack(plan.pack(), plan.request.environment)
    assert [(node.name, node.done) for node in again.dag.nodes] == [("A", True), ("B", False)]
    assert (again.request, again.dag.settings.max_jobs) == (plan.request, 3)
    assert again.dag.warnings == ["main.dag.rescue002, line 2: the DAG no longer has the node 'gone'"]


def test_size_costs_no_more_than_it_must(read, monkeypatch):
    names = [f"n{number}" for number in range(3000)]
    jobs = "".join(f"JOB {name} n\n" for name in names)
    dag = read(f"{jobs}PARENT {' '.join(names[:1500])} CHILD {' '.join(names[1500:])}").dag
    assert sum(len(node.above) + len(node.below) for node in dag.nodes) == 3000
    ring = "".join(f"PARENT {names[at - 1]} CHILD {name}\n" for at, name in enumerate(names))
    with pytest.raises(UserError, match=r"n19 -> \(2,961 more\) -> n2981"):
        read(jobs + ring)
    monkeypatch.setattr(parser, "MAX_FILES", 1000)
    doubling = {f"d{n}": f"SPLICE l d{n + 1}\nSPLICE r d{n + 1}" for n in range(40)}
    with pytest.raises(UserError, match="past the limit"):
        read("SPLICE s d0", d40=A, **doubling)
