"""The executor's construction: from a worker's flags to a loaded model, a KV pool and CUDA graphs."""

import logging
import math
from dataclasses import replace
from pathlib import Path

import torch

from baton.config.hisparse import read_hisparse
from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.kv_cache.layout import KVCacheLayout
from baton.device.platforms import Capture, Platform, gpu_of, platform_of
from baton.executor.cache_binder import CacheBinder
from baton.executor.cuda_graph import GraphRecorder, plan_graphs
from baton.executor.denoiser import Denoiser
from baton.executor.device import collective_backend
from baton.executor.draft_plan import DraftPlan, drafting_rules, plan_draft, with_trained_drafts
from baton.executor.executor import Executor
from baton.executor.grammar import GrammarManager
from baton.executor.hisparse import FieldPlacement, HiSparsePool, place_fields
from baton.executor.kv_pool import KVPool
from baton.executor.memory import piecewise_tokens, pool_size
from baton.executor.model_runner import ModelRunner
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Pooler, Sampler
from baton.executor.sampling_graphs import SamplingGraphs
from baton.executor.speculative import BlockDrafter, Drafter, ModelDrafter, NgramDrafter, StateRollback
from baton.executor.startup_checks import (
    GraphCheck,
    choose_gemms,
    choose_kernel_launch,
    choose_own_kernels,
    prove_kernels,
    trial_config,
)
from baton.layers.quantization.base import UNQUANTIZED, choose_quant_method
from baton.layers.quantization.packed import PackedMethod
from baton.models.config import ModelConfig
from baton.models.context import BuildContext
from baton.models.draft.base import Draft
from baton.models.draft.blocks import BlockDraft
from baton.models.draft.loader import load_draft
from baton.models.expert_location import initial_placements
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.hashing import Hasher
from baton.models.loader.weights import load_model
from baton.models.mixers import CacheTypes, attention_shape, attention_tokens, cache_layout, default_page_size
from baton.models.parameters import Parameters
from baton.models.pooling import check_pooling
from baton.parallel.groups import Mesh, Pipe
from baton.parallel.moe.base import Dispatcher, DispatchOptions, LocalDispatcher
from baton.parallel.moe.expert_map import ExpertMaps
from baton.parallel.moe.select import open_dispatcher
from baton.selection.all_reduce import choose_all_reduce
from baton.selection.attention import AttentionOperations
from baton.selection.kernels import KernelOperations
from baton.selection.selector import Selector
from baton.selection.timing import shared_timing_lock
from baton.utils.errors import StartupError
from baton.utils.grammar import Vocabulary
from baton.utils.modes import Mode
from baton_kernel import KernelKind, load_kernels
from baton_kernel.cpp.graph import GraphCapture
from baton_kernel.cpp.library import library

logger = logging.getLogger(__name__)

_SHAPING_FLAGS = (
    *("page_size", "quantization", "is_embedding", "moe_a2a_backend", "deepep_mode"),
    *("chunked_prefill_size", "context_length", "max_total_tokens", "max_running_requests"),
    *("enable_hisparse", "hisparse_config", "ep_num_redundant_experts", "maps_experts", "counts_experts"),
)
_TRIAL_HOT_ROWS = 4  # the others read the pool itself, so that both ways are checked


