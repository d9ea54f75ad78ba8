"""Exponential back-off, for all the packages. It is here so that it travels with a glide-in."""


def backoff(failures: float, first: float, longest: float, factor: float = 2) -> float:
    """Seconds to wait after so many failures in a row: `first` after none, growing up to `longest`."""
    return min(first * float(factor ** min(failures, 64)), longest)
