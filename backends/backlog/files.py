"""The files with which a submission enters the site's backlog, and what they need in each job file."""

from __future__ import annotations

import gzip
import os
import shlex
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from shlex import quote

from backends.dialects.base import Dialect, Refusal, Request, Submission
from backends.shell.requests import script
from glidein import packs
from glidein.plan import Launch
from glidein.terms import Terms

CHUNK = 250
"""The most attempts that are packed together."""
_ANY_COUNT = 987654321


def waits(launch: Launch) -> bool:
    return "terms" in launch and launch["terms"]["waits"]


def dispatcher(dialect: Dialect) -> str:
    lines = [
        f"gm_journal={quote(script('backlog/journal.awk'))}",
        f"gm_any_count={_ANY_COUNT}",
        f"gm_is_busy() {{ {dialect.refusal_test(Refusal.BUSY)}; }}",
        f'gm_is_unsure() {{ ! gm_is_busy "$1" && {dialect.refusal_test(Refusal.UNSURE)}; }}',
    ]
    return "\n".join([*lines, script("backlog/dispatch.sh")])


def journal_lines(name: str, tags: Sequence[str], terms: Mapping[str, Terms]) -> str:
    """For those of a submission's attempts that have terms."""
    lines = []
    for number, tag in enumerate(tags, 1):
        if (own := terms.get(tag)) is None:
            continue
        limits = ",".join(":".join(map(str, limit)) for limit in own["limits"]) or "-"
        rules = f"{own['priority']} {own['batch']} {own['pause']} {limits} {','.join(own['parents']) or '-'}"
        lines.append(f"job {tag} {name} {number} {rules} {'waiting' if own['waits'] else 'sent'} -\n")
    return "".join(lines)


def commands(submission: Submission, dialect: Dialect, terms: Sequence[Terms]) -> dict[str, str]:
    """The files from which the dispatcher makes an array of some of its attempts. Raises ValueError."""
    part = replace(submission, folder=f"{submission.folder}/@PART@", count=1)
    request, root = submission.request, submission.folder.rpartition("/submissions/")[0]
    largest = 1 if request.goes_alone else dialect.max_array
    log = f'{quote(part.folder)}/"$(({dialect.task_number}))".log'
    files = {
        "one": dialect.submit(part),
        "many": dialect.submit(replace(part, count=_ANY_COUNT)),
        "largest": f"{largest}\n",
        "part": f"#!/bin/sh\nset -- @TAGS@\nshift $(({dialect.task_number} - 1))\nln -sf {log} "
        f'{quote(root)}/attempts/"$1"/scheduler.log 2>/dev/null\n{dialect.preamble(request)}\n'
        f'exec sh {quote(submission.folder)}/wrapper run "$1" "{dialect.task_id}" @PART@ '
        f'"$(({dialect.task_number}))"\n',
    }
    if any(own["untried"] for own in terms) and (trial := dialect.dry_run(submission)):
        files["trial"] = trial
        if any(own["waits"] and (own["parents"] or _is_throttled(own)) for own in terms):
            small = Request(seconds=60, queue=request.queue, project=request.project)
            files["small"] = dialect.submit(replace(part, request=small))
    return files


def _is_throttled(terms: Terms) -> bool:
    """By a limit other than the site's own, which have one letter for a name."""
    return any(name[1:] for name, _, _ in terms["limits"])


def packed(jobs: Mapping[str, Mapping[str, str]]) -> bytes:
    """An archive of the attempts' folders. `jobs` has the files of each by its tag."""
    mtime_ns = (int(time.time()) - 120) * 1_000_000_000  # tar warns of one in the site's future
    members = (
        packs.member(f"attempts/{tag}/{name}", os.fsencode(text), 0o600, mtime_ns)
        for tag, files in jobs.items()
        for name, text in files.items()
    )
    return gzip.compress(b"".join([*members, packs.END]), 1)


def settings(terms: Terms, id: str) -> Iterator[str]:
    """Lines for the job file, as runner/backlog.sh reads them. `id` is the attempt's while it waits."""
    yield f"gm_batch={terms['batch']} gm_pauses={terms['pause'] or ''} gm_backlog_id={id}"
    final = " ".join(map(str, terms["final"]))
    yield f"gm_success={terms['success']} gm_retries={terms['retries']} gm_final='{final}'"
    if heritage := terms.get("heritage"):
        yield "gm_inherits=yes; gm_ancestors() {"
        for layer in heritage["layers"]:
            for tags, moves in layer:
                words = shlex.join(word for move in moves for word in move)
                yield f'for gm_tag in {" ".join(tags)}; do gm_inherit "$gm_tag" {words} || return; done'
            yield "gm_lay || return"
        yield "true; }; gm_inputs_at_home() {"
        yield from (f'"$1" {shlex.join(pair)} || return' for pair in heritage["inputs"])
        patterns = "|".join("*".join(map(quote, name.split("*"))) for name in heritage["joined"]) or "/"
        yield f"true; }}; gm_is_joined() {{ case ${{1##*/}} in {patterns}) ;; *) return 1 ;; esac; }}"
