"""Honours the directives of a batch script that a submit file names as its `executable`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

from gridmanager.attributes import SCRIPT, Universe
from gridmanager.submit import values
from gridmanager.submit.job import JobCommands
from gridmanager.submit.macros import Macros
from gridmanager.submit.queueing import QueueStatement
from gridmanager.submit.sources import Sources, read_program
from gridmanager.submit.translation import Translation

from .directives import system_of

_FAMILIES = ({"output", "error", "transfer_output", "transfer_error"}, {"input", "transfer_input"})
"""If the submit file has one command of a family, the script gives none of them."""


def with_directives(
    statements: Iterator[QueueStatement],
    macros: Macros,
    sources: Sources,
    heed: Callable[[Translation], None],
) -> Iterator[QueueStatement]:
    """For the jobs of each statement, its script's directives fill in the commands that are not given."""
    for statement in statements:
        if not (found := _script(statement, macros, sources)):
            yield statement
            continue
        job, path, lines = found
        from .translation import translate_executable  # which few submit files need

        whether, is_beside = job["should_transfer_files"], job["universe"] in Universe.BESIDE_THE_MANAGER
        in_place = job["remote_initialdir"] or whether == "NO" or (is_beside and not whether)
        script = translate_executable(lines, path, bool(in_place), sources)
        heed(script)
        given = {row.command for row in job.given} | set(statement.table.variables)
        given |= {command for family in _FAMILIES if family & given for command in family}
        added = [one for one in script.settings if one.command not in given]
        script = dataclasses.replace(script, settings=added)
        (array,) = script.statements(macros, path)
        if script.indices and (statement.has_items or statement.count not in (1, len(script.indices))):
            raise statement.place.error(
                f"{path} has an array of {len(script.indices):,} tasks of its own; write only 'queue'"
            )
        yield dataclasses.replace(array, place=statement.place) if script.indices else statement
        for setting in added:
            macros.undefine(setting.command)


def _script(
    statement: QueueStatement, macros: Macros, sources: Sources
) -> tuple[JobCommands, str, list[str]] | None:
    """The statement's commands, and the path and lines of its executable, if that has directives."""
    macros.forget()
    if f"my.{SCRIPT.lower()}" in macros.definitions or macros.varies("executable", statement.table.variables):
        return None
    path = macros.get("executable")
    if not path or not (sources.is_here or f"script {path}" in sources.seen):
        return None

    def read() -> list[str] | None:
        lines = read_program(sources.path(values.unquoted(path.strip())))
        return lines if lines and system_of(lines) else None

    if not (lines := sources.once(f"script {path}", read)):
        return None
    job = JobCommands(macros, statement.place, lambda *_: None)
    return None if job["transfer_executable"] is False else (job, job["executable"], lines)
