"""Remote users of one real manager, over TLS on loopback."""

import filecmp
import http.client
import os
import re
import time
import tracemalloc

import psutil
import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from gridmanager.client import ApiError, Login, NotRunning, spool
from gridmanager.errors import UserError
from tests.credentials.peers import running
from tests.e2e.conformance import Conformance
from tests.researcher import Researcher, until
from tests.testbeds.grid_security import ORGANISATION, Authority
from tests.testbeds.service import ISSUER, Service

HELD = {"Cmd": "/bin/true", "TransferExecutable": False, "JobStatus": 5}
SETTINGS = """
    sites = ["local"]
    users.nobody.sites = []
    users.frugal = { max_jobs = 2 }
    users.small = { max_jobs = 3, max_spool = "100KB" }
    users.tight.max_spool = "100KB"
    users.hasty.max_rate = 1
"""


@pytest.fixture(scope="module")
def service(module_grid):
    with running(Authority) as authority, Service(module_grid, authority, SETTINGS) as service:
        yield service


def shell(script, **attributes):
    quoted = script.replace("'", "''")
    return {"Cmd": "/bin/sh", "TransferExecutable": False, "Arguments": f"-c '{quoted}'", **attributes}


def refusal(call, *arguments, **options):
    with pytest.raises(ApiError) as caught:
        call(*arguments, **options)
    return caught.value.status, str(caught.value)


def every_call(client):
    for name, operation in Conformance(client.description()).operations.items():
        yield (
            operation["x-remote"],
            *re.sub(r"\{\w+\}", "1", name.replace("{stream}", "stdout")).split(" /v1/"),
        )


def test_the_commands_work_from_another_computer(service):
    with Researcher() as alice:
        alice.env |= service.environment("alice")
        far = alice.root / "far.txt"
        far.write_text("far\n")
        alice.write("job.sh", '#!/bin/sh\ncat in far.txt shared/x - > made; echo "run $1"\n', 0o755)
        for name in ("r0/in", "r1/in", "shared/x", "r0/stdin", "r1/stdin"):
            alice.write(name, f"{name}\n")
        description = f"""
            executable = job.sh
            arguments = $(Process)
            initialdir = r$(Process)
            input = stdin
            transfer_input_files = in, {far}, ../shared
            transfer_output_files = made
            transfer_output_remaps = "made = ../results/$(Process)"
            output = out.$(Cluster)
            log = logs/events
            requirements = Memory > 1
            max_retries = 1
            queue 2
        """
        for name in ("r0/logs", "r1/logs", "results"):
            (alice.folder / name).mkdir()
        cluster = alice.json("submit", alice.write("job.sub", description), "--wait")["cluster"]
        assert alice.read("results/1") == "r1/in\nfar\nshared/x\nr1/stdin\n"
        assert alice.read(f"r0/out.{cluster}") == alice("logs", f"{cluster}.0").stdout == "run 0\n"
        assert "Job terminated" in alice.read("r1/logs/events")
        assert f" {cluster} " in f" {alice('q', '--all').stdout} ".replace("\n", " ")

        alice.write("results/1", "edited")
        assert f"results/1.batch-{cluster}" in alice("fetch", cluster).stderr
        assert (alice.read("results/1"), len(os.listdir(alice.folder / "results"))) == ("edited", 3)
        second = alice.json("submit", "job.sub", "--wait")["cluster"]
        assert alice.read("results/1") == alice.read(f"results/1.batch-{cluster}")
        assert alice.read(f".grid-replaced/{second}/results/1") == "edited"

        alice("fetch", cluster, "--to", "again", "--remove")
        assert sorted(os.listdir(alice.folder / "again")) == ["r0", "r1", "results"]
        assert service.client("alice").spool(cluster).files() == []

        assert alice("run", "--", "sh", "-c", "echo hello; touch new; exit 3", code=3).stdout == "hello\n"
        assert len(list(alice.folder.glob("unfinished/*/new"))) == 1
        assert "operator" in alice("glidein", "list", code=2).stderr
        assert not alice.home.exists()


