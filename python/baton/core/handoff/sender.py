"""The KV sender: the prefill end of a hand-off. `protocol.py` explains the rules."""

from collections import OrderedDict
from dataclasses import dataclass, field

from msgspec.structs import replace

from baton.core.config import prefix_of
from baton.core.handoff.events import Cause, HandoffFailure, Outbox, Send, cause_of
from baton.core.handoff.protocol import (
    Cancel,
    Confirmed,
    LeaseMessage,
    Offer,
    Phase,
    ProtocolError,
    Pulled,
    Want,
    after,
)
from baton.core.messages import Finish, FinishReason, Output, Prefill, SamplingParams, Submit, Transfer
from baton.core.request import NOT_ADMITTED, Request, Role, Status
from baton.core.scheduler import Scheduler
from baton.core.tokens import TokenIds, are_in_vocabulary

_NO_TOKENS = SamplingParams(max_new_tokens=0)


@dataclass(eq=False)
class _Lease:
    """One decode worker's claim on a prompt, and how far it has been offered."""

    link: str
    number: int
    have: int
    offered: list[int]  # for each group, the token up to which decode has the cache or an offer of it
    wanted_s: float
    phase: Phase = Phase.OPEN
    first_offer_s: float | None = None


@dataclass(eq=False)
class _Outgoing:
    """A prompt that is computed for a decode worker. It has no lease while it is only an optimistic prefill."""

    room: int
    request: Request
    callers: list[int] = field(default_factory=list)  # the front end's requests that end when it is computed
    lease: _Lease | None = None


