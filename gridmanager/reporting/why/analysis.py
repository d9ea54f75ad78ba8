"""How a job falls short of one site or slot, and the least change that would make it fit."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from classads import ClassAd, Expr, parse, quote
from gridmanager.jobs import keywords, matching
from gridmanager.jobs.job import Job
from gridmanager.pool.registry import Spec
from gridmanager.scheduling.offers import needs_of, offered
from gridmanager.sites.driver import Driver
from gridmanager.submit.values import written

_UNITS = {"cpus": "cores", "memory": "MiB of memory", "disk": "KiB of disk", "gpus": "GPUs"}
_REQUESTS = {"cpus": "RequestCpus", "memory": "RequestMemory", "disk": "RequestDisk", "gpus": "RequestGPUs"}
_COMPARISON = re.compile(r'((?:TARGET\.)?\w+) (>=?|<=?|==|=\?=|is) (-?[\d.]+|"[^"\\]*")', re.I)
_LOAD = frozenset({"idlejobs", "runningjobs", "parkedjobs", "suspendedtags"})
"""A site's attributes that are not shown, because they describe other users' jobs."""
_MOST_VALUES = 4
_WRITTEN = "unparse(Requirements)"


class MatchAnalysis(NamedTuple):
    text: str
    distance: float = 1
    """Up to 1: how far the place is from what was asked."""
    setting: str = ""
    """A `KEY=VALUE` that mends it."""
    clause: str = ""
    """The clause of the job's requirements, if that is what fails."""
    instead: str = ""
    """The nearest clause that would hold. With none, the clause has to go."""
    excess: str = ""
    """With a `setting`: a constraint that holds for the jobs which need it."""

    @property
    def mendable(self) -> bool:
        return bool(self.setting or self.clause)


def of_size(job: Job, ad: ClassAd, spec: Spec, seconds: float) -> Iterator[MatchAnalysis]:
    needs, room = needs_of(job), offered(ad)
    for name, unit in _UNITS.items():
        if (asked := getattr(needs, name)) > (there := getattr(room, name)):
            text = f"it asks for {asked:,} {unit}, and there are {there:,}"
            yield MatchAnalysis(
                text, 1 - there / asked, f"request_{name}={there}", excess=f"{_REQUESTS[name]} > {there}"
            )
    if spec.seconds and not spec.has_time_for(seconds):
        needs_time = "it asks for" if job.number("BatchRuntime") else "jobs like it take"
        yield MatchAnalysis(f"{needs_time} {seconds:,.0f} s, and the glide-in lasts {spec.seconds:,} s")


def of_hooks(job: Job, ad: ClassAd) -> Iterator[MatchAnalysis]:
    if not keywords.served(job.ad, ad):
        yield MatchAnalysis(f"there are no hooks for the HookKeyword {keywords.wanted(job.ad)} there")


def of_requirements(job: Job, ad: ClassAd) -> Iterator[MatchAnalysis]:
    yield from _of_needs(job, ad, matching.clauses(job))
    yield from of_policy(job, ad)


def of_batch_site(job: Job, driver: Driver) -> Iterator[MatchAnalysis]:
    clauses, ad = matching.clauses(job), driver.live_ad
    by_node = list(filter(driver.nodes.decides, clauses))
    yield from _of_needs(job, ad, (clause for clause in clauses if clause not in by_node))
    if obstacle := driver.choice(job).obstacle:
        # The site's ad has the sizes of its largest node, and so tells how far off a size is.
        sizes = list(_of_clauses(job, ad, (clause for clause in by_node if "machine" not in clause.reads)))
        yield from sizes or [
            MatchAnalysis(obstacle, clause="" if by_node[1:] else str(by_node[0].expression))
        ]
    if not job.text("GridSite"):
        yield from of_policy(job, ad)


def _of_needs(job: Job, ad: ClassAd, clauses: Iterable[matching.Clause]) -> Iterator[MatchAnalysis]:
    yield from of_hooks(job, ad)
    yield from map(MatchAnalysis, matching.shortfalls(job, ad))
    yield from _of_clauses(job, ad, clauses)


