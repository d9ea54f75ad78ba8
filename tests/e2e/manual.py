"""The examples of docs/guides/extending.md, installed as its reader would install them."""

import re
from pathlib import Path

from tests.testbeds.machine import write_file

PAGE = Path(__file__).parents[2] / "docs/guides/extending.md"


def examples(heading):
    """The text of each block in that section, by the file's name in its first comment."""
    (section,) = (part for part in PAGE.read_text().split("\n## ") if part.startswith(f"{heading}\n"))
    blocks = re.findall(r"^```\w+\n(.*?)^```", section, re.M | re.S)
    return {re.search(r"^# (\S+)$", block, re.M)[1]: block for block in blocks}


def home(grid):
    return Path(grid.env["HOME"])


def program(grid, name, text):
    """Put a program in ~/hooks."""
    (home(grid) / "hooks").mkdir(exist_ok=True)
    write_file(home(grid) / "hooks" / name, text if text.startswith("#!") else f"#!/bin/sh\n{text}\n", 0o755)


def install(grid, heading):
    """Install the section's programs, and return its settings."""
    files = examples(heading)
    for name in [name for name in files if name.startswith("~/hooks/")]:
        program(grid, name.removeprefix("~/hooks/"), files.pop(name))
    (settings,) = files.values()
    return settings


def configure(grid, *texts):
    grid.home.mkdir(exist_ok=True)
    (draft := grid.home / "config.new").write_text("\n".join([*texts, '[pool]\nlisten = "127.0.0.1"\n']))
    draft.replace(grid.home / "config.toml")


def lines(path):
    return path.read_text().splitlines() if path.exists() else []
