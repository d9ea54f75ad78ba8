"""Real servers of data, on loopback: lighttpd and XRootD for WebDAV, SeaweedFS for S3, and Globus GridFTP."""

import contextlib
import json
import re
import secrets
import socket
import subprocess
from pathlib import Path

from .grid_security import ORGANISATION
from .machine import (
    PREFIX,
    ROOT,
    Missing,
    System,
    account,
    find_program,
    make_folder,
    wait_until,
    write_file,
)


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class WebServer(System):
    """Serves `root` at `port`, and with TLS at `tls_port`.

    Under /private it wants the `password` of `reader`, and under /tokens the bearer `token`.
    """

    def __init__(self, authority):
        self._program = find_program(str(PREFIX / "lighttpd/usr/sbin/lighttpd"), "lighttpd")
        super().__init__()
        self.port, self.tls_port = self.reserve_ports()[:2]
        self.root = make_folder(self.folder / "root")
        self.password, self.token = secrets.token_hex(12), secrets.token_hex(12)
        self._certificate = authority.host.save(self.folder / "host.pem")

    def start(self):
        users = write_file(self.folder / "users", f"reader:{self.password}\n")
        config = f"""
            server.modules = ("mod_access", "mod_auth", "mod_authn_file", "mod_webdav", "mod_openssl")
            server.document-root = "{self.root}"
            server.upload-dirs = ("{make_folder(self.folder / "uploads")}")
            server.bind = "127.0.0.1"
            server.port = {self.port}
            server.stat-cache-engine = "disable"
            server.http-parseopts = ("url-ctrls-reject" => "disable")
            mimetype.assign = ("" => "application/octet-stream")
            webdav.activate = "enable"
            $SERVER["socket"] == "127.0.0.1:{self.tls_port}" {{
                ssl.engine = "enable"
                ssl.pemfile = "{self._certificate}"
            }}
            auth.backend = "plain"
            auth.backend.plain.userfile = "{users}"
            auth.require = ("/private" => ("method" => "basic", "realm" => "test", "require" => "valid-user"))
            $HTTP["url"] =^ "/tokens" {{
                $REQUEST_HEADER["Authorization"] != "Bearer {self.token}" {{ url.access-deny = ("") }}
            }}
        """
        modules = PREFIX / "lighttpd/usr/lib/lighttpd"
        self.spawn(
            "lighttpd", [self._program, "-D", "-m", modules, "-f", write_file(self.folder / "config", config)]
        )
        wait_until(lambda: _listens(self.port) and _listens(self.tls_port), "lighttpd")


