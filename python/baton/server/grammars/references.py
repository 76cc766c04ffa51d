"""Finds what the references within one JSON schema point at. No other document is ever fetched."""

from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

from baton.server.grammars.keywords import Json, Unenforceable


def base_of(schema: Json) -> str:
    """The id by which a schema is a document of its own, if it has one."""
    id = schema.get("$id")
    return id.partition("#")[0] if isinstance(id, str) else ""


class _Scope(NamedTuple):
    """A document within a schema, from which references are resolved."""

    uri: str
    root: Json
    outer: "_Scope | None"


class References:
    """An index of a schema's ids and anchors, which resolves each `$ref`."""

    def __init__(self, root: Json) -> None:
        self._scopes: dict[int, _Scope] = {}  # of each object that has a reference, by its identity
        self._named: dict[str, Json] = {}  # by id or anchor
        self._index(root, _Scope("", root, None))

    def target(self, schema: Json) -> Any:
        """Resolves a `$ref`. Outer documents are tried too: generators give inner ids and still point from the root."""
        reference = schema["$ref"]
        scope = self._scopes.get(id(schema))
        while scope is not None:
            document, _, fragment = reference.partition("#")
            uri = _joined(scope.uri, document)
            with suppress(LookupError, TypeError, ValueError):
                if fragment and not fragment.startswith("/"):
                    return self._named[f"{uri}#{fragment}"]
                return _follow(self._named[uri] if document else scope.root, fragment)
            scope = scope.outer
        raise Unenforceable(f"the $ref {reference!r} points at nothing in this schema")

    def _index(self, node: Json | list[Any], scope: _Scope) -> None:
        if isinstance(node, dict):
            if base := base_of(node):
                scope = _Scope(_joined(scope.uri, base), node, scope)
            for keyword, prefix in (("$id", ""), ("id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := node.get(keyword), str):
                    document, _, anchor = (prefix + name).partition("#")
                    uri = scope.uri if keyword == "$id" else _joined(scope.uri, document)
                    self._named.setdefault(f"{uri}#{anchor}" if anchor else uri, node)
            if isinstance(node.get("$ref"), str):
                self._scopes[id(node)] = scope
        for child in node.values() if isinstance(node, dict) else node:
            if isinstance(child, dict | list):
                self._index(child, scope)


def _joined(base: str, relative: str) -> str:
    with suppress(ValueError):
        return urljoin(base, relative) if relative else base
    return relative


def _follow(node: Any, pointer: str) -> Any:
    for step in pointer.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        node = node[int(key)] if isinstance(node, list) else node[key if key in node else unquote(key)]
    return node
