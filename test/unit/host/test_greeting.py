"""Whom a worker pairs with and whom it trusts: both real ends of a link on loopback, over ranks that only answer."""

import asyncio
import socket
from contextlib import suppress
from functools import cache

import pytest

from baton.core.handoff.events import Cause, Dial, LinkDown, LinkUp
from baton.core.handoff.protocol import VERSION
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, KVCacheLayout
from baton.disaggregation import rank_messages
from baton.disaggregation.bootstrap import Listing, serve_bootstrap
from baton.disaggregation.dialer import Dialer
from baton.disaggregation.identity import Identity
from baton.disaggregation.listener import Listener
from baton.disaggregation.manager import ManagerContext
from baton.utils.auth import Keys, PeerSecrets
from support.resolver import Resolver

IDENTITY = Identity(VERSION, 1, {}, (KVCacheLayout(4, (KVCacheGroup("full", (CacheField("kv", (0,), (0,), 1, 1),)),)),))
USER, ADMIN, SECRET = "user-key-3141", "admin-key-2718", "peer-secret-1618"


@cache
def having(user="", admin="", secret=""):
    return PeerSecrets.of(secret, Keys(user, admin))


class Rank:
    def __init__(self, host=None):
        self.host, self.requests = host, []

    def call(self, request, kind):
        self.requests.append(request)
        answer = asyncio.get_running_loop().create_future()
        answer.set_result(
            rank_messages.Endpoint(self.host, {}) if kind is rank_messages.Endpoint else rank_messages.Attached("tcp")
        )
        return answer

    def tell(self, request):
        pass


class Pair:
    def __init__(
        self, prefill=None, decode=None, host="127.0.0.1", allowed=(), rank_host=None, is_relayed=False, is_direct=False
    ):
        self._is_direct = is_direct
        self.giver, self.taker, self.overheard = Rank(rank_host), Rank(), bytearray()
        self.event = asyncio.run(self._dial(prefill or having(), decode or having(), host, allowed, is_relayed))

    async def _dial(self, prefill, decode, host, allowed, is_relayed):
        events = asyncio.Queue()
        self._port = Listener(
            ManagerContext(IDENTITY, [[self.giver]], lambda _: None, 10, secrets=prefill),
            "127.0.0.1",
            not self._is_direct,
        ).port
        listener = socket.create_server(("127.0.0.1", 0))
        relay = await asyncio.start_server(self._relay, "127.0.0.1")
        listing = Listing(IDENTITY, relay.sockets[0].getsockname()[1] if is_relayed else self._port)
        async with serve_bootstrap(listener, listing):
            decode_side = Dialer(
                ManagerContext(IDENTITY, [[self.taker]], events.put_nowait, 10, False, decode, allowed)
            )
            port = self._port if self._is_direct else listener.getsockname()[1]
            decode_side.apply(Dial("link", host, port, 0, self._is_direct))
            event = await events.get()
        relay.close()
        return event

    async def _relay(self, *near):
        async def pump(reader, writer):
            with suppress(OSError, asyncio.CancelledError):
                while data := await reader.read(1 << 16):
                    self.overheard += data
                    writer.write(data)
            writer.close()

        far = await asyncio.open_connection("127.0.0.1", self._port)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(pump(near[0], far[1]), pump(far[0], near[1]))

    @property
    def outcome(self):
        if isinstance(self.event, LinkUp):
            return "trusted" if self.event.is_trusted else "apart"
        return self.event.cause


@pytest.fixture
def resolver(monkeypatch):
    resolver = Resolver(monkeypatch)
    yield resolver
    assert resolver.strays == []


@pytest.mark.parametrize(
    ("prefill", "decode", "outcome"),
    [
        ((), (), "trusted"),
        ((USER,), (USER,), "apart"),
        ((USER,), (USER, ADMIN), "apart"),
        ((USER, ADMIN), (USER,), "apart"),
        ((USER, "a guess"), (USER, ADMIN), "apart"),
        (("", USER), (USER, ADMIN), "apart"),
        ((USER, ADMIN), (USER, ADMIN), "trusted"),
        (("", ADMIN), (USER, ADMIN), "trusted"),
        (("", "", SECRET), (USER, ADMIN, SECRET), "trusted"),
        (("another", "", SECRET), (USER, "", SECRET), "trusted"),
    ],
)
def test_workers_pair_on_what_they_share_and_trust_what_no_client_knows(prefill, decode, outcome):
    assert Pair(having(*prefill), having(*decode)).outcome == outcome


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((USER,), ()),
        (("", ADMIN), ()),
        ((USER,), ("another",)),
        ((USER, ADMIN, SECRET), (USER, ADMIN)),
        ((USER, "", SECRET), (USER, "", "another")),
    ],
)
def test_a_peer_without_proof_is_told_nothing_of_the_memory(one, other):
    for prefill, decode in ((one, other), (other, one)):
        pair = Pair(having(*prefill), having(*decode))
        assert pair.outcome is Cause.MISMATCH and "--disaggregation-secret" in pair.event.detail
        assert pair.giver.requests == pair.taker.requests == []


def test_a_listed_peer_is_trusted_on_the_clients_key():
    assert Pair(having(USER), having(USER), allowed=("127.0.0.0/8",)).outcome == "trusted"


@pytest.mark.parametrize("given", [(USER, ADMIN), (USER, "", SECRET)])
def test_a_greeting_that_is_passed_on_earns_no_trust_and_shows_no_secret(given):
    pair = Pair(having(*given), having(*given), is_relayed=True)
    assert pair.outcome == "apart" and b"Welcome" in pair.overheard
    assert not [word for word in (USER, ADMIN, SECRET, *having(*given).accepted) if word.encode() in pair.overheard]


def test_only_the_addresses_that_were_checked_are_dialled(resolver):
    answers = iter([["::1", "127.0.0.1"]])
    resolver.names = {"prefill.test": lambda: next(answers, ["169.254.7.7"]), "node.test": ["fd00::2", "10.0.0.2"]}
    pair = Pair(host="prefill.test", rank_host="node.test")
    (attach,) = pair.taker.requests
    assert (attach.host, attach.endpoints[0][0].host) == ("127.0.0.1", "10.0.0.2")


@pytest.mark.parametrize("field", ["host", "rank_host"])
@pytest.mark.parametrize(
    ("host", "phrase"),
    [("0xa9fe0707", "link-local"), ("ff02::1", "multicast"), ("near.test", "link-local"), ("gone.test", "not known")],
)
def test_a_host_that_is_no_peers_is_a_failed_hand_off(resolver, field, host, phrase):
    resolver.names["near.test"] = ["169.254.7.7"]
    pair = Pair(**{field: host})
    assert isinstance(pair.event, LinkDown) and phrase in pair.event.detail and pair.taker.requests == []


@pytest.mark.parametrize(
    ("secrets", "allowed", "outcome"),
    [
        (having(secret="s"), (), "trusted"),
        (having(user="u", admin="a"), (), "trusted"),
        (having(user="u"), (), Cause.MISMATCH),  # any client could be that peer
        (having(secret="s"), ("10.0.0.0/8",), Cause.UNREACHABLE),
    ],
)
def test_only_a_worker_of_the_fleet_reads_a_prefix_cache(secrets, allowed, outcome):
    pair = Pair(secrets, secrets, allowed=allowed, is_direct=True)
    assert pair.outcome == outcome
    assert bool(pair.giver.requests) == (outcome == "trusted")