def _of_clauses(job: Job, ad: ClassAd, clauses: Iterable[matching.Clause]) -> Iterator[MatchAnalysis]:
    for each in (each for each in clauses if not each.holds(ad)):
        clause = each.expression
        if "machine" in each.reads and "Machine" not in ad:
            yield MatchAnalysis(f"it needs {clause}, and its node cannot be chosen there", clause=str(clause))
        else:
            text = f"its requirement {clause} does not hold{_values(clause, ad, job.ad)}"
            instead, distance = _relaxed(clause, job, ad)
            yield MatchAnalysis(text, distance, clause=str(clause), instead=instead)


def of_policy(job: Job, ad: ClassAd) -> Iterator[MatchAnalysis]:
    for clause in _clauses(ad):
        # A computer's START changes as its owner comes and goes, and a job waits for that.
        if str(clause) != "Start" and not clause.holds(ad, job.ad):
            yield MatchAnalysis(f"the site's requirement {clause} does not hold{_values(clause, job.ad, ad)}")


def settings_for(job: Job, analyses: Sequence[MatchAnalysis]) -> list[str]:
    """The KEY=VALUE words with which `grid edit` would make the job fit."""
    settings = [analysis.setting for analysis in analyses if analysis.setting]
    if changed := {analysis.clause: analysis.instead for analysis in analyses if analysis.clause}:
        kept = [text for clause in map(str, _clauses(job.ad)) if (text := changed.get(clause, clause))]
        terms = [f"({text})" if kept[1:] and re.search(r"\|\||\? |\?:", text) else text for text in kept]
        settings.append(f"requirements={written(parse(' && '.join(terms) or 'true'))}")
    return settings


def alike(job: Job, analyses: Sequence[MatchAnalysis]) -> str:
    """A constraint for the jobs that those words suit too."""
    terms = [analysis.excess for analysis in analyses if analysis.excess]
    if any(analysis.clause for analysis in analyses):
        terms.append(f"{_WRITTEN} =?= {quote(str(parse(_WRITTEN).evaluate(job.ad)))}")
    return " && ".join(terms)


def _clauses(ad: ClassAd) -> list[Expr]:
    requirements = ad.lookup("Requirements")
    return requirements.clauses() if requirements else []


def _values(clause: Expr, other: ClassAd, own: ClassAd) -> str:
    """What the other side has for the attributes that the clause reads."""
    spellings = {word.lower(): word for word in re.findall(r"\w+", str(clause))}
    said = []
    for name in sorted(clause.references() - _LOAD):
        if (value := other.lookup(name)) is not None:
            said.append(f"{spellings.get(name, name)} is {str(value)[:80]}")
        elif own.lookup(name) is None:
            said.append(f"{spellings.get(name, name)} is undefined")
    return f" ({', '.join(said[:_MOST_VALUES])})" if said else ""


def _relaxed(clause: Expr, job: Job, ad: ClassAd) -> tuple[str, float]:
    """For a comparison with a constant: the same with the place's value, and how far apart the two are."""
    if not (parts := _COMPARISON.fullmatch(str(clause))) or clause.references() & _LOAD:
        return "", 1
    name, operator, wanted = parts.groups()
    if "." not in name and job.ad.lookup(name) is not None:
        return "", 1
    value = ad.evaluate(name.rpartition(".")[2])
    if isinstance(value, str) and operator[0] not in "<>" and re.fullmatch(r"[\w .+-]{1,80}", value, re.A):
        return f'{name} {operator} "{value}"', 0.99
    is_number = wanted[0] != '"' and not isinstance(value, bool)
    if is_number and isinstance(value, int | float) and math.isfinite(value):
        gap = abs(float(wanted) - value) / (max(abs(float(wanted)), abs(value)) or 1)
        return f"{name} {operator[0] + '=' if operator[0] in '<>' else operator} {value}", min(gap, 0.98)
    return "", 1
