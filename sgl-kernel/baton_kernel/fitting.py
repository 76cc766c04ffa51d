"""Fits a kernel's tile to the device, by shrinking it until the device takes it.

A caller passes the tile that it would like. What that needs of shared memory depends on the target's matrix
instructions and on Triton's release, so no formula is trusted: Triton refuses a compiled kernel that is too large
before it runs anything, and the next smaller tile is tried. That happens once for each specialisation, in its first
launch, and costs a compilation for each refusal, which Triton's disk cache keeps.
"""

from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import Any

from triton.runtime.errors import OutOfResources

from baton_kernel.limits import limits_of

Options = dict[str, Any]
Grid = tuple[int, ...] | Callable[[Options], tuple[int, ...]]


def fitted(*steps: dict[str, int]) -> Callable[[Any], "FittedKernel"]:
    """Goes above `jit`. Each step caps some keyword arguments, on top of the steps before it: least harmful first.

    A grid that depends on one of them must be given as a function of the keyword arguments.
    """
    return partial(FittedKernel, steps=steps)


class FittedKernel:
    """A Triton kernel that retries a launch with smaller tiles, and remembers the one that the device took."""

    def __init__(self, kernel: Any, steps: tuple[dict[str, int], ...]) -> None:
        self.kernel = kernel
        self._steps = steps
        self._accepted: dict[Hashable, Options] = {}

    def __getitem__(self, grid: Grid) -> Callable[..., None]:
        return partial(self._launch, grid)

    def shrinking(self, options: Options) -> Iterator[Options]:
        """The wanted options, and then those after each step that changes any."""
        yield options
        for caps in self._steps:
            if lowered := {name: cap for name, cap in caps.items() if cap < options[name]}:
                options = options | lowered
                yield options

    def _launch(self, grid: Grid, *args: Any, **wanted: Any) -> None:
        # No sizes but constants are in the key, so a batch of another size finds the same tile.
        key = limits_of(args[0].device).target, *[getattr(arg, "dtype", None) for arg in args]
        key += tuple(getattr(value, "dtype", value) for value in wanted.values())
        for options in self.shrinking(wanted | self._accepted.get(key, {})):
            try:
                self.kernel[grid(options) if callable(grid) else grid](*args, **options)
            except OutOfResources as error:
                refusal = error.with_traceback(None)  # a traceback would keep the tensors alive
            else:
                self._accepted[key] = {name: value for name, value in options.items() if value is not wanted[name]}
                return
        raise refusal
