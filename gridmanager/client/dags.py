"""Workflows from Python: `Dag` writes a DAG file, and `Client.dags` runs one and looks at it."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gridmanager.client import umask
from gridmanager.client.connection import Connection
from gridmanager.client.quoting import literal, unexpanded
from gridmanager.errors import UserError

Json = dict[str, Any]
File = str | os.PathLike[str]
Commands = Mapping[str, object]
Names = str | Iterable[str]

_COMMAND = re.compile(r"\+?\w[\w.]*", re.ASCII)
_FILE_LISTS = ("transfer_input_files", "transfer_output_files")


class Dags:
    """A DAG goes by its id or its name. `Client.wait` and `Client.act` take its id as they do a batch's."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def submit(
        self,
        file: File,
        *,
        directory: File = ".",
        environment: Mapping[str, str] | None = None,
        **options: Any,
    ) -> Json:
        """Run a DAG file, exactly once even if the manager dies meanwhile. Returns what `status` does.

        `options` are name, site, force, rescue, priority, always_run_post, max_jobs, max_idle, max_pre and
        max_post.
        """
        body = {
            "file": os.fspath(file),
            "directory": os.path.abspath(directory),
            "environment": dict(os.environ if environment is None else environment),
            "umask": umask.current(),
            "key": os.urandom(16).hex(),
            **options,
        }
        return dict(self._connection.safe_call("POST", "dags", body))

    def all(self) -> list[Json]:
        return list(self._connection.call("GET", "dags"))

    def status(self, dag: int | str) -> Json:
        return dict(self._connection.safe_call("GET", _path(dag)))

    def nodes(self, dag: int | str) -> Iterator[Json]:
        return map(json.loads, self._connection.lines(f"{_path(dag)}/nodes", method="GET"))

    def graph(self, dag: int | str, format: str = "dot") -> str:
        """`format` is dot or svg."""
        return str(self._connection.call("GET", f"{_path(dag)}/graph?format={quote(format)}")["graph"])


