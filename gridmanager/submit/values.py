"""Turns the text of a command into the value of an attribute."""

import contextlib
import math
import re
import shlex
from collections.abc import Callable, Iterator
from fractions import Fraction

import classads
from classads import arguments as v2
from gahp.dialects import batch_systems, is_batch_system
from gahp.gateways import forms, gateway_named
from gridmanager.attributes import UNIVERSES, Universe
from gridmanager.client.paths import join_remaps, split_list, split_remaps
from gridmanager.errors import Invalid, shown
from gridmanager.jobs.dependency import parse as parse_dependency
from gridmanager.jobs.lists import split_input_remaps, split_plugins
from gridmanager.jobs.locations import Checksum, Location, is_url
from gridmanager.jobs.notification import When, addresses

from . import times
from .sitepaths import as_url

TRUTH = {"true": True, "t": True, "yes": True, "false": False, "f": False, "no": False}
CONTAINER_UNIVERSES = ("container", "docker")
"""As in HTCondor, their jobs are in the vanilla universe."""

_INTEGER = re.compile(r"[-+]?[0-9]{1,18}")
_SIZE = re.compile(r"\+?([0-9]{1,18}(?:\.[0-9]{0,18})?|\.[0-9]{1,18})\s*(?:([KMGTP])(?:i?B)?|(B))?", re.I)
_DOUBLE_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_BARE_QUOTE = re.compile(r'(?<!\\)"')
_SURROGATE = re.compile("[\ud800-\udfff]")
_LIMIT = re.compile(r"[a-z_]\w*(\.[a-z_]\w*)?(:[0-9]*\.?[0-9]+)?", re.ASCII)
_FILE_NAME = re.compile(r"(?!(my|target)\.)[\w/-]+\.\w+", re.IGNORECASE)
_VERSION = re.compile(r"([0-9]{1,6})(?:\.([0-9]{1,2}))?")
_LOGIN = re.compile(r"([^\s@-][^\s]*@)?(\w[\w.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?")


@contextlib.contextmanager
def _refusing(mend: str = "") -> Iterator[None]:
    """Turn a parser's ValueError into the user's error."""
    try:
        yield
    except ValueError as error:
        raise Invalid(f"{error}; {mend}" if mend else str(error)) from None


def constant(text: str) -> object:
    """The value of an expression outside any ad, or ERROR if it is not an expression."""
    try:
        return classads.parse(text, "old").evaluate()
    except classads.ParseError:
        return classads.ERROR


def expression(text: str) -> object:
    """As in condor_submit, a backslash escapes nothing but a double quote."""
    if _INTEGER.fullmatch(text) and text.lstrip("+-")[0] != "0":
        return int(text)
    try:
        return classads.parse(text, "old")
    except classads.ParseError as error:
        raise Invalid(f"{shown(text)} is not an expression ({error}); text needs double quotes") from None


def literal(text: str, is_last: bool = True) -> str:
    """What `expression` reads as this text. Only at the expression's end can it close with a backslash."""
    escaped = text.replace('"', '\\"')
    return f'substr("{escaped} ", 0, -1)' if text.endswith("\\") and not is_last else f'"{escaped}"'


def written(parsed: classads.Expr) -> str:
    """One line that `expression` reads as this expression, or else as one with its value."""
    if "\\" not in (text := str(parsed)):
        return text
    old = classads.ClassAd({"x": parsed}).to_old().partition("=")[2].strip()
    with contextlib.suppress(classads.ParseError):
        if old.isprintable() and classads.parse(old, "old") == parsed:
            return old
    return f"eval({literal(text, is_last=False)})"


def requirements(text: str) -> object:
    if _FILE_NAME.fullmatch(unquoted(text)) and not isinstance(constant(text), float):
        mend = "to send a file, list it in 'transfer_input_files', and install from it in the job's script"
        raise Invalid(f"{shown(text)} is not a condition on machines; {mend}")
    if isinstance(constant(text), str):
        raise Invalid(f"{shown(text)} is text, which holds nowhere; remove the double quotes around it")
    return expression(text)


def number(text: str) -> float:
    value = int(text) if _INTEGER.fullmatch(text) else constant(text)
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise Invalid(f"{shown(text)} is not a number; give one, or an expression of numbers")
    return value


def integer(text: str) -> int:
    return int(number(text))


