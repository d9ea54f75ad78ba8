import pytest

from classads.arguments import split_arguments
from gridmanager.submit import SubmitError, attributes, command_ad


@pytest.mark.parametrize(
    ("assignment", "ad"),
    [
        ("request_memory=4GB", {"RequestMemory": 4096}),
        ("RequestMemory=4096", {"RequestMemory": 4096}),
        ("batch_queue=long", {"BatchQueue": "long"}),
        ('BatchQueue="long"', {"BatchQueue": "long"}),
        ("batch_queue=", {"BatchQueue": None}),
        ("output=", {"Out": "/dev/null"}),
        ("+Foo=1", {"Foo": 1}),
        ("Foo=Bar + 1", {"Foo": "/Expr(Bar + 1)/"}),
        ("jobprio=5", {"JobPrio": 5}),
        ("JobMaxRetries=5", {"JobMaxRetries": 5}),
        ('TransferOutput="a"', {"TransferOutput": "a"}),
    ],
)
def test_attributes(assignment, ad):
    assert attributes([assignment]) == ad


@pytest.mark.parametrize(
    ("assignment", "cause"),
    [
        ("request_memory", "KEY=VALUE"),
        ("request_memory=2 gigs", "not an amount"),
        ("batch_qeue=long", "did you mean 'batch_queue'"),
        ("nice_user=true", "has no effect"),
        ("JobStatus=4", "the queue sets this"),
        ("output=out.$(Process)", "outside a submit file"),
    ],
)
def test_refused(assignment, cause):
    with pytest.raises(SubmitError, match=cause):
        attributes([assignment])


def test_a_command_is_taken_word_for_word(folder):
    words = ["$(Process)", "it's", "", '"a  b"\n']
    ad = command_ad(["echo", *words], ["request_cpus=2"])
    assert split_arguments(ad["Arguments"]) == words
    assert (ad["Cmd"], ad["TransferExecutable"], ad["RequestCpus"]) == ("echo", False, 2)
    assert ad["Iwd"] == str(folder)


def test_only_a_relative_path_is_transferred(folder):
    ad = command_ad(["./job.sh"])
    assert (ad["Cmd"], ad["TransferExecutable"]) == (f"{folder}/job.sh", True)
    assert command_ad(["/opt/sim"])["TransferExecutable"] is False
    with pytest.raises(SubmitError, match="no file"):
        command_ad(["./nope"])
