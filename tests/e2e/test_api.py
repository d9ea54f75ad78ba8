"""The public API on the operator's socket, held to its description."""

import hashlib
import itertools
import json
import os
import re
from pathlib import Path

import openapi_spec_validator
import pytest

from gridmanager.client import ApiError, Client
from tests.e2e.conformance import Conformance, promises
from tests.folders import files_in
from tests.researcher import until

HELD = {"Cmd": "/bin/true", "JobStatus": 5}


@pytest.fixture(scope="module")
def conformance(module_grid):
    return Conformance(module_grid.client.description())


def test_the_description_is_valid_and_keeps_what_version_1_promised(conformance):
    openapi_spec_validator.validate(conformance.document)
    assert all(operation["summary"] for operation in conformance.operations.values())
    assert "PUT /v1/invitations/{name}" not in conformance.operations
    released = json.loads(Path(__file__).with_name("openapi-0.1.0.json").read_text())
    assert promises(released) - promises(conformance.document) == set()


def test_each_handler_takes_exactly_the_fields_that_are_described(module_grid, conformance):
    def taken(name, body=None, query=""):
        method, path = re.sub(r"\{\w+\}", "1", name).split(" /v1/")
        with pytest.raises(ApiError, match="choose from") as refusal:
            module_grid.client.connection.call(method, path + query, body)
        return set(str(refusal.value).partition("choose from ")[2].split(", "))

    for name, operation in conformance.operations.items():
        if content := operation.get("requestBody", {}).get("content", {}).get("application/json"):
            assert taken(name, {"zzz": None}) == content["schema"]["properties"].keys(), name
        if query := {each["name"] for each in operation["parameters"] if each["in"] == "query"}:
            assert taken(name, query="?zzz=1") == query, name


@pytest.mark.parametrize(
    ("route", "body", "said"),
    [
        ("POST jobs/hold", {"constrant": "true"}, "unknown field 'constrant'; did you mean 'constraint'?"),
        ("POST jobs/hold", {"\udcff": 1}, "unknown field"),
        ("POST jobs/hold", [], "must be a JSON object"),
        ("POST jobs/hold", {"ids": [1, None]}, "ids[1]"),
        ("POST jobs/query", {"scope": "\udcff"}, "'scope' must be one of all, history, queue"),
        ("POST jobs/query", {"limit": 1 << 63}, "too large a number"),
        ("POST jobs/page", {"limit": 0}, "'limit' must be a whole number from 1 to 1,000"),
        ("PUT submissions/k", {"Cmd": "/bin/true", "Arguments": 5}, "the attribute Arguments must be text"),
        ("POST glideins", {"site": None, "idle": float("nan")}, "'site' is needed"),
        ("POST dags", {"file": "a", "directory": "/", "environment": {"A": "\0"}}, "'environment' must be"),
        (
            "POST catalog/register",
            {"collection": "a", "files": [{"location": "/a", "size": -1}]},
            "files[0].size",
        ),
        ("GET events?after=soon", None, "the parameter 'after' must be a whole number"),
        ("GET events?afterr=1", None, "did you mean 'after'?"),
    ],
)
def test_a_wrong_request_is_refused_with_its_cause(module_grid, route, body, said):
    with pytest.raises(ApiError, match=re.escape(said)) as refusal:
        module_grid.client.connection.call(*route.split(), body)
    assert refusal.value.status == 400


def test_null_stands_for_a_default_and_text_need_not_be_utf_8(module_grid):
    ad = module_grid.client.connection.call(
        "POST", "ads/template", {"program": "\udcff", "send_program": None}
    )
    assert (ad["Cmd"], ad["TransferExecutable"]) == ("\udcff", True)


