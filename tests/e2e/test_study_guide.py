"""docs/guides/studies.md, followed as its reader would, and the same at full size on real Slurm."""

import csv
import io
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from tests.e2e.test_limits import CONFIG
from tests.researcher import GRID
from tests.testbeds import Cluster, Slurm
from tests.testbeds.machine import make_folder

PAGE = Path(__file__).parents[2] / "docs/guides/studies.md"


def follow(grid):
    """Write each file that the guide shows and run each of its commands, in order. Returns their output."""
    said, env = "", grid.env | {"PATH": f"{GRID.parent}:{grid.env['PATH']}"}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.M | re.S):
        if file := re.fullmatch(r"# (\S+)\n(.*)", text, re.S):
            grid.write(*file.groups())
        elif language == "sh":
            done = subprocess.run(
                ["sh", "-ec", text], cwd=grid.folder, env=env, capture_output=True, text=True
            )
            assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
            said += done.stdout
    return said


def test_the_guide(grid):
    said = " ".join(follow(grid).split())
    assert "1.1 45 20 40.8 completed 0 local" in said
    assert "results/3.json was written by job 2.0 (throw). It has not changed since." in said
    rows = csv.DictReader(io.StringIO(grid.read("table.csv")))
    distances = {"15": "20.4", "30": "35.3", "45": "40.8", "60": "35.3", "75": "20.4"}
    assert {row["angle"]: row["distance"] for row in rows} == distances
    assert grid.read("as-it-ran/throw.py") == grid.read("throw.py")


@pytest.mark.soak
@pytest.mark.testbed
def test_the_guides_plot(grid):
    """Needs a package index, for pandas and matplotlib."""
    follow(grid)
    packages = grid.root / "packages"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", packages]
    subprocess.run([*pip, "pandas", "matplotlib"], check=True)
    program = grid.read("plot.py") + "assert (table.angle.sum(), table.distance.max()) == (225, 40.8)\n"
    subprocess.run(
        [sys.executable, "-c", program],
        cwd=grid.folder,
        env=grid.env | {"PYTHONPATH": str(packages)},
        check=True,
    )
    assert (grid.folder / "throw.png").read_bytes().startswith(b"\x89PNG")


POINT = """
    #!/bin/sh
    echo "$1" >>"$2"
    case $1 in
    *37) perl -e 'vec($x, 100 << 20, 8) = 1; sleep 100 if $ARGV[0] < 100' "$SLURM_MEM_PER_NODE" || exit ;;
    250) sleep 130 ;;
    esac
    echo "{\\"square\\": $(($1 * $1))}" >result.json
"""


@pytest.mark.soak
def test_500_points_with_limits_end_as_one_table_in_two_commands(grid):
    """Five points need more memory than they ask for, and one outlasts its time limit."""
    grid.write("point.sh", POINT, 0o755)
    requests = "request_memory = 50\nretry_request_memory = 200\nbatch_runtime = 1m\nretry_batch_runtime = 5m"
    grid.write(
        "study.sub", f"executable = point.sh\narguments = $(x) $(starts)\n{requests}\nqueue from x.csv\n"
    )

    def study(points, *options):
        grid.write("x.csv", "".join(f"{x}\n" for x in ["x", *points]))
        grid("submit", "study.sub", f"starts={starts}", "--wait", *options, timeout=600)
        done = grid("results", 1, "--from", "result.json", "--csv")
        rows = {int(row["x"]): row for row in csv.DictReader(io.StringIO(done.stdout))}
        assert (done.stderr, done.stdout.count("\n")) == ("", len(points) + 1)
        assert {x: (row["square"], row["outcome"], row["site"]) for x, row in rows.items()} == {
            x: (str(x * x), "completed", "north") for x in points
        }
        return list(map(int, starts.read_text().split()))

    with Cluster(Slurm(CONFIG)) as cluster:
        starts = make_folder(cluster.sshd.folder / "notes", cluster.sshd.account) / "starts"
        grid.add_site("north", cluster)
        first = study(range(500))
        needy = [37, 137, 237, 250, 337, 437]
        assert sorted(x for x, count in Counter(first).items() if count > 1) == needy
        raised = grid.json("results", 1, "--constraint", "RequestMemory > 50 || BatchRuntime > 60")
        assert [row["x"] for row in raised] == needy
        more = range(1000, 1200, 2)
        assert sorted(study([*range(250), *more, *range(250, 500)], "--extend", 1)[len(first) :]) == list(
            more
        )
