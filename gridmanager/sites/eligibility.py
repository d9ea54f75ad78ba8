"""Which sites have what a job names: its kind of scheduler, and its queue, nodes, modules, paths and project.

A site's facts answer for the first three. It is asked about the rest, and until it has answered, the job
does not go there.
"""

from __future__ import annotations

import asyncio
import contextlib
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gahp.messages import LookupAnswer
from gahp.server import Failure
from gridmanager.attributes import IO_PROXY, MODULES, SCRIPT
from gridmanager.jobs.job import LOCAL, Job
from gridmanager.jobs.script import SYSTEM_NAMES, Script, script_of
from gridmanager.sites.driver import Driver
from gridmanager.tasks import Tasks

ATTRIBUTES = (SCRIPT, MODULES, IO_PROXY)
"""A job that has none of these is eligible everywhere."""
FRESH_SECONDS = 60
"""A submit asks again if the answer is older."""
RETRY_SECONDS = 15
_MOST_REMEMBERED = 1000


class Obstacle(NamedTuple):
    text: str
    passing: bool = False
    """The site has yet to answer."""


class _Question(NamedTuple):
    site: str
    modules: tuple[tuple[str, ...], ...]
    paths: tuple[str, ...]
    projects: bool


_Obstacles = dict[Driver, Obstacle]
_UNHEARD = Obstacle("it has yet to say whether it has what the job names", passing=True)
_NO_CHIRP = Obstacle("want_io_proxy does not work through a gateway")


class Eligibility:
    def __init__(self, candidates: Callable[[Job], Sequence[Driver]], clock: Callable[[], float]) -> None:
        self._candidates = candidates
        self._clock = clock
        self._answers: dict[_Question, tuple[float, LookupAnswer]] = {}
        self._asking: dict[_Question, asyncio.Event] = {}
        """Each is set when its question has been answered, or has failed."""
        self._tasks = Tasks()
        self.stop = self._tasks.stop

    def obstacles(self, job: Job, fresh_after: float = 0) -> Mapping[Driver, Obstacle]:
        """Those of the job's sites that it cannot go to, and why. An earlier answer is asked for again."""
        script, modules = script_of(job), job.text(MODULES).split()
        drivers = self._candidates(job) if script or modules or job.flag(IO_PROXY) else ()
        found = {each: _NO_CHIRP for each in drivers if each.config.gateway and job.flag(IO_PROXY)}
        if not script and not modules:
            return found
        for driver in drivers if script else ():
            assert script
            if obstacle := _by_facts(job, script, driver, is_chosen=bool(job.text("GridSite"))):
                found[driver] = obstacle
        left = [driver for driver in drivers if driver not in found]
        is_settled = not any(obstacle.passing for obstacle in found.values())
        if job.text("GridSite") or (is_settled and _are_one_cluster(left) and not modules):
            return found  # there is nothing to choose, and the job shows for itself what it lacks
        answers = {}
        for driver in left:
            question = _question(job, script, modules, driver)
            if not any(question[1:]):
                continue
            if driver.config.gateway:
                found[driver] = Obstacle("a gateway cannot be asked whether it has what the job names")
            elif not (answer := self._answer(driver, question, fresh_after)):
                found[driver] = _UNHEARD
            elif lacking := question.modules[answer["modules"] :]:
                found[driver] = Obstacle(f"`module {' '.join(lacking[0])}` fails there")
            else:
                answers[driver] = answer
        if script:
            _by_paths(script, answers, found)
            _by_project(job, answers, found, len(drivers))
        return found

    def obstacle(self, job: Job, driver: Driver | None) -> Obstacle | None:
        """None stands for a computer that is no site, and so can be asked nothing."""
        if driver:
            return self.obstacles(job).get(driver)
        script = script_of(job)
        named = script and (script.bound or script.modules or script.paths or job.text("BatchQueue"))
        return Obstacle("it names what only a site can have") if named or job.text(MODULES) else None

    async def settle(self, job: Job, seconds: float) -> Mapping[Driver, Obstacle]:
        """As `obstacles`, having waited for the sites' answers for at most so long."""
        fresh_after = self._clock() - FRESH_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                new = (
                    driver for driver, why in self.obstacles(job).items() if why.passing and not driver.facts
                )
                await asyncio.gather(
                    *(driver.probe(thorough=False) for driver in new), return_exceptions=True
                )
                self.obstacles(job, fresh_after)
                sites = {driver.name for driver in self._candidates(job)} if self._asking else set()
                for asked in [asked for question, asked in self._asking.items() if question.site in sites]:
                    await asked.wait()
        return self.obstacles(job)

    def _answer(self, driver: Driver, question: _Question, fresh_after: float) -> LookupAnswer | None:
        when, answer = self._answers.get(question, (0, None))
        if (answer is None or when < fresh_after) and question not in self._asking:
            self._asking[question] = asyncio.Event()
            self._tasks.start(self._ask(driver, question))
        return answer

    async def _ask(self, driver: Driver, question: _Question) -> None:
        try:
            _, modules, paths, projects = question
            answer = await driver.call("LOOKUP", modules=modules, paths=paths, projects=projects)
            if len(self._answers) >= _MOST_REMEMBERED:
                del self._answers[next(iter(self._answers))]
            self._answers[question] = (self._clock(), answer)
        except Failure:
            self._asking[question].set()
            await asyncio.sleep(RETRY_SECONDS)
        finally:
            self._asking.pop(question).set()
        driver.reconsider()


