import os
import random
import re

import pytest

import classads
from gridmanager.client import paths
from gridmanager.config.remote import Grants, RemoteConfig
from gridmanager.errors import UserError
from gridmanager.intake.authorisation import Authorisation
from gridmanager.intake.callers import Caller
from gridmanager.intake.cost import BoundedConstraint
from gridmanager.jobs import matched, policy
from gridmanager.jobs.job import Cluster, Job, JobId, State
from gridmanager.remote import ratelimit
from gridmanager.remote.identity import read_map

JOB = {"Cmd": "/bin/true", "TransferExecutable": False, "JobStatus": 5}


def passed(ad, shared=None, folder="/spool/7", **grants):
    return Authorisation(Caller("alice", Grants(sites=("north",), **grants)), folder).passed(ad, shared)


def expression(text):
    return f"/Expr({text})/"


@pytest.mark.parametrize(
    ("attributes", "refusal"),
    [
        *(
            ({name: path}, "spool")
            for name in (
                "In",
                "Out",
                "Err",
                "UserLog",
                "Iwd",
                "TransferInput",
                "x509userproxy",
                "scitokensfile",
            )
            for path in ("/etc/x", "../8/x", "a/../../x", "/spool/7/../8", "/spool/70")
        ),
        ({"TransferExecutable": True}, "outside the job's spool"),
        ({"TransferExecutable": None}, "outside the job's spool"),
        ({"TransferInput": "a,\n /etc/x"}, "outside"),
        ({"TransferOutputRemaps": "a = b; c = /etc/x"}, "outside"),
        ({"TransferOutputRemaps": r"a\=b = ../x"}, "lead out"),
        ({"TransferOutputRemaps": "a"}, "not of the form"),
        ({"Out": expression('strcat("/etc", "/x")')}, "not an expression"),
        ({"Out": "$$(Name:/etc/x)"}, "$$"),
        ({"Out": ["/etc/x"]}, "must be plain text"),
        ({"TransferExecutable": expression("time() > 5")}, "true or false"),
        ({"out": "a", "OUT": "/etc/x"}, "twice"),
        ({"MATCH_EXP_Out": "/etc/x"}, "cannot set"),
        ({"Parked": True}, "cannot set"),
        ({"WantIOProxy": True}, "WantIOProxy of a remote user's job must be"),
        ({"GridResource": "batch slurm elsewhere"}, "--site"),
        ({"GridSite": "local"}, "has not given"),
        ({"GridSite": expression('"local"')}, "not an expression"),
        ({"JobUniverse": 12}, "has not given"),
        ({"JobUniverse": 12.0}, "has not given"),
        ({"JobUniverse": 1}, "must be one of"),
        ({"ShouldTransferFiles": "NO"}, "must be one of"),
        ({"BatchExtraSubmitArgs": "--uid=0"}, "'batch_options'"),
        ({"TransferInput": "https://example.org/a"}, "'urls'"),
        ({"Arguments": '$$([userHome("root")])'}, "$$"),
        ({"Rank": expression('eval("1")')}, "cannot call eval"),
        ({"Rank": expression("Rank + Rank")}, "cannot refer to Rank"),
        ({"Rank": expression("size(MY.Environment)")}, "cannot refer to Environment"),
        ({"Rank": expression("size(match_exp_Arguments)")}, "cannot refer to match_exp_Arguments"),
        ({"Rank": expression('MY["Rank"]')}, "square brackets"),
        ({"Rank": expression("size(string(MY))")}, "whole ad"),
        ({"RequestMemory": expression("RequestDisk")}, "cannot refer"),
        ({"Requirements": expression('regexp("(a+)+b", Machine)')}, "backtrack"),
        ({"Requirements": expression('regexp("a*a*a*b", Machine)')}, "only 2 times"),
        ({"Requirements": expression('regexp("a*b", JobDescription)')}, "only 2 times"),
        ({"Requirements": expression("regexp(JobDescription, Machine)")}, "in quotes"),
    ],
)
def test_what_is_refused_in_the_first_job_in_a_later_one_and_in_an_edit(attributes, refusal):
    for arguments in ((JOB | attributes,), (attributes, passed(JOB))):
        with pytest.raises(UserError, match=re.escape(refusal)):
            passed(*arguments)
    with pytest.raises(UserError):
        passed(attributes, folder=None)


def test_an_ordinary_job_passes_with_its_folder_in_the_spool():
    usual = {
        "Out": "/spool/7/logs/out",
        "Err": "/dev/null",
        "Arguments": "$$(Name)",
        "RequestMemory": expression("ifThenElse(NumJobStarts > 0, 4096, 1024)"),
        "Requirements": expression('TARGET.Memory >= RequestMemory && regexp("^gpu[0-9]+\\\\.x.*", Machine)'),
        "PeriodicRelease": expression('regexp("memory|time", HoldReason, "i")'),
    }
    shared = passed(JOB | usual | {"iwd": "run"})
    assert shared == JOB | usual | {"Iwd": "/spool/7/run"}
    assert passed({"Iwd": None}, shared) == {"Iwd": "/spool/7"}


