"""What is refused or warned about, and that the message leads to the line."""

import pytest

from gridmanager.submit import SubmitError, limits

DOUBLING = "\n".join(f"m{n + 1} = $(m{n})$(m{n})" for n in range(50))
CHAIN = "\n".join(f"m{n + 1} = $(m{n})" for n in range(500))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("executable = nope", "no file"),
        ("executable = a", "no file"),
        ("input = nope", "no file"),
        ("input = $(f)\nqueue f in (in.txt, nope)", "(for f = 'nope')"),
        ("input = a", "is a folder"),
        ("transfer_input_files = in.txt a", "commas between names"),
        ("transfer_input_files = in.txt, nope", "no file"),
        ("transfer_input_files = a/x.dat, b/x.dat", "both arrive as 'x.dat'"),
        ("transfer_input_files = a/, b/", "both arrive as"),
        ("transfer_input_files = b/job.sh", "both arrive as 'job.sh'"),
        ("transfer_input_files = a/../in.txt\npreserve_relative_paths = true", "leave the sandbox"),
        ("input = https://example.org/x", "URL"),
        ("transfer_output_files = /etc/x", "outside the job's sandbox"),
        ("transfer_output_files = a/../../x", "outside the job's sandbox"),
        ('transfer_output_remaps = "a b"', "name = new name"),
        ("output = nope/out", "no folder"),
        ("output = $CHOICE(Process, a, nope)/out\nqueue 2", "no folder"),
        ("error = a", "is a folder"),
        ("log = nope/log", "no folder"),
        ("x509userproxy = nope", "no file"),
        ("universe = docker", "'docker' universe is not supported"),
        ("grid_resource = ec2 https://example.org", "not a supported kind"),
        ("grid_resource = batch slurm -oProxyCommand=x", "not a login"),
        ("batch_extra_submit_args = --comment 'open", "cannot be split"),
        ("batch_runtime = 01:00:00", "seconds"),
        ("request_memory = 999999999999999999 PB", "too large"),
        ("request_memroy = 4GB", "did you mean 'request_memory'"),
        ("container_image = x.sif", "not supported"),
        ("deferral_time = 5", "not supported"),
        ("+Iwd = 5", "text in double quotes"),
        ('+TransferOutput = "../x"', "outside the job's sandbox"),
        ('+Arguments = "\'open"', "quote"),
        ("arguments = a\0b", "NUL"),
        ("arguments = $(a)\na = $(b)\nb = $(a)", "a -> b -> a"),
        pytest.param(f"arguments = $(m50)\nm0 = x\n{DOUBLING}", "longer than the limit", id="doubling"),
        pytest.param(f"arguments = $(m500)\n{CHAIN}", "nested more than", id="chain"),
        pytest.param("arguments = " + "$(" * 5000, "nested more than", id="nesting"),
        (f"queue {limits.JOBS + 1}", "over the limit"),
        ("queue = 3", "queue 3"),
        ("error : too $(Cluster)", "too 1"),
    ],
)
def test_refused(describe, text, cause):
    with pytest.raises(SubmitError) as caught:
        list(describe(text + "\nqueue").jobs(1))
    assert str(caught.value).startswith("job.sub")
    assert "line 2" in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "job.sub: there is no 'queue'"),
        ("queue matching *.none", "line 2: no job is queued"),
        ("include : loop\nqueue", "loop, line 1: includes go past the limit"),
        ("include : /dev/zero\nqueue", "larger than the limit"),
        ("executable = crlf.sh\nqueue", "Windows line ends"),
    ],
)
def test_refused_files(describe, folder, text, message):
    (folder / "loop").write_text("include : loop\n")
    (folder / "crlf.sh").write_bytes(b"#!/bin/sh\r\n")
    with pytest.raises(SubmitError, match=message):
        list(describe(text).jobs(1))


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("ouput = o\nqueue 2", "did you mean 'output'?"),
        ("request_cpu = 2\nqueue 2", "did you mean 'request_cpus'?"),
        ("nice_user = true\nqueue\nqueue", "nice_user: not honoured"),
        ("require_gpus = Capability > 7\nqueue", "require_gpus: not honoured"),
        ("machine_count = 2\nqueue", "universe = parallel"),
        ("output = a.out\nqueue\noutput = b.out", "line 4: output: has no effect"),
        ("arguments = $(Proces)\nqueue", "$(Proces) is not defined"),
        ("+Owner = undefined\nqueue", "the queue sets this"),
        ("warning : mind the gap\nqueue", "line 2: mind the gap"),
    ],
)
def test_warned_once(describe, text, warning):
    description = describe(text)
    for cluster in (1, 2):
        list(description.jobs(cluster))
    [only] = description.warnings
    assert warning in only


@pytest.mark.parametrize(
    "text",
    [
        "notification = Never\nstream_output = false",
        "vm_name = a\narguments = $(vm_name) $(optional:)",
        "transfer_input_files = job.sh, ./in.txt, in.txt, a, b",
        "transfer_input_files = a/x.dat, b/x.dat\npreserve_relative_paths = true",
        pytest.param(f"arguments = $(m25)\nm0 = $(Item)\n{DOUBLING[: DOUBLING.index('m26')]}", id="empty"),
    ],
)
def test_accepted_in_silence(describe, text):
    description = describe(text + "\nqueue 2")
    assert len(list(description.jobs(1))) == 2
    assert description.warnings == []


def test_a_skipped_heading_needs_no_warning(describe):
    description = describe("queue x, y from [1:] (\nx,y\n1,two words\n)")
    assert len(list(description.jobs(1))) == 1
    assert description.warnings == []
