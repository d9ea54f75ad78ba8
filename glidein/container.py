"""The parts of a launch plan's script that run its program under Apptainer or Singularity.

The runtime is started with a short script of ours, which makes RUN/container/entered from inside and then
becomes the program. So a container that cannot start is never taken for a program that failed.

An image from a registry is pulled into IMAGES/KEY, in the site's folder, which has:
    BATCH.sif   the image as it was when that batch first needed it. Equal ones are hard links
    lock/       exists while a job pulls, which renews its time every second
    failed      what the last pull said, if it failed
    cache/      the runtime's own, by which it knows that a tag still names the same image
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from shlex import quote
from typing import TypedDict

RUNTIMES = ("apptainer", "singularity")
FOLDER = ".grid-image"
"""The input that holds an image which was sent. It leaves the sandbox before the program starts."""
RUNSCRIPT = "/.singularity.d/runscript"
"""An image's own program: its entry point, given its default command unless there are arguments."""
NO_IMAGE = 75
"""An exit code of the `prepare` step."""

_URI = re.compile(r"(docker|oras|library|shub|https?)://")


class Container(TypedDict, total=False):
    """How the plan's `image` is run."""

    batch: str
    """The jobs with the same word get the same image, even if its tag is moved meanwhile."""
    variables: list[str]
    """Those of the job's that override the image's."""
    target: str
    """A further path for the sandbox in the container, from which the job then works."""
    entry_point: bool
    """The program is an argument of RUNSCRIPT."""


def is_pulled(image: str) -> bool:
    return bool(_URI.match(image))


def is_sent(image: str | None) -> bool:
    return bool(image and image.startswith(f"{FOLDER}/"))


def prepare(image: str) -> Iterator[str]:
    """A relative path may be that of an input, which is not in its place yet."""
    if is_sent(image):
        yield f'mv "$gm_work/{FOLDER}" "$gm_run/" || exit'
    elif image.startswith(("/", "~/")):
        missing = quote(f"the image {image} is not there")
        yield f"[ -e {_path(image)} ] || {{ printf '%s\\n' {missing} >&2; exit {NO_IMAGE}; }}"


def start(image: str, container: Container, env: Mapping[str, str], gpus: int) -> Iterator[str]:
    """Sets the variables that `words` reads, and writes the script that the container runs."""
    found = " || ".join(f"command -v {name}" for name in RUNTIMES)
    yield f'gm_runtime=$({found}) || gm_fail "its node has neither {" nor ".join(RUNTIMES)}"'
    yield 'gm_inside=$gm_run/container; mkdir -p "$gm_inside" "$gm_run/.grid-tmp" || exit'
    yield 'rm -f "$gm_inside/entered"; true >"$gm_inside/begun" || exit'
    if is_pulled(image):
        key = hashlib.sha256(image.encode()).hexdigest()[:24]
        batch = "digest" if "@sha256:" in image else container.get("batch", "any")
        yield f"gm_uri={quote(image)} gm_pulled=$gm_images/{key}-$(uname -m)"
        yield f"gm_image=$gm_pulled/{quote(batch)}.sif"
        yield _PULL
    else:
        yield f"gm_image={_path(image)}"
    yield "gm_gpus=--nv; [ ! -e /dev/kfd ] || gm_gpus=--rocm"
    if not gpus:  # though a scheduler's own option may have asked for some
        yield '[ -n "$CUDA_VISIBLE_DEVICES$ROCR_VISIBLE_DEVICES" ] || gm_gpus='
    own = {name: env[name] for name in container.get("variables", ()) if name in env}
    if target := container.get("target"):
        own["_CONDOR_SCRATCH_DIR"] = target
        yield f'gm_start={quote(target)}${{PWD#"$gm_work"}}'
    else:
        yield "gm_start=$PWD"
    script = _script(own, container.get("entry_point", False))
    yield f'printf %s {quote(script)} >"$gm_inside/start" || exit'
    # Otherwise the runtime, and the entry point, would have a shell evaluate the job's text.
    yield "export APPTAINER_NO_EVAL=1 SINGULARITY_NO_EVAL=1"


