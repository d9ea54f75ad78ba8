import re
import shlex
from pathlib import Path

import pytest
import typer

from gridmanager.cli import fullparse, groups
from gridmanager.errors import UserError


def walk(command, words):
    yield " ".join(words), command
    for name, below in getattr(command, "commands", {}).items():
        if not below.hidden:
            yield from walk(below, [*words, name])


COMMANDS = dict(walk(typer.main.get_command(fullparse.make_app(groups(), print)), ["grid"]))


def check(line):
    """The line names a command, and only options that it has."""
    words = shlex.split(line.partition(" -- ")[0], comments=True)
    name = max((name for name in COMMANDS if name.split() == words[: name.count(" ") + 1]), key=len)
    assert not getattr(COMMANDS[name], "commands", None), line
    options = {option for parameter in COMMANDS[name].params for option in parameter.opts}
    assert {word for word in words if re.match(r"--?[a-z]", word)} <= options, line


@pytest.mark.parametrize("name", COMMANDS)
def test_each_help_has_a_true_example(name):
    example = re.search(rf"Example: (.*\b)?({name} ?.*)", COMMANDS[name].help)
    assert example
    check(example[2])


def test_an_unknown_option_of_a_submit_may_be_the_scripts():
    with pytest.raises(UserError, match=r"No such option: --lr.* go after `--`"):
        fullparse.parse(groups(["submit"]), ["submit", "x.py", "--lr", "3"])


@pytest.mark.parametrize("page", ["guides/getting-started", "reference/commands", "concepts/file-transfer"])
def test_the_manual_shows_true_commands(page):
    lines = re.findall(r"(?m)^grid .*", (Path(__file__).parents[3] / f"docs/{page}.md").read_text())
    assert lines
    for line in lines:
        check(line)
