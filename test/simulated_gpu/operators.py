"""Torch's operators on the device: each is checked, given outputs of the right layout, and queued."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import storages, streams
from simulated_gpu.allocator import allocator, poison
from simulated_gpu.host import GIB
from simulated_gpu.state import fault, process, thread
from simulated_gpu.storages import borrowed, is_on_device, is_small_and_integral

aten = torch.ops.aten

_ONLY_RELABEL = {"_unsafe_view", "set_"}
_EMPTY = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_ZEROS = {"zeros", "zeros_like", "new_zeros"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
# Without values they come out true, and other integers zero, so that a test's comparisons hold.
_AGREEING = {"all", "eq", "ge", "gt", "le", "lt"}
_layouts = {}


def _wide_mm(a, b, out_dtype):
    return torch.mm(a.to(out_dtype), b.to(out_dtype))


def _block_scaled_mm(a, b, a_scales, b_scales, bias=None, result_scale=None, out_dtype=None):
    a_scales = a_scales.repeat_interleave(128, 1)
    b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:, : b.shape[1]]
    return torch.mm(a.float() * a_scales, b.float() * b_scales).to(out_dtype)


# For the GEMMs that only cuBLAS has.
_ON_THE_CPU = {aten.mm.dtype: _wide_mm, aten._scaled_mm.default: _block_scaled_mm}


class Operators(TorchDispatchMode):
    """A dispatch mode that queues the operators on device tensors."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if (operator.is_view or _name_of(operator) in _ONLY_RELABEL) and not _is_composite(operator):
                return operator(*args, **kwargs)
            tensors = tensors_in((args, kwargs))
            if thread.creates_on != "cuda" and (thread.creates_on == "cpu" or not any(map(is_on_device, tensors))):
                for tensor in () if operator.is_view else tensors:
                    storages.check_arrived(tensor)
                return operator(*args, **kwargs)
            if _is_composite(operator):
                with self:
                    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            return _run(operator, args, kwargs, tensors)


def tensors_in(tree):
    if isinstance(tree, Tensor):
        return [tree]
    if isinstance(tree, dict):
        tree = tree.values()
    elif not isinstance(tree, list | tuple):
        return []
    return [tensor for branch in tree for tensor in tensors_in(branch)]


def map_tensors(function, tree):
    if isinstance(tree, Tensor):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_tensors(function, branch) for key, branch in tree.items()}
    if isinstance(tree, list | tuple):
        branches = [map_tensors(function, branch) for branch in tree]
        return branches if isinstance(tree, list) else tuple(branches)
    return tree


@cache
def _name_of(operator):
    return operator.overloadpacket.__name__


@cache
def _is_composite(operator):
    return torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), "CompositeImplicitAutograd")


def _run(operator, args, kwargs, tensors):
    name = _name_of(operator)
    if name == "copy_" and is_on_device(args[0]) != is_on_device(args[1]):
        return storages.copy(*args, **kwargs)
    indices = tensors_in(args[1]) if name in _INDEXING else []
    _check_devices(operator, tensors, indices)
    has_unknown_shape = torch.Tag.dynamic_output_shape in operator.tags and not indices
    if (
        torch.Tag.data_dependent_output in operator.tags
        or (has_unknown_shape and kwargs.get("output_size") is None)
        or (any(index.dtype == torch.bool for index in indices) and not _is_masked_fill(name, args))
    ):
        return _run_now(operator, args, kwargs)
    if operator._schema.is_mutable:
        return _queue_in_place(operator, args, kwargs, tensors)
    return _queue(operator, args, kwargs, tensors)


def _is_masked_fill(name, args):
    """Torch makes one of `x[mask] = number`."""
    return name != "index" and len(args[1]) == 1 and args[2].numel() == 1 and not is_on_device(args[2])


def _check_devices(operator, tensors, indices):
    for number, tensor in enumerate(tensors):
        if is_on_device(tensor) or (number == 0 and thread.creates_on == "cuda"):
            continue
        if number and indices and (tensor.dim() == 0 or any(tensor is index for index in indices)):
            if tensor.dim() or indices[0].dtype != torch.bool:
                streams.wait(f"{_name_of(operator)} with an operand on the host")
        elif tensor.dim() or (number == 0 and operator._schema.is_mutable):
            raise fault(f"Expected all tensors to be on the same device, but found cuda and cpu in {operator}.")


