"""Data parallelism within one scheduler: which of its DP ranks gets a request, and which of them step together."""

from collections.abc import Callable, Sequence
from itertools import groupby

from baton.core.config import SchedulerConfig
from baton.core.engine_core import EngineCore, RankTotals
from baton.core.handoff.events import Outbox, PeerEvent, ReadDone, Received
from baton.core.handoff.protocol import Ask, Cancel, Message, Paused, Want
from baton.core.kv_cache.events import CacheEvent
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.kv_cache.tier_calls import TierDone
from baton.core.lockstep import Agreement, DpAttentionGroup, Proposal, Wake
from baton.core.messages import Abort, Bootstrap, Load, NoPeer, Output, Prefill, Submit, Suspend, Weights
from baton.core.plan import Plan, StepResult
from baton.core.tokens import TokenIds

Step = dict[int, Plan]  # by DP rank


class DataParallelController:
    """One scheduler's engine cores behind one interface. It routes each event to the core that it concerns."""

    def __init__(
        self, layout: KVCacheLayout, config: SchedulerConfig, in_lockstep: int = 1, share: range | None = None
    ) -> None:
        """It has a `share` of the worker's DP ranks, or all. Each run of `in_lockstep` ranks takes steps together."""
        self._share = share or range(config.dp_ranks)
        self.ranks = [EngineCore(layout, config, dp_rank, in_lockstep > 1) for dp_rank in self._share]
        self._in_lockstep = in_lockstep
        self._groups = {
            first: DpAttentionGroup(list(own), config, range(first, first + in_lockstep))
            for first, own in groupby(self.ranks, lambda rank: rank.dp_rank - rank.dp_rank % in_lockstep)
        }
        self._arrivals = 0

    @property
    def is_stepping(self) -> bool:
        """Whether a step is in flight, or is being agreed on."""
        return any(group.is_stepping for group in self._groups.values())

    @property
    def has_room(self) -> bool:
        """Whether any group could have another step in flight."""
        return any(group.has_room for group in self._groups.values())

    @property
    def deadline_s(self) -> float | None:
        return min((s for rank in self.ranks if (s := rank.deadline_s) is not None), default=None)

    @property
    def is_busy(self) -> bool:
        return any(rank.is_busy for rank in self.ranks)

    @property
    def is_still(self) -> bool:
        """Whether nothing is in progress that would fill the prefix cache."""
        return self.is_paused or not self.is_busy

    @property
    def is_replying(self) -> bool:
        return any(rank.is_replying for rank in self.ranks)

    @property
    def is_reading(self) -> bool:
        return any(rank.is_reading for rank in self.ranks)

    @property
    def has_incoming_links(self) -> bool:
        return self.ranks[0].has_incoming_links

    @property
    def weights(self) -> Weights:
        return self.ranks[0].scheduler.weights

    @property
    def is_paused(self) -> bool:
        return self.ranks[0].is_paused

    @is_paused.setter
    def is_paused(self, is_paused: bool) -> None:
        for rank in self.ranks:
            rank.pause(is_paused)

    def loads(self) -> list[Load]:
        return [rank.load() for rank in self.ranks]

    def tick(self, now_s: float) -> None:
        for rank in self.ranks:
            rank.tick(now_s)

    def handle(self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone) -> None:
        self._arrivals += isinstance(event.message if isinstance(event, Received) else event, Submit | Prefill | Want)
        for rank in self._addressees(event) if len(self.ranks) > 1 else self.ranks:
            rank.handle(event)

    def plan(self) -> Step | None:
        """Returns one group's next step; call it after events until it returns None, and then take the proposals."""
        for group in self._groups.values():
            if plans := group.plan():
                return dict(enumerate(plans, group.ranks[0].dp_rank))
        return None

    def take_proposals(self) -> list[Proposal]:
        proposals = [group.proposal for group in self._groups.values() if group.proposal is not None]
        for proposal in proposals:
            self._groups[proposal.group].proposal = None
        return proposals

    def wake(self, wake: Wake) -> None:
        """Give it wakes and agreements in the order in which they were sent, and then have it plan."""
        self._groups[wake.group].wake(wake)

    def agree(self, agreement: Agreement) -> Step | None:
        """Returns the step to launch, if there is one."""
        group = self._groups[agreement.group]
        return dict(enumerate(group.agree(agreement) or (), group.ranks[0].dp_rank)) or None

    def process_result(self, results: dict[int, StepResult]) -> None:
        """Applies the results of one step, once each of its ranks has finished it."""
        first = min(results)
        self._groups[first - first % self._in_lockstep].process_result([results[each] for each in sorted(results)])

    def take_totals(self) -> tuple[list[RankTotals], int]:
        """What the coordinator places requests by, and the number that have arrived since it was last told."""
        arrivals, self._arrivals = self._arrivals, 0
        return [rank.totals() for rank in self.ranks], arrivals

    def take_outputs(self) -> list[Output]:
        return [output for rank in self.ranks for output in rank.take_outputs()]

    def take_outbox(self) -> Outbox:
        whole = Outbox()
        for outbox in (rank.take_outbox() for rank in self.ranks):
            whole.effects += outbox.effects
            whole.failures += outbox.failures
            whole.transfers += outbox.transfers
            whole.quarantines_s += outbox.quarantines_s
            whole.tier_calls += outbox.tier_calls
            whole.prefetches += outbox.prefetches
        return whole

    def take_cache_events(self) -> dict[int, list[CacheEvent]]:
        """The events of each DP rank that has any."""
        return {rank.dp_rank: events for rank in self.ranks if (events := rank.scheduler.cache.radix.journal.take())}

    def take_public_events(self) -> dict[int, list[CacheEvent]]:
        """The same events for outside routers, with tokens and public hashes."""
        journals = ((rank.dp_rank, rank.scheduler.cache.radix.public_journal) for rank in self.ranks)
        return {dp_rank: events for dp_rank, journal in journals if (events := journal.take())}

    def drain(self) -> None:
        for rank in self.ranks:
            rank.drain()

    def switch_role(self, is_decode: bool) -> None:
        for rank in self.ranks:
            rank.switch_role(is_decode)

    def retract(self) -> None:
        for rank in self.ranks:
            rank.retract()

    def release_cache(self) -> None:
        for rank in self.ranks:
            rank.release_cache()

    def change_weights(self, weights: Weights) -> None:
        for rank in self.ranks:
            rank.change_weights(weights)

    def flush_cache(self) -> bool:
        return self.is_still and all(rank.flush_cache() for rank in self.ranks)

    def _addressees(self, event: Submit | Prefill | Abort | Suspend | PeerEvent | TierDone) -> Sequence[EngineCore]:
        match event:
            case Submit():
                return [self._choose(event.prompt, event.cache_salt, event.dp_rank, event.source)]
            case Prefill():
                return [self._host(event.room) or self._choose(event.prompt, event.cache_salt, event.dp_rank)]
            case Received(link, message):
                return [self._first(lambda rank: link in rank.links.by_name) or self._sender_for(link, message)]
            case ReadDone(id):
                return [rank for rank in self.ranks if rank.has_read(id)]
            case TierDone(dp_rank):
                return [self.ranks[dp_rank - self._share.start]]
        return self.ranks

    def _sender_for(self, link: str, message: Message) -> EngineCore:
        """One link serves all of a prefill worker's ranks, so its peer need not know which has a prompt."""
        if isinstance(message, Paused):
            return self.ranks[0]
        if holder := self._first(lambda rank: rank.has_lease(link, message.lease)):
            return holder
        if isinstance(message, Want):
            ahead = self._first(lambda rank: rank.sender.has_room(message.room))
            return ahead or self._choose(message.prompt, message.cache_salt, message.dp_rank)
        if isinstance(message, Ask):
            return max(self.ranks, key=lambda rank: rank.lender.reach(message))
        if isinstance(message, Cancel) and message.room is not None:
            return self._host(message.room) or self.ranks[0]
        return self._first(lambda rank: rank.sender.may_have_revoked(link, message.lease)) or self.ranks[0]

    def _host(self, room: int) -> EngineCore | None:
        ahead = self._first(lambda rank: rank.sender.has_room(room))
        return ahead or self._first(lambda rank: rank.sender.has_tombstone(room))

    def _first(self, suits: Callable[[EngineCore], bool]) -> EngineCore | None:
        return next(filter(suits, self.ranks), None)

    def _choose(
        self, prompt: TokenIds, salt: str, dp_rank: int | None, source: Bootstrap | NoPeer | None = None
    ) -> EngineCore:
        """Places a request on the rank with the least to do, this prompt included, of those that have room."""
        if dp_rank is not None and dp_rank in self._share:
            return self.ranks[dp_rank - self._share.start]

        costs = [rank.placement_cost(prompt, salt, source) for rank in self.ranks]
        order = sorted(range(len(costs)), key=costs.__getitem__)
        best = [self.ranks[number] for number in order if costs[number].rows_short == costs[order[0]].rows_short]
        return next((rank for rank in best if rank.has_blocks_for(prompt, salt, source)), best[0])
