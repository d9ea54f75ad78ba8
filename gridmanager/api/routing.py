"""Routes that declare what they take and give. The checks and the OpenAPI description follow from that."""

from __future__ import annotations

import contextlib
import inspect
import json
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import MethodType
from typing import Annotated, Any, TypedDict, TypeVar, cast, get_type_hints
from urllib.parse import parse_qsl

import msgspec
from aiohttp import web
from msgspec import Meta

from gridmanager.api.access import caller
from gridmanager.api.bodies import MAX_REMOTE, MAX_REQUEST, send_lines, start_lines, whole
from gridmanager.errors import UserError, shown
from gridmanager.validation import expected, spelling_hint

Json = dict[str, Any]
JsonType = Any
"""A type that msgspec can describe, held in a variable."""
Lines = AsyncGenerator[Iterable[Any], None]
"""What a handler yields to reply with one JSON value on each line. Its first yield begins the reply."""
_Handler = TypeVar("_Handler", bound=Callable[..., Any])


class Fields(msgspec.Struct, forbid_unknown_fields=True):
    """Fields of a request, checked against their types. A null counts as absent."""


def record(title: str | None = None, /, *, more: bool = False, **fields: JsonType) -> JsonType:
    """The type of a JSON object in a reply. With `more`, it has other fields too, which are not promised.

    A title makes it a named schema of the description.
    """
    meta = Meta(title=title, extra_json_schema={"additionalProperties": more})
    return Annotated[TypedDict("Record", fields), meta]  # type: ignore[operator]


def noted(kind: JsonType, description: str) -> JsonType:
    return Annotated[kind, Meta(description=description)]


NOTHING = record()


@dataclass
class Operation:
    """One route. Its `fields` are a Struct of all that its handler takes."""

    method: str
    path: str
    handler: Callable[..., Any]
    reply: JsonType
    upload: tuple[str, JsonType] | None
    remote: bool
    private: bool

    def __post_init__(self) -> None:
        hints = get_type_hints(self.handler, include_extras=True)
        self._group = next((name for name in ("body", "query") if name in hints), None)
        own = [
            (name, hints[name], msgspec.NODEFAULT if given.default is given.empty else given.default)
            for name, given in inspect.signature(self.handler).parameters.items()
            if given.kind is given.KEYWORD_ONLY
        ]
        self._keywords = [name for name, _, _ in own]
        base = hints[self._group] if self._group else Fields
        self.fields = msgspec.defstruct("Fields", own, bases=(base,), kw_only=True)
        self.in_url = self.method == "GET" or self.upload is not None or self._group == "query"

    async def serve(self, request: web.Request) -> web.StreamResponse:
        arguments: Json = {}
        if self.fields.__struct_fields__:
            given = _parameters(request) if self.in_url else await _object(request)
            checked = _checked(given, self.fields, self.in_url)
            arguments = {name: getattr(checked, name) for name in self._keywords}
            if self._group:
                arguments[self._group] = checked
        if isinstance(result := self.handler(request, **arguments), AsyncGenerator):
            return await _stream(request, result)
        reply = await result
        return reply if isinstance(reply, web.StreamResponse) else web.json_response(reply)


class Routes(list[web.RouteDef]):
    """A module's routes, for `app.add_routes`."""

    def add(
        self,
        route: str,
        reply: JsonType = NOTHING,
        *,
        upload: tuple[str, JsonType] | None = None,
        remote: bool = False,
        private: bool = False,
    ) -> Callable[[_Handler], _Handler]:
        """Declare the handler of `route`, which is like "GET /v1/sites/{name}".

        The handler's keyword-only arguments are the request's fields. Those that several routes share are a
        class of `Fields`, which it takes as `body` or `query`. They come from the URL for a GET, an upload
        or a `query`, and otherwise from the JSON body. It returns a JSON value of the type `reply`, or
        yields `Lines` of them. Its docstring is the summary, and then the details, in the description.

        upload: The media type and the type of a body that the handler reads itself.
        remote: Remote users may call it. The handler must keep each of them to what is theirs.
        private: It is no part of the public API, and is left out of the description.
        """
        method, path = route.split()

        def declare(handler: _Handler) -> _Handler:
            operation = Operation(method, path, handler, reply, upload, remote, private)
            self.append(web.route(method, path, operation.serve))
            return handler

        return declare


def operation_of(route: web.AbstractRoute) -> Operation:
    """Every handler of the API is the method `serve` of an Operation."""
    return cast(Operation, cast(MethodType, route.handler).__self__)


def public_operations(app: web.Application) -> dict[str, Operation]:
    """The operations of the public API, by names like "GET /v1/sites/{name}"."""
    return {
        f"{route.method} {route.resource.canonical}": operation_of(route)
        for route in app.router.routes()
        if route.resource and route.method != "HEAD" and not operation_of(route).private
    }


async def _stream(request: web.Request, parts: Lines) -> web.StreamResponse:
    async with contextlib.aclosing(parts):
        async for part in parts:
            await send_lines(await start_lines(request), part)
    await (response := await start_lines(request)).write_eof()
    return response


def _parameters(request: web.Request) -> dict[str, str]:
    """The URL's parameters. They may be file names, and so need not be UTF-8."""
    text = request.rel_url.raw_query_string
    return dict(parse_qsl(text, keep_blank_values=True, errors="surrogateescape")) if text else {}


async def _object(request: web.Request) -> Json:
    """The JSON body. msgspec cannot parse it, as it refuses file names that are not UTF-8."""
    data = await whole(request, MAX_REMOTE if caller(request).remote else MAX_REQUEST)
    try:
        given = json.loads(data or b"{}")
    except (ValueError, RecursionError):
        raise UserError("the request is not JSON") from None
    if not isinstance(given, dict):
        raise UserError("the request must be a JSON object")
    return given


def _checked(given: Mapping[str, Any], kind: type[msgspec.Struct], in_url: bool) -> msgspec.Struct:
    known, noun = kind.__struct_fields__, "parameter" if in_url else "field"
    strict = not in_url  # there a number comes as text
    for name, value in given.items():
        if name not in known:
            raise UserError(f"unknown {noun} {shown(name)}; {spelling_hint(name[:200], known)}")
        if isinstance(value, int) and value.bit_length() > 63:
            raise UserError(f"the {noun} {name!r} is too large a number")
    given = {name: value for name, value in given.items() if value is not None}
    try:
        return msgspec.convert(given, kind, strict=strict)
    except (msgspec.ValidationError, UnicodeError):
        raise UserError("; ".join(f"the {noun} {fault}" for fault in _faults(given, kind, strict))) from None


def _faults(given: Mapping[str, Any], kind: type[msgspec.Struct], strict: bool) -> Iterator[str]:
    for field in msgspec.structs.fields(kind):
        if field.name in given:
            try:
                msgspec.convert(given[field.name], field.type, strict=strict)
            except (msgspec.ValidationError, UnicodeError) as error:
                about = msgspec.json.schema(field.type).get("description")
                inner = f": {str(error)[:300].replace('$', field.name)}" if " - at `$" in str(error) else ""
                yield f"{field.name!r}{f' ({about})' if about else ''} must be {expected(field.type)}{inner}"
        elif field.required:
            yield f"{field.name!r} is needed"
