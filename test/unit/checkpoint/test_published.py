"""The large published models, built on the meta device, where a tensor has a shape and a type but no memory."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from baton.core.kv_cache.layout import padding
from baton.layers.quantization.base import choose_quant_method
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.decoder.model import Decoder
from baton.models.loader.checkpoint import rename
from baton.models.loader.source import StoredTensor
from baton.models.loader.weights import check_fit
from baton.models.mixers import CacheTypes, cache_layout, default_page_size
from baton.models.parameters import Parameters
from baton.parallel.topology import ParallelRank, Topology
from baton_kernel import load_kernels
from support.covering import covering
from support.published import PUBLISHED as EARLIER
from support.published_recent import RECENT

PUBLISHED = EARLIER | RECENT
WIDENED = (".kv_b_proj.",)


def build(name, folder, rank_info):
    config, kernels = read_config(PUBLISHED[name].write_config(folder)), load_kernels("torch")
    stored = {
        name: StoredTensor(name, Path("model.safetensors"), tensor.dtype, tensor.shape, 0, 0)
        for name, tensor in PUBLISHED[name].tensors().items()
    }
    quant = choose_quant_method(config.quant_config, kernels=kernels)
    parameters = Parameters(torch.device("meta"), torch.bfloat16, rename(stored, config), quant)
    Decoder(BuildContext(config, parameters, kernels, context_length=1024, rank_info=rank_info))
    return parameters


@pytest.mark.parametrize(("name", "tp"), covering(PUBLISHED, (1, 8), quick=[("Qwen3.5-4B", 1), ("gemma-3-27b-it", 1)]))
def test_every_tensor_has_a_parameter_of_its_shape_and_width(tmp_path, name, tp):
    parameters = build(name, tmp_path, ParallelRank(Topology(tp=tp), rank=tp - 1))
    check_fit(tmp_path, parameters)
    for tensor, slot in parameters.slots.items():
        stored = parameters.stored[tensor]
        is_packed = stored.dtype in ("F8_E4M3", "I8", "U8", "I32") and not slot.holds_indices
        stays_packed = is_packed and not any(name in tensor for name in WIDENED)
        is_another_ranks = tp > 1 and tensor.endswith("o_proj.bias")  # only the first adds it
        expected = set() if is_another_ranks else {stays_packed}
        assert {not isinstance(part.target, torch.Tensor) for part in slot.parts} == expected, tensor
        if tp == 1 and "shared_expert_gate" not in tensor:  # its copies align the router's rows
            assert sum(math.prod(p.target.shape) for p in slot.parts) == math.prod(slot.shape), tensor


@pytest.mark.parametrize("name", PUBLISHED)
def test_under_a_tenth_of_the_kv_pool_is_padding(tmp_path, name):
    config = read_config(PUBLISHED[name].write_config(tmp_path))
    pages, states = (torch.bfloat16, torch.float8_e4m3fn), (torch.float32, torch.bfloat16)
    for tp, page_size, *dtypes in itertools.product((1, 2, 4, 8), (1, 16, 64, 128), pages, states):
        types = CacheTypes(torch.bfloat16, *dtypes)
        least = default_page_size(config, types) if config.compression else 1
        layout = cache_layout(config, ParallelRank(Topology(tp=tp)), types, max(least, page_size))
        assert padding(layout) < 0.1, (tp, page_size, dtypes)


@pytest.mark.parametrize("name", ["DeepSeek-V4-Flash", "DeepSeek-V4-Pro", "gemma-3-27b-it"])
@pytest.mark.parametrize("pp", [2, 4, 8])
def test_windows_make_no_stages_blocks_larger_than_the_fullest_page(tmp_path, name, pp):
    """All stages have the same number of blocks, so the largest block decides how many tokens fit."""
    config, types = read_config(PUBLISHED[name].write_config(tmp_path)), CacheTypes(*[torch.bfloat16] * 3)
    stages = [cache_layout(config, rank_info, types, 64) for rank_info in Topology(pp=pp).rank_infos]
    assert max(each.block_bytes for each in stages) < 1.1 * max(each.groups[0].entry_bytes(64) for each in stages)
