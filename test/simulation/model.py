"""The fake model, and the serial oracle that says what it must answer.

A lane is one part of one layer: a cell for each token, or in a recurrent group one cell, which begins as zero.
A compressed lane keeps only the last cell of each `ratio` tokens.
A token passes through the lanes in order. Each hashes what comes in with every cell that the token attends to, keeps
that as the token's cell, and passes it on. So one wrong cell changes all that follows.
"""

from copy import copy
from typing import NamedTuple
from zlib import crc32

from baton.core.messages import FinishReason
from simulation.scenario import VOCAB_SIZE


class Lane(NamedTuple):
    group: int
    origin: int  # of its cells, with an entry's blocks laid end to end
    ratio: int = 1


def embed(token, salt):
    """No real model sees the salt. Here it makes a prefix hit across salts, or across weights, change the output."""
    return hash((crc32(salt.encode()), token))


def attend(group, ratio, start, cells, hidden):
    """Runs tokens through a lane. Returns their cells, and those that the token after them attends to."""
    window, made = 2 if group.recurrent else group.window, []
    for end, incoming in enumerate(hidden, start + 1):
        made.append(hash((incoming, cells)))
        if end % ratio == 0:
            cells += (made[-1],)
        if len(cells) == window:
            cells = cells[1:]
    return made, cells


class Context:
    """The cells that the next token attends to, in the whole model."""

    def __init__(self, groups, salt):
        self._salt = salt
        layers = {layer: (group, field) for group in groups for field in group.fields for layer in field.layers}
        self._kinds = [(group, f.ratio) for _, (group, f) in sorted(layers.items()) for _ in range(f.parts)]
        self._lanes = [(0,) * group.recurrent for group, _ in self._kinds]
        self._length = 0

    def run(self, tokens):
        """Returns what the last lane makes of each."""
        hidden, lanes = [embed(token, self._salt) for token in tokens], []
        for kind, cells in zip(self._kinds, self._lanes, strict=True):
            hidden, cells = attend(*kind, self._length, cells, hidden)
            lanes.append(cells)
        self._lanes, self._length = lanes, self._length + len(tokens)
        return hidden


def sample(entry, seed, number, position, prompt_length):
    """The logprob carries the whole hash, since a wrong token would often match by chance."""
    noise = hash((entry, seed, number, position, prompt_length)) >> 12
    return noise % VOCAB_SIZE, noise.to_bytes(8, signed=True)


def score(entry, token):
    return hash((entry, token)).to_bytes(8, signed=True)


def expected_replies(groups, submit, weights):
    """The prompt's logprobs, and for each sample its (token, logprob) pairs and why it ends."""
    context = Context(groups, submit.cache_salt + weights.digest)
    scores = tuple(map(score, context.run(submit.prompt[:-1]), submit.prompt[1:]))
    replies = {n: _reply(copy(context), submit, n) for n in submit.samples}
    return b"".join(scores[submit.params.score_from :] if submit.scores_prompt else ()), replies


def _reply(context, submit, number):
    params, prompt_length, so_far = submit.params, len(submit.prompt), submit.replies.get(number, [])
    *known, token = submit.prompt[-1], *so_far
    context.run(known)
    reply = []
    for generated in range(len(so_far), params.max_new_tokens):
        (last,) = context.run([token])
        token, logprob = sample(last, params.seed, number, prompt_length + generated, prompt_length)
        reply.append((token, logprob))
        if token in params.stop_token_ids and generated >= params.min_new_tokens:
            return reply, FinishReason.STOP
    return reply, FinishReason.LENGTH
