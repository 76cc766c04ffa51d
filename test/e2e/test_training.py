"""What an RL trainer does to workers: pause, change the weights, lend their memory, and go on."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

import baton
from support.oracle import as_reply, oracle_for, random_prompt
from support.servers import Gateway, SglangRouter, Worker, events, greedy, running, wait_until, with_doubles
from support.stages import QUICK_INTEGRATION
from support.trainer import Trainer
from support.variants import read_tensors

pytestmark = QUICK_INTEGRATION

ROOMS = count(1)
LONG = 1500  # a reply that is still running when the test gets to pause it
PROMPT = random_prompt(30)
ROOMY = {"max_position_embeddings": 2048}
either_format = pytest.mark.parametrize("load_format", [None, "flattened_bucket"])


class Pair:
    def __init__(self, prefill, decode):
        self.prefill, self.decode = self.workers = prefill, decode

    def order(self, route, body=None):
        for worker in self.workers:
            response = worker.post(route, body)
            assert response.status_code == 200, response.text

    def load(self, folder, **fields):
        self.order("/update_weights_from_disk", {"model_path": str(folder), **fields})

    def fetching(self, body):
        return body | self.prefill.address(next(ROOMS))

    def serves(self, folder, prompt=PROMPT, tolerance=2e-4):
        """The weights in that folder, through a hand-off. Returns the reply's metadata."""
        fallbacks = self.decode.fallbacks()
        result = self.decode.generate(self.fetching(greedy(prompt, 6)))
        oracle_for(folder).check_result(prompt, result, 6, tolerance)
        assert result["meta_info"]["handoff"]["size_bytes"] and self.decode.fallbacks() == fallbacks
        return result["meta_info"]

    def start_stream(self, new_tokens=LONG):
        """Returns the future of its last event, once it has begun."""
        stream = events(self.decode.stream(self.fetching(greedy(PROMPT, new_tokens))))
        next(stream)
        return ThreadPoolExecutor(1).submit(lambda: list(stream)[-1])


def poster(worker):
    return lambda route, body: worker.post(route, body).json()


@pytest.fixture(scope="module")
def old(checkpoint):
    return checkpoint(**ROOMY)


@pytest.fixture(scope="module")
def new(checkpoint):
    return checkpoint(seed=1, **ROOMY)


TOPOLOGIES = {
    "one rank": ({}, {}),
    "tp and pp": ({"tp": 2}, {"pp": 2}),
    "dp and drafts": ({"dp": 2}, {"speculative_algorithm": "ngram", "disable_adaptive_speculation": True}),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(n, marks=[pytest.mark.stage("integration")] * (n != "one rank")) for n in TOPOLOGIES],
)
def workers(request, old):
    prefill, decode = TOPOLOGIES[request.param]
    with running(Worker(old, "prefill", **prefill), Worker(old, "decode", **decode)) as both:
        yield both


@pytest.fixture
def pair(workers, old, new):
    pair = Pair(*workers)
    pair.order("/continue_generation")
    for folder in (new, old):
        pair.load(folder, weight_version="0")
    yield pair
    for worker in workers:
        worker.assert_clean()


def test_a_loop_of_generating_and_training(pair, old, new):
    assert pair.serves(old)["weight_version"] == "0"
    for step, folder in enumerate((new, old, new), 1):
        pair.order("/pause_generation")
        pair.load(folder, weight_version=str(step))
        pair.order("/continue_generation")
        info = pair.serves(folder)
        assert (info["weight_version"], info["cached_tokens"]) == (str(step), 0)
    assert pair.decode.get("/model_info").json()["weight_version"] == "3"
    assert pair.prefill.get("/get_weight_version").json() == {"weight_version": "3"}


def test_the_loop_in_the_manual(pair, old, new):
    manual = (Path(__file__).parents[2] / "docs" / "training.md").read_text()
    exec(manual.split("```python")[1].split("```")[0], namespace := {})
    folders, rollouts = [old, new, old, new], []

    def checkpoints(rollout):
        rollouts.append(rollout)
        return str(folders[len(rollouts)])

    with running(SglangRouter([pair.prefill], [pair.decode])) as router:
        namespace["train"](router.url, [worker.url for worker in pair.workers], PROMPT, checkpoints)
    for step, rollout in enumerate(rollouts):
        oracle_for(folders[step]).check_sampled(*as_reply(PROMPT, rollout))
        assert rollout["meta_info"]["weight_version"] == str(step) and rollout["meta_info"]["handoff"]["size_bytes"]
    assert len(rollouts) == 3


