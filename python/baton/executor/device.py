"""Which device a rank runs on."""

import os
import shutil
from typing import Any

import torch

from baton.args import ServerArgs
from baton.errors import StartupError


def choose_device(args: ServerArgs, local_rank: int = 0) -> torch.device:
    if args.device == "cpu" or (args.device is None and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = args.base_gpu_id + local_rank * args.gpu_id_step
    if index >= (count := torch.cuda.device_count()):
        raise StartupError(f"torch sees {count} GPUs, so not number {index}; check --base-gpu-id, --tp and --device.")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        raise StartupError("Triton needs a C compiler to run on a GPU; install gcc, or pass --device cpu.")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def pci_bus_id(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    gpu: Any = torch.cuda.get_device_properties(device)
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"


def ranks_sharing(args: ServerArgs, device: torch.device) -> int:
    """How many of this node's ranks use the device's memory."""
    return len(args.local_ranks) if device.type == "cpu" or not args.gpu_id_step else 1


def collective_backend(args: ServerArgs, device: torch.device) -> str:
    """NCCL refuses two ranks on one GPU."""
    return "nccl" if device.type == "cuda" and ranks_sharing(args, device) == 1 else "gloo"