def test_every_operation_of_the_core_answers_as_described(grid, conformance, tmp_path):
    grid.home.mkdir()
    (grid.home / "config.toml").write_text('[pool]\nlisten = "127.0.0.1"\n')
    client = conformance.watch(grid.client)
    assert client.description() == conformance.document
    start = client.feed(None)["last"]

    ad = client.template("count", ["a b"]) | {"TransferInput": "data/,words"}
    assert client.needed_files(ad) == ["count", "data", "words"]
    with client.begin(key="tour") as transaction:
        transaction.put("count", b'#!/bin/sh\necho "$1"; cat words more > all\n', executable=True)
        transaction.put("words", b"one\n")
        transaction.upload(grid.write("data/more", "two\n").parent)
        cluster = str(transaction.commit([ad])["cluster"])
    assert client.wait([cluster])["outcome"] == "succeeded"
    assert client.output(cluster, "stdout", 0)["data"] == b"a b\n"
    spool = client.spool(client.find("tour")["cluster"])
    assert spool.fetch(tmp_path) == ["all", "stderr", "stdout"]
    spool.download("all", tmp_path / "again")
    assert (tmp_path / "all").read_text() == (tmp_path / "again").read_text() == "one\ntwo\n"
    spool.remove()
    assert spool.files() == []

    events = list(itertools.takewhile(lambda event: event["kind"] != "exited", client.follow(start)))
    assert [event["id"] for event in events] == [e["id"] for e in client.feed(start)["events"]][: len(events)]
    assert next(client.follow(events[0]["id"])) == events[1]
    assert client.why(cluster)["events"]
    assert client.batches(finished=True)["batches"][0]["counts"] == {"completed": 1}
    assert not any(client.fetch([cluster])["counts"].values())
    (slot,) = client.page("slots", "Cpus > 0", attributes=["name"])["ads"]
    assert slot == {"Name": client.slots()[0]["Name"]}

    many = [str(client.submit_ads([HELD | {"Requirements": False}, *[{}] * 6])["cluster"])]
    pages = [client.page("jobs", "ProcId != 1", limit=3, attributes=["ProcId"])]
    pages.append(client.page("jobs", "ProcId != 1", limit=3, attributes=["ProcId"], after=pages[0]["next"]))
    assert [[ad["ProcId"] for ad in page["ads"]] for page in pages] == [[0, 2, 3], [4, 5, 6]]
    assert pages[1]["next"] is None
    assert len(list(client.jobs([*many, "999"], missing_ok=True))) == 7
    assert list(client.jobs(["999"], missing_ok=True)) == []
    assert client.act("edit", many, attributes={"JobPrio": 1})["changed"] == 7
    for action, changed in {"release": 7, "reschedule": 0, "hold": 7, "remove": 7, "retry": 7}.items():
        assert client.act(action, many)["changed"] == changed
    client.act("edit", many, attributes={"TimerRemove": 1})
    assert client.wait(many)["counts"] == {"removed": 7}
    client.begin().roll_back()
    result = grid.write("result", "old")
    client.wait([str(grid.submit("echo new >result"))])
    assert [file["path"] for file in client.replaced()] == [str(result)]
    assert Path(client.recover(str(result))).read_text() == "old"
    writer = client.origin(result)["job"]
    assert [row["job"] for row in client.results(client.study(writer.partition(".")[0]), "result")] == [
        writer
    ]
    assert client.check_out(writer, tmp_path / "code")["files"] == 1

    client.add_site("here", "batch fork", {"workdir": str(tmp_path / "site")})
    client.probe_site("here")
    client.clean_site("here")
    client.log_in("here", ask=None)
    client.start_glideins("here", cpus=1, link="folder")
    client.provision({"sites": ["here"], "link": "folder"})
    assert client.glideins()["auto"]
    client.provision(None)
    client.stop_glideins()
    until(lambda: not client.glideins()["glideins"])
    client.remove_site("here")
    assert [site["Name"] for site in client.sites()] == ["local"]
    assert client.status()["remote"] is None and client.offline(hand_over=True)["at_home"] == 0
    client.stop()
    elsewhere = re.compile("/v1/(catalog|dags|jsdl|usage)")  # their own tests hold them to the description
    assert {name for name in conformance.operations if not elsewhere.search(name)} == conformance.succeeded


def test_a_transaction_that_is_aborted_or_abandoned_leaves_no_job_and_no_file(grid):
    client, spool = grid.client, grid.home / "spool"
    aborted, refused, abandoned = client.begin(), client.begin(), client.begin(key="left")
    for transaction in (aborted, refused, abandoned):
        transaction.put("a/b", b"data")
    aborted.roll_back()
    aborted.roll_back()
    with pytest.raises(ApiError, match="ProcId"), refused:
        refused.commit([HELD, *[{}] * 5000, {"ProcId": 1}])
    assert [name for name in files_in(spool) if name.endswith("a/b")] == [
        f"clusters/+/{abandoned.cluster}/files/a/b"
    ]

    # Only the manager's own timer ends this one, and it does so although the manager has died meanwhile.
    grid.kill_manager()
    assert client.find("left")["cluster"] == abandoned.cluster < client.begin().cluster
    client.begin(key="left", timeout=0.01)
    until(lambda: client.find("left") is None, what="the transaction to time out")
    until(lambda: not files_in(spool), what="its files to go")
    for transaction in (aborted, refused, abandoned):
        for late in (lambda t: t.commit([HELD]), lambda t: t.put("late", b"")):
            with pytest.raises(ApiError, match="nothing was queued"):
                late(transaction)
    assert (grid.jobs(), files_in(spool), client.find("left")) == ([], [], None)


def test_a_repeated_request_queues_nothing_more(module_grid):
    client = module_grid.client
    first = client.submit_ads([HELD, {}], key="once")
    assert client.submit_ads([dict(reversed(HELD.items())), {}], key="once") == first
    assert client.submit(lambda _: [HELD, {}], key="once").items() >= first.items()
    for other in ([HELD], [HELD, {"Arguments": "b"}]):
        with pytest.raises(ApiError, match="used for other jobs"):
            client.submit_ads(other, key="once")
        with pytest.raises(ApiError, match="used for other jobs"):
            client.submit(lambda _, other=other: other, key="once")
    assert client.find("once").items() >= {"cluster": first["cluster"], "count": 2, "committed": True}.items()
    with pytest.raises(ApiError, match="was committed"):
        client.begin(key="once").roll_back()
    assert len(module_grid.jobs()) == 2


def test_an_upload_takes_parts_only_in_order_and_a_file_only_when_it_is_right(module_grid):
    data = os.urandom(30)
    with module_grid.client.begin() as transaction:

        def part(offset, content, sha256=hashlib.sha256(data).hexdigest()):  # noqa: B008
            query = f"transaction={transaction.key}&name=f&size=30&sha256={sha256}&offset={offset}"
            path = f"spools/{transaction.cluster}/file?{query}"
            return tuple(Client(module_grid.home).connection.call("PUT", path, file=content).values())

        assert part(0, data[:10]) == part(0, data[:10]) == part(20, data[20:]) == (10, False)
        assert transaction.files() == []
        assert part(10, data[10:]) == part(10, data[10:]) == (30, True)
        with pytest.raises(ApiError, match="checksum"):
            part(0, bytes(30))
        assert transaction.read("f") == data
        (stale,) = transaction.files()
        transaction.put("f", b"new")
        with pytest.raises(ApiError, match="has changed"):
            transaction.download(stale, module_grid.folder / "f")
