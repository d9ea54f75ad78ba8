"""The two readers of a command line agree."""

import random
import subprocess
import sys

import pytest
import typer

from gridmanager.cli import fullparse, groups, quickparse

COMMANDS = [(group, name) for group in groups() for name in group.commands]
VALUES = ["1", "12.3", "0", "70000", "2.5", "a b", "k=v", "", "-", "--", "-1", "-aj", "--he", "--no-submit"]


def lines(command, chance):
    spellings = [
        spelling
        for name, field in command.fields().items()
        if field.declaration.is_option
        for spelling in field.declaration.names or ["--" + name.replace("_", "-")]
    ]
    for _ in range(60):
        words = chance.choices(VALUES[:3], k=chance.randrange(3))
        for spelling in chance.choices(spellings or ["-x"], k=chance.randrange(3)):
            value = chance.choice(VALUES)
            at = chance.randrange(len(words) + 1)
            words[at:at] = chance.choice([[spelling], [spelling, value], [f"{spelling}={value}"], [value]])
        yield words


def test_a_line_that_is_read_quickly_means_what_it_does_to_typer():
    calls, chance, read = [], random.Random(1), set()
    full = typer.main.get_command(fullparse.make_app(groups(), calls.append))
    for group, name in COMMANDS:
        for words in lines(group.commands[name], chance):
            if call := quickparse.parse(group, line := [*filter(None, [group.name]), name, *words]):
                full(line, standalone_mode=False)
                assert calls.pop() == call, line
                read.add(name)
    assert read >= {"q", "submit", "run", "sbatch", "wait", "logs", "start"}


@pytest.mark.parametrize("line", ["q --help", "sbatch -h", "q --limit 0", "q --lim 1", "logs", "logs 1 2"])
def test_help_and_mistakes_are_left_to_typer(line):
    assert quickparse.parse(groups(line.split())[0], line.split()) is None


def test_a_usual_command_imports_nothing_slow():
    program = (
        "import sys; from gridmanager.cli import groups; groups(['q']), groups(['dag']); print(*sys.modules)"
    )
    imported = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "gridmanager.client" in imported.stdout.split()
    assert not {"typer", "http.client", "ssl", "inspect", "rich"} & set(imported.stdout.split())
