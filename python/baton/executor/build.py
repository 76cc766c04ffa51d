"""From settings to an executor that is ready to run."""

import logging
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from baton.config.server_args import ServerArgs
from baton.core.config import SchedulerConfig
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.messages import KernelChoice
from baton.device.platforms import Capture, Platform, gpu_of, platform_of
from baton.executor.cuda_graph import GraphPlan, plan_graphs
from baton.executor.device import choose_platform, collective_backend
from baton.executor.executor import Executor
from baton.executor.grammar import GrammarManager
from baton.executor.kv_pool import CacheBinder, KVPool
from baton.executor.memory import MemorySaver, StepLimits, capacity_blocks
from baton.executor.model_runner import DecodeGraphs, Forward, Runner
from baton.executor.request_table import RequestTable
from baton.executor.sampler import Pooler, Sampler, SamplingGraphs
from baton.executor.speculative import DraftPlan, ModelDrafter, NgramDrafter, StateRollback, drafting_rules, plan_draft
from baton.executor.startup_checks import GraphCheck, choose_gemms, choose_kernel_launch, prove_kernels, trial_config
from baton.models.cache_layout import CacheTypes, attention_shape, cache_layout
from baton.models.config import ModelConfig
from baton.models.context import BuildContext
from baton.models.decoder.model import Decoder
from baton.models.draft.base import Draft
from baton.models.draft.loader import load_draft
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.digest import Terms
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.updates import Updater
from baton.models.loader.weights import load_model
from baton.models.parameters import Fp8Policy, Parameters
from baton.models.pooling import check_pooling
from baton.models.sizing import attention_tokens
from baton.parallel.groups import GroupCoordinator, Mesh, Pipe
from baton.parallel.moe.base import Dispatcher, NoDispatch
from baton.parallel.moe.select import DispatchOptions, open_dispatcher
from baton.parallel.moe.stats import MeteredDispatcher
from baton.selection.attention import AttentionOperations
from baton.selection.kernels import KernelOperations
from baton.selection.selector import Selector
from baton.selection.timing import keeping_busy
from baton.utils.errors import StartupError
from baton.utils.grammar import Vocabulary
from baton.utils.modes import Mode
from baton_kernel import Kernels, load_kernels


@dataclass(frozen=True)
class Parts:
    context: BuildContext
    config: SchedulerConfig
    binder: CacheBinder
    graphs: GraphPlan

    @property
    def meter(self) -> MeteredDispatcher | None:
        dispatcher = self.context.dispatcher
        return dispatcher if isinstance(dispatcher, MeteredDispatcher) else None

    def executor(self, model: Decoder, mesh: Mesh, vocabulary: Vocabulary | None, original_logprobs: bool) -> Executor:
        context, tables = self.context, self.binder.tables
        parameters, width = context.parameters, context.config.hidden_size * (1 + len(context.aux_layers))
        pipe = Pipe(mesh, width, parameters.dtype, parameters.device)
        caches = self.binder.target(context.config, mesh.place, self.config.drafting.max_drafts)
        incoming = pipe.empty if pipe.has_input else None
        target = self._runner(Forward(model, tables, caches), incoming, with_logits=self.graphs.samples, is_shared=True)
        sampler = Sampler(tables, context.kernels, original_logprobs)
        if self.graphs.samples and target.graphs is not None and self.graphs.recorder is not None:
            sampler.graphs = SamplingGraphs(target.graphs, tables.tokens, context.kernels, self.graphs.recorder)
        return Executor(
            self.binder.kv_pool,
            target,
            pipe,
            mesh.place.topology.dp,
            sampler if context.has_head else Pooler(),
            GrammarManager(vocabulary, parameters.device) if vocabulary and not pipe.has_output else None,
            draft_inputs=StateRollback(model, tables, caches, self.graphs.largest, self.graphs.recorder)
            if caches.max_drafts
            else None,
        )

    def drafter(self, draft: DraftPlan, model: Draft, executor: Executor) -> ModelDrafter:
        config, drafting = draft.config.config, self.config.drafting
        caches = self.binder.draft(config, draft.context.place)
        forward = Forward(model, self.binder.tables, caches, token_shift=drafting.reads_next_token)
        incoming = executor.pipe.empty.new_empty((0, config.hidden_size)) if draft.config.reads_hidden else None
        runner = self._runner(forward, incoming, with_logits=False, is_shared=draft.shares_experts)
        assert isinstance(executor.sampler, Sampler)
        return ModelDrafter(model, runner, executor.sampler, drafting, draft.shares_experts)

    def _runner(self, forward: Forward, incoming: Tensor | None, with_logits: bool, is_shared: bool) -> Runner:
        graphs, groups = None, self.context.place.topology.dp if is_shared else 1
        if self.graphs.recorder is not None:
            graphs = DecodeGraphs(forward, self.graphs.largest, groups, self.graphs.recorder, incoming, with_logits)
        before_pass = self.meter.begin_step if self.meter and is_shared else lambda token_counts: None
        return Runner(forward, graphs, self.graphs.prompt_tokens, before_pass)


