"""The operations that a model calls through `Kernels`, and how a call of each is compared with the reference's."""

import inspect
import os
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from baton.selection.compare import MANY_ROUNDINGS, ONE_ROUNDING, KernelCall, Work, tensors_of, tolerance_for
from baton.selection.selector import Implementation, Operation, Selector
from baton.utils.errors import StartupError
from baton_kernel import KernelKind, Kernels, has_kernel, kernel_module, load_kernel
from baton_kernel.cpp.kernels import pack
from baton_kernel.cpp.library import library
from baton_kernel.fp8 import Fp8
from baton_kernel.packed import Packed
from baton_kernel.paged_field import PagedField
from baton_kernel.quantized import Quantized
from baton_kernel.swap_in.reference import HotBuffer

Kernel = Callable[..., Any]
Arguments = Mapping[str, Any]  # by the reference's names

SKIP_VARIABLE = "BATON_SKIP_LIBRARIES"
# A call reads only a little of each of these arguments, so their size does not count as its work.
_LOOKED_UP = (
    *("cos_sin", "rope", "k_cache", "v_cache", "cache", "pool", "table", "history", "source", "destination"),
    *("gate_up", "down", "target", "keys", "more_keys", "fields", "scores", "buffer"),
)


def size_bytes(value: Any) -> int:
    parts = tuple(vars(value).values()) if isinstance(value, Fp8 | Quantized | Packed) else value
    return sum(tensor.nbytes for tensor in tensors_of(parts))


def _weights_by_expert(arguments: Arguments, result: tuple[Tensor, Tensor]) -> Sequence[Tensor]:
    """Scatters the routing weights by expert, since the order of a token's choices is free. A row of NaN has none."""
    (ids, weights), (tokens, experts) = result, arguments["logits"].shape
    weights = weights.where(arguments["logits"].isfinite().all(1, keepdim=True), 0)
    return [weights.new_zeros((tokens, experts + 1)).scatter_add_(1, ids.clamp(0, experts), weights)]


def _counted_rows(arguments: Arguments, result: Tensor) -> Sequence[Tensor]:
    return [result[torch.arange(result.shape[1], device=result.device) < arguments["counts"][:, None]]]


def _penalties(arguments: Arguments, result: Tensor) -> Sequence[Tensor]:
    """The changes alone, since a few logits weigh nothing among a whole vocabulary."""
    return [result - arguments["logits"]]


def _dequantized(arguments: Arguments, result: Fp8) -> Sequence[Tensor]:
    return [result.dequantize(torch.float32)]


def _seen_scores(arguments: Arguments, result: Tensor) -> Sequence[Tensor]:
    firsts, stops = arguments["keys"].visible(arguments["places"])
    numbers = torch.arange(int(stops.max()), device=result.device)
    return [result[:, : len(numbers)].where((numbers >= firsts[:, None]) & (numbers < stops[:, None]), 0)]


def _keys_work(keys: PagedField, count: Tensor, q: Tensor, products: int) -> Work:
    return Work(int(count) * keys.cache[0, 0].nbytes, int(count) * 2 * products * q.shape[1] * keys.cache.shape[2])


def _index_work(arguments: Arguments) -> Work:
    firsts, stops = arguments["keys"].visible(arguments["places"])
    return _keys_work(arguments["keys"], (stops - firsts).sum(), arguments["q"], products=1)


def _sparse_work(arguments: Arguments) -> Work:
    sets = [arguments[name] for name in ("keys", "more_keys") if arguments[name] is not None]
    count = torch.stack([(keys.numbers(arguments["places"]) >= 0).sum() for keys in sets]).sum()
    return _keys_work(sets[0].field, count, arguments["q"], products=2)


def _gemm_work(arguments: Arguments) -> Work:
    return Work(0, 2 * len(arguments["x"]) * arguments["weight"].shape.numel())


def _is_fp4_gemm(arguments: Arguments) -> bool:
    return bool(kernel_module("quantized_linear", "cublas").takes(arguments["x"], arguments["weight"]))


def _experts_work(arguments: Arguments) -> Work:
    counts = arguments["counts"] if "counts" in arguments else arguments["ids"][arguments["ids"] >= 0].bincount()
    matrices = arguments["gate_up"][0], arguments["down"][0]
    elements = sum(matrix.shape.numel() for matrix in matrices)
    return Work(int(counts.count_nonzero()) * sum(map(size_bytes, matrices)), 2 * int(counts.sum()) * elements)


def _delta_work(arguments: Arguments) -> Work:
    state = (arguments["qkv"].shape[1] - 2 * arguments["key_heads"] * arguments["key_dim"]) * arguments["key_dim"]
    return Work(2 * len(arguments["rows"]) * state * arguments["pool"].itemsize, 6 * len(arguments["qkv"]) * state)