def test_a_grant_opens_only_what_it_names():
    assert passed(JOB | {"LabGroup": "x"}, attributes=("Lab*",))["LabGroup"] == "x"
    assert passed(JOB | {"x509userproxy": "/tmp/p"}, permissions=("credentials",))
    assert passed(JOB | {"TransferInput": "https://example.org/a"}, permissions=("urls",))
    for attributes in (
        {"LabGroup": expression("1")},
        {"GridResource": "batch fork"},
        {"TransferInput": "file:///etc/x"},
        {"TransferInput": "site://north/~/x"},
        {"TransferOutputRemaps": "x = site://north/~/x"},
        {"TransferInput": "/etc/x://y"},
        {"Out": "https://example.org/a"},
    ):
        with pytest.raises(UserError):
            passed(JOB | attributes, permissions=("urls", "credentials"), attributes=("Lab*", "Grid*"))


def test_no_path_that_passes_leaves_the_spool():
    chance, parts, inside = random.Random(6), ["..", ".", "", "a", " ", "spool", "7", "70", "~"], 0
    for _ in range(2000):
        home, path = ("/".join(chance.choices(parts, k=chance.randint(1, 4))) for _ in range(2))
        try:
            ad = passed(JOB | {"Iwd": home, "Out": path})
        except UserError:
            continue
        inside += 1
        assert f"{os.path.normpath(os.path.join(ad['Iwd'], ad['Out']))}/".startswith("/spool/7/")
    assert inside > 100


def test_the_shared_inputs_are_looked_at_once_for_each_folder(tmp_path, monkeypatch):
    (tmp_path / "a").touch()
    authorisation, read = Authorisation(Caller("alice", Grants()), str(tmp_path)), []
    shared = authorisation.passed(JOB | {"JobStatus": 1, "TransferInput": "a"})
    monkeypatch.setattr(paths, "split_list", lambda text: read.append(text) or [text])
    authorisation.passed({"JobPrio": 1}, shared)
    authorisation.passed({"Iwd": "."}, shared)
    assert read == []
    with pytest.raises(UserError, match="upload it first"):
        authorisation.passed({"Iwd": "other"}, shared)


def remote_job(**own):
    return Job(JobId(7, 0), Cluster(7, {"GridUser": "alice"}), State.IDLE, own)


def test_no_expression_is_evaluated_in_text_that_the_screen_never_saw():
    """A job chooses the names of its files, and a user the subject of their proxy."""
    job = remote_job(OutputSkipped="$$([1 + 1])", Arguments="$$(Name) $$(Other:x) $$(a:")
    assert matched.substitutions(job, classads.ClassAd({"Name": "n"})) == {
        "MATCH_EXP_OutputSkipped": "$$([1 + 1])",
        "MATCH_EXP_Arguments": "n x $$(a:",
    }


def test_a_reason_that_quotes_the_last_one_stops_growing():
    twice = expression("strcat(LastHoldReason, LastHoldReason)")
    job = remote_job(PeriodicHold=True, PeriodicHoldReason=twice, LastHoldReason="a" * policy.LONGEST_REASON)
    assert len(policy.periodic(job, 0).reason) == policy.LONGEST_REASON


def test_a_constraint_that_backtracks_for_ever_is_stopped_and_charged():
    charges, ad = [], classads.ClassAd({"Text": "a" * 100})
    assert BoundedConstraint('regexp("^(a+)+$", Text)', charges.append).holds(ad)
    with pytest.raises(UserError, match="takes too long"):
        BoundedConstraint('regexp("^(a+)+b", Text)', charges.append).holds(ad)
    assert len(charges) == 2
    with pytest.raises(UserError, match="cannot call userHome"):
        BoundedConstraint('userHome("root") == "/root"', charges.append)


def test_the_allowance_takes_a_burst_and_then_the_rate(monkeypatch):
    now, bucket = [100.0], ratelimit.RateLimit()
    monkeypatch.setattr(ratelimit.time, "monotonic", lambda: now[0])

    def taken():
        for count in range(1000):
            try:
                with bucket.request(rate=8):
                    pass
            except ratelimit.TooMany:
                return count
        return None

    assert taken() == 17
    now[0] += 1
    assert taken() == 8
    bucket.charge(cpu_seconds=1)
    now[0] += 4
    assert taken() == 0


def test_a_map_file_reads_alike_however_it_was_saved(tmp_path):
    path = tmp_path / "map"
    path.write_bytes(
        '\ufeff# users\r\n\r\n "/O=G/CN=Zoë \\"Z\\""\tzoe, other # x\r\nhttps://i,Sub bob'.encode()
    )
    assert read_map(path) == {'/o=g/cn=zo\\xc3\\xab "z"': "zoe", "https://i,Sub": "bob"}
    for text in ('"/CN=a" ../b', "/CN=A B user", '"/CN=a"', '"/CN=a" a\n"/cn=A" b'):
        path.write_text(text)
        with pytest.raises(UserError, match="line"):
            read_map(path)


def test_remote_access_is_off_and_gives_nothing_unless_it_is_set():
    assert (RemoteConfig().listen, RemoteConfig().grants("alice").sites) == (None, ())
    config = RemoteConfig.read(
        {"sites": "shared", "Max-Spool": "1.5 GiB", "users": {"a": {"sites": ["own"]}}}
    )
    assert (config.grants("a").max_spool, config.grants("b").sites) == (3 << 29, ("shared",))
    assert config.reserved == {"own"}
    with pytest.raises(ValueError, match="needs the setting certificate"):
        RemoteConfig.read({"listen": "127.0.0.1"})
