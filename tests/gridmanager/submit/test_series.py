"""A series gives the jobs, and the errors, that making them one by one does."""

import pytest

from gridmanager.client import series
from gridmanager.submit import Description, SubmitError, description

ALIKE = [
    "",
    "arguments = \"-n 'a $(Process)' $(Step)-$(Row)\"\noutput = out.$(JobId)\nerror = $(ProcId)",
    "n = x$(Process)\nenvironment = N=$(n)\narguments = $ENV(NONE:a) $(n) $(undefined) http://h/$(n)",
    'transfer_output_files = o.$(Process), b\ntransfer_output_remaps = "b = sub/b.$(Process)"',
    "step = 7\narguments = $(Process) $(Step)",
    "hold = true\nlog = all.log\noutput = sub/$(Process).txt",
]
UNALIKE = [
    "arguments = $INT(Process,%04d)",
    "arguments = $RANDOM_INTEGER(1, 9)",
    "a77 = special\narguments = $(a$(Process))",
    "hold = $(Process) == 77",
    "request_memory = 1$(Process)",
    "+Mine = $(Process)",
    "log = $(Process).log",
    'transfer_output_remaps = "b = https://h/$(Process)"',
    f"arguments = {series.NUMBER} $(Process)",
]


def described(folder, lines):
    (folder / "sub").mkdir(exist_ok=True)
    return Description.parse(f"executable = /bin/true\n{lines}\nqueue 130\n", source="j", directory=folder)


@pytest.mark.parametrize("lines", ALIKE + UNALIKE)
def test_a_series_has_the_same_jobs(lines, tmp_path, monkeypatch):
    def whole():
        first, *others = subject.jobs(4)
        return [first | own for own in ({}, *others)]

    monkeypatch.setattr(series, "LONGEST", 50)
    subject = described(tmp_path, lines)
    assert len(list(subject.in_series(4))) == (4 if lines in ALIKE else 130)
    jobs = whole()
    monkeypatch.setattr(description, "SHORTEST", 1000)
    assert jobs == whole()
    assert subject.queued == len(jobs) == 130


@pytest.mark.parametrize(
    ("lines", "folders", "error"),
    [
        ("output = out.$(Process)", ["out.77"], "out.77.* is a folder"),
        ("error = $(Process)/err", [str(n) for n in range(77)], "no folder .*77"),
    ],
)
def test_one_jobs_mistake_is_found(lines, folders, error, tmp_path):
    for name in folders:
        (tmp_path / name).mkdir()
    with pytest.raises(SubmitError, match=error):
        list(described(tmp_path, lines).in_series(1))
