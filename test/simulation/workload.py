"""Makes up requests."""

from baton.core.messages import SamplingParams, Submit
from baton.core.tokens import packed
from simulation.scenario import VOCAB_SIZE


class Workload:
    def __init__(self, rng, scenario):
        self._rng = rng
        self._scores = scenario.block_tokens == 1
        self._context_length = scenario.context_length
        self._reply_lengths = (8, 14) if scenario.is_crowded else (0, 1, 2, 3, 5, 8, 14)
        self._stems = [self._tokens(scenario.context_length) for _ in range(3)]

    def draw(self):
        rng = self._rng
        most = min(rng.choice(self._reply_lengths), self._context_length - 1)
        longest = self._context_length - most
        length = longest if rng.random() < 0.1 else rng.randint(1, longest)
        params = SamplingParams(
            max_new_tokens=most,
            min_new_tokens=min(most, rng.choice([0, 0, 1, 3])),
            stop_token_ids=tuple(self._tokens(rng.choice([0, 1, 4]))),
            seed=rng.getrandbits(32),
            score_from=rng.choice([0, rng.randrange(length)]) if rng.random() < 0.1 and self._scores else None,
        )
        return Submit(
            id=0,
            prompt=packed(self._prompt(length)),
            params=params,
            n=rng.choice([1, 1, 1, 1, 1, 2, 3, 5]),
            cache_salt=rng.choice(["", "", "", "tenant"]),
            priority=rng.choice([0, 0, 0, 0, 1, -1]),
        )

    def retokenize(self, prompt):
        return packed(self._rng.choice([[*prompt[:-1], (prompt[-1] + 1) % VOCAB_SIZE], self._prompt(len(prompt))]))

    def remember(self, tokens):
        """Later prompts go on from this reply, like the turns of a chat."""
        self._stems[-1] = tokens

    def _prompt(self, length):
        shared = self._rng.choice(self._stems)[: self._rng.choice([0, length // 2, length - 1, length])]
        return shared + self._tokens(length - len(shared))

    def _tokens(self, count):
        return self._rng.choices(range(VOCAB_SIZE), k=count)
