"""A bundled DSpark head drafts as a plain one does, through a hand-off and with its experts spread over ranks."""

import pytest

from support.bundled_dspark import good_head
from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, in_parallel, running

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(900)]

PROMPTS, NEW_TOKENS = [random_prompt(length) for length in (4, 45, 70)], 30


def counts(worker):
    return worker.metric("baton:draft_verifications_total"), worker.metric("baton:accepted_drafts_total")


def plain_counts(head):
    oracle, verifications, accepted = oracle_for(head.target), 0, 0
    for prompt in PROMPTS:
        reply = oracle.greedy(prompt, 1)
        while (left := NEW_TOKENS - len(reply)) > 1:
            _, drafts, chances = head(prompt + reply)
            drafts = drafts[chances.cumprod(0) >= 0.1][: left - 1].tolist()
            chosen = oracle.logits(prompt + reply, [*drafts, 0]).argmax(-1).tolist()
            kept = next((n for n, draft in enumerate(drafts) if draft != chosen[n]), len(drafts))
            reply, verifications, accepted = reply + chosen[: kept + 1], verifications + bool(drafts), accepted + kept
    return verifications, accepted


def test_from_tensor_parallel_prefill_to_decode_with_dp_attention(checkpoint, tmp_path):
    head = good_head(checkpoint("deepseek_v4"), tmp_path / "plain")
    pair, (verifications, accepted) = head.save(tmp_path / "bundle"), plain_counts(head)
    assert accepted > verifications / 2 > 0
    flags = pair.flags | {"disable_adaptive_speculation": True}
    workers = (
        Worker(pair.target, "prefill", tp_size=2, chunked_prefill_size=16, **flags),
        Worker(pair.target, "decode", tp_size=2, dp_size=2, enable_dp_attention=True, **flags),
    )
    with running(*workers, timeout_s=600) as (prefill, decode):

        def serve(room):
            prompt = PROMPTS[room % len(PROMPTS)]
            body = greedy(prompt, NEW_TOKENS) | prefill.address(room)
            return prompt, in_parallel(lambda worker: worker.generate(body), (prefill, decode))[1]

        replies = [serve(room) for room in (1, 2, 3)]  # one DP rank is idle
        assert counts(decode) == (verifications, accepted)
        replies += in_parallel(serve, (4, 5, 6))  # they have unequal numbers of blocks
        assert counts(decode) == (2 * verifications, 2 * accepted)
        assert decode.fallbacks() == 0
        for worker in (prefill, decode):
            worker.assert_clean()
    for prompt, result in replies:
        oracle_for(pair.target).check_result(prompt, result, NEW_TOKENS)
