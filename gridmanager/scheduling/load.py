"""How much work a site has, beside what it can run. All are counts of jobs."""

from __future__ import annotations

from gridmanager.jobs.job import State
from gridmanager.sites.driver import Driver

LEAST_LEAD = 8
"""A site that competes for jobs should have this many waiting, or as many as it can run if that is more."""


def capacity(driver: Driver) -> int:
    return max(driver.capacity, driver.count(State.RUNNING))


def is_full(driver: Driver) -> bool:
    """Whether its scheduler is to get no more for now."""
    config, burst = driver.config, driver.throttle.burst
    return (
        driver.waiting >= config.max_idle
        or (config.max_jobs is not None and driver.occupied >= config.max_jobs)
        or (burst is not None and driver.count(State.SUBMITTING) >= int(burst))
    )


def window(driver: Driver) -> int:
    """How many it needs waiting in order to fill its free cores and one more round."""
    most = capacity(driver)
    return min(driver.config.max_idle, most - driver.count(State.RUNNING) + max(most, LEAST_LEAD))


def excess(driver: Driver) -> int:
    return driver.waiting - window(driver)


def crowding(driver: Driver) -> float:
    """The expected start, in run times of a job: up to 1 it starts at once, at 2 after one round."""
    return (driver.count(State.RUNNING) + driver.waiting + 1) / (capacity(driver) or 0.5)  # a full site


def spare(driver: Driver) -> int:
    """How many more jobs it would probably start soon."""
    if driver.condition[0] != "ready" or is_full(driver):
        return 0
    return max(driver.capacity - driver.count(State.RUNNING), 0 if driver.waiting else 1) - driver.waiting


def movable(driver: Driver) -> int:
    """Those past its window; or else, near the end of its work, those for which it has no free core."""
    return excess(driver) if excess(driver) > 0 else max(-_free(driver), 0)


def _free(driver: Driver) -> int:
    """Its cores, less its jobs. They are known only while some of ours run there."""
    running = driver.count(State.RUNNING)
    return capacity(driver) - running - driver.waiting if running else 0


def transfer(donor: Driver, target: Driver) -> int:
    """How many should move, once the target runs short: so many that both would then finish together."""
    if target is donor or target.condition[0] != "ready" or is_full(target):
        return 0
    if excess(donor) <= 0:  # the last few move only to cores that are free
        return min(movable(donor), max(_free(target), 0))
    if -2 * excess(target) < window(target):
        return 0
    # What runs now says more than the cores that were free once.
    ours, theirs = (each.count(State.RUNNING) or capacity(each) or 0.5 for each in (donor, target))
    even = (donor.waiting * theirs - target.waiting * ours) / (ours + theirs)
    return max(spare(target), int(even))
