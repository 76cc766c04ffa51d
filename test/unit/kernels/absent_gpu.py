"""Compiles the fused kernels for a GPU that is not there.

The real wrappers are called on CPU or meta tensors, under a driver that names the target and launches nothing. So what
is compiled has the launch parameters and specialisations of a real run. Needs a process without TRITON_INTERPRET.
"""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

from support.gpus import GPUS, pretending

TENSOR_MEMORY_COLUMNS = 512  # of sm_100
# Constants that only bound a loop, a mask or an index. Tiles are named otherwise.
SIZES = {"OUTPUTS", "DEPTH", "WHOLE", "WIDTH", "HIDDEN", "VOCAB", "CHANNELS", "QKV_STRIDE", "BLOCK_ELEMENTS", "WINDOW"}
COUNTS = {"Q_HEADS", "KV_HEADS", "KEY_HEADS", "VALUE_HEADS", "GROUP", "CHOICES_PER_ROW", "TOP_K", "CHUNKS"}

_run = triton.JITFunction.run


class AbsentGpu:
    """Triton's driver. Like a real one, it refuses a kernel that needs more than the device has."""

    def __init__(self, target, merges_sizes):
        self.limits = GPUS[target]
        self.tried = []  # the compiled kernel of each launch, refused or not
        self.only = ".*"  # other kernels are passed over
        self._compiled = {} if merges_sizes else None

    def get_current_device(self):
        return self.limits.target  # Triton keeps each device's kernels apart

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        name = self.limits.target
        return GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm_") else GPUTarget("hip", name, 64)

    def launch(self, function, *args, grid, warmup, **options):
        if not re.fullmatch(self.only, function.__name__):
            return
        compiled, key = ({}, None) if self._compiled is None else (self._compiled, variant(function, args, options))
        if key not in compiled:
            compiled[key] = _run(function, *args, grid=grid, warmup=True, **options)
        self.tried.append(kernel := compiled[key])
        if refusal := self.refusal(kernel):
            raise refusal

    def refusal(self, kernel):
        if (needed := kernel.metadata.shared) > self.limits.shared_memory_bytes:
            return OutOfResources(needed, self.limits.shared_memory_bytes, f"shared memory for {kernel.name}")
        if (needed := getattr(kernel.metadata, "tmem_size", None) or 0) > TENSOR_MEMORY_COLUMNS:
            return OutOfResources(needed, TENSOR_MEMORY_COLUMNS, f"tensor memory for {kernel.name}")
        return None


@contextmanager
def absent_gpu(target, merges_sizes=False):
    """With `merges_sizes`, launches of one `variant` share the kernel that was compiled for the first."""
    triton.runtime.driver.set_active(gpu := AbsentGpu(target, merges_sizes))
    with pretending(target), patch.object(triton.JITFunction, "run", lambda *a, **k: gpu.launch(*a, **k)):
        yield gpu


def variant(function, args, options):
    """A launch's tile, types, alignments and switches. Of a size, only its alignment counts."""
    parameters = {parameter.name: parameter for parameter in function.params}

    def essence(name, value):
        parameter = parameters.get(name)
        varies = parameter is not None and parameter.do_not_specialize
        if isinstance(value, torch.Tensor):
            return value.dtype, varies or value.data_ptr() % 16 == 0
        if value is None or parameter is None or (parameter.is_constexpr and name not in SIZES | COUNTS):
            return value
        return varies or isinstance(value, float) or name in COUNTS or value % 16 == 0

    named = dict(zip(parameters, args, strict=False)) | options
    return function.__name__, *((name, essence(name, value)) for name, value in named.items())


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, spilled_bytes = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return {"registers": int(registers), "spilled_bytes": int(spilled_bytes)}


@cache
def describe(kernel):
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "hash": kernel.hash,
        "shared_bytes": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:(?:ld|st)\.global|cp\.async|wgmma|mma)\.[\w.]+", ptx))),
        "shuffles": ptx.count("shfl.sync"),
        "starts_early": kernel.metadata.launch_pdl,
        "order": re.findall(r"\b(?:griddepcontrol|prefetch|(?:ld|st|atom)\.global|cp\.async|bra|ret)\b[\w.:]*", ptx),
        **resources(kernel),
    }