class ObjectStore(System):
    """S3 at `port`, with the `bucket`, for these `keys`. `client` is a second opinion on what it holds."""

    bucket = "store"

    def __init__(self):
        self._program = find_program(str(PREFIX / "seaweedfs/bin/weed"), "SeaweedFS")
        super().__init__()
        self._ports = self.reserve_ports()
        self.port = self._ports[0]
        self.keys = (secrets.token_hex(10), secrets.token_hex(20))

    def start(self):
        import botocore.session
        from botocore import config, exceptions

        credentials = [{"accessKey": self.keys[0], "secretKey": self.keys[1]}]
        user = {"name": "user", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        ports = (
            f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
        )
        options = {
            **dict(zip(ports, self._ports, strict=False)),
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "s3.port.iceberg": 0,
            "master.peers": "none",
            "master.volumeSizeLimitMB": 256,
            "volume.max": 50,
            **{f"{part}.localSocket": self.folder / f"{part}.sock" for part in ("s3", "filer")},
            "volume.minFreeSpace": "10MiB",
            "dir": make_folder(self.folder / "data"),
            "s3.config": write_file(self.folder / "s3.json", json.dumps({"identities": [user]})),
        }
        command = [self._program, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        self.spawn("weed", command, {"HOME": str(self.folder), "TMPDIR": str(self.folder)})
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=f"http://127.0.0.1:{self.port}",
            aws_access_key_id=self.keys[0],
            aws_secret_access_key=self.keys[1],
            config=config.Config(
                defaults_mode="standard",
                retries={"total_max_attempts": 1},
                request_checksum_calculation="when_required",
            ),
        )

        def ready():
            with contextlib.suppress(exceptions.BotoCoreError, exceptions.ClientError):
                if not self.client.list_buckets()["Buckets"]:
                    self.client.create_bucket(Bucket=self.bucket)
                return self.client.put_object(Bucket=self.bucket, Key="ready", Body=b"yes")

        wait_until(lambda: _listens(self.port) and ready(), "SeaweedFS")


class GridFtpServer(System):
    """At `ports`: the first for commands, and the rest for data, which it takes on every address.

    So it has a network namespace. Reach it through `Cutter(*ports, namespace=namespace)`.
    """

    def __init__(self, authority):
        self._program = find_program("globus-gridftp-server", "GridFTP")
        if not ROOT or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            raise Missing("GridFTP needs a network namespace: run the tests as root, with CAP_SYS_ADMIN")
        super().__init__()
        self.ports = self.reserve_ports()
        self.account, self._authority = account(), authority
        self.root = make_folder(self.folder / "root", self.account)

    def start(self):
        cert, key = self._authority.host.save_pair(self.folder, "host")
        users = write_file(self.folder / "map", f'"{ORGANISATION}/CN=Test User" {self.account.pw_name}\n')
        variables = {"X509_USER_CERT": cert, "X509_USER_KEY": key, "GRIDMAP": users}
        command = [
            self._program,
            "-p",
            str(self.ports[0]),
            "-port-range",
            f"{self.ports[1]},{self.ports[-1]}",
        ]
        script = 'ip link set lo up; exec "$@" -disable-usage-stats'
        server = self.spawn(
            "gridftp",
            ["unshare", "--net", "sh", "-ec", script, "sh", *command],
            self._authority.environment | variables,
        )
        self.namespace = f"/proc/{server.pid}/ns/net"
        sockets = [Path(f"/proc/{server.pid}/net/{kind}") for kind in ("tcp", "tcp6")]
        wait_until(
            lambda: any(f":{self.ports[0]:04X} " in path.read_text() for path in sockets if path.exists()),
            "the GridFTP server",
        )


class Xrootd(System):
    """XRootD's WebDAV with no checksums set up. `ports` are a redirector's, and its two data servers'.

    The first of those serves all of `root`. The second has only /spread, under `other_root`.
    They listen on every address, so they have a network namespace. Reach them through
    `Cutter(*ports, namespace=namespace)`.
    """

    def __init__(self):
        self._programs = Path(find_program(str(PREFIX / "xrootd/bin/xrootd"), "XRootD")).parent
        if not ROOT or subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
            raise Missing("XRootD needs a network namespace: run the tests as root, with CAP_SYS_ADMIN")
        super().__init__()
        self.ports = self.reserve_ports()[:3]
        self.account = account()
        self.other_root = make_folder(self.folder / "other", self.account)
        self.root = make_folder(self.folder / "root", self.account)

    def start(self):
        own = make_folder(self.folder / "own", self.account)
        lines = []
        for name, port in zip(("redirector", "first", "second"), self.ports, strict=True):
            config = f"""
                all.role {"manager" if name == "redirector" else "server"}
                all.manager 127.0.0.1:1213
                all.export {"/spread" if name == "second" else "/"}
                all.adminpath {own}
                all.pidpath {own}
                oss.localroot {self.other_root if name == "second" else self.root}
                cms.delay startup 1 servers 2 lookup 1 qdl 1
                cms.space min 1m 1m
                if exec xrootd
                xrd.port {port}
                xrd.protocol http:{port} libXrdHttp.so
                fi
            """
            options = f"-I v4 -n {name} -R {self.account.pw_name} -c {write_file(self.folder / name, config)}"
            lines += [f"{self._programs}/{program} {options} &" for program in ("cmsd", "xrootd")]
        script = "\n".join(["ip link set lo up", "hostname localhost", *lines, "wait"])
        shell = self.spawn("xrootd", ["unshare", "--net", "--uts", "sh", "-ec", script])
        self.namespace = f"/proc/{shell.pid}/ns/net"
        log = self.folder / "xrootd.log"
        # A redirector that connects after both servers is never suspended, and so is not resumed.
        signs = {
            "Manager localhost resumed|ClientMan: Connected to localhost": 1,
            "HTTP protocol initialization completed": 3,
        }
        wait_until(
            lambda: all(len(re.findall(s, log.read_text(errors="replace"))) >= n for s, n in signs.items()),
            "XRootD",
        )