def test_a_project_is_sent_less_what_it_leaves_out(service):
    with Researcher() as alice:
        alice.env |= service.environment("alice")
        far = alice.write("../far", "far\n")
        for name, text in {
            ".env": "",
            "sub/rows": "head\n",
            "a.raw": "",
            ".gridignore": "*.raw",
            "log": "old\n",
        }.items():
            alice.write(name, text)
        script = "cat far; find .. -type f | sort; echo row >>rows"
        settings = ["initialdir=sub", f"transfer_input_files={far}", "output=../log", "open_mode=append"]
        alice("run", "--project-dir", ".", *(f"-s{each}" for each in settings), "--", "sh", "-c", script)
        assert alice.read("log").split() == [
            "old",
            "far",
            "../.gridignore",
            "../log",
            "../sub/far",
            "../sub/rows",
        ]
        assert alice.read("sub/rows") == "head\nrow\n"
    for name in ("ProjectDir", "ContainerImage"):
        outside = [HELD | {name: str(alice.root)}]
        assert "outside the job's spool" in refusal(service.client("alice").submit_ads, outside)[1]


def test_software_is_refused(service):
    with Researcher() as alice:
        alice.env |= service.environment("alice")
        alice.write("requirements.txt", "six\n")
        said = alice("run", "--software", "requirements.txt", "true", code=2).stderr
        assert "a remote user cannot set the attribute 'SoftwareFile'" in said


def test_a_caller_with_no_credential_or_an_unmapped_one_gets_nothing(service):
    stranger = service.authority.issue(f"{ORGANISATION}/CN=Stranger").save(service.folder / "stranger.pem")
    callers = [(401, {}), (403, {"certificate": stranger}), (403, {"token_text": service.token("stranger")})]
    calls = list(every_call(service.operator.client))
    for status, login in callers:
        client = service.client(**login)
        assert {refusal(client.connection.call, method, path)[0] for _, method, path in calls} == {status}
    alice = service.client("alice")
    assert {refusal(alice.connection.call, *call)[0] for remote, *call in calls if not remote} == {403}
    assert alice.status().keys() == {"running", "version", "started", "user"}


def test_only_a_sound_credential_is_taken(service):
    authority, path = service.authority, service.folder / "tried.pem"
    service.map(f"{ISSUER},t-1", "carol")
    assert service.client(token_text=service.token("t-1")).status()["user"] == "carol"
    for token in (
        service.token("t-1", signer=ec.generate_private_key(ec.SECP256R1())),
        service.token("t-1", exp=int(time.time()) - 3600),
        service.token("t-1", exp=None),
        service.token("t-1", aud="https://other.example.org"),
        service.token("t-1", iss="https://other.example.org"),
        "nonsense",
    ):
        assert refusal(service.client(token_text=token).status)[0] == 401

    service.proxy("dave")
    dave = service.holders["dave"]
    for holder in (dave, dave.proxy().proxy()):
        assert service.client(certificate=holder.save(path)).status()["user"] == "dave"
    with running(lambda: Authority("Other CA")) as other:
        unknown = other.issue(f"{ORGANISATION}/CN=dave")
        with pytest.raises(UserError, match="is not trusted"):
            service.client("dave", authorities=other.certificates).status()
    posing = authority.user.proxy(subject=f"{ORGANISATION}/CN=dave/CN=1")
    for holder in (unknown, posing, dave.proxy(-60)):
        with pytest.raises(NotRunning, match="hung up"):
            service.client(certificate=holder.save(path)).status()
    authority.revoke(dave.chain[0])
    assert "revoked" in refusal(service.client("dave").status)[1]


def test_a_change_to_the_map_counts_at_once_on_an_open_connection(service):
    erin = service.client("erin")
    assert erin.status()["user"] == "erin"
    whole = service.map_file.read_text()
    try:
        service.map_file.write_text(re.sub(".*erin\n", "", whole))
        assert "not in the map file" in refusal(erin.status)[1]
        service.map_file.write_text(f"{whole}broken\n")
        assert "cannot read its map file" in refusal(erin.status)[1]
        assert "line" in service.operator.client.status()["remote"]
    finally:
        service.map_file.write_text(whole)


