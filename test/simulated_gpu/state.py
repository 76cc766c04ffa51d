"""What a process knows of its simulated GPU, and how the GPU refuses."""

import threading
from contextlib import contextmanager

import torch


class DeviceFault(RuntimeError):
    """A misuse of the device, which on a real GPU would be an error, a stall or a wrong result."""


class _Process:
    """The simulator's state for this process."""

    host = None
    index = None  # of the one GPU that it uses, among those that it sees
    has_values = True
    is_warm = False  # from then on, no kernel may be compiled


class _Thread(threading.local):
    """The simulator's state for each thread."""

    index = 0  # of its current GPU
    creates_on = None  # the kind of device that the torch function in progress was asked for
    stream = None
    capture = None
    check_wait = None  # called with the name of anything that makes this thread wait for the device


process, thread = _Process(), _Thread()


def fault(message):
    """Gives the error to raise. It is also recorded, so that the test fails even if something catches it."""
    process.host.record("faults", message)
    return DeviceFault(message)


def index_of(device):
    if not isinstance(device, int | None):
        device = torch.device(device).index
    return thread.index if device is None else device


def use(device=None):
    """Opens a context on that GPU, as anything does that runs or allocates there."""
    index = index_of(device)
    if process.index is None and index < len(process.host.visible_gpus()):
        process.index = index
    if index != process.index:
        raise fault(f"A process that uses GPU {process.index} has opened a context on GPU {index}.")


def gpu_at(device=None):
    """Its number on the host."""
    return process.host.visible_gpus()[index_of(device)]


@contextmanager
def setting(owner, name, value):
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


@contextmanager
def plain_torch():
    """Inside, torch is as it is without the simulator."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield
