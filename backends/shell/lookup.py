"""Asks a site whether it has the modules, paths and projects that a job names."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Sequence

from backends.dialects.base import Dialect
from backends.shell.connection import SiteConnection
from backends.shell.environment import LoginEnvironment
from gahp.messages import LookupAnswer
from gahp.server import Failure

_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)|^(~)(?=/|$)", re.ASCII)
# The first versions of Environment Modules exit 0 after an error.
_FUNCTIONS = """
gm_module() { module "$@" </dev/null >"$gm_said" 2>&1 && ! grep -q ERROR "$gm_said"; }
gm_path() {
    gm_rest=$2 gm_absent=0
    case $gm_rest in /*) ;; *) return ;; esac
    while [ -n "$gm_rest" ] && [ ! -e "$gm_rest" ]; do
        gm_rest=${gm_rest%/*} gm_absent=$((gm_absent + 1))
    done
    [ -z "$gm_rest" ] || echo "gm path $1 $gm_absent"
}
gm_said=$(mktemp) || exit
"""


async def look_up(
    connection: SiteConnection,
    login: LoginEnvironment | None,
    dialect: Dialect,
    modules: Sequence[Sequence[str]],
    paths: Sequence[str],
    projects: bool,
) -> LookupAnswer:
    """The `modules` are arguments for `module`, which are tried in order in a login shell."""
    files = await login.files() if login else {}
    lines = [_FUNCTIONS, *(f"(gm_path {number} {_word(path)})" for number, path in enumerate(paths))]
    if projects and dialect.list_projects:
        listed = f"gm_names=$({dialect.list_projects} </dev/null)"
        lines.append(f"""{listed} && echo "gm projects" && echo "$gm_names" | sed 's/^/gm project /'""")
    tried = [f"gm_module {shlex.join(words)} && echo 'gm module'" for words in modules]
    lines += [" && ".join(tried), 'rm -f "$gm_said"; echo "gm end"', ""]
    script = files.get("environment", b"") + files.get("functions", b"") + os.fsencode("\n".join(lines))
    reply = await connection.run('cd && "$(command -v bash || echo sh)" -l -s', script, seconds=45)
    said = [line.split()[1:] for line in reply.text.splitlines() if line.startswith("gm ")]
    if ["end"] not in said:
        raise Failure("its login shell ended before it had answered")
    absent = dict(re.findall(r"^gm path ([0-9]{1,9}) ([0-9]{1,9})$", reply.text, re.M))
    named = [words[1] for words in said if len(words) == 2 and words[0] == "project"]
    return LookupAnswer(
        modules=said.count(["module"]),
        paths=[int(absent[key]) if (key := str(number)) in absent else None for number in range(len(paths))],
        projects=named if ["projects"] in said else None,
    )


def _word(path: str) -> str:
    """Shell text for the path, in which only its variables are expanded. It fails if one is not set."""
    word, end = "", 0
    for found in _VARIABLE.finditer(path):
        word += f'{shlex.quote(path[end : found.start()])}"${{{found[1] or found[2] or "HOME"}:?}}"'
        end = found.end()
    return word + shlex.quote(path[end:])
