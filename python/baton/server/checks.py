"""Request validation: the limits that are checked before an engine sees a request."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from baton.core.messages import Bootstrap, SamplingParams, Submit
from baton.core.tokens import TokenIds, are_in_vocabulary, bias_rows, packed
from baton.server.types import Job, ModelCard
from baton.utils.errors import RequestError
from baton.utils.peers import is_listed, peer_host

MAX_N = 1024
MAX_SAMPLES = 16_384  # in one request, over all its prompts
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1024
MAX_STOP_TOKENS = 1024
MAX_TOP_LOGPROBS = 256
MAX_CHOSEN_LOGPROBS = 1024
MAX_LOGPROBS = 1 << 23  # that one request could return, over all its samples, positions and alternatives
MAX_PRIORITY = 1 << 62
MAX_NAME_CHARACTERS = 1024  # of a request id, a cache salt or an extra key
MAX_SALT_CHARACTERS = 2 * MAX_NAME_CHARACTERS + 8  # a salt and an extra key, joined
MAX_DP_RANKS = 2**31  # of another worker, which alone knows how many it has

_INT64 = 2**63
# (minimum, maximum). The open ends are those of float32, in which the sampler works.
_RANGES: dict[str, tuple[float, float]] = {
    "max_new_tokens": (0, _INT64 - 1),
    "min_new_tokens": (0, _INT64 - 1),
    "temperature": (0, 1e6),
    "top_k": (0, _INT64 - 1),
    "top_p": (1e-30, 1),
    "min_p": (0, 1),
    "frequency_penalty": (-2, 2),
    "presence_penalty": (-2, 2),
    "repetition_penalty": (1e-6, 2),
    "seed": (-_INT64, 2 * _INT64 - 1),
    "top_logprobs": (0, MAX_TOP_LOGPROBS),
    "score_from": (0, _INT64 - 1),
}
_MAX_BIAS = 1e6
_DEFAULTS = SamplingParams()
_PENALTIES = ("frequency_penalty", "presence_penalty", "repetition_penalty")


@contextmanager
def prompt_at(index: int, prompts: int) -> Iterator[None]:
    """Adds to a client's error which prompt of its batch is at fault."""
    try:
        yield
    except RequestError as error:
        if prompts == 1 or error.status >= 500:
            raise
        message = f"{error.message} The first prompt that this concerns is at index {index} of the batch."
        error.index = index
        raise error.reworded(message, error.param) from None


def check_totals(jobs: Sequence[Job]) -> None:
    """Checks the limits on a request as a whole."""
    _within("The number of samples", sum(job.n for job in jobs), 1, MAX_SAMPLES, "n")
    _check_logprobs(sum(job.n * count_logprobs(job.params, len(job.prompt), job.params.max_new_tokens) for job in jobs))


def check_job(job: Job, card: ModelCard) -> None:
    """Checks the fields that stay in the front end, and the stop tokens before the model's own are added."""
    check_stop_strings(job.stop, card)
    _check_stop_tokens(job.params, end_tokens=0)
    _within("The length of rid", len(job.rid), 0, MAX_NAME_CHARACTERS, "rid")


def check_stop_strings(stop: Sequence[str], card: ModelCard) -> None:
    if stop:
        need_tokenizer(card, "A stop string", "stop")
        _within("The number of stop strings", len(stop), 0, MAX_STOP_STRINGS, "stop")
        _within("A stop string's length", max(map(len, stop)), 0, MAX_STOP_CHARACTERS, "stop")


def need_tokenizer(card: ModelCard, what: str, param: str | None = None) -> None:
    if not card.has_tokenizer:
        message = f"{what} needs a tokenizer, but this server runs with --skip-tokenizer-init: it knows only token ids."
        raise RequestError(message, param=param, code="unsupported_parameter")


def need_autoregression(card: ModelCard, what: str, param: str) -> None:
    if card.is_diffusion:
        message = f"{what} has no meaning for a diffusion model, which does not write its tokens in order."
        raise RequestError(message, param=param, code="unsupported_parameter")


def longest_with_logprobs(n: int, top_logprobs: int) -> int:
    """The most new tokens for which each of `n` samples may return logprobs."""
    return MAX_LOGPROBS // (n * (1 + max(0, top_logprobs)))


