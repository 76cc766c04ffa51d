"""Every pair of features runs together. A case turns on all that it can, and shows that each ran."""

import json
from dataclasses import dataclass, field
from itertools import combinations, cycle, islice

import pytest
from llguidance import LLMatcher

from baton.core.messages import Grammar, SamplingParams, Submit
from support.block_drafts import PlainBlockDraft
from support.covering import SPARSE_KINDS
from support.diffusion import MASK
from support.drafts import with_mtp
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.quantized import quantize
from support.servers import Gateway, Nodes, Worker, events, in_parallel, running, wait_until
from support.stages import QUICK_INTEGRATION, in_integration
from support.variants import reconfigure

ALWAYS = {"hand-off", "overlap", "chunking", "prefix hit", "retraction", "speculation", "grammar", "logprobs", "n > 1"}
ALWAYS |= {"host tier", "store", "role switch", "migration", "balancing", "front ends"}
KINDS = {
    "gemma3": {"window"},
    "qwen3_next": {"recurrent"},
    "deepseek_v3": {"MLA"},
    "glm_moe_dsa": {"MLA", "sparse"},
    "deepseek_v4": {"window", "compressed"},
    "gpt_oss": {"window"},
}
FEATURES = ALWAYS.union(*KINDS.values(), {"TP", "PP", "DP attention", "4 bits", "EPLB", "schedulers"})
FEATURES |= {"block draft", "diffusion"}
# These have no meaning for a diffusion model, or no such model has them.
NOT_WITH_DIFFUSION = {"speculation", "block draft", "grammar", "logprobs"}.union(*KINDS.values())
BLOCK_DRAFTS = {"dflash": None, "dspark": "vanilla"}  # and their Markov heads

PATTERN = "[a-p]{20}-[0-9]{6}"
END, NEW_TOKENS, CHUNK = 274, 30, 16
HOT = 4.0  # under so much of the same noise, even a random draft is often right


@dataclass(frozen=True)
class Case:
    family: str
    # Another family, "mtp" or a block draft. No model has every kind of cache, so a draft brings another.
    draft: str | None  # None makes the model one of diffusion
    decode: dict
    prefill: dict = field(default_factory=dict)
    prefill_drafts: bool = False
    format: str | None = None

    @property
    def has_hisparse(self):
        return self.family in SPARSE_KINDS and "pp" in self.decode

    @property
    def features(self):
        tp, dp, pp, ep = (self.decode.get(size, 1) for size in ("tp", "attn_dp_size", "pp", "ep"))
        switches = {
            "TP": tp > dp,
            "DP attention": dp > 1,
            "PP": pp > 1,
            "EPLB": ep > 1,
            "schedulers": "nnodes" in self.decode,
            "4 bits": self.format is not None,
            "block draft": self.draft in BLOCK_DRAFTS,
            "diffusion": self.draft is None,
        }
        parallel = {name for name, is_on in switches.items() if is_on}
        kinds = KINDS.get(self.family, set()) | KINDS.get(self.draft, set())
        features = ALWAYS | parallel | kinds
        return features - NOT_WITH_DIFFUSION if self.draft is None else features


