"""Finding the `runs`, inside a Triton kernel that has programs for every token."""

import triton.language as tl

from baton_kernel.launch import jit


@jit()
def run_at(rows: tl.tensor, token: tl.tensor, tokens: tl.tensor, LONGEST: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the token's row, and how many tokens from it on its program takes: 0 if an earlier one takes it.

    No load depends on another, so this takes no longer than reading the row.
    """
    row, length = tl.load(rows + token), 1
    if LONGEST > 1:
        previous = tl.load(rows + tl.maximum(token - 1, 0))
        # Only padding can outlast the reach of its first token, and then it does no harm to write its zeros twice.
        beyond_reach = (token >= LONGEST) & (tl.load(rows + tl.maximum(token - LONGEST, 0)) == row)
        goes_on = (token == 0) | (previous != row) | beyond_reach
        length = goes_on.to(tl.int32)
        for step in tl.static_range(1, LONGEST):
            goes_on &= (token + step < tokens) & (tl.load(rows + tl.minimum(token + step, tokens - 1)) == row)
            length += goes_on.to(tl.int32)
    return row, length
