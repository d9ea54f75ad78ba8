"""The shell text that describes a launch to the wrapper. Everything from the user is quoted here."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from fnmatch import fnmatchcase
from shlex import quote

from backends.dialects import DIALECTS
from backends.dialects.base import Dialect
from gahp.inputs import InputSet
from gahp.messages import FETCH_FOLDER, Launch

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_VARIABLE = re.compile(r"\$\{?(\w+)")


def batch_script(folder: str, tags: Sequence[str], dialect: Dialect) -> str:
    """What the scheduler runs. It names the attempts and holds nothing of the user's."""
    return (
        f"#!/bin/sh\nset -- {shlex.join(tags)}\nshift $(({dialect.task_number} - 1))\n"
        f'exec sh {quote(folder)}/wrapper run "$1" "{dialect.task_id}"\n'
    )


def job_file(
    launch: Launch, header: str, input_sets: Sequence[InputSet], dialect: Dialect, inherited: bool = False
) -> str:
    """With `inherited`, stdout and stderr are captured by the wrapper's descriptors 3 and 9, not in files."""
    lines = [
        f"# {header} {' '.join(input_set.key for input_set in input_sets)}",
        f"gm_inputs={quote(' '.join(f'{input_set.key}/.' for input_set in input_sets))}",
        f"gm_files={sum(input_set.files for input_set in input_sets)}",
        f"gm_directory={quote((launch['directory'] or '').removeprefix('~/'))}",
        f"gm_setup={quote(launch['setup'] or '')}",
        f"gm_seconds={_nearly(launch['request'].get('seconds'))}",
        f"gm_restart_code={'' if (code := launch['restart_code']) is None else code}",
        f"gm_time_signal={dialect.time_signal}",
        f'gm_outputs() {{ "$1" {outputs_words(launch["outputs"])}; }}',
        f"gm_place() {{ {' && '.join([*_placing(launch), _streams(launch, inherited)])}; }}",
        *_fetching(launch),
        *_verdict(launch),
        "gm_start() {",
        *_environment(launch["env"]),
        *_credentials(launch),
        _command(launch),
        "}\n",
    ]
    return "\n".join(lines)


def outputs_words(outputs: Sequence[str] | None) -> str:
    return "all" if outputs is None else shlex.join(["these", *outputs])


def _nearly(seconds: int | None) -> str:
    """When the wrapper takes the time as used up. The scheduler's clock starts first, before any prolog."""
    return "" if not seconds else str(max(seconds - min(3 + seconds // 20, 120), 0))


def _placing(launch: Launch) -> list[str]:
    steps = []
    if launch["program_is_input"]:
        steps.append(f'chmod u+x "$gm_work"/{quote(launch["program"])}')
    if (wrapper := launch.get("wrapper")) and "/" in wrapper[0]:
        missing = quote(f"the job wrapper {wrapper[0]} is missing or not executable")
        steps.append(f"{{ [ -x {_from_home(wrapper[0])} ] || ! printf '%s\\n' {missing} >&2; }}")
    if launch["directory"]:
        names = (item["name"] for item in launch["inputs"] if item["name"] != launch["program"])
        steps += [f"gm_place_input {quote(name)}" for name in names]
    return steps


def _streams(launch: Launch, inherited: bool) -> str:
    """Open the streams on spare descriptors, so that a failure is told to the wrapper's log."""

    def target(name: str, stream: str | bool) -> str:
        if isinstance(stream, str):
            return _from_home(stream)
        if stream and inherited:
            return "&3" if name == "stdout" else "&9"
        return f'>"$gm_run/{name}"' if stream else "/dev/null"

    source = _from_home(launch["stdin"] or "/dev/null")
    errors = "&7" if launch["stderr"] is None else target("stderr", launch["stderr"])
    opened = f"6<{source} 7>{target('stdout', launch['stdout'])} 8>{errors}"
    return f"exec {opened} 3>&- 9>&-" if inherited else f"exec {opened}"


def _from_home(path: str) -> str:
    return '"$gm_home"/' + quote(path[2:]) if path.startswith("~/") else quote(path)


def _environment(env: dict[str, str]) -> list[str]:
    # With `getenv`, a job submitted from inside an allocation carries that allocation's variables. Its id
    # gives it away; without one, such a variable is the user's own choice.
    inherited = [
        pattern
        for dialect in DIALECTS.values()
        if any(name in env for name in _VARIABLE.findall(dialect.task_id))
        for pattern in dialect.job_variables
    ]
    return [
        f"command export {name}={quote(value)}"
        for name, value in env.items()
        if _IDENTIFIER.fullmatch(name) and not any(fnmatchcase(name, p) for p in ("gm_*", *inherited))
    ]


def _fetching(launch: Launch) -> list[str]:
    """With the job's environment, which may name an HTTP proxy, and with its credentials."""
    if not launch.get("fetches"):
        return []
    return [
        "gm_fetch() (",
        *_environment(launch["env"]),
        *_credentials(launch),
        f"exec /bin/sh {FETCH_FOLDER}/run </dev/null",
        ")",
    ]


def _verdict(launch: Launch) -> list[str]:
    """A job wrapper that writes to its error file says that the program never started."""
    if not (wrapper := launch.get("wrapper")):
        return []
    return [
        'gm_verdict() { [ -s "$gm_run/refused" ] || return 0; rm -f "$gm_run/started"',
        f"printf 'the job wrapper %s failed: ' {quote(wrapper[0])}",
        """head -c 200 "$gm_run/refused" | tr '\\n' ' '; echo; } >&2""",
    ]


def _credentials(launch: Launch) -> list[str]:
    names = launch.get("credentials", {})
    return [f'export {variable}="$gm_root"/credentials/{quote(name)}' for variable, name in names.items()]


def _command(launch: Launch) -> str:
    program = launch["program"]
    if launch["program_is_input"]:
        choose = f'gm_program="$gm_work"/{quote(program)}'
    elif "/" in program and not program.startswith("-"):
        choose = f"gm_program={_from_home(program)}"
    else:
        choose = f'gm_program={quote(program)}; [ ! -f "./$gm_program" ] || gm_program=./$gm_program'
    prefix = ""
    # A shell cannot export a name that is no identifier.
    if odd := [f"{name}={value}" for name, value in launch["env"].items() if not _IDENTIFIER.fullmatch(name)]:
        prefix += f"env -- {shlex.join(odd)} "
    if wrapper := launch.get("wrapper"):
        choose += '\nexport _CONDOR_WRAPPER_ERROR_FILE="$gm_run/refused"'
        prefix += f"{_from_home(wrapper[0])} {shlex.join(wrapper[1:])} "
    if launch["image"]:
        runner = '"$(command -v apptainer || command -v singularity || echo apptainer)"'
        binds = '--bind "$gm_work" --bind "$PWD"'
        binds += ' --bind "$gm_root/credentials"' if launch.get("credentials") else ""
        prefix += f'{runner} exec {binds} --pwd "$PWD" {quote(launch["image"])} '
    return f'{choose}\nexec {prefix}"$gm_program" {shlex.join(launch["argv"])} <&6 >&7 2>&8 6<&- 7>&- 8>&-'
