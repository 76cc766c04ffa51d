"""The sampler: from logits to tokens, for a whole batch and without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from baton.core.plan import NewRequest, StepResult
from baton.core.tokens import bias_rows
from baton.device.tensors import Indices, download, offsets, positions_in_runs, slices, upload
from baton.executor.grammar import GrammarMasks
from baton.executor.logprobs import LogprobProcessor, Reading
from baton.executor.request_table import RequestTable
from baton.executor.sampling_graphs import Sampling, SamplingGraphs
from baton_kernel import Kernels

_PENALTIES = "frequency", "presence", "repetition"
_ROW = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", *_PENALTIES, "logprob_temperature")),
        *((name, np.int64) for name in ("top_k", "key", "prompt_length", "may_stop_from", "biases")),
    ]
)
_BANNED = -1e9  # finite, so that a stop token still wins where a grammar allows nothing else


def noise_key(seed: int, sample: int) -> int:
    """The key of a sample's random numbers.

    With the position and the token id it alone decides the Gumbel noise: not the batch, nor the worker.
    """
    return int.from_bytes(blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest(), signed=True)


def _is_penalized(settings: NDArray[np.void]) -> bool:
    return bool(((settings["frequency"] != 0) | (settings["presence"] != 0) | (settings["repetition"] != 1)).any())


def _is_biased(settings: NDArray[np.void], positions: Indices) -> bool:
    return bool(((settings["biases"] > 0) | (positions < settings["may_stop_from"])).any())


def _truncates(settings: NDArray[np.void]) -> bool:
    return bool(((settings["top_k"] > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)).any())


@dataclass(frozen=True)
class SamplerOutput:
    """The result of sampling a step, which the device may not have computed yet."""

    read: Callable[[], StepResult]  # for when the device has run the step
    accepted: Tensor | None = None  # for each span, how many of its drafts; None if there are none


@dataclass(frozen=True)
class _HostTokens:
    """Sampled tokens on their way to the host. They are complete once the device has run the step."""

    tokens: Tensor
    drafts: Indices  # for each span; it has a token for each, and one more
    accepted: Tensor | None
    logprobs: Reading | None

    def result(self) -> StepResult:
        tokens = self.tokens.tolist()
        logprobs = [b""] * len(tokens) if self.logprobs is None else self.logprobs()
        if self.accepted is None:
            return StepResult([(token,) for token in tokens], logprobs)
        kept = [
            slice(first, first + 1 + n)
            for first, n in zip(offsets(1 + self.drafts).tolist(), self.accepted.tolist(), strict=False)
        ]
        return StepResult([tuple(tokens[run]) for run in kept], [b"".join(logprobs[run]) for run in kept])


class Sampler:
    """Applies penalties, biases and grammar masks, samples, and verifies drafts."""

    def __init__(self, table: RequestTable, kernels: Kernels, original_logprobs: bool = False) -> None:
        """Logprobs are of the distribution at a row's temperature, which RL trainers need, unless `original`."""
        self._logprob_processor = LogprobProcessor(table.tokens, kernels)
        self.score = self._logprob_processor.score
        self.graphs: SamplingGraphs | None = None
        self._original_logprobs = original_logprobs
        self._history = table.tokens
        self._device = table.tokens.device
        self._kernels = kernels
        self._rows = np.zeros(len(self._history), _ROW)
        self._rows["repetition"] = self._rows["logprob_temperature"] = 1  # of the row that pads graphs
        # For each row, (token, what is added to its logit).
        self._biases = [np.empty((0, 2))] * len(self._history)
        self._stop_bans = [np.empty((0, 2))] * len(self._history)

    def add_request(self, new: NewRequest) -> None:
        params = new.params
        self._logprob_processor.add_request(new)
        if self.graphs is not None:
            self.graphs.is_stale = True
        self._rows[new.row] = (
            params.temperature,
            params.top_p,
            params.min_p,
            params.frequency_penalty,
            params.presence_penalty,
            params.repetition_penalty,
            1 if self._original_logprobs else np.float32(params.temperature) or 1,
            params.top_k,
            noise_key(params.seed or 0, new.sample),
            new.prompt_length,
            new.prompt_length + params.min_new_tokens,
            params.biased_tokens,
        )
        if new.bulk_row is not None:
            self._biases[new.row], self._stop_bans[new.row] = (
                self._biases[new.bulk_row],
                self._stop_bans[new.bulk_row],
            )
            return
        self._biases[new.row] = bias_rows(params.logit_bias)
        self._stop_bans[new.row] = np.array([(token, _BANNED) for token in params.stop_token_ids]).reshape(-1, 2)

    def replay(self, graph_size: int, logits: Tensor, rows: Indices, positions: Indices) -> SamplerOutput | None:
        """Samples one token for each row by a CUDA graph. Returns None if there is none, or a row has a bias."""
        if self.graphs is None or not graph_size or _is_biased(settings := self._rows[rows], positions):
            return None
        reports = self._logprob_processor.any_reports(rows)
        kind = Sampling.LOGPROBS if reports else Sampling.TRUNCATED if _truncates(settings) else Sampling.PLAIN
        kind = Sampling.PENALIZED if _is_penalized(settings) else kind
        tokens, statistics = self.graphs.sample(len(rows), graph_size, self._rows, kind)
        divisors = settings["logprob_temperature"]
        logprobs = self._logprob_processor.report(logits, statistics, divisors, rows) if reports else None
        return SamplerOutput(_HostTokens(download(tokens), np.zeros_like(rows), None, logprobs).result)

    def sample(
        self, logits: Tensor, rows: Indices, positions: Indices, drafts: Indices, masks: GrammarMasks | None
    ) -> SamplerOutput:
        """Samples each row's token at its position and after each draft, into the row."""
        if has_drafts := len(logits) > len(rows):
            rows, positions = rows.repeat(1 + drafts), positions_in_runs(positions, 1 + drafts)
        settings, cells, scores = self._rows[rows], upload(self._device, rows, positions), logits
        is_biased = _is_biased(settings, positions)
        if _is_penalized(settings):
            penalties = upload(self._device, *(settings[name] for name in _PENALTIES))
            prompts = upload(self._device, settings["prompt_length"])
            scores = self._kernels.penalize(logits, self._history, *cells, *prompts, *penalties)
        elif is_biased or masks is not None:
            scores = logits.to(torch.float32, copy=True)  # logprobs are of the logits as they were
        if is_biased:
            self._bias(scores, rows, positions)
        if masks is not None:
            masks.apply(scores)
        tokens = self.sampling_function(rows)(scores, cells[1])
        accepted = self._accepted(tokens == self._history[cells], drafts) if has_drafts else None
        self._history[cells] = tokens.int()
        logprobs = None
        if self._logprob_processor.any_reports(rows):
            divisors = settings["logprob_temperature"]
            statistics = self._kernels.softmax_statistics(logits, upload(self._device, divisors)[0], tokens)
            logprobs = self._logprob_processor.report(logits, statistics, divisors, rows)
        sampled = _HostTokens(download(tokens), drafts, None if accepted is None else download(accepted), logprobs)
        return SamplerOutput(sampled.result, accepted)

    def draw(self, scores: Tensor, rows: Indices, positions: Indices) -> tuple[Tensor, Tensor]:
        """Samples a token for each row of fp32 scores, which it may change. Also gives each token's probability."""
        settings = self._rows[rows]
        if _is_biased(settings, positions):
            self._bias(scores, rows, positions)
        tokens = self.sampling_function(rows)(scores, upload(self._device, positions)[0])
        (divisors,) = upload(self._device, np.where(settings["temperature"], settings["temperature"], np.float32(1)))
        own, peaks, log_totals = self._kernels.softmax_statistics(scores, divisors, tokens).unbind(1)
        return tokens, ((own - peaks) / divisors - log_totals).exp()

    def sampling_function(self, rows: Indices) -> Callable[[Tensor, Tensor], Tensor]:
        """A function from (logits, positions) to tokens.

        A draft model that uses it meets the same noise as its target.
        """
        settings = self._rows[rows]
        if not settings["temperature"].any():
            return lambda logits, positions: logits.argmax(-1)
        top_k, keys = upload(self._device, settings["top_k"], settings["key"])
        temperature, top_p, min_p = upload(self._device, *(settings[k] for k in ("temperature", "top_p", "min_p")))
        truncate = _truncates(settings)
        return lambda logits, positions: self._kernels.sample(
            logits, temperature, top_k, top_p, min_p, keys, positions, truncate
        )

    def _accepted(self, agrees: Tensor, drafts: Indices) -> Tensor:
        """Counts each span's accepted drafts.

        A draft must be the very token that was sampled, so it never changes a reply.
        """
        depths = np.arange(drafts.max())
        is_draft = depths < drafts[:, None]
        cells, valid = upload(
            self._device, ((offsets(1 + drafts)[:-1, None] + depths) * is_draft).ravel(), is_draft.ravel() * 1
        )
        return (agrees[cells] * valid).view(is_draft.shape).cumprod(1).sum(1)

    def _bias(self, logits: Tensor, rows: Indices, positions: Indices) -> None:
        settings = self._rows[rows]
        changes = [(index, self._biases[rows[index]]) for index in np.flatnonzero(settings["biases"])]
        too_short = np.flatnonzero(positions < settings["may_stop_from"])
        changes += [(index, self._stop_bans[rows[index]]) for index in too_short]
        max_pairs = max((len(pairs) for _, pairs in changes), default=0)
        for part in slices(0, len(changes), (8 + 4) * max_pairs):
            owners = np.repeat([index for index, _ in changes[part]], [len(pairs) for _, pairs in changes[part]])
            tokens, amounts = np.concatenate([pairs for _, pairs in changes[part]]).T
            cells = owners * logits.shape[1] + tokens.astype(np.int64)
            logits.view(-1).index_add_(
                0, *upload(self._device, cells), *upload(self._device, amounts.astype(np.float32))
            )


class Pooler:
    """Turns last hidden states into embeddings. An embedding worker has it in place of a sampler."""

    def add_request(self, new: NewRequest) -> None:
        pass

    def replay(self, graph_size: int, logits: Tensor, rows: Indices, positions: Indices) -> None:
        return None

    def sample(
        self, hidden: Tensor, rows: Indices, positions: Indices, drafts: Indices, masks: GrammarMasks | None
    ) -> SamplerOutput:
        embeddings, count = download(normalize(hidden.float())), len(rows)
        return SamplerOutput(
            lambda: StepResult([()] * count, [b""] * count, tuple(row.tobytes() for row in embeddings.numpy()))
        )