def _at_least(minimum: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if (value := integer(text)) < minimum:
            raise Invalid(f"{value} is too small; give {minimum} or more")
        return value

    return convert


count, positive = _at_least(0), _at_least(1)
text = str


def boolean(text: str) -> bool:
    value = TRUTH[text.lower()] if text.lower() in TRUTH else constant(text)
    if not isinstance(value, int | float):
        raise Invalid(f"{shown(text)} is neither true nor false; write one of those")
    return bool(value)


def _one_of(*words: str, **synonyms: str) -> Callable[[str], str]:
    def convert(text: str) -> str:
        word = synonyms.get(text.upper(), text.upper())
        if word not in words:
            raise Invalid(f"{shown(text)} is not a choice; write {' or '.join(words)}")
        return word

    return convert


whether_to_transfer = _one_of("YES", "NO", "IF_NEEDED", TRUE="YES", FALSE="NO")
when_to_transfer = _one_of("ON_EXIT", "ON_EXIT_OR_EVICT", "ON_SUCCESS")


dependency_failure = _one_of("HOLD", "REMOVE")


def dependency(text: str) -> str:
    return str(parse_dependency(unquoted(text)))


def notification(text: str) -> int:
    return When[_one_of(*When.__members__)(text)].value


def notify_user(text: str) -> str:
    with _refusing():
        return ", ".join(addresses(unquoted(text)))


def boolean_or_auto(text: str) -> bool | None:
    return None if text.lower() == "auto" else boolean(text)


def retry_condition(text: str) -> object:
    """An exit code that ends the retries, or a condition that does."""
    code = constant(text)
    return expression(f"ExitCode =?= {code}" if type(code) is int else text)


def amount(text: str, example: str = "2") -> object:
    """How much of a resource is wanted: a number, or an expression that is settled later."""
    if text.lower() == "undefined":
        return None
    try:
        value = expression(text)
    except Invalid:
        value = ""
    known = constant(text) if isinstance(value, classads.Expr) else value
    if isinstance(known, str) or (isinstance(known, int | float) and known < 0):
        raise Invalid(f"{shown(text)} is not an amount; write one such as {example}, or an expression")
    return value


def _size(unit: str) -> Callable[[str], object]:
    """A size in whole `unit`s (K or M), rounded up. All units are powers of 1024."""

    def convert(text: str) -> object:
        if match := _SIZE.fullmatch(text):
            power = "BKMGTP".index((match[2] or match[3] or unit).upper()) - "BKMGTP".index(unit)
            units = math.ceil(Fraction(match[1]) * Fraction(1024) ** power)
            if units >= 2**63:
                raise Invalid(f"{shown(text)} is too large; check the unit")
            return units
        return amount(text, "512MB or 4GB")

    return convert


kibibytes, mebibytes = _size("K"), _size("M")


def seconds(text: str) -> object:
    if (typed := times.duration(text)) is not None:
        return typed
    bare = unquoted(text)
    return int(bare) if re.fullmatch("[0-9]{1,18}", bare) else amount(text, "90m, 1:30:00 or 5400")


def cuda_version(text: str) -> int:
    """As NVIDIA encodes it: 12.1 is 12010."""
    if not (version := _VERSION.fullmatch(unquoted(text))):
        raise Invalid(f"{shown(text)} is not a version; write one such as 12.1")
    major = int(version[1])
    return major if major >= 1000 else 1000 * major + 10 * int(version[2] or 0)


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def double_quoted(text: str) -> str:
    return '"' + text.replace('"', '""') + '"'


def _inside_quotes(text: str) -> str:
    if match := _DOUBLE_QUOTED.fullmatch(text):
        return match[1].replace('""', '"')
    raise Invalid(
        f"the double quotes in {shown(text)} must enclose the whole value; "
        'inside them, group words with single quotes and write "" for a double quote'
    )


def arguments(text: str) -> str:
    """Either quoting style, as a raw V2 string."""
    return v2.join_arguments(words(text))


def words(text: str) -> list[str]:
    if text.startswith('"'):
        with _refusing("inside single quotes, write '' for a single quote"):
            return v2.split_arguments(_inside_quotes(text))
    if '"' in text and _BARE_QUOTE.search(text):
        raise Invalid(f"{shown(text)} has a bare double quote; group words like this: \"one 'two words'\"")
    return re.findall(r"[^ \t\n]+", text.replace('\\"', '"'))


def environment(text: str) -> dict[str, str]:
    with _refusing("write it like this: \"A=1 B='two words'\""):
        if text.startswith('"'):
            return v2.split_environment(_inside_quotes(text))
        return v2.split_environment_v1(text)


def open_mode(text: str) -> str:
    if (mode := unquoted(text).lower()) not in ("append", "truncate"):
        raise Invalid(f"{shown(text)} is not a mode; write append or truncate")
    return mode


def file_name(text: str) -> str:
    if is_url(text):
        mend = "URLs belong in transfer_input_files, transfer_output_remaps and output_destination"
        raise Invalid(f"{shown(file_or_url(text))} is a URL; {mend}")
    return text


def file_or_url(text: str) -> str:
    if is_url(text):
        Location.parse(text)
    return text


def file_list(text: str) -> str:
    return ",".join(dict.fromkeys(file_or_url(as_url(path)) for path in split_list(unquoted(text))))


def sandbox_list(text: str) -> str:
    listed = ",".join(dict.fromkeys(split_list(unquoted(text))))
    for name in map(file_name, listed.split(",")):
        if name.startswith("/") or ".." in name.split("/"):
            raise Invalid(
                f"{shown(name)} is outside the job's sandbox; "
                "name it relative to where the job runs, and place it with transfer_output_remaps"
            )
    return listed


def remaps(text: str) -> str:
    if unquoted(text) == text:
        raise Invalid('the value needs double quotes, as in "out.txt = results/out.txt; a = b"')
    with _refusing("put ';' between entries"):
        given = split_remaps(unquoted(text))
        named = {name: file_or_url(as_url(destination)) for name, destination in given.items()}
    return unquoted(text) if named == given else join_remaps(named)


def input_remaps(text: str) -> str:
    with _refusing('write it like this: "data/run7.csv = input.csv; a = b"'):
        given = split_input_remaps(unquoted(text))
    named = {as_url(source): name for source, name in given.items()}
    return unquoted(text) if named == given else join_remaps(named)


def shell_words(text: str) -> str:
    try:
        shlex.split(text)
    except ValueError as error:
        raise Invalid(f"{shown(text)} cannot be split into words ({error}); quote as in a shell") from None
    return text


def modules(text: str) -> str:
    names = unquoted(text).replace(",", " ").split()
    for name in (name for name in names if name.startswith("-") or name in ("module", "load")):
        raise Invalid(f"{shown(name)} is not a module's name; write only the names, as in gcc/13 openmpi")
    return " ".join(names)


def concurrency_limits(text: str) -> str:
    names = sorted(text.lower().replace(",", " ").split())
    for name in names:
        if not _LIMIT.fullmatch(name):
            raise Invalid(f"{shown(name)} is not a limit; write NAME or NAME:COUNT")
    return ",".join(names)


def universe(text: str) -> int:
    for name, code in UNIVERSES.items():
        if text.lower() in (name, str(code)):
            return code
    if text.lower() in CONTAINER_UNIVERSES:
        return Universe.VANILLA
    mend = f"use {', '.join([*UNIVERSES, *CONTAINER_UNIVERSES])}"
    raise Invalid(f"the {shown(text)} universe is not supported; {mend}")


def grid_resource(text: str) -> str:
    """Check a grid resource and give it its one spelling: a gateway's, or `batch SYSTEM [LOGIN]`."""
    with _refusing():
        if gateway := gateway_named(text):
            return gateway
    words = text.split()
    if words and words[0].lower() in ("slurm", "pbs", "lsf", "sge"):
        words.insert(0, "batch")

    def form() -> str:
        return f"write 'batch {'|'.join(batch_systems())} [user@host[:port]]'"

    if len(words) < 2 or words[0].lower() != "batch" or not is_batch_system(words[1]):
        raise Invalid(f"{shown(text)} is not a supported kind of resource; {form()}, {forms()}")
    if len(words) > 3 or not all(map(_LOGIN.fullmatch, words[2:])):
        raise Invalid(f"{shown(' '.join(words[2:]))} is not a login; {form()}")
    return " ".join(["batch", words[1].lower(), *words[2:]])


def is_text(text: str) -> bool:
    """False for a NUL, which no program can be given, and for bytes that were not UTF-8."""
    return "\0" not in text and (text.isascii() or not _SURROGATE.search(text))


def location(text: str) -> str:
    return file_or_url(unquoted(text))


def locations(text: str) -> str:
    return v2.join_arguments(list(map(file_or_url, words(text))))


def checksum(text: str) -> str:
    return str(Checksum.parse(unquoted(text)))


def output_destination(text: str) -> str:
    if not is_url(text := as_url(unquoted(text))):
        mend = "for a folder of this computer, write file:///PATH"
        raise Invalid(f"{shown(text)} is not a URL, or SITE:path with the name of a site; {mend}")
    return file_or_url(text)


def plugins(text: str) -> str:
    with _refusing("write 'SCHEME = PROGRAM', with ';' between entries"):
        split_plugins(text := unquoted(text))
    return text
