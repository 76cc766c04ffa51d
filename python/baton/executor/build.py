"""From settings to an executor that is ready to run."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.args import ServerArgs
from baton.core.config import CoreConfig
from baton.errors import StartupError
from baton.executor.arena import Arena
from baton.executor.caches import LayerCaches
from baton.executor.executor import Executor
from baton.executor.forward import Forward
from baton.executor.graphs import Capture, CudaCapture, DecodeGraphs
from baton.executor.memory import capacity_blocks
from baton.executor.pooler import Pooler
from baton.executor.sampler import Sampler
from baton.executor.tables import RowTables
from baton.layers.attention.select import choose_attention
from baton.models.base import Blueprint
from baton.models.cache_layout import CacheTypes, attention_shape, cache_layout
from baton.models.checkpoint import read_checkpoint, weights_digest
from baton.models.config import ModelConfig
from baton.models.loader import load_model
from baton.models.parameters import Fp8Policy, Parameters
from baton_kernel import Kernels, load_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    executor: Executor
    core_config: CoreConfig
    choices: dict[str, str]  # what was chosen for the flags that may be left to Baton
    weights: str  # tells checkpoints apart


@torch.inference_mode()
def build_executor(args: ServerArgs, config: ModelConfig, folder: Path, capture: Capture | None = None) -> Built:
    """`capture` replaces CUDA's graph capture."""
    device = _choose_device(args)
    on_cuda = device.type == "cuda"
    dtype = _choose_dtype(args, config, device)
    context_length = args.context_length or config.context_length
    if context_length > config.context_length:
        raise StartupError(f"--context-length must be at most the model's {config.context_length}.")
    chunk = args.chunked_prefill_size or (8192 if on_cuda else 1024)
    chunk = context_length if chunk < 0 else chunk

    stored = None if args.load_format == "dummy" else read_checkpoint(folder, config)
    is_fused = on_cuda or args.attention_backend == "triton"
    kernels = load_kernels("triton" if is_fused else "torch")
    parameters = Parameters(device, dtype, stored or {}, _fp8_policy(args, config, kernels if is_fused else None))
    blueprint = Blueprint(config, parameters, kernels, context_length, has_head=not args.is_embedding)
    types = _cache_types(args, dtype)
    layout = cache_layout(config, blueprint.place, types, args.page_size)
    shapes = {g: attention_shape(config, blueprint.place, types, g) for g in layout.groups if not g.recurrent}
    attention = choose_attention(args.attention_backend, device, shapes.values())
    model = load_model(blueprint, None if stored is None else folder)
    blocks = capacity_blocks(args, blueprint, layout, chunk)
    core_config = _core_config(args, config, blocks, layout.longest_request(blocks, context_length), chunk, on_cuda)

    tables = RowTables(layout, core_config.max_running, core_config.context_length, device)
    arena = Arena(layout, blocks, device, kernels)
    forward = Forward(model, tables, LayerCaches(arena, tables, config, types, attention, shapes))
    graphs = None
    # Only a worker that decodes runs many single tokens, and torch's attention has no fixed shapes.
    decodes = args.disaggregation_mode != "prefill" and not args.is_embedding
    if decodes and not args.disable_cuda_graph and attention != "torch_native" and (on_cuda or capture):
        largest = min(args.cuda_graph_max_bs, core_config.max_running)
        graphs = DecodeGraphs(forward, largest, config.vocab_size, capture or CudaCapture())

    choices = {
        "device": device.type,
        "dtype": _name(dtype),
        "kv_cache_dtype": "fp8_e4m3" if types.pages.itemsize == 1 else _name(types.pages),
        "attention_backend": attention,
    }
    logger.info(
        "%s in %s on %s, with %s attention and %s; the cache holds %d tokens in %.2f GiB",
        *(config.architecture, choices["dtype"], device, attention),
        f"graphs up to batch {graphs.largest}" if graphs else "no graphs",
        *(blocks // layout.page_blocks * layout.page_size, blocks * layout.block_bytes / 2**30),
    )
    sampler = Pooler() if args.is_embedding else Sampler(tables, kernels)
    weights = "dummy" if stored is None else weights_digest(stored)
    return Built(Executor(arena, forward, sampler, graphs), core_config, choices, weights)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _fp8_policy(args: ServerArgs, config: ModelConfig, kernels: Kernels | None) -> Fp8Policy:
    if config.fp8_block is None:
        return Fp8Policy(quantizes=args.quantization == "fp8", kernels=kernels)
    return Fp8Policy(config.fp8_block, quantizes=args.load_format == "dummy", kernels=kernels)


def _cache_types(args: ServerArgs, dtype: torch.dtype) -> CacheTypes:
    if args.kv_cache_dtype in ("bf16", "bfloat16") and dtype != torch.bfloat16:
        raise StartupError(f"--kv-cache-dtype {args.kv_cache_dtype} needs --dtype bfloat16; or leave it at auto.")
    pages = torch.float8_e4m3fn if args.kv_cache_dtype == "fp8_e4m3" else dtype
    return CacheTypes(dtype, pages, getattr(torch, args.mamba_ssm_dtype))


def _choose_device(args: ServerArgs) -> torch.device:
    if args.device == "cpu" or (args.device is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    if args.base_gpu_id >= (count := torch.cuda.device_count()):
        raise StartupError(
            f"torch sees {count} GPUs, so not number {args.base_gpu_id}; check --base-gpu-id and --device."
        )
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise StartupError("Triton needs a C compiler to run on a GPU; install gcc, or pass --device cpu.")
    torch.cuda.set_device(args.base_gpu_id)
    return torch.device("cuda", args.base_gpu_id)


def _choose_dtype(args: ServerArgs, config: ModelConfig, device: torch.device) -> torch.dtype:
    name = args.dtype
    if name == "auto":
        # On a CPU the 16-bit types win only for a single stream, and are several times slower for a batch.
        name = "float32" if device.type == "cpu" else "float16" if config.dtype == "float16" else "bfloat16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _core_config(
    args: ServerArgs, config: ModelConfig, blocks: int, context_length: int, chunk: int, on_cuda: bool
) -> CoreConfig:
    return CoreConfig(
        capacity_blocks=blocks,
        vocab_size=config.vocab_size,
        context_length=context_length,
        max_running=args.max_running_requests,
        chunk_tokens=chunk,
        depth=1 if args.disable_overlap_schedule else 2,
        reuse_prefixes=not args.disable_radix_cache,
        headroom_tokens=args.num_reserved_decode_tokens,
        fallback_chunk_tokens=args.disaggregation_fallback_chunk_size or (512 if on_cuda else 32),
        max_fallback_tokens=args.disaggregation_max_fallback_tokens if args.disaggregation_fallback == "local" else 0,
    )