logger = logging.getLogger(__name__)

_SHAPING_FLAGS = (
    *("page_size", "quantization", "is_embedding", "moe_a2a_backend", "deepep_mode"),
    *("chunked_prefill_size", "context_length", "max_total_tokens", "max_running_requests"),
)


@dataclass(frozen=True)
class Built:
    executor: Executor
    core_config: SchedulerConfig
    choices: dict[str, str]  # what was chosen for the flags that may be left to Baton
    kernels: dict[str, KernelChoice]
    terms: Terms  # of the hashes of the weights that it has loaded
    updater: Updater
    memory_saver: MemorySaver
    meter: MeteredDispatcher | None


@dataclass(frozen=True)
class _Models:
    """They are loaded once, and can run in several executors."""

    args: ServerArgs
    mesh: Mesh
    context: BuildContext
    target: Decoder
    draft: tuple[DraftPlan, Draft] | None
    layout: KVCacheLayout
    types: CacheTypes
    attention: AttentionOperations

    def parts(self, config: SchedulerConfig, is_poisoned: bool = False) -> Parts:
        """With a pool of their own, and no graphs."""
        device, layout = self.context.parameters.device, self.layout
        tables = RequestTable(layout, config.max_running, config.context_length, device)
        kv_pool = KVPool(layout, config.capacity_blocks, device, self.context.kernels, is_poisoned)
        return Parts(self.context, config, CacheBinder(kv_pool, tables, self.types, self.attention), GraphPlan())

    def executor(self, parts: Parts, vocabulary: Vocabulary | None = None) -> Executor:
        executor = parts.executor(self.target, self.mesh, vocabulary, self.args.return_original_logprob)
        if self.draft is not None:
            executor.drafter = parts.drafter(*self.draft, executor)
        elif self.args.max_drafts and self.mesh.place.is_last_stage:
            executor.drafter = NgramDrafter(parts.binder.tables)
        return executor


@torch.inference_mode()
def build_executor(
    args: ServerArgs,
    config: ModelConfig,
    folder: Path,
    capture: Capture | None = None,
    mesh: Mesh | None = None,
    vocabulary: Vocabulary | None = None,
    selector_type: Callable[[Platform, GroupCoordinator, float], Selector] = Selector,
) -> Built:
    """Every rank of the mesh must call it. `capture` replaces the GPU's graphs, and grammars need a vocabulary."""
    mesh, is_dummy = mesh or Mesh(), args.load_format == "dummy"
    place, platform = mesh.place, choose_platform(args, mesh.place.rank % len(args.local_ranks))
    context = _build_context(args, config, folder, mesh, platform)
    dtype = context.parameters.dtype
    types = _cache_types(args, dtype)
    if (draft := plan_draft(args, context, folder, types, mesh)) is not None:
        context = replace(context, aux_layers=draft.config.aux_layers)
    layout = cache_layout(config, place, types, args.page_size, draft.field if draft else None)

    choose_kernel_launch(selector := selector_type(platform, mesh.world, _tuning_seconds()), dtype)
    shapes = f"{_shapes(args, context, types, draft)} {_chosen(selector)}"
    layers = [attention_shape(config, place, types, group.window) for group in layout.groups if not group.recurrent]
    has_triton = _runs_triton(args, platform)
    attention = AttentionOperations(selector, args.attention_backend, layers, shapes, has_triton)
    kernels = KernelOperations(selector, context.kernels, dtype, shapes, has_triton)
    hasher = Hasher(sharing := Sharing.of(place, len(args.local_ranks)))
    with keeping_busy(platform):
        target, drafting = load_model(context, None if is_dummy else folder, hasher), None
        if draft is not None and place.is_last_stage:
            drafting = draft, load_draft(draft.config, draft.context, context, target, is_dummy)
    models = _Models(args, mesh, context, target, drafting, layout, types, attention)
    core_config = _core_config(args, context, layout, mesh)
    core_config = replace(core_config, drafting=drafting_rules(args, draft, layout, core_config))

    small = trial_config(core_config, layout, mesh.world, platform.device)
    prove_kernels(selector, kernels, attention, small, lambda: models.executor(models.parts(small, is_poisoned=True)))
    choose_gemms(selector, context)
    platform.release_cached_memory()  # or the KV pool would not find its room in one piece
    with keeping_busy(platform):
        parts, executor = _with_graphs(models, models.parts(core_config), selector, shapes, capture, vocabulary)
    terms, updater = hasher.finish(), Updater(context.parameters, config, sharing)
    memory_saver = MemorySaver(context.parameters, executor.kv_pool, parts.graphs.recorder)
    return Built(executor, core_config, _announce(parts), selector.choices(), terms, updater, memory_saver, parts.meter)