def words(container: Container, depth: int, has_directory: bool, credentials: Iterable[str]) -> list[str]:
    """Of the node's files it sees only its own. Home and /tmp, where other jobs' are, are empty folders."""
    folders = [f'"${{gm_work%{"/*" * depth}}}"', '"$gm_inside":/.grid', *['"$PWD"'] * has_directory]
    folders += [f'"${{{variable}%/*}}"' for variable in credentials]
    folders += [f'"$gm_work":{quote(container["target"])}'] if "target" in container else []
    return [
        """/bin/sh -c 'exec "$@" 9>&2 2>>"$0"' "$gm_run/log" "$gm_runtime" --silent exec $gm_gpus""",
        '--contain --workdir "$gm_run/.grid-tmp" --bind /dev --pwd "$gm_start"',
        *(f"--bind {folder}" for folder in folders),
        '"$gm_image" /bin/sh /.grid/start',
    ]


def finish() -> Iterator[str]:
    """A job that was stopped keeps the cause of that."""
    yield '[ -e "$gm_run/container/entered" ] || [ "$4" != exit ] || rm -f "$gm_run/started"'


def _script(env: Mapping[str, str], entry_point: bool) -> str:
    """It needs only `sh` of the image. Until descriptor 9 is put back, errors go to the log."""
    lines = ['[ -d "$TMPDIR" ] || unset TMPDIR', "export SINGULARITY_NO_EVAL=1"]
    lines += (f"export {name}={quote(value)}" for name, value in env.items())
    lines.append('[ -z "$_CONDOR_CHIRP_CONFIG" ] || PATH=$PATH:${_CONDOR_CHIRP_CONFIG%/*}')
    lines += [f'set -- {RUNSCRIPT} "$@"'] * entry_point
    lines += [
        'command -v "$1" >/dev/null || { printf "%s: it is not in the container\\n" "$1" >&2; exit 127; }',
        'true >/.grid/entered && exec 2>&9 9>&- && exec "$@"',
    ]
    return "\n".join([*lines, ""])


def _path(image: str) -> str:
    if is_sent(image):
        return f'"$gm_run"/{quote(image)}'
    if image.startswith("~/"):
        return f'"$gm_home"/{quote(image[2:])}'
    return quote(image) if image.startswith("/") or "://" in image else f'"$PWD"/{quote(image)}'


# The lock only spares work: an image takes its name when it is whole. Jobs that waited share a failure.
_PULL = """\
gm_pull() (
    trap 'rm -rf "$gm_draft" "$gm_pulled/lock"' EXIT
    trap 'exit 1' HUP INT TERM
    gm_draft=$gm_pulled/draft.$(uname -n).$$
    [ ! -e "$gm_image" ] || exit 0
    export APPTAINER_CACHEDIR="$gm_pulled/cache" SINGULARITY_CACHEDIR="$gm_pulled/cache"
    "$gm_runtime" --silent pull "$gm_draft" "$gm_uri" >"$gm_inside/pull" 2>&1 &
    while kill -0 $! 2>/dev/null; do touch -c "$gm_pulled/lock"; sleep 1; done
    wait $! || { cp "$gm_inside/pull" "$gm_pulled/failed"; exit 1; }
    "$gm_runtime" cache clean --force --type blob >/dev/null 2>&1
    for gm_old in "$gm_pulled"/*.sif; do
        ! cmp -s "$gm_draft" "$gm_old" || ! ln "$gm_old" "$gm_image" || exit 0
    done
    mv "$gm_draft" "$gm_image"
) </dev/null 6<&- 7>&- 8>&-
until [ -e "$gm_image" ]; do
    { [ -d "$gm_pulled" ] || (umask 077 && mkdir -p "$gm_pulled"); } || exit
    if [ -n "$(find "$gm_pulled/failed" -newer "$gm_inside/begun" 2>/dev/null)" ]; then
        gm_fail "cannot pull $gm_uri: $(tail -c 600 "$gm_pulled/failed")"
    elif mkdir "$gm_pulled/lock" 2>/dev/null; then
        gm_pull || gm_fail "cannot pull $gm_uri: $(tail -c 600 "$gm_inside/pull")"
    elif [ -d "$gm_pulled/lock" ]; then
        sleep 1
        find "$gm_pulled/lock" -prune -mmin +3 -exec rmdir {} \\; 2>/dev/null
    else
        mkdir "$gm_inside/tried" 2>/dev/null || gm_fail "cannot write in $gm_pulled"
    fi
done
touch -c "$gm_image\""""
