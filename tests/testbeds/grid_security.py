"""A private certificate authority, and real MyProxy and VOMS servers that trust it.

Nothing here uses `credentials`, so these certificates are a second opinion on it.
"""

import datetime
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from .machine import (
    PREFIX,
    ROOT,
    SYSTEM_PATH,
    Missing,
    System,
    find_program,
    make_folder,
    wait_until,
    write_file,
)

ORGANISATION = "/O=Grid/OU=Test"
DAY = 86400
PEM = serialization.Encoding.PEM
_PROXY_INFO = x509.ObjectIdentifier("1.3.6.1.5.5.7.1.14")
_INHERIT_ALL = bytes.fromhex("300a06082b06010505071501")


def name(text):
    """An X.509 name from `/O=Grid/CN=Someone`."""
    return x509.Name.from_rfc4514_string(",".join(reversed(text.split("/")[1:])))


def _from_now(seconds):
    return datetime.datetime.now(datetime.UTC) + datetime.timedelta(seconds=seconds)


def _usage(*allowed):
    uses = "digital_signature content_commitment key_encipherment data_encipherment key_agreement"
    uses += " key_cert_sign crl_sign encipher_only decipher_only"
    return x509.KeyUsage(**{use: use in allowed for use in uses.split()})


class Holder(NamedTuple):
    """A key with its certificates, the newest first."""

    key: rsa.RSAPrivateKey
    chain: list

    def key_pem(self, passphrase=None):
        cipher = serialization.NoEncryption()
        if passphrase:
            cipher = serialization.BestAvailableEncryption(passphrase.encode())
        return self.key.private_bytes(PEM, serialization.PrivateFormat.TraditionalOpenSSL, cipher).decode()

    def save(self, path):
        """Write one file, laid out as a proxy is. An older file is replaced in one step."""
        first, *rest = (certificate.public_bytes(PEM).decode() for certificate in self.chain)
        return write_file(Path(path), "".join([first, self.key_pem(), *rest]), 0o600)

    def save_pair(self, folder, stem="user", passphrase=None):
        """Write usercert.pem and userkey.pem, and return both paths."""
        make_folder(folder)
        return (
            write_file(folder / f"{stem}cert.pem", self.chain[0].public_bytes(PEM).decode()),
            write_file(folder / f"{stem}key.pem", self.key_pem(passphrase), 0o600),
        )

    def proxy(self, seconds=3600, *, start=-300, path_length=None, subject=None, signed_with=None):
        """An RFC 3820 proxy. `subject` and `signed_with` (a key) make broken ones."""
        info = (b"" if path_length is None else bytes([2, 1, path_length])) + _INHERIT_ALL
        extension = x509.UnrecognizedExtension(_PROXY_INFO, bytes([0x30, len(info)]) + info)
        issuer = self.chain[0].subject
        own = name(f"/CN={x509.random_serial_number() % 10**9}")
        subject = name(subject) if subject else x509.Name([*issuer.rdns, *own.rdns])
        extensions = [extension, _usage("digital_signature", "key_encipherment")]
        key, certificate = _issue(subject, issuer, signed_with or self.key, start, seconds, extensions)
        return Holder(key, [certificate, *self.chain])


def _issue(subject, issuer, signer, start, seconds, critical, others=()):
    key = rsa.generate_private_key(65537, 2048)
    builder = x509.CertificateBuilder(
        issuer, subject, key.public_key(), x509.random_serial_number(), _from_now(start), _from_now(seconds)
    )
    # A VOMS server cannot sign unless its certificate has a key identifier.
    for extension in [*critical, *others, x509.SubjectKeyIdentifier.from_public_key(key.public_key())]:
        builder = builder.add_extension(extension, critical=extension in critical)
    return key, builder.sign(signer or key, hashes.SHA256())


