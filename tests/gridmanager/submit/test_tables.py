"""`queue … from` reads a table as a spreadsheet shows it, and a list as HTCondor does."""

import csv
import io
import random
import subprocess

import pytest

from gridmanager.submit import Description, SubmitError, dry_run

QUOTED = "arguments = \"'$(a)' '$(b)'\""
BARE = "arguments = $(a) $(b)"
ROWS = [["x", "1"], ["y", "2"]]


@pytest.fixture
def jobs(tmp_path):
    def jobs(table, queue="a, b from t.csv", commands=QUOTED):
        (tmp_path / queue.split()[-1]).write_bytes(table.encode())
        program = "" if "shell" in commands else "executable = /bin/echo"
        text = f"{program}\n{commands}\nqueue {queue}"
        return list(dry_run(Description.parse(text, source="job.sub", directory=tmp_path)))

    return jobs


def argv(jobs):
    return [job["argv"] for job in jobs]


@pytest.mark.parametrize("name", ["t.csv", "t.txt"])
@pytest.mark.parametrize(
    "table",
    [
        "x,1\ny,2",
        "x, 1\r\ny , 2\r\n",
        "x 1\ny   2\n",
        "x\t1\ny\t2\n",
        "x;1\ny;2\n",
        '\ufeff"x","1"\n"y","2"\n',
        "a,b\nx,1\ny,2\n",
        "A;B\n\nx;1\n;\ny;2\n;\n",
        "a b\nx 1\ny 2\n",
        "b,note,a\n1,first,x\n2,,y\n",
        "My study,\n,\na,b\nx,1\ny,2\n",
        "Runs of 3 May\n\na\tb\nx\t1\ny\t2\n",
        "sep=;\nx;1\ny;2\n",
        "sep=|\na|b\nx|1\ny|2\n",
        "# a comment, with a comma\nx,1\n# another\ny,2\n",
        ",a,b\n0,x,1\n1,y,2\n",
        ",,\n,a,b\n,x,1\n,y,2\n",
        "Details,Values\na,b\nx,1\na,b\ny,2\n",
        "```csv\na,b\nx,1\ny,2\n```\n",
        "x,1,,\ny,2,,\n",
    ],
)
def test_however_it_is_saved(jobs, table, name):
    assert argv(jobs(table, f"a, b from {name}")) == ROWS


@pytest.mark.parametrize(
    ("table", "name", "rows"),
    [
        ('x,"lasso, weak"\n', "t.csv", [["x", "lasso, weak"]]),
        ('"lasso, weak",2\n', "t.txt", [["lasso, weak", "2"]]),
        ("lasso, weak\t2\n", "t.tsv", [["lasso, weak", "2"]]),
        ("\t2\nx\t\n", "t.tsv", [["", "2"], ["x", ""]]),
        ("0,5;1,5\n", "t.csv", [["0,5", "1,5"]]),
        ("my file, 3\n", "t.txt", [["my file", "3"]]),
        ('"two\nlines",2\n', "t.csv", [["two\nlines", "2"]]),
        ("it's,C:\\\n", "t.csv", [["it's", "C:\\"]]),
        ("$ENV(HOME),$$(Machine)\n", "t.csv", [["$ENV(HOME)", "$$(Machine)"]]),
        ("$ENV(HOME) $$(Machine)\n", "t.txt", [["$ENV(HOME)", "$$(Machine)"]]),
        ("#ff0000,1\n", "t.csv", [["#ff0000", "1"]]),
        ("x -n 1 -v\ny\n", "t.txt", [["x", "-n", "1", "-v"], ["y"]]),
        ("x,-n 1 -v\n", "t.csv", [["x", "-n", "1", "-v"]]),
        ("x,1,2,3\n", "t.txt", [["x", "1,2,3"]]),
        ("x 1,2\ny 3\n", "t.txt", [["x", "1,2"], ["y", "3"]]),
        ("sep= \nx 1,2\n", "t.txt", [["x", "1,2"]]),
        ("baseline none\nlasso 0.1\n", "t.txt", [["baseline", "none"], ["lasso", "0.1"]]),
    ],
)
def test_a_cell_is_one_argument_and_a_list_gives_words(jobs, table, name, rows):
    assert argv(jobs(table, f"a, b from {name}", BARE)) == rows


@pytest.mark.parametrize(
    ("table", "queue", "phrase"),
    [
        ("method,rate\nx,1\ny,2\n", "a, b from t.csv", r"looks like a heading.*\[1:\].*\[0:\]"),
        ("method rate\nx 1\ny 2\n", "a, b from t.txt", "looks like a heading"),
        ("My study\nx,1\ny,2\n", "a, b from t.csv", "looks like a title"),
        ("x;1,5\n", "a, b from t.csv", "at commas or at semicolons"),
        ("lasso weak,2\n", "a, b from t.txt", "at its commas or at its spaces"),
        ('x,1\n"y,2\n', "a, b from t.csv", "double quote"),
        ("x\t1\t2\n", "a, b from t.tsv", "3 cells for 2 variables"),
        ('"x y" 1\n', "a, b from t.txt", "inside its quotes"),
        ("a,b\nx,1\ny,2\nTotal,3\n", "from t.csv", "looks like totals"),
        ("x|1\n", "a, b from t.csv", r"sep=\|"),
        ("x,lasso weak\n", "a, b from t.csv", "one argument or several"),
        ("a,b,output\nx,1,o\n", "from t.csv", "named like a submit command"),
        ("a,b,A\nx,1,o\n", "from t.csv", "two columns"),
        ("a,b\nx,1,2\n", "from t.csv", "more cells than the heading"),
        ("c,d\nx,1\n", "from t.csv", "none of the table's columns: c, d"),
    ],
)
def test_what_is_ambiguous_is_refused(jobs, table, queue, phrase):
    with pytest.raises(SubmitError, match=phrase):
        jobs(table, queue, BARE)