class ExecutorBuilder:
    """Loads a rank's models, chooses their kernels, and puts an executor together around them.

    Every rank of the mesh must take the same steps with it, since they run collectives.
    """

    def __init__(
        self, args: ServerArgs, config: ModelConfig, folder: Path, mesh: Mesh, selector: Selector, hasher: Hasher
    ) -> None:
        self._args = args = with_trained_drafts(args, folder)
        self._mesh, self._selector, self._platform = mesh, selector, selector.platform
        rank_info, platform, is_dummy = mesh.rank_info, selector.platform, args.load_format == "dummy"
        self._dtype = dtype = _choose_dtype(args, config, platform)
        self._own_kind = own_kind = choose_own_kernels(selector, args, dtype, mesh.rank_info.rank)
        context = _build_context(args, config, folder, mesh, platform.device, dtype, own_kind)
        if args.maps_experts:
            redundant, ranks = args.ep_num_redundant_experts, args.topology.ep
            placements = initial_placements(args.init_expert_location, config, redundant, ranks)
            maps = ExpertMaps(placements, mesh, args.counts_experts, platform.device)
            if args.enable_eplb:
                maps.connect()
            context = replace(context, expert_maps=maps)
        self._types = types = _cache_types(args, dtype)
        if (draft := plan_draft(args, context, folder, types, mesh)) is not None:
            context = replace(context, aux_layers=draft.config.aux_layers)
        self.context = context
        page_size = args.page_size or default_page_size(config, types)
        page_size += -page_size % config.block_tokens  # or a page would depend on the tokens of the next
        self._layout = layout = cache_layout(config, rank_info, types, page_size, draft.fields if draft else ())
        options, self._hisparse = read_hisparse(args.enable_hisparse, args.hisparse_config), None
        if options is not None:
            self._hisparse = place_fields(options, layout, types, config, draft.config.config if draft else None)

        choose_kernel_launch(selector, dtype)
        self._shapes = f"{_shapes(args, context, types, draft)} {_chosen(selector)}"
        choose_all_reduce(selector, args, mesh, dtype)
        windows = [group.window for group in layout.groups if not group.recurrent]
        layers = [shape for window in windows if (shape := attention_shape(config, rank_info, types, window))]
        self._attention = AttentionOperations(selector, args.attention_backend, layers, self._shapes, own_kind)
        # DeepGEMM waits for nvcc at a first start, which only DeepEP's FP8 experts repay.
        unwanted = (
            () if args.moe_a2a_backend == "deepep" and context.parameters.quant.takes_fp8_tokens else ("deep_gemm",)
        )
        self._kernels = KernelOperations(selector, context.kernels, dtype, self._shapes, own_kind, unwanted)
        self._draft: tuple[DraftPlan, Draft] | None = None
        with shared_timing_lock(platform):
            self._target = load_model(context, None if is_dummy else folder, hasher)
            if draft is not None and rank_info.is_last_stage:
                self._draft = draft, load_draft(draft.config, draft.context, context, self._target, is_dummy)
        limits, self._piecewise_tokens = _divide_memory(args, context, layout, mesh, self._hisparse, draft)
        drafting = drafting_rules(args, draft, layout, limits)
        # A step cannot be planned before the last one has said how many drafts to verify. Pipelines wait anyway.
        depth = 1 if drafting.cuts_drafts and args.writes_replies and limits.stages == 1 else limits.depth
        self.scheduler_config = replace(limits, drafting=drafting, depth=depth)
        self.recorder: GraphRecorder | None = None  # of the graphs, once they have passed their check

    def build(self, capture: Capture | None, vocabulary: Vocabulary | None) -> Executor:
        """Checks the kernels in a small executor, and then builds the real one, with CUDA graphs if they pass too."""
        selector, platform = self._selector, self._platform
        small = trial_config(self.scheduler_config, self._layout, self._mesh.world, platform.device, self._own_kind)

        def trial_executor() -> Executor:
            return self._executor(self._allocate(small, is_trial=True), None, None)

        prove_kernels(selector, self._kernels, self._attention, small, trial_executor)
        choose_gemms(selector, self.context, not self._args.writes_replies)
        platform.release_cached_memory()  # or the KV pool would not find its room in one piece
        with shared_timing_lock(platform):
            binder = self._allocate(self.scheduler_config)
            return self._with_graphs(binder, capture, vocabulary) or self._executor(binder, None, vocabulary)

    def announce(self) -> dict[str, str | int]:
        """Logs what was chosen for the flags that may be left to Baton, and returns it by flag."""
        args, device, types, layout = self._args, self._platform.device, self._types, self._layout
        blocks, attention = self.scheduler_config.capacity_blocks, self._attention.name
        place = device if self._platform.is_gpu else f"{torch.get_num_threads()} CPU threads"
        logger.info(
            "%s computes in %s on %s, with %s attention and %s; the weights take %.2f GiB, and the cache holds %d "
            "tokens in %.2f GiB",
            *(self.context.config.architecture, _name(types.activations), place, attention),
            *(self.recorder or "no graphs", self.context.parameters.size_bytes / 2**30),
            *(layout.tokens_in(blocks), blocks * layout.block_bytes / 2**30),
        )
        if (hisparse := self._hisparse) is not None:
            rows = self.scheduler_config.max_running
            logger.info(
                "HiSparse keeps that cache in host memory; on the device it mirrors %.2f GiB, and hot buffers of %d "
                "keys take %.2f GiB for %d running requests",
                *(blocks * hisparse.block_bytes / 2**30, hisparse.buffer_size, rows * hisparse.row_bytes / 2**30, rows),
            )
        return {
            "device": device.type,
            "dtype": _name(types.activations),
            "kv_cache_dtype": "fp8_e4m3" if types.pages.itemsize == 1 else _name(types.pages),
            "attention_backend": attention,
            "page_size": layout.page_size,
            "max_running_requests": args.max_running_requests or args.requests_per_dp_rank * args.topology.dp,
        }

    def _allocate(self, config: SchedulerConfig, is_trial: bool = False) -> CacheBinder:
        device, blocks, kernels = self._platform.device, config.capacity_blocks, self.context.kernels
        table = RequestTable(self._layout, config.max_running, config.context_length, device)
        if self._hisparse is None:
            kv_pool = KVPool(self._layout, blocks, device, kernels, is_poisoned=is_trial)
        else:
            rows = min(config.max_running, _TRIAL_HOT_ROWS) if is_trial else config.max_running
            kv_pool = HiSparsePool(
                self._hisparse, blocks, rows, device, kernels, self._args.decode_log_interval, is_trial
            )
        return CacheBinder(kv_pool, table, self._types, self._attention)

    def _with_graphs(
        self, binder: CacheBinder, capture: Capture | None, vocabulary: Vocabulary | None
    ) -> Executor | None:
        """An executor with graphs, or None if there are to be none or they fail their check."""
        args, selector, config = self._args, self._selector, self.scheduler_config
        is_cpp = capture is None and self._own_kind == "cpp" and self.context.topology.tp == 1
        if is_cpp:
            # Each graph would keep all the temporaries of a reference that stands in for a kernel.
            capture = None if any(choice.rejected for choice in selector.choices().values()) else GraphCapture()
        elif capture is None and collective_backend(args, self._platform) == "nccl":  # gloo cannot be captured
            capture = gpu_of(self._platform.device).graph_capture()
        if capture is None or args.disable_cuda_graph:
            return None
        limits = args.mode, args.writes_replies, args.cuda_graph_max_bs, self._piecewise_tokens
        check = GraphCheck(selector, capture, f"{self._shapes} {_chosen(selector)} {limits}")
        recorder = plan_graphs(
            args, self.context, config, self._piecewise_tokens, check.capture, selector.graph_breakers(), is_cpp
        )
        # Another pipeline stage may have other operations.
        if not (selector.on_every_rank(recorder is not None) and check.holds()):
            return None
        executor = self._executor(binder, recorder, vocabulary)
        self._platform.release_cached_memory()  # what the capture's stream has cached would serve no other
        if not check.passes(executor, config, self._dtype, self._mesh.world.size):
            return None
        self.recorder = recorder
        return executor

    def _executor(self, binder: CacheBinder, recorder: GraphRecorder | None, vocabulary: Vocabulary | None) -> Executor:
        context, table, dp_groups = self.context, binder.table, self.context.topology.dp
        pipe = Pipe(self._mesh, context.config.residual_size * (1 + len(context.aux_layers)), self._dtype, table.device)
        caches, blocks = binder.bind_target(context, self._args.max_drafts), context.config.blocks
        target = ModelRunner(self._target, table, caches, context.dispatcher)
        sampler = Sampler(table, context.kernels, self._args.return_original_logprob)
        if recorder is not None:
            target.capture(recorder, dp_groups, pipe.empty if pipe.has_input else None, with_logits=recorder.samples)
            if recorder.samples and target.graphs is not None and blocks is None:
                sampler.graphs = SamplingGraphs(target.graphs, table.tokens, context.kernels, recorder)
        executor = Executor(binder.kv_pool, table, target, pipe, dp_groups, sampler if context.has_head else Pooler())
        if vocabulary and not pipe.has_output:
            executor.grammars = GrammarManager(vocabulary, table.device)
        if blocks is not None:
            algorithm = self._args.diffusion_algorithm()
            executor.denoiser = Denoiser(table, sampler, blocks, algorithm, context.topology.pp > 1)
        if caches.max_drafts:
            executor.rollback = StateRollback(self._target, table, caches, recorder)
        if self._draft is not None:
            executor.drafter = self._model_drafter(*self._draft, binder, recorder, sampler)
        elif self._args.max_drafts and context.rank_info.is_last_stage:
            executor.drafter = NgramDrafter(table)
        return executor

    def _model_drafter(
        self, draft: DraftPlan, model: Draft, binder: CacheBinder, recorder: GraphRecorder | None, sampler: Sampler
    ) -> Drafter:
        context, drafting, table = draft.context, self.scheduler_config.drafting, binder.table
        caches = binder.bind_draft(context, first_layer=self.context.config.num_layers)
        runner = ModelRunner(model, table, caches, context.dispatcher, token_shift=drafting.reads_next_token)
        width = context.config.hidden_size if isinstance(model, BlockDraft) else context.config.residual_size
        features = torch.empty((0, width), dtype=self._dtype, device=table.device)
        if not isinstance(model, BlockDraft):
            if recorder is not None:
                incoming = features if draft.config.reads_hidden else None
                runner.capture(recorder, context.topology.dp, incoming, with_logits=False)
            return ModelDrafter(model, runner, sampler, drafting, draft.config.shares_experts)
        writer = ModelRunner(model, table, replace(caches, backends=[]), LocalDispatcher())  # it runs no experts
        if recorder is not None:  # it runs no prompts, and writes their cache in a few launches
            for each, dp_groups, incoming in ((writer, 1, features), (runner, context.topology.dp, None)):
                each.capture(replace(recorder, piecewise_tokens=0), dp_groups, incoming, with_logits=False)
        return BlockDrafter(model, draft.config, writer, runner, sampler)


