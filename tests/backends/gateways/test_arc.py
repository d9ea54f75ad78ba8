"""What is particular to ARC, at a real CE. tests/e2e/test_gateway_contract.py has the rest."""

import http.server
import ssl
import threading

import pytest
from cryptography import x509

from backends.gateways.arc.gateway import LISTINGS, Arc
from backends.gateways.arc.rest import Rest
from backends.gateways.base import TOKEN, GatewayContext, Remote, RemotePhase
from credentials import certificates
from gahp.messages import Code
from glidein.status import Cause
from tests.backends.gateways.grid_sites import PAUSE, Steps, eventually, failure
from tests.testbeds.grid_security import PEM


@pytest.fixture
def steps(arc_ce, tmp_path, monkeypatch):
    monkeypatch.setenv("X509_CERT_DIR", str(arc_ce.authority.certificates))
    return Steps(Arc, arc_ce, tmp_path)


def holds(path, proxy):
    return path.is_file() and proxy.chain[0].public_bytes(PEM) in path.read_bytes()


async def test_requests_and_renewed_credentials_reach_a_job(steps, tmp_path):
    (token := tmp_path / "token").write_text("the first and longer token")
    script = f'{PAUSE}; until grep -qx second "${TOKEN}"; do sleep 0.3; done'
    request = {"cpus": 2, "memory_mb": 4000, "seconds": 600, "queue": "fork", "options": ["priority=80"]}
    job = await steps.start(script, credentials={TOKEN: token}, **request)
    await steps.reach(job, RemotePhase.RUNNING)
    told = (steps.site.control / f"job.{job.id}.grami").read_text().replace("'", "").splitlines()
    wanted = ("count=2", "countpernode=2", "memory=2000", "walltime=600", "queue=fork", "priority=80")
    assert {f"joboption_{each}" for each in wanted} <= set(told)

    later = steps.site.authority.user.proxy(7200)
    later.save(steps.credential)
    token.write_text("second")
    steps.restart()
    await steps.gateway.renewed([job])
    await steps.gateway.refresh(job, TOKEN, token)
    await steps.gateway.cancel([job], gently=True)
    steps.go.touch()
    assert (await steps.reach(job, RemotePhase.ENDED)).detail == "FINISHED"
    (stored,) = (path for path in steps.site.control.glob("delegations*/**/*") if holds(path, later))
    delegated = x509.load_pem_x509_certificates(stored.read_bytes())
    assert (certificates.form(delegated), delegated[1]) == ("limited", later.chain[0])
    await steps.gateway.discard([job])


async def test_a_cancelled_job_is_not_started_by_a_late_commit(steps):
    job = await steps.prepare("echo claim >record")
    assert await steps.gateway.find([job.tag, "other"]) == [job]
    await steps.gateway.cancel([job], gently=False)
    await steps.reach(job, RemotePhase.ENDED)
    await steps.gateway.commit(job)
    seen = await steps.sight(job)
    assert (seen.phase, seen.cause, await steps.file(job, "record")) == (
        RemotePhase.ENDED,
        Cause.CANCELLED,
        None,
    )

    async def forgotten():
        return await steps.sight(job) is None

    await steps.gateway.discard([job])
    await eventually(forgotten)
    await steps.gateway.cancel([job], gently=False)
    await steps.gateway.discard([job])


async def test_a_job_that_slips_through_a_listing_is_neither_gone_nor_an_outage(steps, monkeypatch):
    """The CE is real. Its empty listings are injected, as it leaves a job out only now and then."""
    job, listing, slips = await steps.prepare("true"), Rest.states, [{}]
    monkeypatch.setattr(Rest, "states", lambda rest: slips.pop() if slips else listing(rest))
    assert (await steps.sight(job)).phase is RemotePhase.PREPARED
    slips += [{}] * LISTINGS
    assert (await steps.sight(job)).code is Code.UNREACHABLE
    await steps.gateway.cancel([job], gently=False)
    await steps.reach(job, RemotePhase.ENDED)
    await steps.gateway.discard([job])


async def test_refusals_name_their_cause(steps, monkeypatch, tmp_path):
    code, message = await failure(steps.prepare("", queue="nonesuch"))
    assert (code, "nonesuch" in message) == (Code.FAULT, True)
    by_address = Steps(Arc, steps.site, tmp_path, f"127.0.0.1:{steps.site.port}")
    code, message = await failure(by_address.gateway.describe())
    assert (code, "not for 127.0.0.1" in message) == (Code.UNTRUSTED, True)
    monkeypatch.setenv("X509_CERT_DIR", str(tmp_path))
    code, message = await failure(steps.gateway.describe())
    assert (code, "unknown CA" in message) == (Code.UNTRUSTED, True)


async def test_a_token_logs_in_and_bad_replies_are_never_taken_for_news(steps, tmp_path):
    """Against a fake: the real CE would need a token issuer, and cannot be made to answer like this."""
    replies, heard = [], []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            heard.append(self.headers["Authorization"])
            self.wfile.write(replies.pop())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(steps.site.cert, steps.site.key)
    (token := tmp_path / "token").write_text("opaque-token\n")
    token.chmod(0o600)
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.socket = context.wrap_socket(server.socket, server_side=True)
        gateway = Arc(GatewayContext(f"localhost:{server.server_port}", {}, token, tmp_path))
        job, ok = Remote("tag", "id"), b"HTTP/1.1 200 OK\r\nContent-Length: "
        for reply, step, code in [
            (ok + b"9\r\n\r\npart", gateway.download(job, "stdout", tmp_path / "stdout"), Code.UNREACHABLE),
            (ok + b"6\r\n\r\n<html>", gateway.query([job]), Code.FAULT),
            (b"HTTP/1.1 503 Later\r\n\r\n", gateway.query([job]), Code.UNREACHABLE),
            (b"HTTP/1.1 500 User can't be assigned configuration\r\n\r\n", gateway.describe(), Code.DENIED),
            (b"SSH-2.0\r\n", gateway.query([job]), Code.UNREACHABLE),
        ]:
            replies.append(reply)
            threading.Thread(target=server.handle_request, daemon=True).start()
            assert (await failure(step))[0] == code
    assert heard == ["Bearer opaque-token"] * 5