class KVSender:
    """Has prompts computed for decode workers, offers their KV cache, and holds it until it has been read."""

    def __init__(self, scheduler: Scheduler, outbox: Outbox, dp_rank: int) -> None:
        self._dp_rank = dp_rank
        self._scheduler = scheduler
        self._config, self._cache = scheduler.config, scheduler.cache
        self._outbox = outbox
        self.draining = False  # once set, only prompts that have an optimistic prefill are taken
        self._tail = 0  # the latest Want's, and so probably the next one's
        self._outgoing: dict[Request, _Outgoing] = {}
        self._rooms: dict[int, _Outgoing] = {}  # the latest prompt in each room
        self._leases: dict[tuple[str, int], _Outgoing] = {}
        self._revoked: dict[str, int] = {}  # by link, the highest lease whose Pulled may have crossed our Cancel
        self._callers: dict[int, _Outgoing] = {}
        # Both hold expiry times in rising order. A plain dict finds its first key ever more slowly as it loses them.
        self._holds: OrderedDict[_Outgoing, float] = OrderedDict()
        self._tombstones: OrderedDict[int, float] = OrderedDict()

    @property
    def wanted(self) -> int:
        return len(self._leases)

    @property
    def unwanted(self) -> int:
        return len(self._outgoing) - len(self._leases)

    @property
    def deadline_s(self) -> float | None:
        """The time at which `expire` next has blocks to release."""
        return next(iter(self._holds.values()), None)

    def has_lease(self, link: str, lease: int) -> bool:
        return (link, lease) in self._leases

    def may_have_revoked(self, link: str, lease: int) -> bool:
        return link in self._revoked and lease <= self._revoked[link]

    def has_room(self, room: int) -> bool:
        return room in self._rooms

    def has_tombstone(self, room: int) -> bool:
        return room in self._tombstones

    def start_optimistic(self, prefill: Prefill) -> None:
        if self._tail:
            prefill = replace(prefill, prompt=prefill.prompt[: max(1, len(prefill.prompt) - self._tail)])
        outgoing = self._rooms.get(prefill.room)
        if outgoing is None or not _holds_prompt(outgoing, prefill.prompt, prefill.cache_salt):
            if prefill.room in self._tombstones or (outgoing is not None and outgoing.lease is not None):
                self._answer(prefill.id)  # decode has spoken for this room already
                return
            outgoing = self._start(prefill, Role.OPTIMISTIC)
        outgoing.callers.append(prefill.id)
        self._callers[prefill.id] = outgoing
        self.follow(outgoing.request)

    def abort(self, caller: int) -> None:
        """Ends a router's request.

        A wanted prompt goes on: only its decode worker knows whether the client has left.
        """
        if (outgoing := self._callers.pop(caller, None)) is not None:
            outgoing.callers.remove(caller)
            self._answer(caller, FinishReason.ABORT)
            if outgoing.lease is None and not outgoing.callers:
                self._drop(outgoing)

    def receive(self, link: str, message: LeaseMessage) -> None:
        outgoing = self._leases.get((link, message.lease))
        if outgoing is not None and outgoing.lease is not None:
            outgoing.lease.phase = after(outgoing.lease.phase, message)
        if isinstance(message, Want):
            self._want(link, message)
        elif isinstance(message, Cancel) and message.room is not None:
            self._cancel(outgoing, message.room)
        elif not isinstance(message, Pulled):
            raise ProtocolError(f"a decode worker cannot send {type(message).__name__}")
        elif outgoing is not None and outgoing.lease is not None:
            self._confirm(outgoing, outgoing.lease, message)
        elif not self.may_have_revoked(link, message.lease):
            raise ProtocolError("Pulled names a lease that is not held")

    def revoke(self, reason: str) -> None:
        """Gives up every prompt. None of the leases is ever confirmed."""
        for outgoing in list(self._outgoing.values()):
            self._revoke(outgoing, reason)

    def link_down(self, link: str, detail: str) -> None:
        """Drops a link's leases.

        They can never be confirmed, so whatever is still read from their blocks is never used.
        """
        self._revoked.pop(link, None)
        for outgoing in [outgoing for (held_by, _), outgoing in self._leases.items() if held_by == link]:
            self._outbox.failures.append(HandoffFailure(outgoing.room, Cause.PEER_LOST, detail))
            self._drop(outgoing)

    def give_way(self) -> bool:
        """Drops the oldest suspended stream, unless a read is about to free blocks. Its next worker computes it."""
        suspended = next((each for each in self._holds if each.request.role is not Role.OPTIMISTIC), None)
        if suspended is None or len(self._holds) < len(self._scheduler.queues.held):
            return False
        self._drop(suspended)
        return True

    def expire(self) -> None:
        now_s = self._scheduler.now_s
        while (deadline_s := self.deadline_s) is not None and deadline_s <= now_s:
            self._drop(next(iter(self._holds)))
        while self._tombstones and next(iter(self._tombstones.values())) <= now_s:
            del self._tombstones[next(iter(self._tombstones))]

    def follow(self, request: Request) -> None:
        """Catches up with what the scheduler has done with a request."""
        if request.room is not None and request.status is Status.HELD and request not in self._outgoing:
            self._add(request.room, request)
        if (outgoing := self._outgoing.get(request)) is None:
            return
        if request.status is Status.DONE:
            self._revoke(outgoing, request.failure)
            return
        if request.status is Status.HELD:
            self._answer_callers(outgoing)
            if outgoing.lease is None:
                self._holds.setdefault(outgoing, self._scheduler.now_s + self._config.optimistic_hold_s)
        if outgoing.lease is not None and request.status not in NOT_ADMITTED:
            self._offer(request, outgoing.lease)

    def _want(self, link: str, want: Want) -> None:
        groups, end = self._cache.layout.groups, prefix_of(len(want.prompt), self._config.block_tokens)
        if len(want.have) != len(groups):
            raise ProtocolError("Want does not name each cache group")
        in_range = (group.first_needed(end) <= have <= end for group, have in zip(groups, want.have, strict=True))
        if not all(in_range) or min(want.have) == end:
            raise ProtocolError("Want asks for nothing, or for tokens outside its prompt")
        if want.weights != (ours := self._scheduler.weights):
            reason = f"the weights are {ours} on prefill, and {want.weights} on decode"
            self._refuse(link, Cancel(want.lease, want.room, reason, is_mismatch=True))
            self._cancel(None, want.room)
            return
        self._tail = self._tail if want.is_migration else want.tail
        outgoing = self._rooms.get(want.room)
        if outgoing is not None and (outgoing.lease or not _holds_prompt(outgoing, want.prompt, want.cache_salt)):
            outgoing = None
        if outgoing is None and (refusal := self._refusal(want)):
            self._refuse(link, Cancel(want.lease, want.room, refusal))
            return
        if outgoing is not None:
            self._holds.pop(outgoing, None)
            self._scheduler.change_role(outgoing.request, Role.SEND, want.priority)
        else:
            outgoing = self._start(want, Role.SEND)
        outgoing.lease = _Lease(link, want.lease, min(want.have), list(want.have), self._scheduler.now_s)
        self._leases[link, want.lease] = outgoing

    def _refusal(self, want: Want) -> str | None:
        config, prompt = self._config, want.prompt
        if want.dp_rank is not None and want.dp_rank >= config.dp_ranks:
            return f"disagg_prefill_dp_rank is {want.dp_rank}, and the prefill worker has {config.dp_ranks} DP ranks"
        if want.is_migration:
            return "the stream's cache is no longer held"
        if self.draining:
            return "the prefill worker is shutting down"
        if len(prompt) > config.context_length:
            return f"the prompt has {len(prompt)} tokens, and the prefill worker takes {config.context_length} at most"
        if not are_in_vocabulary(prompt, config.vocab_size):
            return "the prompt has a token outside the prefill worker's vocabulary"
        return None

    def _refuse(self, link: str, cancel: Cancel) -> None:
        self._outbox.effects.append(Send(link, cancel))
        self._outbox.failures.append(HandoffFailure(cancel.room, cause_of(cancel), cancel.reason))

    def _start(self, message: Prefill | Want, role: Role) -> _Outgoing:
        submit = Submit(-1, message.prompt, _NO_TOKENS, cache_salt=message.cache_salt, priority=message.priority)
        request = self._scheduler.create(submit, 0, role)
        request.holders = message.holders
        outgoing = self._add(message.room, request)
        self._scheduler.enqueue(request)
        return outgoing

    def _add(self, room: int, request: Request) -> _Outgoing:
        if (superseded := self._rooms.get(room)) is not None and superseded.lease is None:
            self._drop(superseded)
        outgoing = self._outgoing[request] = self._rooms[room] = _Outgoing(room, request)
        return outgoing

    def _offer(self, request: Request, lease: _Lease) -> None:
        """Offers what is computed and final: full pages as they come, and the rest at the end."""
        cache = self._cache
        complete = request.status is Status.HELD
        extents = []
        for index, (group, start) in enumerate(zip(cache.layout.groups, lease.offered, strict=True)):
            is_incremental = not group.recurrent and group.first_needed(request.end) == 0
            end = request.computed - request.computed % cache.layout.page_size if is_incremental else 0
            extents.append(cache.extent(request.table, index, start, max(start, request.end if complete else end)))
        if any(extent.blocks for extent in extents):
            assert request.report is not None
            lease.offered = [extent.end for extent in extents]
            if lease.first_offer_s is None:
                lease.first_offer_s = self._scheduler.now_s
            hits, draft_from = request.report.hits, request.table.undrafted.stop
            age_s = self._scheduler.now_s - request.arrived_s
            ages_s = age_s, age_s - request.report.queue_s, age_s - request.accounted_s
            self._send(lease, Offer(lease.number, tuple(extents), hits, self._dp_rank, draft_from, ages_s))

    def _confirm(self, outgoing: _Outgoing, lease: _Lease, pulled: Pulled) -> None:
        request = outgoing.request
        if request.report is None or lease.first_offer_s is None or min(lease.offered) < request.end:
            raise ProtocolError("Pulled came before the last offer")
        self._send(lease, Confirmed(lease.number))
        self._outbox.transfers.append(
            Transfer(
                tokens=request.end - lease.have,
                size_bytes=pulled.size_bytes,
                alloc_s=request.report.queue_s,
                bootstrap_s=lease.wanted_s - request.arrived_s,
                latency_s=self._scheduler.now_s - lease.first_offer_s,
            )
        )
        self._drop(outgoing)

    def _cancel(self, outgoing: _Outgoing | None, room: int) -> None:
        if outgoing is None and (ahead := self._rooms.get(room)) is not None and ahead.lease is None:
            outgoing = ahead
        if outgoing is not None:
            self._drop(outgoing)
        self._add_tombstone(room)

    def _revoke(self, outgoing: _Outgoing, reason: str) -> None:
        if (lease := outgoing.lease) is not None:
            self._revoked[lease.link] = max(lease.number, self._revoked.get(lease.link, lease.number))
            self._refuse(lease.link, Cancel(lease.number, outgoing.room, reason))
        self._drop(outgoing)

    def _drop(self, outgoing: _Outgoing) -> None:
        self._scheduler.finish(outgoing.request, FinishReason.ABORT)
        self._answer_callers(outgoing)
        del self._outgoing[outgoing.request]
        self._holds.pop(outgoing, None)
        if self._rooms.get(outgoing.room) is outgoing:
            del self._rooms[outgoing.room]
        if outgoing.lease is not None:
            del self._leases[outgoing.lease.link, outgoing.lease.number]
            self._add_tombstone(outgoing.room)

    def _add_tombstone(self, room: int) -> None:
        """Keeps an optimistic prefill that comes late from computing a prompt that is no longer wanted."""
        self._tombstones.pop(room, None)
        self._tombstones[room] = self._scheduler.now_s + self._config.tombstone_s

    def _send(self, lease: _Lease, message: LeaseMessage) -> None:
        lease.phase = after(lease.phase, message)
        self._outbox.effects.append(Send(lease.link, message))

    def _answer_callers(self, outgoing: _Outgoing) -> None:
        for caller in outgoing.callers:
            del self._callers[caller]
            self._answer(caller)
        outgoing.callers.clear()

    def _answer(self, caller: int, reason: FinishReason = FinishReason.LENGTH) -> None:
        self._scheduler.outputs.append(Output(caller, 0, finish=Finish(reason)))


def _holds_prompt(outgoing: _Outgoing, prompt: TokenIds, salt: str) -> bool:
    request = outgoing.request
    return request.salt == salt and request.tokens.between(0, request.length) == prompt