def test_abort_ends_replies_with_what_they_have_and_new_requests_wait(pair, old):
    stream = pair.start_stream()
    pair.order("/pause_generation", {"mode": "abort"})
    last = stream.result(10)
    assert last["meta_info"]["finish_reason"]["type"] == "abort"
    oracle_for(old).check_greedy(*as_reply(PROMPT, last))
    waiting = ThreadPoolExecutor(1).submit(pair.serves, old, random_prompt(31))
    wait_until(lambda: pair.decode.metric("sglang:num_paused_reqs") == 1)
    assert not waiting.done() and pair.decode.get("/health_generate").status_code == 200
    assert pair.prefill.get("/health_generate").status_code == 200
    pair.order("/continue_generation")
    waiting.result(10)


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_a_pause_changes_no_reply(pair, old, mode):
    stream = pair.start_stream(400)
    pair.order("/pause_generation", {"mode": mode})
    steps = pair.decode.metric("baton:steps_total")
    assert (pair.decode.load()["num_used_tokens"] == 0) == (mode == "retract")
    assert pair.decode.post("/flush_cache").ok and pair.decode.metric("baton:steps_total") == steps
    pair.order("/continue_generation")
    last = stream.result(60)
    oracle_for(old).check_result(PROMPT, last, 400)
    assert last["meta_info"]["num_retractions"] == (mode == "retract")


def test_a_retracted_reply_goes_on_with_the_new_weights(pair, old, new):
    stream = pair.start_stream(400)
    pair.order("/pause_generation", {"mode": "retract"})
    pair.load(new, weight_version="1")
    pair.order("/continue_generation")
    last = stream.result(60)
    before, after = (oracle_for(folder).errors(*as_reply(PROMPT, last)) for folder in (old, new))
    switch = next(position for position, error in enumerate(before) if error > 2e-4)
    assert switch > 0 and max(after[switch:]) <= 2e-4 and last["meta_info"]["weight_version"] == "1"


def test_cache_that_is_kept_in_place_serves_no_other_request(pair, new):
    stream = pair.start_stream(400)
    pair.order("/pause_generation", {"mode": "in_place"})
    pair.load(new)
    pair.order("/continue_generation")
    assert len(stream.result(60)["output_ids"]) == 400
    assert pair.serves(new)["cached_tokens"] == 0


def test_without_a_pause_replies_end_on_the_old_weights_first(pair, old, new):
    stream = pair.start_stream(400)
    pair.load(new)
    oracle_for(old).check_result(PROMPT, stream.result(60), 400)
    pair.serves(new)
    stream = pair.start_stream()
    pair.load(old, abort_all_requests=True)
    assert stream.result(10)["meta_info"]["finish_reason"]["type"] == "abort"


@pytest.mark.parametrize("difference", ["weights", "version"])
def test_cache_never_passes_between_versions(pair, old, new, difference):
    if difference == "weights":
        assert pair.decode.post("/update_weights_from_disk", {"model_path": str(new)}).ok
    else:
        assert pair.decode.post("/update_weight_version", {"new_version": "1"}).ok
    moved, refused = pair.decode.metric("baton:handoff_bytes_total"), pair.decode.fallbacks(cause="mismatch")
    result = pair.decode.generate(pair.fetching(greedy(PROMPT, 6)))
    oracle_for(new if difference == "weights" else old).check_result(PROMPT, result, 6)
    assert pair.decode.metric("baton:handoff_bytes_total") == moved
    assert pair.decode.fallbacks(cause="mismatch") == refused + 1


def test_loading_the_same_weights_again_on_one_side_keeps_the_pair(pair, old):
    assert pair.decode.post("/update_weights_from_disk", {"model_path": str(old)}).ok
    pair.serves(old)