def test_another_users_job_is_as_if_it_did_not_exist(service):
    operator = service.operator.client
    alice, bob = (Conformance(operator.description()).watch(service.client(u)) for u in ("alice", "bob"))
    start, pending = bob.feed(None)["last"], alice.begin(key="pending")
    pending.put("secret", b"1")
    with alice.begin(key="same") as transaction:
        transaction.put("secret", b"2")
        hers = transaction.commit([HELD | {"JobBatchName": "hers"}])["cluster"]
    operators = operator.submit_ads([HELD])["cluster"]
    assert bob.find("same") is None
    for other in (hers, f"{operators}.0", "name=hers"):
        status, said = refusal(bob.submit_ads, [HELD | {"GridDependency": f"afterok:{other}"}])
        assert (status, re.match("dependency: (there is no job|no batch)", said) is not None) == (400, True)

    def attempts(id):
        there = bob.spool(id)
        yield from (
            lambda a=a: bob.act(a, [str(id)]) for a in ("hold", "release", "remove", "retry", "reschedule")
        )
        yield lambda: bob.act("edit", [str(id)], attributes={"JobPrio": 1})
        yield from (lambda: list(bob.jobs([f"{id}.0"])), lambda: bob.page("jobs", ids=[id]))
        yield from (lambda: bob.why(str(id)), lambda: bob.output(str(id), "stdout", 0))
        yield from (lambda: bob.wait([str(id)]), lambda: bob.batches([str(id)]))
        yield from (there.files, there.remove, lambda: there.read("secret"), lambda: there.put("a", b""))

    def answers(id):
        return [(status, text.replace(str(id), "N")) for status, text in map(refusal, attempts(id))]

    assert answers(hers) == answers(operators) == answers(pending.cluster) == answers(99999)
    assert refusal(bob.connection.call, "GET", f"spools/{pending.cluster}?transaction=pending")[0] == 410
    assert refusal(bob.act, "remove", ["hers"])[0] == 400
    bob.connection.call("DELETE", "transactions/pending")
    assert (
        list(bob.jobs(scope="all"))
        == bob.batches(finished=True)["batches"]
        == bob.feed(start)["events"]
        == []
    )
    assert bob.act("remove")["changed"] == bob.act("release", constraint="true")["changed"] == 0
    assert bob.wait()["counts"] == {}

    his = bob.submit_ads([HELD], key="same")["cluster"]
    assert next(bob.follow(start))["job"] == f"{his}.0"
    assert [(ad["ClusterId"], ad["Owner"]) for ad in bob.jobs()] == [(his, "bob")]
    assert (pending.read("secret"), operator.spool(hers).read("secret")) == (b"1", b"2")
    assert [ad["GridState"] for ad in operator.jobs([str(hers), str(operators)])] == ["held", "held"]


def test_no_path_link_or_edit_leads_out_of_the_spool(service):
    alice, secret = service.client("alice"), service.operator.write("secret", "the operator's\n")
    with alice.begin() as transaction:
        for name in (str(secret), "../x", "a/../../x", "", "a\0b", "a//b"):
            assert refusal(transaction.put, name, b"")[0] == refusal(transaction.read, name)[0] == 400
        for attributes in ({"In": str(secret)}, {"Out": "../x"}, {"TransferOutputRemaps": f"a = {secret}"}):
            assert refusal(transaction.commit, [HELD | attributes])[0] == 403
            assert refusal(transaction.commit, [HELD, attributes])[0] == 403
        assert refusal(transaction.commit, [HELD | {"Owner": "bob"}])[0] == 403
        assert "upload it first" in refusal(transaction.commit, [shell("cat", In="absent")])[1]
        script = f"mkdir d; echo > d/f; ln -s f d/near; ln -s {secret} d/far"
        ids = [str(transaction.commit([shell(script, TransferOutput="d")])["cluster"])]
    assert alice.wait(ids)["outcome"] == "succeeded"
    assert [file["name"] for file in transaction.files()] == ["d", "d/f"]
    assert not any(path.is_symlink() for path in (service.operator.home / "spool/clusters").rglob("*"))
    for edit in ({"In": str(secret)}, {"Iwd": "d"}, {"GridUser": "bob"}, {"In": '/Expr("/etc/hosts")/'}):
        assert refusal(alice.act, "retry", ids, attributes=edit)[0] in (400, 403)
    assert secret.read_text() == "the operator's\n"


def test_a_relative_log_is_written_in_each_jobs_folder_in_the_spool(service):
    alice, outside = service.client("alice"), service.operator.write("outside", "the operator's\n")
    name = str(outside).lstrip("/")  # the manager runs in /
    cluster = alice.submit_ads([HELD | {"UserLog": name}, *[{}] * 20, {"Iwd": "last"}])["cluster"]
    alice.wait([str(cluster)])
    assert outside.read_text() == "the operator's\n"
    logs = (alice.spool(cluster).read(path) for path in (name, f"last/{name}"))
    assert [log.count(b"Job submitted") for log in logs] == [21, 1]
    alice.act("remove", [str(cluster)])


