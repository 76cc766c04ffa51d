"""The rules that give published models' tensors, against the totals of the real safetensors files."""

import math

import pytest

from support.published_recent import RECENT

pytestmark = pytest.mark.stage("integration")

WIDTHS = {"I64": 8, "I32": 4, "F32": 4, "BF16": 2, "F8_E4M3": 1, "F8_E8M0": 1, "I8": 1, "U8": 1}
# The number of tensors and their bytes. None is a figure that no listing of the checkpoint gave.
TOTALS = {
    "DeepSeek-V3.2": (92_425, 689_471_107_200),
    "DeepSeek-V4-Flash": (69_187, 159_609_485_896),
    "DeepSeek-V4-Pro": (145_116, 864_704_792_696),
    "GLM-4.7": (44_691, 716_675_611_392),
    "GLM-4.7-Flash": (9_703, 62_442_983_168),
    "GLM-5.2-FP8": (118_629, 755_617_140_416),
    "GLM-5.2-NVFP4": (None, 464_795_267_072),
    "MiniMax-M2.7": (96_103, 230_121_630_720),
    "gpt-oss-120b": (None, 65_248_815_744),
    "Kimi-K2-Instruct": (139_644, 1_029_173_256_720),
    "Kimi-K2.5": (208_550, 595_148_192_736),
}


@pytest.mark.parametrize("name", TOTALS)
def test_the_rule_gives_the_published_totals(name):
    count, size = TOTALS[name]
    tensors = RECENT[name].tensors().values()
    assert count in {None, len(tensors)}
    assert sum(math.prod(tensor.shape) * WIDTHS[tensor.dtype] for tensor in tensors) == size
