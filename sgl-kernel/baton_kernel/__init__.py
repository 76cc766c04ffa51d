"""Baton's kernels. Each folder holds one: `reference.py` defines it in torch, and `fused.py` does the same in Triton.
Any module that is named after a library runs the kernel on that. The CPU's kernels are in C++, together in `cpp`.

Tensors are contiguous in their last dimension. A layer's KV cache is a K view and a V view [blocks, kv_heads,
page_size, head_dim] of the KV pool, with equal strides. It has the dtype of the activations, or is float8_e4m3fn with
no scale. The `latent_*` kernels serve MLA, the `delta_*` and `causal_conv*` ones the gated delta net, and `project` is
a GEMM with a fused prologue and epilogue.
"""

from collections.abc import Callable
from dataclasses import dataclass, fields
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any, Literal

from torch import Tensor

from baton_kernel.fp8 import Fp8
from baton_kernel.packed import Packed
from baton_kernel.paged_field import PagedField, Places
from baton_kernel.prologue_epilogue import Activation, Prologue, RmsNorm
from baton_kernel.quantized import Quantized
from baton_kernel.rotate_heads.reference import HeadNorm, Rope
from baton_kernel.routing import Routing
from baton_kernel.sparse_attention.reference import KeySet
from baton_kernel.stream_weights.reference import HyperConnection
from baton_kernel.swap_in.reference import HotBuffer
from baton_kernel.tile import Tile

__all__ = ["KernelKind", "Kernels", "has_kernel", "kernel_module", "load_kernel", "load_kernels"]

KernelKind = Literal["torch", "triton", "cpp"]
_MODULE_OF_KIND = {"torch": "reference", "triton": "fused"}


@dataclass
class Kernels:
    """One implementation of every kernel. A field is named after its folder, whose reference documents it."""

    add_rms_norm: Callable[[Tensor, Tensor | None, Tensor, float], tuple[Tensor, Tensor]]
    rope_and_cache: Callable[
        [Tensor, Tensor, Tensor, Tensor | None, Tensor | None, float, Tensor, Tensor, Tensor], Tensor
    ]
    latent_rope_and_cache: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, float, bool, Tensor, Tensor], Tensor]
    silu_and_mul: Callable[[Tensor], Tensor]
    gelu_and_mul: Callable[[Tensor], Tensor]
    decode_attention: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float, int | None, Tensor | None], Tensor
    ]
    prefill_attention: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float, int | None, Tensor | None], Tensor
    ]
    latent_decode: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, float, Tensor | None], Tensor]
    latent_expand: Callable[[Tensor, Tensor, Tensor, Tensor, int], Tensor]
    latent_prefill: Callable[[Tensor, Tensor, Tensor, Tensor, int, float, Tensor, Tensor], None]
    rotate_heads: Callable[[Tensor, Places, Rope, HeadNorm | None, PagedField | None], Tensor]
    index_scores: Callable[[Tensor, Tensor, Places, PagedField], Tensor]
    top_k: Callable[[Tensor, Places, PagedField, int], Tensor]
    sparse_attention: Callable[[Tensor, Tensor | None, Places, float, Tensor | None, KeySet, KeySet | None], Tensor]
    swap_in: Callable[[KeySet, Places, HotBuffer], Tensor]
    compress: Callable[[Tensor, Tensor, Places, tuple[PagedField, ...]], Tensor]
    stream_weights: Callable[[Tensor, HyperConnection], Tensor]
    mix_streams: Callable[[Tensor, Tensor, Tensor | None, Tensor | None], Tensor]
    causal_conv: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    causal_conv_runs: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, bool], Tensor]
    delta_runs: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int, int, bool, Tensor | None],
        Tensor,
    ]
    delta_prefill: Callable[
        [Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, int, int, Tensor, int, Tensor | None],
        Tensor,
    ]
    gated_rms_norm: Callable[[Tensor, Tensor, Tensor, float], Tensor]
    route: Callable[[Tensor, Tensor | None, Routing, Tensor | None, Tensor | None], tuple[Tensor, Tensor]]
    run_experts: Callable[..., Tensor]
    run_masked_experts: Callable[..., Tensor]
    fp8_linear: Callable[[Tensor, Fp8, Tensor | None, Prologue, Tensor | None], Tensor]
    quantized_linear: Callable[[Tensor, Quantized, Tensor | None], Tensor]
    packed_linear: Callable[[Tensor, Packed, Tensor | None], Tensor]
    packed_embedding: Callable[[Tensor, Packed], Tensor]
    project: Callable[
        [Tensor, Tensor | None, RmsNorm | None, Tensor | Fp8, Tensor | None, Activation | None, Tile],
        tuple[Tensor, Tensor | None],
    ]
    quantize_tokens: Callable[[Tensor, int], Fp8]
    penalize: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
    softmax_statistics: Callable[[Tensor, Tensor, Tensor], Tensor]
    sample: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, bool], Tensor]
    copy_pieces: Callable[[Tensor, Tensor, Tensor, int], None]


def _module_name(name: str, kind: str) -> str:
    return f"{__name__}.cpp.kernels" if kind == "cpp" else f"{__name__}.{name}.{_MODULE_OF_KIND.get(kind, kind)}"


def kernel_module(name: str, kind: str) -> ModuleType:
    """Imports only one implementation, a `KernelKind` or a vendor's, so that a host without Triton can run torch's."""
    return import_module(_module_name(name, kind))


def has_kernel(name: str, kind: KernelKind) -> bool:
    """Whether a kernel has been written in this way. It may still fail to load."""
    return hasattr(kernel_module(name, kind), name) if kind == "cpp" else bool(find_spec(_module_name(name, kind)))


def load_kernel(name: str, kind: str) -> Callable[..., Any]:
    kernel: Callable[..., Any] = getattr(kernel_module(name, kind), name)
    return kernel


def load_kernels(kind: KernelKind) -> Kernels:
    """The kernels of one kind, and the references of those that it lacks."""
    names = (field.name for field in fields(Kernels))
    return Kernels(**{name: load_kernel(name, kind if has_kernel(name, kind) else "torch") for name in names})
