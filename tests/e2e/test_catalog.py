"""The catalog through `grid data`, with a real host as two sites, and with remote users."""

import json

import pytest

from gridmanager.client import ApiError
from tests.credentials.peers import running
from tests.researcher import until
from tests.testbeds.grid_security import Authority
from tests.testbeds.machine import make_folder, write_file
from tests.testbeds.service import Service

GRANTS = """
sites = ["south"]
[remote.users.alice]
permissions = ["paths"]
"""


@pytest.fixture(scope="module")
def service(module_grid):
    with running(Authority) as authority, Service(module_grid, authority, GRANTS) as service:
        yield service


@pytest.fixture(scope="module")
def grid(module_grid, service, plain_host):
    for name in ("north", "south"):
        module_grid.add_site(name, plain_host)
        module_grid.configure(name, 'relay_address = "127.0.0.1"')
    return module_grid


@pytest.fixture
def far(plain_host, grid, request):
    """A folder at the sites."""
    folder = plain_host.sshd.workdir / f"{grid.root.name}-{request.node.name[:30]}"
    make_folder(folder, plain_host.sshd.account)
    return folder


def call(client, operation, **body):
    return client.connection.call("POST", f"catalog/{operation}", body)


def files(client, constraint="true"):
    lines = client.connection.lines("catalog/query", {"constraint": constraint})
    return {f"{file['collection']}/{file['name']}": file for file in map(json.loads, lines)}


def test_registering_changing_and_deleting(grid, far):
    for name in ("a.nc", "deep/b c.nc"):
        grid.write(f"storms/{name}", name)
    write_file(far / "a.nc", "a.nc")
    register = ("data", "register", "--collection", "storms")
    grid.write("wrong.csv", "name,year\na.nc,2005\nnone.nc,2004\n")
    assert "'none.nc'" in grid(*register, "storms", "--csv", "wrong.csv", code=2).stderr
    assert "does not exist" in grid(*register, "storms", "absent", code=2).stderr
    assert "storms" not in grid("data", "collection").stdout

    grid.write("storms.csv", "\ufeffName;Year;wind\r\na.nc;2005;1,5\r\ndeep/b c.nc;2004;\r\n")
    grid(*register, "storms", "--csv", "storms.csv", "--attr", "station=007")
    assert grid.json(*register, f"north:{far}")["new"] == 0
    (found,) = grid.json("data", "list", "--constraint", 'year == 2005 && member("north", Sites)')
    assert found["metadata"] == {"station": "007", "Year": 2005, "wind": 1.5} and len(found["replicas"]) == 2
    grid("data", "set", "--collection", "storms", "--constraint", "wind is undefined", "--attr", "YEAR=2005")
    assert len(files(grid.client, 'year == 2005 && Collection == "storms"')) == 2

    grid.write("storms/a.nc", "A.nc")
    assert "--replace" in grid(*register, "storms", code=2).stderr
    # The other replica is damaged, though the catalog does not know it yet.
    assert "--last-replica" in grid("data", "delete", "storms/a.nc", "--from", f"north:{far}", code=2).stderr
    assert f"damaged: storms/a.nc at {grid.folder}" in grid("data", "verify", "storms/a.nc", code=1).stdout
    grid("data", "delete", "storms/a.nc", "--from", "storms")
    assert not (grid.folder / "storms/a.nc").exists() and (far / "a.nc").exists()
    grid("data", "delete", "--collection", "storms", "--last-replica")
    assert not (far / "a.nc").exists() and not files(grid.client, 'Collection == "storms"')


def test_one_file_under_two_names_is_still_the_last_replica(grid, far):
    write_file(far / "only", "precious")
    (grid.folder / "linked").symlink_to(far)
    for place in (f"north:{far}", f"south:{far}", "linked"):
        grid("data", "register", place, "--collection", "twice")
    for place in (f"north:{far}", "linked"):
        assert "--last-replica" in grid("data", "delete", "twice/only", "--from", place, code=2).stderr
    assert (far / "only").read_text() == "precious"


