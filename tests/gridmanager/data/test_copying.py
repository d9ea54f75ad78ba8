"""Faults that real servers do not show on request. The HTTP server here is a fake."""

import base64
import contextlib
import email.utils
import hashlib
import http.server
import os
import random
import subprocess
import threading
import time
from types import SimpleNamespace

import pytest
from botocore.awsrequest import AWSResponse

from glidein.plan import FETCH_FOLDER
from gridmanager.config.data import DataConfig, EndpointConfig
from gridmanager.data import nodefetch
from gridmanager.data.copying import Copy
from gridmanager.data.endpoints.base import InTheWay, TransferError
from gridmanager.data.endpoints.local import Local
from gridmanager.data.endpoints.s3 import S3
from gridmanager.data.progress import CopyProgress
from gridmanager.data.reach import Access, Reach
from gridmanager.data.replacing import WriteLog, Writer
from gridmanager.jobs.locations import Checksum, Location

MIB = 1 << 20
OLD, NEW = (random.Random(seed).randbytes(3 * MIB) for seed in (1, 2))
OLD_SUM = Checksum("sha256", hashlib.sha256(OLD).hexdigest())
PLUGIN = r"""#!/bin/sh
cd "$(dirname "$0")"
file=$(sed 's/.*LocalFileName = "\(.*\)".*/\1/' "$2")
name=$(sed 's/.*Url = "[^"]*[/]\([^"]*\)".*/\1/' "$2")
if [ "$5" = -upload ]; then cp "$file" "$name"; else cp "$name" "$file"; fi &&
    echo '[TransferSuccess = true]' >"$4" ||
    echo '[TransferError = "no"; TransferErrorData = {[ErrorType = "KIND"]}]' >"$4"
"""


