"""For an idle job: what each site and slot has against it, and which of them comes nearest."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import classads
from gridmanager.jobs.job import FOR_SITES, LOCAL, Job, State
from gridmanager.jobs.launch import is_coreless
from gridmanager.jobs.matching import custom_requests
from gridmanager.jobs.placename import is_inner
from gridmanager.jobs.script import is_bound
from gridmanager.manager import Manager
from gridmanager.pool.registry import Glidein, Spec
from gridmanager.pool.sizing import completed
from gridmanager.reporting.why import analysis
from gridmanager.reporting.why.analysis import MatchAnalysis
from gridmanager.reporting.why.finding import Finding, Kind
from gridmanager.scheduling.negotiator import poolable
from gridmanager.sites.driver import Driver

UNMATCHED = "matches no site or slot"
TROUBLED = ("needs login", "unreachable", "faulty")
_MOST_ANALYSES = 3
_MOST_COMPUTERS = 200
_GLIDEINS = Kind.LOOK.words("glidein", "list")


class Verdict(NamedTuple):
    """What one site or slot means for a job. With no `analyses`, the job could run there."""

    place: str
    finding: Finding
    analyses: tuple[MatchAnalysis, ...] = ()


def obstacle(manager: Manager, job: Job) -> str | None:
    """What keeps an idle job from being sent anywhere, if that is more than a wait for room."""
    if job.state is not State.IDLE or job.id.is_glidein or is_inner(job.text("GridSite")):
        return None
    if _pool_could(manager, job):
        return None
    matched = (match.driver for match in manager.broker.matches(job))
    if drivers := [driver for driver in matched if not manager.pool.withholds(job, driver.name)]:
        stuck = all(driver.condition[0] in TROUBLED for driver in drivers)
        return condition(drivers[0], bool(job.cluster.remote_user)).text if stuck else None
    if (site := job.text("GridSite")) and not manager.sites.find(site):
        return f"{job.id} waits for the site {site}, which is no longer set up"
    for driver in manager.sites.candidates(job) if site else ():
        if not driver.facts and driver.condition[0] in TROUBLED:  # it cannot be matched until that answers
            return condition(driver, bool(job.cluster.remote_user)).text
    if all(driver.facts or driver.name == LOCAL for driver in manager.sites.candidates(job)):
        return f"{job.id} {UNMATCHED}; see `grid why {job.id}`"
    return None


def condition(driver: Driver, remote: bool) -> Finding:
    """The site's condition. A remote user does not get its own words, which may be about others' jobs."""
    state, why = driver.condition
    if remote:
        return Finding(f"{driver.name}: {state}" + "; only the operator can mend that" * (state in TROUBLED))
    kind = Kind.LOG_IN if state == "needs login" and not driver.config.gateway else Kind.TEST_SITE
    return Finding(f"{driver.name}: {state}: {why}", kind.words(driver.name))


def findings(manager: Manager, job: Job, remote: bool) -> list[Finding]:
    if (site := job.text("GridSite")) and not manager.sites.find(site):
        gone = f"It waits for the site {site}, which is no longer set up."
        if remote:
            return [Finding(gone)]
        other = next((driver.name for driver in manager.sites.open_to(job)), LOCAL)
        move = Kind.OTHER_SITE.on(job.id, other, where=f"GridSite =?= {classads.quote(site)}")
        return [Finding(f"{gone} Add it again with `grid site add`, or run the job at {other}.", move)]
    verdicts = [
        one for driver in manager.sites.candidates(job) for one in _at_site(manager, job, driver, remote)
    ]
    verdicts = list(dict.fromkeys([*verdicts, *_at_computers(manager, job)]))
    if not verdicts and job.flag(FOR_SITES) and not remote:
        gone = "The sites that it was submitted for are gone. Add one, or run it on this computer."
        return [Finding(gone, Kind.OTHER_SITE.on(job.id, LOCAL, where="GridSite =?= undefined"))]
    if not verdicts:
        return [Finding("The operator has given its owner no site that it can go to.")]
    verdicts.sort(
        key=lambda verdict: (bool(verdict.analyses), verdict.finding.advice != Kind.WAIT.words(job.id))
    )
    found = [verdict.finding for verdict in verdicts]
    if verdicts[0].analyses:
        found += _nearest(job, verdicts)
    if not remote and (notes := manager.pool.notes()):
        found += (Finding(note, _GLIDEINS) for note in notes)
    return found


def _at_site(manager: Manager, job: Job, driver: Driver, remote: bool) -> Iterator[Verdict]:
    pool, name = manager.pool, driver.name
    if lack := manager.sites.eligibility.obstacle(job, driver):
        yield _unfit(name, name, [MatchAnalysis(lack.text)])
        if lack.passing and driver.condition[0] in TROUBLED:
            yield Verdict(name, condition(driver, remote), (MatchAnalysis(lack.text),))
        return
    specs = _specs(manager, driver, job) if poolable(job) else []
    for spec in specs:
        what = "this computer" if name == LOCAL else f"a glide-in of {spec.cpus} cores"
        if pool.suitability.suits(job, driver, spec):
            waiting = None if driver.condition[0] in TROUBLED else Kind.WAIT.words(job.id)
            room = "a place among the jobs that take no core" if is_coreless(job) else f"room in {what}"
            room += "".join(f", and for {count} {name}" for name, count in custom_requests(job).items())
            yield Verdict(name, Finding(f"{name}: it waits for {room}.", waiting))
            yield from (Verdict(name, finding) for finding in _pending_glideins(manager, driver, remote))
            continue
        ad = pool.suitability.likely_ad(driver, spec)
        more = "" if name == LOCAL else ", so none is started for it"
        analyses = list(analysis.of_size(job, ad, spec, pool.suitability.run_time(job)))
        analyses += analysis.of_requirements(job, ad)
        analyses = analyses or list(analysis.of_policy(job, driver.ad))
        yield _unfit(
            what if name == LOCAL else f"{what} at {name}", f"{name}: it does not fit {what}{more}", analyses
        )
    if pool.withholds(job, driver.name):
        if driver.condition[0] in TROUBLED:
            yield Verdict(name, condition(driver, remote))
        if not specs:  # only its hooks keep it from being a batch job
            ad = pool.suitability.likely_ad(driver, completed(Spec(), driver))
            starts = [Verdict(name, finding) for finding in _how_to_start(manager, job, driver, remote)]
            yield from starts or [_unfit(name, name, list(analysis.of_requirements(job, ad)))]
    elif any(match.driver is driver for match in manager.broker.matches(job)):
        yield Verdict(name, _as_batch_job(job, driver, remote))
    elif not driver.facts:  # its ad is not known, so nothing can be said against it
        troubled = driver.condition[0] in TROUBLED
        yield Verdict(
            name, condition(driver, remote) if troubled else Finding(f"{name}: it has yet to answer.")
        )
    else:
        if not specs and poolable(job):
            yield from (Verdict(name, finding) for finding in _how_to_start(manager, job, driver, remote))
        exclusion = None if remote else driver.avoids(manager.queue.store.autoclusters.of(job))
        analyses = list(analysis.of_batch_site(job, driver))
        yield _unfit(name, name, [MatchAnalysis(exclusion.why)] if exclusion and not analyses else analyses)


def _pending_glideins(manager: Manager, driver: Driver, remote: bool) -> Iterator[Finding]:
    for glidein in [] if remote else manager.pool.registry.live(driver.name):
        job = manager.queue.get(glidein.job) if glidein.kind == "batch" else None
        if job and job.state is State.QUEUED:
            said = job.text("GridJobStatus")
            yield Finding(f"{driver.name}: the glide-in {glidein.name} is queued" + f": {said}" * bool(said))
            return


def _at_computers(manager: Manager, job: Job) -> Iterator[Verdict]:
    """The best computer of each invitation."""
    pool = manager.pool
    for glidein in _invitations(manager, job):
        name, computers = glidein.name, [one for one in pool.collector.of(glidein) if one.takes_work]
        each = (
            [*analysis.of_size(job, one.ad, glidein.spec, 0), *analysis.of_requirements(job, one.ad)]
            for one in computers[:_MOST_COMPUTERS]
        )
        if not glidein.trusted and (job.text("x509userproxy") or job.text("ScitokensFile")):
            yield _unfit(
                name, name, [MatchAnalysis("its computers are not trusted with a job's credentials")]
            )
        elif not computers:
            yield _unfit(name, name, [MatchAnalysis("none of its computers is connected")])
        elif analyses := min(each, key=_distance):
            yield _unfit(f"a computer of {name}", f"{name}: it fits none of its computers", analyses)
        else:
            text = f"{name}: it waits for a computer that has room, and whose owner lets it start."
            yield Verdict(name, Finding(text, Kind.WAIT.words(job.id)))


def _as_batch_job(job: Job, driver: Driver, remote: bool) -> Finding:
    (state, why), config, name = driver.condition, driver.config, driver.name
    if state in TROUBLED:
        return condition(driver, remote)
    if state == "set aside":
        text = condition(driver, remote).text
    elif config.max_jobs is not None and driver.occupied >= config.max_jobs:
        text = f"{name}: it waits for a job there to end, as the site's max_jobs is {config.max_jobs:,}."
    elif driver.waiting >= config.max_idle:
        text = f"{name}: it waits for a job there to start, as the site's max_idle is {config.max_idle:,}."
    elif why and not remote:
        text = f"{name}: {state}: {why}"
    else:
        text = f"{name}: it will go there as a batch job when there is room."
    return Finding(text, Kind.WAIT.words(job.id))


def _unfit(place: str, opening: str, analyses: list[MatchAnalysis]) -> Verdict:
    analyses = analyses or [MatchAnalysis("jobs like it are kept away for now")]
    text = "; ".join(one.text for one in analyses[:_MOST_ANALYSES])
    return Verdict(place, Finding(f"{opening}: {text}."), tuple(analyses))


def _nearest(job: Job, verdicts: list[Verdict]) -> Iterator[Finding]:
    for clause in (one.clause for one in verdicts[0].analyses if one.clause):
        if verdicts[1:] and all(any(one.clause == clause for one in each.analyses) for each in verdicts):
            yield Finding(f"No site or slot satisfies {clause}.")
    mendable = [verdict for verdict in verdicts if all(one.mendable for one in verdict.analyses)]
    if not mendable:
        yield Finding(
            f"It {UNMATCHED}.", None if job.cluster.remote_user else Kind.LOOK.words("site", "list")
        )
        return
    best = min(mendable, key=lambda verdict: _distance(list(verdict.analyses)))
    changes = " and ".join(
        f"with {one.setting or one.instead}" if one.setting or one.instead else f"without {one.clause}"
        for one in best.analyses
    )
    settings, where = analysis.settings_for(job, best.analyses), analysis.alike(job, best.analyses)
    yield Finding(
        f"The nearest is {best.place}, where it would fit {changes}.",
        Kind.FIT.on(job.id, *settings, where=where),
    )


def _distance(analyses: list[MatchAnalysis]) -> tuple[int, float]:
    return len(analyses), sum(one.distance for one in analyses)


def _how_to_start(manager: Manager, job: Job, driver: Driver, remote: bool) -> Iterator[Finding]:
    plan, name = manager.pool.provisioner.plan_for(driver.name, job), driver.name
    if plan:
        text, advice = "the core-hours of `grid glidein auto` are spent or reserved", _GLIDEINS
    elif manager.pool.suitability.suits(job, driver, completed(Spec(), driver)):
        advice = Kind.START_GLIDEIN.words(name)
        text = "it would fit a glide-in; " + (
            "the operator can start one" if remote else f"`{advice}` asks for one"
        )
    else:
        return
    yield Finding(f"{name}: {text}.", None if remote else advice)


def _specs(manager: Manager, driver: Driver, job: Job) -> list[Spec]:
    pool, plan = manager.pool, manager.pool.provisioner.plan_for(driver.name, job)
    if driver.name == LOCAL:
        return [pool.local_spec]
    if custom_requests(job) or is_bound(job):
        return []
    is_planned = plan and pool.provisioner.offers(driver, job)
    planned = [completed(plan.spec, driver, pool.suitability.run_time(job))] if plan and is_planned else []
    live = pool.registry.live(driver.name)
    return [*planned, *(glidein.spec for glidein in live if glidein.serves(job.cluster.remote_user))]


def _pool_could(manager: Manager, job: Job) -> bool:
    pool = manager.pool
    for driver in manager.sites.candidates(job):
        if any(pool.suitability.suits(job, driver, spec) for spec in _specs(manager, driver, job)):
            return True
    return bool(_invitations(manager, job))


def _invitations(manager: Manager, job: Job) -> list[Glidein]:
    """The invitations whose computers the job is allowed to use."""
    live = manager.pool.registry.live() if poolable(job) and not job.text("GridSite") else ()
    live = () if manager.sites.eligibility.obstacle(job, None) else live
    return [one for one in live if one.kind == "invited" and manager.sites.permits(job, one.site)]
