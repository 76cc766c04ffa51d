"""The kernel selector and autotuner, which chooses among the implementations of each operation.

An operation has an ordered list: a vendor's kernel, ours, and last the torch reference. An implementation is used only
after it has agreed with the reference on this device, in calls that this model really made. One that fails to load,
compile, launch or agree gives way to the next, unless the user named it. Where the order is in doubt, those that agree
are autotuned. What one rank rejects, all reject. Verdicts are cached on disk, so a warm start checks nothing.
"""

import logging
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Generic, TypeVar

import msgspec
import torch

from baton.core.messages import KernelChoice
from baton.device.platforms import Launch, Platform, gpu_of
from baton.parallel.groups import GroupCoordinator
from baton.selection.compare import KernelCall, KernelComparison, Mismatch
from baton.selection.timing import POLL_S, GraphTimer, shared_timing_lock, try_timing
from baton.selection.verdicts import Verdicts
from baton.utils.errors import StartupError

logger = logging.getLogger(__name__)

T = TypeVar("T")

_PASSED = ""  # any other verdict is the reason for a failure
# Of the last implementation's time. A choice is kept for good, so noise must not make it.
_WINNING_SHARE = 0.97
_LONGEST_WAIT_TO_TIME_S = 60
_REASON_CHARACTERS = 300


@dataclass(frozen=True)
class Implementation(Generic[T]):
    """One named implementation of an operation, which is loaded at first use."""

    name: str
    load: Callable[[], T]
    breaks_graphs: bool = False  # it waits for the device, in steps that a graph would hold

    @cached_property
    def loaded(self) -> T:
        return self.load()


@dataclass(frozen=True, eq=False)
class Operation(Generic[T]):
    """An operation with its implementations in order of preference. The last is the reference."""

    name: str
    implementations: Sequence[Implementation[T]]
    shapes: str  # all else that a verdict depends on, beside the device and the software
    flag: str = ""  # with which the user named the first implementation

    @property
    def reference(self) -> Implementation[T]:
        return self.implementations[-1]


@dataclass(frozen=True)
class Benchmark(Generic[T]):
    """An operation to autotune, with the means to check and to time each implementation."""

    operation: Operation[T]
    call: Callable[[], KernelCall[T]]  # for checking one
    launch: Callable[[T], Launch]  # for timing one


class _Findings(msgspec.Struct):
    """One rank's verdicts on the implementations of an operation, and the one that it timed fastest."""

    verdicts: dict[str, str] = {}
    fastest: str | None = None


