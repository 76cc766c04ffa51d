"""A draft is as good through a hand-off, and over several ranks, as on one server. It never changes a reply."""

import itertools

import pytest

from baton.core.messages import SamplingParams, Submit
from support.block_drafts import trained_pair
from support.drafts import Pair, build_eagle, good_pair
from support.inline import InlineEngine
from support.oracle import oracle_for, random_prompt
from support.plain_heads import plain_head
from support.servers import Worker, greedy, in_parallel, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

FIXED = {"disable_adaptive_speculation": True}
# The second parts from the first at the edge of a page, and the last repeats it.
PROMPTS = [random_prompt(45), random_prompt(45)[:32] + random_prompt(9), random_prompt(130), random_prompt(45)]
# Near its limit a reply gets fewer drafts, as timing has it. One that ends on a token is drafted for to the end.
STOPS, LIMIT = tuple(range(10, 288, 24)), 200
ROOMS = itertools.count(1)


def hand_off(prefill, decode, body):
    body = body | prefill.address(next(ROOMS))
    return in_parallel(lambda worker: worker.generate(body), (prefill, decode))[1]


def counts(worker):
    return worker.metric("baton:draft_verifications_total"), worker.metric("baton:accepted_drafts_total")


def serve(prefill, decode, target, prompts=PROMPTS):
    """Checks each reply, and returns how many verifications they took and how many drafts were accepted."""
    before = counts(decode)
    for prompt in prompts:
        result = hand_off(prefill, decode, greedy(prompt, LIMIT, stop_token_ids=STOPS, ignore_eos=False))
        oracle_for(target).check_result(prompt, result, len(result["output_ids"]))
    assert decode.fallbacks() == 0
    for worker in (prefill, decode):
        worker.assert_clean()
    return tuple(after - earlier for after, earlier in zip(counts(decode), before, strict=True))


def counts_on_one_server(pair):
    engine = InlineEngine(pair.target, **pair.flags, **FIXED)
    assert oracle_for(pair.target).tokenizer.eos_token_id in STOPS
    for id, prompt in enumerate(PROMPTS):
        engine.run([Submit(id, prompt, SamplingParams(LIMIT, temperature=0, stop_token_ids=STOPS))])
    counters = engine.core.counters()
    return counters.verifications, counters.accepted_drafts


@pytest.mark.parametrize(
    ("algorithm", "family", "prefill_flags", "decode_flags"),
    [
        ("eagle", "llama", {"page_size": 6}, {"tp_size": 2}),
        ("eagle3", "llama", {"pp_size": 2}, {"tp_size": 2}),
        ("nextn", "deepseek_v3", {"tp_size": 2}, {"tp_size": 2, "dp_size": 2, "enable_dp_attention": True}),
        ("nextn", "glm_moe_dsa", {"page_size": 6}, {"tp_size": 2}),
        ("nextn", "qwen3_5_moe", {}, {"pp_size": 2}),
    ],
)
def test_a_head_on_both_sides_is_accepted_as_on_one_server(
    checkpoint, tmp_path, algorithm, family, prefill_flags, decode_flags
):
    pair = good_pair(algorithm, checkpoint(family), tmp_path)
    flags = pair.flags | FIXED | {"chunked_prefill_size": 16}
    workers = (
        Worker(pair.target, "prefill", **flags | prefill_flags),
        Worker(pair.target, "decode", **flags | decode_flags),
    )
    with running(*workers, timeout_s=600) as (prefill, decode):
        verifications, accepted = serve(prefill, decode, pair.target)
        reported = decode.metric("sglang:spec_accept_length")
    assert (verifications, accepted) == counts_on_one_server(pair)
    # By chance it would be 1 / 288. A sparse head lacks the first token, and so chooses other keys than its target.
    assert accepted / verifications > (0.4 if family == "glm_moe_dsa" else 0.8)
    if "dp_size" not in decode_flags:  # each DP rank reports its own
        assert reported == pytest.approx(1 + accepted / verifications)


def plain_counts_from_the_hand_off(pair, prompts, tail):
    """The same for a plain head that has no entries for what was handed off."""
    oracle, verifications, accepted = oracle_for(pair.target), 0, 0
    for prompt in prompts:
        reply = oracle.greedy(prompt, 1)
        while not set(reply) & set(STOPS):
            drafts = plain_head(pair).drafts(prompt + reply, 3, first=max(0, len(prompt) - 1 - tail))
            chosen = oracle.logits(prompt + reply, [*drafts, 0]).argmax(-1).tolist()
            kept = next((n for n, draft in enumerate(drafts) if draft != chosen[n]), len(drafts))
            reply, verifications, accepted = reply + chosen[: kept + 1], verifications + 1, accepted + kept
    return verifications, accepted