class Handler(http.server.BaseHTTPRequestHandler):
    """Each GET takes the server's next turn: the content from then on, and the most bytes to send."""

    def do_HEAD(self):
        self._answer(self.server.content, 0)

    def do_GET(self):
        self.server.content, most = self.server.turns.pop(0)
        self._answer(self.server.content, most)

    def do_DELETE(self):
        self.send_response(302)
        self.send_header("Location", "/login")
        self.end_headers()

    def do_PROPFIND(self):
        items = "".join(
            f"<response><href>{href}</href>{rest}</response>" for href, rest in self.server.listing
        )
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(207)
        self.end_headers()
        self.wfile.write(f'<multistatus xmlns="DAV:">{items}</multistatus>'.encode())

    def _answer(self, content, most):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if self.server.ranges else 0
        self.send_response(self.server.status or (206 if start else 200))
        headers = {
            "Content-Length": len(content) - start,
            "ETag": f'"{content[:8].hex()}"',
            **self.server.more,
        }
        for name, value in (headers | ({"Content-Range": f"bytes {start}-"} if start else {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(content[start:][:most])

    def date_time_string(self, timestamp=None):
        return super().date_time_string(time.time() + self.server.ahead)

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(content=OLD, turns=[], ranges=True, status=None, more={}, ahead=0)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def copy(tmp_path, tmp_path_factory):
    reach, pauses = Reach(DataConfig, tmp_path, None), []
    work = SimpleNamespace(salt="", keep_drafts=True, pause=pauses.append, check=lambda: None)
    work.access = Access(umask=0o022)
    work.writes = WriteLog(tmp_path_factory.mktemp("writes"))
    work.turn = work.alone_at = contextlib.nullcontext
    work.report = lambda *_, **__: None
    work.endpoint = lambda location: reach.endpoint(location, Access(operator=False), work.check)

    def run(source, retries=0, to="copy", **options):
        return Copy(
            [Location.parse(source)], Location.parse(f"{tmp_path}/{to}"), work, retries, **options
        ).run()

    run.pauses, run.work = pauses, work
    return run


@pytest.mark.parametrize("ranges", [True, False])
def test_tries_that_get_further_are_free(server, copy, tmp_path, ranges):
    server.ranges = ranges
    server.turns = [(OLD, MIB // 2 * (1 if ranges else n)) for n in range(1, 7)]
    assert copy(f"{server.url}/file", retries=1).failures == 5
    assert (tmp_path / "copy").read_bytes() == OLD


def test_a_source_that_changes_is_never_mixed(server, copy, tmp_path):
    server.turns = [(OLD, 2 * MIB), (NEW, None), (NEW, None)]
    assert copy(f"{server.url}/file", retries=3).checksum.digits == hashlib.sha256(NEW).hexdigest()
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("copy", NEW)]


def test_tries_run_out_and_a_later_run_goes_on(server, copy, tmp_path):
    server.turns, progress = [(OLD, 2 * MIB), *[(OLD, 0)] * 3, (OLD, MIB)], CopyProgress()
    with pytest.raises(TransferError, match="cut in mid-file"):
        copy(f"{server.url}/file", retries=2, progress=progress)
    assert copy.pauses == [1, 1, 2]
    assert not (tmp_path / "copy").exists()
    assert (
        copy(f"{server.url}/file", progress=CopyProgress(unfinished=progress.unfinished)).resumed == 2 * MIB
    )
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("copy", OLD)]


def test_a_file_that_appears_during_a_careful_copy_is_kept(server, copy, tmp_path):
    server.turns = [(OLD, None)]
    copy.work.report = lambda *_, **__: (tmp_path / "copy").write_text("mine")
    with pytest.raises(TransferError, match="already holds something else"):
        copy(f"{server.url}/file", checksum=OLD_SUM, overwrite=False)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("copy", b"mine")]


def test_a_file_that_is_edited_during_a_copy_is_kept(server, copy, tmp_path):
    server.turns, mine = [(OLD, None)], tmp_path / "copy"
    mine.write_text("old")
    asked = mine.stat().st_ctime
    time.sleep(0.05)  # a file's clock ticks coarsely
    copy.work.report = lambda *_, **__: mine.write_text("edited")
    with pytest.raises(TransferError, match="has changed since"):
        copy(f"{server.url}/file", writer=Writer(asked))
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("copy", "edited")]


def test_a_draft_is_private(server, copy, tmp_path):
    server.turns, modes = [(OLD, None)], set()
    copy.work.report = lambda *_, **__: modes.update(
        path.stat().st_mode & 0o777 for path in tmp_path.iterdir()
    )
    copy(f"{server.url}/file")
    assert (modes, (tmp_path / "copy").stat().st_mode & 0o777) == ({0o600}, 0o644)


@pytest.mark.parametrize("there", [None, OLD], ids=["nothing", "the same"])
def test_a_careful_copy_goes_on_after_a_cut(server, copy, tmp_path, there):
    server.turns, progress = [(OLD, 2 * MIB), *[(OLD, 0)] * 3], CopyProgress()
    careful = {"checksum": OLD_SUM, "overwrite": False}
    with pytest.raises(TransferError, match="cut in mid-file"):
        copy(f"{server.url}/file", retries=2, progress=progress, **careful)
    server.turns = [(OLD, None)]
    if there:
        (tmp_path / "copy").write_bytes(there)
    assert copy(
        f"{server.url}/file", progress=CopyProgress(unfinished=progress.unfinished), **careful
    ).resumed
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("copy", OLD)]


def test_a_careful_copy_through_a_plugin_needs_its_word_that_nothing_is_there(copy, tmp_path):
    plugin, stored, source = tmp_path / "plugin", tmp_path / "stored", tmp_path / "source"
    reach, access = Reach(DataConfig, tmp_path, None), Access(plugins=(("own", str(plugin)),))
    copy.work.endpoint = lambda location: reach.endpoint(location, access, copy.work.check)
    source.write_bytes(OLD)

    def upload(kind):
        plugin.write_text(PLUGIN.replace("KIND", kind))
        plugin.chmod(0o755)
        places = [Location.parse(str(source))], Location.parse("own://store/stored")
        Copy(*places, copy.work, 0, OLD_SUM, overwrite=False).run()

    upload("Specification")
    assert stored.read_bytes() == OLD
    upload("Specification")
    stored.write_text("mine")
    with pytest.raises(TransferError, match="already holds something else"):
        upload("Specification")
    assert stored.read_text() == "mine"
    stored.unlink()
    with pytest.raises(TransferError, match="cannot tell whether"):
        upload("Authorization")
    assert not stored.exists()


