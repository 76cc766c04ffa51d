"""What a worker says of its kernels, and what its ranks do when one of them has wrong ones."""

from pathlib import Path

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running, with_doubles

TESTS = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "topology", [{"tp_size": 2}, pytest.param({"pp_size": 2}, marks=pytest.mark.stage("integration"))], ids=["tp", "pp"]
)
def test_what_is_wrong_on_one_rank_gives_way_on_all_and_is_shown(checkpoint, tmp_path, topology):
    env = with_doubles(TESTS / "support/planted_kernels", TESTS)
    env |= {"BATON_TEST_PLANTED_RANK": "1", "TRITON_CACHE_DIR": str(tmp_path)}
    with running(Worker(checkpoint(), env=env, chunked_prefill_size=48, **topology)) as worker:
        prompt = random_prompt(70)
        oracle_for(checkpoint()).check_result(prompt, worker.generate(greedy(prompt, 8)), 8)
        kernels = worker.get("/server_info").json()["kernels"]
        gave_way = {operation: choice["implementation"] for operation, choice in kernels.items() if choice["rejected"]}
        assert gave_way == {"add_rms_norm": "torch", "decode_attention": "torch_native"}
        assert "differs from the reference" in kernels["add_rms_norm"]["rejected"]["triton"]
        assert kernels["prefill_attention"] == {"implementation": "triton", "rejected": {}}
        assert worker.metric("baton:kernel_fallbacks") == 2
        assert worker.metric("baton:kernel_fallbacks", operation="add_rms_norm") == 1
        assert "triton gives way for add_rms_norm" in worker.log
        assert "Rank 0 runs add_rms_norm with torch" in worker.log