CASES = [
    Case("qwen3_next", "mtp", {"tp": 2, "attn_dp_size": 2, "ep": 2}),
    Case("qwen3_next", "deepseek_v3", {"tp": 2, "attn_dp_size": 2, "ep": 2, "nnodes": 2}),
    Case("gemma3", "deepseek_v3", {"tp": 4, "attn_dp_size": 2}, {"pp": 2}, prefill_drafts=True),
    Case("qwen3_next", "gemma3", {"tp": 2, "pp": 2}),
    Case("qwen3_next", "deepseek_v3", {}),
    Case(
        "deepseek_v3",
        "mtp",
        {"tp": 4, "attn_dp_size": 2, "pp": 2, "ep": 2, "nnodes": 4},
        {"tp": 2},
        prefill_drafts=True,
    ),
    Case("glm_moe_dsa", "mtp", {"tp": 4, "attn_dp_size": 2, "pp": 2}, {"tp": 2}, prefill_drafts=True),
    Case("deepseek_v4", "mtp", {"tp": 4, "attn_dp_size": 2, "pp": 2}, {"pp": 2}, prefill_drafts=True),
    Case("deepseek_v4", "glm_moe_dsa", {"tp": 2, "attn_dp_size": 2, "ep": 2, "nnodes": 2}, format="fp8-fp4-experts"),
    Case("qwen3_next", "glm_moe_dsa", {"tp": 2, "pp": 2}, format="ct-int4"),
    Case("qwen3_next", "deepseek_v4", {}, prefill_drafts=True),
    Case("gpt_oss", "gpt_oss", {"tp": 2}, format="mxfp4"),
    Case("qwen3_next", "dspark", {"tp": 2, "attn_dp_size": 2, "ep": 2, "nnodes": 2}),
    Case("glm_moe_dsa", "dspark", {"tp": 2, "pp": 2}, {"pp": 2}, prefill_drafts=True),
    Case("deepseek_v4", "dflash", {}, format="fp8-fp4-experts"),
    Case("qwen3_moe", None, {"tp": 2, "attn_dp_size": 2, "ep": 2, "nnodes": 2}),
    Case("qwen3_moe", None, {"tp": 2, "pp": 2}, {"pp": 2}, format="ct-int4"),
]


def test_the_cases_cover_every_pair():
    covered = {frozenset(pair) for case in CASES for pair in combinations(case.features, 2)}
    meaningless = {frozenset(("diffusion", other)) for other in NOT_WITH_DIFFUSION}
    assert covered == set(map(frozenset, combinations(FEATURES, 2))) - meaningless