@pytest.mark.parametrize(("name", "form"), [("Digest", "SHA-256={}"), ("Repr-Digest", "sha-256=:{}:")])
def test_the_servers_own_checksum_is_checked(server, copy, tmp_path, name, form):
    server.more = {name: form.format(base64.b64encode(hashlib.sha256(NEW).digest()).decode())}
    server.turns = [(OLD, None)]
    with pytest.raises(TransferError, match="wrong checksum"):
        copy(f"{server.url}/file", retries=5)
    assert not os.listdir(tmp_path)


def test_a_signed_redirect_is_not_quoted(server, copy):
    server.status, server.more = 302, {"Location": "nowhere://127.0.0.1/file?X-Amz-Signature=hush"}
    with pytest.raises(TransferError, match="nowhere://") as caught:
        copy(f"{server.url}/file")
    assert "hush" not in str(caught.value)


@pytest.mark.parametrize("href", ["/folder/../out", "/folder/%2e%2e/out", "/out", "/folder//out"])
def test_a_listing_cannot_lead_out_of_the_destination(server, copy, tmp_path, href):
    server.listing = [("/folder/", "<collection/>"), (href, "")]
    with pytest.raises(TransferError, match="lists"):
        copy(f"{server.url}/folder/")
    assert not os.listdir(tmp_path)


def test_a_folder_that_is_copied_again_takes_only_what_differs(copy, tmp_path):
    for path, text in {"from/a": "same", "from/b": "new", "copy/a": "same", "copy/b": "old"}.items():
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_text(text)
    inode = (tmp_path / "copy/a").stat().st_ino
    assert copy(f"{tmp_path}/from", again=True).files == 2
    assert ((tmp_path / "copy/a").stat().st_ino, (tmp_path / "copy/b").read_text()) == (inode, "new")


def test_two_copies_that_meet_at_one_file_never_mix(copy, tmp_path):
    (tmp_path / "from").mkdir()
    (tmp_path / "from/a").write_text("from the folder")
    (tmp_path / "other").write_text("other")
    others = [lambda: copy(f"{tmp_path}/other", to="copy/a")]
    copy.work.report = lambda *_, **__: others and others.pop()()  # while the first is writing
    copy(f"{tmp_path}/from")
    assert not others
    assert {path.name: path.read_text() for path in (tmp_path / "copy").iterdir()} == {"a": "from the folder"}


def test_a_request_to_come_back_later_is_not_the_file(server, copy, tmp_path):
    server.status, server.content, server.turns = 202, b"busy", [(b"busy", None)] * 3
    with pytest.raises(TransferError, match="got 202"):
        copy(f"{server.url}/file", retries=2)
    assert copy.pauses == [1, 2] and not os.listdir(tmp_path)

    server.turns = [(b"busy", None)]
    step = nodefetch.step(Reach(DataConfig, tmp_path, None), Location.parse(f"{server.url}/f"), "f", Access())
    nodefetch.write(tmp_path / FETCH_FOLDER, [step])
    node = subprocess.run(["sh", f"{FETCH_FOLDER}/run"], cwd=tmp_path, capture_output=True, text=True)
    assert (node.stderr, os.listdir(tmp_path)) == ("f: the server answered 202\n", [])


def test_a_redirected_deletion_is_not_taken_as_done(server, copy):
    server.turns, file = [(b"please log in", None)], Location.parse(f"{server.url}/file")
    with pytest.raises(TransferError, match="DELETE got 302"):
        copy.work.endpoint(file).delete(file)


@pytest.mark.parametrize("ahead", [-3600, 0, 3600])
@pytest.mark.parametrize(("age", "kept"), [(1000, False), (10, True), (None, True)])
def test_a_servers_times_are_read_by_its_own_clock(server, copy, ahead, age, kept):
    date = email.utils.formatdate(time.time() + ahead - age, usegmt=True) if age else ""
    facts = f"<getcontentlength>3</getcontentlength><getlastmodified>{date}</getlastmodified>"
    server.ahead, server.listing = ahead, [("/file", facts)]
    file, writer = Location.parse(f"{server.url}/file"), Writer(time.time() - 100)
    outcome = pytest.raises(InTheWay) if kept else contextlib.nullcontext()
    with outcome, writer.naming(copy.work.endpoint(file), copy.work.writes, file, len(OLD), OLD_SUM):
        pass


