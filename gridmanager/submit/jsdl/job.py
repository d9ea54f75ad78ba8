"""A whole document as one job."""

import math
from collections.abc import Iterator

from classads.arguments import join_arguments, join_environment
from gridmanager.errors import shown

from ..translation import Setting, Translation
from ..values import double_quoted, literal
from . import resources
from .document import Element, parse
from .files import JsdlFiles, Paths


def translate(data: bytes, source: str) -> Translation:
    job = parse(data, source)
    posix = job["Application"]["POSIXApplication"]
    wanted = job.find("Resources") or Element("Resources", posix.place)
    paths = Paths(wanted)
    files = JsdlFiles(posix, job.all("DataStaging"), paths)
    settings = [
        *_labels(job),
        *_process(posix, paths),
        *resources.settings(wanted, posix.find("MemoryLimit")),
        *files.settings(),
    ]
    for word in (*posix.all("Argument"), *posix.all("Environment")):
        if word.content.startswith("\n") and "\n" not in word.content.strip():
            files.warnings.append(word.say("the job gets the line ends and spaces around this value too"))
    return Translation(settings, warnings=files.warnings[:100])


def _labels(job: Element) -> Iterator[Setting]:
    def given(*paths: tuple[str, str]) -> Element | None:
        return next((one for path in paths if (one := job.find(*path)) and one.content.strip()), None)

    if name := given(("JobIdentification", "JobName"), ("Application", "ApplicationName")):
        yield Setting("batch_name", f'"{name.text}"', name.place)
    if about := given(("JobIdentification", "Description"), ("Application", "Description")):
        yield Setting("description", " ".join(about.text.split()), about.place)
    if project := given(("JobIdentification", "JobProject")):
        yield Setting("batch_project", f'"{project.text}"', project.place)
    if (labels := job.find("JobIdentification")) and (notes := labels.all("JobAnnotation")):
        text = "\n".join(note.content.strip() for note in notes)
        yield Setting("MY.JobAnnotation", literal(text), notes[0].place)


def _process(posix: Element, paths: Paths) -> Iterator[Setting]:
    if words := posix.all("Argument"):
        yield Setting("arguments", double_quoted(join_arguments(map(paths.word, words))), words[0].place)
    variables: dict[str, str] = {}
    for variable in posix.all("Environment"):
        if not (name := variable.attributes.get("name", "").strip()) or "=" in name:
            raise variable.error('it needs a name, as in <Environment name="LANG">C</Environment>')
        if variables.setdefault(name, value := paths.word(variable)) != value:
            raise variable.error(f"{shown(name)} has another value already; keep one")
    if variables:
        yield Setting("environment", double_quoted(join_environment(variables)), posix["Environment"].place)
    if limit := posix.find("WallTimeLimit"):
        if not (seconds := math.ceil(resources.number(limit))):
            raise limit.error("no job runs in 0 seconds; give more, or remove it")
        yield Setting("batch_runtime", str(seconds), limit.place)
