"""The OpenAPI description, made from the routes' declarations."""

from __future__ import annotations

import inspect
import re
from typing import Any, NotRequired

import msgspec
from aiohttp import web

from gridmanager.api.bodies import BYTES, JSON, NDJSON
from gridmanager.api.routing import Json, JsonType, Operation, noted, public_operations, record

_ERROR = record("Error", error=str, code=NotRequired[noted(int, "Given if a site was at fault")])
_SECURITY = {"certificate": {"type": "mutualTLS"}, "token": {"type": "http", "scheme": "bearer"}}
_NULL = {"type": "null"}


def document(app: web.Application, version: str) -> Json:
    paths: dict[str, Json] = {}
    named: Json = {}
    for name, operation in public_operations(app).items():
        path = name.split()[1]
        paths.setdefault(path, {})[operation.method.lower()] = _described(operation, path, named)
    return {
        "openapi": "3.1.0",
        "info": {"title": "gridmanager", "version": version},
        "paths": paths,
        "security": [{name: []} for name in _SECURITY],
        "components": {"schemas": named, "securitySchemes": _SECURITY},
    }


def _described(operation: Operation, path: str, named: Json) -> Json:
    def content(media: str, kind: JsonType) -> Json:
        schema = {"type": "string", "contentMediaType": BYTES} if media == BYTES else _schema(kind, named)
        return {"content": {media: {"schema": schema}}}

    summary, _, details = inspect.cleandoc(operation.handler.__doc__ or "").partition("\n\n")
    fields = msgspec.structs.fields(operation.fields)
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)\}", path)
    ]
    for field in fields if operation.in_url else ():
        schema = _schema(field.type, named)
        schema |= schema.pop("anyOf", [{}])[0]  # of `X | None`, for a URL has no null
        parameters.append({"name": field.name, "in": "query", "schema": schema})
    streams = inspect.isasyncgenfunction(operation.handler)
    media = NDJSON if streams else BYTES if operation.reply is bytes else JSON
    described = {
        "operationId": "_".join([operation.method.lower(), *re.findall(r"\w+", path)[1:]]),
        "summary": summary.removesuffix("."),
        "parameters": parameters,
        "responses": {
            "200": {"description": "Done", **content(media, operation.reply)},
            "default": {"description": "Refused", **content(JSON, _ERROR)},
        },
        "x-remote": operation.remote,
    }
    if body := (JSON, operation.fields) if fields and not operation.in_url else operation.upload:
        described["requestBody"] = content(*body)
    return described | ({"description": " ".join(details.split())} if details else {})


def _schema(kind: JsonType, named: Json) -> Any:
    """msgspec's schema, with every class written out in place. One with a title goes into `named`."""
    if isinstance(kind, tuple):  # of alternatives, because msgspec takes no union of objects
        return {"anyOf": [_schema(each, named) for each in kind]}
    (whole,), classes = msgspec.json.schema_components([kind], ref_template="{name}")

    def expanded(node: Any) -> Any:
        if not isinstance(node, dict):
            return list(map(expanded, node)) if isinstance(node, list) else node
        if "$ref" in node:
            node = classes[node["$ref"]] | {"title": None} | node
        schema = {key: expanded(part) for key, part in node.items() if key != "$ref" and part is not None}
        for name, field in schema.get("properties", {}).items():
            if name not in schema["required"] and _NULL not in field.get("anyOf", ()):
                schema["properties"][name] = {"anyOf": [field, _NULL]}
        if title := schema.pop("title", None):
            named[title] = schema
            return {"$ref": f"#/components/schemas/{title}"}
        return schema

    return expanded(whole)
