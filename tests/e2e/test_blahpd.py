"""`grid-gahp` in place of HTCondor's blahpd, on real Slurm: by script, and under real HTCondor."""

import asyncio
import os
import re
import shutil
from importlib.util import find_spec
from pathlib import Path

import psutil
import pytest

from classads import ClassAd
from gahp import codec
from gahp.client import GahpClient
from gahp.server import Failure
from tests.folders import matching
from tests.researcher import until
from tests.testbeds.machine import SYSTEM_PATH, System, account, as_user, make_folder, write_file

IDLE, RUNNING, REMOVED, COMPLETED, HELD = range(1, 6)


class User(System):
    """The test account, with a copy of the helper that it can read."""

    def __init__(self, cluster):
        super().__init__()
        for package in ("backends", "classads", "credentials", "defusedxml", "gahp", "glidein"):
            shutil.copytree(Path(find_spec(package).origin).parent, self.folder / "code" / package)
        self.iwd = make_folder(self.folder / "my jobs", account())
        self.state = self.iwd / "state/blahp"
        self.environment = {**cluster.batch.environment, **self.marker, "GRID_HOME": str(self.state.parent)}
        path = f"PATH={cluster.sshd.bin}:{SYSTEM_PATH} PYTHONPATH={self.folder}/code"
        self.gahp = write_file(
            self.folder / "grid-gahp", f"#!/bin/sh\n{path} exec /usr/bin/python3 -m backends.main\n", 0o755
        )

    def start(self):
        pass

    async def helper(self):
        pipes = {"stdin": asyncio.subprocess.PIPE, "stdout": asyncio.subprocess.PIPE, "limit": codec.MAX_LINE}
        process = await asyncio.create_subprocess_exec(
            self.gahp, env=self.environment, cwd="/", **pipes, **as_user(account())
        )
        return Helper(process, self)

    def write(self, name, text, mode=0o755):
        return write_file(self.iwd / name, text, mode)

    def read(self, name):
        return (self.iwd / name).read_text()


class Helper(GahpClient):
    def __init__(self, process, user):
        super().__init__(process)
        self.user = user

    async def submit(self, script, **attributes):
        program = self.user.write(f"job{len(os.listdir(self.user.iwd))}", f"#!/bin/sh\n{script}\n")
        ad = ClassAd({"Cmd": str(program), "Iwd": str(self.user.iwd), "gridtype": "slurm", **attributes})
        (id,) = await self.call("BLAH_JOB_SUBMIT", str(ad))
        return id

    async def status(self, id):
        status, text = await self.call("BLAH_JOB_STATUS", id)
        ad = ClassAd.parse(text)
        assert ad["JobStatus"] == int(status)
        return ad

    async def reach(self, id, status):
        async with asyncio.timeout(120):
            while (ad := await self.status(id))["JobStatus"] != status:
                assert ad["JobStatus"] in (IDLE, RUNNING), ad
                await asyncio.sleep(0.2)
        return ad

    async def kill(self):
        psutil.Process(self.pid).kill()
        await self.close()


@pytest.fixture
def user(slurm):
    with User(slurm) as user:
        yield user


@pytest.fixture
async def helper(user):
    helper = await user.helper()
    yield helper
    await helper.close()


async def eventually(condition):
    await asyncio.to_thread(until, condition)


def active(slurm, id):
    return id.rpartition("/")[2] in slurm.batch.run("squeue", "-h", "-r", "-o", "%i").stdout.split()


async def test_a_job_as_htcondor_describes_it(helper, user, slurm):
    assert await helper.call("BLAH_PING", "slurm") == []
    user.write("in.txt", "input\n")
    id = await helper.submit(
        'printf "<%s>" "$@" "$A" "$B" "$PWD"; cat; echo oops >&2; exit 3',
        Arguments="one two' 'words \"q\" back\\slash a;b",
        Environment="A=x' 'y B=2",
        In="in.txt",
        Out="l.out",
        Err="l.err",
        Queue=slurm.batch.queue,
        BatchRuntime=120,
        RequestMemory=100,
        NodeNumber=2,
    )
    ad = await helper.reach(id, COMPLETED)
    assert (ad["ExitCode"], ad["ExitBySignal"], ad["BatchJobId"]) == (3, False, id.rpartition("/")[2])
    assert user.read("l.out") == f'<one><two words><"q"><back\\slash><a;b><x y><2><{user.iwd}>input\n'
    assert user.read("l.err") == "oops\n"
    assert {"--time=2", "--mem=100M", "--cpus-per-task=2"} <= set(slurm.arguments("sbatch")[-1].split())


