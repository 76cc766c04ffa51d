"""Another way replaces the plain one only where it was clearly faster, and gave the same result."""

import logging
import math
import time
from collections.abc import Callable
from functools import cache, partial
from itertools import pairwise

import torch
from triton.runtime.errors import OutOfResources

from baton.layers.chain import MANY_TOKENS, Chain, Separate, Way
from baton.layers.tuning import OUT_OF_TIME
from baton.layers.tuning.lock import device_lock
from baton.layers.tuning.records import Records
from baton.layers.tuning.trials import Relay, Shape, StandIns, Trial
from baton_kernel import load_kernels
from baton_kernel.cublas_fp8_linear.reference import suits_cublas
from baton_kernel.fp8_linear.fused import MOST_UNQUANTIZED_TOKENS
from baton_kernel.limits import Limits, limits_of
from baton_kernel.overlap import overlap_options, set_overlap
from baton_kernel.project.tiles import tiles_for

logger = logging.getLogger(__name__)

Timer = Callable[[Callable[[], None]], float]

# A choice is timed at one of these numbers of tokens, and holds down to the one before.
_TIMED_TOKENS = 1, 4, 8, 16, 32, 256, MANY_TOKENS
_RELAY_SHAPE = 2048, 2048
# Of the plain way's time. A choice is kept for good, so noise must not make it.
_WINNING_SHARE = 0.97


class Chooser:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, device_name: str, timer: Timer, budget_seconds: float
    ) -> None:
        """Once it has spent the budget, the shapes that are left wait for the next start."""
        self._stand_ins = StandIns(load_kernels("triton"), device, dtype)
        self._records = Records(device_name, dtype)
        self._timer = timer
        self._seconds_left = budget_seconds
        self._device, self._dtype = device, dtype
        self._ways: dict[Shape, dict[int, Way]] = {}
        self._shapes_left = 0

    def ways(self, shape: Shape) -> dict[int, Way]:
        """For `Chain.ways`. It may wait for the device, and so must not be called during a capture."""
        if shape not in self._ways:
            self._ways[shape] = self._choose_all(shape)
            torch.cuda.empty_cache()  # or later weights would be cut from the stand-ins' memory, and pin all of it
        return self._ways[shape]

    def overlap_wins(self) -> bool:
        """Whether kernels should start before the ones that they follow have ended. Leaves the setting off."""
        return bool(self._answer("overlap", 2, self._probe_overlap))

    def _answer(self, question: str, answers: int, measure: Callable[[], int]) -> int | None:
        """Answer 0 is the plain way. None if there is no time to measure; waiting for the device's lock takes some."""
        if (known := self._records.get(question, answers)) is not None or self._seconds_left <= 0:
            return known
        started = time.monotonic()
        with device_lock(self._device, self._seconds_left) as may_time:
            known = self._records.get(question, answers)  # the worker that had the lock may have measured it
            if known is None and may_time:
                known = self._record(question, measure)
        self._seconds_left -= time.monotonic() - started
        return known

    def _record(self, question: str, measure: Callable[[], int]) -> int:
        try:
            answer = measure()
        except Exception:
            # Not recorded, so that every start says so.
            logger.exception("Measuring %s failed, so the plain way is used; please report this", question)
            return 0
        self._records.put(question, answer)
        return answer

    def _probe_overlap(self) -> int:
        chains = self._stand_ins.chains(Shape(*_RELAY_SHAPE, norm_dtype=self._dtype))
        x, tile = (
            self._stand_ins.noise(1, _RELAY_SHAPE[1]),
            tiles_for(1, *_RELAY_SHAPE, None, limits_of(self._device))[0],
        )
        # Some links are separate kernels, so that ours come both before and after cuBLAS.
        relays = [Relay(chains, x, [tile, tile, tile, Separate.PLAIN], torch.empty_like(x)) for _ in range(2)]
        apart, overlapped = (self._time_relay(relay, is_on) for relay, is_on in zip(relays, (False, True), strict=True))
        logger.debug("Kernels take %.1f us apart, and %.1f us overlapped", 1e6 * apart, 1e6 * overlapped)
        if not torch.equal(relays[0].result, relays[1].result):
            raise ArithmeticError("Overlapped kernels gave a wrong result.")
        return int(overlapped < _WINNING_SHARE * apart)

    def _time_relay(self, relay: Relay, overlaps: bool) -> float:
        set_overlap(overlaps)
        try:
            return self._timer(relay)
        finally:
            set_overlap(False)

    def _choose_all(self, shape: Shape) -> dict[int, Way]:
        chains = cache(partial(self._stand_ins.chains, shape))
        chosen = {tokens: self._choose(shape, tokens, chains) for tokens in _TIMED_TOKENS}
        if None in chosen.values():
            self._shapes_left += 1
            logger.info("%s for %s; shapes left for the next start: %d", OUT_OF_TIME, shape, self._shapes_left)
        ways: dict[int, Way] = {}
        for fewer, tokens in pairwise((0, *_TIMED_TOKENS)):
            if (way := chosen[tokens]) is not None and way is not Separate.PLAIN:
                ways |= dict.fromkeys(range(fewer + 1, tokens + 1), way)
        return ways

    def _choose(self, shape: Shape, tokens: int, chains: Callable[[], list[Chain]]) -> Way | None:
        def race() -> int:
            x, residual = (self._stand_ins.noise(tokens, shape.depth) for _ in range(2))
            return self._race(question, [Trial(chains(), x, residual, way) for way in ways])

        ways = _candidates(shape, tokens, limits_of(self._device))
        question = f"{shape} at {tokens} tokens with {overlap_options()}"
        best = 0 if len(ways) == 1 else self._answer(question, len(ways), race)
        way = None if best is None else ways[best]
        logger.debug("%s: %s", question, way or "not measured")
        return way

    def _race(self, question: str, trials: list[Trial]) -> int:
        micros = [1e6 * self._time(trial) / len(trial.chains) for trial in trials]
        logger.debug("%s: the plain way and the others took %s us", question, ", ".join(f"{us:.1f}" for us in micros))
        if min(micros) >= _WINNING_SHARE * micros[0]:
            return 0
        best = micros.index(min(micros))
        if not trials[best].agrees_with_the_plain_way():
            raise ArithmeticError(f"{trials[best].way} gave a wrong result.")
        return best

    def _time(self, trial: Trial) -> float:
        """Infinite if the GPU has too little shared memory for a tile, or no block-scaled product in cuBLAS."""
        refusals = (RuntimeError, ValueError) if trial.way is Separate.CUBLAS_FP8 else (OutOfResources,)
        try:
            return self._timer(trial)
        except refusals as error:
            if trial.way is Separate.PLAIN or isinstance(error, torch.OutOfMemoryError):
                raise  # it says nothing lasting about this way
            logger.error("%s cannot run on this device, and is not used: %s", trial.way, error)
            return math.inf


def _candidates(shape: Shape, tokens: int, limits: Limits) -> list[Way]:
    block = shape.fp8_block
    ways: list[Way] = [
        Separate.PLAIN,
        *tiles_for(tokens, shape.rows, shape.depth, None if block is None else block[1], limits),
    ]
    if tokens > MOST_UNQUANTIZED_TOKENS and suits_cublas(shape.rows, shape.depth, block):
        ways.append(Separate.CUBLAS_FP8)
    return ways