def test_a_failed_update_leaves_the_old_weights_serving(pair, old, new, checkpoint, tmp_path):
    cut = shutil.copytree(new, tmp_path / "cut")
    shard = next(cut.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    wider = shutil.copytree(checkpoint(intermediate_size=48, **ROOMY), tmp_path / "wider")
    (wider / "config.json").unlink()
    causes = {
        tmp_path / "none": "no folder",
        cut: "cut short",
        wider: "has the shape",
        checkpoint("qwen3"): "another model",
    }
    for folder, cause in causes.items():
        response = pair.decode.post("/update_weights_from_disk", {"model_path": str(folder), "weight_version": "bad"})
        assert response.status_code == 400 and not response.json()["success"] and cause in response.json()["message"]
    assert pair.serves(old)["weight_version"] == "0"


@either_format
def test_weights_come_by_broadcast_in_buckets(pair, old, new, load_format):
    tensors = list(read_tensors(new).items())
    with closing(Trainer({poster(worker): len(worker.ranks()) for worker in pair.workers})) as trainer:
        name, tensor = tensors[0]
        for bad, cause in (({"no.such.weight": tensor}, "no tensor"), ({tensors[1][0]: torch.ones(3, 3)}, "shape")):
            replies = trainer.send({name: tensor} | bad, load_format=load_format)
            assert all(not reply["success"] and cause in reply["message"] for reply in replies)
        pair.serves(old)
        pair.order("/pause_generation")
        pair.order("/begin_weight_update", {"selector": "all"})
        for bucket in (tensors[:5], tensors[5:]):
            replies = trainer.send(dict(bucket), weight_version="1", load_format=load_format)
            assert all(reply["success"] for reply in replies)
        pair.order("/end_weight_update")
        pair.order("/continue_generation")
        assert pair.serves(new)["weight_version"] == "1"


def test_a_broadcast_reaches_a_pair_in_the_middle_of_a_hand_off(pair, new):
    """Prefill stands still for the broadcast, so decode must not wait for the prompt that it wants."""
    with closing(Trainer({poster(worker): len(worker.ranks()) for worker in pair.workers})) as trainer:
        assert pair.prefill.post("/pause_generation", {"mode": "in_place"}).ok
        reply = ThreadPoolExecutor(1).submit(pair.decode.generate, pair.fetching(greedy(PROMPT, 6)))
        wait_until(lambda: pair.decode.metric("sglang:num_queue_reqs"))
        assert all(each["success"] for each in trainer.send(read_tensors(new)))
        pair.order("/continue_generation")
        oracle_for(new).check_result(PROMPT, reply.result(30), 6)


@either_format
def test_a_broadcast_that_is_too_short_is_not_taken_for_weights(pair, old, new, load_format):
    name, tensor = next(iter(read_tensors(new).items()))
    with closing(Trainer({poster(pair.decode): len(pair.decode.ranks())}, timeout_s=3)) as trainer:
        (reply,) = trainer.send({name: tensor.bfloat16()}, dtypes=["float32"], load_format=load_format)
        assert not reply["success"] and "fewer bytes" in reply["message"]
    pair.serves(old)


def test_a_trainer_that_stops_halfway_changes_nothing(pair, old, new):
    with closing(Trainer({poster(pair.decode): len(pair.decode.ranks())}, timeout_s=3)) as trainer:
        (reply,) = trainer.send(read_tensors(new), broadcasts=2)
        assert not reply["success"] and "the broadcast failed" in reply["message"]
    pair.serves(old)


NOTHING = {"names": [], "dtypes": [], "shapes": []}


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("/update_weights_from_tensor", {"serialized_named_tensors": ["gAQu"], "weight_version": "bad"}, "pickles"),
        ("/update_weights_from_distributed", NOTHING | {"load_format": "flattened_bucket"}, "at least one tensor"),
        ("/update_weights_from_distributed", NOTHING | {"load_format": "direct"}, "auto or flattened_bucket"),
        ("/update_weights_from_distributed", NOTHING | {"selector": "draft"}, "a draft model keeps"),
        ("/begin_weight_update", {"selector": "draft"}, "a draft model keeps"),
    ],
)
def test_an_update_that_baton_cannot_make_is_told_why(pair, route, body, cause):
    response = pair.decode.post(route, body)
    assert response.status_code == 400 and not response.json()["success"] and cause in response.json()["message"]
    assert pair.decode.get("/get_weight_version").json() == {"weight_version": "0"}


