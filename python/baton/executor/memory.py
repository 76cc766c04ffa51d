"""A rank's memory budget: how much the KV pool gets, beside the weights, the steps' workspace and the graphs."""

import logging

import psutil

from baton.config.server_args import ServerArgs
from baton.core.config import verified_limit
from baton.core.kv_cache.layout import FIRST_BLOCK, KVCacheLayout
from baton.device.host_memory import free_host_bytes
from baton.device.platforms import gpu_of, platform_of
from baton.device.tensors import SCRATCH_BYTES
from baton.executor.cuda_graph import piecewise_sizes
from baton.executor.denoiser import MAX_TOKENS_AT_ONCE
from baton.executor.device import ranks_sharing
from baton.executor.hisparse import FieldPlacement
from baton.executor.logprobs import scoring_bytes
from baton.models.context import BuildContext
from baton.models.mixers import activations_per_token, recurrent_mixer
from baton.utils.errors import StartupError
from baton.utils.modes import Mode

logger = logging.getLogger(__name__)

_GPU_FRACTION = 0.9
_PINNED_FRACTION = 0.75  # of the free host memory, which HiSparse may take
_GPU_SLACK_BYTES = 5 << 29  # decode graphs, attention workspaces and staging buffers
_PIECE_BYTES = 256 << 10  # an allowance for what the driver keeps of one layer's graphs, at one size
# In fp32: the changed logits of the graphs' pool and of a step, and two more for four copies in 16 bits: the pool's,
# the graphs' output, a step's, and the rows that are ranked.
_LOGIT_COPIES = 4
# A CPU's memory is shared with all else on the host, and it cannot keep a larger pool busy.
_CPU_FRACTION = 0.25
_CPU_TOKENS = 32_768
# Piecewise graphs by default. A decode worker's prompts are short or rare, so its memory is better spent on KV cache.
_PIECEWISE_TOKENS, _PIECEWISE_TOKENS_ON_DECODE, _FEWEST_PIECEWISE_TOKENS = 16_384, 1024, 256
_PIECEWISE_FRACTION = 0.05  # of the KV pool, which they may cost


def piecewise_tokens(args: ServerArgs, context: BuildContext, layout: KVCacheLayout, chunk: int, requests: int) -> int:
    """The most tokens in a piecewise graph: a whole step, unless a flag or a shortage of memory says less."""
    tokens = min(chunk + requests * (context.config.block_tokens + args.max_drafts), requests * context.context_length)
    tokens = 0 if args.disable_cuda_graph else min(tokens, context.dispatcher.max_tokens or tokens)
    if args.cuda_graph_max_prefill_tokens is not None:
        return min(tokens, args.cuda_graph_max_prefill_tokens)
    only_decodes = args.mode is Mode.DECODE and not args.enable_pd_role_switch
    tokens = min(tokens, _PIECEWISE_TOKENS_ON_DECODE if only_decodes else _PIECEWISE_TOKENS)
    if platform_of(context.parameters.device).is_gpu:
        allowed_bytes, free_bytes = _gpu_room_bytes(args, context)
        free_bytes -= _workspace_bytes(args, context, layout, chunk, requests)
        spare_bytes = free_bytes - (1 - _PIECEWISE_FRACTION) * min(allowed_bytes, free_bytes)
        fitting = (size for size in piecewise_sizes(tokens) if _piecewise_bytes(context, size) <= spare_bytes)
        tokens = max([min(tokens, _FEWEST_PIECEWISE_TOKENS), *fitting])
    return tokens


