"""What the simulated device must know of Baton. Each hook runs once its module has been imported."""

import ctypes
import sys
import traceback

# The functions in which docs/architecture.md lets a step wait, and on what. None allows any wait.
_DOCUMENTED_WAITS = {
    "Executor._note_ends.<locals>.row_ends": "Event.synchronize",
    "GrammarManager.masks": "Event.synchronize",
    "AllToAll.dispatch": None,
}
_LARGEST_INTERPRETED_MEMORY_BYTES = 16 << 20


def _without_values(owner, *names, unless=lambda: False):
    """For work whose results nothing keeps, at sizes that would take the interpreter hours."""
    from simulated_gpu.streams import without_values

    def wrap(function):
        return lambda *args: (function if unless() else without_values()(function))(*args)

    for name in names:
        setattr(owner, name, wrap(getattr(owner, name)))


def _compares():
    from simulated_gpu.state import process

    return process.host.compares


def _shorten_the_start(module):
    _without_values(module, "choose_kernel_launch")
    _without_values(module.GraphCheck, "capture")
    _without_values(module, "prove_kernels", "choose_gemms", unless=_compares)
    _without_values(module.GraphCheck, "passes", unless=_compares)


def _shorten_the_all_reduces(module):
    module._TIMED_KIB, module._TIMED_CALLS = module._TIMED_KIB[:2], 1
    _without_values(module, "tune_all_reduce", unless=_compares)


def _replace_symmetric_memory(module):
    from simulated_gpu.collectives import install_symmetric_memory

    install_symmetric_memory(module)


def _launch_only_the_candidates(module):
    check = module.Selector.check

    def shortened(selector, operation, implementation, call):
        return check(selector, operation, implementation, call) if _compares() else call.run(implementation.loaded)

    module.Selector.check = shortened
    _without_values(module.Selector, "_time")


def _note_the_end_of_the_warm_up(module):
    from simulated_gpu.state import process

    warm_up = module.warm_up

    def noted(*args):
        warm_up(*args)
        process.is_warm = True

    module.warm_up = noted


def _forbid_waits_in_steps(module):
    from simulated_gpu.state import fault, process, setting, thread

    launch = module.Executor.launch

    def check(what):
        callers = {frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())}
        if not any(allowed in (what, None) for name, allowed in _DOCUMENTED_WAITS.items() if name in callers):
            raise fault(f"{what} makes the host wait in a step.")

    def checked(executor, plan):
        if process.is_warm:
            process.host.record("steps", len(plan.spans))
        # Gloo carries a pipeline's hidden states through the host.
        is_checked = process.is_warm and not (executor.pipe.has_input or executor.pipe.has_output)
        with setting(thread, "check_wait", check if is_checked else thread.check_wait):
            return launch(executor, plan)

    module.Executor.launch = checked


def _rule_out_sglang_kernel(module):
    assert callable(module.obstacle)
    module.obstacle = lambda: "is CUDA C++"


def _copy_much_by_memmove(module):
    from simulated_gpu.kernels import shortcuts

    def shortcut(source, destination, copies, **constants):
        def work():
            for read_from, write_to, size_bytes in copies.tolist():
                assert 0 <= read_from <= len(source) - size_bytes and 0 <= write_to <= len(destination) - size_bytes
                ctypes.memmove(destination.data_ptr() + write_to, source.data_ptr() + read_from, size_bytes)

        return work if max(len(source), len(destination)) > _LARGEST_INTERPRETED_MEMORY_BYTES else None

    shortcuts["_copy_pieces"] = shortcut


AFTER_IMPORT = {
    "baton.executor.worker": _note_the_end_of_the_warm_up,
    "baton.executor.executor": _forbid_waits_in_steps,
    "baton.executor.startup_checks": _shorten_the_start,
    "baton.executor.warm_up": lambda module: _without_values(module, "warm_up"),
    "baton.selection.all_reduce": _shorten_the_all_reduces,
    "baton_kernel.sglang_kernel": _rule_out_sglang_kernel,
    "baton.selection.selector": _launch_only_the_candidates,
    "baton_kernel.copy_pieces.fused": _copy_much_by_memmove,
    "torch.distributed._symmetric_memory": _replace_symmetric_memory,
}
