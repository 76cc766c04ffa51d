"""The digest that a worker would have, without starting one."""

import torch

from baton.layers.quantization.base import choose_quant_method
from baton.models.config import read_config
from baton.models.context import BuildContext
from baton.models.loader.checkpoint import read_checkpoint
from baton.models.loader.digest import tensor_hashes, weights_digest
from baton.models.loader.hashing import Hasher, Sharing
from baton.models.loader.weights import load_model
from baton.models.parameters import Parameters
from baton.parallel.topology import ParallelRank, Topology
from baton_kernel import load_kernels

ONE_RANK = Topology()


@torch.inference_mode()
def load_rank(folder, rank_info=None, nodes=1, is_dummy=False):
    """Gives a rank's parameters, and its terms of their hashes."""
    config, rank_info = read_config(folder), rank_info or ParallelRank()
    stored = {} if is_dummy else read_checkpoint(folder, config)
    parameters = Parameters(torch.device("cpu"), torch.bfloat16, stored, choose_quant_method(config.quant_config))
    hasher = Hasher(Sharing.of(rank_info, rank_info.topology.ranks // nodes))
    context = BuildContext(config, parameters, load_kernels("torch"), 16, rank_info=rank_info)
    load_model(context, None if is_dummy else folder, hasher)
    return parameters, hasher.finish()


def digest_of(folder, topology=ONE_RANK, nodes=1):
    return weights_digest(tensor_hashes(load_rank(folder, rank_info, nodes)[1] for rank_info in topology.rank_infos))