def test_a_small_request_cannot_ask_for_much_memory(service):
    ida, text = service.client("ida"), "a" * 200_000
    ida.submit_ads([HELD | {"Arguments": text}, *[{}] * 399])
    manager = psutil.Process(service.operator.client.status()["pid"])
    before = manager.memory_info().rss
    ads = ida.jobs()
    next(ads)
    assert manager.memory_info().rss - before < 30 << 20
    assert sum(1 for _ in ads) == 399
    first = ida.page("jobs")
    assert 0 < len(first["ads"]) < 50
    assert ida.page("jobs", after=first["next"], limit=1)["ads"][0]["ProcId"] == len(first["ads"])
    assert "longer than" in refusal(ida.act, "edit", attributes={"Arguments": text * 2})[1]
    assert "fewer jobs" in refusal(ida.act, "edit", attributes={"Environment": f"A={text}"})[1]
    assert not any(ida.jobs(attributes=["Environment"]))
    assert refusal(ida.connection.call, "POST", "jobs/wait", {"timeout": 10**400})[0] == 400
    ida.act("remove")


def test_a_program_runs_on_the_managers_host_only_if_that_was_given(service):
    nobody = service.client("nobody")
    assert refusal(nobody.submit_ads, [HELD], site="local")[0] == 403
    receipt = nobody.begin().commit([shell("true")])
    assert receipt["unmatched"]
    alice = service.client("alice")
    assert alice.wait([str(alice.submit_ads([shell("true")])["cluster"])])["outcome"] == "succeeded"
    assert [ad["GridState"] for ad in nobody.jobs()] == ["idle"]
    assert nobody.slots() == nobody.sites() == [] != alice.slots()
    nobody.act("remove")


def test_a_retry_counts_against_the_limit_on_jobs(service):
    frugal = service.client("frugal")
    frugal.submit_ads([HELD, {}])
    frugal.act("remove")
    frugal.submit_ads([HELD])
    assert "2 unfinished jobs" in refusal(frugal.act, "retry")[1]
    assert len(list(frugal.jobs())) == 1
    first = next(frugal.jobs(scope="history"))
    assert frugal.act("retry", [f"{first['ClusterId']}.0"])["changed"] == 1


def test_outputs_wait_for_room_in_the_spool_and_so_do_further_jobs(service):
    tight, make = service.client("tight"), shell("head -c 60000 /dev/zero >made")
    first, second = (tight.submit_ads([make | {"JobStatus": status}])["cluster"] for status in (1, 5))
    tight.wait([str(first)])
    tight.act("release", [str(second)])
    until(lambda: "would pass the limit" in next(tight.jobs([str(second)])).get("HoldReason", ""))
    assert tight.spool(second).files() == []
    third = str(tight.submit_ads([shell("true")])["cluster"])
    assert "no room" in " ".join(tight.why(f"{third}.0")["reasons"])
    tight.spool(first).remove()
    tight.act("release", [str(second)])
    assert tight.wait([str(second), third])["outcome"] == "succeeded"
    assert tight.spool(second).read("made") == bytes(60000)


def test_sizes_rates_and_the_cost_of_constraints_have_limits(service):
    small = service.client("small")
    assert "3 unfinished jobs" in refusal(small.submit_ads, [HELD, {}, {}, {}])[1]
    assert "longer than" in refusal(small.submit_ads, [HELD | {"Arguments": "a" * 300_000}])[1]
    assert refusal(small.connection.call, "POST", "jobs/query", {"constraint": "a" * (1 << 20)})[0] == 413
    with small.begin() as transaction:
        transaction.put("a", bytes(60_000))
        assert refusal(transaction.put, "b", bytes(60_000))[0] == 507
        transaction.commit([HELD | {"Arguments": "a" * 100}])
    assert "too long" in refusal(list, small.jobs(constraint='regexp("^(a+)+b", Arguments)'))[1]
    assert len(list(small.jobs(constraint='regexp("^a+$", Arguments)'))) == 1

    login = Login(service.proxy("hasty"), authorities=service.authority.certificates)
    connection = http.client.HTTPSConnection("localhost", service.port, context=login.context())

    def is_told_to_wait():
        connection.request("GET", "/v1/manager")
        with connection.getresponse() as response:
            response.read()
            return (response.status, response.getheader("Retry-After")) == (429, "1")

    assert any(is_told_to_wait() for _ in range(1000))
    assert service.client("hasty").status()["user"] == "hasty"
    connection.close()