def suits_glidein(job: Job, driver: Driver, queue: str | None) -> bool:
    """A script runs only in its own queue and on its own project. `queue` is the glide-in's."""
    if (script := script_of(job)) is None:
        return True
    if script.bound or driver.name == LOCAL:
        return not script.bound
    config, wanted = driver.config, driver.config.names.queues(job.text("BatchQueue"))
    if wanted and (queue or config.queue or driver.facts.get("DefaultQueue")) not in wanted:
        return False
    project = job.text("BatchProject")
    return config.names.project.get(project, project) in ("", config.project)


def _by_facts(job: Job, script: Script, driver: Driver, is_chosen: bool) -> Obstacle | None:
    names = driver.config.names
    queues = [] if is_chosen else names.queues(job.text("BatchQueue"))
    nodes = [] if is_chosen else list(filter(None, (names.node.get(node, node) for node in script.nodes)))
    if not driver.facts and driver.name != LOCAL and (queues or nodes or (script.bound and not driver.batch)):
        driver.want()
        return _UNHEARD
    if script.bound and (driver.batch != script.system or driver.config.gateway):
        return Obstacle(f"the script needs {SYSTEM_NAMES[script.system]}, as {script.bound}")
    known = [*driver.facts.get("Queues", ()), *driver.facts.get("HiddenQueues", ())]
    for queue in (queue for queue in queues if not fnmatch.filter(known, queue.partition("@")[0])):
        return Obstacle(f"it has no {'partition' if script.system == 'slurm' else 'queue'} {queue}")
    groups = driver.facts.get("NodeGroups", ()) if nodes else ()
    listed = {name.partition(".")[0] for group in groups for name in group["Names"].split(",")}
    for node in (node for node in nodes if node.partition(".")[0] not in listed):
        return Obstacle(f"it lists no node {node}")
    return None


def _are_one_cluster(drivers: Sequence[Driver]) -> bool:
    return len(drivers) == 1 and drivers[0].name != LOCAL


def _question(job: Job, script: Script | None, modules: list[str], driver: Driver) -> _Question:
    names = driver.config.names
    commands = [*(("load", module) for module in modules), *(script.modules if script else ())]
    renamed = (tuple(filter(None, (names.renamed(word) for word in words))) for words in commands)
    project = job.text("BatchProject") if script else ""
    return _Question(
        driver.name,
        tuple(words for words in renamed if words != ("load",)),
        tuple(map(names.renamed, script.paths if script else ())),
        project not in ("", driver.config.project, *names.project),
    )


def _by_paths(script: Script, answers: Mapping[Driver, LookupAnswer], found: _Obstacles) -> None:
    """A path may be one that the job is to make. So it goes to the sites that have the most of it."""
    unheard = [driver.name for driver, obstacle in found.items() if obstacle.passing]
    for number, path in enumerate(script.paths):
        absent = {driver: answer["paths"][number] for driver, answer in answers.items()}
        least = min((parts for parts in absent.values() if parts is not None), default=None)
        for driver, parts in absent.items():
            if parts != least:
                found.setdefault(driver, Obstacle(f"it has no {path}"))
            elif parts != 0 and unheard:
                found.setdefault(driver, Obstacle(f"it has no {path}, which {unheard[0]} may have", True))


def _by_project(job: Job, answers: Mapping[Driver, LookupAnswer], found: _Obstacles, sites: int) -> None:
    project, unsure = job.text("BatchProject"), []
    for driver, answer in answers.items():
        if driver in found or project in ("", driver.config.project, *driver.config.names.project):
            continue
        if answer["projects"] is None and driver.batch != "fork":
            unsure.append(driver)
        elif project.lower() not in map(str.lower, answer["projects"] or ()):
            found[driver] = Obstacle(f"you have no account {project} there")
    if sum(not obstacle.passing for obstacle in found.values()) < sites - 1:
        found |= dict.fromkeys(unsure, Obstacle(f"it cannot tell whether you have the account {project}"))
