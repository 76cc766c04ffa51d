"""What each rank runs in the tests of the LM head under DP attention."""

from types import SimpleNamespace

import torch

from baton.models.context import BuildContext
from baton.models.decoder.embedding import LmHead
from baton.models.parameters import Parameters
from baton_kernel import load_kernels

WIDTH = 128


def weight_rows_read(rank, vocabulary, tokens, in_lockstep):
    """Holds the head's logits to the whole weight's, and returns how many rows of that this rank has multiplied by."""
    mesh, generator = rank.mesh, torch.Generator().manual_seed(0)
    weight = torch.randn((vocabulary, WIDTH), generator=generator)
    hidden = torch.randn((mesh.topology.dp_ranks, tokens, WIDTH), generator=generator)
    hidden[-1, -1] = torch.nan  # as a padded row may be
    config = SimpleNamespace(vocab_size=vocabulary, hidden_size=WIDTH, tie_word_embeddings=False, logit_scale=0.5)
    parameters, groups = Parameters(rank.device, torch.float32), {"group": mesh.attention, "head_dp_group": mesh.dp}
    head = LmHead(BuildContext(config, parameters, load_kernels("torch"), 8, rank_info=mesh.rank_info, **groups), None)
    (part,) = parameters.slots["lm_head.weight"].parts
    part.target.copy_(weight[part.rows.start : part.rows.stop])
    own, rows = hidden[mesh.rank_info.dp_rank], []

    class Products(torch.overrides.TorchFunctionMode):
        """Notes the size of each product's weight."""

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.nn.functional.linear:
                rows.append(len(args[1]))
            return function(*args, **kwargs or {})

    with Products():
        logits = head(own, in_lockstep)
    torch.testing.assert_close(logits, 0.5 * own @ weight.T, equal_nan=True, atol=1e-4, rtol=0)
    return sum(rows)
