"""Reads any command line with Typer, which also gives the help, the errors of usage, and shell completion."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, cast

import typer
from typer.core import TyperCommand

from gridmanager.cli.declarations import Call, Command, Group
from gridmanager.errors import UserError


class _VerbatimCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        super().parse_args(ctx, args[:1] if args[:1] in (["-h"], ["--help"]) else [])
        ctx.args = args
        return args


class _DividedCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        end = args.index("--", 1) if "--" in args[1:] else len(args)
        rest = args[end + 1 :]
        try:
            super().parse_args(ctx, args[:end])
        except Exception as error:
            if type(error).__name__ == "NoSuchOption":  # which typer does not export
                advice = "a script's own options go after `--`, as in `grid submit job.sh -- --size 3`"
                raise UserError(f"{cast(Any, error).format_message()}; {advice}") from None
            raise
        ctx.args = rest
        return rest


_WITH_REST = {"verbatim": _VerbatimCommand, "divided": _DividedCommand}


def parse(groups: Iterable[Group], words: Sequence[str]) -> Call:
    """Exits if it has printed help, an error or completions instead."""
    calls: list[Call] = []
    try:
        make_app(groups, calls.append)(words, prog_name="grid")
    except SystemExit:
        if not calls:
            raise
    return calls[0]


def make_app(groups: Iterable[Group], take: Callable[[Call], None]) -> typer.Typer:
    app = typer.Typer(
        help="One durable queue for every cluster you can log in to.\n\n"
        "Example: grid submit sweep.sub --wait",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for group in groups:
        part = typer.Typer(name=group.name, help=group.help, no_args_is_help=True)
        for name, command in group.commands.items():
            part.command(
                name,
                cls=_WITH_REST.get(command.syntax),
                context_settings={"allow_interspersed_args": command.syntax != "ordered"},
                options_metavar=command.usage or "[OPTIONS]",
            )(_for_typer(command, take))
        app.add_typer(part)
    return app


def _for_typer(command: Command, take: Callable[[Call], None]) -> Callable[..., None]:
    """A function with the command's signature in Typer's terms, which only passes the call on to `take`."""

    def function(context: typer.Context, **arguments: Any) -> None:
        take(Call(command, arguments | ({"rest": context.args} if command.syntax in _WITH_REST else {})))

    kind = inspect.Parameter.KEYWORD_ONLY
    parameters = [inspect.Parameter("context", kind, annotation=typer.Context)]
    for name, (hint, ours, default) in command.fields().items():
        theirs = (typer.Option if ours.is_option else typer.Argument)(*ours.names, **ours.settings)
        parameter = inspect.Parameter(name, kind, annotation=Annotated[hint, theirs])
        parameters.append(parameter if default is ... else parameter.replace(default=default))
    function.__doc__ = command.function.__doc__
    function.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    cast(Any, function).__signature__ = inspect.Signature(parameters)
    return function
