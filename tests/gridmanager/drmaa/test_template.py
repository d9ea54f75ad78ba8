from datetime import datetime

import pytest

from gridmanager import drmaa
from gridmanager.drmaa.commands import translate
from gridmanager.drmaa.timestamps import moment

NOW = datetime.fromisoformat("2025-01-31T12:00Z").timestamp()


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("13:00 +00:00", "2025-01-31T13:00Z"),
        ("11:59:30 +00:00", "2025-02-01T11:59:30Z"),
        ("30 09:00 +00:00", "2025-03-30T09:00Z"),
        ("02/29 00:00 +05:30", "2028-02-29T00:00+05:30"),
        ("24/01/01 00:00 +00:00", "2124-01-01T00:00Z"),
        ("2002/09/03 16:47:27 -07:00", "2002-09-03T23:47:27Z"),
        ("2030/06/01 08:00", "2030-06-01T08:00"),
    ],
)
def test_a_partial_timestamp_is_the_next_such_time(text, meant):
    assert moment(text, NOW) == datetime.fromisoformat(meant).timestamp()


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("startTime", "tomorrow", drmaa.InvalidAttributeFormatException),
        ("startTime", "02/30 10:00", drmaa.InvalidAttributeValueException),
        ("hardWallclockTimeLimit", -1, drmaa.InvalidAttributeFormatException),
        ("args", "a b", drmaa.InvalidAttributeValueException),
        ("jobEnvironment", {"A=B": "c"}, drmaa.InvalidAttributeValueException),
        ("jobSubmissionState", "hold", drmaa.InvalidAttributeValueException),
        ("transferFiles", "x", drmaa.InvalidAttributeValueException),
        ("nativeSpecification", "fast", drmaa.InvalidAttributeValueException),
        ("workingDirectory", drmaa.PLACEHOLDER_WD, drmaa.InvalidAttributeValueException),
    ],
)
def test_a_bad_value_is_refused_by_name(name, value, error):
    with pytest.raises(error, match=name):
        translate(drmaa.JobTemplate(remoteCommand="true", **{name: value}), None, None)


def test_a_template_as_ads():
    with drmaa.JobTemplate(
        remoteCommand=b"$drmaa_hd_ph$/bin/fit",
        args=[1, "n=$drmaa_incr_ph$"],
        outputPath="node7:/scratch/out",
        jobCategory='big "one"',
        hardWallclockTimeLimit="1:30:00",
        hardRunDurationLimit=6000,
        softWallclockTimeLimit=60,
        email=["me@example.org"],
        blockEmail=True,
        nativeSpecification="request_cpus=4 +Stage=2 -l 'h_vmem=4G,x=$(y)' -q long",
    ) as template:
        template.args.append("a copy, as in the drmaa package")
        description = translate(template, range(3, 6, 2), "north")
    first, second = description.jobs(1)
    expected = {
        "Cmd": "~/bin/fit",
        "Arguments": "1 n=3",
        "RemoteIwd": "~/.",
        "Out": "/scratch/out",
        "TransferOut": False,
        "JobCategory": 'big "one"',
        "BatchRuntime": 5400,
        "EstimatedRuntime": 60,
        "RequestCpus": 4,
        "Stage": 2,
        "BatchExtraSubmitArgs": "-l 'h_vmem=4G,x=$(y)' -q long",
        "GridSite": "north",
    }
    assert {name: first[name] for name in expected} == expected
    assert second == {"Arguments": "1 n=5", "Environment": "DRMAA_INDEX=5", "GridParameters": '{"index":"5"}'}
    assert not description.warnings
    with pytest.raises(drmaa.InvalidJobTemplateException):
        template.jobName = "deleted"