def _copy_work(arguments: Arguments) -> Work:
    return Work(2 * int(arguments["copies"][:, 2].sum()))


@dataclass(frozen=True)
class _Contract:
    """The rules for checking one kernel: what it writes, how close it must come, and how much work it does."""

    written: tuple[str, ...] = ()
    roundings: int = ONE_ROUNDING
    comparable: Callable[[Arguments, Any], Sequence[Tensor]] = lambda arguments, result: tensors_of(result)
    tied_share: float = 0.0
    more_work: Callable[[Arguments], Work] = lambda arguments: Work(0)  # than moving its arguments and its result
    reference_breaks_graphs: bool = False
    # A module in the kernel's folder that runs it on a vendor's library, with `suits(device)` to say where that can.
    vendor: str | None = None
    vendor_quantizes: Callable[[Arguments], bool] = lambda arguments: False  # the tokens, unlike the reference


_EXPERTS = _Contract((), MANY_ROUNDINGS, more_work=_experts_work, reference_breaks_graphs=True, vendor="deep_gemm")
# The attention kernels are checked as attention back ends, and the fused GEMMs as kernel variants in `gemm.py`.
CONTRACTS = {
    "add_rms_norm": _Contract(("residual",)),
    "rope_and_cache": _Contract(("k_cache", "v_cache"), reference_breaks_graphs=True),
    "latent_rope_and_cache": _Contract(("q", "cache"), reference_breaks_graphs=True),
    "silu_and_mul": _Contract(),
    "gelu_and_mul": _Contract(),
    "rotate_heads": _Contract(("target",), reference_breaks_graphs=True),
    "index_scores": _Contract((), MANY_ROUNDINGS, _seen_scores, more_work=_index_work, reference_breaks_graphs=True),
    "top_k": _Contract(reference_breaks_graphs=True),
    "sparse_attention": _Contract(
        (), MANY_ROUNDINGS, more_work=_sparse_work, reference_breaks_graphs=True, vendor="flash_mla"
    ),
    "swap_in": _Contract(("buffer",), reference_breaks_graphs=True),
    "compress": _Contract(("fields",), reference_breaks_graphs=True),
    "stream_weights": _Contract(),
    "mix_streams": _Contract(),
    "causal_conv": _Contract(("pool",)),
    "causal_conv_runs": _Contract(("pool",), reference_breaks_graphs=True),
    "delta_runs": _Contract(("pool",), more_work=_delta_work, reference_breaks_graphs=True),
    "delta_prefill": _Contract(("pool",), MANY_ROUNDINGS, more_work=_delta_work, vendor="flashinfer"),
    "gated_rms_norm": _Contract(),
    "route": _Contract(comparable=_weights_by_expert, tied_share=0.1),
    "run_experts": _EXPERTS,
    "run_masked_experts": replace(_EXPERTS, comparable=_counted_rows),
    "fp8_linear": _Contract(("residual",), more_work=_gemm_work, vendor="cublas"),
    "quantized_linear": _Contract(
        more_work=_gemm_work, reference_breaks_graphs=True, vendor="cublas", vendor_quantizes=_is_fp4_gemm
    ),
    "packed_linear": _Contract(more_work=_gemm_work),
    "packed_embedding": _Contract(),
    "quantize_tokens": _Contract(comparable=_dequantized),
    "penalize": _Contract(comparable=_penalties, reference_breaks_graphs=True),
    "softmax_statistics": _Contract(comparable=lambda arguments, result: [result[:, :2], result[:, 2:]]),
    "sample": _Contract(reference_breaks_graphs=True),
    "copy_pieces": _Contract(("destination",), more_work=_copy_work),
}


class KernelOperations:
    """The operations of a model's `Kernels`. It fills in that table, which the layers read at every call."""

    def __init__(
        self,
        selector: Selector,
        kernels: Kernels,
        dtype: torch.dtype,
        shapes: str,
        own_kind: KernelKind,
        unwanted: Collection[str] = (),
    ) -> None:
        """`own_kind` is that of Baton's own kernels here. `unwanted` are the libraries that this model cannot use."""
        unwanted = {*unwanted, *_skipped_libraries()}
        self._selector = selector
        self._kernels = kernels
        self._dtype = dtype
        self.own_kind = own_kind
        device = selector.platform.device
        self.operations = [_operation(name, shapes, _kinds(name, own_kind, device, unwanted)) for name in CONTRACTS]

    def put_on_trial(self) -> None:
        for operation in self.operations:
            parameters = inspect.signature(operation.reference.loaded)
            setattr(self._kernels, operation.name, partial(self._run, operation, parameters))

    def settle(self) -> None:
        """Installs the selected kernels. An operation that the trial has not met keeps the reference."""
        for operation in self.operations:
            chosen = self._selector.first(operation) if self._selector.uses(operation) else operation.reference
            setattr(self._kernels, operation.name, chosen.loaded)

    def _run(self, operation: Operation[Kernel], parameters: inspect.Signature, *values: Any) -> Any:
        def call() -> KernelCall[Kernel]:
            (bound := parameters.bind(*values)).apply_defaults()
            return _call(CONTRACTS[operation.name], bound.arguments, self._dtype, self._selector.first(operation).name)

        return self._selector.run(operation, tuple(map(_outline, values)), call)


