"""What the simulated device must know of Baton. Each hook runs once its module has been imported."""

import ctypes
import traceback
from functools import wraps

# The two that docs/architecture.md names: for the last step's accepted drafts, and for its tokens under a grammar.
_DOCUMENTED_WAITS = {"row_ends", "masks"}
_MOST_INTERPRETED_COPY_BYTES = 1 << 16


def _without_values(owner, name):
    """For work whose results nothing keeps, at sizes that would take the interpreter hours."""
    from simulated_gpu.streams import without_values

    setattr(owner, name, without_values()(getattr(owner, name)))


def _note_the_end_of_the_warm_up(module):
    from simulated_gpu.state import process

    _without_values(module, "_warm_up")
    warm_up = module._warm_up

    @wraps(warm_up)
    def noted(*args):
        warm_up(*args)
        process.is_warm = True

    module._warm_up = noted


def _forbid_waits_in_steps(module):
    from simulated_gpu.state import fault, process, setting, thread

    launch = module.Executor.launch

    def check(what):
        callers = {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}
        if what != "Event.synchronize" or not callers & _DOCUMENTED_WAITS:
            raise fault(f"{what} makes the host wait in a step.")

    def checked(executor, plan):
        # Gloo carries a pipeline's hidden states through the host.
        is_checked = process.is_warm and not (executor.pipe.has_input or executor.pipe.has_output)
        with setting(thread, "check_wait", check if is_checked else thread.check_wait):
            return launch(executor, plan)

    module.Executor.launch = checked


def _copy_much_by_memmove(module):
    from simulated_gpu.kernels import shortcuts

    def shortcut(source, destination, copies, **constants):
        def work():
            for read_from, write_to, size_bytes in copies.tolist():
                assert 0 <= read_from <= len(source) - size_bytes and 0 <= write_to <= len(destination) - size_bytes
                ctypes.memmove(destination.data_ptr() + write_to, source.data_ptr() + read_from, size_bytes)

        return work if max(len(source), len(destination)) > 16 << 20 else None

    shortcuts["_copy_pieces"] = shortcut


AFTER_IMPORT = {
    "baton.engine.assembly": _note_the_end_of_the_warm_up,
    "baton.executor.executor": _forbid_waits_in_steps,
    "baton.executor.capture": lambda module: _without_values(module.CudaCapture, "__call__"),
    "baton.layers.tuning.chooser": lambda module: _without_values(module.Chooser, "_record"),
    "baton_kernel.copy_pieces.fused": _copy_much_by_memmove,
}
