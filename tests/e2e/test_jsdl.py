"""JSDL documents and a DRMAA template, run for real."""

import io
import shutil
from pathlib import Path

import pytest

from gridmanager import drmaa
from gridmanager.client import ApiError
from gridmanager.submit import Description
from tests.testbeds.grid_security import Authority
from tests.testbeds.service import Service

EXAMPLE = Path(__file__).parents[2] / "examples/jsdl"
SORTED = "attempt\nclaim\nsite\nslot\n"
STAGING = """
    <JobDefinition xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl"><JobDescription>
      <Application><POSIXApplication xmlns="http://schemas.ggf.org/jsdl/2005/11/jsdl-posix">
        <Executable>bin/run</Executable><Argument>$(Cluster) $$(Name)</Argument>
        <Input>feed</Input><Output>said</Output>
      </POSIXApplication></Application>
      <Resources><CandidateHosts><HostName>{site}</HostName></CandidateHosts></Resources>
      {}
    </JobDescription></JobDefinition>
"""


def staged(name, side, uri):
    ends = f"<FileName>{name}</FileName><{side}><URI>{uri}</URI></{side}>"
    return f"<DataStaging>{ends}<CreationFlag>overwrite</CreationFlag></DataStaging>"


@pytest.fixture(scope="module")
def user(module_grid, plain_host):
    shutil.copytree(EXAMPLE, module_grid.folder, dirs_exist_ok=True)
    module_grid.add_site("far", plain_host)
    return module_grid


def test_the_example(user):
    assert "warning" not in user("submit", "words.jsdl", "--wait").stderr
    assert user.read("sorted.txt") == SORTED


@pytest.mark.parametrize("site", ["far", "local"])
def test_files_are_staged_under_the_documents_names(user, site):
    user.write("tool.sh", '#!/bin/sh\necho "${0##*/} $1"; cat - in/deep/x; touch stray; echo new >in/made\n')
    user.write("folder/x", "from a folder\n")
    user.write("line.txt", "from a file\n")
    files = (
        staged("bin/run", "Source", "tool.sh"),
        staged("feed", "Source", "line.txt"),
        staged("in/deep", "Source", "folder/"),
        staged("said", "Target", f"{site}%20said"),
        staged("in/made", "Target", f"file://{user.folder}/{site}/result"),
    )
    path = user.write("staging.jsdl", STAGING.format("".join(files), site=site))
    cluster = user.client.submit(Description.read(path, directory=user.folder).jobs, site)["cluster"]
    assert user.client.wait([str(cluster)])["outcome"] == "succeeded"
    assert user.read(f"{site} said") == "run $(Cluster) $$(Name)\nfrom a file\nfrom a folder\n"
    assert user.read(f"{site}/result") == "new\n"
    assert not (user.folder / "stray").exists()


def test_a_drmaa_job_has_its_home_at_the_site(user, plain_host, monkeypatch):
    monkeypatch.setenv("GRID_HOME", str(user.home))
    name = f"{user.root.name}.out"
    with drmaa.Session("far") as session:
        template = drmaa.JobTemplate(remoteCommand="pwd", workingDirectory="/usr")
        template.outputPath = f":{template.HOME_DIRECTORY}/{name}"
        assert session.wait(session.runJob(template)).hasExited
    assert plain_host.sshd.run(f"cd && cat {name} && rm {name}").stdout == "/usr\n"


def put(client, path, text):
    return client.connection.call("PUT", f"jsdl/{path}", file=io.BytesIO(text.encode()))


def test_the_api_queues_a_document_once(user):
    text = user.read("words.jsdl").replace("sorted.txt", "by-api.txt")
    path = f"once?site=far&directory={user.folder}"
    with pytest.raises(ApiError, match="the document, line 16: <CPUTimeLimit> is not supported"):
        put(user.client, path, text.replace("WallTimeLimit", "CPUTimeLimit"))
    assert user.client.find("once") is None
    cluster = put(user.client, path, text)["cluster"]
    assert put(user.client, path, text)["cluster"] == cluster
    assert user.client.wait([str(cluster)])["outcome"] == "succeeded"
    assert user.read("by-api.txt") == SORTED


def test_a_remote_users_document_stays_in_its_spool(grid):
    text, outside = (EXAMPLE / "words.jsdl").read_text(), grid.write("private", "the operator's\n")
    with Authority() as authority, Service(grid, authority) as service:
        alice = service.client("alice")
        with alice.begin(key="words") as transaction:
            transaction.upload(EXAMPLE / "words.txt", "words.txt")
            for path, refused in (
                ("words", text.replace("words.txt", outside.as_uri())),
                ("words", text.replace("words.txt", f"{outside.as_uri()}-absent")),
                ("words", text.replace("sorted.txt", "%2E%2E/sorted.txt")),
                (f"words?directory={grid.folder}", text),
            ):
                with pytest.raises(ApiError) as refusal:
                    put(alice, path, refused)
                assert refusal.value.status == 403
            cluster = put(alice, "words", text)["cluster"]
        assert alice.wait([str(cluster)])["outcome"] == "succeeded"
        alice.spool(cluster).download("sorted.txt", grid.folder / "fetched")
    assert grid.read("fetched") == SORTED
