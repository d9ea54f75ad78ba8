"""Writes a launch plan as the `sh` script that a runner calls for each step. `plan` describes the steps."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping
from shlex import quote

from glidein import batchscript, chirp, container, jobvariables, parallel, software
from glidein.plan import FETCH_FOLDER, NODE_VARIABLE, Launch, places_inputs, steps

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_UPDATE_SECONDS, _FIRST_UPDATE_SECONDS = 300, 8


def script(launch: Launch, stdout: str, stderr: str) -> str:
    """`stdout` and `stderr` are what follows `>` in the redirections that capture those streams.

    For hooks and Chirp, the runner first defines `gm_python` and `gm_library`, from which this package loads.
    It may define `gm_mailbox`, a folder for Chirp's files that outlasts RUN.
    For a container it defines `gm_images`, the folder of the images that are pulled.
    """
    bodies = {"fetch": _fetch, "prepare": _prepare, "finish": _finish}
    cases = {step: bodies[step](launch) for step in steps(launch) if step in bodies}
    cases["ready" if launch["setup"] else "start"] = _start(launch, stdout, stderr)
    if launch["setup"]:
        cases["start"] = _setup(launch, launch["setup"])
    if "software" in launch:  # a build may need the compilers that a login shell loads
        login = _setup(launch, launch["setup"], "install") if launch["setup"] else ()
        cases["software | install"] = software.step(launch["software"], login)
    lines = [_PRELUDE, *(_hook_function(launch) if "hooks" in launch else ()), "case $1 in"]
    for step, body in cases.items():
        lines += [f"{step})", *body, "exit ;;"]
    return "\n".join([*lines, "esac\n"])


def command(launch: Launch) -> Iterator[str]:
    """The end of the `start` step, which sets the job's variables and executes its program."""
    program, words = launch["program"], []
    if launch["program_is_input"]:
        yield f'gm_program="$gm_work"/{quote(program)}; [ -x "$gm_program" ] || chmod u+x "$gm_program"'
    elif "/" in program and not program.startswith("-"):
        yield f"gm_program={_from_home(program)}"
    else:
        yield f'gm_program={quote(program)}; [ ! -f "./$gm_program" ] || gm_program=./$gm_program'
    # A shell cannot export a name that is no identifier. `env` would take a path with `=` for one more.
    if odd := [f"{name}={value}" for name, value in launch["env"].items() if not _IDENTIFIER.fullmatch(name)]:
        words += ['"$(command -v env)" --', shlex.join(odd), '"$(command -v nice)" -n 0']
    if wrapper := launch.get("wrapper"):
        missing = quote(f"the job wrapper {wrapper[0]} is missing or not executable")
        if "/" in wrapper[0]:
            yield f"[ -x {_from_home(wrapper[0])} ] || gm_fail {missing}"
        yield 'export _CONDOR_WRAPPER_ERROR_FILE="$gm_run/refused"'
        words += [_from_home(wrapper[0]), shlex.join(wrapper[1:])]
    if launch["image"]:
        how = launch.get("container", {})
        yield from container.start(launch["image"], how, launch["env"], launch["request"].get("gpus", 0))
        depth, credentials = launch.get("depth", 0), launch.get("credentials", ())
        bound = [*credentials, *[chirp.CONFIG] * ("chirp" in launch)]
        words += container.words(how, depth, bool(launch["directory"]), bound)
    yield from software.location(launch["software"]) if "software" in launch else ()
    if "script" in launch and launch["script"]["interpreter"]:
        words.append(quote(launch["script"]["interpreter"]))
    yield f'set -- {" ".join(words)} "$gm_program" {shlex.join(launch["argv"])}'
    yield f"gm_before_exec {quote(program)}"
    yield from _environment(launch)
    yield from software.activation(launch["software"]) if "software" in launch else ()
    yield from [f'export PATH="$PATH:${{{chirp.CONFIG}%/*}}"'] if "chirp" in launch else ()
    if odd and not wrapper and not launch["image"]:  # or its absence would pass for its own exit code
        yield 'command -v "$_gm_path" >/dev/null || [ -e "$_gm_path" ] || exit 127'
        yield 'case $_gm_path in */*) [ -f "$_gm_path" ] && [ -x "$_gm_path" ] || exit 126 ;; esac'
    yield 'exec "$@" <&6 >&7 2>&8 6<&- 7>&- 8>&-'


