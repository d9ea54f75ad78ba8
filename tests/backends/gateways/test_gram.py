"""What is particular to GRAM, at a real gatekeeper. tests/e2e/test_gateway_contract.py has the rest."""

import asyncio
import random
import socket

import pytest
from cryptography import x509

from backends.errors import NotSubmitted
from backends.gateways import gsi
from backends.gateways.base import TOKEN, Remote, RemotePhase
from backends.gateways.gram import rsl, stagingjobs
from backends.gateways.gram.gateway import Gram
from credentials import certificates, channel
from credentials.errors import CredentialError
from credentials.keys import Credential
from gahp.messages import Code
from glidein.status import Cause
from tests.backends.gateways.grid_sites import PAUSE, Steps, eventually, failure
from tests.testbeds.gram import Gatekeeper
from tests.testbeds.grid_security import ORGANISATION


@pytest.fixture
async def make(gatekeeper, tmp_path, monkeypatch):
    def make(address=None, site=gatekeeper, **settings):
        made.append(Steps(Gram, site, tmp_path, address, **{"folder": f"~/{site.workdir.name}", **settings}))
        return made[-1]

    made = []
    monkeypatch.setenv("X509_CERT_DIR", str(gatekeeper.authority.certificates))
    yield make
    for gateway in (gateway for steps in made for gateway in steps.gateways):
        await gateway.close()
    assert not list(gatekeeper.workdir.glob("*"))


@pytest.fixture
def steps(make, gatekeeper):
    # The GridFTP server takes the home folder from the account, and this gatekeeper does not.
    return make(gridftp=gatekeeper.gridftp, folder=str(gatekeeper.workdir))


async def test_files_and_renewed_credentials_travel_by_callback(make, gatekeeper, tmp_path):
    steps, data = make(callback=f":{gatekeeper.callback_port}"), b"\0" + random.Random(1).randbytes(300_000)
    (token := tmp_path / "token").write_text("the first and longer token")
    script = f'echo begun; {PAUSE}; until grep -qx second "${TOKEN}"; do sleep 0.3; done'
    script += '; cp inputs.tar pack.tar; cat "$X509_USER_PROXY" >&2'
    job = await steps.start(script, inputs=data, credentials={TOKEN: token})
    assert await eventually(lambda: steps.gateway.peek(job, "stdout", 2)) == b"gun\n"
    assert (gatekeeper.workdir / job.tag).stat().st_mode & 0o077 == 0

    later = gatekeeper.authority.user.proxy(7200)
    later.save(steps.credential)
    token.write_text("second")
    await steps.gateway.renewed([job])
    await steps.gateway.refresh(job, TOKEN, token)
    await steps.gateway.cancel([job], gently=True)
    steps.go.touch()
    assert (await steps.reach(job, RemotePhase.ENDED)).detail == "DONE"
    assert (await steps.file(job, "pack.tar"), await steps.file(job, "other")) == (data, None)
    delegated = x509.load_pem_x509_certificates(await steps.file(job, "stderr"))
    assert (certificates.form(delegated), delegated[1]) == ("limited", later.chain[0])
    await steps.gateway.discard([job])
    socket.create_server(("127.0.0.1", gatekeeper.callback_port)).close()  # nothing listens any more


async def test_behind_nat_the_message_gives_the_mend_and_a_stranger_gets_nothing(
    make, gatekeeper, monkeypatch
):
    """The site cannot call this port, so the errand stays out for as long as the test likes."""
    port = gatekeeper.reserve_ports()[0]
    steps, authority = make(callback=f":{port}"), gatekeeper.authority
    loop, asked, answered = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()
    secret, wait = [], stagingjobs.StagingJobs._await

    async def held(self, *arguments):
        secret.extend(self._out)
        asked.set()
        await answered.wait()
        await wait(self, *arguments)

    def get(holder, path):
        own, subject = Credential(*holder.proxy()), f"{ORGANISATION}/CN=Test User"
        with channel.connect("", "127.0.0.1", port, own, authority.certificates, subject) as secured:
            link = gsi.GsiConnection(secured)
            link.send(f"GET {path} HTTP/1.1", {})
            with link.reply() as reply:
                return reply.status, reply.read()

    monkeypatch.setattr(stagingjobs.StagingJobs, "_await", held)
    preparing = loop.create_task(failure(steps.prepare("")))
    await asked.wait()
    for path in ("/other/inputs.tar", f"/{secret[0]}/../proxy"):
        assert await asyncio.to_thread(get, authority.user, path) == (404, b"")
    with pytest.raises(CredentialError):
        await asyncio.to_thread(
            get, authority.issue(f"{ORGANISATION}/CN=Stranger"), f"/{secret[0]}/inputs.tar"
        )
    answered.set()
    code, message = await preparing
    assert (code, "Behind NAT" in message, "`gridftp`" in message) == (Code.FAULT, True, True)


