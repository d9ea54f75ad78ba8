"""WebDAV against real XRootD with no checksums set up, alone and behind its redirector."""

import os
import random

import pytest

from tests.credentials.peers import running
from tests.folders import files_in
from tests.testbeds.cutter import Cutter
from tests.testbeds.storage import Xrootd

BIG = random.Random(1).randbytes(3 << 20)
ODD = "it's$(name)&100%41ü#.txt"


def name_data_servers(grid, host, *ports):
    redirector, *others = (f"http://{host}:{port}" for port in ports)
    with (grid.home / "config.toml").open("a") as config:
        config.write(f'\n[data.endpoints."{redirector}"]\ndata_servers = {others}\n')


@pytest.fixture(scope="module")
def xrootd(module_grid):
    with running(Xrootd) as server, Cutter(*server.ports, namespace=server.namespace):
        module_grid.home.mkdir(exist_ok=True)
        name_data_servers(module_grid, "localhost", *server.ports[:2])
        yield server


@pytest.mark.parametrize("way", ["redirector", "alone"])
def test_a_folder_goes_there_and_back_and_is_replaced_and_deleted(module_grid, xrootd, way):
    grid, there = module_grid, xrootd.root / way
    url = f"dav://localhost:{xrootd.ports[way == 'alone']}/{way}"
    files = {ODD: b"odd", "big": BIG} | ({"deep er/a b": b""} if way == "alone" else {})
    for name, data in files.items():
        grid.write(f"{way}/{name}", "").write_bytes(data)

    def copy(source, destination, **options):
        return grid("data", "copy", source, destination, "--retries", 0, "--wait", **options)

    copy(way, url)
    assert {name: (there / name).read_bytes() for name in files_in(there)} == files
    copy(url.replace("dav:", "http:"), back := grid.folder / f"back-{way}")
    assert {name: (back / name).read_bytes() for name in files_in(back)} == files
    copy(grid.write("empty", ""), f"{url}/big")
    assert (there / "big").read_bytes() == b""
    assert "XRootD takes no name" in copy("empty", f"{url}/why%3F", code=1).stderr
    if way == "redirector":
        assert "with a space" in copy("empty", f"{url}/a%20b", code=1).stderr
    grid("data", "rm", "-r", url)
    assert not there.exists()


def test_servers_with_their_own_disks_show_one_folder_and_one_version(module_grid, xrootd):
    grid, roots = module_grid, (xrootd.root, xrootd.other_root)
    url, *servers = (f"dav://127.0.0.1:{port}/spread" for port in xrootd.ports)
    for name, server in zip("ab", servers, strict=True):
        grid("data", "copy", grid.write(name, "old"), f"{server}/", "--wait")
    for command in (["ls", url], ["rm", "-r", url], ["copy", url, "part", "--wait"]):
        assert "data_servers = " in grid("data", *command, code=None).stderr
    name_data_servers(grid, "127.0.0.1", *xrootd.ports)
    assert [entry["name"] for entry in grid.json("data", "ls", url)] == ["a", "b"]
    for name in "ab":
        # It is new enough that its whole seconds would leave doubt.
        os.utime(next(path for root in roots for path in root.glob(f"spread/{name}")), (0, 0))
        grid("data", "copy", grid.write(name, "new"), f"{url}/", "--wait")
    found = sorted((path.name, path.read_text()) for root in roots for path in root.glob("spread/*"))
    assert found == [("a", "new"), ("b", "new")]
    grid("data", "rm", "-r", url)
    assert not any((root / "spread").exists() for root in roots)


def test_a_deletion_does_not_go_through_a_link(module_grid, xrootd):
    url = f"dav://localhost:{xrootd.ports[1]}"
    for folder in ("linking", "precious"):
        module_grid("data", "copy", module_grid.write("file", "text"), f"{url}/{folder}/", "--wait")
    (xrootd.root / "linking/link").symlink_to(xrootd.root / "precious")
    module_grid("data", "rm", "-r", f"{url}/linking", code=None)
    assert (xrootd.root / "precious/file").read_text() == "text"
