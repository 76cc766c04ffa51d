"""The GPU path, as far as a CPU can run it: Triton in its interpreter, and graphs replayed by calling them again."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from baton.executor.cuda_graph import graph_sizes, piecewise_sizes
from baton.selection.selector import Selector
from baton.utils.errors import StartupError
from support.audit import StepAudit, assert_holds_fp8_weights
from support.checkpoints import FAMILIES
from support.covering import CACHE_KINDS, INTEGRATION, SPARSE_KINDS, covering
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.planted import plant
from support.rounding import Fp8CacheOracle, Fp8ExpertsOracle, Fp8InputsOracle, greedy_replies
from support.stages import QUICK_INTEGRATION, require
from support.variants import as_fp8, as_rounded_on_load, read_tensors
from unit.executor import flashinfer_double

pytestmark = QUICK_INTEGRATION

PROMPTS = [random_prompt(length) for length in (1, 3, 2, 13)]
NEW_TOKENS = [3, 5, 4, 4]  # they end at different steps, so the padding changes between replays


def replay_by_calling(launch):
    """As in a real graph, a replay sees only the tensors and the attention that were there at capture."""
    return launch


def triton_engine(model, **flags):
    require("triton")
    defaults = {"chunked_prefill_size": 12, "cuda_graph_max_bs": 4, "max_total_tokens": 1024}
    return InlineEngine(model, replay_by_calling, attention_backend="triton", **defaults | flags)


class ForbidWaiting(TorchDispatchMode):
    """Fails on the operators that would make a host wait for a GPU."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        assert name not in ("item", "_local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"), name
        if name.startswith("index") and isinstance(args[1], list):
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), "a mask as an index"
        return operator(*args, **(kwargs or {}))


class Audit(StepAudit):
    def launch(self, plan):
        with ForbidWaiting():
            return super().launch(plan)


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["gemma3"]))
def test_kernels_and_padded_graphs_never_wait_and_touch_only_their_own_blocks(checkpoint, family):
    audit = Audit(triton_engine(checkpoint(family)))
    audit.engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS, NEW_TOKENS, launch=audit)
    audit.assert_padding_changed()
    assert audit.piecewise_steps


@pytest.mark.parametrize("family", covering(CACHE_KINDS + SPARSE_KINDS))
def test_graphs_go_on_after_prefix_hits_and_retraction(checkpoint, family):
    audit = Audit(triton_engine(checkpoint(family), max_total_tokens=24, num_reserved_decode_tokens=0))
    oracle, prompts = oracle_for(checkpoint(family)), [random_prompt(6), random_prompt(4)]
    audit.engine.check_greedy(oracle, prompts[:1], [1], launch=audit)
    audit.engine.check_greedy(oracle, prompts, [14, 14], launch=audit)
    counters = audit.engine.core.counters()
    assert counters.retractions > 0 and counters.cached_tokens > 0 and audit.graph_batches


@pytest.mark.parametrize(
    ("family", "source"),
    [
        *covering(("deepseek_v3", "qwen3_next", "granitemoe", "gemma3"), ["checkpoint"]),
        *covering(("qwen3_5", "qwen3"), ["flag"]),
    ],
)
def test_fp8_weights_stay_fp8(checkpoint, tmp_path, monkeypatch, family, source):
    """The oracle cannot tell which tokens shared a step, so here only the experts quantize their inputs."""
    monkeypatch.setattr(require("baton_kernel.fp8_linear.fused"), "MAX_UNQUANTIZED_TOKENS", 16)
    plain = checkpoint(family, **{"deepseek_v3": {"num_hidden_layers": 2}}.get(family, {}))
    (model, twin), flags = as_fp8(plain, tmp_path), {}
    if source == "flag":
        model, flags = plain, {"quantization": "fp8"}
        twin = as_rounded_on_load(model, tmp_path / "rounded")
    with assert_holds_fp8_weights(model):
        audit = Audit(triton_engine(model, **flags))
    if any(".experts." in name or "input_linear" in name for name in read_tensors(model)):
        replies = greedy_replies(audit.engine, PROMPTS, NEW_TOKENS, audit)
        oracle_for(twin, Fp8ExpertsOracle).check_replies(replies)
    else:
        audit.engine.check_greedy(oracle_for(twin), PROMPTS, NEW_TOKENS, launch=audit)
    audit.assert_padding_changed()


