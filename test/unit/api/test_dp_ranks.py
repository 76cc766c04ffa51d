"""A real front end over a back end with several DP ranks, which ends every request at once."""

import asyncio
from contextlib import closing
from types import SimpleNamespace

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, models

from baton.config.server_args import ServerArgs
from baton.core.messages import (
    Bootstrap,
    Counters,
    Finish,
    FinishReason,
    Load,
    Output,
    Prefill,
    RankReport,
    SamplingParams,
    Submit,
)
from baton.core.tokens import packed
from baton.engine.messages import Observations, Update
from baton.parallel.topology import Topology
from baton.server import info
from baton.server.api.routes import generating_routes
from baton.server.frontend import Frontend, FrontendOptions
from baton.server.observe.metrics import Metrics
from baton.server.observe.observer import Observer, ObserverOptions
from baton.server.text.files import TextFiles
from baton.server.types import ModelCard
from baton.utils.errors import RequestError
from baton.utils.flags import public_values
from baton.utils.modes import Mode
from unit.api.scripted import GENERATE, MINIMAL, MINIMAL_EMBEDDING

TOKENIZER = Tokenizer(models.BPE({"h": 0, "i": 1}, []))
TOKENIZER.decoder = decoders.ByteLevel()
TEXT = TextFiles(TOKENIZER.to_str(), chat_templates={"default": "hi"})
BODIES = MINIMAL | MINIMAL_EMBEDDING
HAND_OFF = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 1, "bootstrap_room": 7}
FOUR = Topology(tp=4, pp=2, dp=2, ep=4, replicas=2)


class Ranks:
    refusal = None
    is_healthy = True
    weight_version = "default"

    def __init__(self, count):
        self.loads = [Load(running=rank, waiting=1, used_tokens=10 * rank, total_tokens=100) for rank in range(count)]
        self.requests = []

    def open(self, request, sink):
        self.requests.append(request)
        sink(Output(request.id, 0, finish=Finish(FinishReason.LENGTH), embedding=bytes(4)))


def front_end(topology=FOUR, path=GENERATE, **options):
    card = ModelCard("tiny", "", "", "llama", (), 2, 200, (), {}, 1 if path in MINIMAL_EMBEDDING else None)
    backend = Ranks(topology.dp_ranks)
    return Frontend(
        backend,
        card,
        TEXT,
        Observer(Metrics("tiny", Mode.UNIFIED, backend, topology), ObserverOptions()),
        FrontendOptions(**options),
    )


def sent(fields, path=GENERATE, **options):
    """What the back end gets."""
    frontend = front_end(path=path, **options)
    prepare = next(prepare for _, route, prepare in generating_routes(store=None) if route == path)

    async def answer():
        await (await prepare(frontend, BODIES[path] | fields)).whole()

    with closing(frontend):
        asyncio.run(answer())
    (request,) = frontend.backend.requests
    return request


def refusal(fields, path=GENERATE, **options):
    with pytest.raises(RequestError) as caught:
        sent(fields, path, **options)
    assert caught.value.status == 400
    return caught.value


@pytest.mark.parametrize("path", BODIES)
def test_every_route_takes_a_rank_by_either_name(path):
    assert sent({}, path).dp_rank is None
    assert sent({"routed_dp_rank": 0, "data_parallel_rank": 2}, path).dp_rank == 0
    assert sent({"routed_dp_rank": None, "data_parallel_rank": 3}, path).dp_rank == 3


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("name", ["routed_dp_rank", "data_parallel_rank"])
def test_a_rank_that_does_not_exist_is_told_the_range(path, name):
    for rank in (-1, 4, 2**64):
        message = refusal({name: rank}, path).message
        assert name in message and f"from 0 to 3, not {rank}" in message
    assert refusal({name: True}, path).param == name


def test_decode_passes_on_any_sane_rank_of_prefill():
    submit = sent(HAND_OFF | {"routed_dp_rank": 1, "disagg_prefill_dp_rank": 2**31 - 1}, mode=Mode.DECODE)
    assert (submit.dp_rank, submit.source) == (1, Bootstrap("127.0.0.1", 1, 7, 2**31 - 1))
    assert sent(HAND_OFF | {"routed_dp_rank": 1}, mode=Mode.DECODE).source.dp_rank is None
    for rank in (-1, 2**31):
        assert refusal(HAND_OFF | {"disagg_prefill_dp_rank": rank}, mode=Mode.DECODE).param == "disagg_prefill_dp_rank"


def test_prefill_leaves_the_routed_rank_to_decode_if_its_own_is_named():
    assert sent(HAND_OFF | {"routed_dp_rank": 2}, mode=Mode.PREFILL) == Prefill(0, packed([0, 1]), 7, dp_rank=2)
    assert sent(HAND_OFF | {"routed_dp_rank": 7, "disagg_prefill_dp_rank": 0}, mode=Mode.PREFILL).dp_rank == 0
    assert sent({"routed_dp_rank": 1, "disagg_prefill_dp_rank": 7}, mode=Mode.PREFILL).dp_rank == 1  # no hand-off
    for name in ("routed_dp_rank", "disagg_prefill_dp_rank"):
        error = refusal(HAND_OFF | {name: 4}, mode=Mode.PREFILL)
        assert error.param == name and "from 0 to 3" in error.message


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("name", ["routed_dp_rank", "data_parallel_rank", "disagg_prefill_dp_rank"])
def test_the_gateway_refuses_to_name_ranks(path, name):
    error = refusal({name: 0}, path, mode=Mode.GATEWAY)
    assert error.code == "unsupported_parameter" and name in error.message
    assert sent({name: None}, path, mode=Mode.GATEWAY).dp_rank is None


