"""A step names the spans in which the model has computed NaN or infinity, and the others are unharmed."""

import math

import pytest
from msgspec.structs import replace

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed_bias
from baton.parallel.topology import Topology
from support.checkpoints import FAMILIES, OVERFLOWING_TOKEN, VOCAB_SIZE, with_overflow
from support.covering import CACHE_KINDS, INTEGRATION, covering
from support.inline import InlineEngine
from support.non_finite import Blame, check_only_the_overflowing_fail, first_step_of_a_rank
from support.oracle import random_prompt
from support.variants import read_tensors, rewrite
from unit.executor.test_gpu_path import ForbidWaiting, triton_engine
from unit.executor.test_grammars import REGEX, constrained
from unit.parallel.rank_pool import RankPool

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's numpy

GOOD, BAD = [5, 6, 7, 8], [5, 6, OVERFLOWING_TOKEN, 8]
GREEDY = SamplingParams(3, temperature=0)


def with_values(model, target, name, value, cell=...):
    tensors = read_tensors(model)
    tensors[name][cell] = value
    return rewrite(model, target, tensors)


@pytest.mark.parametrize("family", covering(FAMILIES, quick=["llama", "qwen3_moe", *CACHE_KINDS]))
def test_only_the_requests_that_overflow_are_named(checkpoint, tmp_path, family):
    engine = InlineEngine(with_overflow(checkpoint(family), tmp_path), dtype="float16", chunked_prefill_size=12)
    check_only_the_overflowing_fail(engine)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("llama", {}),
        *(pytest.param(family, {}, marks=INTEGRATION) for family in CACHE_KINDS),
        pytest.param("qwen3_moe", {"quantization": "fp8", "kv_cache_dtype": "fp8_e4m3"}, marks=INTEGRATION),
    ],
)
def test_kernels_and_graphs_name_them_without_waiting(checkpoint, tmp_path, family, flags):
    engine = triton_engine(with_overflow(checkpoint(family), tmp_path), **flags)
    check_only_the_overflowing_fail(engine, ForbidWaiting)
    assert engine.executor.graph_steps


def test_a_graphs_padding_is_nobodys_fault(checkpoint, tmp_path):
    engine = triton_engine(with_overflow(checkpoint(), tmp_path, token=0))  # which padded rows run
    assert not Blame(engine).run([Submit(id, GOOD[id : id + 1], GREEDY) for id in range(3)]).ids
    assert engine.executor.graph_steps == 3


def test_each_chunk_is_judged_though_it_samples_nothing(checkpoint, tmp_path):
    blame = Blame(InlineEngine(with_overflow(checkpoint(), tmp_path), chunked_prefill_size=4))
    blame.run([Submit(0, GOOD + BAD + GOOD, GREEDY)])
    assert (blame.spans[0].start, blame.spans[0].samples) == (4, False)


def test_an_embedding(checkpoint, tmp_path):
    blame = Blame(InlineEngine(with_overflow(checkpoint(), tmp_path), is_embedding=True))
    prompts = GOOD, BAD, [OVERFLOWING_TOKEN], [9]
    assert blame.run([Submit(id, prompt, SamplingParams(1)) for id, prompt in enumerate(prompts)]).ids == {1, 2}


@pytest.mark.parametrize("sign", [1, -1])
def test_logits_that_overflow_count_where_they_are_used(checkpoint, tmp_path, sign):
    """One token makes one channel large, and the head multiplies that channel beyond fp16."""
    model = with_values(checkpoint(), tmp_path / "a", "model.embed_tokens.weight", 1e3, (OVERFLOWING_TOKEN, 0))
    model = with_values(model, tmp_path / "b", "lm_head.weight", sign * 1.5e4, (1, 0))
    first = replace(GREEDY, max_new_tokens=1)
    submits = [Submit(0, BAD, first), Submit(1, BAD[:3], first), Submit(2, BAD, replace(first, score_from=0))]
    assert Blame(InlineEngine(model, dtype="float16")).run(submits).ids == {1, 2}


def test_masks_and_biases_are_no_fault_and_a_failed_row_survives_them(checkpoint, tmp_path):
    banning = SamplingParams(3, top_k=5, top_p=0.5, logit_bias=packed_bias({4: -math.inf}), repetition_penalty=2)
    cases = [(prompt, params) for params in (constrained(REGEX, 3), banning) for prompt in (GOOD, BAD)]
    blame = Blame(InlineEngine(with_overflow(checkpoint(), tmp_path)))
    assert blame.run([Submit(id, *case) for id, case in enumerate(cases)]).ids == {1, 3}


