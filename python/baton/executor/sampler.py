"""From logits to tokens, for a whole batch and without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from baton.core.messages import Logprob
from baton.core.plan import Join, StepResult
from baton.executor.tables import RowTables
from baton.layers.device import Indices, upload
from baton_kernel import Kernels

_ROW = np.dtype(
    [
        *((name, np.float32) for name in ("temperature", "top_p", "min_p", "frequency", "presence", "repetition")),
        *((name, np.int64) for name in ("top_k", "key", "prompt_length", "may_stop_from", "top_logprobs", "biases")),
    ]
)
_NO_LOGPROBS = -1


def noise_key(seed: int, sample: int) -> int:
    """With the position and the token id, this alone decides a token's noise: not the batch, nor the worker."""
    return int.from_bytes(blake2b(f"{seed}/{sample}".encode(), digest_size=8).digest(), signed=True)


@dataclass(frozen=True)
class Sampled:
    """Host tensors that are complete only once the device has run the step."""

    tokens: Tensor
    top_counts: Indices  # for each token, how many alternatives it reports, or _NO_LOGPROBS
    logprobs: tuple[Tensor, ...] = ()  # of the tokens that report: their own, and the alternatives' values and ids

    def result(self) -> StepResult:
        logprobs: list[tuple[Logprob, ...]] = [()] * len(self.tokens)
        reporting = np.flatnonzero(self.top_counts != _NO_LOGPROBS).tolist()
        for index, own, values, ids in zip(reporting, *(part.tolist() for part in self.logprobs), strict=True):
            count = self.top_counts[index]
            logprobs[index] = (Logprob(own, tuple(zip(ids[:count], values[:count], strict=True))),)
        return StepResult([(token,) for token in self.tokens.tolist()], logprobs)


class Sampler:
    def __init__(self, tables: RowTables, kernels: Kernels) -> None:
        self._history = tables.tokens
        self._device = tables.tokens.device
        self._sample = kernels.sample
        self._rows = np.zeros(len(self._history), _ROW)
        # For each row, (token, what is added to its logit).
        self._biases = [np.empty((0, 2))] * len(self._history)
        self._stop_bans = [np.empty((0, 2))] * len(self._history)

    def seat(self, join: Join) -> None:
        params = join.params
        self._rows[join.row] = (
            params.temperature,
            params.top_p,
            params.min_p,
            params.frequency_penalty,
            params.presence_penalty,
            params.repetition_penalty,
            params.top_k,
            noise_key(params.seed or 0, join.sample),
            join.prompt_length,
            join.prompt_length + params.min_new_tokens,
            _NO_LOGPROBS if params.top_logprobs is None else params.top_logprobs,
            len(params.logit_bias),
        )
        self._biases[join.row] = np.array(params.logit_bias).reshape(-1, 2)
        self._stop_bans[join.row] = np.array([(token, -np.inf) for token in params.stop_token_ids]).reshape(-1, 2)

    def answer(self, logits: Tensor, rows: Indices, positions: Indices) -> Callable[[], StepResult]:
        """Draws the token at each row's position, and appends it to the row. Overwrites the logits."""
        settings = self._rows[rows]
        top_counts = settings["top_logprobs"]
        reporting = np.flatnonzero(top_counts != _NO_LOGPROBS)
        device_rows, device_positions, top_k, keys, device_reporting = upload(
            self._device, rows, positions, settings["top_k"], settings["key"], reporting
        )
        logprobs = logits.index_select(0, device_reporting).log_softmax(-1) if len(reporting) else None
        self._penalize(logits, rows, positions)
        self._bias(logits, rows, positions)
        if settings["temperature"].any():
            temperature, top_p, min_p = upload(self._device, *(settings[k] for k in ("temperature", "top_p", "min_p")))
            truncate = bool(((settings["top_k"] > 0) | (settings["top_p"] < 1) | (settings["min_p"] > 0)).any())
            tokens = self._sample(logits, temperature, top_k, top_p, min_p, keys, device_positions, truncate)
        else:
            tokens = logits.argmax(-1)
        self._history[device_rows, device_positions] = tokens.int()
        if logprobs is None:
            return Sampled(_download(tokens), top_counts).result
        own = logprobs.gather(1, tokens[device_reporting, None])[:, 0]
        alternatives = logprobs.topk(min(int(top_counts.max()), logprobs.shape[1]))
        return Sampled(_download(tokens), top_counts, tuple(map(_download, (own, *alternatives)))).result

    def _penalize(self, logits: Tensor, rows: Indices, positions: Indices) -> None:
        """Counts afresh from the row's tokens, so there is no state to hand off, roll back or rebuild."""
        settings = self._rows[rows]
        chosen = np.flatnonzero(
            (settings["frequency"] != 0) | (settings["presence"] != 0) | (settings["repetition"] != 1)
        )
        if not len(chosen):
            return
        settings = settings[chosen]
        indices, rows_, ends, prompts = upload(
            self._device, chosen, rows[chosen], positions[chosen], settings["prompt_length"]
        )
        frequency, presence, repetition = (
            column[:, None]
            for column in upload(self._device, settings["frequency"], settings["presence"], settings["repetition"])
        )
        tokens = self._history[:, : int(positions[chosen].max())][rows_].long()
        columns = torch.arange(tokens.shape[1], device=self._device)
        known = columns < ends[:, None]
        values = logits[indices]
        seen = torch.zeros_like(values).scatter_add_(1, tokens, known.float()) > 0
        counts = torch.zeros_like(values).scatter_add_(1, tokens, (known & (columns >= prompts[:, None])).float())
        values = torch.where(seen, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[indices] = values - frequency * counts - presence * (counts > 0)

    def _bias(self, logits: Tensor, rows: Indices, positions: Indices) -> None:
        settings = self._rows[rows]
        changes = [(index, self._biases[rows[index]]) for index in np.flatnonzero(settings["biases"])]
        too_short = np.flatnonzero(positions < settings["may_stop_from"])
        changes += [(index, self._stop_bans[rows[index]]) for index in too_short]
        if not changes:
            return
        owners = np.repeat([index for index, _ in changes], [len(pairs) for _, pairs in changes])
        tokens, amounts = np.concatenate([pairs for _, pairs in changes]).T
        (cells,) = upload(self._device, owners * logits.shape[1] + tokens.astype(np.int64))
        logits.view(-1).index_add_(0, cells, *upload(self._device, amounts.astype(np.float32)))


def _download(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)
