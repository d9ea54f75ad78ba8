"""The files that the wrapper reads: a submission's batch script, and each attempt's job file."""

from __future__ import annotations

import itertools
import os
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from shlex import quote
from typing import Literal

from backends.dialects.base import Dialect, Submission
from backends.shell.requests import script
from gahp.trees import id_of
from glidein import above, plan, planscript, software
from glidein.bundle import bundle
from glidein.jobvariables import VARIABLES
from glidein.outputs import CACHES
from glidein.packs import Recipe, entries_of
from glidein.sharing import is_shared

_PARTS = ("checkpoints", "duration", "sharing", "backlog", "reuse", "wrapper")


def submission_files(launches: Sequence[plan.Launch], cancel_tasks: str = "") -> dict[str, bytes]:
    """The programs that these attempts need in their submission's folder."""
    parts = [f"gm_cancel_tasks() {{ {cancel_tasks or 'true'}; }}\n", outputs_script()]
    files = {
        "wrapper": "".join([*parts, *(script(f"runner/{name}.sh") for name in _PARTS)]).encode(),
        "supervisor": script("runner/supervisor.pl").encode(),
    }
    return files | {"glidein.pyz": bundle()} if any(map(plan.runs_python, launches)) else files


def outputs_script() -> str:
    """The wrapper's functions that find and pack outputs."""
    caches = " -o ".join(f"-name {name}" for name in CACHES)
    parts = (script(f"runner/{name}.sh") for name in ("above", "aside", "outputs"))
    return f"gm_caches={quote(caches)}\n{''.join(parts)}"


def batch_script(submission: Submission, tags: Sequence[str], dialect: Dialect) -> str:
    """What the scheduler runs. It names the attempts and holds nothing of the user's."""
    return (
        f"#!/bin/sh\nset -- {shlex.join(tags)}\nshift $(({dialect.task_number} - 1))\n"
        f"{dialect.preamble(submission.request)}\n"
        f'exec sh {quote(submission.folder)}/wrapper run "$1" "{dialect.task_id}" "" '
        f'"$(({dialect.task_number}))"\n'
    )


def job_file(
    launch: plan.Launch,
    header: str,
    recipes: Sequence[Recipe],
    time_signal: str,
    at_gateway: bool = False,
    settings: Iterable[str] = (),
    reuse: Iterable[str] = (),
) -> str:
    """The wrapper's settings, and then the plan's script.

    A gateway sets the credentials' variables itself, and captures the streams on descriptors 3 and 9.
    """
    credentials = {} if at_gateway else launch.get("credentials", {})
    entries = " ".join(dict.fromkeys(entry for recipe in recipes for entry in entries_of(recipe)))
    for_software = software.entries(launch["software"]) if "software" in launch else []
    lines = [
        f"# {header} {' '.join([entries, *for_software])}",
        *reuse,
        f"gm_sandbox={f'{above.LEVEL}/' * launch.get('depth', 0)}work",
        f"gm_entries={quote(entries)}",
        "gm_inputs() {",
        *(f"{shlex.join(words)} || return" for recipe in recipes for words in _commands(launch, recipe)),
        "true; }",
        f"gm_directory={quote((launch['directory'] or '').removeprefix('~/'))}",
        f"gm_executable={quote(launch['program'] if launch['program_is_input'] else '')}",
        f"gm_budget={quote('' if at_gateway else ' '.join(map(str, launch.get('budget', ()))))}",
        f"gm_steps={quote(' '.join(plan.steps(launch)))}",
        f"gm_seconds={_nearly(launch['request'].get('seconds'))}",
        f"gm_restart_code={'' if (code := launch['restart_code']) is None else code}",
        f"gm_allowed={launch.get('allowed_seconds', '')}",
        f"gm_time_signal={time_signal}",
        f'gm_outputs() {{ "$1" {outputs_words(launch["outputs"])}; }}',
        *(
            f'export {variable}="${{2%/attempts/*}}"/credentials/{name}.d/{name}'
            for variable, name in credentials.items()
        ),
    ]
    lines.append(f"gm_saves= gm_at_gateway={'yes' * at_gateway}")
    staying = [] if at_gateway else list(_staying(launch))
    lines.append(f"gm_stays=yes; gm_stay() {{ {' && '.join(staying)}; }}" if staying else "gm_stays=")
    if saves := launch.get("checkpoint"):
        files = [] if saves["files"] is None and launch["directory"] else saves["files"]
        lines.append(f"gm_saves={'evicted' if saves['on_evict'] else 'asked'}")
        lines.append(f'gm_checkpoint() {{ "$1" {outputs_words(files)}; }}')
    if launch["image"]:
        lines.append('gm_images="${2%/attempts/*}"/images')
    if plan.runs_python(launch):
        lines.append('gm_mailbox="${2%/run.*}"')
        python = launch.get("python", "python3")
        lines.append(f"gm_python={'~/' + quote(python[2:]) if python.startswith('~/') else quote(python)}")
        lines.append(f'gm_library="${{2%/attempts/*}}"/submissions/{header.split()[0]}/glidein.pyz')
    captured = ("&3", "&9") if at_gateway else ('>"$gm_run/stdout"', '>"$gm_run/stderr"')
    return "\n".join([*lines, *settings, planscript.script(launch, *captured)])


def reuse_settings(launch: plan.Launch, dialect: Dialect) -> list[str]:
    """Lines for the job file, as reuse.sh reads them. None if it needs a batch job of its own."""
    if not (reuse := launch.get("reuse")) or not dialect.cancel_tasks:
        return []
    ids = "|".join(VARIABLES[dialect.name].ids)
    if re.search(
        rf"\b({ids})\b", " ".join([*launch["argv"], *launch["env"].values(), launch["setup"] or ""])
    ):
        return []
    return [
        f"gm_like={reuse['like']}",
        f"gm_short={reuse['short']} gm_span={reuse['span']} gm_id_variables={quote(ids)}",
    ]


def outputs_words(outputs: Sequence[str] | None) -> str:
    return "all" if outputs is None else shlex.join(["these", *outputs])


def aside_words(names: Sequence[str] | Literal["all"]) -> str:
    return outputs_words(None if names == "all" else [f"./{name}" for name in names])


def _staying(launch: plan.Launch) -> Iterator[str]:
    if names := launch.get("intermediates"):
        yield f"gm_put_aside kept {aside_words(names)}"
    if bound := launch.get("bound"):
        yield f"case $gm_result, in exit=0,*) gm_put_aside bound {aside_words(bound)} ;; esac"


def _commands(launch: plan.Launch, recipe: Recipe) -> Iterator[list[str]]:
    yield from (["gm_extract", pack] for pack in recipe["packs"])
    removed = sorted((f"./{name}" for name in recipe["removed"]), key=posixpath.dirname)
    yield from (["gm_unlink", folder, *own] for folder, own in itertools.groupby(removed, posixpath.dirname))
    for entry, name, mode in recipe["large"]:
        if "sharing" in launch and is_shared(launch, name, int(entry.split("-")[1])):
            key = id_of(os.fsencode(f"{mode} {name}"))[:8]
            yield ["gm_share", entry, f"{mode & 0o555:o}", f"./{name}", key]
        else:
            yield ["gm_copy", entry, f"{mode:o}", f"./{name}"]


def _nearly(seconds: int | None) -> str:
    """When the wrapper takes the time as used up. The scheduler's clock starts first, before any prolog."""
    return "" if not seconds else str(max(seconds - min(3 + seconds // 20, 120), 0))
