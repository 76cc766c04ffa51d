"""CUDA graphs: which steps get them, at which batch sizes, and their capture."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

from tqdm import tqdm

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.device.platforms import Capture, Launch
from baton.models.context import BuildContext
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)

_MAX_DRAFT_TOKENS = 512


def graph_sizes(largest: int) -> list[int]:
    """The batch sizes to capture. A batch above 4 is padded by under 8 rows, or by under an eighth."""
    sizes = [1, 2, 4, *range(8, 129, 8), *range(144, 257, 16), *range(288, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


class GraphSet:
    """The CUDA graphs of one computation, at each batch size."""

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


@dataclass(frozen=True)
class GraphRecorder:
    """Captures all of a rank's graphs. They hold addresses, so they must be captured again when memory has moved."""

    capture: Capture
    largest: int  # the most tokens in a step that replays one
    prompt_tokens: int  # likewise, if the step has prefill spans
    samples: bool  # they end in logits and sampling; a prefill worker seldom needs either
    _all: list[GraphSet] = field(default_factory=list)

    def record(self, sizes: Sequence[int], launch_for: Callable[[int], Launch]) -> GraphSet:
        self._all.append(replays := GraphSet(sizes, launch_for))
        replays.record(self.capture)
        return replays

    def erase(self) -> None:
        for replays in self._all:
            replays.graphs.clear()

    def record_again(self) -> None:
        """Call `erase` first: when a graph goes, so does the cuBLAS workspace of its whole stream."""
        for replays in self._all:  # a graph that follows another meets what that one's capture has left
            replays.record(self.capture)


def plan_graphs(
    args: ServerArgs, context: BuildContext, config: SchedulerConfig, capture: Capture, breakers: Set[str]
) -> GraphRecorder | None:
    """Decides which steps get graphs. `breakers` are the operations whose implementations wait for the device."""
    if in_forward := sorted(breakers - {"sample"}):
        logger.info("Steps get no graphs, since torch runs %s", " and ".join(in_forward))
        return None
    # Recurrent kernels take a second token of one row for a draft, and no DP group knows the contexts of another.
    takes_prompts = not context.config.has_recurrent_layers and context.topology.dp == 1
    prompt_tokens, is_prefill = args.cuda_graph_max_prefill_tokens * takes_prompts, args.mode is Mode.PREFILL
    tokens = min(args.cuda_graph_max_bs, prompt_tokens if is_prefill else config.max_running)
    if args.max_drafts and not is_prefill:
        # A standalone draft runs one token more than is verified. Drafts do not pay in the largest batches.
        tokens = max(tokens, min(tokens * (2 + args.max_drafts), _MAX_DRAFT_TOKENS))
    if not (largest := min(limit for limit in (tokens, context.dispatcher.max_graph_tokens) if limit is not None)):
        return None
    samples = context.rank_info.is_last_stage and not is_prefill and not breakers
    return GraphRecorder(capture, largest, prompt_tokens, samples)
