"""From last hidden states to embeddings. It stands where a generating worker has its sampler."""

from collections.abc import Callable

from torch import Tensor
from torch.nn.functional import normalize

from baton.core.plan import Join, StepResult
from baton.layers.device import Indices


class Pooler:
    def seat(self, join: Join) -> None:
        pass

    def answer(self, outputs: Tensor, rows: Indices, positions: Indices) -> Callable[[], StepResult]:
        embeddings, count = normalize(outputs).to("cpu", non_blocking=True), len(rows)
        return lambda: StepResult([()] * count, [()] * count, tuple(row.tobytes() for row in embeddings.numpy()))
