"""Triton's launches: each is checked, specialised by Triton's own rules, and queued for the interpreter."""

from functools import cache, partial
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction, create_function_from_signature

from simulated_gpu import interpreter, streams
from simulated_gpu.host import KINDS
from simulated_gpu.operators import map_tensors, tensors_in
from simulated_gpu.state import fault, plain_torch, process, thread, use
from simulated_gpu.storages import borrowed, is_on_device, is_pinned

# By a kernel's name, a function of its arguments that gives quicker work to the same effect, or None.
shortcuts = {}
_compiled = {}  # for each kernel, its specialisations
_ran = set()


def install():
    driver = SimpleNamespace(
        get_current_device=lambda: thread.index, get_current_stream=lambda device: 0, get_current_target=_target
    )
    triton.runtime.driver.set_active(driver)
    InterpretedFunction.run = _launch
    interpreter.install()


def _target():
    major, minor = KINDS[process.host.kind].capability
    return GPUTarget("cuda", 10 * major + minor, 32)


def _launch(kernel, *args, grid, warmup, **options):
    name = kernel.__name__
    with plain_torch():
        use()
        if not all(is_on_device(tensor) or is_pinned(tensor) for tensor in tensors_in((args, options))):
            raise fault(f"A pointer argument of {name} cannot be accessed from Triton (cpu tensor?).")
        if any(type(size) is not int for size in grid) or grid[0] >= 2**31 or max(grid[1:], default=0) > 65_535:
            raise fault(f"{name} cannot be launched on a grid of {grid}.")
        if options.get("launch_pdl") and _target().arch < 90:
            raise fault(f"{name} asks for a dependent launch, which needs Hopper.")
        arguments, specialisation, settings = _binder(kernel)(*args, **options)
        _compile(kernel, dict(zip(arguments, specialisation, strict=True)) | settings)
        if warmup:
            return
        arguments = map_tensors(borrowed, arguments)
        work = name in shortcuts and shortcuts[name](**arguments)
        streams.launch(partial(_run, name, work or partial(interpreter.run, kernel, grid, arguments)))


@cache
def _binder(kernel):
    compiled = JITFunction(kernel.fn, **kernel.kwargs)
    return create_function_from_signature(compiled.signature, compiled.params, make_backend(_target()))


def _compile(kernel, key):
    """Nothing is really compiled. This notes when Triton would."""
    known = _compiled.setdefault(kernel, {})
    if (text := str(key)) in known:
        return
    streams.refuse_in_capture(f"Compiling {kernel.__name__}")
    if process.is_warm:
        changes = ({name: value for name, value in key.items() if old.get(name) != value} for old in known.values())
        what = min(changes, key=len, default="its first launch")
        process.host.record("faults", f"{kernel.__name__} is compiled after the warm-up, for {what}.")
    known[text] = key


def _run(name, work):
    if process.is_warm and name not in _ran:
        _ran.add(name)
        process.host.record("kernels", name)
    work()
