import sys

import numpy


def main():
    """Print the root mean square distance of 1,000 walks of 10,000 steps, from the given seed."""
    steps = numpy.random.default_rng(int(sys.argv[1])).choice([-1, 1], size=(1000, 10_000))
    print(f"{numpy.sqrt(numpy.mean(steps.sum(axis=1) ** 2)):.1f}")