def _with_graphs(
    models: _Models,
    plain: Parts,
    selector: Selector,
    shapes: str,
    capture: Capture | None,
    vocabulary: Vocabulary | None,
) -> tuple[Parts, Executor]:
    """Or without them, if they fail. Gloo cannot be captured."""
    args, context, platform = models.args, models.context, selector.platform
    if capture is None and collective_backend(args, platform) == "nccl":
        capture = gpu_of(platform.device).graph_capture()
    if capture is not None and not args.disable_cuda_graph and not args.is_embedding:
        limits = args.mode, args.cuda_graph_max_bs, args.cuda_graph_max_prefill_tokens
        proof = GraphCheck(selector, capture, f"{shapes} {_chosen(selector)} {limits}")
        graphs = plan_graphs(args, context, plain.config, proof.capture, selector.graph_breakers())
        # Another pipeline stage may have other operations.
        if selector.on_every_rank(graphs.recorder is not None) and proof.holds():
            executor = models.executor(parts := replace(plain, graphs=graphs), vocabulary)
            if proof.passes(executor, plain.config, context.parameters.dtype, models.mesh.world.size):
                return parts, executor
    return plain, models.executor(plain, vocabulary)


def _shapes(args: ServerArgs, context: BuildContext, types: CacheTypes, draft: DraftPlan | None) -> str:
    """All that decides which calls a rank's steps make."""
    flags = [getattr(args, name) for name in _SHAPING_FLAGS]
    return repr((context.config, context.place, types, draft and draft.config, args.max_drafts, flags))


def _chosen(selector: Selector) -> dict[str, str]:
    return {operation: choice.implementation for operation, choice in selector.choices().items()}


def _runs_triton(args: ServerArgs, platform: Platform) -> bool:
    """On a CPU it can only be interpreted, for tests."""
    return platform.is_gpu or args.attention_backend == "triton"


def _tuning_seconds() -> int:
    text = os.environ.get("BATON_TUNING_SECONDS", "15")
    if not text.isdecimal():
        raise StartupError(f"BATON_TUNING_SECONDS must be a whole number of seconds, not {text!r}.")
    return int(text)


