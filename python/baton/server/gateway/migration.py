"""Live migration: the gateway moves running streams off workers that are leaving, or short of memory.

A migration has three parts. The target copies the stream's pages while that still runs. The source then suspends the
stream, and holds its KV cache in a room. At last the router starts a new attempt on the target, whose hand-off from
that room brings the little that is left. Whatever part fails, the target computes what it lacks, as in a failover.
"""

import asyncio
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import NoReturn

from baton.core.config import SHEDDING_TOKENS
from baton.core.messages import Abort, FinishReason, Holder, Output, SamplingParams, Submit, Suspend
from baton.server.gateway.placement import Prompt, cheapest
from baton.server.gateway.registry import WorkerRegistry
from baton.server.gateway.remote import RemoteWorker, Version
from baton.server.gateway.routed import Migration, MigrationCause, RoutedRequest, RoutedSample
from baton.utils.modes import Mode

PERIOD_S = 0.05
_AT_ONCE = 16  # from one worker, so that each stream's pause is about one hand-off and not a queue of them
_PRECOPY_LIMIT_S = 10.0  # after which another target may do better
_ROLE_USAGE = 0.9  # a stream can stay on a prefill worker, so it does not fill another
_RETRY_S = 1.0
_SETTLE_S = 10.0
_NO_SHEDDING_S = 60.0


