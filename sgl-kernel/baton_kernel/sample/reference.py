"""Sampling with temperature, top-k, top-p and min-p, in torch."""

import torch
from torch import Tensor

from baton_kernel.sample.noise import gumbel, noise_bits

# Most filters cut within this many tokens, and ranking only those is far cheaper than sorting the vocabulary.
_LIKELY_TOKENS = 256
_MAX_LOGITS = 1 << 23  # at once, since the noise and the ranking take some 50 bytes for each


def sample(
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    keys: Tensor,
    positions: Tensor,
    truncate: bool,
) -> Tensor:
    """Draws a token id from each row of `logits` [batch, vocab], by Gumbel-max with noise keyed by (key, position).

    Temperature 0 is greedy, and the lowest id wins a tie. Filters apply only if `truncate` is set; a top-k of 0, a
    top-p of 1 and a min-p of 0 keep everything.
    """
    if not temperature.any():
        return logits.argmax(-1)
    if len(logits) > (rows := max(1, _MAX_LOGITS // logits.shape[1])):
        columns = logits, temperature, top_k, top_p, min_p, keys, positions
        pieces = zip(*(torch.split(column, rows) for column in columns), strict=True)
        return torch.cat([sample(x, t, k, p, m, key, at, truncate) for x, t, k, p, m, key, at in pieces])
    logits = logits.float()
    # Scaling the noise picks the same token as dividing the logits, and leaves temperature 0 no special case.
    scores = gumbel(noise_bits(keys, positions, logits.shape[1])).mul_(temperature[:, None]).add_(logits)
    if truncate:
        scores.masked_fill_(logits < cutoffs(logits, temperature, top_k, top_p, min_p)[:, None], -torch.inf)
    return scores.argmax(-1)


def cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Returns the logit below which each row's tokens are dropped by top-k, then top-p of the rest, then min-p.

    Equal logits stay or go together, and the largest always stays. A greedy row drops nothing.
    """
    vocab_size = logits.shape[1]
    sampled = temperature > 0
    top_k = top_k.where(sampled & (top_k < vocab_size), 0)
    top_p = top_p.where(sampled, 1.0)
    by_rank = _rank_cutoffs(logits, temperature, top_k, top_p, min(vocab_size, _LIKELY_TOKENS))
    by_ratio = logits.amax(-1) + temperature * min_p.clamp(max=1.0).log()
    return torch.maximum(by_rank, by_ratio.where(sampled & (min_p > 0), -torch.inf))


def _rank_cutoffs(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, depth: int) -> Tensor:
    """Applies top-k and top-p to the `depth` likeliest tokens, and ranks a whole row only if it cuts further down."""
    vocab_size = logits.shape[1]
    ranked = logits.topk(depth).values

    def logit_at(rank: Tensor) -> Tensor:
        return ranked.gather(1, rank.clamp(0, depth - 1)[:, None])[:, 0]

    def weights(values: Tensor) -> Tensor:
        return (values - ranked[:, :1]).div_(temperature[:, None]).exp_()

    by_count = logit_at(top_k - 1).where(top_k > 0, -torch.inf)
    total = weights(logits).masked_fill_(logits < by_count[:, None], 0.0).sum(-1)
    last_rank = (weights(ranked).cumsum(-1) < (top_p * total)[:, None]).sum(-1)
    result = torch.maximum(by_count, logit_at(last_rank).where(top_p < 1, -torch.inf))

    deeper = (top_k > depth) | ((top_p < 1) & (last_rank == depth))
    if depth < vocab_size and deeper.any():
        result[deeper] = _rank_cutoffs(logits[deeper], temperature[deeper], top_k[deeper], top_p[deeper], vocab_size)
    return result
