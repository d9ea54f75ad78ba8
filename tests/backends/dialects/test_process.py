"""The commands of the plain-process dialect, run on this machine."""

import secrets
import subprocess

import pytest

from backends.dialects.base import Ending, Request, Submission
from backends.dialects.process import Processes
from tests.testbeds import wait_until

DIALECT = Processes()


class Host:
    def __init__(self, folder):
        self.folder, self.name = folder, "g" + secrets.token_hex(6)

    def run(self, command):
        return subprocess.run(["sh", "-c", command], cwd=self.folder, capture_output=True, text=True).stdout

    def submit(self, count, **request):
        record = f'echo "{DIALECT.task_id}" >"{DIALECT.task_number}.id"'
        (self.folder / "script").write_text(f"{record}; exec sleep 100")
        command = DIALECT.submit(Submission(self.name, str(self.folder), count, Request(**request)))
        ids = DIALECT.parse_submit(self.run(command), count)
        wait_until(
            lambda: sorted(p.read_text().strip() for p in self.folder.glob("*.id")) == sorted(ids), ids
        )
        return ids

    def listed(self):
        return [e.id for e in DIALECT.parse_query(self.run(DIALECT.query([]))) if e.name == self.name]

    def ending(self, number):
        return DIALECT.explain((self.folder / f"{number}.log").read_text())


@pytest.fixture
def host(tmp_path):
    host = Host(tmp_path)
    yield host
    host.run(DIALECT.cancel(host.listed()))


def test_cancel_takes_only_the_named_job(host):
    ids = host.submit(3)
    assert host.listed() == ids
    same_pid = ids[0].replace(host.name, "g000000000000")
    host.run(DIALECT.cancel([ids[1], same_pid, "not an id"]))
    wait_until(lambda: ids[1] not in host.listed(), "the job to end")
    assert host.listed() == [ids[0], ids[2]]
    assert (host.ending(1), host.ending(2)) == (None, Ending.CANCELLED)


def test_the_time_limit_ends_a_job(host):
    host.submit(1, seconds=2)
    wait_until(lambda: not host.listed(), "the job to end")
    assert host.ending(1) is Ending.TIME_LIMIT


def test_the_host_describes_itself(host):
    facts = DIALECT.parse_describe(host.run(DIALECT.describe()))
    assert facts["Cpus"] == facts["TotalCpus"] >= 1
    assert facts["Memory"] > 100


@pytest.mark.parametrize("request_", [Request(nodes=2), Request(options=("-p", "long"))])
def test_what_needs_a_scheduler_is_refused(request_):
    with pytest.raises(ValueError, match="no batch system"):
        DIALECT.submit(Submission("g1", "/work", 1, request_))


def test_a_submission_that_was_cut_short_has_no_ids():
    assert DIALECT.parse_submit("started 12.g1.1\nsh: Cannot fork\n", 2) is None
