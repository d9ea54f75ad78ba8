"""Reads a DAG file, with all that it includes and splices, and refuses what could not run."""

from __future__ import annotations

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

from gridmanager.errors import Invalid, shown
from gridmanager.submit.errors import SourceLine
from gridmanager.submit.sources import Sources
from gridmanager.workflows.directives import DIRECTIVES, configure
from gridmanager.workflows.graph import DagGraph, DagNode, Dependency, Inline, NodeKind, Script
from gridmanager.workflows.properties import JOB_MACROS, MACROS, PROPERTIES
from gridmanager.workflows.statements import Statement, StatementRefused, Words, keyword, statements

MAX_FILE_BYTES = 256 << 20
MAX_NODES = 1_000_000
MAX_DEPTH = 50
MAX_FILES = 100_000
"""INCLUDE and SPLICE statements that are followed."""
MAX_MENTIONS = 20_000_000
"""Statements and ends of dependencies, once splices and ALL_NODES are written out."""

SYNTAX = {
    "JOB": "JOB node file [DIR folder] [NOOP] [DONE]",
    "DATA": "DATA node file [DIR folder] [NOOP] [DONE]",
    "SUBDAG": "SUBDAG EXTERNAL node file [DIR folder] [NOOP] [DONE]",
    "FINAL": "FINAL node file [DIR folder] [NOOP]",
    "SERVICE": "SERVICE node file [DIR folder] [NOOP]",
    "PROVISIONER": "",
    "SUBMIT_DESCRIPTION": "SUBMIT-DESCRIPTION name {, then submit commands, then } on a line of its own",
    "SPLICE": "SPLICE name file [DIR folder]",
    "INCLUDE": "INCLUDE file",
    "PARENT": "PARENT node... CHILD node...",
    "WEAK": "WEAK PARENT node... CHILD node...",
    "CONNECT": "CONNECT splice splice",
    "PIN_IN": "PIN_IN node number",
    "PIN_OUT": "PIN_OUT node number",
    "SCRIPT": "SCRIPT [DEFER code seconds] [DEBUG file type] PRE|POST|HOLD node program [argument...]",
    "VARS": 'VARS node [PREPEND|APPEND] name="value"...',
    "RETRY": "RETRY node number [UNLESS-EXIT code]",
    "ABORT_DAG_ON": "ABORT-DAG-ON node code [RETURN code]",
    "TOLERANCE": "TOLERANCE node number[%] [FAIL-FAST|WAIT]",
    "PRE_SKIP": "PRE_SKIP node code",
    "PRIORITY": "PRIORITY node number",
    "CATEGORY": "CATEGORY node category",
    "MAXJOBS": "MAXJOBS category number",
    "DONE": "DONE node",
    "SAVE_POINT_FILE": "SAVE_POINT_FILE node [file]",
    "CONFIG": "CONFIG file",
    "ENV": "ENV GET name..., or ENV SET name=value;name=value",
    "SET_JOB_ATTR": "SET_JOB_ATTR name = expression",
    "DOT": "DOT file [UPDATE|DONT-UPDATE]",
    "NODE_STATUS_FILE": "NODE_STATUS_FILE file [seconds] [ALWAYS-UPDATE]",
    "JOBSTATE_LOG": "JOBSTATE_LOG file",
    "REJECT": "",
}
_KINDS = {kind.name: kind for kind in NodeKind}
_NOT_FOR_FINAL = frozenset({"RETRY", "ABORT_DAG_ON", "PRIORITY", "CATEGORY", "DONE"})
_JOIN_NODE = re.compile(r"(.*\+)?_condor_join_node_?\d+")
"""DAGMan puts one between many parents and many children, and lists it in rescue files."""


@dataclass
class _Scope:
    """One DAG file with its includes: the whole DAG, or a splice."""

    prefix: str
    directory: str
    descriptions: dict[str, Inline]
    own: list[DagNode] = field(default_factory=list)
    pins: defaultdict[str, dict[int, list[DagNode]]] = field(default_factory=lambda: defaultdict(dict))
    first: list[DagNode] = field(default_factory=list)
    last: list[DagNode] = field(default_factory=list)