class Selector:
    """Selects, checks and autotunes one rank's kernels, in agreement with the other ranks."""

    def __init__(self, platform: Platform, ranks: GroupCoordinator, tuning_seconds: float) -> None:
        """Every rank must make the same calls of `prove`, both kinds of `autotune`, `agree` and `on_every_rank`."""
        self.platform = platform
        self.verdicts = Verdicts.of(platform)
        self._ranks = ranks
        self._seconds_left = tuning_seconds
        self._used: dict[Operation[Any], _Findings] = {}
        self._rejections: dict[str, dict[str, str]] = {}  # of any rank, by operation and implementation
        self._winners: dict[Operation[Any], Implementation[Any]] = {}
        self._checked: set[Hashable] = set()

    def first(self, operation: Operation[T]) -> Implementation[T]:
        """The best implementation that no rank has rejected, or the autotuned winner."""
        return self._winners.get(operation) or self._candidates(operation)[0]

    def choose(self, operation: Operation[T]) -> T:
        self.use(operation)
        return self.first(operation).loaded

    def choose_together(self, operation: Operation[T]) -> T:
        """Like `choose`, after adopting what the other ranks have rejected. Every rank must call it."""
        self.use(operation)
        self.agree()
        return self.choose(operation)

    def uses(self, operation: Operation[Any]) -> bool:
        return operation in self._used

    def has_passed(self, operation: Operation[T], implementation: Implementation[T]) -> bool:
        verdicts = self._used[operation].verdicts
        return implementation is operation.reference or verdicts.get(implementation.name) == _PASSED

    def on_every_rank(self, holds: bool) -> bool:
        return bool(self._ranks.all_reduce_min(holds, self.platform.device))

    def choices(self) -> dict[str, KernelChoice]:
        return {
            operation.name: KernelChoice(self.first(operation).name, self._rejections.get(operation.name, {}))
            for operation in sorted(self._used, key=lambda operation: operation.name)
        }

    def graph_breakers(self) -> set[str]:
        return {operation.name for operation in self._used if self.first(operation).breaks_graphs}

    def prove(self, operations: Sequence[Operation[Any]], steps: Callable[[], None]) -> None:
        """Repeats `steps`, which make their calls through `run`, until all that they use has passed on every rank."""
        if all(len(operation.implementations) == 1 for operation in operations):
            return
        key = _cache_key(operations[0], "the other operations that steps use")
        names = self.recall(key, list[str])
        while True:
            for operation in (operation for operation in operations if operation.name in (names or ())):
                self._load(operation)
            self.agree()
            have_passed = all(self.has_passed(each, self.first(each)) for each in filter(self.uses, operations))
            if self.on_every_rank(names is not None and have_passed):
                return
            self._checked.clear()
            on_trial = {operation: self.first(operation) for operation in operations}
            steps()
            for operation, implementation in on_trial.items():
                # One that took over halfway has missed the earlier calls, and is on trial in the next round.
                if operation in self._used and self.first(operation) is implementation:
                    self.accept(operation, implementation)
            names = [operation.name for operation in on_trial if operation in self._used]
            self.verdicts.put(key, names)

    def run(self, operation: Operation[T], key: Hashable, call: Callable[[], KernelCall[T]]) -> Any:
        """Makes a call with the first implementation, and checks that unless one with this key has been checked."""
        self.use(operation)
        implementation = self.first(operation)
        if (key := (operation, implementation.name, key)) in self._checked:
            return call().run(implementation.loaded)
        self._checked.add(key)
        return self.check(operation, implementation, call())

    def check(self, operation: Operation[T], implementation: Implementation[T], call: KernelCall[T]) -> Any:
        """Makes a call, checked unless the implementation has passed. Its result and writes are always right."""
        if self.has_passed(operation, implementation):
            return call.run(implementation.loaded)
        return self.compare(operation, implementation, call)[0]

    def compare(
        self, operation: Operation[T], implementation: Implementation[T], call: KernelCall[T]
    ) -> tuple[Any, float]:
        """Returns the reference's result, and the implementation's error."""
        comparison, error = KernelComparison(call), float("nan")
        with self.attempt(operation, implementation):
            comparison.run_candidate(implementation.loaded)
        expected = comparison.run_reference(operation.reference.loaded)
        if implementation in self._candidates(operation):
            try:
                error = comparison.error(expected)
                logger.debug(
                    "%s for %s: error %.2g of %.2g", implementation.name, operation.name, error, call.tolerance
                )
            except Mismatch as mismatch:
                self._reject(operation, implementation, str(mismatch), is_lasting=True)
        del comparison
        self.platform.release_cached_memory()  # or a library's lasting workspace would be cut from it, and pin it all
        return expected, error

    @contextmanager
    def attempt(self, operation: Operation[T], implementation: Implementation[T]) -> Iterator[None]:
        """If the body fails, the implementation is rejected, and the caller goes on."""
        self.use(operation)
        self.platform.synchronize()  # so that it is not blamed for the work before it
        try:
            yield
            self.platform.synchronize()
        except torch.OutOfMemoryError:
            raise  # it says nothing about this implementation
        except Exception as error:
            logger.debug("%s failed for %s", implementation.name, operation.name, exc_info=True)
            reason = str(error) if isinstance(error, Mismatch) else f"{type(error).__name__}: {error}"
            is_usable = self._device_is_usable()
            # A missing header or a full disk is mended with no change of version, so other errors are not remembered.
            self._reject(operation, implementation, reason, is_lasting=isinstance(error, Mismatch) or not is_usable)
            if not is_usable:
                raise StartupError(
                    f"{implementation.name} crashed the GPU in {operation.name}. Start again, and it is left out."
                ) from error

    def accept(self, operation: Operation[T], implementation: Implementation[T]) -> None:
        if not self.has_passed(operation, implementation):
            self._used[operation].verdicts[implementation.name] = _PASSED
            self.verdicts.put(_cache_key(operation, implementation.name), _PASSED)

    def autotune(self, benchmarks: Sequence[Benchmark[Any]]) -> None:
        """Checks and times the implementations of each benchmark, and keeps the fastest.

        Checking compiles every kernel, so only the timing is charged to the budget.
        """
        for benchmark in benchmarks:
            self.use(benchmark.operation)
        with shared_timing_lock(self.platform):
            for benchmark in self._undecided(benchmarks) if self._seconds_left > 0 else ():
                for implementation in self._candidates(benchmark.operation)[:-1]:
                    with self.attempt(benchmark.operation, implementation):  # here even the reference may fail
                        self.check(benchmark.operation, implementation, benchmark.call())
                    if implementation in self._candidates(benchmark.operation):
                        self.accept(benchmark.operation, implementation)
        deadline_s = time.monotonic() + _LONGEST_WAIT_TO_TIME_S
        # The worker that holds the GPU may be timing the very same benchmarks.
        while (undecided := self._undecided(benchmarks)) and self._seconds_left > 0 and time.monotonic() < deadline_s:
            with try_timing(self.platform) as may_time:
                if may_time:
                    self._time(undecided)
            time.sleep(0 if may_time else POLL_S)
        if undecided:
            logger.info("No time is left to choose kernels; %d choices wait for the next start", len(undecided))
        everyone = self.agree()
        for benchmark in benchmarks:
            self._winners[benchmark.operation] = self._winner(benchmark.operation, everyone)

    def autotune_collectives(self, benchmarks: Sequence[Benchmark[Any]]) -> None:
        """Like `autotune`, for collectives. Whatever each rank remembers or has time for, all make the same calls."""
        for benchmark in benchmarks:
            self.use(benchmark.operation)
        self.agree()
        with shared_timing_lock(self.platform):
            for benchmark in benchmarks:
                for implementation in self._candidates(operation := benchmark.operation)[:-1]:
                    if not self.on_every_rank(self.has_passed(operation, implementation)):
                        self.compare(operation, implementation, benchmark.call())
                    if implementation in self._candidates(operation):
                        self.accept(operation, implementation)
        self.agree()
        deadline_s = time.monotonic() + _LONGEST_WAIT_TO_TIME_S
        for benchmark in benchmarks:
            while self.on_every_rank(
                bool(self._undecided([benchmark])) and self._seconds_left > 0 and time.monotonic() < deadline_s
            ):
                with try_timing(self.platform) as has_lock:
                    if may_time := self.on_every_rank(has_lock):
                        self._time([benchmark])
                time.sleep(0 if may_time else POLL_S)
        everyone = self.agree()
        for benchmark in benchmarks:
            self._winners[benchmark.operation] = self._winner(benchmark.operation, everyone)

    def remember_failure(self, operation: Operation[T], implementation: Implementation[T], reason: str) -> None:
        self.verdicts.put(_cache_key(operation, implementation.name), reason)

    def agree(self) -> list[dict[str, _Findings]]:
        """Tells the other ranks what this one has found, and adopts their rejections."""
        own = msgspec.json.encode({operation.name: findings for operation, findings in self._used.items()})
        gathered = self._ranks.all_gather_bytes(own, self.platform.device)
        everyone = [msgspec.json.decode(each, type=dict[str, _Findings]) for each in gathered]
        for findings in everyone:
            for name, found in findings.items():
                for implementation, reason in found.verdicts.items():
                    if reason != _PASSED:
                        self._rejections.setdefault(name, {}).setdefault(implementation, reason)
        return everyone

    def use(self, operation: Operation[Any]) -> None:
        """Notes that the model has this operation, and recalls its verdicts."""
        if operation in self._used:
            return
        self._used[operation] = _Findings()
        for implementation in operation.implementations[:-1]:
            verdict = self.recall(_cache_key(operation, implementation.name), str)
            if verdict == _PASSED:
                self._used[operation].verdicts[implementation.name] = _PASSED
            elif verdict is not None and not operation.flag:
                reason = f"{verdict} (remembered in {self.verdicts.folder})"
                self._reject(operation, implementation, reason, is_lasting=False)

    def recall(self, key: str, kind: type[T]) -> T | None:
        return self.verdicts.get(key, kind)

    def _load(self, operation: Operation[Any]) -> None:
        self.use(operation)
        while (implementation := self.first(operation)) is not operation.reference:
            with self.attempt(operation, implementation):
                _ = implementation.loaded
                return

    def _candidates(self, operation: Operation[T]) -> list[Implementation[T]]:
        rejected = self._rejections.get(operation.name, {})
        return [*(each for each in operation.implementations[:-1] if each.name not in rejected), operation.reference]

    def _reject(
        self, operation: Operation[T], implementation: Implementation[T], reason: str, is_lasting: bool
    ) -> None:
        name, reason = implementation.name, _shorten(reason)
        if self._used[operation].verdicts.get(name):
            return  # its first fault is the telling one
        if is_lasting:
            self.remember_failure(operation, implementation, reason)
        if operation.flag:
            raise StartupError(
                f"{operation.flag} fails in {operation.name}: {reason}. Leave the flag out to let Baton choose."
            )
        self._used[operation].verdicts[name] = self._rejections.setdefault(operation.name, {})[name] = reason
        logger.warning("%s gives way for %s: %s. Please report this", name, operation.name, reason)

    def _device_is_usable(self) -> bool:
        """Whether the GPU still works. After a bad access, every call of the driver fails until the process ends."""
        try:
            self.platform.synchronize()
        except RuntimeError:
            return False
        return True

    def _undecided(self, benchmarks: Iterable[Benchmark[Any]]) -> list[Benchmark[Any]]:
        for benchmark in benchmarks:
            findings = self._used[benchmark.operation]
            findings.fastest = findings.fastest or self.recall(self._fastest_cache_key(benchmark.operation), str)
        return [benchmark for benchmark in benchmarks if self._used[benchmark.operation].fastest is None]

    def _time(self, benchmarks: Sequence[Benchmark[Any]]) -> None:
        timer = GraphTimer(gpu_of(self.platform.device))
        for benchmark in benchmarks:
            if self._seconds_left <= 0:
                return
            operation, started_s = benchmark.operation, time.monotonic()
            seconds = self._measure(benchmark, timer)
            self._seconds_left -= time.monotonic() - started_s
            logger.debug("%s: %s", operation.name, ", ".join(f"{n} {1e6 * s:.1f} us" for n, s in seconds.items()))
            seconds[operation.reference.name] = _WINNING_SHARE * seconds.get(operation.reference.name, 0)
            self._used[operation].fastest = min(seconds, key=seconds.__getitem__)
            self.verdicts.put(self._fastest_cache_key(operation), self._used[operation].fastest)

    def _fastest_cache_key(self, operation: Operation[Any]) -> str:
        """The cache key of a winner. It names the candidates, so that one which failed by chance is tried again."""
        return _cache_key(operation, f"the fastest of {[each.name for each in self._candidates(operation)]}")

    def _measure(self, benchmark: Benchmark[Any], timer: GraphTimer) -> dict[str, float]:
        operation, seconds = benchmark.operation, {}
        for implementation in self._candidates(operation)[:-1]:
            with self.attempt(operation, implementation):
                seconds[implementation.name] = timer(benchmark.launch(implementation.loaded))
        if seconds:
            seconds[operation.reference.name] = timer(benchmark.launch(operation.reference.loaded))
        return seconds

    def _winner(self, operation: Operation[T], everyone: Sequence[dict[str, _Findings]]) -> Implementation[T]:
        """The fastest implementation on the first rank that has timed any, if it has passed on all ranks."""
        findings = [each[operation.name] for each in everyone if operation.name in each]
        fastest = next((each.fastest for each in findings if each.fastest), "")
        has_passed = all(each.verdicts.get(fastest) == _PASSED for each in findings)
        return next((i for i in operation.implementations if i.name == fastest and has_passed), operation.reference)


def _cache_key(operation: Operation[Any], subject: str) -> str:
    return f"{subject} for {operation.name} on {operation.shapes}"


def _shorten(reason: str) -> str:
    """Cuts the middle out of a long reason, since a compiler's error begins with its kind and ends with its cause."""
    line, half = " ".join(reason.split()), _REASON_CHARACTERS // 2
    return line if len(line) <= _REASON_CHARACTERS else f"{line[:half]} ... {line[-half:]}"
