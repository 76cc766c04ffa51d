"""The publisher of KV events for outside routers, in SGLang's wire format.

Each DP rank has a PUB socket. A message has three frames: the topic, a sequence number of 8 bytes, and the msgpack
array `[time, events, DP rank]`. ZeroMQ drops what a slow subscriber has no room for. That subscriber sees a gap in
the numbers, and sends the first that it lacks to the rank's ROUTER socket. It gets the batches that are still kept,
from that one on, and then the number -1.
"""

import asyncio
import errno
import logging
import socket
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import msgspec
import zmq
import zmq.asyncio

from baton.config.kv_events import FLAG, Endpoint, KVEventsConfig
from baton.core.kv_cache.events import CacheCleared, CacheEvent, PagesRemoved, PagesStored
from baton.core.messages import Source
from baton.utils.errors import StartupError
from baton.utils.net import is_loopback
from baton.utils.tasks import Pacer, paced, spawn

logger = logging.getLogger(__name__)

REPLAY_BUFFER_BYTES = 64 << 20  # for each DP rank; the events of about 15 million tokens
REPLAY_STALL_S = 30.0  # a client that reads nothing for this long loses its replay
_REPLAY_QUEUE = 64  # batches that wait in the socket for one client
_RETRY_S = 0.01
_INBOUND_BYTES = 4096  # peers send only subscriptions and sequence numbers
_NUMBER_BYTES = 8
_END = (b"", (-1).to_bytes(_NUMBER_BYTES, "big", signed=True), b"")
_MEDIA = {Source.DEVICE: "GPU", Source.HOST: "CPU_PINNED"}

_Frames = tuple[bytes, bytes, bytes]


class EventPublisher:
    """Publishes the KV events of a worker's DP ranks. `description` is the `kv_events` of /server_info."""

    def __init__(self, config: KVEventsConfig, streams: Sequence["_Stream"], page_size: int) -> None:
        self._streams = streams
        self._page_size = page_size
        self.description = _describe(config, len(streams), page_size)

    def publish(self, cache_events: Mapping[int, Sequence[CacheEvent]]) -> None:
        """Sends a batch for each DP rank that has events. It never waits."""
        for dp_rank, events in cache_events.items():
            if events:
                stream = self._streams[dp_rank]
                # A subscriber may have outlived an earlier run of this worker.
                events = events if stream.next_number else [CacheCleared(), *events]
                batch = time.time(), [_wire_event(event, self._page_size) for event in events], dp_rank
                stream.send(msgspec.msgpack.encode(batch))


def _wire_event(event: CacheEvent, page_size: int) -> dict[str, Any]:
    match event:
        case PagesStored():
            return {
                "type": "BlockStored",
                "block_hashes": event.hashes,
                "parent_block_hash": event.parent,
                "token_ids": event.tokens.tolist(),
                "block_size": page_size,
                "lora_id": None,
                "medium": _MEDIA[event.tier],
                **({"cache_salt": event.salt} if event.salt else {}),
            }
        case PagesRemoved():
            return {"type": "BlockRemoved", "block_hashes": event.hashes, "medium": _MEDIA[event.tier]}
        case CacheCleared():
            return {"type": "AllBlocksCleared"}


def _describe(config: KVEventsConfig, dp_ranks: int, page_size: int) -> dict[str, Any] | None:
    live, replay = config.live, config.replay
    if live.port is None:  # routers can be told only of ports
        return None
    return {
        "publisher": config.publisher,
        "endpoint_host": live.url_host,
        "endpoint_port_base": live.port,
        "topic": config.topic,
        "block_size": page_size,
        "dp_size": dp_ranks,
        **({"replay_endpoint_port_base": replay.port} if replay and replay.port else {}),
    }


class _Stream:
    """One DP rank's numbered batches: it sends each, and keeps the latest for replay."""

    def __init__(self, config: KVEventsConfig, publisher: zmq.Socket[bytes]) -> None:
        self._socket = publisher
        self._topic = config.topic.encode()
        self._max_kept = config.buffer_steps if config.replay else 0
        self._kept: deque[_Frames] = deque()
        self._kept_bytes = 0
        self.next_number = 0

    def send(self, payload: bytes) -> None:
        frames = self._topic, self.next_number.to_bytes(_NUMBER_BYTES, "big"), payload
        self._socket.send_multipart(frames, zmq.NOBLOCK)
        self.next_number += 1
        self._kept.append(frames)
        self._kept_bytes += len(payload)
        while len(self._kept) > self._max_kept or self._kept_bytes > REPLAY_BUFFER_BYTES:
            self._kept_bytes -= len(self._kept.popleft()[-1])

    def replay(self, number: int) -> Iterator[_Frames]:
        """The kept batches from a number up to now. It holds on to none, so a slow reader misses those that expire."""
        stop = self.next_number
        while (number := max(number, self.next_number - len(self._kept))) < stop:
            yield self._kept[number - self.next_number]
            number += 1
        yield _END


