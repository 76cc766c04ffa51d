"""The bounds of the response store."""

import asyncio
import random
import tracemalloc

import msgspec

from baton.server.response_store import ResponseStore, Turn


def turn_of(earlier, *sizes):
    turn = Turn(earlier)
    for size in sizes:
        turn.append(msgspec.json.encode("a" * size))
    return turn


def test_its_size_is_that_of_what_it_can_still_reach_and_never_exceeds_the_bound():
    async def run(rng):
        store, turns, expected = ResponseStore(30_000, 60), [], {}
        for _ in range(300):
            if turns and rng.random() < 0.2 and store.get(key := rng.choice(turns).key):
                store.delete(key)
            earlier = rng.choice([None, *turns[-5:]])  # which may have gone while its request ran
            turns.append(turn := turn_of(earlier, *rng.choices(range(900), k=3)))
            expected[turn.key] = expected.get(earlier and earlier.key, []) + turn.items
            assert store.put(turn, b"{}") == bool(store.get(turn.key)) == (turn.conversation_bytes + 2 <= 30_000)
            stored = store._stored.values()
            reached = {each for entry in stored for each in entry.turn.and_earlier()}
            assert store.size_bytes == sum(each.size_bytes for each in reached) + 2 * len(stored) <= 30_000
            assert all(entry.turn.conversation() == expected[entry.turn.key] for entry in stored)

    for seed in range(5):
        asyncio.run(run(random.Random(seed)))


def test_a_long_conversation_takes_memory_in_proportion_and_no_more_than_is_counted():
    async def run():
        store, turn = ResponseStore(2**30, 60), None
        tracemalloc.start()
        for _ in range(2000):
            assert store.put(turn := turn_of(turn, 100, 9000), bytes(100))
        used, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert used < store.size_bytes < 2000 * 11_000

    asyncio.run(run())


def test_the_least_recently_used_goes_first():
    async def run():
        store, turns = ResponseStore(25_000, 60), [turn_of(None, 10_000) for _ in range(3)]
        store.put(turns[0], b"")
        store.put(turns[1], b"")
        store.get(turns[0].key)
        store.put(turns[2], b"")
        assert [bool(store.get(turn.key)) for turn in turns] == [True, False, True]

    asyncio.run(run())


def test_a_response_expires_without_any_further_request():
    async def run():
        store = ResponseStore(2**20, 0.02)
        for _ in range(2):
            assert store.put(turn := turn_of(None, 10), b"") and store.size_bytes
            async with asyncio.timeout(10):
                while store.size_bytes:
                    await asyncio.sleep(0.01)
            assert store.get(turn.key) is None

    asyncio.run(run())
