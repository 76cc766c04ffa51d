"""Workloads: the conversations and their arrival times, synthetic or from a trace."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from baton.bench_serving.options import BenchOptions
from baton.bench_serving.traces import TraceRequest, read_trace

_WARM_UP_OUTPUT_TOKENS = 32


@dataclass(frozen=True)
class Turn:
    """One user message, and the length of the reply to ask for."""

    text: str
    output_tokens: int


@dataclass(frozen=True)
class TraceTurn:
    """A trace's request. Its text is made when it is sent, since an hour's prompts take a gigabyte."""

    request: TraceRequest
    words: Sequence[str]
    seed: int

    @property
    def text(self) -> str:
        return " ".join(map(self.words.__getitem__, self.request.prompt(len(self.words), self.seed)))

    @property
    def output_tokens(self) -> int:
        return self.request.output_tokens


# Each turn is sent when the reply before it has ended, with all that was said so far.
Conversation = Sequence[Turn | TraceTurn]


@dataclass(frozen=True)
class Workload:
    """The conversations of a run, when each begins, and the requests of the trace if they come from one."""

    conversations: Sequence[Conversation]
    arrivals_s: Sequence[float]
    trace: Sequence[TraceRequest] = ()


def make_workload(options: BenchOptions, words: Sequence[str]) -> Workload:
    if options.dataset_path is None:
        made = conversations(options, words)
        return Workload(made, poisson_arrivals_s(len(made), options.request_rate, options.seed))
    trace = read_trace(
        options.dataset_path,
        options.dataset_name,
        limit=options.num_prompts,
        slowdown=options.mooncake_slowdown_factor,
        input_scale=options.trace_input_scale,
        output_scale=options.trace_output_scale,
    )
    turns = [[TraceTurn(request, words, options.seed)] for request in trace]
    return Workload(turns, [request.arrival_s for request in trace], trace)


class Author:
    """A seeded generator of random prompts."""

    def __init__(self, words: Sequence[str], seed: object) -> None:
        self._words = words
        self.random = random.Random(str(seed))

    def text(self, tokens: int) -> str:
        return " ".join(self.random.choices(self._words, k=tokens))

    def turn(self, input_tokens: int, output_tokens: int, min_share: float = 1.0) -> Turn:
        def draw(max_tokens: int) -> int:
            return self.random.randint(max(1, int(max_tokens * min_share)), max_tokens)

        return Turn(self.text(draw(input_tokens)), draw(output_tokens))


def conversations(options: BenchOptions, words: Sequence[str]) -> list[Conversation]:
    author = Author(words, options.seed)
    if options.dataset_name == "generated-shared-prefix":
        return _sharing_prefixes(options, author)
    lengths = options.random_input_len, options.random_output_len, options.random_range_ratio
    return [[author.turn(*lengths) for _ in range(options.turns)] for _ in range(options.num_prompts)]


def _sharing_prefixes(options: BenchOptions, author: Author) -> list[Conversation]:
    made: list[Conversation] = []
    for _ in range(options.gsp_num_groups):
        prefix = author.text(options.gsp_system_prompt_len)
        for _ in range(options.gsp_prompts_per_group):
            first, *later = (
                author.turn(options.gsp_question_len, options.gsp_output_len) for _ in range(options.turns)
            )
            made.append([replace(first, text=f"{prefix} {first.text}"), *later])
    author.random.shuffle(made)
    return made


def warm_ups(options: BenchOptions, words: Sequence[str], like: Turn | TraceTurn) -> list[Conversation]:
    """Returns warm-up requests. Their prompts are distinct, so that they leave nothing of use in a prefix cache."""
    author = Author(words, f"warm-up {options.seed}")
    lengths = len(like.text.split()), min(like.output_tokens, _WARM_UP_OUTPUT_TOKENS)
    return [[author.turn(*lengths)] for _ in range(options.warmup_requests)]


def poisson_arrivals_s(count: int, rate: float, seed: int) -> list[float]:
    """Returns Poisson arrival times. The first is 0, and at an infinite rate all are."""
    generator = random.Random(f"arrivals {seed}")
    return list(accumulate((generator.expovariate(rate) for _ in range(count - 1)), initial=0.0))