def test_a_slice_counts_the_heading(jobs):
    commands = "arguments = $(a) $(Row)"
    assert argv(jobs("a,b\nx,1\ny,2\n", "a, b from t.csv", commands)) == [["x", "0"], ["y", "1"]]
    for table in ("a,b\nx,1\ny,2\n", "method,rate\nx,1\n\ny,2\n"):
        assert argv(jobs(table, "a, b from [1:] t.csv", commands)) == [["x", "1"], ["y", "2"]]
        assert argv(jobs(table, "a, b from [2:] t.csv", commands)) == [["y", "2"]]
    assert argv(jobs("method,rate\nx,1\n", "a, b from [0:] t.csv")) == [["method", "rate"], ["x", "1"]]


def test_a_heading_names_the_variables_unless_the_file_uses_item(jobs):
    table = "Study 4;\n;\nSample;Learning rate (Hz)\nmy x;0,5\n"
    assert argv(jobs(table, "from t.csv", "arguments = $(sample) $(learning_rate_hz)")) == [["my x", "0,5"]]
    assert argv(jobs("a,b\nx,1\n", "from t.txt", "arguments = $(Item)")) == [["a,b"], ["x,1"]]
    assert argv(jobs("x,1\n", "from t.csv", "arguments = $(Item)")) == [["x,1"]]
    assert argv(jobs('name\n"x, y"\n', "name from t.csv", "arguments = $(name)")) == [["x, y"]]


def test_an_empty_cell_can_stand_for_a_default_or_for_nothing(jobs):
    assert argv(jobs(";;x\n", "a, b, c from t.csv", "arguments = $(a:1) $(b:) $(c)")) == [["1", "x"]]


def test_rows_in_the_submit_file_may_refer_to_macros(tmp_path):
    text = 'executable = /bin/echo\nn = 5\narguments = $(x) $(y)\nqueue x, y from (\nX,Y\n"a b",$(n)\n1,2,\n)'
    assert argv(dry_run(Description.parse(text, source="job.sub"))) == [["a b", "5"], ["1", "2"]]


def test_a_matched_name_stays_text(jobs, tmp_path):
    names = sorted(["x$(y)z.in", "two words.in", "it's;.in", "$$(Machine).in"])
    for name in names:
        (tmp_path / name).write_text("")
    description = "executable = /bin/cat\narguments = $(f) $Fn(f)\nqueue f matching *.in"
    made = dry_run(Description.parse(description, source="job.sub", directory=tmp_path))
    assert argv(made) == [[name, name.removesuffix(".in")] for name in names]


USES = {
    "bare": ("arguments = $(a) $(b) $(c)", lambda job: job["argv"]),
    "quoted": ("arguments = \"'$(a)' '$(b)' '$(c)'\"", lambda job: job["argv"]),
    "variables": (
        "environment = \"a=$(a) b='$(b)' c=$(c)\"",
        lambda job: [job["env"][name] for name in "abc"],
    ),
    "attributes": (
        '+A = "$(a)"\n+B = "$(b)"\n+C = "$(c)"',
        lambda job: [job["ad"][name].replace("$$(DOLLARDOLLAR)", "$$") for name in "ABC"],
    ),
    "shell": (
        "shell = printf '%s\\0' ''$(a) '$(b)' \"$(c)\"",
        lambda job: subprocess.check_output(["sh", *job["argv"]]).decode().split("\0")[:-1],
    ),
}
PIECES = [
    "x",
    "é",
    "1",
    "0,5",
    " ",
    ",",
    ";",
    "\t",
    "\n",
    '"',
    "'",
    "\\",
    "$(a)",
    "$$(b)",
    "`id`",
    "=",
    "*",
    "#",
]


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("delimiter", ",;\t")
def test_a_table_that_csv_writes_reaches_the_program_cell_for_cell(jobs, use, delimiter):
    choose, (commands, seen), refused = random.Random(use + delimiter), USES[use], 0

    def cell():
        return "".join(choose.choices(PIECES, k=choose.randint(1, 4))).strip(" ").lstrip("# ") or "z"

    for _ in range(60):
        rows, heading = [[cell() for _ in "abc"] for _ in range(choose.randint(1, 3))], choose.random() < 0.5
        text = io.StringIO()
        quoting = choose.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([list("abc")] * heading + rows)
        queue = "from t.csv" if heading and choose.random() < 0.5 else "a, b, c from t.csv"
        try:
            made = jobs(text.getvalue(), queue, commands)
        except SubmitError:
            assert not heading, text.getvalue()
            refused += 1
        else:
            assert list(map(seen, made)) == rows, text.getvalue()
    assert refused < 10


@pytest.mark.parametrize("command", ["arguments", "shell"])
def test_a_heading_as_typed_is_no_macro(jobs, command):
    with pytest.raises(SubmitError, match=r"for that column, write \$\(rate_hz\)"):
        jobs("Rate (Hz),Seed\n5,1\n", "from t.csv", f"{command} = run $(Rate (Hz)) $(seed)")


def test_a_table_in_another_encoding_is_named_as_the_cause(tmp_path):
    (tmp_path / "t.csv").write_bytes("Name\nMüller's\n".encode("cp1252"))
    with pytest.raises(SubmitError, match="save its table as CSV UTF-8"):
        text = "shell = echo $(name)\nqueue from t.csv"
        list(dry_run(Description.parse(text, source="job.sub", directory=tmp_path)))
