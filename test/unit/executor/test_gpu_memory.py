"""How published models fill a GPU, worked out from their shapes and a stand-in for its free memory."""

from types import SimpleNamespace

import pytest
import torch

from baton.config.server_args import ServerArgs
from baton.executor.build import _divide_memory
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.mixers import CacheTypes, cache_layout
from baton.parallel.groups import GroupCoordinator, Mesh
from baton.parallel.topology import ParallelRank
from baton.utils.errors import StartupError
from support.published import PUBLISHED

GIB = 2**30
H100, H200 = 79 * GIB, 139 * GIB
WIDE = {"tp_size": 16, "attn_dp_size": 16, "ep_size": 16, "speculative_algorithm": "nextn"}


@pytest.fixture
def cache_bytes(tmp_path, monkeypatch):
    def size(total_bytes, weight_bytes, cap=None, **flags):
        monkeypatch.setattr("torch.cuda.mem_get_info", lambda device: (total_bytes - weight_bytes, total_bytes))
        monkeypatch.setattr("torch.cuda.memory_reserved", lambda device: weight_bytes)
        args, config = (
            ServerArgs(model_path="any", **flags),
            read_config(PUBLISHED["DeepSeek-V3.1"].write_config(tmp_path)),
        )
        rank_info, parameters = (
            ParallelRank(args.topology),
            SimpleNamespace(device=torch.device("cuda"), dtype=torch.bfloat16),
        )
        layout = cache_layout(config, rank_info, CacheTypes(torch.bfloat16, torch.bfloat16, torch.float32), 64)
        context = BuildContext(config, parameters, None, config.context_length, rank_info=rank_info)
        context.dispatcher.max_graph_tokens = cap
        limits, _ = _divide_memory(args, context, layout, Mesh(rank_info, GroupCoordinator()))
        return limits.capacity_blocks * layout.block_bytes

    return size


def test_the_cache_gets_what_the_fraction_leaves_after_the_weights(cache_bytes):
    assert cache_bytes(H200, 60 * GIB, **WIDE, mem_fraction_static=0.75) == pytest.approx(44.25 * GIB, rel=1e-3)


def test_an_attention_group_keeps_room_only_for_its_own_requests(cache_bytes):
    """Room for all 1,024 on every rank would be 33 GiB."""
    flags = {"max_running_requests": 1024, "cuda_graph_max_prefill_tokens": 0}
    assert 10 * GIB < cache_bytes(H100, 60 * GIB, **WIDE, **flags) < 12 * GIB


def test_it_keeps_room_for_the_activations_of_piecewise_graphs(cache_bytes):
    def taken_bytes(**flags):
        flags |= {"tp_size": 8, "mem_fraction_static": 1}
        return cache_bytes(H200, 40 * GIB, **flags, disable_cuda_graph=True) - cache_bytes(H200, 40 * GIB, **flags)

    experts_bytes = 8192 * 8 * (2048 + 7168) * 2
    assert experts_bytes < taken_bytes() < 4 * GIB
    assert 0 < taken_bytes(disaggregation_mode="decode") < GIB


@pytest.mark.parametrize("weight_gib", [110, 120, 126])
def test_piecewise_graphs_take_nearly_a_twentieth_of_the_cache_unless_told_to(cache_bytes, weight_gib):
    flags = {"tp_size": 8, "mem_fraction_static": 1}
    without, default, told = (
        cache_bytes(H200, weight_gib * GIB, **flags, cuda_graph_max_prefill_tokens=tokens) for tokens in (0, None, 8192)
    )
    assert told < 0.95 * without < default < 0.96 * without


def test_it_keeps_room_for_the_buffers_of_deepeps_low_latency_mode(cache_bytes):
    flags = WIDE | {"mem_fraction_static": 1, "cuda_graph_max_prefill_tokens": 0, "chunked_prefill_size": 65_536}
    without, deepep = (cache_bytes(H200, 60 * GIB, 496, **flags, moe_a2a_backend=name) for name in ("none", "deepep"))
    # FP8 tokens, the first GEMM's gates and ups, their FP8 activation, and the second GEMM's output.
    at_once = 256 * 496 * (7168 + 2 * 2 * 2048 + 2048 + 2 * 7168)
    assert at_once < without - deepep < 1.25 * at_once


def test_it_keeps_room_for_the_tokens_that_other_groups_send_to_its_experts(cache_bytes):
    small, large = (
        cache_bytes(H200, 60 * GIB, **WIDE, mem_fraction_static=1, chunked_prefill_size=size) for size in (1024, 66_560)
    )
    assert small - large > 65_536 * 8 * (2048 + 7168) * 2


def test_steps_that_cannot_fit_name_the_flags_that_size_them(cache_bytes):
    with pytest.raises(StartupError, match=r"Steps may need .* leave 19\.0; lower --chunked-prefill-size"):
        cache_bytes(H100, 60 * GIB, **WIDE, chunked_prefill_size=131_072)