@pytest.mark.parametrize("start", [InlineEngine, pytest.param(triton_engine, marks=INTEGRATION)])
@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("qwen3", "model.embed_tokens.weight"),
        ("qwen3", "model.layers.1.self_attn.q_proj.weight"),
        ("gemma3", "model.layers.1.mlp.down_proj.weight"),
        ("deepseek_v3", "model.layers.1.self_attn.kv_a_proj_with_mqa.weight"),
        ("qwen3_5", "model.layers.1.linear_attn.in_proj_qkv.weight"),
    ],
)
def test_an_overflow_inside_a_norm_does_not_pass_as_zeros(checkpoint, tmp_path, start, family, name):
    engine = start(with_values(checkpoint(family), tmp_path, name, 1e25, (GOOD[0], 0)))
    assert Blame(engine).run([Submit(0, GOOD, replace(GREEDY, max_new_tokens=1))]).ids == {0}


@pytest.mark.parametrize("part", ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_no_layer_swallows_a_nan(checkpoint, tmp_path, part, dtype):
    model = with_values(checkpoint("qwen3_moe"), tmp_path, f"model.layers.2.{part}.weight", math.nan, (0, 0))
    blame, first = Blame(InlineEngine(model, dtype=dtype)), replace(GREEDY, max_new_tokens=1)
    for prompt in (GOOD, GOOD[:1]):
        assert blame.run([Submit(0, prompt, first)]).ids == {0}


@pytest.mark.parametrize("start", [InlineEngine, pytest.param(triton_engine, marks=INTEGRATION)])
@pytest.mark.parametrize("family", covering(("llama", *CACHE_KINDS), quick=["llama", "qwen3_5"]))
def test_a_failed_draft_model_only_loses_its_drafts(checkpoint, tmp_path, family, start):
    """It guesses token 0, on which the model overflows."""
    model = with_overflow(checkpoint(family), tmp_path / "model", token=0)
    draft = with_values(checkpoint(), tmp_path / "draft", "model.norm.weight", math.nan)
    flags = {"speculative_algorithm": "standalone", "speculative_draft_model_path": str(draft)}
    blame = Blame(start(model, disable_adaptive_speculation=True, **flags))
    params = replace(GREEDY, max_new_tokens=6, logit_bias=packed_bias({0: -100.0}))
    assert not blame.run([Submit(0, GOOD, params)]).ids
    assert blame.replies[0, 0].tokens == InlineEngine(model).run([Submit(0, GOOD, params)])[0, 0].tokens
    assert any(span.drafts for plan in blame.plans for span in plan.spans)


def test_an_accepted_draft_counts(checkpoint, tmp_path):
    """The draft is the model without its fault, and guesses the token that overflows."""
    tokens = InlineEngine(checkpoint()).sample(GOOD, max_new_tokens=2, temperature=0).tokens
    assert tokens[1] not in (*GOOD, tokens[0])
    model = with_overflow(checkpoint(), tmp_path, token=tokens[1])
    flags = {"speculative_algorithm": "standalone", "speculative_draft_model_path": str(checkpoint())}
    blame = Blame(InlineEngine(model, **flags)).run([Submit(0, GOOD, replace(GREEDY, max_new_tokens=8))])
    assert blame.spans[0].drafts and blame.spans[0].start == len(GOOD)


@INTEGRATION
def test_ranks_name_the_same_spans(checkpoint, tmp_path):
    """The token is the first of the second rank's half, whose row stands in for all those of the first rank."""
    token = VOCAB_SIZE // 2
    model = with_overflow(checkpoint("qwen3_moe"), tmp_path, token=token)
    good = tuple(each for each in random_prompt(9) if each != token)
    prompts = [[good, (*good[:3], token, 1), (2,)], [(token,), good]]  # for each DP rank
    with RankPool() as pool:
        for topology in (Topology(tp=2), Topology(pp=2), Topology(tp=2, dp=2, ep=2)):
            results = pool.run(topology, first_step_of_a_rank, model, prompts)
            for rank_info, named in zip(topology.rank_infos, results, strict=True):
                assert named == ([[5], [1]][rank_info.dp_rank] if rank_info.is_last_stage else []), rank_info