class Authority(System):
    """A CA in a hashed folder, with `user` and `host` (localhost). `environment` makes clients trust it.

    With `parent`, it is a subordinate CA in the parent's folder.
    """

    def __init__(self, common_name="Test CA", parent=None):
        find_program("grid-proxy-info", "Grid security")
        super().__init__()
        self.subject = f"{ORGANISATION}/CN={common_name}"
        self.parent = parent
        self.certificates = parent.certificates if parent else make_folder(self.folder / "certificates")
        self.environment = {
            "X509_CERT_DIR": str(self.certificates),
            "X509_VOMS_DIR": str(make_folder(self.folder / "vomsdir")),
            "GLOBUS_USAGE_OPTOUT": "1",
        }

    def start(self):
        extensions = [x509.BasicConstraints(True, None), _usage("key_cert_sign", "crl_sign")]
        issuer, signer = name((self.parent or self).subject), self.parent and self.parent.key
        self.key, self.certificate = _issue(name(self.subject), issuer, signer, -DAY, 90 * DAY, extensions)
        file = write_file(self.folder / "ca.pem", self.certificate.public_bytes(PEM).decode())
        self.hash = self.run("openssl", "x509", "-noout", "-hash", "-in", file).stdout.strip()
        shutil.copy(file, self.certificates / f"{self.hash}.0")
        self.allow(f"{ORGANISATION}/*")
        self.user = self.issue(f"{ORGANISATION}/CN=Test User", x509.RFC822Name("user@example.org"))
        self.host = self.issue(f"{ORGANISATION}/CN=localhost", x509.DNSName("localhost"))

    def issue(self, subject, *other_names, seconds=30 * DAY, start=-3600):
        critical = [x509.BasicConstraints(False, None), _usage("digital_signature", "key_encipherment")]
        others = [x509.SubjectAlternativeName(other_names)] if other_names else []
        key, certificate = _issue(
            name(subject), name(self.subject), self.key, start, seconds, critical, others
        )
        return Holder(key, [certificate])

    def allow(self, *patterns):
        """Write the signing policy."""
        subjects = " ".join(f'"{pattern}"' for pattern in patterns)
        lines = f"access_id_CA X509 '{self.subject}'\npos_rights globus CA:sign\n"
        policy = self.certificates / f"{self.hash}.signing_policy"
        return write_file(policy, f"{lines}cond_subjects globus '{subjects}'\n")

    def revoke(self, *certificates, seconds=DAY, signed_with=None):
        """Publish a revocation list that is good for `seconds`."""
        builder = x509.CertificateRevocationListBuilder(
            name(self.subject), _from_now(-DAY), _from_now(seconds)
        )
        for certificate in certificates:
            entry = x509.RevokedCertificateBuilder(certificate.serial_number, _from_now(-60))
            builder = builder.add_revoked_certificate(entry.build())
        text = builder.sign(signed_with or self.key, hashes.SHA256()).public_bytes(PEM).decode()
        return write_file(self.certificates / f"{self.hash}.r0", text)

    def run(self, *command, check=True, input="", **environment):
        """Run a real client, such as `grid-proxy-info`. Keywords are further variables."""
        variables = {
            "PATH": SYSTEM_PATH,
            "HOME": self.folder,
            **self.environment,
            **self.marker,
            **environment,
        }
        done = subprocess.run(
            command, env=variables, input=input, capture_output=True, text=True, timeout=120
        )
        assert not check or done.returncode == 0, f"{command}: {done.stdout}{done.stderr}"
        return done


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class MyProxy(System):
    """`myproxy-server` on loopback, at `address`. With `config=""`, no proxy may renew itself."""

    def __init__(self, authority, config="allow_self_authorization true", host=None):
        self._program = find_program("myproxy-server", "MyProxy")
        super().__init__()
        self.authority, self._config, self._host = authority, config, host or authority.host
        self.port = self.reserve_ports()[0]
        self.address = f"localhost:{self.port}"

    def start(self):
        cert, key = self._host.save_pair(self.folder, "host")
        (self.folder / "store").mkdir(mode=0o700)
        rules = dict.fromkeys(("accepted_credentials", "authorized_renewers"), f"{ORGANISATION}/*")
        rules |= {"authorized_retrievers": "*", "default_retrievers": "*", "default_renewers": "none"}
        lines = [f'{rule} "{value}"' for rule, value in rules.items()]
        lines += [f"cert_dir {self.authority.certificates}", "disable_usage_stats true", self._config, ""]
        config = write_file(self.folder / "config", "\n".join(lines))
        command = [self._program, "-c", config, "-s", self.folder / "store", "-P", self.folder / "pid"]
        variables = {**self.authority.environment, "X509_USER_CERT": cert, "X509_USER_KEY": key}
        self.spawn("myproxy", [*command, "-l", "127.0.0.1", "-p", str(self.port)], variables)
        wait_until(lambda: _listens(self.port), "myproxy-server")