def _operation(name: str, shapes: str, kinds: Sequence[str]) -> Operation[Kernel]:
    reference = Implementation("torch", partial(load_kernel, name, "torch"), CONTRACTS[name].reference_breaks_graphs)
    faster = [Implementation(kind, partial(load_kernel, name, kind)) for kind in kinds]
    return Operation(name, [*faster, reference], shapes)


def _kinds(name: str, own_kind: KernelKind, device: torch.device, unwanted: Collection[str]) -> list[str]:
    """The implementations that go before the reference."""
    vendors = _vendors(name, device, unwanted) if own_kind == "triton" else []
    return [*vendors, own_kind] if own_kind != "torch" and has_kernel(name, own_kind) else []


def cpp_obstacle(dtype: torch.dtype) -> str | None:
    """Why a CPU cannot run the C++ kernels, or None if it can."""
    if dtype != torch.float32:
        return "needs --dtype float32"
    if "cpp" in _skipped_libraries():
        return f"is left out by {SKIP_VARIABLE}"
    try:
        panel_rows = library().panel_rows
    except OSError as error:
        return f"does not load ({error})"
    # A GEMM and its reference read the same packed weights, so their comparison would not show wrong packing.
    for stored in (torch.bfloat16, torch.float16, torch.float32):
        plain = torch.arange(7.0 * (panel_rows + 1), device="cpu").view(-1, 7).to(stored)
        pack(weight := Packed(plain.clone(), panel_rows))
        if not torch.equal(weight.dequantize(stored), plain):
            return f"packs {stored} wrongly, which you should report"
    return None


def _skipped_libraries() -> set[str]:
    named = set(os.environ.get(SKIP_VARIABLE, "").replace(",", " ").split())
    known = sorted({"cpp"} | {contract.vendor for contract in CONTRACTS.values() if contract.vendor})
    if unknown := named.difference(known):
        raise StartupError(f"{SKIP_VARIABLE} has {min(unknown)!r}; the libraries are {', '.join(known)}.")
    return named


def _vendors(name: str, device: torch.device, unwanted: Collection[str]) -> list[str]:
    """The vendor's library, if it is installed and suits the device. Its absence is no fallback."""
    vendor = CONTRACTS[name].vendor
    with suppress(ImportError):  # of Triton, which Baton's own kernel goes on to report
        if vendor is not None and vendor not in unwanted and kernel_module(name, vendor).suits(device):
            return [vendor]
    return []


def _call(contract: _Contract, arguments: Arguments, dtype: torch.dtype, kind: str) -> KernelCall[Kernel]:
    def work(result: Any) -> Work:
        more, read = contract.more_work(arguments), (v for name, v in arguments.items() if name not in _LOOKED_UP)
        return Work(more.size_bytes + sum(map(size_bytes, read)) + size_bytes(result), more.operations)

    may_quantize = any(isinstance(value, Fp8) for value in arguments.values())
    may_quantize |= kind == contract.vendor and contract.vendor_quantizes(arguments)
    return KernelCall(
        lambda kernel: kernel(*arguments.values()),
        tolerance_for(dtype, contract.roundings, may_quantize),
        work,
        [tensor for name in contract.written for tensor in _written(arguments[name])],
        partial(contract.comparable, arguments),
        contract.tied_share,
    )


def _written(value: Any) -> list[Tensor]:
    if isinstance(value, PagedField):
        return [value.cache]
    if isinstance(value, HotBuffer):
        return list(value)
    if isinstance(value, tuple):
        return [field.cache for field in value]
    return [] if value is None else [value]


def _outline(value: Any) -> Hashable:
    """A key that is equal for the calls of like layers in one step, of which only the first is checked."""
    if isinstance(value, tuple):
        return tuple(map(_outline, value))
    if isinstance(value, Quantized):
        parts = ((name, part.dtype, *part.shape) for name, part in value.tensors.items())
        return value.code, value.group_size, value.takes_fp4_tokens, *parts
    if isinstance(value, Packed):
        return value.values.dtype, *value.shape
    return (isinstance(value, Fp8), *value.shape) if isinstance(value, Tensor | Fp8) else repr(value)
