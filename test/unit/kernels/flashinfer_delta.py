"""Runs the adapter of FlashInfer's delta rule through the library's own Python code, on the CPU.

Only the four compiled kernels are replaced. This needs a Python that has FlashInfer, so `test_delta_flashinfer.py`
names this file to a pytest of its own.
"""

import sys
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from support.gpus import pretending
from unit.kernels import test_delta_flashinfer as checks
from unit.kernels.cases import Target
from unit.kernels.delta_cases import DeltaCase

TILE = 64
TARGET = Target("cpu", torch.float16)


class CompiledKernels:
    """Stands in for the kernels, whose workspaces only they read. So the last one can do all the arithmetic."""

    def __init__(self):
        self.calls = 0

    def get(self, kernel, options):
        steps = {"CPDeltaRuleTPrecomputeSm90": self._precompute, "CPDeltaRulePrefillSm90": self._prefill}
        step = steps.get(type(kernel).__name__, lambda *arguments: None)

        def compiled(*arguments):
            for tensor in (each for each in arguments if isinstance(each, torch.Tensor)):
                assert tensor.data_ptr() % (8 if tensor.dtype == torch.int64 else 16) == 0, "it assumes this alignment"
            step(*arguments)

        return compiled

    def _precompute(self, k, beta, *others):
        self._beta = beta

    def _prefill(self, q, k, v, t, out, alpha, final, fixed, initial, tensormaps, starts, scale, *sizes):
        self.calls += 1
        assert final.data_ptr() != initial.data_ptr(), "one program reads a state while another writes it"
        q, k, v, out = q.permute(0, 2, 1), k.permute(1, 2, 0), v.permute(1, 2, 0), out.permute(1, 2, 0)
        _, heads, dim = v.shape
        q, k = (x.float().repeat_interleave(heads // x.shape[1], dim=1) for x in (q, k))
        alpha, beta = alpha.view(-1, heads, 1, 1) + 1e-10, self._beta.view(-1, heads, 1)
        initial, final = initial.view(-1, heads, dim, dim), final.view(-1, heads, dim, dim)  # values before keys
        final.fill_(torch.nan)
        for sequence, (start, stop) in enumerate(zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)):
            state, excess = initial[sequence], slice(stop, stop + (start - stop) % TILE)
            for token in range(start, stop):
                state = alpha[token] * state
                correction = beta[token] * (v[token] - torch.einsum("hvk,hk->hv", state, k[token]))
                state = state + correction[:, :, None] * k[token][:, None, :]
                out[token] = scale * torch.einsum("hvk,hk->hv", state, q[token])
                final[sequence] = state + 0 * (k[excess] + v[excess]).sum()  # its last tile is loaded whole


@pytest.fixture(scope="module")
def library():
    h100 = SimpleNamespace(name="NVIDIA H100", major=9, minor=0, multi_processor_count=132)
    with (
        patch("torch.cuda.get_device_properties", lambda device=None: h100),
        patch("torch.cuda.current_stream", lambda device=None: SimpleNamespace(cuda_stream=0)),
    ):
        front = import_module("flashinfer.gdn_prefill")
        hopper = sys.modules[front.cp_delta_rule_dsl_sm90.__module__]
        with (
            patch.object(front, "get_compute_capability", lambda device: (9, 0)),
            patch.object(hopper, "get_compute_capability", lambda device: (9, 0)),
        ):
            yield hopper


@pytest.fixture
def compiled(library, monkeypatch):
    monkeypatch.setattr(library, "get_cached_compile", (kernels := CompiledKernels()).get)
    monkeypatch.setattr("baton_kernel.delta_prefill.flashinfer._MIN_TOKENS", 8)
    with pretending("sm_90"):
        yield kernels


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter, on NaN
@pytest.mark.parametrize("check", checks.CHECKS)
def test_the_adapter(compiled, check):
    check(TARGET)
    assert compiled.calls


def test_the_kernels_compile_without_nvcc(library, monkeypatch):
    def aligned_as_on_a_gpu(name, size, device):
        memory = torch.empty(size + 128, dtype=torch.uint8)
        return memory[-memory.data_ptr() % 128 :][:size]

    def compile_only(*arguments, compile=library.cached_compile, **options):
        built.append(compile(*arguments, **options))
        return lambda *arguments: None

    built = []
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(library, "_get_cache_buf", aligned_as_on_a_gpu)
    monkeypatch.setattr(library, "cached_compile", compile_only)
    monkeypatch.setattr("baton_kernel.delta_prefill.flashinfer._MIN_TOKENS", 8)
    with pretending("sm_90"):
        DeltaCase(TARGET, checks.WIDE, [9]).run("flashinfer")
    assert len(built) == 4
