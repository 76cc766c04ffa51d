"""Workers with HiSparse, of any topology and in either role, hand off exactly, and have cache tiers."""

import pytest

from support.oracle import oracle_for, random_prompt
from support.servers import Worker, greedy, running
from support.topologies import Fleet, dp_attention

pytestmark = pytest.mark.stage("integration")

ON = {"enable_hisparse": True}
FLEETS = [
    Fleet("deepseek_v32", [ON | {"disaggregation_enable_kv_checksum": True}], [ON | {"tp": 2, "page_size": 6}]),
    Fleet("glm_moe_dsa", [{}], [ON | dp_attention(2, 2, ep=2)]),
    Fleet("deepseek_v4", [ON], [ON | {"pp": 4}]),  # two stages have no index keys, and the last has nothing to mirror
]


@pytest.mark.parametrize("fleet", FLEETS, ids=str)
def test_hand_offs_are_exact(fleet, checkpoint, tmp_path):
    fleet.check(checkpoint, tmp_path)


def test_a_prefix_comes_back_from_the_host_tier(checkpoint):
    model, prompts = checkpoint("glm_moe_dsa"), [random_prompt(90, seed) for seed in (0, 1, 0)]
    with running(Worker(model, max_total_tokens=104, enable_hierarchical_cache=True, hicache_ratio=4, **ON)) as worker:
        for prompt in prompts:
            oracle_for(model).check_result(prompt, result := worker.generate(greedy(prompt, 6)), 6)
        assert result["meta_info"]["cached_tokens"] == 88
