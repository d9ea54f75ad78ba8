"""A private package index on loopback, behind a password."""

import base64
import functools
import io
import os
import tarfile
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from .machine import System, make_folder

PASSWORD = "hunter2-of-the-index"
_PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]'
_BACKEND = """
import os, zipfile

def build_wheel(folder, config_settings=None, metadata_directory=None):
    exec(open("on_build.py").read())
    with zipfile.ZipFile(os.path.join(folder, name := "{name}-{version}-py3-none-any.whl"), "w") as wheel:
        wheel.writestr("{name}.py", "VERSION = '{version}'")
        wheel.write("PKG-INFO", "{name}-{version}.dist-info/METADATA")
        wheel.writestr("{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("{name}-{version}.dist-info/RECORD", "")
    return name
"""


def with_public_indexes(env):
    """The researcher's environment, trusting the authorities that PyPI and conda-forge need."""
    del env["SSL_CERT_FILE"]
    env.update({name: value for name, value in os.environ.items() if name == "SSL_CERT_FILE"})


class _Handler(SimpleHTTPRequestHandler):
    def send_head(self):
        if self.headers["Authorization"] != f"Basic {base64.b64encode(f'me:{PASSWORD}'.encode()).decode()}":
            return self.send_error(401)
        return super().send_head()

    def log_message(self, *_):
        pass


class PackageIndex(System):
    """Its user is `me`. It lists its files with no hashes, as a plain web server does."""

    def start(self):
        handler = functools.partial(_Handler, directory=make_folder(self.folder / "files"))
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        super().stop()

    def url(self, password=PASSWORD):
        return f"http://me:{password}@127.0.0.1:{self._server.server_port}/"

    def add_source(self, name, version, on_build=""):
        """A source distribution of one module. Building it runs the Python text `on_build`."""
        members = {
            "PKG-INFO": f"Metadata-Version: 2.2\nName: {name}\nVersion: {version}\n",
            "pyproject.toml": _PYPROJECT,
            "backend.py": _BACKEND.format(name=name, version=version),
            "on_build.py": on_build,
        }
        (folder := self.folder / "files" / name).mkdir(exist_ok=True)
        with tarfile.open(folder / f"{name}-{version}.tar.gz", "w:gz") as archive:
            for path, text in members.items():
                header = tarfile.TarInfo(f"{name}-{version}/{path}")
                header.size = len(text)
                archive.addfile(header, io.BytesIO(text.encode()))