# The EXIT trap runs only if the program could not be executed, and in bash only with `execfail`. By then the
# job's variables are set, so it reads none that a job is likely to have.
_PRELUDE = """\
gm_run=$2 gm_work=$3 gm_home=${HOME:-/}
gm_fail() { printf '%s\\n' "$1" >&2; exit 1; }
gm_before_exec() {
    true >>"$gm_run/started" || exit
    unset OLDPWD
    _gm_run=$gm_run _gm_path=$gm_program _gm_program=$1
    trap 'gm_not_executed $?' EXIT
    [ -z "$BASH_VERSION" ] || shopt -s execfail
}
gm_not_executed() {
    case $1 in
    127) set -- "it, or the interpreter on its #! line, was not found" ;;
    *) set -- "it is not executable, or was built for another kind of machine" ;;
    esac
    [ -x "$_gm_path" ] || [ -z "$(command -p find "$_gm_path" -prune -type f -perm -111 -o -prune -type f \\
        -perm -100 -user "$(command -p id -u)" 2>/dev/null)" ] || set -- "its file system is mounted noexec"
    printf '%s: %s\\n' "$_gm_program" "$1" >"$_gm_run/log"
    command -p rm "$_gm_run/started"
}"""
# Other jobs may be reading the files that it replaces, so each takes its name by a rename.
_PLACE_INPUTS = """\
gm_merge() {
    mkdir -p ".${1#"$gm_draft"}" || return
    find "$1" -maxdepth 1 -type f -exec sh -c 'mv -f "$@" "$0"' ".${1#"$gm_draft"}" {} + || return
    for gm_name in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ ! -d "$gm_name" ] || gm_merge "$gm_name" || return
    done
}
(umask 0 && cp -R "$gm_work" "$gm_draft") && rm -f "$gm_draft/$gm_program" && gm_merge "$gm_draft"
set -- $?
rm -rf "$gm_draft"
[ "$1" = 0 ] || exit"""
_RUN_MODULE = """import sys
if sys.version_info < (3, 9): sys.exit("{} Python 3.9 or newer")
sys.path.insert(0, sys.argv.pop(1))
from glidein.{} import main
main()"""
_AWAIT_PROXY = 'while kill -0 "$(cat "$gm_run/chirp.pid")"; do sleep 0.1 || sleep 1; done 2>/dev/null'
"""It ends after the program, once it has passed on all that it was given."""


def _fetch(launch: Launch) -> Iterator[str]:
    """With the job's environment, which may name an HTTP proxy."""
    yield 'cd "$gm_work" || exit'
    if "script" in launch:
        yield from batchscript.renaming(launch["script"], launch["program"], launch.get("subfolder", ""))
    if launch.get("fetches"):
        yield from _environment(launch)
        yield f"exec /bin/sh {FETCH_FOLDER}/run"


def _prepare(launch: Launch) -> Iterator[str]:
    if "start_by" in launch:
        yield f'[ "$(date +%s)" -le {launch["start_by"]:d} ] || gm_fail "it has missed its deferral_window"'
    yield _enter(launch)
    if launch["image"]:
        yield from container.prepare(launch["image"])
    if places_inputs(launch):
        program = launch["program"] if launch["program_is_input"] else launch["tag"]
        yield f"gm_draft=./.grid-{launch['tag']} gm_program={quote(program)}"
        yield _PLACE_INPUTS
    if "hooks" in launch:
        yield "gm_hook prepare"


def _setup(launch: Launch, setup: str, then: str = "ready") -> Iterator[str]:
    """`module` and its kin exist only in a login shell."""
    defaults = "; ".join(_exports(launch.get("default_env", {}))) or ":"
    line = f"gm_script=$0 gm_line=$1 gm_run=$2 gm_work=$3; set --; {defaults}\n"
    line += f'eval "$gm_line" && exec sh "$gm_script" {then} "$gm_run" "$gm_work"\n'
    line += "echo 'its setup line failed' >&2; exit 1"
    yield f'exec "$(command -v bash || echo sh)" -l -c {quote(line)} "$0" {quote(setup)} "$2" "$3"'


