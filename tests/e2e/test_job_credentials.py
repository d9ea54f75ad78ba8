"""Jobs' proxies and tokens: real Slurm, a glide-in in it, real MyProxy, and a fake OAuth server."""

# ruff: noqa: F811

import time

import jwt
import pytest
from cryptography import x509

from gridmanager.client import Client
from tests.credentials.peers import FakeIssuer, authority, make_token, myproxy  # noqa: F401
from tests.folders import matching
from tests.researcher import until

BATCH = "universe = grid\ngrid_resource = batch slurm north\n"
BOTH = "use_x509userproxy = true\nuse_scitokens = true\n"
SHORT = 8

OUTLIVE = f"""
    cat "$X509_USER_PROXY" >first.proxy.$NAME; cat "$BEARER_TOKEN_FILE" >first.token.$NAME
    sleep {SHORT + 1}
    until cat "$X509_USER_PROXY" >last.proxy.$NAME && openssl x509 -checkend 0 <last.proxy.$NAME >&2 &&
        cat "$BEARER_TOKEN_FILE" >last.token.$NAME && ! cmp -s first.token.$NAME last.token.$NAME
    do sleep 0.2; done
    stat -c %a "$X509_USER_PROXY" "$BEARER_TOKEN_FILE"
"""


@pytest.fixture
def user(grid, authority):
    grid.proxy, grid.token = grid.root / "proxy", grid.root / "token"
    grid.env = {name: value for name, value in grid.env.items() if not name.startswith("MYPROXY_")}
    grid.env |= {**authority.environment, "X509_USER_PROXY": str(grid.proxy)}
    grid.env |= {"BEARER_TOKEN_FILE": str(grid.token)}
    grid.client = Client(grid.home, start=False)
    return grid


def add_glidein(user, cluster, settings=""):
    workdir = user.add_site("north", cluster)
    user.configure("north", 'relay_address = "127.0.0.1"')
    with open(user.home / "config.toml", "a") as config:
        config.write(f'\n[pool]\nlisten = "127.0.0.1"\n{settings}')
    user("glidein", "start", "north", "--cpus", 1)
    return workdir


def ad(user, id):
    (found,) = user.client.jobs([str(id)], scope="all")
    return found


def reach(user, state, *ids):
    until(lambda: all(ad(user, id)["GridState"] == state for id in ids), 150, f"{ids} to be {state}")


def put_token(user, token):
    user.write("../token.new", token, 0o600).replace(user.token)
    return token


def chain(text):
    return x509.load_pem_x509_certificates(text.encode())


def ends(certificate):
    return certificate.not_valid_after_utc.timestamp()


def test_jobs_outlive_credentials_that_the_manager_renews(user, make_cluster, authority, myproxy):
    workdir = add_glidein(user, make_cluster("slurm"))  # its glide-in would linger on the shared one
    cert = authority.user.save(user.root / "long-term")
    account = ["--server", myproxy.address, "--username", "jobs"]
    # By passphrase, which works even after a slow machine has let the proxy expire.
    user("proxy", "store", *account, "--cert", cert, "--protect", input="open sesame")
    user("proxy", "fetch", *account, "--remember", "--valid", f"0:00:{SHORT}", input="open sesame")
    with FakeIssuer(SHORT) as issuer:
        user("token", "init", "--issuer", issuer.url, "--client-id", "me", input=issuer.refresh_token)
        # Submit with lasting ones, which no slow machine lets expire first. Then the short ones take over.
        authority.user.proxy().save(user.proxy)
        put_token(user, make_token(3600, iss=issuer.url))
        jobs = {
            name: user.submit(OUTLIVE, f"{where}{BOTH}hold = true\nenvironment = NAME={name}")
            for name, where in (("batch", BATCH), ("pool", ""))
        }
        authority.user.proxy(-5).save(user.proxy)
        put_token(user, make_token(-5, iss=issuer.url))
        until(lambda: 0 < ad(user, jobs["pool"])["x509UserProxyExpiration"] - time.time() < 60)
        until(lambda: len(issuer.requests) > 2)
        user("release", *jobs.values())
        reach(user, "completed", *jobs.values())
    for name, id in jobs.items():
        first, last = (chain(user.read(f"{which}.proxy.{name}")) for which in ("first", "last"))
        done = ad(user, id)
        assert ends(first[1]) < done["CompletionDate"] and ends(first[1]) < ends(last[1])
        assert done["x509UserProxyExpiration"] > ends(first[1]) and done["NumJobStarts"] == 1
        assert ("GridJobId" in done) == (name == "batch")
        tokens = (user.read(f"{which}.token.{name}").strip() for which in ("first", "last"))
        first, last = (jwt.decode(token, options={"verify_signature": False}) for token in tokens)
        assert first["exp"] < done["CompletionDate"] and first["exp"] < last["exp"]
        assert user.read(f"out.{id}.0") == "600\n600\n"
    until(lambda: not matching(workdir, "*/credentials/*"))


