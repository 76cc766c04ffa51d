"""From settings to an executor that is ready to run."""

import logging
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.args import ServerArgs
from baton.core.config import CoreConfig
from baton.core.layout import Layout
from baton.errors import StartupError
from baton.executor.arena import Arena
from baton.executor.executor import Executor
from baton.executor.forward import Forward
from baton.executor.graphs import Capture, CudaCapture, DecodeGraphs
from baton.executor.memory import capacity_blocks
from baton.executor.sampler import Sampler
from baton.executor.tables import RowTables
from baton.layers.attention.select import choose_attention, open_attention
from baton.models.base import Blueprint
from baton.models.config import ModelConfig
from baton.models.loader import load_model
from baton.models.parameters import Parameters
from baton_kernel import load_kernels

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    executor: Executor
    core_config: CoreConfig
    choices: dict[str, str]  # what was chosen for the flags that may be left to Baton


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

    kernels = load_kernels("triton" if on_cuda or args.attention_backend == "triton" else "torch")
    blueprint = Blueprint(config, Parameters(device, dtype), kernels, context_length)
    model = load_model(blueprint, None if args.load_format == "dummy" else folder)
    attention = choose_attention(args.attention_backend, device, model.attention_shape)
    layout = Layout(args.page_size, model.cache_groups)
    blocks = capacity_blocks(args, blueprint, layout, chunk)
    pool_tokens = blocks // len(layout.groups) * layout.page_size
    core_config = _core_config(args, config, blocks, min(context_length, pool_tokens), chunk, on_cuda)

    tables = RowTables(layout, core_config.max_running, core_config.context_length, device)
    backends = [open_attention(attention, model.attention_shape, table, args.page_size) for table in tables.blocks]
    forward = Forward(model, Arena(layout, blocks, dtype, device, kernels), tables, backends)
    graphs = None
    # A prefill worker seldom runs single tokens, and torch's attention has no fixed shapes.
    wants_graphs = not args.disable_cuda_graph and args.disaggregation_mode != "prefill" and attention != "torch_native"
    if wants_graphs and (on_cuda or capture):
        largest = min(args.cuda_graph_max_bs, core_config.max_running)
        graphs = DecodeGraphs(forward, largest, config.vocab_size, capture or CudaCapture())

    choices = {"device": device.type, "dtype": str(dtype).removeprefix("torch."), "attention_backend": attention}
    logger.info(
        "%s in %s on %s, with %s attention and %s; the cache holds %d tokens in %.2f GiB",
        *(config.architecture, choices["dtype"], device, attention),
        f"graphs up to batch {graphs.largest}" if graphs else "no graphs",
        *(pool_tokens, blocks * layout.block_bytes / 2**30),
    )
    return Built(Executor(forward, Sampler(tables, kernels), graphs), core_config, choices)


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
