"""CUDA graphs of one computation at many sizes."""

from bisect import bisect_left
from collections.abc import Callable, Sequence

from tqdm import tqdm

from baton.platforms import Capture, Launch


def graph_sizes(largest: int) -> list[int]:
    """Close enough together that a batch above 4 is padded by under 8 rows, or by under an eighth."""
    sizes = [1, 2, 4, *range(8, 129, 8), *range(144, 257, 16), *range(288, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


class Replays:
    def __init__(self, sizes: Sequence[int], launch_for: Callable[[int], Launch]) -> None:
        self.largest = sizes[-1]
        self.graphs: dict[int, Launch] = {}
        self.sizes = sizes
        self._launch_for = launch_for

    def record(self, capture: Capture) -> None:
        # The largest goes first, so that the others fit in the memory that it leaves in the pool.
        sizes = tqdm(self.sizes[::-1], "Capturing graphs", leave=False, disable=None)
        self.graphs = {size: capture(self._launch_for(size)) for size in sizes}

    def size_for(self, tokens: int) -> int:
        return self.sizes[bisect_left(self.sizes, tokens)]

    def replay(self, size: int) -> None:
        self.graphs[size]()


class Recorder:
    """Knows all of a rank's graphs. They hold addresses, so they must be made again when memory has moved."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._all: list[Replays] = []

    def record(self, sizes: Sequence[int], launch_for: Callable[[int], Launch]) -> Replays:
        self._all.append(replays := Replays(sizes, launch_for))
        replays.record(self._capture)
        return replays

    def erase(self) -> None:
        for replays in self._all:
            replays.graphs.clear()

    def record_again(self) -> None:
        """Only after `erase`: when a graph goes, so does the cuBLAS workspace of all that share its stream."""
        for replays in self._all:  # a graph that follows another meets what that one's capture has left
            replays.record(self._capture)
