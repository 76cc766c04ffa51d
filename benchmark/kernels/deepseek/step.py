"""A decode step through the model's own layers, beside the time that reading its bytes takes."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from baton.device.platforms import platform_of
from baton.executor.startup_checks import choose_gemms, choose_kernel_launch
from baton.layers.attention.backends import open_attention
from baton.layers.attention.base import upload_metadata
from baton.layers.forward_batch import ForwardBatch, Pages, StepMetadata
from baton.layers.quantization.base import choose_quant_method
from baton.models.context import BuildContext
from baton.models.decoder.embedding import EMBEDDING
from baton.models.loader.weights import load_model
from baton.models.mixers import CacheTypes, attention_shape
from baton.models.parameters import Parameters
from baton.parallel.groups import GroupCoordinator
from baton.parallel.moe.base import GlobalTokenCounts
from baton.parallel.topology import ParallelRank
from baton.selection.selector import Selector
from benchmark.common.output import Json, print_table
from benchmark.kernels.deepseek.setups import DTYPE, PAGE_TOKENS, ShardSetup
from benchmark.kernels.timing import device_time_s


class RankModel:
    """One rank's layers with dummy FP8 weights, loaded and autotuned as a worker does."""

    def __init__(self, setup: ShardSetup) -> None:
        self._setup, self._config, self._kernels = setup, setup.config(), setup.kernels()
        self._choices: list[Tensor] = []
        parameters = Parameters(setup.device, DTYPE, quant=choose_quant_method(None, "fp8", self._kernels))
        kernels = replace(self._kernels, route=self._route)
        context = BuildContext(self._config, parameters, kernels, self._config.context_length)
        selector = Selector(platform_of(setup.device), GroupCoordinator(), tuning_seconds=math.inf)
        choose_kernel_launch(selector, DTYPE)
        self._model = load_model(context, None)
        choose_gemms(selector, context)
        # The shared expert is one more choice of every token.
        self._common_bytes = _weight_bytes(parameters, "") - _weight_bytes(parameters, "experts.", EMBEDDING)
        self._expert_bytes = _weight_bytes(parameters, "layers.0.mlp.experts.0.")

    def measure(self, sequences: int, context_tokens: int, bandwidth: float) -> Json:
        """The floor counts the experts that are really chosen: dummy weights favour some."""
        batch, layers = self._batch(sequences, context_tokens), self._config.num_layers
        self._choices.clear()
        if not self._step(batch).isfinite().all() or len(self._choices) != layers:
            raise RuntimeError("The step gave logits that are not finite, or did not route once in each layer.")
        touched = sum(len(set(experts.flatten().tolist())) for experts in self._choices)
        cache_bytes = sum(pages.fields["latent"][0].nbytes for pages in batch.pages.values())
        read_bytes = self._common_bytes + touched * self._expert_bytes + cache_bytes
        time_s = device_time_s(lambda: self._step(batch), self._setup.device)
        return {
            "batch": sequences,
            "context": context_tokens,
            "experts_touched": touched / layers,
            "read_bytes": read_bytes,
            "step_us": time_s * 1e6,
            "share_of_floor": read_bytes / bandwidth / time_s,
        }

    def _route(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        experts, weights = self._kernels.route(*arguments)
        self._choices.append(experts)
        return experts, weights

    def _step(self, batch: ForwardBatch) -> Tensor:
        return self._model.logits(self._model.forward(batch))

    def _batch(self, sequences: int, context_tokens: int) -> ForwardBatch:
        """Each sequence's new token is the last of its context."""
        setup, config, device = self._setup, self._config, self._setup.device
        table, ones = setup.scattered_table(sequences, context_tokens), np.ones(sequences, np.int64)
        shape = attention_shape(config, ParallelRank(), CacheTypes(DTYPE, DTYPE, DTYPE), None)
        assert shape is not None
        backend = open_attention("triton" if device.type == "cuda" else "torch_native", shape, table, PAGE_TOKENS)
        attend = backend.decode(upload_metadata(device, np.arange(sequences), ones * context_tokens, ones, None))
        return ForwardBatch(
            tokens=torch.randint(config.vocab_size, (sequences,), dtype=torch.int32, device=device),
            positions=torch.full((sequences,), context_tokens - 1, device=device),
            pages={layer: Pages(0, {"latent": (setup.cache(table),)}) for layer in range(config.num_layers)},
            slots=[(table[:, -1].long() + 1) * PAGE_TOKENS - 1],
            states={},
            step=StepMetadata([attend], [], GlobalTokenCounts((sequences,))),
        )


def _weight_bytes(parameters: Parameters, *name_parts: str) -> int:
    slots = [slot for name, slot in parameters.slots.items() if any(part in name for part in name_parts)]
    return sum(tensor.nbytes for slot in slots for part in slot.parts for tensor in part.tensors)


def run(setup: ShardSetup, bandwidth: float) -> list[Json]:
    shard = RankModel(setup)
    rows = [shard.measure(*sizes, bandwidth) for sizes in setup.steps]
    layers = setup.config().num_layers
    print_table(f"A decode step of {layers} layers; the floor is its bytes at {bandwidth / 1e9:,.0f} GB/s", rows)
    return rows
