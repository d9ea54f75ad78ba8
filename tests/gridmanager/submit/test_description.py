import io
import itertools
import os

import pytest

from gridmanager.submit import Description, SubmitError, dry_run


def argvs(description):
    return [job["argv"] for job in dry_run(description)]


def test_later_jobs_hold_only_their_differences(describe, folder):
    text = """
        output = out.$(Cluster).$(Process)
        +Flag = $(flag)
        request_memory = $(memory)
        queue flag, memory from (
            1 1GB
            true 1GB
            1
        )
        output =
        +Extra = "x"
        queue
    """
    first, *rest = describe(text).jobs(7)
    assert [ad.pop("GridParameters") for ad in (first, *rest)] == [
        '{"flag":"1","memory":"1GB"}',
        '{"flag":"true","memory":"1GB"}',
        '{"flag":"1","memory":""}',
        None,
    ]
    assert first == {
        "GridRecipe": '{"executable":"e748fa3e","":""}',
        "JobUniverse": 5,
        "JobStatus": 1,
        "JobPrio": 0,
        "JobSubmitFile": f"{folder}/job.sub",
        "Iwd": str(folder),
        "Cmd": f"{folder}/job.sh",
        "TransferExecutable": True,
        "Arguments": "",
        "Environment": "",
        "In": "/dev/null",
        "Out": "out.7.0",
        "Err": "/dev/null",
        "RequestCpus": 1,
        "RequestMemory": 1024,
        "Flag": 1,
    }
    assert rest == [
        {"Out": "out.7.1", "Flag": True},
        {"Out": "out.7.2", "RequestMemory": None},
        {"Out": "/dev/null", "RequestMemory": None, "Flag": None, "Extra": "x"},
    ]


def test_a_fixed_attribute_wins_over_a_varying_command(describe):
    jobs = dry_run(describe("priority = $(Process)\n+jobprio = 9\nqueue 2"))
    assert [job["ad"]["JobPrio"] for job in jobs] == [9, 9]


def test_overrides_win_and_can_build_on_the_file(describe):
    text = "n = 1\nrequest_memory = 1\n+A = 1\nif defined fast\narguments = fast\nendif\nqueue $(n)"
    overrides = ("n=2", "RequestMemory=2GB", "+A=3", "fast=1", "arguments=$(arguments) -v")
    jobs = list(dry_run(describe(text, *overrides)))
    seen = [(job["argv"], job["ad"]["RequestMemory"], job["ad"]["A"]) for job in jobs]
    assert seen == [(["fast", "-v"], 2048, 3)] * 2


def test_every_pass_gives_the_same_jobs(describe, folder):
    description = describe(
        "arguments = $(n) $RANDOM_INTEGER(0, 1000000000000)\n"
        "queue 2 n from sh -c 'echo ran >> count; echo a' |"
    )
    one, other = argvs(description)
    assert one != other
    assert argvs(description) == [one, other]
    assert (folder / "count").read_text() == "ran\n"


def test_items_from_standard_input(describe, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"a\nb\n")))
    assert argvs(describe("arguments = $(Item)\nqueue from -")) == [["a"], ["b"]]


def test_included_output_is_kept_in_a_file(describe, folder):
    text = "include command into kept : echo arguments = {}\nqueue"
    assert argvs(describe(text.format("first"))) == [["first"]]
    assert argvs(describe(text.format("second"))) == [["first"]]


@pytest.mark.parametrize(
    "rows", [b"\xef\xbb\xbfa,1\r\n\r\nb,2\r\n,\r\n", b"a\t1\rb\t2", b" a , 1 \n\n\nb  2\n", b"a\x1f1\nb\x1f2"]
)
def test_item_lists_as_people_save_them(describe, folder, rows):
    (folder / "list").write_bytes(rows)
    assert argvs(describe("arguments = $(x)-$(y)\nqueue x, y from list")) == [["a-1"], ["b-2"]]


def test_a_comment_need_not_be_utf8_but_a_value_must(folder):
    (folder / "job.sub").write_bytes(b"# caf\xe9\nexecutable = job.sh\nqueue\narguments = caf\xe9\nqueue")
    jobs = Description.read("job.sub").jobs(1)
    assert next(jobs)["Arguments"] == ""
    with pytest.raises(SubmitError, match=r"line 4: .*UTF-8"):
        next(jobs)


def test_jobs_stream_and_each_file_is_looked_at_once(describe, monkeypatch):
    looked_at, stat = [], os.stat
    monkeypatch.setattr(os, "stat", lambda path, **options: looked_at.append(path) or stat(path, **options))
    jobs = describe(
        "transfer_input_files = in.txt, $(d)/x.dat\noutput = $(Process)\nqueue 5000000 d in a"
    ).jobs(1)
    assert list(itertools.islice(jobs, 100))[-1] == {"Out": "99"}
    assert len(looked_at) == len(set(looked_at)) == 4


def test_getenv_patterns(describe):
    environ = {"PATH": "/bin", "MYPATH": "it's here", "SECRET_PATH": "x", "HOME": "/h"}
    [job] = dry_run(describe('getenv = *path, !SECRET*\nenvironment = "PATH=/opt"\nqueue', environ=environ))
    assert job["env"] == {"PATH": "/opt", "MYPATH": "it's here"}


def test_shell(folder):
    [job] = dry_run(Description.parse("shell = wc 'a b' > \"$HOME\"/$(Process)\nqueue", source="job.sub"))
    assert job["argv"] == ["-c", "wc 'a b' > \"$HOME\"/0"]
    assert (job["ad"]["Cmd"], job["ad"]["TransferExecutable"]) == ("/bin/sh", False)


def test_text_that_looks_like_an_expression_stays_text(describe):
    assert argvs(describe("arguments = /Expr(1+1)/\nqueue")) == [["/Expr(1+1)/"]]


def test_dry_run_settles_only_what_the_job_determines(describe):
    text = "+A = B + ProcId\n+B = 2 * 3\n+C = time()\n+D = C + 1\n+E = isUndefined(Memory)\n"
    [job] = dry_run(describe(text + "periodic_remove = RequestCpus > 1\nqueue"))
    assert job["ad"]["A"] == 6
    assert all(job["ad"][name].startswith("/Expr(") for name in ("C", "D", "E", "PeriodicRemove"))


def test_paths_at_the_site_are_not_checked(describe):
    text = "executable = bin/sim\ninput = no/in\noutput = no/out\nshould_transfer_files = NO\n"
    [ad] = describe(text + "grid_resource = SLURM me@host:22\nqueue").jobs(1)
    assert (ad["Cmd"], ad["TransferExecutable"]) == ("bin/sim", False)
    assert (ad["JobUniverse"], ad["GridResource"]) == (9, "batch slurm me@host:22")


def test_credentials_get_absolute_paths(describe, folder):
    text = "use_x509userproxy = true\nscitokens_file = a/x.dat\nqueue"
    [ad] = describe(text, environ={"X509_USER_PROXY": "in.txt"}).jobs(1)
    assert (ad["x509userproxy"], ad["ScitokensFile"]) == (f"{folder}/in.txt", f"{folder}/a/x.dat")
