"""The sampler: from logits to tokens, for a whole batch and without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from hashlib import blake2b

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from baton.core.plan import NewRequest, StepResult
from baton.core.tokens import bias_rows
from baton.device.platforms import Launch
from baton.device.tensors import Indices, download, offsets, pinned, positions_in_runs, slices, upload
from baton.executor.cuda_graph import GraphRecorder
from baton.executor.grammar import GrammarMasks
from baton.executor.logprobs import LogprobProcessor, Reading
from baton.executor.model_runner import DecodeGraphs
from baton.executor.request_table import RequestTable
from baton_kernel import Kernels

_FLOATS, _INTEGERS = ("temperature", "top_p", "min_p"), ("top_k", "key")


class SamplingGraphs:
    """CUDA graphs that sample a decode graph's logits.

    The rows' settings stay on the device, so a step sends nothing.
    """

    def __init__(self, decode: DecodeGraphs, history: Tensor, kernels: Kernels, recorder: GraphRecorder) -> None:
        self.replays = 0
        self.is_stale = True
        self._decode = decode
        self._history = history
        self._kernel = kernels.sample
        self._floats = history.new_zeros((len(_FLOATS), len(history)), dtype=torch.float32)
        self._integers = history.new_zeros((len(_INTEGERS), len(history)), dtype=torch.int64)
        self._tokens = history.new_zeros(decode.replays.largest, dtype=torch.int64)
        self._graphs = [
            recorder.record(decode.replays.sizes, partial(self._launch_for, cuts)) for cuts in (False, True)
        ]

    def sample(self, count: int, size: int, settings: NDArray[np.void], truncate: bool) -> Tensor:
        """Samples after a decode graph of this size has been replayed. The next call overwrites the tokens."""
        if self.is_stale:
            for table, names in ((self._floats, _FLOATS), (self._integers, _INTEGERS)):
                table.copy_(pinned(np.stack([settings[name] for name in names]), table.device), non_blocking=True)
            self.is_stale = False
        self.replays += 1
        self._graphs[truncate].replay(size)
        return self._tokens[:count]

    def _launch_for(self, truncate: bool, size: int) -> Launch:
        return partial(self._launch, size, truncate)

    def _launch(self, size: int, truncate: bool) -> None:
        rows, positions, logits = self._decode.to_sample(size)
        temperature, top_p, min_p = self._floats.index_select(1, rows)
        top_k, keys = self._integers.index_select(1, rows)
        tokens = self._kernel(logits, temperature, top_k, top_p, min_p, keys, positions, truncate)
        self._history[rows, positions] = tokens.int()
        self._tokens[:size] = tokens


_ROW = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "frequency", "presence", "repetition")),
        *((name, np.int64) for name in ("top_k", "key", "prompt_length", "may_stop_from", "biases")),
    ]
)
_BANNED = -1e9  # finite, so that a stop token still wins where a grammar allows nothing else
_PENALTY_BYTES_PER_TOKEN = 40  # of temporaries, for each token that a row has so far


def noise_key(seed: int, sample: int) -> int:
    """A sample's key.

    With the position and the token id it alone decides the Gumbel noise: not the batch, nor the worker.
    """
    return int.from_bytes(blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest(), signed=True)


def _is_penalized(settings: NDArray[np.void]) -> NDArray[np.bool_]:
    return np.asarray((settings["frequency"] != 0) | (settings["presence"] != 0) | (settings["repetition"] != 1))


def _truncates(settings: NDArray[np.void]) -> bool:
    return bool(((settings["top_k"] > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)).any())


@dataclass(frozen=True)
class SamplerOutput:
    """What the sampler has queued for a step."""

    read: Callable[[], StepResult]  # for when the device has run the step
    accepted: Tensor | None = None  # for each span, how many of its drafts; None if there are none


@dataclass(frozen=True)
class _HostTokens:
    """Sampled tokens on their way to the host. They are complete once the device has run the step."""

    tokens: Tensor
    drafts: Indices  # for each span; it has a token for each, and one more
    accepted: Tensor | None
    reporting: Indices  # among the tokens
    logprobs: Reading

    def result(self) -> StepResult:
        logprobs = [b""] * len(self.tokens)
        for index, logprob in zip(self.reporting.tolist(), self.logprobs(), strict=True):
            logprobs[index] = logprob
        tokens = self.tokens.tolist()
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
        self._logprob_processor = LogprobProcessor(table.tokens)
        self.score = self._logprob_processor.score
        self.graphs: SamplingGraphs | None = None
        self._original_logprobs = original_logprobs
        self._history = table.tokens
        self._device = table.tokens.device
        self._kernel = kernels.sample
        self._rows = np.zeros(len(self._history), _ROW)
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

    def replay(self, graph_size: int, rows: Indices, positions: Indices) -> SamplerOutput | None:
        """Samples one token for each row by a CUDA graph. Returns None if any of them needs more than that does."""
        if self.graphs is None or not graph_size:
            return None
        settings = self._rows[rows]
        is_changed = _is_penalized(settings) | (settings["biases"] > 0) | (positions < settings["may_stop_from"])
        if len(reporting := self._logprob_processor.reporting(rows)) or is_changed.any():
            return None
        tokens = self.graphs.sample(len(rows), graph_size, self._rows, _truncates(settings))
        return SamplerOutput(_HostTokens(download(tokens), np.zeros_like(rows), None, reporting, list).result)

    def sample(
        self, logits: Tensor, rows: Indices, positions: Indices, drafts: Indices, masks: GrammarMasks | None
    ) -> SamplerOutput:
        """Samples each row's token at its position and after each draft, into the row. It overwrites the logits."""
        if has_drafts := len(logits) > len(rows):
            rows, positions = rows.repeat(1 + drafts), positions_in_runs(positions, 1 + drafts)
        reporting = self._logprob_processor.reporting(rows)
        device_rows, device_positions, device_reporting = upload(self._device, rows, positions, reporting)
        logprobs = self._logprobs(logits.index_select(0, device_reporting), rows[reporting]) if len(reporting) else None
        self._penalize(logits, rows, positions)
        self._bias(logits, rows, positions)
        if masks is not None:
            masks.apply(logits)
        tokens = self.sampling_function(rows)(logits, device_positions)
        accepted = (
            self._accepted(tokens == self._history[device_rows, device_positions], drafts) if has_drafts else None
        )
        self._history[device_rows, device_positions] = tokens.int()
        reading = (
            list
            if logprobs is None
            else self._logprob_processor.report(logprobs, tokens[device_reporting], rows[reporting])
        )
        sampled = _HostTokens(
            download(tokens), drafts, None if accepted is None else download(accepted), reporting, reading
        )
        return SamplerOutput(sampled.result, accepted)

    def _logprobs(self, logits: Tensor, rows: Indices) -> Tensor:
        """Turns logits into logprobs, in place."""
        temperatures = self._rows["temperature"][rows]
        temperatures[temperatures == 0] = 1
        if not self._original_logprobs and (temperatures != 1).any():
            logits /= upload(self._device, temperatures)[0][:, None]
        for part in slices(0, len(logits), logits[0].nbytes):
            logits[part] = logits[part].log_softmax(-1)
        return logits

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
        return lambda logits, positions: self._kernel(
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

    def _penalize(self, logits: Tensor, rows: Indices, positions: Indices) -> None:
        """Applies the penalties.

        It counts afresh from the row, so there is no state to hand off, roll back or rebuild.
        """
        chosen = np.flatnonzero(_is_penalized(self._rows[rows]))
        if not len(chosen):
            return
        chosen = chosen[positions[chosen].argsort()]  # so that one long row widens only its own slice
        row_bytes = 4 * logits.shape[1] + _PENALTY_BYTES_PER_TOKEN * int(positions[chosen[-1]])
        for part in slices(0, len(chosen), row_bytes):
            self._penalize_some(logits, chosen[part], rows[chosen[part]], positions[chosen[part]])

    def _penalize_some(self, logits: Tensor, chosen: Indices, rows: Indices, positions: Indices) -> None:
        """Touches only the logits of tokens that have occurred. Each occurrence writes the same value."""
        settings, vocab_size = self._rows[rows], logits.shape[1]
        origins, device_rows, ends, prompts = upload(
            self._device, chosen * vocab_size, rows, positions, settings["prompt_length"]
        )
        frequency, presence, repetition = (
            column[:, None]
            for column in upload(self._device, settings["frequency"], settings["presence"], settings["repetition"])
        )
        tokens = self._history[:, : int(positions.max())][device_rows]
        columns = torch.arange(tokens.shape[1], device=self._device)
        is_known = columns < ends[:, None]
        tokens = tokens.where(is_known, tokens[:, :1]).long()
        is_generated = is_known & (columns >= prompts[:, None])
        counts = logits.new_zeros((len(rows), vocab_size)).scatter_add_(1, tokens, is_generated.float())
        counts = counts.gather(1, tokens)
        cells = tokens.add_(origins[:, None])
        values = logits.view(-1)[cells]
        values = torch.where(values > 0, values / repetition, values * repetition)
        logits.view(-1)[cells] = values - frequency * counts - presence * (counts > 0)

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

    def replay(self, graph_size: int, rows: Indices, positions: Indices) -> None:
        return None

    def sample(
        self, hidden: Tensor, rows: Indices, positions: Indices, drafts: Indices, masks: GrammarMasks | None
    ) -> SamplerOutput:
        embeddings, count = download(normalize(hidden)), len(rows)
        return SamplerOutput(
            lambda: StepResult([()] * count, [b""] * count, tuple(row.tobytes() for row in embeddings.numpy()))
        )