@pytest.mark.parametrize("tail", [0, 4, 128])
def test_a_head_on_decode_alone_drafts_from_the_prompts_tail_on(checkpoint, tmp_path, tail):
    pair = good_pair("eagle", checkpoint(), tmp_path)
    other = Pair("eagle", pair.target, build_eagle(pair.target, tmp_path / "other"))
    # This head needs most of its context, so it is right only once a reply has outgrown its prompt.
    prompts = [random_prompt(length) for length in (2, 3, 5, 6, 7, 140, 131)]
    expected = plain_counts_from_the_hand_off(pair, prompts, tail)
    assert expected[1] >= 10
    prefills = Worker(pair.target, "prefill"), Worker(pair.target, "prefill", **other.flags)
    decode = Worker(pair.target, "decode", speculative_draft_tail_tokens=tail, **pair.flags, **FIXED)
    with running(decode, *prefills, timeout_s=600):
        for prefill in prefills:
            assert decode.post("/flush_cache?timeout=5").ok
            before = decode.metric("baton:handoff_tokens_total")
            assert serve(prefill, decode, pair.target, prompts) == expected
            moved = decode.metric("baton:handoff_tokens_total") - before
            assert moved == sum(max(0, len(prompt) - 1 - tail) for prompt in prompts)


def test_prefill_leaves_out_the_tail_even_before_decode_has_asked(checkpoint, tmp_path):
    """A recurrent state that had passed the tail would be of no use, and the whole prompt would be computed again."""
    pair = good_pair("nextn", checkpoint("qwen3_5_moe"), tmp_path)
    decode = Worker(pair.target, "decode", speculative_draft_tail_tokens=8, **pair.flags)
    with running(Worker(pair.target, "prefill"), decode, timeout_s=600) as (prefill, _):
        hand_off(prefill, decode, greedy(random_prompt(20), 1))
        before, body = prefill.computed_tokens(), greedy(prompt := random_prompt(60), 9) | prefill.address(next(ROOMS))
        prefill.generate(body)
        oracle_for(pair.target).check_result(prompt, decode.generate(body), 9)
        assert prefill.computed_tokens() - before == 60 - 1 - 8 and decode.fallbacks() == 0


@pytest.mark.parametrize(
    ("algorithm", "prefill_flags", "decode_flags"),
    [("dflash", {"pp_size": 2, "page_size": 6}, {"tp_size": 2}), ("dspark", {"tp_size": 2}, {"pp_size": 2})],
)
def test_a_block_draft_on_both_sides_is_accepted_as_on_one_server(
    checkpoint, tmp_path, algorithm, prefill_flags, decode_flags
):
    pair = trained_pair(algorithm, checkpoint(), tmp_path)
    flags = pair.flags | FIXED | {"chunked_prefill_size": 16}
    prefill, decode = (
        Worker(pair.target, "prefill", **flags | prefill_flags),
        Worker(pair.target, "decode", **flags | decode_flags),
    )
    with running(prefill, decode, timeout_s=600):
        verifications, accepted = serve(prefill, decode, pair.target)
        assert decode.metric("baton:handoff_tokens_total") > 130
    assert (verifications, accepted) == pytest.approx(counts_on_one_server(pair), abs=5)  # which the limit may cut
    assert accepted / verifications > 0.2  # it has learnt only from short prompts, and chance is 1 / 288


def test_a_model_that_drafts_for_itself_is_always_right_whichever_side_has_the_draft(checkpoint):
    model = checkpoint()
    drafting, prompts = Pair("standalone", model, model).flags | FIXED, [*PROMPTS, random_prompt(300)]
    sides = itertools.product(("prefill", "decode"), (drafting, {}))
    workers = [Worker(model, mode, chunked_prefill_size=32, **flags) for mode, flags in sides]
    with running(*workers, timeout_s=600) as (drafting_prefill, plain_prefill, drafting_decode, plain_decode):
        for prefill in (drafting_prefill, plain_prefill):
            assert drafting_decode.post("/flush_cache?timeout=5").ok
            verifications, accepted = serve(prefill, drafting_decode, model, prompts)
            assert accepted == 3 * verifications > 0
        assert serve(drafting_prefill, plain_decode, model, prompts) == (0, 0)
