"""Triton's interpreter, made several times faster, and taught bf16 and the instructions that only order launches."""

from dataclasses import replace
from functools import cache
from importlib import import_module
from itertools import product

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter as base
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

_builder = base.interpreter_builder


def run(kernel, grid, arguments):
    _patch_language()
    function, constants = kernel.rewrite(), _constants_of(kernel)
    arguments = {name: value if name in constants else _as_scalar(value) for name, value in arguments.items()}
    _builder.set_grid_dim(*(grid := (*grid, 1, 1)[:3]))
    with np.errstate(all="ignore"):
        for _builder.grid_idx in product(*map(range, grid)):
            function(**arguments)


def _as_scalar(value):
    return base.interpreter_semantic.to_tensor(value) if isinstance(value, float) else base._implicit_cvt(value)


@cache
def _constants_of(kernel):
    return base.GridExecutor(kernel.fn, kernel.arg_names, None).constexprs


@cache
def _patch_language():
    """Triton does this at every call of every function, which takes most of its time."""
    base._patch_lang(run)
    base._patch_lang(tl.standard.cdiv.fn)
    tl.inline_asm_elementwise = tl.core.inline_asm_elementwise = _inline_asm


def _inline_asm(asm, *args, **kwargs):
    assert asm.startswith("prefetch"), f"the simulator cannot run {asm}"


def install():
    base.InterpretedFunction.__call__ = lambda function, *args, **kwargs: function.rewrite()(*args, **kwargs)
    _builder.options = replace(_builder.options, sanitize_overflow=False)  # which asserts only in debug mode
    numpy_type = base._get_np_dtype
    by_name = cache(lambda name: numpy_type(tl.dtype(name)))
    base._get_np_dtype = lambda kind: np.dtype(np.uint64) if kind.scalar.is_ptr() else by_name(kind.scalar.name)
    TensorHandle.__post_init__ = lambda handle: None
    cuda = import_module("triton.language.extra.cuda")  # its parent holds another copy
    cuda.gdc_wait = cuda.gdc_launch_dependents = lambda: None
    _add_bf16()


def _add_bf16():
    """The interpreter holds bf16 as uint16, and would compute with those integers."""
    cast, dot, binary = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot, InterpreterBuilder.binary_op
    convert = InterpreterBuilder.create_fp_to_fp

    def cast_impl(builder, source, kind):
        if kind.scalar.is_bf16():
            return _to_bf16(cast(builder, _widened(source), tl.float32))
        return cast(builder, _widened(source), kind)

    def create_fp_to_fp(builder, source, kind, rounding):
        if kind.scalar.is_fp8():
            return convert(builder, _widened(source), kind, rounding)
        return cast_impl(builder, source, kind)

    def binary_op(builder, left, right, operation):
        if not left.dtype.scalar.is_bf16():
            return binary(builder, left, right, operation)
        result = binary(builder, _widened(left), _widened(right), operation)
        return result if result.data.dtype == bool else _to_bf16(result)

    InterpreterBuilder.cast_impl = cast_impl
    InterpreterBuilder.create_fp_to_fp = create_fp_to_fp
    InterpreterBuilder.binary_op = binary_op
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widened(a), _widened(b), *rest)
    InterpreterBuilder.get_bf16 = lambda builder, value: _to_bf16(builder.get_fp32(value))


def _widened(handle):
    kind = handle.dtype.scalar
    if kind.is_bf16():
        return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if kind.is_fp8e4nv():
        return TensorHandle(_e4m3_values()[handle.data], tl.float32)
    return handle


def _to_bf16(handle):
    """To the nearest, and ties to even."""
    bits = handle.data.view(np.uint32)
    rounded = np.where(np.isnan(handle.data), 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
    return TensorHandle(rounded.astype(np.uint16), tl.bfloat16)


@cache
def _e4m3_values():
    return torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().numpy()
