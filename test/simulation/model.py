"""The fake model, and the serial oracle that says what it must answer.

A lane is one part of one layer: a cell for each token, or in a recurrent group one cell, which begins as zero.
A token's entry is a hash of the token and of every cell that it attends to, so one wrong cell changes all that follows.
"""

from zlib import crc32

from baton.core.messages import FinishReason, Logprob
from simulation.scenario import VOCAB_SIZE


def lanes_of(groups):
    """The group of each lane."""
    return [group for group in groups for _ in range(len(group.fields[0].layers) * group.fields[0].parts)]


class Context:
    """The cells that the next token attends to."""

    def __init__(self, groups, salt, lanes=None):
        # No real model sees the salt. Here it makes a prefix hit across salts change the output.
        self._salt = crc32(salt.encode())
        self._windows = [2 if group.recurrent else group.window for group in lanes_of(groups)]
        self.lanes = lanes or [(0,) * group.recurrent for group in lanes_of(groups)]

    def run(self, token):
        """Returns the token's entry. Its cell in each lane is the entry plus the lane's number."""
        lanes = self.lanes
        entry = hash((self._salt, token, *lanes))
        for number, window in enumerate(self._windows):
            cells = (*lanes[number], entry + number)
            lanes[number] = cells[1:] if len(cells) == window else cells
        return entry


def sample(entry, seed, number, position, prompt_length):
    """The logprob carries the whole hash, since a wrong token would often match by chance."""
    noise = hash((entry, seed, number, position, prompt_length)) >> 12
    return noise % VOCAB_SIZE, Logprob(float(noise))


def expected_replies(groups, submit):
    """For each sample, its (token, logprob) pairs and why it ends."""
    context = Context(groups, submit.cache_salt)
    for token in submit.prompt[:-1]:
        context.run(token)
    return {n: _reply(Context(groups, submit.cache_salt, list(context.lanes)), submit, n) for n in submit.samples}


def _reply(context, submit, number):
    params, prompt_length = submit.params, len(submit.prompt) - submit.resumed_tokens
    token, reply = submit.prompt[-1], []
    for generated in range(submit.resumed_tokens, params.max_new_tokens):
        token, logprob = sample(context.run(token), params.seed, number, prompt_length + generated, prompt_length)
        reply.append((token, logprob))
        if token in params.stop_token_ids and generated >= params.min_new_tokens:
            return reply, FinishReason.STOP
    return reply, FinishReason.LENGTH
