"""Gives a process the simulated device once it imports torch, which a front end or an engine never does."""

import os
import sys
from functools import cache
from importlib import import_module
from importlib.machinery import SourceFileLoader

from simulated_gpu import gpu_only, hooks
from simulated_gpu.host import Host


@cache
def install():
    after_import = {"torch._compile": _spare_dynamo, "torch": _simulate_cuda, "triton": _simulate_triton}
    after_import |= hooks.AFTER_IMPORT
    for name in [name for name in after_import if name in sys.modules]:  # pytest has loaded a conftest.py that needs it
        after_import[name](sys.modules[name])
    execute, get_code = SourceFileLoader.exec_module, SourceFileLoader.get_code

    def exec_module(loader, module):
        execute(loader, module)
        if module.__name__ in after_import:
            after_import[module.__name__](module)

    SourceFileLoader.exec_module = exec_module
    if gpu_only.LOG in os.environ:
        SourceFileLoader.get_code = lambda loader, name: gpu_only.traced(name, loader.path) or get_code(loader, name)


def _spare_dynamo(module):
    """Modes and meta kernels would import torch's compiler only to turn it off, which takes each rank seconds."""
    module._disable_dynamo = lambda fn=None, recursive=True: fn or (lambda decorated: decorated)


def _simulate_cuda(torch):
    import_module("simulated_gpu.torch_cuda").install(Host.of_this_process())


def _simulate_triton(triton):
    import_module("simulated_gpu.kernels").install()
