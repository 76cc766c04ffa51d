"""A device that refuses a tile gets a smaller one, and every smaller one gives the right values."""

from types import SimpleNamespace

import pytest
import torch

from baton_kernel.limits import limits_of
from support.gpus import GPUS, pretending
from support.stages import require
from unit.kernels import test_fused_attention as attention
from unit.kernels import test_fused_delta as delta
from unit.kernels import test_fused_fp8 as fp8
from unit.kernels import test_fused_moe as moe
from unit.kernels import test_fused_sparse as sparse
from unit.kernels import test_latent_expand as expand
from unit.kernels.cases import REFERENCE, Target, paged_sequences
from unit.kernels.delta_cases import ODD


def out_of_resources():
    return require("triton.runtime.errors").OutOfResources(2, 1, "shared memory")


class Recorder:
    """A kernel for a device with room for this many bytes."""

    def __init__(self, room):
        self.room, self.tried = room, []

    def __getitem__(self, grid):
        def launch(x, ROWS, STAGES):
            self.tried.append((grid, ROWS, STAGES))
            if ROWS * STAGES * x.itemsize > self.room:
                raise out_of_resources()

        return launch


def fitted_recorder(room):
    steps = {"STAGES": 3}, {"STAGES": 2}, {"ROWS": 16}
    kernel = require("baton_kernel.fitting").fitted(*steps)(Recorder(room))

    def launch(dtype=torch.uint8):
        kernel.kernel.tried.clear()
        kernel[lambda tile: (256 // tile["ROWS"],)](torch.empty(1, dtype=dtype), ROWS=64, STAGES=3)
        return kernel.kernel.tried

    return launch


def test_steps_add_up_and_a_refusal_is_remembered():
    launch = fitted_recorder(room=100)
    assert launch() == [((4,), 64, 3), ((4,), 64, 2), ((16,), 16, 2)]
    assert launch() == [((16,), 16, 2)]


def test_a_refusal_says_nothing_of_other_types_or_devices():
    launch = fitted_recorder(room=200)
    assert len(launch(torch.float16)) == 3
    assert launch() == [((4,), 64, 3)]
    with pretending("sm_89"):
        assert len(launch(torch.float16)) == 3


def test_if_nothing_fits_the_last_refusal_is_raised():
    with pytest.raises(type(out_of_resources())):
        fitted_recorder(room=31)()


class Refusing:
    """Refuses the first tiles of every launch."""

    def __init__(self, kernel, refusals):
        self._kernel, self._refusals, self.calls = kernel, refusals, 0

    def __getitem__(self, grid):
        self.calls += 1
        if self.calls % (self._refusals + 1):
            raise out_of_resources()
        return self._kernel[grid]


def latent_decode(fused, target):
    cache, _, *pages = paged_sequences(target, [70, 3], 1, 16, 48)
    inputs = *target.randn(2, 40, 48).split([32, 16], dim=2), cache, *pages, 0.2
    target.assert_close(fused.latent_decode(*inputs), REFERENCE.latent_decode(*inputs))


def latent_prefill(fused, target):
    q, expanded, k_rope = target.randn(70, 1, 32), target.randn(70, 1, 32), target.randn(70, 16)
    pieces = target.indices([0, 0, 70, 0, 70, 0, 0]).view(7, 1)
    outputs = [(target.randn(70, 1, 16), torch.empty(70, 1, device=target.device)) for _ in range(2)]
    for kernels, results in zip((fused, REFERENCE), outputs, strict=True):
        kernels.latent_prefill(q, expanded, k_rope, pieces, 70, 0.2, *results)
    target.assert_close(*outputs)


CHECKS = {
    "prefill_attention.fused._attend_tile": lambda *on: attention.check_prefill(*on, [(30, 40), (0, 3)], 2, 1, 6, 16),
    "decode_attention.fused._attend_split": lambda *on: attention.check_decode(*on, [1, 139], 2, 1, 6, 16),
    "latent_decode.fused._attend_latents": latent_decode,
    "latent_expand.fused._expand_latents": lambda *on: expand.test_latent_expand(*on, False, False),
    "latent_prefill.fused._attend_chunk": latent_prefill,
    "index_scores.fused._index_scores": lambda fused, on: sparse.test_index_scores(on, fused, 1, None, None),
    "sparse_attention.fused._attend_sparsely": lambda fused, on: (
        sparse.test_attention_over_a_window_and_compressed_keys(on, fused, 4, 5)
    ),
    "delta_prefill.fused.scan_chunks": lambda _, on: delta.test_delta_prefill(on, (ODD, ODD), [70]),
    "dense_gemm._dense_gemm": lambda _, on: fp8.test_fp8_linear(on, *[(3, 70, 150)] * 2, (128, 128), True),
    "grouped_gemm._grouped_gemm": lambda _, on: moe.test_run_experts(on, *[(150, 2, 2, 40, 136)] * 2, None),
}


@pytest.mark.parametrize(
    "target",  # in fp32 the first tiles are small already
    [
        pytest.param(Target("cpu", torch.float16), id="interpreted-fp16", marks=pytest.mark.stage("integration")),
        pytest.param(Target("cuda", torch.bfloat16), id="gpu-bf16", marks=pytest.mark.stage("1-gpu")),
    ],
    indirect=True,
)
@pytest.mark.parametrize("name", CHECKS)
def test_every_smaller_tile_gives_the_right_values(fused, target, monkeypatch, name):
    module, _, attribute = name.rpartition(".")
    fitted = getattr(require(f"baton_kernel.{module}"), attribute)
    kernel = fitted.kernel
    for refusals in range(1, 10):
        monkeypatch.setattr(fitted, "kernel", Refusing(kernel, refusals))
        monkeypatch.setattr(fitted, "_accepted", {})
        try:
            CHECKS[name](fused, target)
        except type(out_of_resources()):
            break
    assert 1 < refusals < 9


@pytest.mark.parametrize(
    ("hip", "reported", "target"),
    [
        (None, {"major": 8, "minor": 0, "shared_memory_per_block_optin": 166_912}, "sm_80"),
        (None, {"major": 12, "minor": 0, "shared_memory_per_block_optin": 101_376}, "sm_120"),
        ("7.0", {"major": 9, "minor": 4, "gcnArchName": "gfx942:sramecc+:xnack-"}, "gfx942"),
    ],
)
def test_limits_come_from_what_torch_reports(monkeypatch, hip, reported, target):
    properties = SimpleNamespace(multi_processor_count=GPUS[target].sm_count, **reported)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    monkeypatch.setattr(torch.version, "hip", hip)
    assert limits_of.__wrapped__(torch.device("cuda", 0)) == GPUS[target]
