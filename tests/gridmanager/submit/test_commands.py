"""What commands and well-known attributes become in the ad."""

import datetime
import os
from pathlib import Path

import pytest

import classads
from gridmanager.submit import Description, NoJobs, attributes, dry_run, revise, values


@pytest.fixture
def ad(describe):
    def ad(text, *overrides):
        description = describe(f"{text}\nqueue", *overrides)
        (only,) = description.jobs(1)
        assert description.warnings == []
        return classads.ClassAd.from_json(only)

    return ad


def test_backslashes_are_kept(ad):
    """The values are those of `condor_submit -dry-run`."""
    job = ad(r"""
        requirements = regexp("^gpu\d+", Machine)
        +Dir = "a\temp"
        +Quoted = "say \"hi\" x"
        +End = "C:\dir\"
        +Two = "a\\b"
        v = "a\tb"
        +Made = "$STRING(v) $EVAL(v)"
        retry_until = regexp("\d", "1")
    """)
    assert classads.matches(job, classads.ClassAd({"Machine": "gpu7"}))
    assert not classads.matches(job, classads.ClassAd({"Machine": "gpud"}))
    assert [job[name] for name in ("Dir", "Quoted", "End", "Two", "Made")] == [
        *("a\\temp", 'say "hi" x', "C:\\dir\\", "a\\\\b", "a\\tb a\\tb")
    ]
    assert job["OnExitRemove"] is True


@pytest.mark.parametrize("name", ["a\\", 'a\\"b', '"', "a\\tb", 'x", "y'])
def test_a_matched_name_is_text_in_an_expression(describe, folder, name):
    (folder / "names").mkdir()
    (folder / "names" / name).touch()
    (job,) = dry_run(describe('+A = "$(f)"\n+B = strcat("$(f)", "!")\nqueue f matching names/*'))
    assert (job["ad"]["A"], job["ad"]["B"]) == (f"names/{name}", f"names/{name}!")


@pytest.mark.parametrize("text", ["a\\=b", "a\\", 'say \\"hi"', "two\nlines\t"])
def test_an_expression_can_be_written_as_a_command(ad, text):
    alone, joined = (classads.parse(form.format(classads.quote(text))) for form in ("{}", 'strcat({}, "!")'))
    job = ad(f"+A = {values.written(alone)}\n+B = {values.written(joined)}")
    assert (job["A"], job["B"]) == (text, f"{text}!")


def test_quotes_around_a_path_are_dropped(ad, folder):
    job = ad('output = "my out"\ninitialdir = "a"')
    assert (job["Out"], job["Iwd"]) == ("my out", f"{folder}/a")


def test_in_out_and_err_are_macros(ad):
    job = ad("in = a\nout = b\nerr = c\narguments = $(in) $(out) $(err)")
    assert [job[name] for name in ("In", "Out", "Err", "Arguments")] == [*[os.devnull] * 3, "a b c"]
    assert attributes(['Out="x"']) == {"Out": "x"}


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(
            (f"batch_runtime = {typed}", 5400)
            for typed in (
                "90m",
                "1:30:00",
                "01:30:00",
                "1.5 hours",
                "1h30m",
                "1 h, 30 min",
                '"90m"',
                "90 * 60",
            )
        ),
        ("batch_runtime = 0600", 600),
        ("batch_runtime = 2-01:00:00", 49 * 3600),
        ("batch_runtime = 100:00:00", 100 * 3600),
        ("batch_runtime = 2h\nallowed_job_duration = 1h", 3600),
        ("+MaxRuntime = 600", 600),
        ("+MaxRuntime = 10m", 600),
        ("+MaxWallTimeMins = 10", 600),
        ('+JobFlavour = "longlunch"', 7200),
        ('+JobFlavour = "espresso"\n+MaxRuntime = 7200', 7200),
        ('+JobFlavour = "espresso"\nbatch_runtime = 2h', 7200),
    ],
)
def test_time_limits(ad, text, seconds):
    assert ad(text)["BatchRuntime"] == seconds


def test_an_edit_can_raise_any_time_limit(describe):
    description = describe("allowed_job_duration = 60\nqueue")
    list(description.jobs(1))
    assert revise(description.record(), 1, {0: {}}, ["batch_runtime=2m"], False)[0]["BatchRuntime"] == 120


def test_a_deferral_is_settled_at_the_submit(ad):
    for text in ("deferral_time = +2h", "deferral_time = (time() + 7200)", "+DeferralTime = QDate + 7200"):
        job = ad(f"{text}\ndeferral_window = 5m\n+Now = $(SUBMIT_TIME)")
        assert (job["DeferralTime"] - job["Now"], job["DeferralWindow"]) == (7200, 300)
    assert (
        ad("deferral_time = 2030-01-31 18:00")["DeferralTime"]
        == datetime.datetime(2030, 1, 31, 18).timestamp()
    )


def test_gpu_commands_are_one_condition(ad):
    job = ad("""
        request_gpus = 1
        require_gpus = DeviceName == "a" || DeviceName == "b"
        gpus_minimum_capability = 7.5
        gpus_maximum_capability = 9
        gpus_minimum_memory = 16GB
        gpus_minimum_runtime = 12.1
    """)
    assert str(job.lookup("RequireGPUs")) == (
        '(DeviceName == "a" || DeviceName == "b") && Capability >= 7.5 && Capability <= 9'
        " && GlobalMemoryMb >= 16384 && MaxSupportedVersion >= 12010"
    )


def test_custom_resources(ad):
    job = ad("request_FPGAs = 2\nrequest_tpus = 1\nrequest_tape = 0")
    assert (job["RequestFPGAs"], job["GridCustomRequests"]) == (2, "FPGAs:2,tpus:1")


def test_a_template_gets_its_arguments_and_is_recorded(describe):
    """The first value is that of `condor_submit -dry-run`."""
    template = Path(os.environ["GRID_HOME"], "templates/Big.sub")
    template.parent.mkdir()
    template.write_text('+Z = "$(0)|$(1)|$(2)|$(3:d)|$(1?)|$(3?)|$(0#)|$(2+)"\n')
    description = describe("use Template : big(a, b c)\nqueue\nuse template : Big($(Process))\nqueue")
    expected = ["a, b c|a|b c|d|1|0|2|b c", "1|1||d|1|0|1|"]
    assert [job["Z"] for job in description.jobs(1)] == expected
    template.unlink()
    assert [job["Z"] for job in Description.replay(description.record()).jobs(1)] == expected


@pytest.mark.parametrize("statement", ["queue 0", "queue f matching *.none", "queue x from empty"])
def test_nothing_to_queue_is_no_mistake(describe, folder, statement):
    (folder / "empty").touch()
    with pytest.raises(NoJobs):
        list(describe(statement).jobs(1))