class Dag:
    """Builds the text of a DAG file. Each method that adds a node returns its name, for use in `after`."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: set[str] = set()
        self._descriptions: dict[str, str] = {}

    def job(self, name: str, description: File | Commands, **options: Any) -> str:
        """`description` is a submit file, or submit commands. In those a string is the submit language,
        macros and all, while a list (of arguments or files) and a path stand for exactly themselves.

        `options` are after, variables, pre, post, retries, unless_exit, pre_skip, abort_on, priority,
        category, directory and noop.
        """
        return self._node("JOB", name, self._described(description), **options)

    def data(
        self,
        name: str,
        source: File,
        destination: File,
        *,
        checksum: str | None = None,
        fallbacks: Sequence[File] = (),
        **options: Any,
    ) -> str:
        """A transfer, between places as `grid data copy` takes them."""
        texts = {"data_source": source, "data_destination": destination}
        texts |= {"data_checksum": checksum} if checksum else {}
        commands: dict[str, object] = {name: unexpanded(text) for name, text in texts.items()}
        commands |= {"data_fallbacks": list(fallbacks)} if fallbacks else {}
        return self._node("DATA", name, self._described(commands), **options)

    def subdag(self, name: str, file: File, **options: Any) -> str:
        return self._node("SUBDAG EXTERNAL", name, _file(file), **options)

    def final(self, name: str, description: File | Commands, **options: Any) -> str:
        """The node that runs last, whatever became of the others."""
        return self._node("FINAL", name, self._described(description), **options)

    def depend(self, parents: Names, children: Names, *, weak: bool = False) -> None:
        """With `weak`, the children need the parents only to have ended."""
        above, below = self._known(parents), self._known(children)
        if above and below:
            self._lines.append(f"{'WEAK ' * weak}PARENT {' '.join(above)} CHILD {' '.join(below)}")

    def limit(self, category: str, nodes: int) -> None:
        self._lines.append(f"MAXJOBS {_word(category)} {nodes:d}")

    def write(self, path: File) -> Path:
        Path(path).write_text(str(self), encoding="utf-8")
        return Path(path)

    def __str__(self) -> str:
        shared = [f"SUBMIT-DESCRIPTION {name} {{\n{text}}}" for text, name in self._descriptions.items()]
        return "".join(f"{line}\n" for line in (*shared, *self._lines))

    def _node(
        self,
        keyword: str,
        name: str,
        description: str,
        *,
        after: Names = (),
        variables: Commands | None = None,
        pre: Sequence[object] | str = (),
        post: Sequence[object] | str = (),
        retries: int = 0,
        unless_exit: int | None = None,
        pre_skip: int | None = None,
        abort_on: int | None = None,
        priority: int = 0,
        category: str | None = None,
        directory: File | None = None,
        noop: bool = False,
    ) -> str:
        if _word(name) in self._names:
            raise UserError(f"there is already a node {name!r}")
        parents = self._known(after)
        folder = f" DIR {_file(directory)}" if directory else ""
        lines = [f"{keyword} {name} {description}{folder}{' NOOP' * noop}"]
        if variables:
            pairs = (f"{_name(key)}={_quoted(_value(key, value))}" for key, value in variables.items())
            lines.append(f"VARS {name} {' '.join(pairs)}")
        for kind, script in (("PRE", pre), ("POST", post)):
            if words := script.split() if isinstance(script, str) else script:
                lines.append(f"SCRIPT {kind} {name} {' '.join(map(_word, words))}")
        if retries:
            unless = f" UNLESS-EXIT {unless_exit:d}" if unless_exit else ""
            lines.append(f"RETRY {name} {retries:d}{unless}")
        numbers = {"PRE_SKIP": pre_skip, "ABORT-DAG-ON": abort_on, "PRIORITY": priority or None}
        lines += (f"{word} {name} {number:d}" for word, number in numbers.items() if number is not None)
        if category:
            lines.append(f"CATEGORY {name} {_word(category)}")
        self._lines += lines
        self._names.add(name)
        self.depend(parents, name)
        return name

    def _known(self, given: Names) -> list[str]:
        names = [given] if isinstance(given, str) else list(given)
        if unknown := [name for name in names if name not in self._names]:
            raise UserError(f"there is no node {unknown[0]!r} yet")
        return names

    def _described(self, description: File | Commands) -> str:
        if not isinstance(description, Mapping):
            return _file(description)
        lines = (
            f"queue {_value(key, value)}" if key == "queue" else f"{_name(key)} = {_value(key, value)}"
            for key, value in sorted(description.items(), key=lambda item: item[0] == "queue")
        )
        text = "".join(f"    {line}\n" for line in lines)
        return self._descriptions.setdefault(text, f"description:{len(self._descriptions) + 1}")


def _path(dag: int | str) -> str:
    return f"dags/{quote(os.fsencode(str(dag)), safe='') or '%20'}"


def _value(key: str, value: object) -> str:
    quoted = unexpanded if key.lower().startswith("data_") else literal  # a transfer is never matched
    if isinstance(value, list | tuple) and key in _FILE_LISTS:
        if any("," in str(item) for item in value):
            raise UserError(f"a name in {key} cannot have a comma")
        value = ", ".join(map(quoted, value))
    elif isinstance(value, list | tuple):
        from classads.arguments import join_arguments

        value = '"' + quoted(join_arguments([str(item) for item in value])).replace('"', '""') + '"'
    elif isinstance(value, os.PathLike):
        value = quoted(value)
    if (text := _one_line(str(value))).rstrip().endswith("\\"):
        raise UserError(f"{text!r} ends with a backslash, which would join it to the next line")
    return text


def _name(key: str) -> str:
    if not _COMMAND.fullmatch(key):
        raise UserError(f"{key!r} is not a name; use letters, digits and underscores")
    return key


def _word(value: object) -> str:
    if (text := _one_line(str(value))).split() != [text] or text.endswith("\\"):
        raise UserError(f"{text!r} must be one word, because DAG files have no quotes for names or scripts")
    return text


def _file(file: File) -> str:
    path = _one_line(os.fspath(file))
    return path if re.fullmatch(r"[\w./+-]+", path) else _quoted(path)


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def _one_line(text: str) -> str:
    if re.search("[\n\r\0]", text):
        raise UserError(f"{text!r} has a line break or a NUL, which a DAG file cannot hold")
    return text
