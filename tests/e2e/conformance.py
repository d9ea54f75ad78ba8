"""Holds every exchange of a client to the OpenAPI description that the manager serves."""

import contextlib
import json
import re
from urllib.parse import parse_qsl

import jsonschema


class Conformance:
    def __init__(self, document):
        self.document = document
        self.operations = {
            f"{method.upper()} {path}": operation
            for path, methods in document["paths"].items()
            for method, operation in methods.items()
        }
        self.succeeded = set()

    def watch(self, client):
        connection = client.connection
        call, lines, stream = connection.call, connection.lines, connection.stream

        def checked_call(method, path, body=None, *others, **options):
            with self._exchange(method, path, body) as content:
                self.check(reply := call(method, path, body, *others, **options), content["application/json"])
            return reply

        def checked_lines(path, body=None, method="POST", **options):
            with self._exchange(method, path, body) as content:
                for line in lines(path, body, method, **options):
                    self.check(json.loads(line), content["application/x-ndjson"])
                    self.succeeded.add(self._name(method, path))
                    yield line

        def checked_stream(method, path, body=None, *others, **options):
            with self._exchange(method, path, body):
                yield from stream(method, path, body, *others, **options)

        connection.call, connection.lines, connection.stream = checked_call, checked_lines, checked_stream
        return client

    def check(self, value, content):
        schema = {**content["schema"], "components": self.document["components"]}
        jsonschema.Draft202012Validator(schema).validate(value)

    def _name(self, method, path):
        wanted = f"{method} /v1/{path.partition('?')[0]}"
        (name,) = [
            name for name in self.operations if re.fullmatch(re.sub(r"\{\w+\}", "[^/]+", name), wanted)
        ]
        return name

    @contextlib.contextmanager
    def _exchange(self, method, path, body):
        operation = self.operations[name := self._name(method, path)]
        yield operation["responses"]["200"]["content"]
        # What the manager took must be what the description allows.
        assert dict(parse_qsl(path.partition("?")[2])).keys() <= {
            each["name"] for each in operation["parameters"]
        }
        if body is not None:
            self.check(json.loads(json.dumps(body)), operation["requestBody"]["content"]["application/json"])
        self.succeeded.add(name)


def promises(document):
    """The operations of a description, and the place and type of each value that they take or give."""

    def values(place, schema):
        if "$ref" in schema:
            schema = document["components"]["schemas"][name := schema["$ref"].rpartition("/")[2]]
            yield f"{place} is named {name}"
        types = schema.get("type", [])
        yield from (f"{place} is {kind}" for kind in ([types] if isinstance(types, str) else types))
        yield from (f"{place} is {choice!r}" for choice in schema.get("enum", ()))
        for name, field in schema.get("properties", {}).items():
            yield f"{place}.{name} is {'required' if name in schema['required'] else 'optional'}"
            yield from values(f"{place}.{name}", field)
        for choice in schema.get("anyOf", ()):
            yield from values(place, choice)
        if isinstance(inner := schema.get("items", schema.get("additionalProperties")), dict):
            yield from values(f"{place}[]", inner)

    found = set()
    for name, operation in Conformance(document).operations.items():
        found.add(f"{name} is {operation['operationId']}, remote {operation['x-remote']}")
        for parameter in operation["parameters"]:
            found.update(values(f"{name} {parameter['in']} {parameter['name']}", parameter["schema"]))
        for role, body in {"request": operation.get("requestBody", {}), **operation["responses"]}.items():
            for media, content in body.get("content", {}).items():
                found.update(values(f"{name} {role} {media}", content["schema"]))
    return found