def _start(launch: Launch, stdout: str, stderr: str) -> Iterator[str]:
    yield _enter(launch)
    yield from () if launch["setup"] else _exports(launch.get("default_env", {}))
    yield from jobvariables.in_batch_job(launch["name"]) if "name" in launch else ()
    yield from _stream(launch, "6<", launch["stdin"] or False, "")
    yield from _stream(launch, "7>", launch["stdout"], stdout)
    yield from ["exec 8>&7"] if launch["stderr"] is None else _stream(launch, "8>", launch["stderr"], stderr)
    yield "exec 3>&- 9>&-"
    if launch.get("parallel") and not launch["image"]:
        yield from parallel.start(launch["tag"], launch["request"].get("cpus", 1))
    if reserved := launch.get("chirp"):
        yield _AWAIT_PROXY
        arguments = '"$gm_run" "${gm_mailbox:-$gm_run}" $$ 6<&- 7>&- 8>&- || exit'
        yield from _python("want_io_proxy needs", "chirpproxy", reserved, arguments)
    yield from [f'export {chirp.CONFIG}="$gm_run/chirp/config"'] if "chirp" in launch else ()
    yield from batchscript.starting(launch["script"]) if "script" in launch else ()
    if "update_job_info" in launch.get("hooks", ()):
        every = math.ceil(launch["hooks"].get("update_every", _UPDATE_SECONDS))
        loop = f"while kill -0 $$; do gm_hook update $$; sleep {every}; done"
        yield f"({{ sleep {min(every, _FIRST_UPDATE_SECONDS)}; {loop}; }} &) 6<&- 7>&- 8>&-"
    if "hooks" in launch:
        yield '[ ! -e "$gm_run/command" ] || . "$gm_run/command"'
    yield from map(batchscript.with_folder, command(launch)) if "script" in launch else command(launch)


def _finish(launch: Launch) -> Iterator[str]:
    yield from [_AWAIT_PROXY] if "chirp" in launch else ()
    yield from [parallel.FINISH] if launch.get("parallel") else ()
    yield from container.finish() if launch["image"] else ()
    if wrapper := launch.get("wrapper"):  # one that wrote to its error file never started the program
        yield '[ ! -s "$gm_run/refused" ] || { rm -f "$gm_run/started"'
        yield f"printf 'the job wrapper %s failed: ' {quote(wrapper[0])}"
        yield """head -c 200 "$gm_run/refused" | tr '\\n' ' '; } >"$gm_run/log" """
    if "hooks" in launch:
        yield 'gm_hook exit "$4" "$5" "$6"'


def _hook_function(launch: Launch) -> Iterator[str]:
    yield "gm_hook() {"
    yield from _python("job hooks need", "jobhooks", json.dumps(launch), '"$gm_run" "$gm_work" "$@"')
    yield "}"


def _python(needs: str, module: str, text: str, arguments: str) -> Iterator[str]:
    """The text reaches it on its standard input, because every user of a node can see a command line."""
    yield f'command -v "$gm_python" >/dev/null || gm_fail "{needs} Python, and found no $gm_python"'
    yield f"printf %s {quote(text)} |"
    yield f'"$gm_python" -I -c {quote(_RUN_MODULE.format(needs, module))} "$gm_library" {arguments}'


def _enter(launch: Launch) -> str:
    if subfolder := launch.get("subfolder"):
        return f'mkdir -p "$gm_work"/{quote(subfolder)} && cd "$gm_work"/{quote(subfolder)} || exit'
    if not launch["directory"]:
        return 'cd "$gm_work" || exit'
    folder = quote(launch["directory"].removeprefix("~/"))
    return f'{{ cd "$gm_home" && cd {folder}; }} 2>/dev/null || gm_fail "cannot enter the folder "{folder}'


def _stream(launch: Launch, opening: str, stream: str | bool, captured: str) -> Iterator[str]:
    """Open it on a spare descriptor. A file is emptied only at the first start, if at all."""
    if not isinstance(stream, str):
        yield f"exec {opening}{captured if stream else '/dev/null'}"
        return
    path, refusal = _from_home(stream), f"2>/dev/null || gm_fail {quote(f'cannot open {stream}')}"
    if "script" in launch:
        path = batchscript.with_job_id(launch["script"], path)
        if opening.endswith(">") and "/" in stream:
            yield f'mkdir -p "$(dirname {path})" 2>/dev/null'
    if opening.endswith(">"):
        first = ">>" if launch.get("appends") else ">"
        yield f'[ -e "$gm_run/started" ] || {{ true {first}{path}; }} {refusal}'
        opening += ">"
    yield f"{{ command exec {opening}{path}; }} {refusal}"


def _environment(launch: Launch) -> Iterator[str]:
    own = {*launch.get("credentials", ()), "PWD", "_CONDOR_SCRATCH_DIR", "_CONDOR_WRAPPER_ERROR_FILE"}
    own |= {chirp.CONFIG} if "chirp" in launch else set()
    yield 'export _CONDOR_SCRATCH_DIR="$gm_work"'
    yield from _exports({name: value for name, value in launch["env"].items() if name not in own})


def _exports(env: Mapping[str, str]) -> Iterator[str]:
    for name in filter(_IDENTIFIER.fullmatch, env):
        unless_set = f'[ "${{{name}+set}}" ] || ' if name == NODE_VARIABLE else ""
        yield f"{unless_set}command export {name}={quote(env[name])}"


def _from_home(path: str) -> str:
    return '"$gm_home"/' + quote(path[2:]) if path.startswith("~/") else quote(path)