async def test_a_crash_of_the_job_manager_loses_no_job_and_starts_none_that_was_not_committed(steps):
    running = await steps.start(f"echo ran; {PAUSE}")
    uncommitted = await steps.prepare("echo ran")
    await steps.reach(running, RemotePhase.RUNNING)
    steps.site.kill_job_manager()
    steps.restart()
    assert (await steps.sight(running)).phase is RemotePhase.RUNNING
    steps.go.touch()
    for job in (running, uncommitted):
        await steps.reach(job, RemotePhase.ENDED)
    assert [await steps.file(job, "stdout") for job in (running, uncommitted)] == [b"ran\n", None]
    assert b"before it was committed" in await steps.file(uncommitted, "record")
    await steps.gateway.discard([running, uncommitted])


async def test_jobs_outlast_the_patience_of_the_job_manager(steps, monkeypatch):
    """One waits too long for its commit. The other ends while nobody is there to acknowledge that."""
    monkeypatch.setattr(rsl, "COMMIT_SECONDS", 1)
    expired = await steps.prepare("echo ran")
    monkeypatch.setattr(rsl, "COMMIT_SECONDS", 600)
    finished = await steps.start("echo ran")
    assert (await steps.reach(expired, RemotePhase.ENDED)).cause is Cause.UNSENT
    await steps.reach(finished, RemotePhase.ENDED)
    await asyncio.to_thread(steps.gateway._gatekeeper.tell, finished.id, "signal 10")

    async def forgotten():
        seen = await steps.gateway.query([expired, finished])
        return all("forgotten" in each.detail for each in seen.values()) and seen

    await steps.gateway.commit(expired)
    assert [each.cause for each in (await eventually(forgotten)).values()] == [Cause.UNSENT, None]
    assert [await steps.file(job, "stdout") for job in (expired, finished)] == [None, b"ran\n"]
    await steps.gateway.discard([expired, finished])


async def test_refusals_name_their_cause(make, steps, gatekeeper):
    with pytest.raises(NotSubmitted, match="does not know one of the job's options"):
        await steps.prepare("", options=["nonesuch=1"])
    tags = [folder.name for folder in gatekeeper.workdir.iterdir()]
    await steps.gateway.discard(await steps.gateway.find(tags))

    ftp, port = {"gridftp": gatekeeper.gridftp}, gatekeeper.port
    await make(f"127.0.0.1:{port}:{ORGANISATION}/CN=localhost", **ftp).gateway.describe()
    for address, settings, expected, words in [
        (f"127.0.0.1:{port}", ftp, Code.UNTRUSTED, "not for 127.0.0.1"),
        (f"localhost:{port}:/CN=other", ftp, Code.UNTRUSTED, "not for /CN=other"),
        (None, {"gridftp": gatekeeper.gridftp.replace("localhost", "127.0.0.1")}, Code.UNTRUSTED, "GridFTP"),
        (f"localhost:{port}/jobmanager-pbs", ftp, Code.FAULT, "no such service"),
    ]:
        code, message = await failure(make(address, **settings).gateway.describe())
        assert (code, words in message) == (expected, True), message
    gatekeeper.authority.issue(f"{ORGANISATION}/CN=Stranger").proxy().save(steps.credential)
    steps.restart()
    assert (await failure(steps.gateway.describe()))[0] == Code.DENIED
    assert (await failure(steps.gateway.peek(Remote("tag", "id"), "stdout", 0)))[0] == Code.DENIED


@pytest.mark.soak
async def test_a_job_that_ends_unacknowledged_or_outlives_its_proxy_is_taken_up_again(make, monkeypatch):
    """The job manager stops at both. This needs a gatekeeper to itself, and a quiet machine."""
    with Gatekeeper(authority := make().site.authority) as site:
        steps = make(site=site, folder=str(site.workdir), gridftp=site.gridftp)
        authority.user.proxy(700).save(steps.credential)
        monkeypatch.setattr(rsl, "COMMIT_SECONDS", 10)
        ended, running = await steps.start("echo ran"), await steps.start(f"{PAUSE}; echo ran")
        await asyncio.sleep(35)
        assert (await steps.reach(ended, RemotePhase.ENDED)).detail == "DONE"
        await steps.gateway.discard([ended])

        await asyncio.sleep(85)  # it stops ten minutes before the proxy's end
        authority.user.proxy(3600).save(steps.credential)
        steps.restart()
        assert (await steps.sight(running)).phase is RemotePhase.RUNNING
        await steps.gateway.renewed([running])
        steps.go.touch()
        assert (await steps.reach(running, RemotePhase.ENDED)).detail == "DONE"
        assert await steps.file(running, "stdout") == b"ran\n"
        await steps.gateway.discard([running])
        await asyncio.sleep(3)
        assert site.leftovers() == []
