"""What every transport must do. A subclass names a back end and the kind of memory on each side."""

import threading
import time
from concurrent.futures import wait
from contextlib import ExitStack, closing, nullcontext

import numpy as np
import psutil
import pytest

from baton.disaggregation.transports import channel as channels
from baton.disaggregation.transports import tcp
from baton.disaggregation.transports.base import ReadRefused, TransportError, TransportOptions
from baton.disaggregation.transports.select import open_transports
from support.netns import private_network
from unit.transports.peers import BLANK, HOST, SIZE_BYTES, Peer, apply, content, make_memory

TIMEOUT_S = 60
HALF_BYTES = SIZE_BYTES // 2
FIRST_HALF = np.array([[0, 0, HALF_BYTES]])
SECOND_HALF = np.array([[HALF_BYTES, HALF_BYTES, HALF_BYTES]])


def scattered(count, max_size_bytes):
    """Pieces of any size and alignment, shuffled on both sides, with gaps between their destinations."""
    random = np.random.default_rng(count)
    slot_bytes = SIZE_BYTES // count
    sizes = random.integers(0, max_size_bytes + 1, count)
    destinations = random.permutation(count) * slot_bytes + random.integers(0, slot_bytes - sizes)
    return np.column_stack([random.integers(0, SIZE_BYTES - sizes), destinations, sizes])


def assert_holds_only(memory, peer, copies):
    expected = np.full(SIZE_BYTES, BLANK, np.uint8)
    apply(copies, peer.content, expected)
    assert np.array_equal(memory.values(), expected)


def assert_comes_to_rest(*processes):
    """A library may spin for a moment after its last transfer."""

    def used_s():
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    for _ in range(5):
        start_s = used_s()
        time.sleep(0.3)
        if used_s() - start_s < 0.04:
            return
    pytest.fail("it keeps a core busy")


def assert_stays_blank(memory):
    time.sleep(0.3)
    assert (memory.values() == BLANK).all()