def test_a_replica_is_not_overwritten_by_another_logical_file(grid):
    grid("data", "register", grid.write("raw/table", "raw"), "--collection", "rough")
    grid("data", "register", grid.write("other/table", "other"), "--collection", "other")
    copy = grid("data", "copy", "lfn://other/table", "raw/table", "--wait", code=1)
    assert "replica of rough/table" in copy.stderr

    def submit(script, remaps):
        commands = f'catalog_store = {grid.folder}/raw\ntransfer_output_remaps = "{remaps}"'
        return grid.submit(script, commands)

    id = submit("echo clean >t", "t = lfn://clean/table")
    until(lambda: "replica of rough/table" in grid.job(id).get("HoldReason", ""), what="the job's hold")
    assert grid.read("raw/table") == "raw"
    grid("data", "delete", "rough/table", "--last-replica", "--keep-data")
    grid.client.act("release", [str(id)])
    grid("wait", id)
    assert grid.read("raw/table") == "clean\n"

    # Making one output again would also write the other, which has become something newer.
    grid("wait", submit("echo 1 >a; echo 2 >b", "a = lfn://clean/a; b = lfn://clean/b"))
    grid("data", "register", grid.write("raw/b", "corrected"), "--collection", "clean", "--replace")
    (grid.folder / "raw/a").unlink()
    assert "clean/b" in grid("data", "remake", "clean/a", "--wait", code=2).stderr
    assert grid.read("raw/b") == "corrected"

    both = 'executable = /bin/true\ntransfer_output_remaps = "a = lfn://one/x; b = lfn://two/x"\nqueue'
    assert "in one place" in grid("submit", grid.write("both.sub", both), code=2).stderr


def test_replicating_keeps_a_file_that_the_catalog_does_not_know(grid, far):
    for name in ("same", "taken"):
        grid("data", "register", grid.write(f"own/{name}", "ours"), "--collection", "own")
    (there := far / "own").mkdir(0o777)
    there.chmod(0o777)
    write_file(there / "same", "ours")
    write_file(there / "taken", "mine")
    replicate = ("data", "replicate", "--collection", "own", "--to", f"north:{far}", "--wait")
    assert "own/taken already holds something else" in grid(*replicate, code=1).stderr
    assert (there / "taken").read_text() == "mine"
    assert files(grid.client, 'member("north", Sites) && Collection == "own"').keys() == {"own/same"}

    (there / "taken").unlink()
    write_file(there / "same", "rot!")
    grid("data", "verify", "own/same", code=1)
    grid(*replicate)
    assert [path.read_text() for path in there.iterdir()] == ["ours", "ours"]


@pytest.mark.soak
def test_a_thousand_files_are_replicated_through_a_kill_and_a_damaged_source(grid, far):
    names = [f"{number:04}.dat" for number in range(1100)]
    for name in names:
        grid.write(f"many/{name}", f"content of {name}\n")
    grid.write("many.csv", "name,year\n" + "".join(f"{n},{2004 + (n >= '0100')}\n" for n in names))
    grid("data", "register", "many", "--collection", "many", "--csv", "many.csv")
    write_file(far / "0500.dat", "content of 0500.dat\n")
    grid("data", "register", f"north:{far}/0500.dat", "--collection", "many")
    grid.write("many/0500.dat", "CONTENT of 0500.dat\n")  # in the replica that is tried first

    to = f"south:{far}/copy"
    replicate = ("data", "replicate", "--collection", "many", "--constraint", "year == 2005", "--to", to)
    (cluster,) = grid.json(*replicate)["clusters"]
    grid.client.act("hold", [f"{cluster}.999"])  # so that the kill comes before the end
    until(lambda: (far / "copy/many/0200.dat").exists(), what="some copies")
    grid.kill_manager()
    again = grid.json(*replicate)
    assert again["queued"] == 0 and again["present"] + again["under_way"] == 1000
    grid.client.act("release", [str(cluster)])
    grid("wait", cluster, timeout=800)

    assert {p.name: p.read_text() for p in (far / "copy/many").iterdir()} == {
        name: f"content of {name}\n" for name in names[100:]
    }
    assert files(grid.client, 'member("south", Sites) && Collection == "many"').keys() == {
        f"many/{name}" for name in names[100:]
    }
    assert grid.job(f"{cluster}.400")["DataSourceUsed"] == f"north:{far}/0500.dat"
    assert grid.json("data", "status")[-1]["counts"] == {"completed": 1000}

    (far / "copy/many/0501.dat").unlink()
    faults = grid.json("data", "verify", "many/0500.dat", "many/0501.dat", code=1)
    assert [(f["file"], f["state"]) for f in faults] == [
        ("many/0500.dat", "damaged"),
        ("many/0501.dat", "lost"),
    ]
    assert grid.json(*replicate, "--wait")["queued"] == 1

    grid.write("many/0000.dat", "CONTENT of 0000.dat\n")
    assert "wrong checksum" in grid("data", "replicate", "many/0000.dat", "--to", to, "--wait", code=1).stderr
    assert len(files(grid.client, 'Name == "0000.dat"')["many/0000.dat"]["replicas"]) == 1