def _shapes(args: ServerArgs, context: BuildContext, types: CacheTypes, draft: DraftPlan | None) -> str:
    """A key for all that decides which kernel calls a rank's steps make."""
    flags = [getattr(args, name) for name in _SHAPING_FLAGS]
    stored = sorted({tensor.dtype for tensor in context.parameters.stored.values()})
    return repr((context.config, stored, context.rank_info, types, draft and draft.config, args.max_drafts, flags))


def _chosen(selector: Selector) -> dict[str, str]:
    return {operation: choice.implementation for operation, choice in selector.choices().items()}


def _build_context(
    args: ServerArgs,
    config: ModelConfig,
    folder: Path,
    mesh: Mesh,
    device: torch.device,
    dtype: torch.dtype,
    own_kind: KernelKind,
) -> BuildContext:
    length = args.context_length or config.context_length
    if length > config.context_length:
        raise StartupError(f"--context-length must be at most the model's {config.context_length}.")
    length += -length % config.block_tokens
    if args.is_embedding:
        check_pooling(folder)
    # The references stand in until faster kernels have been proved.
    kernels, is_dummy = load_kernels("torch"), args.load_format == "dummy"
    stored = {} if is_dummy else read_checkpoint(folder, config)
    for_quantized = None if own_kind == "torch" else kernels
    panel_rows = library().panel_rows if own_kind == "cpp" else 0
    quant = choose_quant_method(config.quant_config, args.quantization, for_quantized, is_dummy, panel_rows)
    dispatcher: Dispatcher = LocalDispatcher()
    if (moe := config.moe) is not None:
        options = DispatchOptions(
            backend=args.moe_a2a_backend,
            mode=args.deepep_mode,
            experts=moe.experts + args.ep_num_redundant_experts,
            top_k=moe.top_k,
            hidden_size=config.hidden_size,
            dtype=dtype,
            device=device,
            kernels=kernels,
            fp8_experts=quant.takes_fp8_tokens,
            decode_tokens=args.requests_per_dp_rank * (config.block_tokens + args.max_drafts),
        )
        dispatcher = open_dispatcher(mesh, options)
    unquantized = PackedMethod(kernels=kernels) if own_kind == "cpp" else UNQUANTIZED
    parameters, has_head = Parameters(device, dtype, stored, quant, unquantized, config.dtype), not args.is_embedding
    context = BuildContext(config, parameters, kernels, length, has_head, mesh.rank_info, mesh.attention, dispatcher)
    context = replace(context, has_fp8_cache=_cache_types(args, dtype).pages.itemsize == 1)
    return context if args.enable_dp_lm_head else replace(context, head_dp_group=mesh.dp)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_dtype(args: ServerArgs, config: ModelConfig, platform: Platform) -> torch.dtype:
    name = args.dtype
    if name == "auto":
        # A CPU computes fastest in fp32. Its own kernels still keep the weights in the checkpoint's 16 bits.
        name = "float32" if not platform.is_gpu else "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _cache_types(args: ServerArgs, dtype: torch.dtype) -> CacheTypes:
    if args.kv_cache_dtype in ("bf16", "bfloat16") and dtype != torch.bfloat16:
        raise StartupError(f"--kv-cache-dtype {args.kv_cache_dtype} needs --dtype bfloat16; or leave it at auto.")
    pages = torch.float8_e4m3fn if args.kv_cache_dtype == "fp8_e4m3" else dtype
    return CacheTypes(dtype, pages, getattr(torch, args.mamba_ssm_dtype))