class Conformance:
    backend: str
    kind = "host"
    peer_kind = "host"
    ib_devices = ()
    reads_while_frozen = False  # whether, once connected, a read goes on without the peer's process
    needs_no_peer = False  # whether connecting does too, and even a dead peer can be read
    long_read = np.repeat(FIRST_HALF, 2000, axis=0)  # far more than is read before a test steps in

    @classmethod
    def start_peer(cls, seed, environment=None):
        return Peer(cls.backend, cls.peer_kind, seed, environment, cls.ib_devices)

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def network(cls):
        with private_network() as private:
            yield private

    @pytest.fixture(scope="class")
    @classmethod
    def registered(cls, network):
        return make_memory(cls.kind, content(0))

    @pytest.fixture(scope="class")
    @classmethod
    def transport(cls, registered):
        (transport,) = open_transports(
            cls.backend, registered, TransportOptions(serve=False, ib_devices=cls.ib_devices)
        )
        with closing(transport):
            yield transport

    @pytest.fixture(scope="class")
    @classmethod
    def peer(cls, network):
        with cls.start_peer(seed=1) as peer:
            yield peer

    @pytest.fixture
    def victim(self):
        with self.start_peer(seed=2) as peer:
            yield peer

    @pytest.fixture
    def memory(self, registered):
        registered.blank()
        return registered

    @pytest.fixture
    def connect(self, transport):
        with ExitStack() as stack:
            yield lambda peer: stack.enter_context(closing(transport.connect(HOST, peer.description)))

    def start_long_read(self, channel, memory):
        """Returns once bytes are landing. The event is set when the read has ended and its destination is blank."""
        future = channel.read(self.long_read)
        deadline_s = time.monotonic() + TIMEOUT_S
        while memory.values(1, 2)[0] == BLANK:
            assert time.monotonic() < deadline_s
            time.sleep(0.001)
        blanked = threading.Event()
        future.add_done_callback(lambda _: (memory.blank(), blanked.set()))
        return future, blanked

    def assert_failed(self, future):
        error = future.exception(TIMEOUT_S)
        assert isinstance(error, TransportError) or (self.needs_no_peer and error is None)

    @pytest.mark.parametrize(
        "copies",
        [
            pytest.param(scattered(37, 500_000), id="scattered"),
            pytest.param(scattered(20_000, 200), id="more than one call takes"),
            pytest.param(np.array([[0, 0, SIZE_BYTES]]), id="everything"),
            pytest.param(np.array([[SIZE_BYTES - 1, 0, 1], [0, SIZE_BYTES - 2, 2]]), id="edges"),
            pytest.param(np.array([[5, 9, 3], [8, 12, 4], [12, 30, 2], [40, 32, 1]]), id="adjoining"),
            pytest.param(np.array([[7, 7, 0]]), id="empty piece"),
            pytest.param(np.empty((0, 3), np.int64), id="empty batch"),
        ],
    )
    def test_a_read_fills_its_destination_and_nothing_else(self, connect, peer, memory, copies):
        connect(peer).read(copies).result(TIMEOUT_S)
        assert_holds_only(memory, peer, copies)

    def test_many_reads_can_be_open_on_several_channels(self, connect, peer, memory):
        channels = [connect(peer), connect(peer)]
        copies = scattered(120, 100_000)
        futures = [channels[index % 2].read(batch) for index, batch in enumerate(np.split(copies, 40))]
        for future in futures:
            future.result(TIMEOUT_S)
        assert_holds_only(memory, peer, copies)

    def test_a_batch_with_a_piece_out_of_range_is_refused_whole(self, connect, peer, memory):
        channel = connect(peer)
        huge = np.iinfo(np.int64).max
        for piece in [(SIZE_BYTES - 1, 0, 2), (0, SIZE_BYTES - 1, 2), (-1, 0, 1), (0, -1, 1), (9, 9, -1), (1, 1, huge)]:
            with pytest.raises(ReadRefused, match="outside"):
                channel.read(np.array([(0, 0, 8), piece])).result(TIMEOUT_S)
        channel.read(SECOND_HALF).result(TIMEOUT_S)
        assert_holds_only(memory, peer, SECOND_HALF)

    def test_connecting_writes_only_the_byte_that_is_kept_for_a_trial(self, peer):
        memory = make_memory(self.kind, np.zeros(SIZE_BYTES, np.uint8))
        options = TransportOptions(serve=False, ib_devices=self.ib_devices, trial_offset=4096)
        (transport,) = open_transports(self.backend, memory, options)
        with closing(transport):
            transport.connect(HOST, peer.description)
        assert not transport.may_still_write()
        assert np.flatnonzero(memory.values()).tolist() == [4096] * (transport.name in ("mooncake", "nixl", "mori"))

    def test_a_malformed_description_is_refused(self, transport, peer):
        for description in [b"", b"\xc1", peer.description[:-1]]:
            with pytest.raises(TransportError, match="malformed"):
                transport.connect(HOST, description)

    def test_a_closed_channel_refuses_reads(self, connect, peer, memory):
        channel = connect(peer)
        channel.close()
        with pytest.raises(TransportError, match="closed"):
            channel.read(FIRST_HALF).result(TIMEOUT_S)
        assert (memory.values() == BLANK).all()

    def test_nothing_lands_after_a_closed_read_has_ended(self, connect, peer, memory):
        channel = connect(peer)
        future, blanked = self.start_long_read(channel, memory)
        channel.close()
        self.assert_failed(future)
        assert blanked.wait(TIMEOUT_S)
        assert_stays_blank(memory)

    def test_a_killed_peer_ends_its_reads_and_works_after_a_restart(self, connect, victim, memory):
        channel = connect(victim)
        future, blanked = self.start_long_read(channel, memory)
        victim.kill()
        self.assert_failed(future)
        assert blanked.wait(TIMEOUT_S)
        assert_stays_blank(memory)
        channel.close()
        with self.start_peer(seed=3) as restarted:
            connect(restarted).read(SECOND_HALF).result(TIMEOUT_S)
            assert_holds_only(memory, restarted, SECOND_HALF)
        if not self.needs_no_peer:
            with pytest.raises(TransportError):
                connect(victim)

    def test_a_frozen_peer_holds_up_no_other_and_lands_nothing_late(self, connect, peer, victim, memory):
        channel = connect(victim)
        future, blanked = self.start_long_read(channel, memory)
        victim.freeze()
        queued = channel.read(np.array([[1, 1, 1]]))
        connect(peer).read(SECOND_HALF).result(TIMEOUT_S)
        if not self.reads_while_frozen:
            assert_comes_to_rest(psutil.Process())
            assert not future.done()
            assert not future.cancel()
            assert np.array_equal(memory.values(HALF_BYTES), peer.content[HALF_BYTES:])
        channel.close()
        # A transport that cannot fence keeps the read open until the peer has answered.
        wait([future], timeout=0.3)
        victim.thaw()
        self.assert_failed(future)
        self.assert_failed(queued)
        assert blanked.wait(TIMEOUT_S)
        if self.needs_no_peer:
            memory.blank()  # its long read may have ended before the other peer's began
        assert_stays_blank(memory)
        connect(victim).read(FIRST_HALF).result(TIMEOUT_S)
        assert_holds_only(memory, victim, FIRST_HALF)

    def test_connecting_to_a_frozen_peer_returns_and_holds_up_no_other(self, connect, peer, victim, memory):
        victim.freeze()
        with (
            pytest.MonkeyPatch.context() as patch,
            nullcontext() if self.needs_no_peer else pytest.raises(TransportError),
        ):
            patch.setattr(channels, "CONNECT_TIMEOUT_S", 0.3)
            patch.setattr(tcp, "HANDSHAKE_TIMEOUT_S", 0.3)
            connect(victim)
        connect(peer).read(FIRST_HALF).result(10)
        assert_holds_only(memory, peer, FIRST_HALF)
        victim.thaw()
        connect(victim).read(FIRST_HALF).result(TIMEOUT_S)
        assert_holds_only(memory, victim, FIRST_HALF)

    def test_closing_a_channel_leaves_the_others_to_that_peer_working(self, connect, peer, memory):
        kept, closed = connect(peer), connect(peer)
        closed.close()
        assert closed.wait_released(TIMEOUT_S)
        kept.read(FIRST_HALF).result(TIMEOUT_S)
        assert_holds_only(memory, peer, FIRST_HALF)

    def test_a_channel_can_be_opened_again_while_or_after_the_last_one_closes(self, connect, peer, memory):
        for waits in (True, False, True, False):
            memory.blank()
            channel = connect(peer)
            channel.read(FIRST_HALF).result(TIMEOUT_S)
            assert_holds_only(memory, peer, FIRST_HALF)
            channel.close()
            assert not waits or channel.wait_released(TIMEOUT_S)

    def test_neither_end_spins_while_idle(self, connect, peer):
        connect(peer).read(FIRST_HALF).result(TIMEOUT_S)
        assert_comes_to_rest(psutil.Process(), psutil.Process(peer.pid))