class DagParser:
    """Fills in `dag`. With `texts`, those stand for the disk."""

    def __init__(
        self, dag: DagGraph, texts: Mapping[str, str] | None = None, locate: Callable[[str], str] = str
    ) -> None:
        self._locate = locate
        self.dag = dag
        self._stored = texts
        self._splices: dict[str, tuple[_Scope, SourceLine]] = {}
        self._limited: dict[str, SourceLine] = {}
        self._reading: list[str] = []
        self._files = self._mentions = 0
        self._configured = ""

    def read(self) -> DagGraph:
        self._read_scope(self.dag.file, _Scope("", "", {}), None)
        if not self.dag.nodes:
            raise SourceLine(self.dag.file).error("there is no node; add one, as in 'JOB A a.sub'")
        self.dag.refuse_cycles()
        used = {node.category for node in self.dag.nodes}
        for category, place in self._limited.items():
            if category not in used:
                self.dag.warn(place, f"no node has the category {shown(category)}, so this limits nothing")
        return self.dag

    def read_rescue(self, file: str) -> None:
        """The DAG may have been edited since, so a node that is gone is no error."""
        scope = _Scope("", "", {})
        for statement in statements(self._text(file, None), file):
            if statement.keyword not in ("DONE", "RETRY"):
                raise statement.place.error("a rescue file has only DONE and RETRY lines")
            name = "".join(statement.rest.split()[:1])
            if name in self.dag.named or not name:
                self._carry_out(statement, scope)
            elif not _JOIN_NODE.fullmatch(name):
                self.dag.warn(statement.place, f"the DAG no longer has the node {shown(name)}")

    def _read_scope(self, file: str, scope: _Scope, place: SourceLine | None) -> None:
        """Nodes are defined first, so that a line may name one that comes later."""
        start, later = len(self.dag.nodes), []
        for statement in self._statements(file, scope, place):
            if statement.keyword in _KINDS or statement.keyword in ("SPLICE", "SUBMIT_DESCRIPTION"):
                self._carry_out(statement, scope)
            else:
                later.append(statement)
        for node in scope.own if scope.descriptions else ():
            if isinstance(node.description, str) and node.kind is not NodeKind.SUBDAG:
                node.description = scope.descriptions.get(node.description, node.description)
        for statement in later:
            self._carry_out(statement, scope)
        inside = [node for node in self.dag.nodes[start:] if node.ordinary]
        scope.first = [node for node in inside if not node.above]
        scope.last = [node for node in inside if not node.below]

    def _statements(self, file: str, scope: _Scope, place: SourceLine | None) -> Iterator[Statement]:
        source = os.path.join(scope.directory, file)
        path = os.path.normpath(os.path.join(self.dag.directory, source))
        self._files += 1
        if place and path in self._reading:
            raise place.error(f"{shown(file)} would contain itself")
        if place and (len(self._reading) >= MAX_DEPTH or self._files > MAX_FILES):
            raise place.error(f"files go past the limit of {MAX_DEPTH} deep or {MAX_FILES:,} in all")
        self._reading.append(path)
        for statement in statements(self._text(source, place), source):
            if statement.keyword == "INCLUDE":
                self._carry_out(statement, scope)
                yield from self._statements(Words(statement.rest).take(""), scope, statement.place)
            else:
                yield statement
        self._reading.pop()

    def _text(self, source: str, place: SourceLine | None) -> str:
        path = os.path.join(self.dag.directory, source)
        if path not in self.dag.texts:
            try:
                if self._stored is not None:
                    self.dag.texts[path] = self._stored[path]
                elif os.path.exists(real := self._locate(path)) and not os.path.isfile(real):
                    raise Invalid(f"{shown(source)} is not a file")
                else:
                    self.dag.texts[path] = "\n".join(
                        Sources("/", {}, locate=self._locate).file(path, MAX_FILE_BYTES)
                    )
            except Invalid as error:
                raise (place or SourceLine(source)).error(error) from None
        return self.dag.texts[path]

    def _carry_out(self, statement: Statement, scope: _Scope) -> None:
        word, rest, place, _ = statement
        try:
            self._mention(1)
            if word in _KINDS:
                self._node(statement, scope)
            elif word in PROPERTIES:
                self._property(statement, scope)
            elif word in ("PARENT", "WEAK"):
                self._dependency(statement, scope)
            elif word not in SYNTAX:
                raise StatementRefused(_unknown(word, rest))
            elif (word in DIRECTIVES or word == "CONFIG") and scope.prefix:
                if word == "CONFIG" or (word == "ENV" and rest.lstrip().upper().startswith("SET")):
                    raise StatementRefused(f"{word} applies to a whole DAG; move it out of the splice")
                self.dag.warn(place, f"{word} has no effect inside a splice")
            elif word in DIRECTIVES:
                DIRECTIVES[word](self.dag, rest, place)
            else:
                self._other(statement, words := Words(rest), scope)
                words.end()
        except StatementRefused as error:
            raise place.error(error) from None
        except Invalid as error:
            raise place.error(f"{error}; write {SYNTAX[word]}") from None

    def _node(self, statement: Statement, scope: _Scope) -> None:
        dag, kind, words = self.dag, _KINDS[statement.keyword], Words(statement.rest)
        if kind is NodeKind.SUBDAG and not words.has("EXTERNAL"):
            raise Invalid("EXTERNAL is missing")
        name = self._new_name(words.take("the node's name"), scope)
        description = statement.inline or words.take("the file")
        node = DagNode(len(dag.nodes), name, kind, description, scope.directory, statement.place)
        while words:
            if words.has("DIR"):
                node.directory = os.path.join(scope.directory, words.take("the folder"))
            elif words.has("NOOP"):
                node.noop = True
            elif node.ordinary and words.has("DONE"):
                node.done = True
            else:
                words.end()
        if kind is NodeKind.FINAL:
            if scope.prefix:
                raise StatementRefused("a splice cannot have a FINAL node; use SUBDAG EXTERNAL")
            if dag.final:
                raise StatementRefused(f"there can be only one FINAL node, and {dag.final.name} is one")
            dag.final = node
        if node.index >= MAX_NODES:
            raise StatementRefused(f"this is over the limit of {MAX_NODES:,} nodes; use sub-DAGs")
        dag.nodes.append(node)
        dag.named[name] = node
        scope.own.append(node)

    def _new_name(self, name: str, scope: _Scope) -> str:
        if "+" in name or name.upper() in ("PARENT", "CHILD", "ALL_NODES") or len(name.split()) != 1:
            raise StatementRefused(
                f"{shown(name)} cannot be a name: no blank or '+', nor PARENT, CHILD or ALL_NODES"
            )
        name = scope.prefix + name
        if name in self.dag.named or name in self._splices:
            first = self.dag.named[name].place if name in self.dag.named else self._splices[name][1]
            raise StatementRefused(
                f"the name {shown(name)} is already used in {first.source}, line {first.line}"
            )
        return name

    def _find(self, name: str, scope: _Scope) -> DagNode:
        if node := self.dag.named.get(scope.prefix + name):
            return node
        if scope.prefix + name in self._splices:
            raise StatementRefused(
                f"{shown(name)} is a splice, and this needs a node; use SUBDAG EXTERNAL for it"
            )
        known = [node.name.removeprefix(scope.prefix) for node in scope.own[:5000]]
        close = [other for other in known if other.lower() == name.lower()]
        close = close or difflib.get_close_matches(name[:200], known, 1, 0.7)
        raise StatementRefused(
            f"there is no node {shown(name)}" + (f"; did you mean {shown(close[0])}?" if close else "")
        )

    def _property(self, statement: Statement, scope: _Scope) -> None:
        word, rest, place, _ = statement
        name, new = PROPERTIES[word](rest)
        if word == "CATEGORY":
            if new["category"].isdecimal() and keyword(name) != "ALL_NODES" and self._is_free(name, scope):
                # This is how the `dags` module of HTCondor's Python bindings writes a category's limit.
                self.dag.warn(place, f"there is no node {shown(name)}, so this is taken as MAXJOBS")
                return self._carry_out(statement._replace(keyword="MAXJOBS"), scope)
            new["category"] = _category(new["category"], scope)
        elif word == "SCRIPT":
            self._check_macros(next(iter(new.values())), place)
        if keyword(name) == "ALL_NODES":
            nodes = [node for node in scope.own if node.ordinary]
            self._mention(len(nodes) * len(new.get("variables", " ")))
        else:
            nodes = [self._find(name, scope)]
            if nodes[0].kind is NodeKind.FINAL and word in _NOT_FOR_FINAL:
                raise StatementRefused(f"{word} cannot be used with the FINAL node")
        for attribute, value in new.items():
            for node in nodes:
                if attribute == "variables":
                    node.variables += value
                else:
                    setattr(node, attribute, value)
        return None

    def _is_free(self, name: str, scope: _Scope) -> bool:
        return scope.prefix + name not in self.dag.named and scope.prefix + name not in self._splices

    def _check_macros(self, script: Script, place: SourceLine) -> None:
        for word in script.words[1:]:
            if "$" in word and word.upper() not in MACROS and word.upper() not in JOB_MACROS:
                self.dag.warn(
                    place, f"{shown(word)} is passed as it is; only a known macro, alone, is replaced"
                )

    def _dependency(self, statement: Statement, scope: _Scope) -> None:
        names = statement.rest.split()
        weak = statement.keyword == "WEAK"
        if weak and (not names or names.pop(0).upper() != "PARENT"):
            raise Invalid("PARENT is missing")
        middle = next((at for at, name in enumerate(names) if name.upper() == "CHILD"), 0)
        if not 0 < middle < len(names) - 1:
            raise Invalid("the parents, CHILD or the children are missing")
        parents = self._ends(names[:middle], scope, as_parents=True)
        self._link(parents, self._ends(names[middle + 1 :], scope, as_parents=False), weak, statement.place)

    def _ends(self, names: list[str], scope: _Scope, as_parents: bool) -> list[DagNode]:
        nodes: list[DagNode] = []
        for name in dict.fromkeys(names):
            if found := self._splices.get(scope.prefix + name):
                if not found[0].first:
                    raise StatementRefused(
                        f"the splice {shown(name)} has no node to depend on; give it a NOOP node"
                    )
                nodes += found[0].last if as_parents else found[0].first
            elif (node := self._find(name, scope)).ordinary:
                nodes.append(node)
            else:
                raise StatementRefused(
                    f"{shown(name)} is a {node.kind.name} node, which has no parents or children"
                )
        return nodes

    def _link(self, parents: list[DagNode], children: list[DagNode], weak: bool, place: SourceLine) -> None:
        self._mention(len(parents) + len(children))
        self.dag.links.append(link := Dependency(parents, children, weak, place))
        for parent in parents:
            parent.below.append(link)
        for child in children:
            child.above.append(link)

    def _other(self, statement: Statement, words: Words, scope: _Scope) -> None:
        dag, (word, _, place, inline) = self.dag, statement
        if word == "SUBMIT_DESCRIPTION":
            name = words.take("the name")
            if inline is None:
                raise Invalid("the description is missing")
            if (first := scope.descriptions.setdefault(name, inline).place) != place:
                raise StatementRefused(
                    f"the name {shown(name)} is already used in {first.source}, line {first.line}"
                )
        elif word == "SPLICE":
            name, file = self._new_name(words.take("the splice's name"), scope), words.take("the file")
            directory = os.path.join(scope.directory, words.take("the folder") if words.has("DIR") else "")
            self._splices[name] = inner, _ = _Scope(f"{name}+", directory, {}), place
            self._read_scope(file, inner, place)
        elif word == "INCLUDE":
            words.take("the file")
        elif word == "MAXJOBS":
            category = _category(words.take("the category"), scope)
            dag.max_jobs[category] = words.number("the limit", 1)
            self._limited[category] = place
        elif word in ("PIN_IN", "PIN_OUT"):
            nodes = self._ends([words.take("the node")], scope, as_parents=word == "PIN_OUT")
            scope.pins[word].setdefault(words.number("the pin", 1), []).extend(nodes)
        elif word == "CONNECT":
            self._connect(words.take("the first splice"), words.take("the second splice"), scope, place)
        elif word == "SAVE_POINT_FILE":
            node = self._find(words.take("the node"), scope)
            file = words.take("the file") if words else f"{node.name}-{os.path.basename(place.source)}.save"
            node.save_point = file if "/" in file else f"save_files/{file}"
        elif word == "CONFIG":
            file = words.take("the file")
            if self._configured not in ("", file):
                raise StatementRefused(
                    f"there can be only one CONFIG file, and {shown(self._configured)} is one"
                )
            self._configured = file
            configure(dag, file, self._text(file, place))
        elif word == "PROVISIONER":
            raise StatementRefused("PROVISIONER is not supported; use `grid glidein auto`, or a first node")
        else:
            raise StatementRefused("REJECT marks this file as one that must not run")

    def _connect(self, output: str, input: str, scope: _Scope, place: SourceLine) -> None:
        for name in (output, input):
            if scope.prefix + name not in self._splices:
                raise StatementRefused(f"there is no splice {shown(name)}")
        upper, lower = (self._splices[scope.prefix + name][0] for name in (output, input))
        outs, ins = upper.pins["PIN_OUT"], lower.pins["PIN_IN"]
        if not sorted(outs) == sorted(ins) == list(range(1, len(ins) + 1)):
            raise StatementRefused(
                f"the PIN_OUTs of {output} and the PIN_INs of {input} must both be 1, 2, ... n"
            )
        pinned = {node for nodes in ins.values() for node in nodes}
        if loose := next((node for node in lower.first if node not in pinned), None):
            raise StatementRefused(f"{loose.name} has no parent, so it needs a PIN_IN")
        for pin, parents in outs.items():
            self._link(parents, ins[pin], False, place)

    def _mention(self, count: int) -> None:
        self._mentions += count
        if self._mentions > MAX_MENTIONS:
            raise StatementRefused(f"this is over the limit of {MAX_MENTIONS:,} statements and dependencies")


def _category(name: str, scope: _Scope) -> str:
    return name if name.startswith("+") else scope.prefix + name


def _unknown(word: str, rest: str) -> str:
    if "=" in word or rest.startswith("=") or word == "QUEUE":
        return "this is a line of a submit file; name that file in a DAG file, as in 'JOB A a.sub'"
    close = difflib.get_close_matches(word[:50], SYNTAX, 1)
    return f"{shown(word)} is not a DAG command" + (f"; did you mean {close[0]}?" if close else "")