def _announce(parts: Parts) -> dict[str, str]:
    """Logs what was chosen, and returns it by flag."""
    device, types, layout = parts.context.parameters.device, parts.binder.types, parts.binder.kv_pool.layout
    blocks, largest, attention = parts.config.capacity_blocks, parts.graphs.largest, parts.binder.attention.name
    logger.info(
        "%s in %s on %s, with %s attention and %s; the cache holds %d tokens in %.2f GiB",
        *(parts.context.config.architecture, _name(types.activations), device, attention),
        f"graphs up to batch {largest}" if largest else "no graphs",
        *(blocks // layout.page_blocks * layout.page_size, blocks * layout.block_bytes / 2**30),
    )
    return {
        "device": device.type,
        "dtype": _name(types.activations),
        "kv_cache_dtype": "fp8_e4m3" if types.pages.itemsize == 1 else _name(types.pages),
        "attention_backend": attention,
    }


def _build_context(args: ServerArgs, config: ModelConfig, folder: Path, mesh: Mesh, platform: Platform) -> BuildContext:
    context_length = args.context_length or config.context_length
    if context_length > config.context_length:
        raise StartupError(f"--context-length must be at most the model's {config.context_length}.")
    if args.is_embedding:
        check_pooling(folder)
    device, is_fused = platform.device, _runs_triton(args, platform)
    # The references stand in until faster kernels have been proved.
    kernels, dtype = load_kernels("torch"), _choose_dtype(args, config, device)
    stored = {} if args.load_format == "dummy" else read_checkpoint(folder, config)
    fp8 = _fp8_policy(args, config, kernels if is_fused else None)
    dispatcher: Dispatcher = NoDispatch()
    if (moe := config.moe) is not None:
        options = DispatchOptions(
            backend=args.moe_a2a_backend,
            mode=args.deepep_mode,
            experts=moe.experts,
            top_k=moe.top_k,
            hidden_size=config.hidden_size,
            dtype=dtype,
            device=device,
            kernels=kernels,
            fp8_experts=is_fused and (fp8.quantizes or config.fp8_block is not None) and fp8.block[1] == 128,
            decode_tokens=_per_dp_rank(args.max_running_requests, mesh) * (1 + args.max_drafts),
        )
        dispatcher = open_dispatcher(mesh, options)
    parameters, has_head = Parameters(device, dtype, stored, fp8), not args.is_embedding
    return BuildContext(config, parameters, kernels, context_length, has_head, mesh.place, mesh.attention, dispatcher)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _choose_dtype(args: ServerArgs, config: ModelConfig, device: torch.device) -> torch.dtype:
    name = args.dtype
    if name == "auto":
        # On a CPU the 16-bit types win only for a single stream, and are several times slower for a batch.
        name = "float32" if device.type == "cpu" else "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _fp8_policy(args: ServerArgs, config: ModelConfig, kernels: Kernels | None) -> Fp8Policy:
    if config.fp8_block is None:
        return Fp8Policy(quantizes=args.quantization == "fp8", kernels=kernels)
    return Fp8Policy(config.fp8_block, quantizes=args.load_format == "dummy", kernels=kernels)


def _cache_types(args: ServerArgs, dtype: torch.dtype) -> CacheTypes:
    if args.kv_cache_dtype in ("bf16", "bfloat16") and dtype != torch.bfloat16:
        raise StartupError(f"--kv-cache-dtype {args.kv_cache_dtype} needs --dtype bfloat16; or leave it at auto.")
    pages = torch.float8_e4m3fn if args.kv_cache_dtype == "fp8_e4m3" else dtype
    return CacheTypes(dtype, pages, getattr(torch, args.mamba_ssm_dtype))


def _per_dp_rank(setting: int, mesh: Mesh) -> int:
    """Attention groups share a stage's limits; replicas each have their own."""
    return max(1, setting // mesh.place.topology.dp)


def _core_config(args: ServerArgs, context: BuildContext, layout: KVCacheLayout, mesh: Mesh) -> SchedulerConfig:
    config, device, topology = context.config, context.parameters.device, mesh.place.topology
    on_gpu, step_tokens = platform_of(device).is_gpu, context.dispatcher.max_tokens
    chunk = args.chunked_prefill_size or (8192 if on_gpu else 1024)
    chunk = context.context_length if chunk < 0 else _per_dp_rank(chunk, mesh)
    rows = _per_dp_rank(args.max_running_requests, mesh)
    mesh.world.all_reduce_min(
        0, device
    )  # ranks that share a device must all have loaded before any counts what is free
    blocks = mesh.world.all_reduce_min(
        capacity_blocks(args, context, layout, StepLimits(chunk, rows, args.max_drafts)), device
    )
    context_length = layout.longest_request(blocks, context.context_length)
    if context_length < context.context_length and args.max_total_tokens is None:
        logger.warning("The cache limits a request to %d tokens; --mem-fraction-static raises that", context_length)
    return SchedulerConfig(
        capacity_blocks=blocks,
        vocab_size=config.vocab_size,
        context_length=context_length,
        max_running=min(rows, step_tokens or rows),
        chunk_tokens=chunk,
        depth=topology.pp + (not args.disable_overlap_schedule),
        stages=topology.pp,
        max_step_tokens=step_tokens,
        dp_ranks=topology.dp_ranks,
        attention_tokens=attention_tokens(config),
        reuse_prefixes=not args.disable_radix_cache,
        headroom_tokens=args.num_reserved_decode_tokens,
        preempts_above=math.inf if args.disable_priority_preemption else args.priority_scheduling_preemption_threshold,
        is_decode_worker=args.mode is Mode.DECODE,
        fallback_chunk_tokens=args.disaggregation_fallback_chunk_size or (512 if on_gpu else 32),
        max_fallback_tokens=args.disaggregation_max_fallback_tokens if args.disaggregation_fallback == "local" else 0,
    )
