"""The server's OpenAPI document."""

import re
from collections.abc import Sequence
from typing import Any

from fastapi.openapi.utils import get_openapi
from pydantic import AliasChoices
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema
from starlette.routing import Route

from baton.server.api.errors import anthropic_error, error_shape
from baton.server.api.http import RouteSpec
from baton.server.api.parsing import Json, Schema
from baton.server.auth import AuthLevel, auth_level
from baton.utils.version import __version__

_REFERENCE = "#/components/schemas/{model}"
_TEXT = {"type": "string"}
_OPTIONAL_TEXT = {"type": ["string", "null"]}
_REPLIES = {
    "application/json": {"type": ["object", "array"]},
    "text/event-stream": {
        "description": "With `stream`: a `data:` line of JSON for each event or error. On /v1/responses and "
        "/v1/messages an `event:` line names each; elsewhere `data: [DONE]` follows the last."
    },
}
_ERRORS = {
    "400": "The request is malformed, is over a limit, or cannot be carried out.",
    "401": "The server has a key, and the request lacks it.",
    "403": "The request has the API key, and needs the admin key.",
    "404": "There is no such thing.",
    "408": "The body did not arrive in time.",
    "502": "A worker refuses the gateway's key.",
    "503": "The server is starting, draining or overloaded, or has lost its engine.",
}


def _object(**properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(properties)}


_ERROR = _object(error=_object(message=_TEXT, type=_TEXT, param=_OPTIONAL_TEXT, code=_OPTIONAL_TEXT))
_ANTHROPIC_ERROR = _object(type=_TEXT, error=_object(message=_TEXT, type=_TEXT), request_id=_OPTIONAL_TEXT)


class _AsParsed(GenerateJsonSchema):
    """A JSON Schema generator that knows how a `Schema` parses: a null is an absent field, and aliases count."""

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        result = super().model_schema(schema)
        if not issubclass(model := schema["cls"], Schema):
            return result
        properties = result["properties"]
        for name in properties.keys() - result.get("required", ()):
            properties[name] = _or_null(properties[name])
        for field in model.model_fields.values():
            if isinstance(field.validation_alias, AliasChoices):
                first, *others = field.validation_alias.choices
                properties |= dict.fromkeys(others, properties[first])
        if result.get("additionalProperties") is False:
            result["additionalProperties"] = {"type": "null"}
        return result

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _or_null(schema: Json) -> Json:
    notes: Json = {key: schema.pop(key) for key in ("default", "description") if key in schema}
    choices = schema["anyOf"] if schema.keys() == {"anyOf"} else [schema]
    return {"anyOf": [*(choice for choice in choices if choice != {"type": "null"}), {"type": "null"}], **notes}


def openapi_document(routes: Sequence[Route]) -> Json:
    """FastAPI describes the routes whose parameters it parses, and each `RouteSpec` describes itself."""
    document = get_openapi(title="Baton", version=__version__, routes=routes)
    operations = [route for route in routes if isinstance(route, RouteSpec)]
    models = dict.fromkeys(route.body for route in operations)
    bodies, definitions = models_json_schema(
        [(model, "validation") for model in models], ref_template=_REFERENCE, schema_generator=_AsParsed
    )
    for route in operations:
        for method in sorted(route.methods or ()):
            entry = _entry(route, None if method == "GET" else bodies[route.body, "validation"])
            document["paths"].setdefault(route.path_format, {})[method.lower()] = entry
    for path, entries in document["paths"].items():
        for method, entry in entries.items():
            _complete(entry, method, path)
    document["components"] = {
        "schemas": definitions["$defs"] | {"Error": _ERROR, "AnthropicError": _ANTHROPIC_ERROR},
        "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _entry(route: RouteSpec, body: Json | None) -> Json:
    reply: Json = {"description": "The reply."}
    if route.media_types:
        reply["content"] = {media_type: {"schema": _REPLIES[media_type]} for media_type in route.media_types}
    entry: Json = {"responses": {str(route.status): reply}}
    if body is not None:
        is_required = bool(route.media_types) or any(field.is_required() for field in route.body.model_fields.values())
        entry["requestBody"] = {"required": is_required, "content": {"application/json": {"schema": body}}}
    return entry


def _complete(entry: Json, method: str, path: str) -> None:
    entry["operationId"] = "_".join([method, *re.findall(r"\w+", path)])
    entry["summary"] = f"{method.upper()} {path}"
    responses = entry["responses"]
    responses.pop("422", None)  # FastAPI's; here that is a 400
    needed = auth_level(method.upper(), path)
    if needed is AuthLevel.ANYONE:
        responses["503"] = {"description": _ERRORS["503"]}
        return
    entry["tags"] = [needed.value]
    entry["security"] = [{"key": []}, {}]
    applies = {"404": "{" in path, "408": "requestBody" in entry, "502": path == "/flush_cache"}
    applies["403"] = needed is not AuthLevel.USER or path == "/abort_request"
    for status, description in _ERRORS.items():
        if applies.get(status, True):
            schema = {
                "$ref": _REFERENCE.format(model="AnthropicError" if error_shape(path) is anthropic_error else "Error")
            }
            responses[status] = {"description": description, "content": {"application/json": {"schema": schema}}}