def test_expiry_holds_only_unstarted_jobs_and_a_new_proxy_releases_them(user, make_cluster, authority):
    cluster = make_cluster("slurm", cpus=4)
    workdir = add_glidein(user, cluster, '[pool.limits]\none = 1\n[credentials]\nlifetime = "1h"\n')
    board = workdir / "board"
    cluster.sshd.run(f"mkdir {board}")
    original = authority.user.proxy(7200)
    original.save(user.proxy)
    first_token = put_token(user, make_token(7200))

    def submit(name, commands=""):
        script = f"""
            until cat "$X509_USER_PROXY" "$BEARER_TOKEN_FILE" >{board}/.{name} &&
                mv {board}/.{name} {board}/{name} && [ -e {board}/stop ]
            do sleep 0.2; done
        """
        return user.submit(script, BOTH + commands)

    def sees(name, proxy, token):
        text = (board / name).read_text() if (board / name).exists() else ""
        return token in text and chain(text)[1:] == proxy.chain

    running = [submit("batch", f"{BATCH}concurrency_limits = one"), submit("pool")]
    reach(user, "running", *running)
    queued = submit("queued", f"{BATCH}batch_extra_submit_args = --begin=now+1hour")
    idle, parked = submit("idle", f"{BATCH}concurrency_limits = one"), submit("parked")
    own_hold = submit("never", "hold = true")
    user("glidein", "park", "north")
    reach(user, "queued", queued, parked)
    until(lambda: sees("batch", original, first_token) and sees("pool", original, first_token))
    for name in ("batch", "pool"):
        delegated = chain((board / name).read_text())[0]
        assert delegated.public_key() != original.key.public_key() and ends(delegated) <= time.time() + 3600
    assert len(matching(workdir, "*/credentials/proxy-*")) == 1
    assert ad(user, idle)["x509userproxysubject"].endswith("/CN=Test User")
    assert f"the proxy in {user.proxy} expires at" in user("q").stdout

    authority.user.proxy(2).save(user.proxy)
    reach(user, "held", queued, idle, parked)
    for id in (queued, idle, parked):
        assert ad(user, id)["HoldReasonCode"] == 4
        assert f"{user.proxy} expired at" in ad(user, id)["HoldReason"]
    user("release", idle)
    until(lambda: ad(user, idle)["NumHolds"] == 2)
    assert "expired at" in user("wait", running[0], "--timeout", 1, code=124).stderr

    user.kill_manager()
    second = authority.user.proxy(9000)
    second.save(user.proxy)
    user("daemon", "start")
    until(lambda: sees("batch", second, first_token) and sees("pool", second, first_token), 150)
    reach(user, "queued", queued, idle)  # the second in the site's backlog
    until(lambda: ad(user, parked)["GridState"] != "held")
    user("glidein", "park", "north")
    reach(user, "queued", parked)

    cluster.sshd.kill()
    third, last_token = authority.user.proxy(9900), put_token(user, make_token(7200))
    third.save(user.proxy)
    until(lambda: ad(user, idle)["x509UserProxyExpiration"] == ends(third.chain[0]))
    cluster.sshd.start()
    until(lambda: sees("batch", third, last_token) and sees("pool", third, last_token), 150)
    cluster.sshd.run(f"touch {board}/stop; scontrol update job={ad(user, queued)['GridJobId']} starttime=now")
    reach(user, "completed", *running, queued, idle, parked)
    assert all(sees(name, third, last_token) for name in ("queued", "idle", "parked"))
    assert [(ad(user, id)["NumJobStarts"], ad(user, id).get("NumHolds")) for id in running] == [(1, None)] * 2
    assert ad(user, own_hold)["HoldReasonCode"] == 15
    until(lambda: not matching(workdir, "*/credentials/*"))
    user.stop()
    kept = [path for path in (*user.home.rglob("*"), *user.folder.iterdir()) if path.is_file()]
    for secret in (first_token, last_token, (board / "batch").read_text().partition("KEY-----")[2][200:230]):
        assert not [path for path in kept if secret.encode() in path.read_bytes()]


def test_what_submit_says_of_a_credential(user, authority):
    def submit(commands, code=2):
        user.write("job.sub", f"shell = true\nhold = true\n{commands}\nqueue\n")
        return user("submit", "job.sub", code=code).stderr

    assert "no token was found" in submit("use_scitokens = true")
    assert "no file" in submit("use_x509userproxy = true")
    authority.user.proxy(-5).save(user.proxy)
    assert "expired at" in submit("use_x509userproxy = true")
    authority.user.proxy(path_length=0).save(user.proxy)
    assert "path length" in submit("use_x509userproxy = true")
    assert "is not a token" in submit(f"scitokens_file = {user.proxy}")
    assert "long-term" in submit(f"x509userproxy = {authority.user.save(user.root / 'key')}")
    user.env["BEARER_TOKEN"] = token = make_token()
    assert "BEARER_TOKEN" in submit("use_scitokens = true")
    assert not list(user.client.jobs())
    assert "left out" in submit("getenv = true", code=0)
    assert token not in str(list(user.client.jobs()))

    authority.user.proxy().save(user.folder / "0")
    authority.host.proxy(2 * 86400).save(user.folder / "1")
    told = submit("x509userproxy = $(Process)\nqueue", code=0)
    assert told.count("is not renewed automatically") == 1
    mine, hosts = user.client.jobs(["2"])
    assert mine["x509UserProxyEmail"] == "user@example.org" and "x509UserProxyEmail" not in hosts
    assert hosts["x509userproxysubject"].endswith("/CN=localhost")
    user("edit", "2.1", f"x509userproxy={user.folder / '0'}")
    until(lambda: ad(user, "2.1")["x509userproxysubject"] == mine["x509userproxysubject"])
