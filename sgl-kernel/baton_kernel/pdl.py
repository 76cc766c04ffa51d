"""Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream is still running.

It is safe by two rules, which every kernel that is launched with `pdl_options` keeps:

- Every program calls `await_inputs` before it writes anything, returns, or reads anything but weights and the step's
  lengths and block tables, which no layer writes. A new output may lie in memory that the kernel before is still
  reading, and no kernel may end before the one that it follows.
- The next kernel may start only after that wait, so it never overlaps any but the one directly before it.

Other libraries' kernels either wait in the same way, or are launched as usual, and then start after ours have ended.
"""

import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from baton_kernel.launch import jit

PREFETCH_BYTES = tl.constexpr(64)  # two sectors, which the L2 cache fetches together

_options = {"PDL": False}


def set_pdl(is_on: bool) -> None:
    """Turns PDL on or off for this process. It starts off, and must stay off on a device that lacks it."""
    global _options
    _options = {"PDL": True, "launch_pdl": True} if is_on else {"PDL": False}


def pdl_options() -> dict[str, bool]:
    """The launch attribute and the kernel's `PDL` constant together: the first without the second is a data race."""
    return _options


@jit()
def await_inputs(PDL: tl.constexpr, ADMIT_NEXT: tl.constexpr = True) -> None:
    if PDL:
        gdc_wait()
        if ADMIT_NEXT:
            gdc_launch_dependents()


@jit()
def prefetch(pointers: tl.tensor) -> None:
    """Prefetches into the L2 cache, which needs no registers and is never stale."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers.to(tl.int64)], tl.int32, is_pure=False, pack=1
    )
