"""The OpenAPI document, against the server that it describes."""

import re

import pytest
from fastapi.openapi.models import OpenAPI

from unit.api import servers


@pytest.fixture(scope="module")
def pair():
    with servers.worker() as worker, servers.gateway(worker) as gateway:
        yield {"worker": worker, "gateway": gateway}


@pytest.fixture(params=["worker", "gateway"])
def described(request, pair):
    return pair[request.param]


def operations(document):
    return {(verb.upper(), path): entry for path, item in document["paths"].items() for verb, entry in item.items()}


def test_it_is_well_formed_and_has_every_public_route(described):
    reply = described.call("GET", "/openapi.json")
    document = reply.json()
    OpenAPI.model_validate(document)
    entries = operations(document)
    assert sorted(entries) == [route for route in described.routes() if not route[1].startswith("/baton/")]
    assert len({entry["operationId"] for entry in entries.values()}) == len(entries)
    references = set(re.findall(r'"\$ref":"([^"]*)"', reply.text))
    assert references <= {f"#/components/schemas/{name}" for name in document["components"]["schemas"]}
    for (_, path), entry in entries.items():
        declared = [each["name"] for each in entry.get("parameters", ()) if each["in"] == "path"]
        assert declared == re.findall(r"{(\w+)}", path)


def test_it_has_the_status_and_type_of_each_reply(described):
    for (method, path), entry in operations(described.call("GET", "/openapi.json").json()).items():
        reply = described.call(method, path, data="[]")
        assert ("requestBody" in entry) <= (reply.status_code == 400), path
        content = entry["responses"][str(reply.status_code)].get("content")
        assert content is None or reply.headers["content-type"].partition(";")[0] in content, path


def test_a_request_is_described_as_it_is_parsed(pair):
    document = pair["worker"].call("GET", "/openapi.json").json()
    entry = document["paths"]["/v1/completions"]["post"]
    assert entry["responses"]["200"]["content"].keys() == {"application/json", "text/event-stream"}
    name = entry["requestBody"]["content"]["application/json"]["schema"]["$ref"].rpartition("/")[2]
    schema = document["components"]["schemas"][name]
    fields = schema["properties"]
    assert schema["required"] == ["prompt"] and {"type": "null"} not in fields["prompt"]["anyOf"]
    assert fields["stream"] == {"anyOf": [{"type": "boolean"}, {"type": "null"}], "default": False}
    assert fields["max_tokens"] == fields["max_completion_tokens"] and "max_new_tokens" not in fields
