"""`/v1/embeddings` and `/encode`."""

import base64
import math
import struct

import pytest

from baton.core.messages import Finish, FinishReason, SamplingParams
from baton.server.api.embeddings import MAX_INPUTS
from unit.api.scripted import BOS, EMBEDDINGS, ENCODE, HANG, MINIMAL, MINIMAL_EMBEDDING, delta, embedded

FIRST, SECOND = [0.5, -0.5, 0.5, 0.5], [0.0, 0.0, 1.0, 0.0]
both_routes = pytest.mark.parametrize("path", MINIMAL_EMBEDDING)


@pytest.fixture(autouse=True)
def embedding_worker(frontend):
    frontend.reset(embedding_size=4)
    frontend.script = [embedded(FIRST)]


def only_vector(response):
    body = response.json()
    return (body["data"][0] if "data" in body else body)["embedding"]


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_the_sdk_gets_vectors_in_the_order_of_its_inputs(client, frontend, options):
    frontend.script = [embedded(SECOND, index=1), embedded(FIRST)]
    reply = client.embeddings.create(model="any", input=["hi", "there"], **options)
    assert [(item.index, item.embedding) for item in reply.data] == [(0, FIRST), (1, SECOND)]
    assert (reply.object, reply.data[0].object, reply.model) == ("list", "embedding", "tiny")
    assert reply.usage.to_dict() == {
        "prompt_tokens": 9,
        "total_tokens": 9,
        "prompt_tokens_details": {"cached_tokens": 2},
    }


def test_base64_is_little_endian_float32(server):
    encoded = only_vector(server.post(EMBEDDINGS, {"encoding_format": "base64", "dimensions": 1}))
    assert base64.b64decode(encoded) == struct.pack("<f", 1)


@pytest.mark.parametrize(
    ("given", "prompts"),
    [("a", [[BOS, 97]]), (["a", "b"], [[BOS, 97], [BOS, 98]]), ([0, 2], [[0, 2]]), ([[1], [2, 3]], [[1], [2, 3]])],
)
def test_every_form_of_input(server, frontend, given, prompts):
    frontend.script = [embedded(FIRST, index) for index in range(len(prompts))]
    assert [list(job.prompt) for job in server.jobs(EMBEDDINGS, {"input": given})] == prompts


def test_encode_answers_in_the_shape_of_its_input(server, frontend):
    reply = server.post(ENCODE, {"rid": "mine"}).json()
    assert reply["embedding"] == FIRST
    assert {"id": "mine", "prompt_tokens": 3, "cached_tokens": 1}.items() <= reply["meta_info"].items()
    assert [result["embedding"] for result in server.post(ENCODE, {"text": ["hi"]}).json()] == [FIRST]
    frontend.script = [embedded(SECOND, index=1), embedded(FIRST)]
    batch = server.post(ENCODE, {"text": None, "input_ids": [[1], [2, 3]], "rid": ["a", "b"]}).json()
    assert [(result["meta_info"]["id"], result["embedding"]) for result in batch] == [("a", FIRST), ("b", SECOND)]


@both_routes
def test_only_the_salt_reaches_the_engine(server, path):
    ignored = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 1, "stream": True, "sampling_params": {"n": 2}}
    (job,) = server.jobs(path, {"cache_salt": "mine", **ignored})
    assert (job.params, job.n, job.cache_salt) == (SamplingParams(max_new_tokens=1), 1, "mine")
    assert job.bootstrap is None and not job.streamed


@both_routes
@pytest.mark.parametrize(
    ("vector", "dimensions", "expected"),
    [(FIRST, 2, [0.5**0.5, -(0.5**0.5)]), (FIRST, 4, FIRST), (SECOND, 2, [0, 0])],
)
def test_dimensions_truncate_and_renormalise(server, frontend, path, vector, dimensions, expected):
    frontend.script = [embedded(vector)]
    assert only_vector(server.post(path, {"dimensions": dimensions})) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("path", "fields", "phrase"),
    [
        (EMBEDDINGS, {"input": None}, "input: is required"),
        (EMBEDDINGS, {"input": ""}, "Input 0 is empty"),
        (EMBEDDINGS, {"input": []}, "Input 0 is empty"),
        (EMBEDDINGS, {"input": ["a", ""]}, "Input 1 is empty"),
        (EMBEDDINGS, {"input": [[1], []]}, "Input 1 is empty"),
        (EMBEDDINGS, {"input": ["a", 1]}, "input["),
        (EMBEDDINGS, {"input": ["a"] * (MAX_INPUTS + 1)}, f"the limit is {MAX_INPUTS}"),
        (EMBEDDINGS, {"encoding_format": "hex"}, "'float' or 'base64'"),
        (EMBEDDINGS, {"dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"dimensions": 5}, "dimensions must be at most 4"),
        (ENCODE, {"text": ""}, "Input 0 is empty"),
        (ENCODE, {"input_ids": [1]}, "either text or input_ids"),
        (ENCODE, {"rid": ["a", "b"]}, "rid has 2 entries"),
        (ENCODE, {"image_data": "a.png"}, "image input"),
        (ENCODE, {"is_cross_encoder_request": True}, "scoring pairs"),
    ],
)
def test_mistakes_are_refused(server, path, fields, phrase):
    assert phrase in server.refusal(path, fields)["message"]


def test_the_largest_batch_is_served(client, frontend):
    frontend.script = [embedded(FIRST, index) for index in range(MAX_INPUTS)]
    assert len(client.embeddings.create(model="any", input=["a"] * MAX_INPUTS).data) == MAX_INPUTS


@pytest.mark.parametrize("path", MINIMAL)
def test_an_embedding_worker_does_not_generate(server, path):
    assert "use /v1/embeddings" in server.refusal(path, {"stream": True})["message"]


@both_routes
def test_a_generating_worker_does_not_embed(server, frontend, path):
    frontend.reset()
    assert "started with --is-embedding" in server.refusal(path, {"dimensions": 2})["message"]


@both_routes
@pytest.mark.parametrize("fields", [{}, {"encoding_format": "base64"}])
@pytest.mark.parametrize(
    ("step", "status", "phrase"),
    [
        (embedded([0, math.nan, 0, 0]), 400, "not finite"),
        (embedded([0, 0, 0, -math.inf]), 400, "not finite"),
        (delta(finish=Finish(FinishReason.ERROR, message="The engine died.")), 503, "The engine died."),
        (delta(finish=Finish(FinishReason.ABORT)), 400, "aborted"),
    ],
)
def test_no_vector_is_better_than_a_wrong_one(server, frontend, path, fields, step, status, phrase):
    frontend.script = [step]
    response = server.post(path, fields)
    assert response.status_code == status and phrase in response.json()["error"]["message"]


@both_routes
def test_leaving_ends_the_work(server, frontend, path):
    frontend.script = [HANG]
    with server.connect(path, {}):
        assert frontend.started.wait(5)
        assert not frontend.closed.is_set()
    assert frontend.closed.wait(5)