class Migrator:
    """Chooses the streams that move and their targets, and takes each as far as its suspension."""

    def __init__(
        self,
        registry: WorkerRegistry,
        requests: Mapping[int, RoutedRequest],
        attempt_ids: Iterator[int],
        decodes_for: Callable[[RoutedRequest, Version], Iterable[RemoteWorker]],
    ) -> None:
        self._registry, self._requests = registry, requests
        self._attempt_ids, self._decodes_for = attempt_ids, decodes_for
        self._active: dict[Migration, RoutedSample] = {}

    async def run(self) -> NoReturn:
        while True:
            await asyncio.sleep(PERIOD_S)
            self.tick(self._registry.clock())

    def tick(self, now_s: float) -> None:
        for migration, state in list(self._active.items()):
            is_overdue = migration.precopy is not None and now_s > migration.started_s + _PRECOPY_LIMIT_S
            if is_overdue or state.migration is not migration or state.attempt is None:
                self._drop(migration, now_s)
        causes = {w: cause for w in self._registry.connected() if (cause := self._cause(w)) and self._has_target(w)}
        streams = Counter(migration.source for migration in self._active)
        tokens = Counter[RemoteWorker]()
        for migration in self._active:
            tokens[migration.source] += migration.tokens
        for routed, sample, state in self._streams(now_s) if causes else ():
            assert state.attempt is not None
            if (cause := causes.get(source := state.attempt.decode)) is None:
                continue
            if streams[source] >= _AT_ONCE or (
                cause is MigrationCause.MEMORY and tokens[source] >= source.load.short_tokens
            ):
                del causes[source]
                if not causes:
                    break
            elif (begun := self._begin(routed, sample, cause, now_s)) is not None:
                streams[source] += 1
                tokens[source] += begun.tokens

    def note_arrival(self, state: RoutedSample, was_read: bool) -> None:
        """Ends a stream's migration. If its cache could not be read, shedding more would cost more than it saves."""
        assert state.last_resort is not None
        now_s = self._registry.clock()
        if not was_read:
            state.last_resort.sheds_after_s = now_s + _NO_SHEDDING_S
        state.migration = state.last_resort = None
        state.sheds_after_s = now_s + _SETTLE_S

    def _cause(self, worker: RemoteWorker) -> MigrationCause | None:
        if worker.is_paused or worker.is_updating or not worker.open_replies:
            return None
        if worker.is_draining or worker.id not in self._registry.workers:
            return MigrationCause.DRAIN
        if worker.role is Mode.PREFILL:
            return MigrationCause.ROLE
        may_shed = worker.peering.manager_port and worker.sheds_after_s <= self._registry.clock()
        return MigrationCause.MEMORY if worker.load.short_tokens and may_shed else None

    def _has_target(self, source: RemoteWorker) -> bool:
        alike = (worker for worker in self._registry.up() if worker.can_decode and worker.version == source.version)
        return any(self._may_take(worker, source) for worker in alike)

    def _may_take(self, target: RemoteWorker, source: RemoteWorker) -> bool:
        """A prefill worker that stands in for decode takes streams only from a worker that is about to go."""
        is_fit = target.role is Mode.DECODE or self._cause(source) is MigrationCause.DRAIN
        is_free = not (target.is_paused or target.is_updating or target.is_full or target.load.short_tokens)
        return is_fit and is_free and target is not source

    def _streams(self, now_s: float) -> Iterator[tuple[RoutedRequest, int, RoutedSample]]:
        """Those that decode and are free to move. The latest come first, as they would be preempted first."""
        for routed in reversed(list(self._requests.values())):
            for sample, state in routed.unfinished.items():
                has_begun = state.tokens and state.attempt is not None and state.attempt.has_begun
                if has_begun and state.migration is None and state.stays_until_s <= now_s:
                    yield routed, sample, state

    def _begin(self, routed: RoutedRequest, sample: int, cause: MigrationCause, now_s: float) -> Migration | None:
        state, submit = routed.unfinished[sample], routed.submit
        assert state.attempt is not None
        if cause is MigrationCause.MEMORY and state.sheds_after_s > now_s:
            return None
        source, length = state.attempt.decode, len(submit.prompt) + len(state.tokens)
        targets = [
            worker
            for worker in self._decodes_for(routed, source.version)
            if self._may_take(worker, source) and self._has_room(worker, length, cause)
        ]
        if not targets:
            state.stays_until_s = now_s + _RETRY_S
            return None
        prompt = Prompt(submit.prompt + state.tokens, submit.cache_salt)
        target = cheapest(targets, prompt, ())
        suspend = Suspend(state.attempt.id, sample, secrets.randbits(63))
        migration = state.migration = Migration(source, target, cause, suspend, length, now_s)
        self._active[migration] = state
        if not migration.has_link:
            source.suspend(suspend)
            return migration
        precopy = Submit(
            next(self._attempt_ids),
            prompt.tokens,
            SamplingParams(max_new_tokens=0),
            cache_salt=submit.cache_salt,
            priority=submit.priority,
            holders=(Holder(source.host, source.peering.manager_port, length),),
            only_prefetches=True,
        )
        migration.precopy = precopy.id
        target.open(precopy, partial(self._on_precopied, migration), length)
        return migration

    def _has_room(self, target: RemoteWorker, length: int, cause: MigrationCause) -> bool:
        """A stream that had to wait on its target would stand still, and one that filled it would be sent back."""
        load = target.load
        if cause is MigrationCause.MEMORY and not target.peering.manager_port:
            return False
        suspending = [m for m in self._active if m.target is target and m.precopy is None and not m.has_left]
        streams = target.streams + len(suspending)
        used = max(load.used_tokens + load.waiting_tokens, target.assigned_tokens) + sum(m.tokens for m in suspending)
        growth = (streams + 1) * SHEDDING_TOKENS if cause is MigrationCause.MEMORY else 0
        limit = load.total_tokens * (_ROLE_USAGE if cause is MigrationCause.ROLE else 1)
        return (
            streams < (load.max_running if cause is MigrationCause.DRAIN else load.max_streams)
            and used + length + growth <= limit
        )

    def _on_precopied(self, migration: Migration, output: Output) -> None:
        if migration not in self._active or output.finish is None:
            return
        has_room = self._has_room(migration.target, migration.tokens, migration.cause)  # new requests may have come
        migration.precopy, migration.dp_rank = None, output.finish.dp_rank
        if output.finish.reason is FinishReason.MOVED and has_room:
            migration.source.suspend(migration.suspend)
        else:
            self._drop(migration, self._registry.clock())

    def _drop(self, migration: Migration, now_s: float) -> None:
        state = self._active.pop(migration)
        if state.migration is migration:
            state.migration, state.stays_until_s = None, now_s + _RETRY_S
        if migration.precopy is not None:
            migration.target.abort(Abort(migration.precopy))