def longest_reply(card: ModelCard, prompt_tokens: int, n: int, top_logprobs: int | None) -> int:
    """The `max_new_tokens` of a request that sets none. It is at least 1, so a full context is refused as too long."""
    room = card.context_length - prompt_tokens
    return max(1, room if top_logprobs is None else min(room, longest_with_logprobs(n, top_logprobs)))


def count_logprobs(params: SamplingParams, prompt_tokens: int, new_tokens: int) -> int:
    """The number of logprobs that one sample returns, with their alternatives."""
    if params.top_logprobs is None:
        return 0
    scored = 0 if params.score_from is None else max(0, prompt_tokens - 1 - params.score_from)
    return (scored + new_tokens) * (1 + params.top_logprobs + len(params.chosen_logprobs))


def _check_logprobs(count: int) -> None:
    if count > MAX_LOGPROBS:
        remedy = "ask for fewer new tokens, alternatives or samples"
        message = f"The request could return {count} logprobs, and the limit is {MAX_LOGPROBS}; {remedy}."
        raise RequestError(message, param="top_logprobs")


def too_long(card: ModelCard, need: str) -> RequestError:
    """The error for a context overflow. LiteLLM and LangChain know it by its opening words."""
    message = f"This model's maximum context length is {card.context_length} tokens, but the request needs {need}."
    return RequestError(message, param="prompt", code="context_length_exceeded")


def check_dp_rank(rank: int | None, dp_ranks: int, param: str) -> None:
    if rank is not None and not 0 <= rank < dp_ranks:
        raise RequestError(f"{_described(param)} must be from 0 to {dp_ranks - 1}, not {rank}.", param=param)


def refuse_dp_ranks(job: Job) -> None:
    for param, rank in (("routed_dp_rank", job.dp_rank), ("disagg_prefill_dp_rank", job.prefill_dp_rank)):
        if rank is not None:
            why = (
                "names a rank of one worker, but the gateway chooses the workers; send it to a worker, or leave it out"
            )
            raise RequestError(f"{_described(param)} {why}.", param=param, code="unsupported_parameter")


def _described(param: str) -> str:
    return f"{param} (or data_parallel_rank, or X-Data-Parallel-Rank)" if param == "routed_dp_rank" else param


def check_submit(submit: Submit, card: ModelCard, allowed_peers: Sequence[str], dp_ranks: int) -> None:
    """Checks all of a request but what the prompts of a batch share, which is left to `check_bulk`."""
    check_dp_rank(submit.dp_rank, dp_ranks, "routed_dp_rank")
    _within("n", submit.n, 1, MAX_N, "n")
    _within("The length of cache_salt", len(submit.cache_salt), 0, MAX_SALT_CHARACTERS, "cache_salt")
    _within("priority", submit.priority, -MAX_PRIORITY, MAX_PRIORITY, "priority")
    _check_ranges(submit.params)
    _check_for_diffusion(submit.params, card)
    prompt_tokens, new_tokens = len(submit.prompt), submit.params.max_new_tokens
    if submit.replies and len(submit.replies) != submit.n:
        raise RequestError("replies must have one for each of the n samples.", param="replies")
    for sample, reply in submit.replies.items():
        _within("A sample's number", sample, 0, MAX_N, "replies")
        _within("The length of a reply so far", len(reply), 0, max(0, new_tokens - 1), "replies")
        check_token_ids(reply, card, "replies")
    if prompt_tokens < 1:
        raise RequestError("The prompt is empty.", param="prompt")
    if card.is_embedding and (submit.n, new_tokens) != (1, 1):
        raise RequestError("This worker serves embeddings, and generates nothing.")
    if prompt_tokens > card.longest_prompt(new_tokens):
        more = "" if card.is_embedding else f" and {new_tokens} for the reply"
        raise too_long(card, f"{prompt_tokens} for its prompt{more}")
    if not are_in_vocabulary(submit.prompt, card.vocab_size):
        check_token_ids(submit.prompt, card, "prompt")
    _check_logprobs(submit.n * count_logprobs(submit.params, prompt_tokens, new_tokens))
    if isinstance(submit.source, Bootstrap):
        check_source(submit.source, allowed_peers)


