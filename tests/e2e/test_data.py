"""Transfers and jobs' URLs, against real servers. All the tests share the servers and one manager."""

import contextlib
import hashlib
import os
import random
import zlib
from types import SimpleNamespace

import psutil
import pytest

from gridmanager.client import ApiError
from gridmanager.submit.transfers import transfer_ad
from tests.credentials.peers import running
from tests.folders import files_in
from tests.researcher import until
from tests.testbeds.cutter import Cutter
from tests.testbeds.grid_security import Authority
from tests.testbeds.machine import PREFIX, make_folder, write_file
from tests.testbeds.service import Service
from tests.testbeds.storage import GridFtpServer, ObjectStore, WebServer

MIB = 1 << 20
BIG = random.Random(1).randbytes(18 * MIB + 12345)
SUM = "sha256:" + hashlib.sha256(BIG).hexdigest()
WRONG = "sha256:" + "0" * 64
ODD = "it's a $(name) & 100% ü?#.txt"
KINDS = ("site", "web", "s3", "gridftp")

PLUGIN = r"""#!/bin/sh
[ "$1" != -classad ] || exec printf 'MultipleFileSupport = true\nSupportedMethods = "shelf,attic"\n'
url=$(sed 's/.*Url = "\([^"]*\)".*/\1/' "$2")
file=$(sed 's/.*LocalFileName = "\([^"]*\)".*/\1/' "$2")
if [ "$5" = -upload ]; then cp "$file" "${url#*://}"
else cat "${url#*://}" >"$file" && id -un >>"$file"; fi &&
    echo '[ TransferSuccess = true ]' >"$4" && exit
cause='TransferErrorData = { [ ErrorType = "Specification" ] }'
echo "[ TransferSuccess = false; TransferError = \"not on the shelf\"; $cause ]" >"$4"; exit 1
"""


class Store(SimpleNamespace):
    """An endpoint at `url`, behind `link`, whose files can also be reached directly under `root`."""

    def put(self, name, data):
        (path := self.root / name).parent.mkdir(exist_ok=True)
        path.write_bytes(data)

    def get(self, name):
        return path.read_bytes() if (path := self.root / name).exists() else None

    def drafts(self):
        return [self.root / name for name in files_in(self.root) if ".grid-part-" in name]


class Bucket(Store):
    def put(self, name, data):
        self.client.put_object(Bucket="store", Key=name, Body=data)

    def get(self, name):
        with contextlib.suppress(self.client.exceptions.NoSuchKey):
            return self.client.get_object(Bucket="store", Key=name)["Body"].read()

    def drafts(self):
        return self.client.list_multipart_uploads(Bucket="store").get("Uploads", [])


