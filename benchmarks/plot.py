"""Draws the times that `python -m benchmarks --save FILE` kept: `python -m benchmarks.plot FILE PICTURE`."""

import json
import math
import statistics
import sys
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.__main__ import BENCHMARKS, title

COLUMNS = 2
OURS, PEER = "#1f6fb5", "#a8adb4"


def draw(axes, heading, seconds):
    medians = [statistics.median(times) for times in seconds.values()]
    spread = [(m - min(t), max(t) - m) for m, t in zip(medians, seconds.values(), strict=True)]
    colours = [OURS if name.startswith("gridmanager") else PEER for name in seconds]
    bars = axes.barh(list(seconds), medians, xerr=list(zip(*spread, strict=True)), color=colours)
    axes.bar_label(bars, [f"{median:.3g} s" for median in medians], padding=4)
    axes.set_title(textwrap.fill(heading, 36), loc="left", fontsize=10, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.25 * max(map(max, seconds.values()))))
    axes.invert_yaxis()
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def main(source, picture):
    results = json.loads(Path(source).read_text())
    rows = math.ceil(len(results) / COLUMNS)
    figure = Figure((11, 1.5 * rows), layout="constrained")
    figure.suptitle("Median time, with the range. Shorter is better.", fontsize=10)
    for place, name in enumerate(filter(results.get, BENCHMARKS), 1):
        draw(figure.add_subplot(rows, COLUMNS, place), title(name), results[name])
    figure.savefig(picture, dpi=90)


if __name__ == "__main__":
    main(*sys.argv[1:])