@pytest.mark.parametrize("fields", [{"dp_rank": 4}, {"source": Bootstrap("127.0.0.1", 1, 7, -1)}])
def test_a_relayed_request_is_checked_too(fields):
    with pytest.raises(RequestError, match="dp_rank"):
        front_end().check_tokens(Submit(0, packed([0]), SamplingParams(1), **fields))


def update(counters, ranks=()):
    return Update([], counters, [Observations(list(ranks))])


def series(frontend, name, *labels):
    families = text_string_to_metric_families(frontend.metrics.render().decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return {tuple(sample.labels.get(label) for label in labels): sample.value for sample in samples}


@pytest.mark.parametrize(
    ("flags", "each"), [({"dp_size": 2}, 8), ({"dp_size": 2, "enable_dp_attention": True}, 4), ({"attn_dp_size": 4}, 2)]
)
def test_loads_have_the_devices_of_one_rank_and_its_retracted_requests(flags, each):
    frontend = front_end()
    frontend.backend.loads[0] = Load(retracted=3)
    told = info.loads(frontend, public_values(ServerArgs(model_path="m", device="cuda", tp_size=4, pp_size=2, **flags)))
    assert (told["accelerator"], told["num_accelerators"]) == ("cuda", each)
    assert told["loads"][0]["disaggregation"]["decode_retracted_queue_reqs"] == 3


def test_loads_and_server_info_list_each_rank():
    frontend = front_end()
    short, long = info.short_load(frontend), info.loads(frontend, {})["loads"]
    expected = [(0, 0), (1, 10), (2, 20), (3, 30)]
    assert [(load["dp_rank"], load["num_tokens"]) for load in short] == expected
    assert [(load["dp_rank"], load["num_used_tokens"]) for load in long] == expected
    assert info.loads(frontend, {}, dp_rank=2)["loads"] == long[2:3]
    told = info.server_info(frontend, {"dp_size": 2, "attn_dp_size": 2})
    assert (told["dp_size"], len(told["internal_states"]), told["max_total_num_tokens"]) == (4, 4, 100)


def test_throughput_is_shared_out_by_each_ranks_recent_decoding(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now_s)
    monkeypatch.setattr("baton.server.observe.series.time", clock)
    frontend, now_s = front_end(), 10
    frontend.metrics.observe_engine(update([Counters(decode_tokens=n) for n in (500, 0, 0, 0)]))
    now_s = 20
    frontend.metrics.observe_engine(update([Counters(decode_tokens=n) for n in (500, 10, 30, 0)]))
    frontend.metrics.meter(Submit(0, packed([0]), SamplingParams()), lambda output: None, True)(Output(0, 0, (1,) * 60))
    now_s = 21
    assert [load["gen_throughput"] for load in info.loads(frontend, {})["loads"]] == [0, 3, 9, 0]
    assert list(series(frontend, "sglang:gen_throughput", "dp_rank").values()) == [0, 3, 9, 0]


def test_scheduler_series_name_a_dp_rank_only_if_there_are_several():
    frontend = front_end()
    frontend.metrics.observe_engine(update([Counters(steps=5 + rank) for rank in range(4)]))
    labels = [("0", "0", "0", "0"), ("1", "2", "0", "2"), ("2", "0", "0", "0"), ("3", "2", "0", "2")]
    for name, values in {"sglang:num_used_tokens": [0, 10, 20, 30], "baton:steps_total": [5, 6, 7, 8]}.items():
        found = series(frontend, name, "dp_rank", "tp_rank", "pp_rank", "moe_ep_rank")
        assert found == dict(zip(labels, values, strict=True))
    assert series(front_end(Topology(tp=2)), "sglang:num_queue_reqs", "dp_rank", "tp_rank") == {(None, "0"): 1}


def test_each_ranks_latest_report_of_dispatch_is_kept():
    frontend, counters = front_end(), [Counters()] * 4
    frontend.metrics.observe_engine(
        update(counters, [RankReport(1, 1, 9, 9, 2, (9, 9)), RankReport(15, 4, 2, 3, 6, (7, 8))])
    )
    frontend.metrics.observe_engine(update(counters, [RankReport(1, 2, 0.5, 0.25, 2, (10, 11))]))
    labels = "tp_rank", "pp_rank", "moe_ep_rank", "dp_rank"
    early, late = ("1", "0", "1", "0"), ("3", "1", "3", "3")
    assert series(frontend, "baton:dispatch_timed_total", *labels) == {early: 2, late: 4}
    assert series(frontend, "baton:dispatch_wait_seconds_total", *labels) == {early: 0.5, late: 2}
    assert series(frontend, "baton:dispatch_move_seconds_total", *labels) == {early: 0.25, late: 3}
    tokens = {(*early, "2"): 10, (*early, "3"): 11, (*late, "6"): 7, (*late, "7"): 8}
    assert series(frontend, "baton:expert_tokens_total", *labels, "expert") == tokens