async def test_endings_are_told_truly(helper, slurm):
    signalled = await helper.submit("kill -SEGV $$")
    missing = await helper.submit("", Cmd="/no/such/program")
    ours, theirs = await helper.submit("sleep 600"), await helper.submit("sleep 600")
    for id in (ours, theirs):
        await helper.reach(id, RUNNING)
    await helper.call("BLAH_JOB_CANCEL", ours)
    assert (await helper.status(ours))["JobStatus"] == REMOVED and not active(slurm, ours)
    slurm.batch.run("scancel", theirs.rpartition("/")[2])
    await helper.reach(theirs, REMOVED)
    ad = await helper.reach(signalled, COMPLETED)
    assert (ad["ExitBySignal"], ad["ExitSignal"], "ExitCode" in ad) == (True, 11, False)
    assert "not found" in (await helper.reach(missing, HELD))["HoldReason"]


async def test_bad_requests_fail_with_the_fields_that_htcondor_counts(user):
    requests = {
        ("BLAH_PING", "nqs"): ("unknown batch system", 3),
        ("BLAH_PING", "lsf"): ("not on PATH", 3),
        ("BLAH_JOB_SUBMIT", "notanad"): ("cannot use the job's ad", 4),
        ("BLAH_JOB_SUBMIT", '[Cmd = 1; gridtype = "slurm"]'): ("Cmd must be a string", 4),
        ("BLAH_JOB_SUBMIT", '[Cmd = "/bin/true"; WholeNodes = true]'): ("WholeNodes cannot be", 4),
        ("BLAH_JOB_SUBMIT", '[Cmd = "/bin/true"; gridtype = "slurm"; Queue = "no"]'): (
            "invalid partition",
            4,
        ),
        ("BLAH_JOB_STATUS", "slurm/20260101/999999"): ("no job", 5),
        ("BLAH_JOB_STATUS", f"slurm/{'0' * 24}/1"): ("no job", 5),
        ("BLAH_JOB_CANCEL", "slurm/../1"): ("no job", 3),
    }
    helper = await asyncio.create_subprocess_exec(
        user.gahp, env=user.environment, cwd="/", stdin=-1, stdout=-1, **as_user(account())
    )

    async def reply(*fields):
        helper.stdin.write(codec.encode(fields) if fields else b"")
        return await codec.read(helper.stdout)

    assert (await reply())[0] == "$GahpVersion:"
    assert await reply("ASYNC_MODE_ON") == ["S"]
    for (command, argument), (message, count) in requests.items():
        assert [await reply(command, "7", argument), await reply()] == [["S"], ["R"]]
        assert await reply("RESULTS") == ["S", "1"]
        result = await reply()
        assert (result[:2], len(result)) == (["7", "1"], count) and message in result[2]
    await helper.communicate(b"QUIT\r\n")


async def test_listed_files_travel_through_a_sandbox(helper, user):
    make_folder(user.iwd / "data")
    user.write("data/table", "rows\n")
    user.write("plain", "#!/bin/sh\ncp table new; mkdir d; cp table d/.new\n", 0o644)
    listed = await helper.submit(
        "cp table a; cp table b; touch unlisted",
        TransferInput="data/table",
        TransferOutput="a, b",
        TransferOutputRemaps="b = results/b.txt",
    )
    unlisted = await helper.submit("", Cmd="plain", TransferInput="data/table")
    for id in (listed, unlisted):
        assert (await helper.reach(id, COMPLETED))["ExitCode"] == 0
    assert [user.read(name) for name in ("a", "results/b.txt", "new", "d/.new")] == ["rows\n"] * 4
    assert not {"table", "unlisted", "b"} & set(os.listdir(user.iwd))


async def test_a_missing_output_holds_the_job_and_keeps_the_rest(helper):
    id = await helper.submit("echo kept >other", gridtype="fork", TransferOutput="result")
    reason = (await helper.reach(id, HELD))["HoldReason"]
    assert "did not make result" in reason
    assert Path(reason.partition("sandbox is in ")[2], "other").read_text() == "kept\n"


async def test_hold_and_resume(helper, user, slurm):
    id = await helper.submit("echo ran >>count", BatchExtraSubmitArgs="--begin=now+1hour")
    await helper.call("BLAH_JOB_HOLD", id)
    assert (await helper.status(id))["JobStatus"] == HELD and not active(slurm, id)
    await helper.call("BLAH_JOB_RESUME", id)
    waiting = await helper.reach(id, IDLE)
    slurm.batch.run("scontrol", "update", f"JobId={waiting['BatchJobId']}", "StartTime=now")
    await helper.reach(id, COMPLETED)
    assert user.read("count") == "ran\n"


