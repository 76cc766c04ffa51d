"""The prefill end of a hand-off."""

from collections import OrderedDict
from dataclasses import dataclass, field

from baton.core.handoff.events import Cause, Failure, Journal, Send, cause_of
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
from baton.core.request import Request, Role, Stage
from baton.core.scheduler import Scheduler

_NO_TOKENS = SamplingParams(max_new_tokens=0)


@dataclass(eq=False)
class _Lease:
    link: str
    number: int
    have: int
    offered: list[int]  # for each group, the token up to which decode has the cache or an offer of it
    wanted_s: float
    phase: Phase = Phase.OPEN
    first_offer_s: float | None = None


@dataclass(eq=False)
class _Export:
    room: int
    request: Request
    callers: list[int] = field(default_factory=list)  # the front end's requests that end when it is computed
    lease: _Lease | None = None


class Exporter:
    def __init__(self, scheduler: Scheduler, journal: Journal, dp_rank: int) -> None:
        self._dp_rank = dp_rank
        self._scheduler = scheduler
        self._journal = journal
        self.draining = False  # once set, only prompts that have a head start are taken
        self._exports: dict[Request, _Export] = {}
        self._rooms: dict[int, _Export] = {}  # the latest export in each room
        self._leases: dict[tuple[str, int], _Export] = {}
        self._revoked: dict[str, int] = {}  # by link, the highest lease whose Pulled may have crossed our Cancel
        self._callers: dict[int, _Export] = {}
        # Both hold expiry times in rising order. A plain dict finds its first key ever more slowly as it loses them.
        self._holds: OrderedDict[_Export, float] = OrderedDict()
        self._tombstones: OrderedDict[int, float] = OrderedDict()

    @property
    def wanted(self) -> int:
        return len(self._leases)

    @property
    def unwanted(self) -> int:
        return len(self._exports) - len(self._leases)

    @property
    def deadline_s(self) -> float | None:
        """When `expire` next has a block to release."""
        return next(iter(self._holds.values()), None)

    def has_lease(self, link: str, lease: int) -> bool:
        return (link, lease) in self._leases

    def may_have_revoked(self, link: str, lease: int) -> bool:
        return link in self._revoked and lease <= self._revoked[link]

    def has_room(self, room: int) -> bool:
        return room in self._rooms

    def has_buried(self, room: int) -> bool:
        return room in self._tombstones

    def head_start(self, prefill: Prefill) -> None:
        export = self._rooms.get(prefill.room)
        if export is None or not _holds_prompt(export, prefill.prompt, prefill.cache_salt):
            if prefill.room in self._tombstones or (export is not None and export.lease is not None):
                self._answer(prefill.id)  # decode has spoken for this room already
                return
            export = self._start(prefill, Role.HEAD_START)
        export.callers.append(prefill.id)
        self._callers[prefill.id] = export
        self.follow(export.request)

    def abort(self, caller: int) -> None:
        """A wanted prompt goes on: only its decode worker knows whether the client has left."""
        if (export := self._callers.pop(caller, None)) is not None:
            export.callers.remove(caller)
            self._answer(caller, FinishReason.ABORT)
            if export.lease is None and not export.callers:
                self._drop(export)

    def receive(self, link: str, message: LeaseMessage) -> None:
        export = self._leases.get((link, message.lease))
        if export is not None and export.lease is not None:
            export.lease.phase = after(export.lease.phase, message)
        if isinstance(message, Want):
            self._want(link, message)
        elif isinstance(message, Cancel):
            self._cancel(export, message.room)
        elif not isinstance(message, Pulled):
            raise ProtocolError(f"a decode worker cannot send {type(message).__name__}")
        elif export is not None and export.lease is not None:
            self._confirm(export, export.lease, message)
        elif not self.may_have_revoked(link, message.lease):
            raise ProtocolError("Pulled names a lease that is not held")

    def revoke(self, reason: str) -> None:
        """Gives up every prompt. None of the leases is ever confirmed."""
        for link, number in self._leases:
            self._revoked[link] = max(number, self._revoked.get(link, number))
        for export in list(self._exports.values()):
            if export.lease is not None:
                self._refuse(export.lease.link, Cancel(export.lease.number, export.room, reason))
            self._drop(export)

    def link_down(self, link: str, detail: str) -> None:
        """A lease dropped here can never be confirmed, so whatever is still read from its blocks is never used."""
        self._revoked.pop(link, None)
        for export in [export for (held_by, _), export in self._leases.items() if held_by == link]:
            self._journal.failures.append(Failure(export.room, Cause.PEER_LOST, detail))
            self._drop(export)

    def expire(self) -> None:
        now_s = self._scheduler.now_s
        while (deadline_s := self.deadline_s) is not None and deadline_s <= now_s:
            self._drop(next(iter(self._holds)))
        while self._tombstones and next(iter(self._tombstones.values())) <= now_s:
            del self._tombstones[next(iter(self._tombstones))]

    def follow(self, request: Request) -> None:
        """Catches up with what the scheduler has done with a request."""
        if (export := self._exports.get(request)) is None:
            return
        if request.stage is Stage.DONE:
            if export.lease is not None:
                self._refuse(export.lease.link, Cancel(export.lease.number, export.room, request.failure))
            self._drop(export)
            return
        if request.stage is Stage.HELD:
            self._answer_callers(export)
            if export.lease is None:
                self._holds.setdefault(export, self._scheduler.now_s + self._scheduler.config.head_start_hold_s)
        if export.lease is not None and request.stage is not Stage.QUEUED:
            self._offer(request, export.lease)

    def _want(self, link: str, want: Want) -> None:
        groups, end = self._scheduler.cache.layout.groups, len(want.prompt) - 1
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
        export = self._rooms.get(want.room)
        if export is not None and (export.lease or not _holds_prompt(export, want.prompt, want.cache_salt)):
            export = None
        if export is None and (refusal := self._refusal(want)):
            self._refuse(link, Cancel(want.lease, want.room, refusal))
            return
        if export is not None:
            self._holds.pop(export, None)
            self._scheduler.change_role(export.request, Role.EXPORT, want.priority)
        else:
            export = self._start(want, Role.EXPORT)
        export.lease = _Lease(link, want.lease, min(want.have), list(want.have), self._scheduler.now_s)
        self._leases[link, want.lease] = export

    def _refusal(self, want: Want) -> str | None:
        config, prompt = self._scheduler.config, want.prompt
        if want.dp_rank is not None and want.dp_rank >= config.dp_ranks:
            return f"disagg_prefill_dp_rank is {want.dp_rank}, and the prefill worker has {config.dp_ranks} DP ranks"
        if self.draining:
            return "the prefill worker is shutting down"
        if len(prompt) > config.context_length:
            return f"the prompt has {len(prompt)} tokens, and the prefill worker takes {config.context_length} at most"
        if min(prompt) < 0 or max(prompt) >= config.vocab_size:
            return "the prompt has a token outside the prefill worker's vocabulary"
        return None

    def _refuse(self, link: str, cancel: Cancel) -> None:
        self._journal.effects.append(Send(link, cancel))
        self._journal.failures.append(Failure(cancel.room, cause_of(cancel), cancel.reason))

    def _start(self, order: Prefill | Want, role: Role) -> _Export:
        if (superseded := self._rooms.get(order.room)) is not None and superseded.lease is None:
            self._drop(superseded)
        submit = Submit(-1, order.prompt, _NO_TOKENS, cache_salt=order.cache_salt, priority=order.priority)
        request = self._scheduler.create(submit, 0, role)
        export = self._exports[request] = self._rooms[order.room] = _Export(order.room, request)
        self._scheduler.enqueue(request)
        return export

    def _offer(self, request: Request, lease: _Lease) -> None:
        """Offers what is computed and final: full pages as they come, and the rest at the end."""
        cache = self._scheduler.cache
        complete = request.stage is Stage.HELD
        extents = []
        for index, (group, start) in enumerate(zip(cache.layout.groups, lease.offered, strict=True)):
            streams = not group.recurrent and group.first_needed(request.end) == 0
            end = request.computed - request.computed % cache.layout.page_size if streams else 0
            extents.append(cache.extent(request.table, index, start, max(start, request.end if complete else end)))
        if any(extent.blocks for extent in extents):
            assert request.report is not None
            lease.offered = [extent.end for extent in extents]
            if lease.first_offer_s is None:
                lease.first_offer_s = self._scheduler.now_s
            cached, draft_from = request.report.cached_tokens, request.table.undrafted.stop
            age_s = self._scheduler.now_s - request.arrived_s
            ages_s = age_s, age_s - request.report.queue_s, age_s - request.accounted_s
            self._send(lease, Offer(lease.number, tuple(extents), cached, self._dp_rank, draft_from, ages_s))

    def _confirm(self, export: _Export, lease: _Lease, pulled: Pulled) -> None:
        request = export.request
        if request.report is None or lease.first_offer_s is None or min(lease.offered) < request.end:
            raise ProtocolError("Pulled came before the last offer")
        self._send(lease, Confirmed(lease.number))
        self._journal.transfers.append(
            Transfer(
                tokens=request.end - lease.have,
                size_bytes=pulled.size_bytes,
                alloc_s=request.report.queue_s,
                bootstrap_s=lease.wanted_s - request.arrived_s,
                latency_s=self._scheduler.now_s - lease.first_offer_s,
            )
        )
        self._drop(export)

    def _cancel(self, export: _Export | None, room: int) -> None:
        if export is None and (ahead := self._rooms.get(room)) is not None and ahead.lease is None:
            export = ahead
        if export is not None:
            self._drop(export)
        self._bury(room)

    def _drop(self, export: _Export) -> None:
        self._scheduler.finish(export.request, FinishReason.ABORT)
        self._answer_callers(export)
        del self._exports[export.request]
        self._holds.pop(export, None)
        if self._rooms.get(export.room) is export:
            del self._rooms[export.room]
        if export.lease is not None:
            del self._leases[export.lease.link, export.lease.number]
            self._bury(export.room)

    def _bury(self, room: int) -> None:
        """Keeps a head start that comes late from computing a prompt that is no longer wanted."""
        self._tombstones.pop(room, None)
        self._tombstones[room] = self._scheduler.now_s + self._scheduler.config.tombstone_s

    def _send(self, lease: _Lease, message: LeaseMessage) -> None:
        lease.phase = after(lease.phase, message)
        self._journal.effects.append(Send(lease.link, message))

    def _answer_callers(self, export: _Export) -> None:
        for caller in export.callers:
            del self._callers[caller]
            self._answer(caller)
        export.callers.clear()

    def _answer(self, caller: int, reason: FinishReason = FinishReason.LENGTH) -> None:
        self._scheduler.outputs.append(Output(caller, 0, finish=Finish(reason)))


def _holds_prompt(export: _Export, prompt: list[int], salt: str) -> bool:
    return export.request.tokens.prompt == prompt and export.request.salt == salt
