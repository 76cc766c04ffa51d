"""From last hidden states to embeddings. It stands where a generating worker has its sampler."""

from torch import Tensor
from torch.nn.functional import normalize

from baton.core.plan import Join, StepResult
from baton.executor.guides import Masks
from baton.executor.sampler import Answer
from baton.uploads import Indices, download


class Pooler:
    def seat(self, join: Join) -> None:
        pass

    def replay(self, graph_size: int, rows: Indices, positions: Indices) -> None:
        return None

    def answer(self, hidden: Tensor, rows: Indices, positions: Indices, drafts: Indices, masks: Masks | None) -> Answer:
        embeddings, count = download(normalize(hidden)), len(rows)
        return Answer(
            lambda: StepResult([()] * count, [b""] * count, tuple(row.tobytes() for row in embeddings.numpy()))
        )
