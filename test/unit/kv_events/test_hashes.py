"""Published events name pages as SGLang does, since sgl-router looks up the hashes that it computes from a prompt."""

import pytest

from baton.core.config import PublicHash, SchedulerConfig, SpeculativeConfig
from baton.core.kv_cache.events import CacheCleared, PagesRemoved, PagesStored
from baton.core.kv_cache.layout import CacheField, KVCacheGroup, KVCacheLayout
from baton.core.kv_cache.radix_cache import Namespace, RadixCache
from baton.core.messages import Source, Weights
from baton.core.tokens import Tokens, packed
from support.kv_events import router_hashes

LAYOUT = KVCacheLayout(2, (KVCacheGroup("full", (CacheField("kv", (0,), (0,), 1, 1),), None),))
PROMPT = [10, 20, 30, 40, 50]
# What SGLang gives for the two pages of that prompt.
OF_TOKENS = [978178666101069530, -895308556211281782]
OF_PAIRS = [-8847804484166691499, 4989791362144317498]


def new_cache(public_hash, reads_next_token=False):
    drafting = SpeculativeConfig(reads_next_token=reads_next_token)
    return RadixCache(LAYOUT, SchedulerConfig(16, 100, 10, public_hash=public_hash, drafting=drafting))


def insert(cache, prompt, salt=""):
    """Caches a prompt's first two pages, and returns their entries."""
    entries = [cache.pool.allocate() for _ in range(2)]
    cache.insert(Namespace(salt), Tokens(packed(prompt)), 4, [entries], [0], range(0), None)
    cache.pool.release(entries)
    return entries


@pytest.mark.parametrize(
    ("public_hash", "reads_next_token", "hashes"),
    [(PublicHash.TOKENS, False, OF_TOKENS), (PublicHash.TOKENS, True, OF_TOKENS), (PublicHash.PAIRS, True, OF_PAIRS)],
)
def test_pages_come_and_go_under_sglangs_hashes_whatever_the_weights(public_hash, reads_next_token, hashes):
    cache = new_cache(public_hash, reads_next_token)
    for version in "12":
        cache.weights = Weights(version)
        entries = insert(cache, PROMPT)
        assert cache.public_journal.take() == [PagesStored(Source.DEVICE, hashes, None, packed(PROMPT[:4]), "")]
        cache.pool.evict(entries[1])
        assert cache.public_journal.take() == [PagesRemoved(Source.DEVICE, hashes[1:])]
        cache.flush()
        assert cache.public_journal.take() == [CacheCleared()]


def test_the_tests_own_hashes_are_sglangs():
    assert (router_hashes(PROMPT, 2), router_hashes(PROMPT, 2, in_pairs=True)) == (OF_TOKENS, OF_PAIRS)


def test_a_page_with_another_next_token_is_news_only_to_outside_routers():
    cache, other = new_cache(PublicHash.PAIRS, reads_next_token=True), [*PROMPT[:4], 51]
    insert(cache, PROMPT)
    cache.journal.take(), cache.public_journal.take()
    insert(cache, other)
    last = router_hashes(other, 2, in_pairs=True)[1:]
    assert cache.public_journal.take() == [PagesStored(Source.DEVICE, last, OF_PAIRS[0], packed([30, 40]), "")]
    assert cache.journal.take() == []


def test_a_salt_changes_the_hashes_and_a_gateway_learns_neither_it_nor_the_tokens():
    insert(cache := new_cache(PublicHash.TOKENS), PROMPT, salt="sél")
    (public,), (own,) = cache.public_journal.take(), cache.journal.take()
    assert (public.hashes, public.salt) == (router_hashes(PROMPT, 2, salt="sél"), "sél")
    assert (list(own.tokens), own.salt) == ([], "") and not {*own.hashes} & {*public.hashes}
    assert not {*public.hashes} & {*OF_TOKENS}


def test_nothing_is_kept_for_routers_unless_events_are_published():
    insert(cache := new_cache(None), PROMPT)
    cache.flush()
    assert cache.public_journal.take() == []
