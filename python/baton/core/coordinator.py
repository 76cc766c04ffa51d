"""The coordinator: all that a worker's schedulers have in common. It is pure, and handles no token.

A worker has a scheduler on each node at which a DP rank begins. To front ends and peers they are one. So the
coordinator gives each request to one of them, and sends there whatever follows: aborts, the other copy of its room,
and the messages of its lease. It also collects the proposals for each step, as `lockstep.py` explains.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from baton.core.config import SchedulerConfig
from baton.core.engine_core import RankTotals
from baton.core.handoff.events import LinkDown, LinkUp, Received, Send
from baton.core.handoff.protocol import Ask, Cancel, Confirmed, Message, Paused, Pulled, Want
from baton.core.kv_cache.layout import KVCacheLayout
from baton.core.lockstep import Agreement, Proposal, Wake
from baton.core.messages import Abort, Prefill, Submit, Suspend
from baton.core.placement import Placer

Routed = Submit | Prefill | Abort | Suspend | LinkUp | LinkDown | Received


@dataclass(slots=True)
class _Room:
    """The scheduler at which both copies of a room's request meet."""

    number: int
    scheduler: int
    users: int = 0  # the open requests and leases that have named it
    is_ahead: bool = False  # its prompt has come, and no decode worker has spoken for it since


@dataclass(slots=True)
class _Claim:
    """An open request or lease."""

    scheduler: int
    rooms: list[_Room]
    samples: int = 1


class Coordinator:
    """Routes a worker's events to its schedulers, and has those agree on their steps."""

    def __init__(
        self, layout: KVCacheLayout, config: SchedulerConfig, in_lockstep: int, shares: Sequence[range]
    ) -> None:
        """`shares` has the DP ranks of each scheduler."""
        self.requests: dict[int, _Claim] = {}
        self._placer = Placer(layout, config, shares) if len(shares) > 1 else None
        self._everyone = range(len(shares))
        self._owners = {dp_rank: number for number, share in enumerate(shares) for dp_rank in share}
        self._members = {
            first: range(self._owners[first], self._owners[first + in_lockstep - 1] + 1)
            for first in range(0, config.dp_ranks, in_lockstep)
        }
        self._proposals: defaultdict[int, dict[int, Proposal]] = defaultdict(dict)  # by group and scheduler
        self._leases: dict[str, dict[int, _Claim]] = {}  # by link
        self._cancelled: dict[str, int] = {}  # by link, the highest lease whose Pulled may have crossed our Cancel
        self._rooms: dict[int, _Room] = {}
        self._unused_rooms: OrderedDict[int, float] = OrderedDict()  # with when they are forgotten
        self._room_s = max(config.tombstone_s, config.optimistic_hold_s)
        self._now_s = 0.0

    def tick(self, now_s: float) -> None:
        self._now_s = now_s
        while self._unused_rooms and next(iter(self._unused_rooms.values())) <= now_s:
            del self._rooms[self._unused_rooms.popitem(last=False)[0]]

    def route(self, event: Routed) -> Sequence[int]:
        """The schedulers that must get an event."""
        match event:
            case Submit():
                claim = self.requests[event.id] = _Claim(self._place(event), [], len(event.samples))
            case Prefill():
                claim = self.requests[event.id] = _Claim(self._place(event, self._rooms.get(event.room)), [])
                self._enter(claim, event.room, is_ahead=True)
            case Abort() | Suspend():
                if event.id not in self.requests:
                    return ()
                claim = self.requests[event.id]
                if isinstance(event, Suspend):
                    self._enter(claim, event.room, is_ahead=True)
            case Received(link, message):
                return self._route_message(link, message)
            case LinkUp(link):
                self._leases[link] = {}
                return self._everyone
            case LinkDown(link):
                self._cancelled.pop(link, None)
                for claim in self._leases.pop(link).values():
                    self._leave(claim)
                return self._everyone
        return (claim.scheduler,)

    def note_sent(self, send: Send) -> None:
        """Follows a scheduler's message to a peer, which may end a lease."""
        message, leases = send.message, self._leases.get(send.link, {})
        if isinstance(message, Confirmed | Cancel) and message.lease in leases:
            self._leave(leases.pop(message.lease))
            if isinstance(message, Cancel):
                self._cancelled[send.link] = max(message.lease, self._cancelled.get(send.link, -1))

    def note_ended(self, ids: Iterable[int]) -> None:
        """Takes the id of each sample that has ended."""
        for id in ids:
            claim = self.requests[id]
            claim.samples -= 1
            if not claim.samples:
                self._leave(self.requests.pop(id))

    def note_totals(self, scheduler: int, totals: Sequence[RankTotals], arrivals: int) -> None:
        if self._placer is not None:
            self._placer.update(scheduler, totals, arrivals)

    def propose(self, scheduler: int, proposal: Proposal) -> tuple[Sequence[int], Wake | Agreement]:
        """Takes a proposal, and returns a message and the schedulers that must get it."""
        members, parts = self._members[proposal.group], self._proposals[proposal.group]
        parts[scheduler] = proposal
        if len(parts) == len(members):
            del self._proposals[proposal.group]
            return members, Agreement.of([parts[member] for member in members])
        opens = len(parts) == 1 and not proposal.is_expected
        others = [member for member in members if member != scheduler] if opens else []
        return others, Wake(proposal.group, proposal.retired)

    def _route_message(self, link: str, message: Message) -> Sequence[int]:
        """The first scheduler gets what fits no lease, and hangs up if it breaks the rules."""
        if isinstance(message, Paused):
            return (0,)
        leases = self._leases[link]
        if (claim := leases.get(message.lease)) is not None:
            if isinstance(message, Cancel):
                self._leave(leases.pop(message.lease))
        elif isinstance(message, Want):
            room = self._rooms.get(message.room)
            is_in_use = room is not None and (room.is_ahead or room.users)
            claim = leases[message.lease] = _Claim(self._place(message, room if is_in_use else None), [])
            self._enter(claim, message.room, is_ahead=False)
        elif isinstance(message, Ask):
            holder = self._placer.holder(message.prompt, message.cache_salt) if self._placer else 0
            claim = leases[message.lease] = _Claim(holder, [])
        elif isinstance(message, Cancel) and message.room is not None:
            claim = _Claim(self._rooms[message.room].scheduler if message.room in self._rooms else 0, [])
            self._enter(claim, message.room, is_ahead=False)  # so that a late prompt finds the tombstone
            self._leave(claim)
        else:
            return () if isinstance(message, Pulled) and message.lease <= self._cancelled.get(link, -1) else (0,)
        return (claim.scheduler,)

    def _place(self, request: Submit | Prefill | Want, room: _Room | None = None) -> int:
        if self._placer is None:
            return 0
        named = None if request.dp_rank is None else self._owners.get(request.dp_rank)
        samples = len(request.samples) if isinstance(request, Submit) else 0
        return self._placer.place(request.prompt, request.cache_salt, samples, room.scheduler if room else named)

    def _enter(self, claim: _Claim, number: int, is_ahead: bool) -> None:
        room = self._rooms.setdefault(number, _Room(number, claim.scheduler))
        room.scheduler, room.users, room.is_ahead = claim.scheduler, room.users + 1, is_ahead
        self._unused_rooms.pop(number, None)
        claim.rooms.append(room)

    def _leave(self, claim: _Claim) -> None:
        for room in claim.rooms:
            room.users -= 1
            if not room.users:
                self._unused_rooms[room.number] = self._now_s + self._room_s
