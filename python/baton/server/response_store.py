"""The store of `/v1/responses`: conversations in the first front end's memory, within a size and for a time."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from weakref import WeakValueDictionary

from msgspec import Struct

from baton.config.response_store import ResponseStoreArgs
from baton.server.group import FrontEndGroup

MAX_CONVERSATION_BYTES = 32 * 2**20  # as for a request's body
_BYTES_BESIDE_AN_ITEM = 48  # what Python needs to hold it
_BYTES_BESIDE_A_TURN = 1024


def _fitted(data: bytes) -> bytes:
    """A copy without the spare room that an encoder leaves behind its output."""
    return bytes(memoryview(data))


class Turn:
    """The items that one response adds to a conversation, each as JSON. Later turns share it."""

    def __init__(self, earlier: "Turn | None", key: str = "") -> None:
        self.key = key or secrets.token_hex(16)  # clients share an API key, so only this keeps them apart
        self.earlier = earlier
        self.first: int = earlier.end if earlier else 0  # the position of its first item in the conversation
        self.items: list[bytes] = []
        self.inputs = 0  # its items before the output
        self.size_bytes = _BYTES_BESIDE_A_TURN
        self.conversation_bytes: int = self.size_bytes + (earlier.conversation_bytes if earlier else 0)
        self.holders = 0  # its response while that is stored, and the stored turns that follow it

    @property
    def end(self) -> int:
        return self.first + len(self.items)

    def append(self, item: bytes) -> None:
        self.items.append(_fitted(item))
        self.size_bytes += len(item) + _BYTES_BESIDE_AN_ITEM
        self.conversation_bytes += len(item) + _BYTES_BESIDE_AN_ITEM

    def conversation(self) -> list[bytes]:
        return [item for turn in reversed(list(self.and_earlier())) for item in turn.items]

    def and_earlier(self) -> Iterator["Turn"]:
        turn: Turn | None = self
        while turn is not None:
            yield turn
            turn = turn.earlier


@dataclass(slots=True)
class Stored:
    """A response as JSON, and its turn."""

    response: bytes
    turn: Turn
    expires_s: float = 0.0


class ResponseStore:
    """Responses by the key of their turn. The least recently used go first; a conversation stays whole or goes."""

    def __init__(self, capacity_bytes: int, ttl_s: float) -> None:
        self.size_bytes = 0
        self._capacity_bytes, self._ttl_s = capacity_bytes, ttl_s
        self._stored: OrderedDict[str, Stored] = OrderedDict()
        self._timer: asyncio.TimerHandle | None = None

    def has_room_for(self, turn: Turn, response_bytes: int = 0) -> bool:
        size_bytes = turn.conversation_bytes
        return size_bytes <= MAX_CONVERSATION_BYTES and size_bytes + response_bytes <= self._capacity_bytes

    def put(self, turn: Turn, response: bytes) -> bool:
        """Stores a response, unless its conversation alone would not fit."""
        if not self.has_room_for(turn, len(response)):
            return False
        self._stored[turn.key] = Stored(_fitted(response), turn)
        self.size_bytes += len(response)
        self._hold(turn, 1)
        self.get(turn.key)
        while self.size_bytes > self._capacity_bytes:
            self.delete(next(iter(self._stored)))
        if self._timer is None:
            self._expire()
        return True

    def get(self, key: str) -> Stored | None:
        if (stored := self._stored.get(key)) is not None:
            self._stored.move_to_end(key)
            stored.expires_s = asyncio.get_running_loop().time() + self._ttl_s
        return stored

    def delete(self, key: str) -> None:
        stored = self._stored.pop(key)
        self.size_bytes -= len(stored.response)
        self._hold(stored.turn, -1)

    def _hold(self, last: Turn, change: int) -> None:
        """Changes the reference counts along a conversation. A turn's size counts while anything holds it."""
        for turn in last.and_earlier():
            turn.holders += change
            if turn.holders != max(0, change):
                return
            self.size_bytes += change * turn.size_bytes

    def _expire(self) -> None:
        loop, self._timer = asyncio.get_running_loop(), None
        while self._stored:
            key, oldest = next(iter(self._stored.items()))
            if oldest.expires_s > loop.time():
                self._timer = loop.call_at(oldest.expires_s, self._expire)
                return
            self.delete(key)


class StoredCopy(Struct, frozen=True):
    """A response on its way to or from the first front end, with each turn's key, items and inputs, oldest first."""

    response: bytes
    turns: list[tuple[str, list[bytes], int]]

    @classmethod
    def of(cls, turn: Turn, response: bytes) -> "StoredCopy":
        return cls(response, [(each.key, each.items, each.inputs) for each in turn.and_earlier()][::-1])


class GetResponse(Struct, frozen=True):
    """Asks the first front end for a StoredCopy."""

    key: str


class GetItem(Struct, frozen=True):
    """Asks the first front end for the item at a position of a conversation, if it is of the turn with this key."""

    key: str
    position: int


class ResponseService:
    """The one store of a server, as any of its front ends reaches it."""

    def __init__(self, group: FrontEndGroup, args: ResponseStoreArgs) -> None:
        self._group = group
        self._store = ResponseStore(int(args.response_store_size * 2**20), args.response_store_ttl)
        self._turns: WeakValueDictionary[str, Turn] = WeakValueDictionary()  # so that copies share their earlier turns
        self.has_room_for, self.delete = self._store.has_room_for, self._store.delete
        group.handle(StoredCopy, lambda copy: self.put(self._turn_of(copy), copy.response))
        group.handle(GetResponse, self._copy)
        group.handle(GetItem, lambda request: self.item(request.key, request.position))

    def put(self, turn: Turn, response: bytes) -> bool:
        if self._group.is_first:
            self._turns[turn.key] = turn
            return self._store.put(turn, response)
        if has_room := self.has_room_for(turn, len(response)):
            self._group.tell_first(StoredCopy.of(turn, response))
        return has_room

    async def get(self, key: str) -> Stored | None:
        if not self._group.is_first:
            copies = await self._group.ask_first(GetResponse(key), list[StoredCopy])
            return next((Stored(copy.response, self._turn_of(copy)) for copy in copies), None)
        if self._store.get(key) is None:
            await self._group.settle()  # its client may have heard of it before this process has
        return self._store.get(key)

    async def item(self, key: str, position: int) -> bytes:
        """The JSON of one item of a stored conversation, or nothing if it is not stored."""
        if not self._group.is_first:
            return await self._group.ask_first(GetItem(key, position), bytes)
        if (stored := await self.get(key)) and stored.turn.first <= position < stored.turn.end:
            return stored.turn.items[position - stored.turn.first]
        return b""

    async def _copy(self, request: GetResponse) -> list[StoredCopy]:
        stored = await self.get(request.key)
        return [StoredCopy.of(stored.turn, stored.response)] if stored else []

    def _turn_of(self, copy: StoredCopy) -> Turn:
        last = None
        for key, items, inputs in copy.turns:
            if (turn := self._turns.get(key)) is None:
                turn = self._turns[key] = Turn(last, key)
                turn.inputs = inputs
                for item in items:
                    turn.append(item)
            last = turn
        assert last is not None
        return last
