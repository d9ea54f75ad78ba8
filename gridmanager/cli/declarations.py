"""How a module declares its commands: as functions whose arguments are annotated with `option` and the like.

These stand for Typer's own declarations, so that a command can run without the time that importing it takes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeVar, get_args, get_type_hints

Function = TypeVar("Function", bound=Callable[..., None])
Syntax = Literal["mixed", "ordered", "divided", "verbatim"]
"""Where a command's options stand.

`mixed`: anywhere. `ordered`: before its first argument. `divided`: anywhere before `--`, and the words after
that go to the function as `rest`. `verbatim`: they are another program's, and all the words go to `rest`.
"""


class Parameter:
    def __init__(
        self, is_option: bool, *names: str, check: Callable[[Any], None] | None = None, **settings: Any
    ) -> None:
        """`settings` are those of `typer.Option` or `typer.Argument`. `check` sees a value that is given."""
        self.is_option = is_option
        self.names = names
        self.check = check
        self.settings = settings


def argument(help: str | None = None, **settings: Any) -> Parameter:
    return Parameter(False, help=help, **{"show_default": False, **settings})


def option(help: str, metavar: str | None, *names: str, **settings: Any) -> Parameter:
    """An option that takes a value. With no `names`, it is named after its parameter."""
    return Parameter(True, *names, help=help, metavar=metavar, **{"show_default": False, **settings})


def flag(help: str, *names: str, **settings: Any) -> Parameter:
    """With no `names`, it is named after its parameter, and has an opposite that begins with `--no-`."""
    return Parameter(True, *names, help=help, **settings)


class Field(NamedTuple):
    """One of a command's arguments."""

    hint: Any
    declaration: Parameter
    default: Any
    """`...` if it must be given."""


class Command(NamedTuple):
    function: Callable[..., None]
    syntax: Syntax
    usage: str | None
    options_of: Callable[..., object] | None

    def fields(self) -> dict[str, Field]:
        found = {}
        for function in filter(None, (self.function, self.options_of)):
            hints, code = get_type_hints(function, include_extras=True), function.__code__
            names, defaults = code.co_varnames[: code.co_argcount], function.__defaults__ or ()
            for name, default in zip(names, (...,) * (len(names) - len(defaults)) + defaults, strict=True):
                if name != "rest":
                    hint, declaration = get_args(hints[name])
                    found[name] = Field(hint, declaration, default)
        return found


class Call(NamedTuple):
    """What a command line asks for."""

    command: Command
    arguments: dict[str, Any]

    def run(self) -> None:
        for name, field in self.command.fields().items():
            if field.declaration.check and self.arguments[name] is not None:
                field.declaration.check(self.arguments[name])
        self.command.function(**self.arguments)


class Group:
    """A module's commands. With a `name`, they come after that word, as in `grid site add`."""

    def __init__(self, name: str | None = None, help: str | None = None) -> None:
        self.name = name
        self.help = help
        self.commands: dict[str, Command] = {}

    def command(
        self,
        name: str | None = None,
        syntax: Syntax = "mixed",
        usage: str | None = None,
        options_of: Callable[..., object] | None = None,
    ) -> Callable[[Function], Function]:
        """`usage` stands for its options in its help. It takes those of `options_of` too, as keywords."""

        def add(function: Function) -> Function:
            self.commands[name or function.__name__] = Command(function, syntax, usage, options_of)
            return function

        return add
