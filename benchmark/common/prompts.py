"""Random prompts of token ids."""

import random

_LARGEST_PROMPT_TOKEN = 10_000


def random_prompt(generator: random.Random, tokens: int, vocab_size: int) -> list[int]:
    """The draws do not depend on the vocabulary, so a seed gives the same lengths for every model and engine."""
    return [generator.randint(0, _LARGEST_PROMPT_TOKEN) % vocab_size for _ in range(tokens)]