def check_source(source: Bootstrap, allowed_peers: Sequence[str]) -> None:
    _within("bootstrap_port", source.port, 1, 65535, "bootstrap_port")
    check_dp_rank(source.dp_rank, MAX_DP_RANKS, "disagg_prefill_dp_rank")
    try:
        host = peer_host(source.host)
    except ValueError as error:
        raise RequestError(f"bootstrap_host: {error}.", param="bootstrap_host") from None
    # A direct link is checked when it is dialled, and a stream whose link is refused goes on without it.
    if allowed_peers and not source.is_direct and not is_listed(host, allowed_peers):
        raise RequestError("bootstrap_host is not among --disaggregation-allowed-peers.", param="bootstrap_host")


def check_params(params: SamplingParams, card: ModelCard) -> None:
    _check_ranges(params)
    _check_for_diffusion(params, card)
    check_bulk(params, card, end_tokens=0)


def _check_ranges(params: SamplingParams) -> None:
    for name, (minimum, maximum) in _RANGES.items():
        if (value := getattr(params, name)) is not None:
            _within(name, value, minimum, maximum, name)
    if params.min_new_tokens > params.max_new_tokens:
        raise RequestError("The least number of new tokens is above the most.", param="min_new_tokens")


def _check_for_diffusion(params: SamplingParams, card: ModelCard) -> None:
    """Refuses the sampling parameters that only an autoregressive model can honour."""
    if not card.is_diffusion:
        return
    for name in _PENALTIES:
        if getattr(params, name) != getattr(_DEFAULTS, name):
            need_autoregression(card, name, name)
    if params.top_logprobs is not None or params.chosen_logprobs or params.score_from is not None:
        need_autoregression(card, "Asking for logprobs", "logprobs")
    if params.grammar is not None:  # from the relay; a route has refused it already, by the client's own field
        need_autoregression(card, "A grammar", "grammar")


def check_bulk(params: SamplingParams, card: ModelCard, end_tokens: int) -> None:
    """Checks the lists and the grammar among the sampling parameters. A batch needs that only once."""
    _check_stop_tokens(params, end_tokens)
    check_token_ids(params.stop_token_ids, card, "stop_token_ids")
    _within("The number of chosen tokens", len(params.chosen_logprobs), 0, MAX_CHOSEN_LOGPROBS, "chosen_logprobs")
    check_token_ids(params.chosen_logprobs, card, "chosen_logprobs")
    if params.biased_tokens:
        rows = bias_rows(params.logit_bias)
        for token, bias in (rows.min(axis=0).tolist(), rows.max(axis=0).tolist()):
            check_token_ids([int(token) if token.is_integer() else -1], card, "logit_bias")
            _within("A value of logit_bias", bias, -_MAX_BIAS, _MAX_BIAS, "logit_bias")
    if params.grammar is not None:
        need_tokenizer(card, "A grammar", "grammar")


def _check_stop_tokens(params: SamplingParams, end_tokens: int) -> None:
    """Allows for `end_tokens` more than the limit, which a front end may have added."""
    _within("The number of stop tokens", len(params.stop_token_ids), 0, MAX_STOP_TOKENS + end_tokens, "stop_token_ids")


def packed_prompt(tokens: Sequence[int], card: ModelCard) -> TokenIds:
    try:
        return packed(struct.pack(f"{len(tokens)}i", *tokens))  # twice as fast as an array's own conversion
    except struct.error:
        check_token_ids(tokens, card, "prompt")
        raise


def check_token_ids(tokens: Sequence[int], card: ModelCard, param: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < card.vocab_size:
            message = f"{param} has the token id {token}, and this model's ids run from 0 to {card.vocab_size - 1}."
            raise RequestError(message, param=param)


def _within(what: str, value: float, minimum: float, maximum: float, param: str) -> None:
    if not minimum <= value <= maximum:  # NaN fails too
        lower = "above 0" if value <= 0 < minimum < 1 else f"at least {minimum}"
        bound = f"at most {maximum}" if value > maximum else lower
        raise RequestError(f"{what} must be {bound}, not {value}.", param=param)
