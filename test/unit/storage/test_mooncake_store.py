"""The `mooncake` back end, against the real master."""

import struct
import time
from contextlib import ExitStack, closing
from unittest.mock import Mock

import psutil
import pytest

from baton.core.kv_cache.tier_calls import Fault, TierResult
from baton.storage.options import read_store_options
from baton.utils.errors import StartupError
from support.mooncake_master import HOST, mooncake_master
from support.netns import private_network
from support.stages import QUICK_INTEGRATION, require
from unit.storage.ranks import REMOVE, Ranks, flags, get_and_put, hashes, hits, hybrid, plain, processes

pytestmark = pytest.mark.stage("integration")


@pytest.fixture(scope="module")
def network():
    """One for all tests, since the threads of Mooncake's first client stay in it and serve the later ones."""
    with private_network():
        yield


@pytest.fixture
def master(network):
    with mooncake_master("--default_kv_lease_ttl=1s") as master:
        yield master


@pytest.fixture
def worker(master):
    with ExitStack() as stack:

        def start(layouts, pages=8, **options):
            options = read_store_options("mooncake", master.extra_config(**options), {})
            return stack.enter_context(closing(Ranks(options, layouts, pages)))

        yield start


@pytest.fixture
def stranger(master):
    """Another program's client."""
    client = require("mooncake.store").MooncakeDistributedStore()
    assert client.setup(HOST, "P2PHANDSHAKE", 0, 1 << 24, "tcp", "", f"{HOST}:{master.port}") == 0
    with closing(client):
        yield client


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def serves(ranks, chain):
    return ranks.put(chain) == TierResult() and ranks.get(chain) == hits(len(chain))


def name_of(ranks, page_hash):
    (store,) = ranks.stores
    (need,) = store._planner()(ranks.entries([page_hash])[0])
    return "baton-kv/e3b0c44298fc1c14/" + need.covers[0][0].key(page_hash).hex()


@QUICK_INTEGRATION
def test_another_process_in_another_topology_shares_pages(master, worker):
    ranks = worker(hybrid(2))
    assert ranks.put(hashes(3)) == TierResult()
    options = read_store_options("mooncake", master.extra_config(global_segment_size=0), {})
    with processes(1) as other:
        other.submit(exec, "import mooncake.engine").result()  # as in a worker that also hands off through Mooncake
        results = other.submit(get_and_put, options, hybrid(1, (range(3), range(3, 6))), [hashes(5)]).result()
    assert results == [(flags(*[1] * 9, *[0] * 6), TierResult())]
    eventually(lambda: ranks.find(hashes(5)) == hits(15))
    assert ranks.get(hashes(5)) == hits(15)
    assert ranks.use(REMOVE, ranks.entries(hashes(5)[1:])) == TierResult()
    assert ranks.find(hashes(2)) == flags(1, 1, 1, 0, 0, 0)


def test_the_master_listens_only_on_loopback(master):
    listening = [each for each in psutil.Process(master.process.pid).net_connections() if each.status == "LISTEN"]
    assert {each.laddr.ip for each in listening} == {HOST}


def test_clearing_leaves_other_programs_and_other_tags(worker, stranger):
    ranks, tagged = worker(plain()), worker(plain(), extra_backend_tag="other")
    assert serves(ranks, hashes(2)) and tagged.get(hashes(1)) == flags(0) and serves(tagged, hashes(2))
    assert stranger.put("baton-kv/theirs", b"kept") == 0
    assert ranks.stores[0].clear() == TierResult()
    assert ranks.find(hashes(2)) == flags(0, 0)
    assert tagged.get(hashes(2)) == hits(2) and stranger.get("baton-kv/theirs") == b"kept"


def test_foreign_objects_are_removed_and_later_ones_are_not(worker, stranger):
    ranks, (short, long, later) = worker(plain()), hashes(3)
    for page_hash, size in ((short, 100), (long, 100_000)):
        assert stranger.put(name_of(ranks, page_hash), bytes(size)) == 0
        result = ranks.get([page_hash])
        assert (result.succeeded, result.fault) == (b"\0", Fault.DAMAGED)
        assert serves(ranks, [page_hash])
    assert stranger.put(name_of(ranks, later), b"BATON-KV" + struct.pack("<II", 2, 0xFFFFFFFD) + bytes(9999)) == 0
    assert ranks.get([later]) == flags(0)
    assert stranger.get_size(name_of(ranks, later)) == 10015


def test_a_master_that_is_down_at_the_start_or_later_is_a_fault_until_it_is_back(master, worker):
    master.kill()
    ranks = worker(plain())
    for name in ("first", "second"):
        result = ranks.get(hashes(2))
        assert (result.succeeded, result.fault) == (b"\0\0", Fault.UNREACHABLE) and str(master.port) in result.detail
        assert ranks.put(hashes(2)).fault == ranks.stores[0].clear().fault == Fault.UNREACHABLE
        master.start()
        eventually(lambda name=name: serves(ranks, hashes(2, name)))
        assert worker(plain(2), global_segment_size=0).get(hashes(2, name)) == hits(2)
        master.kill()


def test_a_frozen_master_is_a_fault_until_it_thaws(master, worker):
    ranks = worker(plain())
    assert serves(ranks, hashes(2))
    master.freeze()
    late = worker(plain(2), global_segment_size=0)
    result = late.find(hashes(2))
    assert result.fault == Fault.UNREACHABLE and "timed out" in result.detail  # Mooncake's set-up has not been called
    result = ranks.get(hashes(2))
    assert (result.succeeded, result.fault) == (b"\0\0", Fault.SLOW)
    master.thaw()
    eventually(lambda: ranks.get(hashes(2)) == late.get(hashes(2)) == hits(2))


def test_a_full_store_is_a_fault_until_it_has_evicted(worker):
    ranks = worker(plain(token_bytes=1 << 14), pages=48, global_segment_size="32Mi")  # pages of 1 MiB
    assert ranks.put(hashes(48)).fault == Fault.FULL
    assert ranks.get(hashes(2)).fault is None
    eventually(lambda: serves(ranks, hashes(1, "later")))


def test_a_store_to_which_nobody_lends_memory_is_full(worker):
    ranks = worker(plain(), global_segment_size=0)
    assert ranks.put(hashes(1)).fault == Fault.FULL
    assert ranks.find(hashes(1)) == flags(0)


def test_a_segment_too_small_to_use_is_refused_and_an_uneven_one_is_not(worker):
    with pytest.raises(StartupError, match="16Mi for each rank"):
        worker(plain(2), global_segment_size="20Mi")
    assert serves(worker(plain(2), global_segment_size="35M"), hashes(2))


def test_a_closed_store_is_a_fault(worker):
    ranks = worker(plain())
    ranks.close()
    assert ranks.find(hashes(1)) == TierResult(b"\0", Fault.UNREACHABLE, "the store is closed")


@pytest.mark.stage("cpu")
@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (ModuleNotFoundError("No module named 'mooncake'"), r"install one of baton-llm\[mooncake\]"),
        (ImportError("libibverbs.so.1: cannot open shared object file"), "libibverbs1"),
    ],
)
def test_a_missing_library_is_named(monkeypatch, error, advice):
    monkeypatch.setattr("baton.utils.mooncake.importlib", Mock(import_module=Mock(side_effect=error)))
    monkeypatch.setattr("os.environ", {})
    with pytest.raises(StartupError, match=advice):
        Ranks(read_store_options("mooncake", "{}", {"MOONCAKE_MASTER": f"{HOST}:1"}), plain())
