"""The fake model, and the serial oracle that says what it must answer.

A lane is one part of one layer: a cell for each token, or in a recurrent group one cell, which begins as zero.
A compressed lane keeps only the last cell of each `ratio` tokens.
A token passes through the lanes in order. Each hashes what comes in with every cell that the token attends to, keeps
that as the token's cell, and passes it on. So one wrong cell changes all that follows.
"""

from copy import copy
from itertools import count
from typing import NamedTuple
from zlib import crc32

from baton.core.messages import FinishReason
from simulation.scenario import VOCAB_SIZE

MASK = -7


class Lane(NamedTuple):
    group: int
    origin: int  # of its cells, with an entry's blocks laid end to end
    ratio: int = 1


def embed(token, salt):
    """No real model sees the salt. Here it makes a prefix hit across salts, or across weights, change the output."""
    return hash((crc32(salt.encode()), token))


def attend(group, ratio, start, cells, hidden, block=1):
    """Runs tokens through a lane. Returns their cells, and those that the token after them attends to."""
    window, made = 2 if group.recurrent else group.window, []
    if block > 1:
        assert not start % block and not len(hidden) % block, "a span cuts a block"
        hidden = [hash((own, *hidden[at - at % block :][:block])) for at, own in enumerate(hidden)]
    for end, incoming in enumerate(hidden, start + 1):
        made.append(hash((incoming, cells)))
        if end % ratio == 0:
            cells += (made[-1],)
        if len(cells) == window:
            cells = cells[1:]
    return made, cells


class Context:
    """The cells that the next token attends to, in the whole model."""

    def __init__(self, groups, salt, block=1):
        self._salt, self._block = salt, block
        layers = {layer: (group, field) for group in groups for field in group.fields for layer in field.layers}
        self._kinds = [(group, f.ratio) for _, (group, f) in sorted(layers.items()) for _ in range(f.parts)]
        self._lanes = [(0,) * group.recurrent for group, _ in self._kinds]
        self._length = 0

    def run(self, tokens):
        """Returns what the last lane makes of each."""
        hidden, lanes = [embed(token, self._salt) for token in tokens], []
        for kind, cells in zip(self._kinds, self._lanes, strict=True):
            hidden, cells = attend(*kind, self._length, cells, hidden, self._block)
            lanes.append(cells)
        self._lanes, self._length = lanes, self._length + len(tokens)
        return hidden


def sample(entry, seed, number, position, prompt_length):
    """The logprob carries the whole hash, since a wrong token would often match by chance."""
    noise = hash((entry, seed, number, position, prompt_length)) >> 12
    return noise % VOCAB_SIZE, noise.to_bytes(8, signed=True)


def refine(tokens, hidden, start, seed, number):
    """A block after one more pass, which fills in at least one token."""
    drawn = [sample(entry, seed, number, at, 0)[0] for at, entry in enumerate(hidden, start)]
    first = tokens.index(MASK) if MASK in tokens else None
    return [new if old == MASK and (at == first or not hidden[at] % 3) else old
            for at, (old, new) in enumerate(zip(tokens, drawn, strict=True))]  # fmt: skip


def score(entry, token):
    return hash((entry, token)).to_bytes(8, signed=True)


def expected_replies(scenario, submit, weights):
    """The prompt's logprobs, and for each sample its (token, logprob) pairs and why it ends."""
    context = Context(scenario.groups, submit.cache_salt + weights.digest, scenario.block_tokens)
    if (block := scenario.block_tokens) > 1:
        return b"", {n: _until_end(_by_blocks(context, submit, n, block), submit, n) for n in submit.samples}
    scores = tuple(map(score, context.run(submit.prompt[:-1]), submit.prompt[1:]))
    replies = {n: _until_end(_by_tokens(copy(context), submit, n), submit, n) for n in submit.samples}
    return b"".join(scores[submit.params.score_from :] if submit.scores_prompt else ()), replies


def _by_tokens(context, submit, number):
    *known, token = submit.prompt[-1], *submit.replies.get(number, [])
    context.run(known)
    for position in count(len(submit.prompt) + len(known)):
        (last,) = context.run([token])
        token, logprob = sample(last, submit.params.seed, number, position, len(submit.prompt))
        yield token, logprob


def _by_blocks(empty, submit, number, size):
    """Computes everything anew for each pass."""
    tokens = [*submit.prompt, *submit.replies.get(number, [])]
    while True:
        given, start = len(tokens), len(tokens) // size * size
        tokens += [MASK] * (start + size - given)
        while MASK in tokens:
            tokens[start:] = refine(tokens[start:], copy(empty).run(tokens)[start:], start, submit.params.seed, number)
        yield from ((token, b"") for token in tokens[given:])


def _until_end(pairs, submit, number):
    params, reply = submit.params, []
    for generated in range(len(submit.replies.get(number, [])), params.max_new_tokens):
        reply.append(next(pairs))
        if reply[-1][0] in params.stop_token_ids and generated >= params.min_new_tokens:
            return reply, FinishReason.STOP
    return reply, FinishReason.LENGTH
