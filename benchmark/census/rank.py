"""The first rank of a worker on the meta device, with the real executor, and the plans of its steps."""

import json
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from baton.config.server_args import ServerArgs
from baton.core.kv_cache.layout import FIRST_BLOCK
from baton.core.messages import SamplingParams
from baton.core.plan import NewRequest, Plan, Span, SpanKind
from baton.core.tokens import packed
from baton.executor.build import ExecutorBuilder
from baton.models.config import read_config
from baton.models.decoder.model import Layer
from baton.models.loader import weights
from baton.models.loader.hashing import Hasher, Sharing
from benchmark.census.doubles import TrustingSelector, first_rank, load_weights
from benchmark.census.recorder import Launch, Recorder
from benchmark.census.shapes import Shape, Step

_PARAMS = SamplingParams(temperature=0.6, top_p=0.95)


class MetaRank:
    """Builds a shape's executor, with its graphs, and records its steps. `layers` cuts the model to its first."""

    @torch.inference_mode()
    def __init__(self, recorder: Recorder, shape: Shape, layers: int | None) -> None:
        self._recorder = recorder
        self.layer_kinds: dict[int, str] = {}
        with tempfile.TemporaryDirectory() as name:
            keys = shape.keys | ({"num_hidden_layers": layers} if layers else {})
            (folder := Path(name)).joinpath("config.json").write_text(json.dumps(keys))
            args = ServerArgs(model_path=name, load_format="dummy", attention_backend="triton", **shape.flags)
            mesh, hasher = first_rank(recorder, args.topology), Hasher(Sharing())
            fill = partial(load_weights, shape.memory_gib << 30)
            with self._recording() as self.start, patch.object(weights, "fill_dummy", fill):
                builder = ExecutorBuilder(args, read_config(folder), folder, mesh, TrustingSelector(), hasher)
                self.executor = builder.build(recorder.capture, None)
                builder.context.dispatcher.end_startup()
        self.context, self.scheduler_config = builder.context, builder.scheduler_config

    def run(self, step: Step) -> tuple[list[Launch], float]:
        """Returns a step's launches, and the host's seconds. A decode step follows another, as most do."""
        kind, rows = SpanKind.DECODE if step.cached_tokens else SpanKind.PREFILL, range(step.requests)
        spans = tuple(Span(kind, row, step.cached_tokens, step.new_tokens, samples=True) for row in rows)
        first = Plan(self._new_requests(step), spans=spans)
        self._launch(first)
        return self._launch(Plan(spans=spans) if step.cached_tokens else first)

    def _new_requests(self, step: Step) -> tuple[NewRequest, ...]:
        layout, length = self.executor.kv_pool.layout, step.cached_tokens + step.new_tokens
        pages, tokens = len(layout.pages(0, length)), packed([0] * length)
        blocks = tuple((FIRST_BLOCK,) * group.width * (1 if group.recurrent else pages) for group in layout.groups)
        return tuple(NewRequest(row, tokens, length, _PARAMS, 0, blocks) for row in range(step.requests))

    def _launch(self, plan: Plan) -> tuple[list[Launch], float]:
        with self._recording() as launches:
            started_s = time.thread_time() - self._recorder.paused_s
            self.executor.launch(plan)
            self.context.dispatcher.end_step()
            return launches, time.thread_time() - self._recorder.paused_s - started_s

    @contextmanager
    def _recording(self) -> Iterator[list[Launch]]:
        recorder, call, numbers = self._recorder, Layer.__call__, dict[Layer, int]()

        def numbered(layer: Layer, *args: Any) -> Any:
            recorder.layer = numbers.setdefault(layer, len(numbers))
            self.layer_kinds[recorder.layer] = f"{type(layer.mixer).__name__}+{type(layer.mlp).__name__}"
            result = call(layer, *args)
            recorder.layer = None
            return result

        recorder.launches = []
        with recorder, patch.object(Layer, "__call__", numbered):
            yield recorder.launches
