"""Workers with HiSparse, of any topology and in either role, hand off exactly."""

import pytest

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