@pytest.fixture(scope="module")
def world(module_grid, plain_host):
    grid, sshd = module_grid, plain_host.sshd
    with contextlib.ExitStack() as stack:

        def start(system, *arguments, **options):
            return stack.enter_context(running(lambda: system(*arguments, **options)))

        authority = start(Authority)
        web, s3, ftp = start(WebServer, authority), start(ObjectStore), start(GridFtpServer, authority)
        links = {
            "site": start(Cutter, sshd.port),
            "web": start(Cutter, web.port),
            "s3": start(Cutter, s3.port),
        }
        links["gridftp"] = start(Cutter, *ftp.ports, namespace=ftp.namespace)
        at = {kind: f"localhost:{link.port}" for kind, link in links.items()}
        proxy = authority.user.proxy().save(grid.root / "proxy")
        grid.env = {name: value for name, value in grid.env.items() if not name.startswith("AWS_")}
        grid.env |= {
            **authority.environment,
            "X509_USER_PROXY": str(proxy),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        grid.write(
            "../home/.aws/credentials",
            "[default]\naws_access_key_id={}\naws_secret_access_key={}\n".format(*s3.keys),
        )
        grid.write("../home/.netrc", f"machine 127.0.0.1 login reader password {web.password}\n", 0o600)
        grid.write(
            "../state/config.toml",
            f"""
            [pool]
            listen = "127.0.0.1"
            [data]
            plugins = ["{grid.write("plugin", PLUGIN, 0o755)}"]
            [data.endpoints."s3://{at["s3"]}"]
            url = "http://{at["s3"]}"
            [data.endpoints."dav://{at["web"]}"]
            max_transfers = 1
            """,
        )
        via = SimpleNamespace(ssh_config=sshd.write_client_config(links["site"].folder, links["site"].port))
        grid.add_site("north", plain_host, via=via)
        grid.configure("north", 'relay_address = "127.0.0.1"')
        files = sshd.workdir / f"{grid.root.name}-files"
        sshd.run(f"mkdir {files}")
        stores = {
            "site": Store(url=f"north:{files}", root=files, link=links["site"]),
            "web": Store(url=f"dav://{at['web']}", root=web.root, link=links["web"]),
            "s3": Bucket(url=f"s3://{at['s3']}/store", client=s3.client, link=links["s3"]),
            "gridftp": Store(url=f"gsiftp://{at['gridftp']}{ftp.root}", root=ftp.root, link=links["gridftp"]),
        }
        for store in stores.values():
            store.put("big", BIG)
            store.put("small", b"small\n")
        (grid.folder / "big").write_bytes(BIG)
        secrets = [web.password, web.token, s3.keys[1], "X-Amz-Signature"]
        yield SimpleNamespace(
            grid=grid, authority=authority, stores=stores, web=web, s3=s3, sshd=sshd, proxy=proxy
        )
        told = grid.log() + str(grid.jobs())
        assert not [secret for secret in secrets if secret in told]
        grid.stop()


def queue(grid, source, destination, more=None, **options):
    ad = transfer_ad(source, destination, str(grid.folder), **options) | (more or {})
    return str(grid.client.submit(lambda cluster: [ad])["cluster"])


def ended(grid, id, state="completed"):
    grid.client.wait([str(id)], 240)
    ad = grid.job(id)
    assert ad["GridState"] == state, ad.get("DataError") or ad.get("HoldReason") or ad.get("GridMessage")
    return ad


def copy(grid, source, destination, state="completed", **options):
    return ended(grid, queue(grid, source, destination, **options), state)


def ask(grid, question, location, **more):
    return grid.client.connection.call("POST", f"data/{question}", {"location": location, **more})


@pytest.mark.parametrize("kind", KINDS)
def test_a_cut_in_mid_file_is_gone_on_from(world, kind):
    grid, store = world.grid, world.stores[kind]
    store.link.cut_after(12 * MIB)
    ad = copy(grid, f"{store.url}/big", f"from-{kind}/")
    assert (grid.folder / f"from-{kind}/big").read_bytes() == BIG
    assert os.listdir(grid.folder / f"from-{kind}") == ["big"]
    assert (ad["DataVerifiedChecksum"], ad["DataBytes"], ad["DataSourceUsed"]) == (
        SUM,
        len(BIG),
        f"{store.url}/big",
    )
    # A site's helper repeats the one piece that was cut, whose size depends on the link's speed.
    assert kind == "site" or (
        ad["DataFailures"] and ad["DataResumedBytes"] and store.link.moved < len(BIG) + 11 * MIB
    )

    store.link.stall_after(12 * MIB)
    id = queue(grid, "big", f"{store.url}/up/load/big")
    until(store.link.stalled.is_set)
    assert store.get("up/load/big") is None
    store.link.cut()
    ad = ended(grid, id)
    assert store.get("up/load/big") == BIG
    assert (ad["DataVerifiedChecksum"], store.drafts()) == (SUM, [])
    if kind == "s3":
        assert store.link.moved < len(BIG) + 8 * MIB
    if kind == "gridftp":
        assert ad["DataResumedBytes"]


@pytest.mark.parametrize(("kind", "plain"), [("gridftp", False), ("web", True)])
def test_gridftp_encrypts_what_plain_http_shows(world, kind, plain, monkeypatch):
    grid, store, words = world.grid, world.stores[kind], "Nobody on the way should read this.\n"
    grid.write("words", words * 10_000)
    for source, destination in [
        ("words", f"{store.url}/words"),
        (f"{store.url}/words", f"words-{kind}"),
    ]:
        monkeypatch.setattr(store.link, "heard", heard := bytearray())
        copy(grid, source, destination)
        assert len(heard) > len(words) * 10_000
        assert (words.encode() in heard) == plain
    assert grid.read(f"words-{kind}") == words * 10_000


def test_gridftp_takes_an_empty_file_and_names_a_refusal(world):
    grid, url = world.grid, world.stores["gridftp"].url
    grid.write("empty", "")
    copy(grid, "empty", f"{url}/empty")
    copy(grid, f"{url}/empty", "empty-again")
    assert grid.read("empty-again") == ""
    (world.stores["gridftp"].root / "shut").mkdir(mode=0o555)
    refused = copy(grid, "big", f"{url}/shut/big", "failed")
    assert "Permission denied" in refused["DataError"] and refused["DataFailures"] == 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_checksum_leaves_what_was_there(world, kind):
    grid, store = world.grid, world.stores[kind]
    kept = grid.write(f"kept-{kind}/file", "old")
    ad = copy(grid, f"{store.url}/small", str(kept), "failed", checksum=WRONG)
    assert "wrong checksum" in ad["DataError"] and "DataVerifiedChecksum" not in ad
    assert (kept.read_text(), os.listdir(kept.parent)) == ("old", ["file"])
    nine = grid.folder / "nine"
    nine.write_bytes(BIG[: 9 * MIB])
    assert (
        "wrong checksum" in copy(grid, str(nine), f"{store.url}/small", "failed", checksum=WRONG)["DataError"]
    )
    assert (store.get("small"), store.drafts()) == (b"small\n", [])
    adler = f"adler32:{zlib.adler32(b'old'):08x}"
    assert copy(grid, str(kept), f"{store.url}/adler", checksum=adler)["DataVerifiedChecksum"] == adler
    assert "does not exist" in copy(grid, f"{store.url}/absent", "absent", "failed")["DataError"]


def test_a_folder_goes_round_all_endpoints_and_is_listed_summed_and_deleted(world):
    grid = world.grid
    files = {ODD: "odd", "empty": "", "deep/er/-rf": "x" * 70_000, "run.sh": "#!/bin/sh\n"}
    for name, text in files.items():
        grid.write(f"tree/{name}", text, 0o755 if name == "run.sh" else 0o644)
    places = [f"{store.url}/tree" for store in world.stores.values()]
    logins = world.sshd.logins()
    for source, destination in zip(["tree", *places], [*places, "back"], strict=True):
        ad = copy(grid, source, destination)
        assert (ad["DataFiles"], ad["DataBytes"]) == (4, sum(map(len, files.values())))
    assert {name: grid.read(f"back/{name}") for name in files} == files
    assert os.access(world.stores["site"].root / "tree/run.sh", os.X_OK)
    sums = [f"sha256:{hashlib.sha256(files[name].encode()).hexdigest()}" for name in sorted(files)]
    for place in (*places, str(grid.folder / "back")):
        listed = ask(grid, "list", place, recursive=True)
        assert {e["name"]: e["size"] for e in listed if not e["folder"]} == {
            n: len(t) for n, t in files.items()
        }
        assert [e["name"] for e in ask(grid, "list", place) if e["folder"]] == ["deep"]
        assert [each["checksum"] for each in ask(grid, "checksum", place)] == sums
        if not place.startswith("s3"):
            assert "is a folder" in copy(grid, "tree/empty", f"{place}/deep", "failed")["DataError"]
        ask(grid, "delete", f"{place}/empty")
        ask(grid, "delete", f"{place}/deep", recursive=True)
        assert [e["name"] for e in ask(grid, "list", place, recursive=True)] == [ODD, "run.sh"]
    assert world.sshd.logins() == logins


def test_the_commands(world):
    grid, stores = world.grid, world.stores
    stores["web"].put("damaged", b"smell\n")
    right = "md5:" + hashlib.md5(b"small\n").hexdigest()
    sources = [
        f"{stores['web'].url}/absent",
        "--or",
        f"{stores['web'].url}/damaged",
        "--or",
        f"{stores['s3'].url}/small",
    ]
    id = grid.json("data", "copy", *sources, "got/small", "--checksum", right, "--wait")["cluster"]
    assert (grid.read("got/small"), grid.job(id)["DataSourceUsed"]) == ("small\n", sources[-1])
    said = grid("data", "copy", *sources[:3], "got/none", "--checksum", right, "--wait", code=1).stderr
    assert "absent does not exist" in said and "damaged has the wrong checksum" in said
    assert grid("data", "ls", "got").stdout.split() == ["BYTES", "NAME", "6", "small"]
    assert grid("data", "checksum", "got/small", "--algorithm", "md5").stdout.startswith(right)
    assert "--recursive" in grid("data", "rm", "got", code=2).stderr
    said = grid("data", "copy", f"https://reader:{world.web.password}@localhost/x", ".", code=2).stderr
    assert "netrc" in said and world.web.password not in said
    lines = [f"data_source = {stores['site'].url}/$(n)", "data_destination = got/", "error = $(n).err"]
    grid.write("t.sub", "\n".join([*lines, "queue n in (small, gone)"]))
    grid("submit", "t.sub", "--site", "north", "--wait", code=1)
    assert (grid.read("small.err"), "does not exist" in grid.read("gone.err")) == ("", True)


def test_credentials_are_used_and_servers_checked(world):
    grid, web = world.grid, world.web
    for name in ("private/file", "tokens/file"):
        world.stores["web"].put(name, b"yours")
    copy(grid, f"http://127.0.0.1:{web.port}/private/file", "by-password")
    assert "401" in copy(grid, f"http://localhost:{web.port}/private/file", "x", "failed")["DataError"]
    token = {"ScitokensFile": str(grid.write("token", web.token + "\r\n", 0o600))}
    guarded = f"https://localhost:{web.tls_port}/tokens/file"
    unnamed = copy(grid, guarded, "x", "failed", more=token | {"TokenServers": "localhost:1, other"})
    assert f"token_servers = localhost:{web.tls_port}" in unnamed["DataError"]
    grid("data", "copy", guarded, "by-token", "--token", "token", "--wait")
    token["TokenServers"] = "localhost"
    assert grid.read("by-password") == grid.read("by-token") == "yours"
    plain = copy(grid, f"http://localhost:{web.port}/tokens/file", "x", "failed", more=token)
    assert "403" in plain["DataError"]
    assert "certificate" in copy(grid, f"https://127.0.0.1:{web.tls_port}/small", "x", "failed")["DataError"]
    keys = {"EC2AccessKeyId": str(grid.write("id", world.s3.keys[0])), "EC2SecretAccessKey": "token"}
    assert (
        "check your keys"
        in copy(grid, f"{world.stores['s3'].url}/small", "x", "failed", more=keys)["DataError"]
    )
    stranger = world.stores["gridftp"].url.replace("localhost", "127.0.0.1")
    assert "not trusted" in copy(grid, f"{stranger}/small", "x", "failed")["DataError"]


def test_a_file_that_cannot_fit_is_not_begun(world):
    grid = world.grid
    with open(grid.folder / "sparse", "wb") as file:
        file.truncate(psutil.disk_usage(str(grid.folder)).total + (1 << 30))
    for destination in ("no-room/", f"{world.stores['site'].url}/no-room/"):
        ad = copy(grid, "sparse", destination, "failed")
        assert "bytes free, and needs" in ad["DataError"] and ad["DataBytes"] == 0


def test_a_transfer_obeys_limits_holds_removal_and_survives_the_manager(world):
    grid, store = world.grid, world.stores["web"]

    def stalled(name):
        store.link.stall_after(6 * MIB)
        id = queue(grid, f"{store.url}/big", f"life/{name}")
        until(lambda: store.link.stalled.is_set() and grid.job(id).get("DataBytes", 0) > 2 * MIB)
        return id

    first = stalled("first")
    second = queue(grid, f"{store.url}/small", "life/second")
    copy(grid, f"{world.stores['s3'].url}/small", "life/other")
    assert grid.job(second)["GridState"] == "idle"
    assert "its turn" in grid.client.why(second)["reasons"][0]
    grid.kill_manager()
    assert not (grid.folder / "life/first").exists()
    store.link.cut()
    ad = ended(grid, first)
    assert (ad["DataVerifiedChecksum"], ad["NumJobStarts"]) == (SUM, 1) and ad["DataResumedBytes"] > 2 * MIB
    ended(grid, second)

    held = stalled("held")
    grid.client.act("hold", [held])
    store.link.cut()
    grid.await_state(held, "held")
    (draft,) = grid.folder.glob("life/.grid-part-*")
    with draft.open("r+b") as file:
        file.write(b"damage")
    grid.client.act("release", [held])
    assert ended(grid, held)["DataVerifiedChecksum"] == SUM

    removed = stalled("removed")
    grid.client.act("remove", [removed])
    store.link.cut()
    ended(grid, removed, "removed")
    until(lambda: sorted(os.listdir(grid.folder / "life")) == ["first", "held", "other", "second"])


def test_a_node_sends_the_token_to_no_server_that_was_not_named(world):
    """The server lets in whoever shows the token, so its refusals show that neither the node nor we did."""
    grid, web = world.grid, world.web
    world.stores["web"].put("tokens/secret", b"token\n")
    commands = f"""
        transfer_input_files = https://localhost:{web.tls_port}/tokens/secret
        scitokens_file = {grid.write("token", web.token, 0o600)}
        environment = X509_CERT_DIR={grid.env["X509_CERT_DIR"]}
    """
    ad = grid.await_state(f"{grid.submit('true', commands, '--site', 'north')}.0", "held", "completed")
    assert (ad.get("UrlsFailedAt"), "token_servers" in ad.get("HoldReason", "")) == ("north", True)
    grid("rm", ad["ClusterId"])


def _job_with_urls(world, name, *options):
    """Inputs of every scheme. A plugin adds the name of the account that it ran as."""
    grid, stores, web = world.grid, world.stores, world.web
    stores["web"].put("tokens/secret", b"token\n")
    stores["web"].put("private/diary", b"password\n")
    stores["s3"].put("object", b"s3\n")
    stores["gridftp"].put("grid", b"gridftp\n")
    urls = [f"{stores['web'].url}/small", f"{stores['s3'].url}/object", f"{stores['gridftp'].url}/grid"]
    urls += [f"https://localhost:{web.tls_port}/tokens/secret", f"http://127.0.0.1:{web.port}/private/diary"]
    calls = make_folder(web.folder / name, world.sshd.account) / "calls"
    spy = write_file(
        calls.with_name("curl"), f'#!/bin/sh\necho "$*" >>{calls}\nexec /usr/bin/curl "$@"', 0o755
    )
    commands = f"""
        initialdir = {grid.write(f"{name}/local", "local").parent}
        transfer_input_files = local, {", ".join(urls)}, own://{web.root}/small.own
        transfer_plugins = own = {grid.folder}/plugin
        x509userproxy = {world.proxy}
        scitokens_file = {grid.write("token", web.token, 0o600)}
        token_servers = localhost
        environment = "X509_CERT_DIR={grid.env["X509_CERT_DIR"]} PATH={spy.parent}:/usr/bin:/bin"
        transfer_output_remaps = "all = {stores["s3"].url}/{name}/all; listing = {stores["web"].url}/{name}/"
    """
    stores["web"].put("small.own", b"")
    script = "ls -A >listing; cat small object grid secret diary >all; cat small.own; echo home >stays"
    ad = ended(grid, id := grid.submit(script, commands, *options))
    assert stores["s3"].get(f"{name}/all") == b"small\ns3\ngridftp\ntoken\npassword\n"
    assert b".grid" not in stores["web"].get(f"{name}/listing")
    until(lambda: not list((grid.folder / name).glob(".grid-landing-*")))
    assert sorted(os.listdir(grid.folder / name)) == [f"err.{id}.0", "local", f"out.{id}.0", "stays"]
    if name != "here":  # all but the one that needs ~/.netrc
        assert len(lines := calls.read_text().splitlines()) == 3
        assert not [line for line in lines if "://" in line or web.token in line]
    return ad, grid.read(f"{name}/out.{id}.0").strip()


def test_a_jobs_urls_are_fetched_at_its_node_or_else_here(world):
    grid, me = world.grid, psutil.Process().username()
    ad, account = _job_with_urls(world, "batch", "--site", "north")
    assert (account, ad["NumJobStarts"]) == (world.sshd.user, 1)
    assert _job_with_urls(world, "here", "--site", "local")[1] == me

    grid("glidein", "start", "north", "--cpus", 1)
    until(lambda: any(slot.get("Site") == "north" for slot in grid.client.slots()))
    ad, account = _job_with_urls(world, "pool", "--site", "north")
    assert (account, ad["NumJobStarts"], "GridJobId" in ad) == (world.sshd.user, 1, False)

    # The node's curl is sent to a proxy that does not answer, as if there were a firewall.
    walled = (
        f"environment = http_proxy=http://127.0.0.1:{world.web.port + 50}\ntransfer_input_files = {{}}/small"
    )
    ad = ended(grid, id := grid.submit("cat small", walled.format(f"http://localhost:{world.web.port}")))
    assert (grid.read(f"out.{id}.0"), ad["UrlsFailedAt"], "GridJobId" in ad) == ("small\n", "north", False)
    assert ad["NumJobStarts"] == 1
    grid("glidein", "stop", "north")
    until(lambda: not any(slot.get("Site") == "north" for slot in grid.client.slots()))
    ad = ended(grid, id := grid.submit("cat small", walled.format(world.stores["web"].url)))
    assert (grid.read(f"out.{id}.0"), ad["UrlsFailedAt"], "GridJobId" in ad) == ("small\n", "north", True)
    assert ad["NumJobStarts"] == 1

    # Now the site is known to be walled off, and a batch shares one download.
    world.stores["web"].put("shared", BIG[:MIB])
    world.stores["web"].link.moved = 0
    id = grid.submit("wc -c <shared", f"transfer_input_files = {world.stores['web'].url}/shared", count=3)
    assert grid.client.wait([str(id)], 240)["outcome"] == "succeeded"
    assert [int(grid.read(f"out.{id}.{n}")) for n in range(3)] == [MIB] * 3
    assert MIB < world.stores["web"].link.moved < 2 * MIB
    until(lambda: os.listdir(grid.home / "spool/data") == ["scratch"])


@pytest.mark.parametrize("site", ["north", "local"])
def test_a_url_that_fails_holds_its_job_and_loses_nothing(world, site):
    grid, shelf, store = world.grid, world.grid.folder / f"shelf-{site}", world.stores["web"]
    commands = f"""
        transfer_input_files = shelf://{shelf}/in
        transfer_output_files = result, plots
        output_destination = {store.url}/results-{site}
        transfer_output_remaps = "result = shelf://{shelf}/out/result"
    """
    id = str(
        grid.submit("head -n 1 in >result; mkdir plots; echo a >plots/a; echo said", commands, "--site", site)
    )
    ad = ended(grid, id, "held")
    assert (ad["HoldReasonCode"], ad["NumJobStarts"]) == (13, 0) and "not on the shelf" in ad["HoldReason"]
    grid.write(shelf / "in", "input\n")
    grid.client.act("release", [id])
    ad = ended(grid, id, "held")
    assert ad["HoldReasonCode"] == 12 and "not on the shelf" in ad["HoldReason"]
    (shelf / "out").mkdir()
    (store.root / f"results-{site}/plots/a").unlink()
    store.link.stall_after(0)
    grid.client.act("release", [id])
    until(store.link.stalled.is_set)
    if site == "local":
        grid.kill_manager()
    store.link.cut()
    assert ended(grid, id)["NumJobStarts"] == 1
    assert (grid.read(shelf / "out/result"), store.get(f"results-{site}/plots/a")) == ("input\n", b"a\n")
    assert grid.read(f"out.{id}.0") == "said\n"
    until(lambda: not list(grid.folder.glob(".grid-landing-*")))


def test_a_job_is_held_while_its_input_is_fetched_and_another_has_only_outputs(world):
    grid, store = world.grid, world.stores["web"]
    grid.configure("north", "fetch_urls = false")
    for site in ("north", "local"):
        store.link.stall_after(MIB)
        id = str(grid.submit("wc -c <big", f"transfer_input_files = {store.url}/big", "--site", site))
        until(store.link.stalled.is_set)
        grid.client.act("hold", [id])
        assert grid.await_state(id, "held")["NumJobStarts"] == 0
        grid.client.act("release", [id])
        store.link.cut()
        assert (ended(grid, id)["NumJobStarts"], int(grid.read(f"out.{id}.0"))) == (1, len(BIG))
    ended(grid, grid.submit("echo new >made", f"output_destination = {store.url}/only/", "--site", "local"))
    assert os.listdir(store.root / "only") == ["made"]
    until(lambda: not list(grid.folder.glob(".grid-landing-*")))
    config = grid.home / "config.toml"
    write_file(config, config.read_text().replace("fetch_urls = false", ""))


@pytest.mark.parametrize("kind", ["web", "s3", "gridftp", "file"])
def test_outputs_that_meet_at_a_url_are_all_kept_and_a_new_sweep_replaces_the_old(world, kind):
    grid = world.grid
    store = world.stores.get(kind) or Store(url=f"file://{grid.folder}", root=grid.folder)
    commands = f"""
        output_destination = {store.url}/sweep
        transfer_output_files = result.txt
        environment = N=$(Process)
    """

    def sweep(script, count=1):
        id = grid.submit(script, commands, "--site", "local", count=count)
        grid.client.wait([str(id)], 240)
        return id

    id, found = sweep("echo $N >result.txt", 3), []
    for job in (f"{id}.{n}" for n in range(3)):
        name = f"result.job-{job}.txt" if (moved := grid.job(job).get("OutputMoved")) else "result.txt"
        assert not moved or moved.endswith(f"/sweep/result.txt as {name}")
        found.append(store.get(f"sweep/{name}"))
    assert found == [b"0\n", b"1\n", b"2\n"]
    sweep("echo new >result.txt")
    id = sweep("echo half >result.txt; exit 1")
    assert store.get("sweep/result.txt") == b"new\n"
    assert store.get(f"sweep/result.unfinished-{id}.0.txt") == b"half\n"


@pytest.mark.parametrize("kind", ["web", "s3", "gridftp"])
def test_a_transfer_keeps_what_came_to_a_server_after_its_submit(world, kind):
    grid, store = world.grid, world.stores[kind]
    grid.write("ours", "ours")
    late = str(grid.json("data", "copy", "ours", f"{store.url}/late", "-s", "hold=true")["cluster"])
    store.put("late", b"theirs")
    grid.client.act("release", [late])
    assert "has changed since the submit" in ended(grid, late, "failed")["DataError"]
    assert (store.get("late"), store.drafts()) == (b"theirs", [])
    # The server's whole seconds leave doubt about a file that is this new.
    until(lambda: grid.client.wait([queue(grid, "ours", f"{store.url}/late")], 240)["outcome"] == "succeeded")
    assert store.get("late") == b"ours"


def test_a_remote_user_needs_permissions_and_gets_none_of_the_operators_secrets(world, grid):
    grid.env |= {"X509_USER_PROXY": str(world.proxy), "AWS_EC2_METADATA_DISABLED": "true"}
    grid.write("../home/.netrc", f"machine 127.0.0.1 login reader password {world.web.password}\n", 0o600)
    world.stores["web"].put("private/plan", b"plan")
    web = f"http://127.0.0.1:{world.web.port}"
    with running(Service, grid, world.authority) as service:
        alice = service.client("alice")

        def submit(source, destination="copy", **more):
            ad = {"JobUniverse": 14, "Cmd": "copy", "TransferExecutable": False, **more}
            return alice.submit_ads([ad | {"DataSource": source, "DataDestination": destination}])["cluster"]

        def refusal(*arguments, **more):
            with pytest.raises(ApiError) as caught:
                submit(*arguments, **more)
            assert caught.value.status == 403
            return str(caught.value)

        assert "urls" in refusal(f"{web}/small")
        service.configure('sites = ["local"]\npermissions = ["urls"]')
        mine = str(grid.write("mine", "the operator's"))
        for outside in (mine, f"file://{mine}", f"FILE://{mine}", "../../mine", f"local:{mine}"):
            assert "paths" in refusal(outside)
            assert "paths" in refusal(f"{web}/small", outside)
            assert "paths" in refusal(f"{web}/small", DataFallbacks=outside)
        assert "TransferPlugins" in refusal("own://x/y", TransferPlugins="own = plugin")
        assert ended(grid, submit(f"{web}/small"))["DataBytes"] == 6
        assert "401" in ended(grid, submit(f"{web}/private/plan"), "failed")["DataError"]
        grid_url = world.stores["gridftp"].url
        assert "needs a proxy" in ended(grid, submit(f"{grid_url}/small"), "failed")["DataError"]
        service.configure('sites = ["local"]\npermissions = ["urls"]\nmax_spool = "1M"')
        assert "would pass the limit" in ended(grid, submit(f"{web}/big"), "failed")["DataError"]
        reading = {"Cmd": "/bin/true", "TransferExecutable": False, "TransferInput": f"{web}/big"}
        held = ended(grid, alice.submit_ads([reading])["cluster"], "held")
        assert "would pass the limit" in held["HoldReason"]
        ended(grid, alice.submit_ads([reading | {"TransferInput": f"{web}/small"}])["cluster"])
        service.configure('sites = ["local"]\npermissions = ["paths"]')
        assert ended(grid, submit(mine))["DataBytes"] == 14
        assert "north" in refusal("north:file")


def test_htcondors_own_plugin_works(world):
    plugin = PREFIX / "htcondor/usr/libexec/condor/curl_plugin"
    own, web = {"TransferPlugins": f"http = {plugin}"}, f"http://localhost:{world.web.port}"
    copy(world.grid, f"{web}/small", f"{web}/by-plugin", more=own)
    assert world.stores["web"].get("by-plugin") == b"small\n"
    digits = hashlib.sha256(b"small\n").hexdigest()
    careful = own | {"DataOverwrite": False, "DataChecksum": f"sha256:{digits}"}
    copy(world.grid, f"{web}/small", f"{web}/vacant", more=careful)
    assert world.stores["web"].get("vacant") == b"small\n"
    assert "curl_plugin failed" in (
        said := copy(world.grid, f"{web}/absent", "x", "failed", more=own, retries=0)["DataError"]
    )
    assert "404" in said
