"""A Triton driver for a GPU that is not there. It compiles kernels and launches nothing.

The real wrappers are called on CPU or meta tensors, so what is compiled has the launch parameters and specialisations
of a real run. It needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from baton_kernel.limits import Limits

_TENSOR_MEMORY_COLUMNS = 512  # of sm_100
# Constants that only bound a loop, a mask or an index. Tiles are named otherwise.
_SIZES = {"OUTPUTS", "DEPTH", "WHOLE", "WIDTH", "HIDDEN", "VOCAB", "CHANNELS", "QKV_STRIDE", "BLOCK_ELEMENTS", "WINDOW"}
_COUNTS = {"Q_HEADS", "KV_HEADS", "KEY_HEADS", "VALUE_HEADS", "GROUP", "EXPERTS", "TOP_K", "CHUNKS"}

_run = triton.JITFunction.run


class AbsentGpu:
    """Triton's driver. Like a real one, it refuses a kernel that needs more than the device has."""

    def __init__(self, limits: Limits, merges_sizes: bool = False) -> None:
        """With `merges_sizes`, launches that differ only in their sizes share the kernel of the first."""
        self.limits = limits
        self.tried: list[Any] = []  # the compiled kernel of each launch, refused or not
        self.only = ".*"  # other kernels are passed over
        self._compiled: dict[Hashable, Any] | None = {} if merges_sizes else None

    @contextmanager
    def installed(self) -> Iterator[None]:
        triton.runtime.driver.set_active(self)
        with patch.object(triton.JITFunction, "run", lambda *args, **options: self.launch(*args, **options)):
            yield

    def get_current_device(self) -> str:
        return self.limits.target  # Triton keeps each device's kernels apart

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> Any:
        name = self.limits.target
        return GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)

    def launch(self, function: Any, *args: Any, grid: Any, warmup: bool, **options: Any) -> Any:
        """Returns the compiled kernel, or None if it is passed over."""
        if not re.fullmatch(self.only, function.__name__):
            return None
        compiled, key = ({}, None) if self._compiled is None else (self._compiled, _variant(function, args, options))
        if key not in compiled:
            compiled[key] = _run(function, *args, grid=grid, warmup=True, **options)
        self.tried.append(kernel := compiled[key])
        if refusal := self.refusal(kernel):
            raise refusal
        return kernel

    def refusal(self, kernel: Any) -> Any:
        if (needed := kernel.metadata.shared) > self.limits.shared_memory_bytes:
            return OutOfResources(needed, self.limits.shared_memory_bytes, f"shared memory for {kernel.name}")
        if (needed := getattr(kernel.metadata, "tmem_size", None) or 0) > _TENSOR_MEMORY_COLUMNS:
            return OutOfResources(needed, _TENSOR_MEMORY_COLUMNS, f"tensor memory for {kernel.name}")
        return None


def _variant(function: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Hashable:
    """A launch's tile, types, alignments and switches. Of a size, only its alignment counts."""
    parameters = {parameter.name: parameter for parameter in function.params}

    def essence(name: str, value: Any) -> Any:
        parameter = parameters.get(name)
        varies = parameter is not None and parameter.do_not_specialize
        if isinstance(value, torch.Tensor):
            return value.dtype, varies or value.data_ptr() % 16 == 0
        if value is None or parameter is None or (parameter.is_constexpr and name not in _SIZES | _COUNTS):
            return value
        return varies or isinstance(value, float) or name in _COUNTS or value % 16 == 0

    named = dict(zip(parameters, args, strict=False)) | options
    return function.__name__, *((name, essence(name, value)) for name, value in named.items())


def read_cubin(kernel: Any, tool: str, *flags: str) -> str:
    """What one of the NVIDIA tools that come with Triton prints about a compiled kernel."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        command = [getattr(triton.knobs.nvidia, tool).path, *flags, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(kernel: Any) -> dict[str, int]:
    """The registers of a thread, and the bytes of its stack, which holds what has spilled from them."""
    ((registers, spilled_bytes),) = re.findall(r"REG:(\d+) STACK:(\d+)", read_cubin(kernel, "cuobjdump", "-res-usage"))
    return {"registers": int(registers), "spilled_bytes": int(spilled_bytes)}
