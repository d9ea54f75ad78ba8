"""All the files of one submission, by their paths in the archive that `gm_submit` takes."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import cast

from backends.backlog import files as backlog
from backends.backlog.listing import backlog_id
from backends.dialects.base import Dialect, Submission
from backends.runner import jobfile
from glidein.packs import Recipe
from glidein.plan import Launch

_DISPATCH = "sh ../../backlog/dispatch home {} >/dev/null 2>&1"


def pack_submission(
    submission: Submission,
    launches: Sequence[Launch],
    dialect: Dialect,
    recipes: Callable[[str], Sequence[Recipe]],
) -> tuple[str, dict[str, bytes]]:
    """The command to run in its folder, and the files. Raises ValueError if the request cannot be worded."""
    name, tags = submission.name, [launch["tag"] for launch in launches]
    attempts = {
        launch["tag"]: _attempt(launch, name, number, len(tags), recipes(launch["tag"]), dialect)
        for number, launch in enumerate(launches, 1)
    }
    own = {"script": jobfile.batch_script(submission, tags, dialect)}
    if len(tags) > 1 and any("reuse" in launch for launch in launches):
        own["tags"] = f"set -- {' '.join(tags)}\n"
    terms = {launch["tag"]: launch["terms"] for launch in launches if "terms" in launch}
    if terms:
        own["jobs"] = backlog.journal_lines(name, tags, terms)
    if any(each["waits"] or each["retries"] or each["untried"] for each in terms.values()):
        own |= backlog.commands(submission, dialect, list(terms.values()))
    dispatch = _DISPATCH.format(name if "trial" in own else "")
    programs = jobfile.submission_files(launches, dialect.cancel_tasks)
    files = {f"submission/{file}": content for file, content in programs.items()}
    if backlog.waits(launches[0]):
        command = f"gm_enrol && {{ {dispatch}; echo backlog has {name}; }}"
        files["submission/packed.tgz"] = backlog.packed(attempts)
        headers = (f"{tag} {texts['job'].partition(chr(10))[0][2:]}\n" for tag, texts in attempts.items())
        texts = {"packed": "".join(headers), "dispatch": backlog.dispatcher(dialect)}
    else:
        command = dialect.submit(submission)
        texts = {
            f"attempts/{tag}/{file}": text for tag, its in attempts.items() for file, text in its.items()
        }
        if terms:
            own["dispatch"] = backlog.dispatcher(dialect)
            trial = f"{dispatch}; " * ("trial" in own)
            command = f"gm_enrol && {{ {trial}{command}\n}}"
    texts |= {f"submission/{file}": text for file, text in own.items()}
    return command, files | {path: os.fsencode(text) for path, text in texts.items()}


def _attempt(
    launch: Launch, name: str, number: int, count: int, recipes: Sequence[Recipe], dialect: Dialect
) -> dict[str, str]:
    terms = launch.get("terms")
    settings = list(backlog.settings(terms, backlog_id(name, number))) if terms else []

    def job_file(own: Launch) -> str:
        header, reuse = f"{name} {number}/{count}", jobfile.reuse_settings(own, dialect)
        return jobfile.job_file(own, header, recipes, dialect.time_signal, settings=settings, reuse=reuse)

    tries = enumerate(terms.get("tries", ()) if terms else (), 1)
    later = {f"job.{n}": job_file(cast(Launch, {**launch, **changes})) for n, changes in tries}
    return {"job": job_file(launch), **later, "ticket": ""}