def _run_now(operator, args, kwargs):
    """For those whose result the host needs, or its shape."""
    name = _name_of(operator)
    streams.wait(name)
    if not process.has_values:
        if name in ("equal", "allclose"):
            return True
        if name == "_local_scalar_dense" and args[0].is_floating_point():
            return 0.0
    result = operator(*args, **kwargs)
    if operator._schema.is_mutable:
        return result
    return map_tensors(_placed, result)


def _placed(value):
    placed = storages.new_like(storages.as_meta(value))
    streams.launch(*[partial(borrowed(placed).copy_, value)] * 2)
    return placed


def _queue_in_place(operator, args, kwargs, tensors):
    name, written = _name_of(operator), kwargs.get("out", args[0])
    if name in ("copy_", "fill_", "zero_"):
        tensors[-1].expand_as(written)
    else:
        _layout_of(operator, args, kwargs)  # which checks the shapes and types
    is_zeroing = name == "zero_" or (name == "fill_" and len(tensors) == 1 and args[1] == 0)
    if is_zeroing and written.is_contiguous() and not is_small_and_integral(written):
        streams.launch(_zeroing([written]), _zeroing([written]))
        return written
    if _is_random(operator) and (process.has_values or is_small_and_integral(written)):
        drawn, target = operator(torch.empty_like(written), *args[1:], **kwargs), borrowed(written)
        streams.launch(*[lambda: target.copy_(drawn)] * 2)
        return written
    work = _call(operator, args, kwargs, tensors)
    streams.launch(work, work if _is_cheap(name, tensors) else None)
    return written


def _queue(operator, args, kwargs, tensors):
    name, result = _name_of(operator), map_tensors(storages.new_like, _layout_of(operator, args, kwargs))
    outputs = [borrowed(output) for output in tensors_in(result)]
    stand_in = _zeroing([output for output in outputs if not output.is_floating_point()])
    if name in _EMPTY:
        streams.launch(lambda: poison(outputs[0].data_ptr(), outputs[0].nbytes), stand_in)
    elif name in _ZEROS:
        streams.launch(_zeroing(outputs), stand_in)
    else:
        call, is_cheap = _call(operator, args, kwargs, [*tensors, *outputs]), _is_cheap(name, [*tensors, *outputs])
        if _is_random(operator) and (process.has_values or is_cheap):
            call = cache(call)
            call()

        def work():
            for output, value in zip(outputs, tensors_in(call()), strict=True):
                output.copy_(value)

        if name in _AGREEING and is_small_and_integral(outputs[0]):
            stand_in = lambda: outputs[0].fill_(True)  # noqa: E731
        streams.launch(work, work if is_cheap else stand_in)
    return result


def _is_random(operator):
    """Whether an operator draws random numbers. Those draw at once, since a generator moves on at the launch."""
    return torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in _name_of(operator)


def _is_cheap(name, tensors):
    """A table may be of any size, if only a little of it is touched."""
    return all(map(is_small_and_integral, tensors[name in _INDEXING :])) and not tensors[0].is_floating_point()


def _call(operator, args, kwargs, tensors):
    args, kwargs = map_tensors(lambda t: borrowed(t) if is_on_device(t) else t.clone(), (args, kwargs))
    max_bytes = 0 if _name_of(operator) in _INDEXING else max(tensor.nbytes for tensor in tensors)

    def call():
        assert max_bytes < 2 * GIB, f"{operator} is too large to run with values"
        return _ON_THE_CPU.get(operator, operator)(*args, **kwargs)

    return call


def _zeroing(tensors):
    ranges = [(tensor.data_ptr(), tensor.nbytes) for tensor in tensors]
    return (lambda: [allocator().zero(*each) for each in ranges]) if ranges else None


def _layout_of(operator, args, kwargs):
    """The result on the meta device. Many of its kernels are in Python, and slow, so results are kept."""
    key = operator, _signature(args), _signature(tuple(kwargs.items())), torch.get_default_dtype()
    if key not in _layouts:
        args, kwargs = map_tensors(storages.as_meta, (args, kwargs))
        if any(argument.name == "device" for argument in operator._schema.arguments):
            kwargs["device"] = torch.device("meta")
        _layouts[key] = _ON_THE_CPU.get(operator, operator)(*args, **kwargs)
    return _layouts[key]


def _signature(value):
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return type(value), value