@INTEGRATION
@pytest.mark.parametrize(("family", "tokens"), [("qwen3", 17), ("qwen3", 5), ("gemma3", 5), ("qwen3_5", 5)])
def test_a_chunk_of_five_tokens_or_more_is_quantized_for_every_product(checkpoint, tmp_path, family, tokens):
    model, twin = as_fp8(checkpoint(family), tmp_path)
    engine = triton_engine(model, chunked_prefill_size=-1, disable_radix_cache=True)  # so no checkpoint ends a step
    replies = [reply for seed in range(5) for reply in greedy_replies(engine, [random_prompt(tokens, seed)], [1])]
    oracle_for(twin, Fp8InputsOracle).check_replies(replies)


def test_blocks_too_narrow_for_fp8_kernels_are_refused(checkpoint, tmp_path):
    with pytest.raises(StartupError, match=r"weight_block_size in config\.json"):
        triton_engine(as_fp8(checkpoint("qwen3"), tmp_path, block=(32, 16))[0])


@pytest.mark.parametrize("family", covering(CACHE_KINDS))
def test_an_fp8_cache(checkpoint, family):
    audit = Audit(triton_engine(checkpoint(family), kv_cache_dtype="fp8_e4m3"))
    replies = greedy_replies(audit.engine, PROMPTS, NEW_TOKENS, audit)
    oracle_for(checkpoint(family), Fp8CacheOracle).check_replies(replies)
    audit.assert_padding_changed()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy, on the sampler's infinities
@pytest.mark.parametrize("family", covering(("qwen3", *CACHE_KINDS), quick=["qwen3"]))
def test_neither_sampling_nor_sharing_a_prompt_reads_from_the_device(checkpoint, family):
    audit = Audit(triton_engine(checkpoint(family)))
    everything = {
        "top_k": 9,
        "top_p": 0.9,
        "frequency_penalty": 1,
        "logit_bias": packed_bias({4: 1.0}),
        "top_logprobs": 2,
    }
    params = SamplingParams(3, min_new_tokens=3, stop_token_ids=(1,), seed=5, **everything)
    submits = [Submit(0, PROMPTS[2], params, n=2), Submit(1, PROMPTS[1], SamplingParams(2, temperature=0))]
    fused, plain = audit.engine.run(submits, audit), InlineEngine(checkpoint(family)).run(submits)
    assert {key: reply.tokens for key, reply in fused.items()} == {key: reply.tokens for key, reply in plain.items()}


