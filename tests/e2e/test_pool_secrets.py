"""Who may join the pool, whom a startd obeys, and what a startd that misbehaves can do."""

import json
import socket
import ssl
import struct

from glidein import wire
from glidein.bundle import bundle
from gridmanager.pool.identity import PoolKey
from tests.e2e.pool_members import FakeStartd, configure_pool, desktop, finish, invite, states
from tests.researcher import until

AT_LAB = 'requirements = TARGET.Site == "lab"'


def test_a_wrong_or_revoked_secret_gets_nothing(grid):
    configure_pool(grid)
    join, other = invite(grid), invite(grid, "other")
    cluster = grid.submit("", AT_LAB, count=2)
    for secret in ("", join["secret"][:-1], other["secret"], None, [join["secret"]], "é" * 64):
        assert FakeStartd(join, secret=secret).until_dropped() == ["refused"]
    assert FakeStartd(join, glidein="unknown", secret="").until_dropped() == ["refused"]
    assert states(grid) == ["idle", "idle"]

    stubborn = FakeStartd(join).join()
    launch = stubborn.take()
    grid("glidein", "stop", "lab")
    stubborn.expect("leave")
    stubborn.finish(launch)
    finish(grid, f"{cluster}.0")
    assert not stubborn.pending()
    assert FakeStartd(join).until_dropped() == ["refused"]

    stubborn.socket.close()
    until(lambda: [one["name"] for one in grid.client.glideins()["glideins"]] == ["other"])
    invite(grid)  # the same name, and a new secret
    (grid.folder / "old.pyz").write_bytes(bundle(join))
    with desktop(grid, "old.pyz") as startd:
        assert startd.wait(60) == 1
    assert "its secret is wrong or was revoked" in (grid.root / "desktop.log").read_text()
    assert states(grid) == ["completed", "idle"]


def test_a_listener_that_is_not_the_manager_learns_nothing_and_is_not_obeyed(grid, tmp_path):
    for name in ("ours", "theirs"):
        (tmp_path / name).mkdir()
    launch = {
        "tag": "ab",
        "program": "touch",
        "argv": [str(grid.folder / "obeyed")],
        "env": {},
        "outputs": [],
    }
    launch |= dict.fromkeys(("directory", "stdin", "stdout", "stderr", "setup", "image", "program_is_input"))
    launch["request"] = {"cpus": 1, "memory_mb": 0, "gpus": 0, "seconds": None}
    orders = wire.pack([{"op": "welcome"}]) + wire.pack([{"op": "run", "launch": launch}])
    ours, theirs = PoolKey(tmp_path / "ours"), PoolKey(tmp_path / "theirs")

    def overhear(listener, context):
        heard, connection = b"", listener.accept()[0]
        connection.settimeout(60)
        try:
            connection = context.wrap_socket(connection, server_side=True) if context else connection
            connection.sendall(orders)
            while b"sesame" not in heard and (more := connection.recv(9999)):
                heard += more
            if b"sesame" in heard:
                until((grid.folder / "obeyed").exists)
        except (ssl.SSLError, ConnectionError):
            pass
        connection.close()
        return heard

    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(60)
        join = {"glidein": "lab", "link": "tls", "secret": "sesame", "certificate": ours.certificate}
        (grid.folder / "lab.pyz").write_bytes(bundle(join | {"addresses": [listener.getsockname()]}))
        with desktop(grid, "lab.pyz"):
            assert b"sesame" not in overhear(listener, theirs.tls) + overhear(listener, None)
            assert not (grid.folder / "obeyed").exists()
            # With the manager's key, the very same orders work.
            assert b"sesame" in overhear(listener, ours.tls)


def frame(text):
    return struct.pack("!II", len(text), 0) + text.encode()


