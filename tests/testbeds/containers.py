"""A tiny image made of this machine's programs, and a registry on loopback that serves it."""

import gzip
import hashlib
import io
import json
import platform
import re
import shutil
import subprocess
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests.testbeds.machine import PREFIX, make_folder

APPTAINER = PREFIX / "apptainer/bin/apptainer"
_OCI = "application/vnd.oci.image"


def make_root(root):
    """A file system with `sh`, `cat`, `rm`, `sleep` and the file /mark."""
    if not APPTAINER.exists():
        pytest.skip("Apptainer is not installed: run scripts/install-apptainer")
    programs = ["/bin/sh", "/bin/cat", "/bin/rm", "/bin/sleep"]
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    for path in map(Path, {*programs, *re.findall(r"(/\S+) \(", libraries)}):
        shutil.copy(path, make_folder(root / path.parent.relative_to("/")))
    for name in ("etc", "tmp", "proc", "sys", "dev"):
        make_folder(root / name)
    (root / "mark").write_text("inside\n")
    subprocess.run(["chmod", "-R", "a+rX", root], check=True)
    return root


def _digest(content):
    return f"sha256:{hashlib.sha256(content).hexdigest()}"


class Registry:
    """The part of the OCI distribution API that pulls. `downloads` counts the requests for a layer."""

    def __init__(self):
        self.downloads, self._served = 0, {"/v2/": ("application/json", b"{}")}
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def do_HEAD(self):
                kind, content = registry._served.get(self.path, ("text/plain", b""))
                self.send_response(200 if content else 404)
                self.send_header("Content-Type", kind)
                self.send_header("Content-Length", str(len(content)))
                self.send_header("Docker-Content-Digest", _digest(content))
                self.end_headers()
                return kind, content

            def do_GET(self):
                kind, content = self.do_HEAD()
                registry.downloads += ".layer." in kind
                self.wfile.write(content)

            def handle(self):
                if self.rfile.peek(1)[:1] != b"\x16":  # a client tries TLS first
                    super().handle()

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self._server.server_port}"

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def push(self, name, root, **settings):
        """Serve the folder as NAME:latest. `settings` are such as Entrypoint and Env."""

        def serve(kind, content, path):
            self._served[f"/v2/{name}/{path}/{_digest(content)}"] = (kind, content)
            return {"mediaType": kind, "digest": _digest(content), "size": len(content)}

        with tarfile.open(fileobj=(layer := io.BytesIO()), mode="w") as archive:
            archive.add(root, ".")
        machine = {"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()]
        config = {"architecture": machine, "os": "linux", "config": settings}
        config["rootfs"] = {"type": "layers", "diff_ids": [_digest(layer.getvalue())]}
        manifest = {
            "schemaVersion": 2,
            "mediaType": (kind := f"{_OCI}.manifest.v1+json"),
            "config": serve(f"{_OCI}.config.v1+json", json.dumps(config).encode(), "blobs"),
            "layers": [serve(f"{_OCI}.layer.v1.tar+gzip", gzip.compress(layer.getvalue(), 1), "blobs")],
        }
        serve(kind, text := json.dumps(manifest).encode(), "manifests")
        self._served[f"/v2/{name}/manifests/latest"] = (kind, text)