async def _serve_replays(router: zmq.asyncio.Socket, stream: _Stream) -> None:
    """Answers each client in a task of its own. A client's new request replaces its last."""
    replays: WeakValueDictionary[bytes, asyncio.Task[None]] = WeakValueDictionary()
    pacer = Pacer()
    async with asyncio.TaskGroup() as group:
        while not router.closed:  # closing it also cancels the wait
            match await router.recv_multipart():
                case [client, b"", number] if len(number) == _NUMBER_BYTES:
                    if earlier := replays.get(client):
                        earlier.cancel()
                    batches = stream.replay(int.from_bytes(number, "big"))
                    replays[client] = group.create_task(_send_replay(router, client, batches))
                case _:
                    logger.debug("Ignored a malformed request for a replay of KV events")
            await pacer.pace()


async def _send_replay(router: zmq.asyncio.Socket, client: bytes, batches: Iterable[_Frames]) -> None:
    try:
        async for frames in paced(batches):
            deadline_s = time.monotonic() + REPLAY_STALL_S
            while not await _try_send(router, (client, b"", *frames)):
                if time.monotonic() > deadline_s:
                    logger.warning("Gave up a replay of KV events, since its client has stopped reading")
                    return
                await asyncio.sleep(_RETRY_S)  # a ROUTER socket cannot say when one client has room
    except zmq.ZMQError as error:
        if error.errno != zmq.EHOSTUNREACH and not router.closed:  # the former means that the client has left
            raise


async def _try_send(router: zmq.asyncio.Socket, frames: Sequence[bytes]) -> bool:
    try:
        await router.send_multipart(frames, zmq.NOBLOCK)
    except zmq.Again:
        return False
    return True


@asynccontextmanager
async def open_publisher(
    config: KVEventsConfig, host: str, dp_ranks: int, page_size: int
) -> AsyncIterator[EventPublisher]:
    """Opens the sockets of every DP rank. `host` is the worker's --host, which never widens who can subscribe."""
    config.bound_ports(dp_ranks)
    with ExitStack() as stack:
        context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        stack.callback(context.destroy)
        context.setsockopt(zmq.LINGER, 0)  # or else closing would wait for a client that has stopped reading
        context.setsockopt(zmq.MAXMSGSIZE, _INBOUND_BYTES + len(config.topic.encode()))
        streams = []
        for dp_rank in range(dp_ranks):
            streams.append(_Stream(config, _open(context, zmq.PUB, config.live.moved(dp_rank), config.hwm)))
            if config.replay:
                plain = _open(context, zmq.ROUTER, config.replay.moved(dp_rank), _REPLAY_QUEUE)
                plain.router_mandatory = True  # or else it drops what a client has no room for
                spawn(_serve_replays(stack.enter_context(zmq.asyncio.Socket.from_socket(plain)), streams[-1]))
        _announce(config, host)
        yield EventPublisher(config, streams, page_size)


def _open(context: zmq.Context[zmq.Socket[bytes]], kind: int, endpoint: Endpoint, hwm: int) -> zmq.Socket[bytes]:
    opened = context.socket(kind)
    opened.sndhwm, opened.ipv6 = hwm, ":" in endpoint.host
    try:
        if not endpoint.binds:
            opened.connect(str(endpoint))
        elif endpoint.port is None and _is_taken(endpoint.host):
            raise zmq.ZMQError(errno.EADDRINUSE)
        else:
            opened.bind(str(endpoint))
    except zmq.ZMQError as error:
        opened.close()
        why = "it is in use" if error.errno == errno.EADDRINUSE else zmq.strerror(error.errno or 0).lower()
        raise StartupError(f"Cannot publish KV events on {endpoint} ({why}); choose another in {FLAG}.") from None
    return opened


def _is_taken(path: str) -> bool:
    """Whether a path holds anything but a dead socket. ZeroMQ would delete it without a word."""
    with suppress(OSError), socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        return Path(path).exists() and (not Path(path).is_socket() or probe.connect_ex(path) != errno.ECONNREFUSED)
    return False


def _announce(config: KVEventsConfig, host: str) -> None:
    live, replay = config.live, config.replay
    where = f"on {live}" if live.binds else f'to the subscriber at {live} (add "bind": true to listen there instead)'
    logger.info("Publishing KV events %s%s", where, f", with replay on {replay}" if replay else "")
    if exposed := [
        str(endpoint) for endpoint in (live, replay) if endpoint and endpoint.binds and not endpoint.is_local
    ]:
        logger.warning(
            "KV events reveal prompts and cache salts, and no key guards them: let only your routers reach %s",
            " and ".join(exposed),
        )
    if live.binds and live.port and live.is_local and not is_loopback(host):
        logger.info(
            'Only this host can subscribe to KV events; for a router elsewhere, put "endpoint": "tcp://*:%d" in %s',
            *(live.port, FLAG),
        )
    if config.max_queue_size is not None:
        logger.info('"max_queue_size" in %s has no effect: events go straight to the socket', FLAG)