class Voms(System):
    """The VO `testvo`, in which the authority's user may be /testvo/analysis and has the role `production`.

    `vomses` is the file that names it. The server listens on every address, so it has a network namespace,
    and a loopback port is relayed to it. Debian's build (`http=False`) speaks only the older protocol.
    """

    vo = "testvo"

    def __init__(self, authority, http=True, longest=DAY):
        self._program = find_program(str(PREFIX / "voms/sbin/voms") if http else "voms", "VOMS")
        self._database = find_program("mariadbd", "MariaDB")
        if not ROOT or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            raise Missing("VOMS needs a network namespace: run the tests as root, with CAP_SYS_ADMIN")
        super().__init__()
        self.authority, self._longest = authority, longest
        self.port = self.reserve_ports()[0]
        self.vomses = self.folder / "vomses"

    def start(self):
        host, certificates = f"{ORGANISATION}/CN=localhost", self.authority.certificates
        cert, key = self.authority.host.save_pair(self.folder, "host")
        password = write_file(self.folder / "password", "unused\n", 0o640)
        options = {
            "vo": self.vo,
            "port": self.port,
            "uri": f"localhost:{self.port}",
            "timeout": self._longest,
        }
        options |= {"dbname": "voms", "username": "voms", "passfile": password}
        options |= {"sqlloc": "/usr/lib/voms/libvomsmysql.so", "mysql-socket": self._start_database()}
        options |= {"x509_cert_dir": certificates, "x509_user_cert": cert, "x509_user_key": key}
        options |= {"logfile": self.folder / "server.log"}
        command = [
            self._program,
            "--newformat",
            *(f"--{option}={value}" for option, value in options.items()),
        ]
        script = 'ip link set lo up; echo made; "$@" & exec sleep infinity'
        holder = self.spawn("voms", ["unshare", "--net", "sh", "-ec", script, "sh", *command])
        wait_until(lambda: "made" in (self.folder / "voms.log").read_text(), "a network namespace")
        enter = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"]
        wait_until(lambda: self.authority.run(*enter, "ss", "-Hltn").stdout, "the VOMS server")
        pump = f"exec 3<>/dev/tcp/127.0.0.1/{self.port}; cat <&0 >&3 & cat <&3 & wait -n; kill $(jobs -p)"
        inetd = Path(__file__).with_name("inetd.py")
        self.spawn("relay", [sys.executable, "-I", inetd, str(self.port), *enter, "bash", "-c", pump])
        wait_until(lambda: "listening" in (self.folder / "relay.log").read_text(), "the relay to VOMS")
        write_file(self.vomses, f'"{self.vo}" "localhost" "{self.port}" "{host}" "{self.vo}"\n')
        trusted = make_folder(self.authority.folder / "vomsdir" / self.vo)
        write_file(trusted / "localhost.lsc", f"{host}\n{self.authority.subject}\n")

    def _start_database(self):
        path = self.folder / "db.sock"
        options = [f"--datadir={make_folder(self.folder / 'db')}", f"--socket={path}", "--user=root"]
        options += ["--skip-networking", "--skip-grant-tables", "--innodb-log-file-size=4M"]
        self.spawn("database", [self._database, "--no-defaults", *options])
        wait_until(path.exists, "MariaDB")
        statements = f"""
            create database voms; use voms; source /usr/share/voms/voms-mysql.data;
            insert into version values (2); insert into seqnumber values ('00');
            insert into ca values (1, '{self.authority.subject}', '');
            insert into groups values (1, '/{self.vo}', 1, 1), (2, '/{self.vo}/analysis', 1, 1);
            insert into usr (userid, dn, ca) values (1, '{ORGANISATION}/CN=Test User', 1);
            insert into roles values (1, 'production');
            insert into m (userid, gid, rid) values (1, 1, NULL), (1, 2, NULL), (1, 1, 1);
        """
        self.authority.run("mariadb", "--no-defaults", "--socket", path, input=statements)
        return path