def test_malformed_frames_end_only_their_own_link(grid):
    configure_pool(grid)
    join = invite(grid)
    bystander = FakeStartd(join).join()
    cluster = grid.submit("", AT_LAB)
    launch = bystander.take()
    grid.submit("", 'requirements = TARGET.Site == "nowhere" && TARGET.Odd')
    news = {"tag": "ab", "state": "finished"}
    messages = [
        {},
        {"op": "news", "news": 7},
        {"op": "news", "news": [news]},
        {"op": "news", "news": [news | {"result": {"exit_code": "0"}}]},
        {"op": "news", "news": [news | {"state": "gone", "cause": "whim"}]},
        {"op": "file", "set": "s", "name": "a", "mode": "rw"},
        {"op": "file", "set": "s", "name": "\ud800", "mode": 0, "folder": True},
        {"op": "ad", "ad": []},
        {"op": "ad", "ad": {"Long": "x" * 70_000}},
        {"op": "ad", "ad": {"Machine": "\ud800"}},
        {"op": "ad", "ad": {"Speed": float("nan")}},
        {"op": "ping", "sent": 1, "round_trip": float("nan")},
        {"op": "output", "request": []},
        {"op": "bye", "known": 1},
    ]
    raw = [b"\xff" * 8, frame("{"), frame("[1]"), frame("[" * 100_000), struct.pack("!II", 1, 0) + b"\xff"]
    for data in (*raw, *(wire.pack([message]) for message in messages)):
        startd = FakeStartd(join).join()
        startd.socket.sendall(data)
        assert startd.until_dropped() == [], data[:200]
    with socket.create_connection(tuple(join["addresses"][0])) as plain:
        plain.sendall(b"GET / HTTP/1.0\r\n\r\n")

    odd = ["/Expr(1 +)/", "/Expr(Odd)/", json.loads("[" * 300 + "]" * 300), 10**400, {"": None}, None]
    liars = [
        FakeStartd(join).join(Odd=value, Rank=value, Machine=value, SuspendedTags=value, Memory=value)
        for value in odd
    ]
    liars.append(FakeStartd(join).join(Trusted=True, trusted=True, TRUSTED=True, site="nowhere", Site="x"))
    liars[-1].finish(launch)  # another startd's job
    assert not any(liar.pending() for liar in liars)
    bystander.tell(launch, "running", runs=1)
    until(lambda: states(grid) == ["running", "idle"])
    slots = grid.client.slots('Site == "lab" && !Trusted && SlotType == "Partitionable"')
    assert len(slots) == len(liars) + 1
    assert not any(value for slot in slots for name, value in slot.items() if name.lower() == "trusted")
    grid("status")
    bystander.finish(launch)
    finish(grid, cluster)


def test_outputs_reach_nothing_outside_the_jobs_destination(grid):
    configure_pool(grid)
    startd = FakeStartd(invite(grid)).join()
    outside = grid.folder / "outside"
    kept = grid.write("outside/kept", "mine\n")
    (grid.folder / "results").mkdir()
    file, link = {"start": 0}, {"link": str(outside)}
    sets = [
        [("work/../outside/kept", file)],
        [(str(kept), file)],
        [(f"work/{kept}", file)],
        [("work/door", link), ("work/door/kept", file)],
        [("work/up", {"link": "../outside"}), ("work/up/new", {"folder": True}), ("work/up/kept", file)],
        [("work/../outside/new", {"folder": True})],
        [("stdout", {"link": str(kept)}), ("stdout", file)],
        [("work/nul\0", file), ("work/nul\0too", {"folder": True})],
        [("work/\udcff", file), ("work/\udcfftoo", {"folder": True})],
        [("work/" + "n" * 5000, file)],
        [("work/late", {"start": 9})],
        [("work/", file), ("work/..", file)],
        [("work/fine", file)],
    ]
    cluster = grid.submit("", f"{AT_LAB}\ninitialdir = results", count=len(sets))
    for members in sets:
        launch = startd.take()
        for name, kind in members:
            startd.send({"op": "file", "set": "../../s", "name": name, "mode": 0o4777, **kind}, b"theirs\n")
        startd.finish(launch, set="../../s")
    until(lambda: set(states(grid, cluster)) <= {"completed", "held"})
    assert (list(outside.iterdir()), kept.read_text()) == ([kept], "mine\n")
    assert grid.read("results/fine") == "theirs\n"
    assert not (grid.folder / "results/fine").stat().st_mode & 0o4000