@pytest.mark.parametrize(
    "case",
    [pytest.param(CASES[0], marks=QUICK_INTEGRATION), *in_integration(*CASES[1:])],
    ids=lambda case: f"{case.family} with {case.draft}",
)
@pytest.mark.timeout(600)
def test_features_together_change_no_reply(checkpoint, tmp_path, case):
    model = plain_model = checkpoint(case.family)
    if case.format:
        model, plain_model = quantize(model, tmp_path, case.format)
    drafting = {"speculative_algorithm": "EAGLE", "disable_adaptive_speculation": True}
    drafting["speculative_draft_tail_tokens"] = 5
    if case.draft is None:
        drafting, (model, plain_model) = (
            {},
            (as_sdar(each, tmp_path / f"sdar{n}") for n, each in enumerate((model, plain_model))),
        )
    elif case.draft == "mtp":
        model = with_mtp(plain_model, tmp_path)
    elif case.draft in BLOCK_DRAFTS:
        drafting |= PlainBlockDraft(plain_model, 3, markov=BLOCK_DRAFTS[case.draft]).save(tmp_path / "draft").flags
    else:
        drafting |= {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": checkpoint(case.draft)}
    prefill_flags = {"chunked_prefill_size": CHUNK, **case.prefill, **(drafting if case.prefill_drafts else {})}
    # Most of a compressed cache is windows, which a request does not hold for all its tokens.
    pool = {
        "max_total_tokens": 40 if "compressed" in KINDS.get(case.family, ()) else 96,
        "num_reserved_decode_tokens": 0,
    }
    shared = random_prompt(21)
    prompts = [shared + random_prompt(3 + 4 * number) for number in range(4)]
    expected = InlineEngine(plain_model).run([Submit(*job, params(case, job[0]), n=2) for job in enumerate(prompts)])

    tiers = {"hicache_storage_backend": "file", "hicache_storage_prefetch_policy": "wait_complete", "hicache_ratio": 16}
    tiers["hicache_storage_backend_extra_config"] = json.dumps({"file_storage_path": str(tmp_path)})
    tiers |= {"enable_pd_role_switch": True, "tokenizer_worker_num": 2}
    decode_flags = pool | drafting | case.decode | {"enable_hisparse": case.has_hisparse or None}
    if "EPLB" in case.features:
        decode_flags |= {"enable_eplb": True, "ep_num_redundant_experts": 2, "eplb_rebalance_num_iterations": 8}
    kind = Nodes if "schedulers" in case.features else Worker
    workers = Worker(model, "prefill", **prefill_flags, **tiers), kind(model, "decode", **decode_flags, **tiers)
    with running(*workers, timeout_s=400) as (prefill, decode):
        for turn in range(3):
            assert turn < 2 or (prefill.post("/flush_cache?timeout=5").ok and decode.post("/flush_cache").ok)
            bodies = [
                body(case, number, prompt) | prefill.address(10 * turn + number)
                for number, prompt in enumerate(prompts)
            ]
            for number, samples in enumerate(in_parallel(decode.generate, bodies)):
                for sample, result in enumerate(samples):
                    assert result["output_ids"] == expected[number, sample].tokens
                    if "logprobs" in case.features:
                        check_logprobs(plain_model, prompts[number], result)
        assert decode.fallbacks() == 0 and decode.metric("baton:handoff_bytes_total") > 0
        assert prefill.metric("baton:steps_total") >= prefill.computed_tokens() / CHUNK > 2
        assert prefill.metric("sglang:realtime_tokens_total", mode="prefill_cache") > 0
        assert decode.metric("sglang:num_retracted_requests_total") > 0
        assert decode.metric("baton:prefetched_tokens_total", source="host") > 0
        assert prefill.metric("sglang:cached_tokens_total", cache_source="storage") > 0
        assert len(decode.front_ends()) == 2 and (kind is Worker or len(decode.schedulers()) == 2)
        assert ("HiSparse" in decode.log) == case.has_hisparse
        assert ("Rebalanced" in decode.log) == ("EPLB" in case.features)
        assert (decode.metric("baton:accepted_drafts_total") > 10) == ("speculation" in case.features)
        assert all(decode.metric("baton:steps_total", dp_rank=rank) for rank in "01" if "DP attention" in case.features)
        check_streams_move(case, prefill, decode, prompts, expected)
        prefill.assert_clean()
        decode.assert_clean()


def check_streams_move(case, prefill, decode, prompts, expected):
    """The workers swap roles under a stream. It is short, and may end before it has moved, so this takes some tries."""

    def assign(*roles):
        for worker, role in zip((prefill, decode), roles, strict=True):
            assert worker.post("/pd_role_switch", {"new_role": role}).ok
        wait_until(lambda: tuple(each["worker_type"] for each in gateway.get("/workers").json()["workers"]) == roles)

    targets = {"slo_ttft_ms": 1e6, "slo_tpot_ms": 1e4}
    with running(Gateway([prefill], [decode], balance_roles=True, tokenizer_worker_num=2, **targets)) as gateway:
        for number in islice(cycle(range(len(prompts))), 20):
            with gateway.stream(body(case, number, prompts[number])) as response:
                stream = events(response)
                seen = [next(stream)]
                assign("decode", "prefill")
                last = {event["index"]: event["output_ids"] for event in [*seen, *stream]}
            assert last == {sample: expected[number, sample].tokens for sample in range(2)}
            if gateway.metric("baton:migrations_total", cause="role"):
                break
            assign("prefill", "decode")
        assert prefill.metric("baton:handoff_tokens_total", engine_type="decode") > 0 == prefill.fallbacks()
        assert gateway.metric("baton:migrations_total") > 0 == gateway.metric("baton:resumed_streams_total")


def params(case, number):
    """Odd requests are constrained."""
    grammar = Grammar(LLMatcher.grammar_from_regex(PATTERN)) if number % 2 else None
    in_order = {"grammar": grammar, "frequency_penalty": 0.1} if "grammar" in case.features else {}
    return SamplingParams(NEW_TOKENS, stop_token_ids=(END,), temperature=HOT, seed=number, **in_order)


def body(case, number, prompt):
    sampling = {"max_new_tokens": NEW_TOKENS, "temperature": HOT, "sampling_seed": number, "n": 2}
    if "grammar" in case.features:
        sampling |= {"frequency_penalty": 0.1, "regex": PATTERN if number % 2 else None}
    return {"input_ids": prompt, "sampling_params": sampling, "return_logprob": "logprobs" in case.features}


def as_sdar(source, folder):
    return reconfigure(source, folder, model_type="sdar_moe", architectures=None, mask_token_id=MASK)


def check_logprobs(model, prompt, result):
    reply = result["output_ids"]
    right = (oracle_for(model).logits(prompt, reply) / HOT).log_softmax(-1)[range(len(reply)), reply]
    assert [value for value, _, _ in result["meta_info"]["output_token_logprobs"]] == pytest.approx(
        right.tolist(), abs=5e-4
    )
