"""From settings to an executor that is ready to run."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from baton.args import ServerArgs
from baton.core.config import CoreConfig
from baton.core.layout import Layout
from baton.errors import StartupError
from baton.executor.arena import Arena
from baton.executor.caches import CacheBinder
from baton.executor.capture import Capture
from baton.executor.device import choose_device
from baton.executor.drafters import NgramDrafter
from baton.executor.drafting import drafting_rules, plan_draft
from baton.executor.executor import Executor
from baton.executor.graph_plan import plan_graphs
from baton.executor.memory import StepLimits, capacity_blocks
from baton.executor.parts import Parts
from baton.executor.residence import Residence
from baton.executor.tables import RowTables
from baton.grammar import Vocabulary
from baton.layers.attention.select import choose_attention
from baton.models.base import Blueprint
from baton.models.cache_layout import CacheTypes, attention_shape, cache_layout
from baton.models.checkpoint import read_checkpoint
from baton.models.config import ModelConfig
from baton.models.draft.loader import load_draft
from baton.models.loader import load_model
from baton.models.parameters import Fp8Policy, Parameters
from baton.models.sizing import attention_tokens
from baton.models.updates import Updater
from baton.parallel.dispatch import Dispatcher, NoDispatch
from baton.parallel.dispatchers.meter import MeteredDispatcher
from baton.parallel.dispatchers.select import DispatchOptions, open_dispatcher
from baton.parallel.mesh import Mesh
from baton_kernel import Kernels, load_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    executor: Executor
    core_config: CoreConfig
    choices: dict[str, str]  # what was chosen for the flags that may be left to Baton
    updater: Updater
    residence: Residence
    meter: MeteredDispatcher | None


@torch.inference_mode()
def build_executor(
    args: ServerArgs,
    config: ModelConfig,
    folder: Path,
    capture: Capture | None = None,
    mesh: Mesh | None = None,
    vocabulary: Vocabulary | None = None,
) -> Built:
    """Every rank of the mesh must call it. `capture` replaces CUDA's graph capture, and grammars need a vocabulary."""
    mesh, is_dummy = mesh or Mesh(), args.load_format == "dummy"
    place, device = mesh.place, choose_device(args, mesh.place.rank % len(args.local_ranks))
    blueprint = _blueprint(args, config, folder, mesh, device)
    types = _cache_types(args, blueprint.parameters.dtype)
    if (draft := plan_draft(args, blueprint, folder, types)) is not None:
        blueprint = replace(blueprint, taps=draft.config.taps)
    layout = cache_layout(config, place, types, args.page_size, draft.field if draft else None)
    shapes = [attention_shape(config, place, types, group.window) for group in layout.groups if not group.recurrent]
    attention = choose_attention(args.attention_backend, device, shapes)
    model, draft_model = load_model(blueprint, None if is_dummy else folder), None
    if draft is not None and place.is_last_stage:
        draft_model = load_draft(draft.config, draft.blueprint, blueprint, model, is_dummy)
    core_config = _core_config(args, blueprint, layout, mesh)
    core_config = replace(core_config, drafting=drafting_rules(args, draft, layout, core_config))

    tables = RowTables(layout, core_config.max_running, core_config.context_length, device)
    binder = CacheBinder(Arena(layout, core_config.capacity_blocks, device, blueprint.kernels), tables, types)
    graphs = plan_graphs(args, blueprint, core_config, attention, capture)
    parts = Parts(blueprint, core_config, binder, attention, graphs)
    executor = parts.executor(model, mesh, vocabulary, args.return_original_logprob)
    if draft is not None and draft_model is not None:
        executor.drafter = parts.drafter(draft, draft_model, executor)
    elif args.most_drafts and place.is_last_stage:
        executor.drafter = NgramDrafter(tables)
    residence = Residence(blueprint.parameters, binder.arena, graphs.recorder)
    return Built(executor, core_config, _announce(parts), Updater(blueprint.parameters, config), residence, parts.meter)


def _announce(parts: Parts) -> dict[str, str]:
    """Logs what was chosen, and returns it by flag."""
    device, types, layout = parts.blueprint.parameters.device, parts.binder.types, parts.binder.arena.layout
    blocks, largest = parts.config.capacity_blocks, parts.graphs.largest
    logger.info(
        "%s in %s on %s, with %s attention and %s; the cache holds %d tokens in %.2f GiB",
        *(parts.blueprint.config.architecture, _name(types.activations), device, parts.attention),
        f"graphs up to batch {largest}" if largest else "no graphs",
        *(blocks // layout.page_blocks * layout.page_size, blocks * layout.block_bytes / 2**30),
    )
    return {
        "device": device.type,
        "dtype": _name(types.activations),
        "kv_cache_dtype": "fp8_e4m3" if types.pages.itemsize == 1 else _name(types.pages),
        "attention_backend": parts.attention,
    }


def _blueprint(args: ServerArgs, config: ModelConfig, folder: Path, mesh: Mesh, device: torch.device) -> Blueprint:
    context_length = args.context_length or config.context_length
    if context_length > config.context_length:
        raise StartupError(f"--context-length must be at most the model's {config.context_length}.")
    is_fused = device.type == "cuda" or args.attention_backend == "triton"
    kernels, dtype = load_kernels("triton" if is_fused else "torch"), _choose_dtype(args, config, device)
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
            decode_tokens=_per_dp_rank(args.max_running_requests, mesh) * (1 + args.most_drafts),
        )
        dispatcher = open_dispatcher(mesh, options)
    parameters, has_head = Parameters(device, dtype, stored, fp8), not args.is_embedding
    return Blueprint(config, parameters, kernels, context_length, has_head, mesh.place, mesh.attention, dispatcher)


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


def _core_config(args: ServerArgs, blueprint: Blueprint, layout: Layout, mesh: Mesh) -> CoreConfig:
    config, device, topology = blueprint.config, blueprint.parameters.device, mesh.place.topology
    on_cuda, step_tokens = device.type == "cuda", blueprint.dispatcher.most_tokens
    chunk = args.chunked_prefill_size or (8192 if on_cuda else 1024)
    chunk = blueprint.context_length if chunk < 0 else _per_dp_rank(chunk, mesh)
    rows = _per_dp_rank(args.max_running_requests, mesh)
    mesh.world.least(0, device)  # ranks that share a device must all have loaded before any counts what is free
    blocks = mesh.world.least(
        capacity_blocks(args, blueprint, layout, StepLimits(chunk, rows, args.most_drafts)), device
    )
    context_length = layout.longest_request(blocks, blueprint.context_length)
    if context_length < blueprint.context_length and args.max_total_tokens is None:
        logger.warning("The cache limits a request to %d tokens; --mem-fraction-static raises that", context_length)
    return CoreConfig(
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
        fallback_chunk_tokens=args.disaggregation_fallback_chunk_size or (512 if on_cuda else 32),
        max_fallback_tokens=args.disaggregation_max_fallback_tokens if args.disaggregation_fallback == "local" else 0,
    )