@pytest.mark.parametrize("size", [40 << 20, pytest.param(1 << 30, marks=pytest.mark.soak)])
@pytest.mark.no_fork
def test_an_interrupted_transfer_resumes_in_constant_memory(service, tmp_path, monkeypatch, size):
    source, copy = tmp_path / "source", tmp_path / "copy"
    with source.open("wb") as file:
        for _ in range(size >> 20):
            file.write(os.urandom(1 << 20))
    monkeypatch.setattr(spool, "CHUNK", 1 << 20)
    moved = []

    def client(interrupt):
        """It counts the bytes of files, and fails when it has moved half."""
        made = service.client("alice")
        call, stream = made.connection.call, made.connection.stream
        moved.clear()

        def counted(data):
            moved.append(len(data or b""))
            if interrupt and sum(moved) > size // 2:
                raise InterruptedError
            return data

        made.connection.call = lambda method, path, body=None, file=None: call(
            method, path, body, counted(file)
        )
        made.connection.stream = lambda *request: map(counted, stream(*request))
        return made

    key = f"large-{size}"
    with pytest.raises(InterruptedError):
        client(interrupt=True).begin(key=key).upload(source, "large")
    service.operator.kill_manager()
    manager = psutil.Process(service.operator.client.status()["pid"])
    transaction = client(interrupt=False).begin(key=key)
    before = manager.memory_info().rss
    tracemalloc.start()
    try:
        transaction.upload(source, "large")
        assert sum(moved) <= size // 2 + (1 << 20)
        with pytest.raises(InterruptedError):
            client(interrupt=True).begin(key=key).download("large", copy)
        client(interrupt=False).begin(key=key).download("large", copy)
        assert sum(moved) <= size // 2 + (1 << 20)
        assert tracemalloc.get_traced_memory()[1] < 10 << 20
    finally:
        tracemalloc.stop()
    with open(f"/proc/{manager.pid}/status") as status:
        assert (int(re.search(r"VmHWM:\s*(\d+)", status.read())[1]) << 10) - before < 18 << 20
    assert filecmp.cmp(source, copy, shallow=False)
    service.client("alice").begin(key=key).roll_back()


def test_users_take_turns_and_keep_to_their_own_sites_and_glideins(service):
    root, operator = service.operator.root, service.operator.client
    service.configure(f"""
        sites = ["shared"]
        users.frank.sites = ["franks"]
        [sites.shared]
        batch = "fork"
        workdir = "{root}/shared"
        max_jobs = 1
        [sites.franks]
        batch = "fork"
        workdir = "{root}/franks"
    """)
    try:
        clients = {user: service.client(user) for user in ("gail", "hugo", "frank")}
        gail, hugo, frank = clients.values()
        for user, priority in (("gail", 100), ("hugo", 0)):
            job = shell(f"echo {user} >> {root}/order", JobUniverse=9, JobPrio=priority, JobStatus=5)
            clients[user].submit_ads([job, {}, {}])
        operator.act("release", constraint='Owner == "gail" || Owner == "hugo"')
        assert gail.wait()["counts"] == hugo.wait()["counts"] == {"completed": 3}
        assert (root / "order").read_text().split() == ["gail", "hugo"] * 3

        def place(client):
            ids = [str(client.submit_ads([shell("true", Rank='/Expr(Site == "franks")/')])["cluster"])]
            client.wait(ids)
            return [e["site"] for e in client.events(ids[0]) if "site" in e][-1]

        assert [place(client) for client in (gail, operator, frank)] == ["shared", "shared", "franks"]

        pooled = shell("true", Requirements="/Expr(TARGET.Glidein =!= undefined)/")
        operator.start_glideins("shared", cpus=2, link="folder")
        gail.submit_ads([pooled])
        assert gail.wait()["outcome"] == "succeeded"
        hugo.submit_ads([pooled])
        gail.submit_ads([pooled, {}, {}])
        assert gail.wait()["outcome"] == "succeeded"
        assert [ad["GridState"] for ad in hugo.jobs()] == ["idle"]
        assert hugo.slots() == [] != gail.slots()
        hugo.act("remove")
        operator.stop_glideins()
        until(lambda: not operator.glideins()["glideins"])
    finally:
        service.configure(SETTINGS)


def test_a_renewed_certificate_is_served_with_no_restart(service):
    service.authority.user.save(service.folder / "host.pem")
    with pytest.raises(UserError, match="is not trusted"):
        service.client("alice").status()
    service.authority.host.save(service.folder / "host.pem")
    assert service.client("alice").status()["user"] == "alice"


def test_without_the_setting_nothing_listens(service):
    alice = service.client("alice")
    alice.status()
    (service.operator.home / "config.toml").write_text("")
    try:
        service.operator.client.sites()
        assert service.operator.client.status()["remote"] is None
        with pytest.raises(UserError):
            alice.status()
        with pytest.raises(NotRunning, match="cannot reach"):
            service.client("alice").status()
    finally:
        service.configure(SETTINGS)