async def test_a_running_job_gets_a_fresh_proxy_and_cannot_be_held(helper, user):
    proxy = user.write("proxy", "old")
    script = 'until grep -q new "$X509_USER_PROXY"; do sleep 0.1; done; stat -c %a "$X509_USER_PROXY"'
    id = await helper.submit(script, x509userproxy=str(proxy), Out="mode")
    await helper.reach(id, RUNNING)
    with pytest.raises(Failure, match="has started"):
        await helper.call("BLAH_JOB_HOLD", id)
    await helper.call("BLAH_JOB_REFRESH_PROXY", id, str(user.write("renewed", "new")))
    await helper.reach(id, COMPLETED)
    assert (user.read("mode"), os.listdir(user.state / "proxies")) == ("600\n", [])


async def test_helpers_share_jobs_and_leave_little_behind(user, slurm):
    first, second = await user.helper(), await user.helper()
    script = "until [ -e go ]; do sleep 0.2; done; exit 4"
    ids = [await helper.submit(script) for helper in (first, second, first, second)]
    await second.call("BLAH_JOB_CANCEL", ids[0])
    await first.reach(ids[0], REMOVED)
    await first.kill()
    user.write("go", "")
    assert [(await second.reach(id, COMPLETED))["ExitCode"] for id in ids[1:]] == [4] * 3
    os.utime(user.state / "ended" / ids[0].split("/")[1], (0, 0))

    third = await user.helper()
    await third.call("BLAH_PING", "slurm")
    assert (await third.status(ids[2]))["ExitCode"] == 4
    await eventually(lambda: not any(matching(user.state, f"slots/*/{x}/*") for x in ("attempts", "sub*")))
    with pytest.raises(Failure, match="no job"):
        await third.status(ids[0])
    assert len(list(user.state.glob("slots/*.lock"))) == 2
    await asyncio.gather(second.close(), third.close())


async def test_a_job_whose_id_was_never_told_is_cancelled(user, slurm):
    first = await user.helper()
    with slurm.replace("sbatch", f'"$real" "$@" | tee "{user.iwd}/id"; kill -9 {first.pid}'):
        submitting = asyncio.create_task(first.submit("sleep 600"))
        await asyncio.gather(submitting, return_exceptions=True)
    id = user.read("id").strip()
    assert active(slurm, id)
    second = await user.helper()
    await second.call("BLAH_PING", "slurm")
    await eventually(lambda: not active(slurm, id))
    await asyncio.gather(first.close(), second.close())


async def test_many_jobs_share_their_commands(helper, slurm):
    async def at_once(requests):
        """The helper finds them all waiting, however slowly they were written."""
        process = psutil.Process(helper.pid)
        process.suspend()
        answers = asyncio.gather(*requests)
        await asyncio.sleep(0)
        process.resume()
        return await answers

    await helper.call("BLAH_PING", "slurm")
    before = {program: slurm.calls(program) for program in ("sbatch", "squeue")}
    ids = await at_once(helper.submit("", BatchExtraSubmitArgs="--hold") for _ in range(60))
    for _ in range(3):
        assert {ad["JobStatus"] for ad in await asyncio.gather(*map(helper.status, ids))} == {IDLE}
    await at_once(helper.call("BLAH_JOB_CANCEL", id) for id in ids)
    assert all(slurm.calls(program) - calls < 20 for program, calls in before.items())


def test_real_htcondor_logs_the_true_exit_code(user, make_cluster):
    config = f"BATCH_GAHP = {user.gahp}\nDAEMON_LIST = MASTER COLLECTOR SCHEDD STARTD"
    condor = make_cluster("condor", config=config)
    exports = "".join(f"export {name}='{value}'\n" for name, value in user.environment.items())
    write_file(user.gahp, user.gahp.read_text().replace("\n", f"\n{exports}", 1), 0o755)
    user.write("job", '#!/bin/sh\necho "$1"; [ "$2" = 0 ] || kill -SEGV $$; exit 3\n')
    lines = ["universe = grid", "grid_resource = batch slurm", "executable = job", "log = log"]
    lines += ["arguments = \"'two words' $(Process)\"", "output = out.$(Process)", "queue 2"]
    user.write("job.sub", "\n".join(lines))
    condor.batch.run("condor_submit", "job.sub", user=True, cwd=user.iwd)
    until(lambda: len(re.findall(r"(?m)^0(05|12) ", user.read("log"))) >= 2, 180)
    assert "Normal termination (return value 3)" in user.read("log")
    assert "Abnormal termination (signal 11)" in user.read("log")
    assert user.read("out.0") == "two words\n"
