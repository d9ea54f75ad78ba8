"""The part of a launch plan that starts a user's batch script as its own scheduler would."""

from __future__ import annotations

import re
from collections.abc import Iterator
from shlex import quote
from typing import TypedDict

from glidein.jobvariables import VARIABLES, assignments

JOB_ID = "%{job}"
"""In the path of a script's stream, this stands for the id that the scheduler has given the job."""
SUBMIT_FOLDER = "\2"
"""In a script's arguments, variables and `renames`, this stands for the job's copy of the submit's folder."""


class ScriptLaunch(TypedDict):
    system: str
    """The batch system that it was written for."""
    variables: dict[str, str | None]
    """That system's variables, beside the folder of the submit. None unsets one."""
    directory: str
    """Where it starts, if not in the folder of the submit."""
    interpreter: str
    """In place of its first line's."""
    renames: dict[str, str]
    """The site's own names for the modules and paths in `files`."""
    files: list[str]
    """Paths in the sandbox."""


def renaming(script: ScriptLaunch, program: str, subfolder: str) -> Iterator[str]:
    """Rewrite the job's own copies. A name counts as a whole word, or as the start of a longer path."""
    if not script["renames"]:
        return
    edits = []
    for old, new in sorted(script["renames"].items(), key=lambda pair: -len(pair[0])):
        after = r"[^[:alnum:]_.+-]" if old.startswith(("/", "~", "$")) else r"[^[:alnum:]_.+/-]"
        pattern = re.sub(r"([][\\.*^$+?(){}|#])", r"\\\1", old)
        # Until the last edit, a mark keeps one name's replacement from being taken for another name.
        marked = re.sub(r"([\\&#])", r"\\\1", "\1".join(["", *new, ""]))
        edits += [f"s#(^|[^[:alnum:]_./+\1-]){pattern}($|{after})#\\1{marked}\\2#g"] * 2  # matches may abut
    sed = "LC_ALL=C sed -E " + " ".join(f"-e {quote(edit)}" for edit in [*edits, "s#\1##g"])
    sed += f' -e "s#{SUBMIT_FOLDER}#$gm_folder#g"'
    folder = '"$gm_work"' + quote(f"/{subfolder}") * bool(subfolder)
    yield f"gm_folder=$(printf %s {folder} | sed 's/[\\\\&#]/\\\\&/g')"
    files = dict.fromkeys([program, *script["files"]])
    yield f"for gm_file in {' '.join(quote(f'./{name}') for name in files)}; do"
    yield '[ -f "$gm_file" ] || continue'
    yield f'{sed} "$gm_file" >"$gm_run/renamed" || exit'
    yield 'chmod u+w "$gm_file" && cat "$gm_run/renamed" >"$gm_file" || exit'
    yield "done"


def starting(script: ScriptLaunch) -> Iterator[str]:
    """For a shell that is in the folder of the submit."""
    yield f'_gm_folder=$PWD; export {VARIABLES[script["system"]].folder}="$PWD"'
    yield assignments(script["variables"])
    if folder := script["directory"]:
        word = '"$gm_home"/' + quote(folder[2:]) if folder.startswith("~/") else quote(folder)
        yield f"cd -- {word} 2>/dev/null || gm_fail {quote(f'cannot enter the folder {folder}')}"


def with_folder(line: str) -> str:
    """Shell text in which SUBMIT_FOLDER stands in single quotes, for a shell that has been `starting`."""
    return line.replace(SUBMIT_FOLDER, """'"$_gm_folder"'""")


def with_job_id(script: ScriptLaunch, word: str) -> str:
    """`word` is a path in single quotes."""
    return word.replace(JOB_ID, f"""'"${VARIABLES[script["system"]].ids[0]}"'""")