def test_a_job_goes_to_its_input_and_registers_its_output(grid, far):
    for site in ("north", "south"):
        write_file(far / f"{site}.txt", site)
        grid("data", "register", f"{site}:{far}/{site}.txt", "--collection", "near")

    def submit(site, script="cat *.txt *.txt >twice"):
        commands = f"""
            transfer_input_files = lfn://near/{site}.txt
            transfer_output_remaps = "twice = lfn://near/{site}.twice?times=2"
        """
        return grid.submit(script, commands)

    ids = {site: submit(site) for site in ("north", "south")}
    grid("wait", *ids.values())
    for site, id in ids.items():
        assert (grid.job(id)["AssignedSite"], grid.job(id)["NumJobStarts"]) == (site, 1)
        assert grid.read(f"{site}.twice") == site * 2
    assert files(grid.client, "times == 2 && Derived").keys() == {"near/north.twice", "near/south.twice"}

    grid("wait", failed := submit("north", "echo half >twice; exit 1"), code=1)
    assert (grid.read("north.twice"), grid.read(f"unfinished/{failed}.0/twice")) == ("northnorth", "half\n")

    grid("data", "replicate", "near/north.txt", "--to", "spare", "--wait")
    write_file(far / "north.txt", "NORTH")
    (grid.folder / "north.twice").unlink()
    grid("data", "remake", "near/north.twice", "--wait")
    assert grid.read("north.twice") == "northnorth"

    grid.write("lacking.sub", "executable = /bin/true\ntransfer_input_files = lfn://near/none\nqueue")
    assert "no file near/none" in grid("submit", "lacking.sub", code=2).stderr


def test_a_file_that_is_remade_with_other_content_does_not_pass_for_the_old(grid):
    grid.write("setting", "old")
    commands = 'transfer_input_files = setting\ntransfer_output_remaps = "made = lfn://remade/made"'
    grid("wait", grid.submit("cp setting made", commands))
    before = files(grid.client)["remade/made"]["checksum"]
    (grid.folder / "made").unlink()
    grid.write("setting", "new")
    waited = grid("data", "remake", "remade/made", "--wait", code=1)
    assert "remade/made came out with other content" in waited.stdout + waited.stderr
    assert files(grid.client)["remade/made"]["checksum"] == before and not (grid.folder / "made").exists()
    grid("rm", dag := waited.stdout.split()[1])
    grid.await_state(dag, "removed")
    grid("data", "remake", "remade/made", "--replace", "--wait")
    assert files(grid.client)["remade/made"]["checksum"] != before and grid.read("made") == "new"


def test_remote_users_get_only_what_a_collection_allows(grid, service):
    alice, bob = service.client("alice"), service.client("bob")
    source = [{"location": str(grid.write("secret.txt", "hush"))}]
    call(alice, "register", collection="hers", files=source)
    reading = {"Cmd": "/bin/cat", "TransferExecutable": False, "Arguments": "secret.txt", "Out": "out"}
    reading["TransferInput"] = "lfn://hers/secret.txt"
    changes = {
        "set": {"metadata": {"seen": True}},
        "delete": {"last_replica": True, "keep_data": True},
        "replicate": {"to": "south:x"},
        "verify": {},
    }

    def refused(why, operation, **body):
        with pytest.raises(ApiError, match=why):
            call(bob, operation, **body)

    assert files(bob) == {} and bob.connection.call("GET", "catalog/collections") == []
    refused("no file hers/secret.txt", "query", files=["hers/secret.txt"])
    with pytest.raises(ApiError, match="no file hers"):
        bob.submit_ads([reading])
    refused("permission 'paths'", "register", collection="his", files=source)
    refused("cannot call", "query", constraint='eval("true")')

    call(alice, "collections", name="hers", readers=["bob"])
    assert files(bob).keys() == {"hers/secret.txt"}
    cluster = bob.submit_ads([reading])["cluster"]
    assert bob.wait([str(cluster)])["outcome"] == "succeeded"
    for operation, body in changes.items():
        refused("not among the writers", operation, files=["hers/secret.txt"], **body)
    with pytest.raises(ApiError, match="not among the writers"):
        bob.submit_ads([reading | {"TransferOutputRemaps": "out=lfn://hers/secret.txt"}])

    grid("data", "collection", "hers", "--writers", "bob")
    assert call(bob, "set", files=["hers/secret.txt"], metadata={"seen": True}) == {"count": 1}
    refused("only the owner", "collections", name="hers", readers=["*"])
    refused("permission 'paths'", "delete", files=["hers/secret.txt"], last_replica=True)
    assert grid.read("secret.txt") == "hush"
    done = call(alice, "replicate", files=["hers/secret.txt"], to=str(grid.folder / "hers"))
    assert alice.wait(list(map(str, done["clusters"])))["outcome"] == "succeeded"
    assert len(files(alice)["hers/secret.txt"]["replicas"]) == 2
    assert bob.connection.call("GET", "catalog/replications") == []
