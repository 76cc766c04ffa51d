"""Under DP attention, decode graphs split the LM head among the groups, and no other use of the head waits for them."""

import gzip
from pathlib import Path

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, with_doubles
from support.stages import require
from support.topologies import dp_attention


@pytest.mark.stage("integration")
@pytest.mark.timeout(900)  # Triton's interpreter
@pytest.mark.parametrize("is_whole", [False, True])
def test_groups_with_uneven_batches_drafts_and_prompt_logprobs(checkpoint, tmp_path, is_whole):
    require("triton")
    # It is dense, so only the head has an all-to-all. A CPU keeps a plain weight only for a tied head.
    model = checkpoint("qwen3", hidden_size=256, vocab_size=289, tie_word_embeddings=True)
    env = with_doubles(Path(__file__).parents[2] / "support" / "replayed_graphs")
    flags = {"attention_backend": "triton", "cuda_graph_max_bs": 2, "cuda_graph_max_prefill_tokens": 0}
    flags |= {"speculative_algorithm": "ngram", "speculative_num_steps": 1, "skip_server_warmup": True}
    flags |= dp_attention(2, 2, **{"enable_dp_lm_head": True} if is_whole else {})
    prompts = [random_prompt(length) for length in (2, 7, 3, 4)]
    with running(Worker(model, env=env, **flags), timeout_s=600) as worker:
        replies = worker.post("/generate", greedy(prompts[1:], 4) | {"logprob_start_len": 0}, timeout=600).json()
        assert worker.post("/start_profile", {"output_dir": str(tmp_path)}).ok
        replies.insert(0, worker.generate(greedy(prompts[0], 4)))  # one group is idle
        assert worker.post("/stop_profile").ok
        worker.assert_clean()
    for prompt, reply in zip(prompts, replies, strict=True):
        oracle_for(model).check_result(prompt, reply, 4)
    traces = [gzip.decompress(file.read_bytes()) for file in tmp_path.glob("*.gz")]
    assert [b"alltoall" in trace for trace in traces] == [not is_whole] * 2
