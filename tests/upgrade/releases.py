"""The released versions, taken from this repository's history."""

import contextlib
import subprocess
import sys
from pathlib import Path

RELEASES = {
    "0.1.0": "09c626a",
}
"""The commit of each. A queue that any of them wrote must open today."""


@contextlib.contextmanager
def installed(version, folder, grid):
    """Within the block, the researcher's `grid`, and all that it starts, is that release's code."""
    archive = subprocess.run(
        ["git", "archive", RELEASES[version]], cwd=Path(__file__).parent.parent.parent, capture_output=True
    )
    assert not archive.returncode, f"this clone lacks the commit of {version}: run git fetch --unshallow"
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    today, grid.env = grid.env, grid.env | {"PYTHONPATH": str(folder)}
    where = [sys.executable, "-P", "-c", "import gridmanager; print(gridmanager.__file__)"]
    assert subprocess.check_output(where, env=grid.env, text=True).startswith(str(folder))
    try:
        yield
    finally:
        grid.env = today