def test_a_kept_part_that_cannot_be_read_here_is_still_checked(server, copy, tmp_path):
    class Far(Local):
        faithful = False

        def kept(self, draft):
            return None

    near = copy.work.endpoint
    copy.work.endpoint = lambda location: Far() if location.scheme == "file" else near(location)
    server.turns, progress = [(OLD, 2 * MIB), (OLD, 0), (OLD, 0)], CopyProgress()
    with pytest.raises(TransferError, match="cut in mid-file"):
        copy(f"{server.url}/file", retries=1, progress=progress)
    (draft,) = tmp_path.iterdir()
    with draft.open("r+b") as file:
        file.write(b"damage")
    server.turns = [(OLD, None)] * 3
    copy(f"{server.url}/file", retries=1, progress=CopyProgress(unfinished=progress.unfinished))
    assert (tmp_path / "copy").read_bytes() == OLD


@pytest.fixture
def by_plugin(copy, tmp_path):
    plugin, source = tmp_path / "plugin", tmp_path / "source"
    reach, access = Reach(DataConfig, tmp_path, None), Access(plugins=(("own", str(plugin)),))
    copy.work.endpoint = lambda location: reach.endpoint(location, access, copy.work.check)

    def upload(text, writer, absence="Specification"):
        plugin.write_text(PLUGIN.replace("KIND", absence))
        plugin.chmod(0o755)
        source.write_text(text)
        places = [Location.parse(str(source))], Location.parse("own://store/r.txt")
        return [place.name for place in Copy(*places, copy.work, 0, writer=writer).run().renamed.values()]

    return upload


@pytest.mark.parametrize("unseen", [False, True])
def test_outputs_through_a_plugin_that_meet_are_both_kept(by_plugin, unseen):
    def upload(text, job, asked, failed=False):
        return by_plugin(text, Writer(asked, job, failed, f"job-{job}", unseen))

    asked = time.time()
    assert upload("first", "1.0", asked) == upload("its second run", "1.0", asked) == []
    assert upload("other", "1.1", asked) == ["r.job-1.1.txt"]
    assert upload("half", "2.0", time.time(), failed=True) == ["r.job-2.0.txt"]
    assert upload("again", "3.0", time.time()) == []


def test_a_strangers_file_behind_a_plugin_is_replaced_only_on_request(by_plugin, tmp_path):
    with pytest.raises(TransferError, match=r"cannot tell whether.*--overwrite"):
        by_plugin("ours", Writer(time.time()), absence="Authorization")
    by_plugin("ours", Writer(time.time()))
    (tmp_path / "r.txt").write_text("theirs")
    with pytest.raises(TransferError, match=r"age is not known.*--overwrite"):
        by_plugin("new", Writer(time.time()))
    assert by_plugin("new", Writer(time.time(), "1.0", label="job-1.0")) == ["r.job-1.0.txt"]
    assert (tmp_path / "r.txt").read_text() == "theirs"
    by_plugin("new", Writer(time.time(), unseen=True))
    assert (tmp_path / "r.txt").read_text() == "new"


@pytest.mark.parametrize(
    ("host", "unseen", "conditions", "refusal"),
    [
        ("lab", False, [b"*"], "exists"),
        ("s3.example.org", False, [], "cannot tell"),
        ("lab", True, [None], ""),
    ],
)
def test_keys_that_may_only_write_replace_an_object_only_on_request(
    copy, tmp_path, monkeypatch, host, unseen, conditions, refusal
):
    """No request leaves botocore: each is answered as by a bucket that has the object."""
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "none"))
    bucket, seen = S3(host, EndpointConfig(), ["id", "secret"], False, "eu-west-1", 1), []

    def answer(request, **_):
        status = 403
        if request.method == "PUT":
            seen.append(request.headers.get("If-None-Match"))
            status = 412 if seen[-1] else 200
        return AWSResponse(request.url, status, {}, SimpleNamespace(stream=lambda: [b""]))

    bucket._client.meta.events.register("before-send", answer)
    copy.work.endpoint = lambda location: bucket if location.scheme == "s3" else Local()
    (tmp_path / "source").write_text("ours")
    places = [Location.parse(f"{tmp_path}/source")], Location.parse(f"s3://{host}/lab/key")
    with (
        pytest.raises(TransferError, match=f"{refusal}.*--overwrite") if refusal else contextlib.nullcontext()
    ):
        Copy(*places, copy.work, 0, writer=Writer(time.time(), unseen=unseen)).run()
    assert seen == conditions
