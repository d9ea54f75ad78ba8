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
        ("output = ~/out", "$ENV(HOME)"),
        ("input = ~/in", "$ENV(HOME)"),
        ("output_directory = ~", "$ENV(HOME)"),
        ('transfer_output_remaps = "a = ~/results/a"', "$ENV(HOME)"),
        ("transfer_input_files = a/*.dat", "* is not expanded"),
        ("request_cpus = ncpus\nncpus = 4", "write $(ncpus)"),
        ("request_memory = memory\nqueue memory in (1GB, 2GB)", "write $(memory)"),
        ("batch_runtime = long", "'long' is not a number"),
        ("output = $CHOICE(Process, a, nope)/out\nqueue 2", "no folder"),
        ("error = a", "is a folder"),
        ("stream_output = true\noutput = out\nopen_mode = append", "added in one piece"),
        ("log = nope/log", "no folder"),
        ("x509userproxy = nope", "no file"),
        ("universe = docker", "there is no image"),
        ("grid_resource = ec2 https://example.org", "not a supported kind"),
        ("grid_resource = batch slurm -oProxyCommand=x", "not a login"),
        ("batch_extra_submit_args = --comment 'open", "cannot be split"),
        ("batch_runtime = 1:30", "two ways"),
        ("batch_runtime = 3 months", "90m, 1:30:00"),
        ('+JobFlavour = "brunch"', "espresso"),
        ("request_memory = 999999999999999999 PB", "too large"),
        ("request_memroy = 4GB", "did you mean 'request_memory'"),
        ("container_image = python:3.12", "write docker://NAME"),
        ("container_image = a", "is a folder"),
        ("container_imag = in.txt", "did you mean 'container_image'"),
        ("docker_image = x\ncontainer_image = in.txt", "names another image"),
        ("container_image = in.txt\nuniverse = local", "runs in no container"),
        ("docker_image = ./x.sif", "for a file, use 'container_image'"),
        ("docker_network_type = none\ndocker_image = x", "on the node's network"),
        ("container_target_dir = w\ndocker_image = x", "an absolute path"),
        ("+SingularityImage = $(i)\nqueue i in (undefined, x)", "text in double quotes"),
        ("container_target_dir = /w", "there is no image"),
        ("+xcount = 8", "request_cpus"),
        ("+JobStatus = 5", "hold = true"),
        ("kill_sig = SIGUSR1", "SIGTERM"),
        ("want_job_networking = false", "not supported"),
        ("docker_send_credentials = true", "runs under Apptainer"),
        ("require_gpu = true", "did you mean 'require_gpus'?"),
        ("arguments = $(Node)\nuniverse = parallel\nmachine_count = 2", "first node only"),
        ("arc_rte = ENV/X", "batch_extra_submit_args"),
        ("box_oauth_permissions = read", "scitokens_file"),
        ("deferral_time = 3600", "not a time"),
        ("deferral_time = 2030-02-31", "not a time"),
        ("ouput = o", "did you mean 'output'?"),
        ("out = o", "did you mean 'output'?"),
        ("walltime = 2h", "did you mean 'batch_runtime'?"),
        ("request_memry = 8GB", "did you mean 'request_memory'?"),
        ("request_memry = 8000", "did you mean 'request_memory'?"),
        ("request_cpu = 2", "did you mean 'request_cpus'?"),
        ("request_gpu_memory = 8000", "did you mean 'gpus_minimum_memory'?"),
        ("request_fpgas = many", "not a number"),
        ("require_gpus = Capability > 7", "request_gpus = 1"),
        ("machine_count = 2", "universe = parallel"),
        ("grid_resource = batch slurm\nuniverse = vanilla", "universe = grid"),
        ("stdout = a\noutput = b", "another name for 'output'"),
        ("cluster = north", "rename it"),
        ("requirements = requirements.txt", "transfer_input_files"),
        ('requirements = "Memory > 4"', "remove the double quotes"),
        ("requirements = Machine =!= MachineAttrMachine1", "LastRemoteHost"),
        ("output = north:x", "only remaps and output_destination go to sites"),
        ("output = me@host:x", "no site has that name"),
        ('transfer_output_remaps = "x = host:/data"', "no site has that name"),
        ("output_destination = nroth:results", "the name of a site"),
        ("intermediate_files = .", "whole sandbox"),
        ("intermediate_files = d\ntransfer_output_files = d/log", "stays at the site"),
        ('intermediate_files = d/x\ntransfer_output_remaps = "d = north:d"', "keep one"),
        ("output_directory = in.txt/below", "cannot write in"),
        ("output_directory = a\noutput_destination = file:///tmp", "keep one"),
        ("use template : Nope", "templates/Nope.sub"),
        ("use feature : GPUs", "use template : NAME"),
        ("output = o  # the log", "a line of its own"),
        ("queue x in a b # both", "a line of its own"),
        ("arguments = -n\u00a05", "U+00A0"),
        ("arguments = \u201c-n 5\u201d", "curly quotes"),
        ("deferral_window = 5m", "deferral_time"),
        ("if false", "add 'endif'"),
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
        ("queue\noutput = b.out", "line 3: output: no job gets this"),
        ("arguments = $(Proces)\nqueue", r"did you mean \$\(process\)"),
        ("arguments = $(sampel)\nqueue sample in (a)", r"did you mean \$\(sample\)"),
        ("shell = ls\nqueue", "beside 'shell'"),
        ("executable =\nshell = echo $(hostname)\nqueue", "DOLLAR"),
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
        ("colour = red\nqueue 2", "colour: not a command, and not used as a macro"),
        ("nice_user = true\nqueue\nqueue", "nice_user: has no effect"),
        ("arg1 = a\narguments = $(arg1) $(arg2)\nqueue", "$(arg2) is not defined"),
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
        "kill_sig = SIGTERM\nrun_as_owner = true\nmachine_count = 1\nwant_graceful_removal = false",
        "outputs = a\nif false\narguments = $Fn(outputs)\nendif",
        "request_mem = 2GB\nrequest_memory = $(request_mem)\nmanifest = m\narguments = $(manifest)",
        "executable =\ncmd = ls\nargs = -l\nshell = $(cmd) $(args)",
        'output = out#1\narguments = "a # b \'1\u00a0m\'"\n+Note = "a # b"',
        "+Size = 4\nrequest_cpus = Size\nrequest_memory = TotalMemory\nrequest_disk = DiskUsage",
        "output = ~/out\ntransfer_output = false\nerror = err~",
        "output = 10:30.out\nerror = ./north:x",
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


def test_an_include_may_define_macros_for_other_files(describe, folder):
    (folder / "common").write_text("memory = 4GB\ninputs = a\n")
    description = describe("include : common\nqueue")
    assert len(list(description.jobs(1))) == 1
    (folder / "common").write_text("ouput = o\n")
    with pytest.raises(SubmitError, match="did you mean 'output'"):
        list(describe("include : common\nqueue").jobs(1))


def test_a_misspelt_override_of_a_macro_is_refused(describe):
    with pytest.raises(SubmitError, match="did you mean 'seed'"):
        list(describe("seed = 1\narguments = $(seed)\nqueue", "sed=2").jobs(1))


def test_a_skipped_heading_needs_no_warning(describe):
    description = describe("queue x, y from [1:] (\nx,y\n1,two words\n)")
    assert len(list(description.jobs(1))) == 1
    assert description.warnings == []
