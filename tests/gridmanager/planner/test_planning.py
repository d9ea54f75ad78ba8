"""Reading what Pegasus's own API writes, and planning it, with no manager."""

from pathlib import Path

import pytest
from Pegasus import api

from gridmanager.errors import UserError
from gridmanager.jobs.locations import Location
from gridmanager.planner import document, pegasus
from gridmanager.planner.concrete import to_dag
from gridmanager.planner.graph import Graph
from gridmanager.planner.planning import Layout, make_plan
from gridmanager.planner.survey import Known

LAYOUT = Layout("w", Path("/plan"), Location.parse("/out"))
SITES = {"north": True, "south": True}


def tool(name="t", **options):
    transformation = api.Transformation(name, **options)
    return transformation.add_sites(*(api.TransformationSite(site, "/bin/t") for site in SITES))


def step(id, inputs, outputs, **options):
    return api.Job("t", _id=id).add_inputs(*inputs.split()).add_outputs(*outputs.split(), **options)


@pytest.fixture
def read(tmp_path):
    def read(*jobs, transformation=None, change=lambda workflow: None):
        catalog = api.TransformationCatalog().add_transformations(transformation or tool())
        workflow = (
            api.Workflow("w", infer_dependencies=False).add_transformation_catalog(catalog).add_jobs(*jobs)
        )
        change(workflow)
        workflow.write(str(tmp_path / "w.yml"))
        return pegasus.read(str(tmp_path / "w.yml"))

    return read


def held(**places):
    return {name: Known(f"w/{name}", 9, "md5:0", [f"{at}/{name}"]) for name, at in places.items()}


def test_jobs_are_pruned_from_the_results_backwards_and_go_to_their_data(read):
    workflow = read(
        step("d", "b c", "result"),
        step("b", "a", "b", stage_out=False),
        step("c", "a far", "c"),
        step("a", "raw", "a", stage_out=False),
    )

    def planned(files, want=()):
        plan = make_plan(Graph(workflow, want), files, SITES, LAYOUT)
        return {job.id: step.site for job, step in plan.steps.items()}, list(plan.stage_out)

    sites, out = planned(held(raw="south:x", far="north:x"))
    assert (sites["a"], sites["c"], list(sites)[::3], out) == ("south", "north", ["a", "d"], ["c", "result"])
    assert planned(held(result="/out", c="/out")) == ({}, [])
    assert planned(held(result="north:x", c="/out")) == ({}, ["result"])
    assert list(planned(held(raw="/in", c="/out"))[0]) == ["a", "b", "d"]
    assert planned(held(a="south:x"), ["b"]) == ({"b": "south"}, ["b"])
    with pytest.raises(UserError, match="no job makes far, raw"):
        planned({})


def test_a_result_is_made_again_if_what_it_came_from_has_changed(read):
    graph = Graph(read(step("a", "raw", "a", stage_out=False), step("b", "a", "b")))
    given = held(raw="/in")
    first = make_plan(graph, given, SITES, LAYOUT).steps
    made = {job.id: Known(f"w/{job.id}", 1, "md5:1", [], step.recipe) for job, step in first.items()}
    made["b"] = made["b"]._replace(replicas=["/out/b"])
    assert make_plan(graph, given | made, SITES, LAYOUT).empty
    assert make_plan(graph, made, SITES, LAYOUT).empty
    changed = {"raw": given["raw"]._replace(checksum="md5:2")}
    assert len(make_plan(graph, changed | made, SITES, LAYOUT).steps) == 2


def test_a_job_that_keeps_nothing_runs_whenever_it_is_waited_for(read):
    first, second = step("first", "", ""), step("second", "", "x")
    workflow = read(first, second, change=lambda workflow: workflow.add_dependency(first, children=[second]))
    assert [job.id for job in make_plan(Graph(workflow, ["x"]), {}, SITES, LAYOUT).steps] == [
        "first",
        "second",
    ]
    assert make_plan(Graph(workflow, ["x"]), held(x="/out"), SITES, LAYOUT).empty


def test_values_arrive_as_they_were_given(read):
    output = api.File("o", size=5).add_metadata(year=2005, code="007")
    job = (
        api.Job("t").add_args("-n 5", "010", 1.5, "no", "'a b'").add_outputs(output).add_env(A="job", B="job")
    )
    (job,) = read(
        job.add_pegasus_profile(memory="2 GB", diskspace="1 GB"), transformation=tool().add_env(A="t")
    ).jobs
    assert job.arguments == ["-n", "5", "010", "1.5", "no", "a b"]
    assert job.outputs["o"].metadata == {"year": 2005, "code": "007"}
    profile = job.transformation.at("north").profile.over(job.profile)
    assert profile[:2] == ({"A": "t", "B": "job"}, {"request_memory": "2048", "request_disk": "1024M"})


def test_a_workflows_text_is_no_keyword_or_macro_of_the_dag(read):
    workflow = read(step("parent", "", "x").add_pegasus_profile(queue="$(q)"), step("child", "x", "y"))
    text = str(to_dag(make_plan(Graph(workflow), {}, SITES, LAYOUT), LAYOUT))
    assert "PARENT job.parent CHILD job.child\n" in text and "batch_queue = $(DOLLAR)(q)\n" in text


def regex(workflow):
    workflow.add_replica_catalog(api.ReplicaCatalog().add_regex_replica("local", "a.*", "/in/[0]"))


@pytest.mark.parametrize(
    ("jobs", "options", "cause"),
    [
        ([api.SubWorkflow("sub.yml", is_planned=False)], {}, "sub-workflows"),
        ([step("a", "", "").add_checkpoint("c")], {}, "checkpoint"),
        ([step("a", "", "").add_shell_hook(api.EventType.END, "x")], {}, "hooks"),
        ([step("a", "", "").add_pegasus_profile(clusters_size=2)], {}, "pegasus: clusters.size"),
        ([step("a", "", "")], {"transformation": tool().add_requirement("u")}, "requires"),
        ([step("a", "", "")], {"transformation": tool("other")}, "runs t, which is in no"),
        ([step("a", "", "")], {"change": regex}, "regex"),
        ([step("a", "", "")], {"change": lambda w: w.add_site_catalog(api.SiteCatalog())}, "siteCatalog"),
        ([step("a", "", "").add_args("${HOME}/x")], {}, r"\$\{HOME\}: there is no support"),
        ([step("a", "", "../x")], {}, "relative path"),
        ([step("a", "x", "y"), step("b", "y", "x")], {}, "wait for each other"),
        ([step("a", "", "x"), step("b", "", "x")], {}, "both a and b"),
    ],
)
def test_what_cannot_be_planned_is_named(read, jobs, options, cause):
    with pytest.raises(UserError, match=cause):
        Graph(read(*jobs, **options))


def test_yaml_has_aliases_within_limits(tmp_path):
    def load(text):
        (tmp_path / "d.yml").write_text(text)
        return document.load(str(tmp_path / "d.yml"))

    assert load("a: &a {x: 1.10, y: ~}\nb: {<<: *a, y: no}")["b"] == {"x": "1.10", "y": "no"}
    doubling = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))
    causes = {
        doubling: "aliases stand for more",
        "a: &a [*a]": "no anchor",
        "[" * 1000: "nested",
        "a: 1\na: 2": "line 2: the key 'a' comes twice",
        "a: !!python/name:os.getcwd": "tag",
        "a:\n\tb: 1": "line 2",
    }
    for text, cause in causes.items():
        with pytest.raises(UserError, match=cause):
            load(text)