@pytest.mark.parametrize("family", covering(("qwen3", "gemma3", "deepseek_v3"), quick=["gemma3"]))
def test_short_prompts_replay_the_decode_graphs(checkpoint, family):
    audit = Audit(triton_engine(checkpoint(family), cuda_graph_max_bs=16))
    audit.engine.check_greedy(oracle_for(checkpoint(family)), PROMPTS[1:], [2, 2, 1], launch=audit)
    assert len(audit.graph_batches) == audit.engine.core.counters().steps


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_plain_draws_replay_a_graph_and_give_the_same_tokens(checkpoint):
    settings = {"temperature": 0}, {"temperature": 0.8, "seed": 1}, {"top_k": 5, "top_p": 0.9, "seed": 2}
    submits = [Submit(id, PROMPTS[id], SamplingParams(5 - id, **own)) for id, own in enumerate(settings)]
    audit, plain = Audit(triton_engine(checkpoint())), InlineEngine(checkpoint())
    for batch in (submits, submits[::-1][1:]):  # rows change hands
        fused, expected = audit.engine.run(batch, audit), plain.run(batch)
        assert all(fused[key].tokens == reply.tokens for key, reply in expected.items())
    assert audit.engine.executor.sampler.graphs.replays == audit.engine.core.counters().steps - 2  # but the prompts


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_penalties_and_logprobs_are_sampled_in_a_graph_too(checkpoint):
    penalties = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "repetition_penalty": 1.4}
    settings = [
        {"temperature": 0.7, "seed": 1, "top_logprobs": 0},
        {"temperature": 0, "top_logprobs": 3, "chosen_logprobs": (5, 9), **penalties},
        {"top_k": 5, "seed": 2},
    ]
    submits = [Submit(id, PROMPTS[id], SamplingParams(5 - id, **own)) for id, own in enumerate(settings)]
    audit = Audit(triton_engine(checkpoint()))
    fused = audit.engine.run(submits, audit)
    for key, reply in InlineEngine(checkpoint()).run(submits).items():
        assert fused[key].tokens == reply.tokens and len(fused[key].logprobs) == len(reply.logprobs)
        for own, expected in zip(fused[key].logprobs, reply.logprobs, strict=True):
            torch.testing.assert_close(tuple(own), tuple(expected), atol=2e-4, rtol=0)
    assert audit.engine.executor.sampler.graphs.replays == audit.engine.core.counters().steps - 1  # but the prompts


@pytest.mark.parametrize("graphs", [True, False])
def test_the_flashinfer_adapter_describes_the_pages_rightly(checkpoint, monkeypatch, graphs):
    monkeypatch.setattr("baton.layers.attention.backends.obstacle", lambda name, platform: None)
    monkeypatch.setattr("baton.layers.attention.backends.suits", lambda name, shape, phase: True)
    monkeypatch.setattr("baton.executor.build.choose_own_kernels", lambda *arguments: "triton")
    plant(monkeypatch)  # no fault: the references only stand in for the interpreter
    flags = {"chunked_prefill_size": 16, "cuda_graph_max_bs": 8, "disable_cuda_graph": not graphs}
    with flashinfer_double.standing_in() as adapter:
        monkeypatch.setattr(adapter, "MIN_PLANNED_BATCH", 2)
        engine = InlineEngine(checkpoint(), replay_by_calling, Selector, attention_backend="flashinfer", **flags)
        engine.check_greedy(oracle_for(checkpoint()), PROMPTS, NEW_TOKENS)
    assert (engine.executor.graph_steps > 0) == graphs
    chosen = [engine.worker.kernels[f"{phase}_attention"].implementation for phase in ("prefill", "decode")]
    assert chosen == ["flashinfer", "flashinfer"]


@pytest.mark.parametrize("backend", ["fa3", "flashinfer"])
def test_a_backend_that_cannot_run_is_refused(checkpoint, backend):
    with pytest.raises(StartupError, match=f"--attention-backend {backend} needs a CUDA device"):
        InlineEngine(checkpoint(), attention_backend=backend)


@pytest.mark.parametrize("largest", [1, 3, 8, 100, 256, 1000])
def test_every_batch_has_a_graph_that_wastes_little(largest):
    sizes = graph_sizes(largest)
    assert sizes == sorted(set(sizes)) and sizes[-1] == largest
    for batch in range(1, largest + 1):
        assert min(size for size in sizes if size >= batch) - batch < max(8, batch / 8)


@pytest.mark.parametrize(("largest", "exact"), [(1, 0), (20, 20), (300, 7), (8448, 128), (16_384, 511)])
def test_every_step_has_a_piecewise_graph_that_wastes_little(largest, exact):
    sizes = piecewise_sizes(largest, exact)
    assert sizes == sorted(set(sizes)) and sizes[-1] == largest and (exact in sizes) == bool(exact)
    for smaller, size in zip([0, *sizes], sizes, strict=False):
        assert size - (smaller + 1) < max(32, (smaller + 1) / 8)