def pool_size(
    args: ServerArgs,
    context: BuildContext,
    layout: KVCacheLayout,
    chunk: int,
    requests: int,
    piecewise: int,
    hisparse: FieldPlacement | None,
) -> tuple[int, int]:
    """The KV pool's blocks, beside the largest step of a DP rank, and how many requests may run with it.

    Call it once every rank has loaded its weights.
    """
    limit_tokens, platform = args.max_total_tokens, platform_of(context.parameters.device)
    free_bytes = free_host_bytes() // ranks_sharing(args, platform)
    if platform.is_gpu:
        workspace_bytes = _workspace_bytes(args, context, layout, chunk, requests)
        workspace_bytes += _piecewise_bytes(context, piecewise)
        budget_bytes = _gpu_budget_bytes(args, context, workspace_bytes)
    elif args.mem_fraction_static is not None:
        own_bytes = psutil.Process().memory_info().rss
        budget_bytes = int(args.mem_fraction_static * (free_bytes + own_bytes)) - own_bytes
    elif limit_tokens is None:
        budget_bytes, limit_tokens = int(_CPU_FRACTION * free_bytes), _CPU_TOKENS
    else:
        budget_bytes = int(_GPU_FRACTION * free_bytes)
    if hisparse is None:
        blocks = budget_bytes // layout.block_bytes
    else:  # on a CPU, the pool itself comes out of the same budget
        block_bytes = hisparse.block_bytes + layout.block_bytes * (not platform.is_gpu)
        blocks, requests = hisparse.divide(budget_bytes, requests, block_bytes)
    blocks -= FIRST_BLOCK
    if not layout.longest_request(blocks, layout.page_size):
        raise StartupError("No memory is left for the cache; raise --mem-fraction-static, or free the device's memory.")
    if limit_tokens is not None:
        if limit_tokens < layout.page_size:
            raise StartupError(
                f"--max-total-tokens {limit_tokens} is less than one page; raise it, or lower --page-size."
            )
        # A request of that length also needs its state, and the one that it is copied from.
        blocks = min(blocks, limit_tokens // layout.page_size * layout.page_blocks + 2 * layout.state_blocks)
    return blocks if hisparse is None else _fit_host_memory(args, layout, blocks), requests


def _fit_host_memory(args: ServerArgs, layout: KVCacheLayout, blocks: int) -> int:
    """Cuts HiSparse's pool to this rank's share of the host's memory."""
    room = int(_PINNED_FRACTION * free_host_bytes()) // len(args.local_ranks) // layout.block_bytes - FIRST_BLOCK
    if not layout.longest_request(room, layout.page_size):
        raise StartupError("No host memory is left for --enable-hisparse; free some, or leave the flag out.")
    if room < blocks:
        logger.warning("Host memory limits HiSparse to %d of %d tokens", *map(layout.tokens_in, (room, blocks)))
    return min(blocks, room)


def _gpu_room_bytes(args: ServerArgs, context: BuildContext) -> tuple[int, int]:
    """What `--mem-fraction-static` allows this rank beside its weights, and its share of what is free."""
    gpu = gpu_of(context.parameters.device)
    memory, sharing = gpu.memory(), ranks_sharing(args, gpu)
    allowed_bytes = (args.mem_fraction_static or _GPU_FRACTION) * (memory.total_bytes // sharing)
    return int(allowed_bytes) - memory.reserved_bytes, memory.free_bytes // sharing


def _gpu_budget_bytes(args: ServerArgs, context: BuildContext, workspace_bytes: int) -> int:
    allowed_bytes, free_bytes = _gpu_room_bytes(args, context)
    if workspace_bytes >= free_bytes:
        raise StartupError(
            f"Steps may need {workspace_bytes / 2**30:.1f} GiB, and the weights leave {free_bytes / 2**30:.1f}; lower "
            "--chunked-prefill-size or --max-running-requests, or free the GPU's memory."
        )
    return min(allowed_bytes, free_bytes - workspace_bytes)


def _workspace_bytes(args: ServerArgs, context: BuildContext, layout: KVCacheLayout, chunk: int, requests: int) -> int:
    config, itemsize, drafts = context.config, context.parameters.dtype.itemsize, args.max_drafts
    rows = requests * (config.block_tokens + drafts)
    logit_rows = min(rows, verified_limit(requests) if config.blocks is None else MAX_TOKENS_AT_ONCE)
    activation_bytes = (chunk + rows) * activations_per_token(config, context.shard, context.topology.dp) * itemsize
    if args.moe_a2a_backend == "deepep" and config.moe is not None:
        # In low-latency mode, however few the tokens, every expert has room for a rank's most. Graphs keep their own.
        slots = config.moe.experts + args.ep_num_redundant_experts
        room = slots * (context.dispatcher.max_graph_tokens or 0) // context.shard.count
        masked_bytes = room * 2 * (config.hidden_size + config.moe.intermediate_size) * itemsize
        activation_bytes = max(activation_bytes, masked_bytes) + masked_bytes * (not args.disable_cuda_graph)
    sampler_bytes = logit_rows * config.vocab_size * 4 * _LOGIT_COPIES
    sampler_bytes += max(SCRATCH_BYTES, scoring_bytes(config.vocab_size))
    row_entries = context.context_length + layout.page_blocks * len(layout.pages(0, context.context_length))
    table_bytes = 4 * (requests + 1) * max(row_entries, 2 * context.context_length)  # attention may copy a table
    if drafts and config.has_recurrent_layers:
        saved = recurrent_mixer(config).draft_elements(config, context.shard)
        table_bytes += rows * config.num_layers * saved * itemsize
    return activation_bytes + sampler_bytes + table_bytes + _GPU_SLACK_BYTES


def _piecewise_bytes(context: BuildContext, tokens: int) -> int:
    """The piecewise graphs' memory. Their pool keeps the largest step's activations, and lends them to no eager one."""
    if not tokens:
        return 0
    config = context.config
    buffers = 2 * config.residual_size * (1 + len(context.aux_layers))  # for their input and output
    routed = min(limit for limit in (tokens, context.dispatcher.max_graph_tokens) if limit is not None)
    with_experts = routed * activations_per_token(config, context.shard, context.topology.dp)
    elements = max(with_experts, tokens * activations_per_token(config, context.shard, dp_groups=0)) + tokens * buffers
    pieces = len(piecewise_sizes(tokens)) * len(config.stage_layers(context.rank_info))
    return elements * context.parameters.dtype.itemsize + pieces * _PIECE_BYTES
