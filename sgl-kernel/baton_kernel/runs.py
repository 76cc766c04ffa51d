"""Runs: short sequences that are told apart by their rows alone, so that one CUDA graph serves any mix of lengths.

`rows` has an item for each token, and consecutive tokens with the same row are a *run*: one sequence of at most
`longest` tokens. A row has at most one run. Padding (see `paged_state`) is exempt from both limits.

Every token gets its output. With `keeps_all`, the state is left as it is after a run's last token. Otherwise it is left
as after the first, and the others, which are drafts, leave no trace.
"""

from torch import Tensor
from torch.nn.functional import pad


def find_runs(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each run's row, and the token at which each run begins, followed by the end of the last."""
    run_rows, lengths = rows.unique_consecutive(return_counts=True)  # type: ignore[no-untyped-call]
    return run_rows, pad(lengths.cumsum(0), (1, 0))
