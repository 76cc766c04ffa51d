"""The attention kernels of the standard models, as they are compiled and launched for an H100."""

from math import prod

import pytest
import torch

from support.gpus import GPUS, pretending
from support.stages import require
from unit.kernels.compiling import compile_with

pytestmark = [pytest.mark.stage("integration"), pytest.mark.timeout(600)]

WAIT, ADMIT = "griddepcontrol.wait", "griddepcontrol.launch_dependents"
H100 = GPUS["sm_90"]


@pytest.fixture(scope="module")
def compiled():
    """Each kernel, by its model and its name."""
    models = compile_with("compile_attention")
    kernels = {(model, kernel["name"]): kernel for model, launched in models.items() for kernel in launched}
    assert len(kernels) == sum(map(len, models.values())), "a tile was refused"
    return kernels


@pytest.fixture(scope="module")
def loops(compiled):
    attending = {key: kernel["loops"] for key, kernel in compiled.items() if key[1].startswith("_attend")}
    assert all(attending.values())
    return [(key, loop) for key, found in attending.items() for loop in found]


def test_no_hot_loop_spills(loops):
    assert not [key for key, loop in loops if loop["spills"]]


def test_loads_run_a_whole_tile_ahead_of_the_products(loops):
    assert not [key for key, loop in loops if loop["lead_tiles"] < 1 or loop["blocking_loads"]]


def test_the_assembler_does_not_serialise_the_products(loops):
    assert not [key for key, loop in loops if loop["product_waits"] > 3]


def test_the_next_latents_have_a_buffer_of_their_own(compiled):
    """Their copies start before the products, so with one buffer they would overwrite the tile in use."""
    queries_bytes = tile_bytes = 64 * 576 * 2
    for model, next_bytes in (("DeepSeek at DP 8", tile_bytes), ("DeepSeek at DP 8, FP8 cache", tile_bytes // 2)):
        assert compiled[model, "_attend_latents"]["shared_bytes"] >= queries_bytes + tile_bytes + next_bytes


@pytest.mark.parametrize(
    ("model", "name", "times_the_keys"),
    [("Llama-3.1-8B", "_attend_split", 2), ("DeepSeek at TP 8", "_attend_latents", 1)],
)
def test_an_fp8_cache_costs_decode_few_instructions_and_no_room(compiled, model, name, times_the_keys):
    kernels = compiled[model, name], compiled[model + ", FP8 cache", name]
    (plain,), (fp8,) = (kernel["loops"] for kernel in kernels)
    assert fp8["instructions"] < 1.25 * times_the_keys * plain["instructions"] and not fp8["byte_loads"]
    assert all(2 * (kernel["shared_bytes"] + 1024) <= H100.shared_memory_bytes for kernel in kernels)


def test_every_kernel_starts_early_and_waits_before_all_else(compiled):
    for (_, name), kernel in compiled.items():
        signals = [WAIT] if name == "_latent_rope_and_cache" else [WAIT, ADMIT]
        # test_compile_project.py says what flash-decoding may read sooner.
        assert kernel["starts_early"] and (kernel["order"][0] == WAIT or name == "_attend_split"), name
        assert [step for step in kernel["order"] if step in (WAIT, ADMIT)] == signals, name
        assert not [step for step in kernel["order"] if ".nc" in step], name


class Launches(list):
    """Stands in for a kernel, and notes each grid."""

    def __getitem__(self, grid):
        self.append(grid)
        return lambda *args, **options: None


@pytest.mark.parametrize(
    ("batch", "kv_heads", "wave", "merge_programs"),
    [(1, 1, 264, 4 * 16), (1, 8, 33, 32 * 16), (16, 1, 264, 16 * 2), (256, 8, 33, 256 * 16)],
)
def test_splits_fill_one_wave_and_only_few_streams_merge_in_slices(monkeypatch, batch, kv_heads, wave, merge_programs):
    module, attends, merges = require("baton_kernel.decode_attention.fused"), Launches(), Launches()
    monkeypatch.setattr(module, "_attend_split", attends)
    monkeypatch.setattr("baton_kernel.flash_decoding._merge_splits", merges)
    with torch.device("meta"), pretending("sm_90"):
        q, cache = torch.empty(batch, 4 * kv_heads, 256).half(), torch.empty(9, kv_heads, 16, 256).half()
        module.decode_attention(q, cache, cache, torch.empty(batch, 8192), None, None, 0.1)
    assert attends == [(kv_heads, wave + batch)]
    assert list(map(prod, merges)) == [merge_programs]
