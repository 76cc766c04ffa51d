"""What the interpreter cannot tell: that the kernels compile for an H100, and into the code they were written for."""

import pytest

from support.stages import QUICK_INTEGRATION
from unit.kernels.compiling import kernels_in_source

pytestmark = QUICK_INTEGRATION

H100_SHARED_BYTES = 227 * 1024
slow = pytest.mark.stage("integration")


@pytest.fixture
def compiled(usual):
    return usual["dense"][0]


def instructions(launches, name):
    return next(set(kernel["instructions"]) for kernel in launches if kernel["name"] == name)


def test_every_kernel_is_compiled(usual):
    assert {kernel["name"] for batches in usual.values() for kernel in batches[0]} == kernels_in_source()


def test_shared_memory_fits(usual):
    assert max(kernel["shared_bytes"] for batches in usual.values() for kernel in batches[0]) <= H100_SHARED_BYTES


@slow
def test_shared_memory_fits_with_other_shapes(varied):
    kernels = varied["unusual"] + varied["wide"] + varied["firsts"][0] + varied["bf16_state"] + varied["fp32_delta"]
    assert max(kernel["shared_bytes"] for kernel in kernels) <= H100_SHARED_BYTES


def test_an_sm_holds_two_programs_of_latent_decode_at_16_heads(compiled):
    (kernel,) = (kernel for kernel in compiled if kernel["name"] == "_attend_latents")
    assert 2 * (kernel["shared_bytes"] + 1024) <= H100_SHARED_BYTES


def test_batch_size_and_index_alignment_compile_nothing_new(usual):
    for name, (first, *others) in usual.items():
        assert all(launches and all(kernel in first for kernel in launches) for launches in others), name


@slow
@pytest.mark.parametrize("calls", ["firsts", "sparse"])
def test_the_alignment_of_first_positions_compiles_nothing_new(varied, calls):
    first, *others = varied[calls]
    assert all(launches and all(kernel in first for kernel in launches) for launches in others)


@pytest.mark.parametrize(
    "name", ["_add_rms_norm", "_activate_and_mul", "_rope_and_cache", "_latent_rope_and_cache", "_copy_pieces"]
)
def test_memory_moves_16_bytes_at_a_time(compiled, name):
    assert {"ld.global.v4.b32", "st.global.v4.b32"} <= instructions(compiled, name)


def test_the_copy_keeps_a_path_for_unaligned_bytes(compiled):
    assert {"ld.global.b8", "st.global.b8"} <= instructions(compiled, "_copy_pieces")


@pytest.mark.parametrize(
    ("name", "mma"),
    [("_attend_split", "mma."), ("_attend_tile", "wgmma."), ("_attend_latents", "mma."), ("_attend_chunk", "wgmma.")],
)
def test_attention_prefetches_pages_and_uses_tensor_cores(compiled, name, mma):
    assert "cp.async.cg.shared.global" in instructions(compiled, name)
    assert any(instruction.startswith(mma) for instruction in instructions(compiled, name))


def assert_gathers_well(launches):
    assert not [kernel["name"] for kernel in launches if kernel["spilled_bytes"]]
    attentions = [kernel for kernel in launches if kernel["name"] == "_attend_sparsely"]
    assert attentions and max(kernel["shared_bytes"] for kernel in launches) <= H100_SHARED_BYTES
    for kernel in attentions:
        assert "cp.async.cg.shared.global" in kernel["instructions"]
        assert not {"ld.global.b8", "ld.global.b16"} & set(kernel["instructions"])


def test_sparse_layers_prefetch_their_keys_and_spill_nothing(usual):
    assert_gathers_well(launches := usual["sparse"][0])
    for name in ("_index_scores", "_attend_sparsely"):
        assert {"cp.async.cg.shared.global", "wgmma.fence.sync.aligned"} <= instructions(launches, name)
    for name in ("_rotate_heads", "_mix_streams", "_fetch_misses"):
        assert {"ld.global.v4.b32", "st.global.v4.b32"} <= instructions(launches, name)


@slow
def test_so_do_compressed_keys_and_fp8_latents(varied):
    assert_gathers_well(varied["sparse"][0])


@slow
def test_windows_first_positions_and_fp8_caches_are_prefetched_too(varied):
    for kernel in (kernel for kernel in varied["wide"] + varied["firsts"][0] if kernel["name"].startswith("_attend")):
        assert "cp.async.cg.shared.global" in kernel["instructions"], kernel["name"]
        assert not {"ld.global.b8", "ld.global.b16"} & set(kernel["instructions"]), kernel["name"]
        assert kernel["name"] == "_attend_split" or any(name.startswith("wgmma.") for name in kernel["instructions"])


@slow
@pytest.mark.parametrize("calls", ["unusual", "fp32_delta"])
def test_fp32_is_not_rounded_to_tf32(varied, calls):
    assert not [name for kernel in varied[calls] for name in kernel["instructions"] if "tf32" in name]
