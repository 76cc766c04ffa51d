"""The choice of a rank's device, and of the back end for its collectives."""

import torch

from baton.config.server_args import ServerArgs
from baton.device.platforms import Platform, has_gpu, open_gpu, platform_of


def choose_platform(args: ServerArgs, local_rank: int = 0) -> Platform:
    if args.device == "cpu" or (args.device is None and not has_gpu()):
        return platform_of(torch.device("cpu"))
    return open_gpu(args.base_gpu_id + local_rank * args.gpu_id_step)


def ranks_sharing(args: ServerArgs, platform: Platform) -> int:
    """How many of this node's ranks use the device's memory."""
    return 1 if platform.is_gpu and args.gpu_id_step else len(args.local_ranks)


def collective_backend(args: ServerArgs, platform: Platform) -> str:
    """The device's own back end, or gloo if ranks share a GPU, which NCCL refuses."""
    return platform.collective_backend if ranks_sharing(args, platform) == 1 else "gloo"
