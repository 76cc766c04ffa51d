"""CUDA graphs, and their like on a CPU: which steps get them, at which batch sizes, and their capture."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field

from tqdm import tqdm

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.plan import MAX_SPLIT_BLOCK
from baton.device.platforms import Capture, Launch
from baton.models.context import BuildContext

logger = logging.getLogger(__name__)

_MAX_DRAFT_TOKENS = 512
_MAX_SPLIT_TOKENS = 64  # a longer prompt costs more in the decode kernels than the launches between pieces do
_MAX_CPU_TOKENS = 32  # beyond so many, Python's part of a step is small


def graph_sizes(largest: int) -> list[int]:
    """The batch sizes to capture. A batch above 4 is padded by under 8 rows, or by under an eighth."""
    sizes = [1, 2, 4, *range(8, 129, 8), *range(144, 257, 16), *range(288, largest, 32)]
    return [*(size for size in sizes if size < largest), largest]


def piecewise_sizes(largest: int, exact: int = 0) -> list[int]:
    """The token counts to capture, `exact` among them. A step is padded by under 32 tokens, or by under an eighth."""
    sizes = [*range(16, 64, 16), *range(64, 512, 32), *range(512, 1024, 64), *range(1024, 2048, 128)]
    sizes += [*range(2048, 4096, 256), *range(4096, largest, 512), exact]
    return sorted({size for size in sizes if 0 < size < largest} | {largest})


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
    decode_tokens: int  # the most in a step that replays a decode graph; 0 if there are none
    prompt_tokens: int  # likewise, if the step has prefill spans
    piecewise_tokens: int  # likewise, for a piecewise graph
    samples: bool  # decode graphs end in logits and sampling; a prefill worker seldom needs either
    pads: bool = True  # a CPU has a graph for every size, since a padded row would cost it as much as a real one
    _all: list[GraphSet] = field(default_factory=list)

    def __str__(self) -> str:
        prompts = f" and for prompts up to {self.piecewise_tokens} tokens" if self.piecewise_tokens else ""
        return f"graphs up to batch {self.decode_tokens}{prompts}"

    @property
    def decode_sizes(self) -> Sequence[int]:
        return graph_sizes(self.decode_tokens) if self.pads else range(1, self.decode_tokens + 1)

    def record(self, sizes: Sequence[int], launch_for: Callable[[int], Launch]) -> GraphSet:
        self._all.append(graph_set := GraphSet(sizes, launch_for))
        graph_set.record(self.capture)
        return graph_set

    def erase(self) -> None:
        for graph_set in self._all:
            graph_set.graphs.clear()

    def record_again(self) -> None:
        """Call `erase` first: when a graph goes, so does the cuBLAS workspace of its whole stream."""
        for graph_set in self._all:  # a graph that follows another meets what that one's capture has left
            graph_set.record(self.capture)


def plan_graphs(
    args: ServerArgs,
    context: BuildContext,
    config: SchedulerConfig,
    piecewise: int,
    capture: Capture,
    breakers: Set[str],
    is_cpp: bool,
) -> GraphRecorder | None:
    """Decides which steps get graphs, given the most tokens in a `piecewise` one.

    `breakers` are the operations whose implementations wait for the device. The CPU's graphs, if it `is_cpp`, are only
    for small decode steps.
    """
    if in_forward := sorted(breakers - {"sample", "penalize"}):
        logger.info("Steps get no graphs, since torch runs %s", " and ".join(in_forward))
        return None
    piecewise = 0 if is_cpp else piecewise
    # Recurrent kernels take a second token of one row for a draft, and no DP group knows the contexts of another.
    takes_prompts = not context.config.has_recurrent_layers and context.topology.dp == 1
    prompt_tokens = min(piecewise, _MAX_SPLIT_TOKENS) * takes_prompts
    decodes = args.writes_replies
    tokens = min(args.cuda_graph_max_bs, config.max_running if decodes else prompt_tokens)
    if args.max_drafts and decodes:
        # A standalone draft runs one token more than is verified. Drafts do not pay in the largest batches.
        tokens = max(tokens, min(tokens * (2 + args.max_drafts), _MAX_DRAFT_TOKENS))
    if (block := context.config.block_tokens) > 1 and decodes:
        tokens = min(tokens * block, _MAX_DRAFT_TOKENS if block <= MAX_SPLIT_BLOCK else prompt_tokens)
    limits = tokens, context.dispatcher.max_graph_tokens, _MAX_CPU_TOKENS if is_cpp else None
    tokens = min(limit for limit in limits if limit is not None)
    samples = decodes and context.rank_info.is_last_stage and not breakers
    return (
        GraphRecorder(capture, tokens, prompt_tokens, piecewise, samples, not is_cpp) if tokens or piecewise else None
    )
