"""The torch functions that name a device or ask for one, which never reach the dispatcher as they would on a GPU."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from simulated_gpu import collectives, storages
from simulated_gpu.state import fault, index_of, plain_torch, process, setting, thread, use
from simulated_gpu.storages import CPU, is_on_device

_PROPERTIES = {
    Tensor.device: lambda: torch.device("cuda", process.index),
    Tensor.is_cuda: lambda: True,
    Tensor.is_cpu: lambda: False,
}
_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "asarray", "new_tensor"}


class Functions(TorchFunctionMode):
    """A torch function mode that makes marked CPU tensors look like CUDA tensors."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        if name == "__get__":
            is_ours = function.__self__ in _PROPERTIES and is_on_device(args[0])
            return _PROPERTIES[function.__self__]() if is_ours else function(*args)
        if name in _METHODS and isinstance(args[0], Tensor):
            return _METHODS[name](function, *args, **kwargs)
        if getattr(function, "__module__", None) == collectives.MODULE:
            return collectives.run(function, args, kwargs)
        if kwargs.get("pin_memory"):
            return storages.pin(function(*args, **kwargs | {"pin_memory": False}))
        if name in _FROM_HOST_DATA or (kwargs.get("device") is not None and function is not torch._C._nn._parse_to):
            return _create(function, name, args, kwargs)
        return function(*args, **kwargs)


def _create(function, name, args, kwargs):
    if (device := kwargs.get("device")) is None:
        if not (args and isinstance(args[0], Tensor) and is_on_device(args[0])):
            return function(*args, **kwargs)
        device = process.index
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "meta":
        with plain_torch():
            return function(*args, **kwargs)
    kwargs = kwargs | {"device": CPU}
    if name in _FROM_HOST_DATA:
        return _to(Tensor.to, function(*args, **kwargs), device)
    if device.type == "cuda":
        use(device)
    with setting(thread, "creates_on", device.type):
        return function(*args, **kwargs)


def _to(function, tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor) and is_on_device(args[0]):
        args = torch.device("cuda", process.index), args[0].dtype, *args[1:]
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    if device is None:
        return Tensor.to(tensor, *args, copy=copy, **kwargs)
    if device.type == "meta":
        with plain_torch():
            return Tensor.to(tensor, *args, copy=copy, **kwargs)
    if (device.type == "cuda") != is_on_device(tensor):
        return storages.move(tensor, device, dtype, non_blocking)
    if device.type == "cuda":
        use(device)
    return Tensor.to(tensor, CPU, dtype, copy=copy)


def _read(function, tensor, *args, **kwargs):
    if is_on_device(tensor):
        if function.__name__ in ("numpy", "__array__"):
            raise fault("Can't convert a cuda tensor to numpy.")
        tensor = storages.move(tensor, CPU)
    storages.check_arrived(tensor)
    return function(tensor, *args, **kwargs)


def _pin_memory(function, tensor):
    if is_on_device(tensor):
        raise fault("Only a tensor on the host can be pinned.")
    return tensor if storages.is_pinned(tensor) else storages.pin(tensor.clone())


_METHODS = dict.fromkeys(_READS, _read) | {
    "to": _to,
    "cpu": lambda function, tensor: _to(function, tensor, CPU),
    "cuda": lambda function, tensor, device=None: _to(function, tensor, torch.device("cuda", index_of(device))),
    "get_device": lambda function, tensor: process.index if is_on_device(tensor) else -1,
    "is_pinned": lambda function, tensor: storages.is_pinned(tensor),
    "pin_memory": _pin_memory,
}