def _divide_memory(
    args: ServerArgs,
    context: BuildContext,
    layout: KVCacheLayout,
    mesh: Mesh,
    hisparse: FieldPlacement | None = None,
    draft: DraftPlan | None = None,
) -> tuple[SchedulerConfig, int]:
    """Returns the scheduler's limits, and the most tokens in a piecewise graph. All ranks get the same."""
    config, device, topology = context.config, context.parameters.device, mesh.topology
    on_gpu, step_tokens = platform_of(device).is_gpu, context.dispatcher.max_tokens
    chunk = args.per_dp_rank(args.chunked_prefill_size, 8192 if on_gpu else 1024)
    chunk = context.context_length if args.chunked_prefill_size == -1 else chunk
    rows = args.requests_per_dp_rank
    # Ranks that share a device must all have loaded before any counts what is free.
    mesh.world.all_reduce_min(0, device)
    piecewise = mesh.world.all_reduce_min(piecewise_tokens(args, context, layout, chunk, rows), device)
    sizes = pool_size(args, context, layout, chunk, rows, piecewise, hisparse)
    blocks, rows = (mesh.world.all_reduce_min(size, device) for size in sizes)
    context_length = layout.longest_request(blocks, context.context_length)
    if context_length < context.context_length and args.max_total_tokens is None:
        logger.warning("The cache limits a request to %d tokens; --mem-fraction-static raises that", context_length)
    # Every running request's block goes through the dispatcher at once, be it the model's or its draft's.
    block = (draft.config.config if draft and draft.config.shares_experts else config).block_tokens
    limits = SchedulerConfig(
        capacity_blocks=blocks,
        vocab_size=config.vocab_size,
        context_length=context_length,
        max_running=min(rows, step_tokens // block) if step_tokens else rows,
        chunk_tokens=chunk,
        depth=topology.pp + (not args.disable_overlap_schedule),
        stages=topology.pp,
        max_step_tokens=step_tokens,
        dp_ranks=topology.dp_ranks,
        attention_tokens=attention_tokens(config),
        block_tokens=config.block_tokens,
        reuse_prefixes=not args.disable_radix_cache,
        headroom_tokens=args.num_reserved_decode_tokens,
        preempts_above=math.inf if args.disable_priority_preemption else args.priority_scheduling_preemption_threshold,
        is_decode_worker=args.mode is Mode.DECODE,
        fallback_chunk_tokens=args.disaggregation_fallback_chunk_size or (512 if on_gpu else 32),
        max_fallback_tokens=args.disaggregation_max_fallback_tokens if args.disaggregation_fallback == "local" else 0,
    )
    return limits, piecewise
