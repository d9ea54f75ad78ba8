import contextlib
import ssl
import subprocess

from gridmanager.client import Login


def test_a_ca_from_plain_openssl_serves_on_every_python(tmp_path):
    """It has no key usage, which Python demands by default from 3.13 on."""
    new = ["openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"]
    host = ["-subj", "/CN=head", "-addext", "subjectAltName=DNS:head", "-CA", "ca.pem", "-CAkey", "ca.key"]
    for name, options in (("ca", ["-subj", "/CN=Lab"]), ("host", host)):
        files = ["-out", f"{name}.pem", "-keyout", f"{name}.key"]
        subprocess.run([*new, *files, *options], cwd=tmp_path, check=True, capture_output=True)
    serving = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    serving.load_cert_chain(tmp_path / "host.pem", tmp_path / "host.key")
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = Login(authorities=tmp_path / "ca.pem").context().wrap_bio(down, up, server_hostname="head")
    for end in [client, serving.wrap_bio(up, down, server_side=True)] * 2:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    assert client.getpeercert()["subjectAltName"] == (("DNS", "head"),)
