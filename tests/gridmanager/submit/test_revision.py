"""An edit gives the jobs that a fresh submit with the same overrides would give."""

import random

import pytest

from gridmanager.attributes import INHERITED, OVERRIDES
from gridmanager.submit import Description, SubmitError, revise

LINES = [
    "arguments = --rate $(rate) $(x) $(Process)",
    "output = out/$(x).$(Step)",
    "error = $(output).err",
    'environment = "A=$(x) B=$ENV(COLOUR)"',
    "getenv = COLOUR, SIZE",
    "max_retries = 3",
    "retry_until = 7",
    "success_exit_code = 2",
    "on_exit_remove = ExitCode == 9",
    "request_memory = $INT(rate) GB",
    "log = events",
    "initialdir = out",
    "+Point = $(Row)",
    "transfer_input_files = $(table)",
    "if $(careful:false)\nrequest_cpus = 4\nendif",
]
EDITS = [
    "arguments=$(arguments) -v",
    "arguments=",
    "output=$(output).again",
    'environment="C=$(x)"',
    "getenv=false",
    "getenv=SIZE",
    "max_retries=5",
    "retry_until=",
    "success_exit_code=0",
    "rate=3",
    "request_memory=1GB",
    "+Point=$(Row) + 100",
    "log=other",
    "priority=$(Process)",
]


def whole(description):
    first, *rest = description.jobs(7)
    return [without_none(ad) for ad in (first, *(first | own for own in rest))]


def without_none(ad):
    return {name: value for name, value in ad.items() if value is not None and name != OVERRIDES}


def edited(record, ads, procs, words):
    edits = revise(record, 7, {proc: ads[proc] for proc in procs}, words, False)
    return [ad | edits.get(proc, {}) for proc, ad in enumerate(ads)]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "red")
    monkeypatch.setenv("SIZE", "9")
    (tmp_path / "out/out").mkdir(parents=True)
    (tmp_path / "table").write_text("a\nb\nc\n")
    return tmp_path


@pytest.mark.parametrize("seed", range(60))
def test_edits_equal_a_fresh_submit(folder, seed):
    choose = random.Random(seed)
    lines = [
        "executable = /bin/true",
        "rate = 2",
        f"table = {folder}/table",
        "description = $(rate) $(table)",
    ]
    lines += [line for line in LINES if choose.random() < 0.7 or line.startswith("output")]
    (folder / "job.sub").write_text("\n".join([*lines, "queue 2 x from table"]))
    ads = whole(description := Description.read("job.sub"))
    history = [[] for _ in ads]
    for _ in range(3):
        words, procs = (
            choose.sample(EDITS, choose.randint(1, 2)),
            choose.sample(range(6), choose.randint(1, 6)),
        )
        ads = edited(description.record(), ads, procs, words)
        for proc in procs:
            history[proc] += words
    for proc, words in enumerate(history):
        assert without_none(ads[proc]) == whole(Description.read("job.sub", words))[proc], words


def test_an_edit_needs_neither_the_files_nor_the_variables_of_the_submit(folder, monkeypatch):
    (folder / "job.sub").write_text(
        "executable = /bin/true\narguments = $(x) $(f) $ENV(COLOUR) $RANDOM_INTEGER(1, 9999)\n"
        "f = table\nqueue x from table\nqueue f matching tab*\n"
    )
    ads = whole(description := Description.read("job.sub"))
    for name in ("job.sub", "table"):
        (folder / name).unlink()
    monkeypatch.setenv("COLOUR", "blue")
    after = edited(description.record(), ads, range(4), ["arguments=$(arguments) -v"])
    assert [ad["Arguments"] for ad in after] == [ad["Arguments"] + " -v" for ad in ads]


def test_a_record_holds_no_inherited_variable(folder):
    (folder / "job.sub").write_text("executable = /bin/true\ngetenv = true\nqueue\n")
    (ad,) = whole(description := Description.read("job.sub"))
    assert "COLOUR=red" in ad[INHERITED] and not ad["Environment"]
    assert "red" not in str(Description.replay(description.record())._sources.seen).replace(str(folder), "")


def test_the_later_of_an_attribute_and_its_command_is_meant(folder):
    (folder / "job.sub").write_text("executable = /bin/true\nrequest_memory = 1GB\nqueue\n")
    ads = whole(description := Description.read("job.sub"))
    for word, memory in (("RequestMemory=5", 5), ("request_memory=1GB", 1024), ("+RequestMemory=6", 6)):
        ads = edited(description.record(), ads, [0], [word])
        assert ads[0]["RequestMemory"] == memory


@pytest.mark.parametrize(
    ("word", "phrase"),
    [
        ("arguments=$(argumnets) -v", "is not defined"),
        ("request_memry=1GB", "request_memory"),
        ("count=1", "has no job 7.2"),
        ("shell=true", "beside 'shell'"),
    ],
)
def test_a_mistake_is_refused(folder, word, phrase):
    (folder / "job.sub").write_text("executable = /bin/true\ncount = 3\nqueue $(count)\n")
    ads = whole(description := Description.read("job.sub"))
    with pytest.raises(SubmitError, match=phrase):
        edited(description.record(), ads, range(3), [word])


def test_with_no_description_nothing_can_be_built_on():
    with pytest.raises(SubmitError, match="has no submit file"):
        revise(None, 7, {0: {}}, ["arguments=$(arguments) -v"], False)


@pytest.mark.parametrize(
    ("used", "word", "expected"),
    [
        ("$(file) $(rate)", "rate=7", ["a.txt 7", "'b c.txt' 7"]),
        ("$(file) $(rate)", "rate=$(rate)0", ["a.txt 10", "'b c.txt' 20"]),
        ("$(file) $(rate)", "file=$Fn(file).bak", ["a.bak 1", "'b c.bak' 2"]),
        ("$(file) $(rate)", "arguments=--help", ["--help", "--help"]),
    ],
)
def test_an_override_wins_over_a_table_and_leaves_its_rows(folder, used, word, expected):
    (folder / "t.csv").write_text("file,rate\na.txt,1\nb c.txt,2\n")
    (folder / "job.sub").write_text(f"executable = /bin/echo\narguments = {used}\nqueue from t.csv\n")
    ads = whole(description := Description.read("job.sub"))
    assert [ad["Arguments"] for ad in edited(description.record(), ads, [0, 1], [word])] == expected
    assert [ad["Arguments"] for ad in whole(Description.read("job.sub", [word]))] == expected


def test_a_misspelt_macro_does_not_pass_for_an_attribute(folder):
    text = "executable = /bin/echo\narguments = $(learning_rate)\n+LearningRate = 1\nlearning_rate = 1\nqueue"
    (folder / "job.sub").write_text(text)
    ads = whole(description := Description.read("job.sub"))
    with pytest.raises(SubmitError, match="did you mean 'learning_rate'"):
        edited(description.record(), ads, [0], ["lerning_rate=2"])
    assert edited(description.record(), ads, [0], ["LearningRate=2"])[0]["LearningRate"] == 2