def test_memory_is_lent_and_taken_back(pair, old, new):
    stream = pair.start_stream(400)
    pair.order("/release_memory_occupation")
    refused = pair.decode.post("/update_weights_from_disk", {"model_path": str(new)})
    assert "released" in refused.json()["message"] and pair.decode.health() == 200
    pair.order("/resume_memory_occupation")
    oracle_for(old).check_result(PROMPT, stream.result(60), 400)
    pair.order("/release_memory_occupation")
    pair.order("/resume_memory_occupation", {"tags": ["weights"]})
    pair.load(new)
    waiting = ThreadPoolExecutor(1).submit(pair.serves, new)
    wait_until(lambda: pair.decode.metric("sglang:http_requests_active", endpoint="/generate"))
    pair.order("/resume_memory_occupation", {"tags": ["kv_cache", "cuda_graph"]})
    waiting.result(30)


def test_the_gateway_follows_the_weights(pair, old, new):
    with running(Gateway([pair.prefill], [pair.decode])) as gateway:
        for version, folder in (("1", new), ("2", old)):
            pair.load(folder, weight_version=version)
            wait_until(lambda version=version: gateway.get("/model_info").json()["weight_version"] == version)
            result = gateway.generate(greedy(PROMPT, 6))
            oracle_for(folder).check_result(PROMPT, result, 6)
            assert result["meta_info"]["handoff"]["size_bytes"] and result["meta_info"]["weight_version"] == version


def test_the_engine_object_does_the_same(old, new):
    with baton.Engine(old, device="cpu", max_total_tokens=400_000) as engine:
        (rank,) = [p for p in psutil.Process().children() if "baton.engine.rank" in p.cmdline()]

        def serves(folder):
            body = greedy(PROMPT, 6)
            oracle_for(folder).check_result(PROMPT, engine.generate(**body), 6)

        resident = rank.memory_info().rss
        engine.release_memory_occupation(["kv_cache"])
        assert resident - rank.memory_info().rss > 50 << 20
        engine.pause_generation("retract")
        assert engine.update_weights_from_disk(new, weight_version="1")["success"]
        assert engine.get_weight_version() == {"weight_version": "1"}
        engine.resume_memory_occupation()
        engine.continue_generation()
        serves(new)
        with closing(Trainer({lambda route, body: getattr(engine, route[1:])(**body): 1})) as trainer:
            trainer.send(read_tensors(old))
        serves(old)
        with pytest.raises(baton.RequestError, match="no folder"):
            engine.update_weights_from_disk("/no/such/folder")

        tensors = [(name, torch.nn.Parameter(tensor)) for name, tensor in read_tensors(new).items()]
        for bad, cause in ((b"\x80\x04.", r"named_tensors\[1\] must be a pair"), (("no", torch.ones(1)), "no tensor")):
            with pytest.raises(baton.RequestError, match=cause):
                engine.update_weights_from_tensor([tensors[0], bad])
        serves(old)
        assert engine.update_weights_from_tensor(tensors, weight_version="2")["success"]
        assert engine.get_weight_version() == {"weight_version": "2"}
        serves(new)


@pytest.mark.stage("integration")
def test_graphs_are_made_again_over_memory_that_has_moved(old):
    env = with_doubles(Path(__file__).parents[1] / "support" / "replayed_graphs")
    graphs = {"attention_backend": "triton", "cuda_graph_max_bs": 2, "cuda_graph_max_prefill_tokens": 16}
    with running(Worker(old, env=env, max_total_tokens=64, **graphs)) as worker:
        for route in ("/release_memory_occupation", "/resume_memory_occupation"):
            assert worker.post(route).ok
        oracle_for(old).check_result(PROMPT[:5], worker.generate(greedy(PROMPT[:5], 4)), 4)
        assert worker.metric("baton:graph_steps_total") >= 4


@pytest.mark.stage("integration")
@pytest.mark.parametrize("backend", ["nixl", "mooncake_tcp"])
def test_transports_register_the_new_cache(old, backend):
    flags = {"disaggregation_transfer_backend": backend}
    with running(Worker(old, "prefill", **flags), Worker(old, "decode", **flags)) as workers:
        pair = Pair(*workers)
        for _ in range(2):
            pair.serves(old)
            pair.order("/release_memory_occupation")
            pair.order("/resume_memory_occupation")
        pair.serves(old)
