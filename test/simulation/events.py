"""What a router knows of one DP rank's prefix cache, from its events alone."""

from baton.core.kv_cache.events import CacheCleared, PagesStored
from baton.core.kv_cache.hashes import page_hashes, root_hash, shortened
from baton.core.messages import Source


class Mirror:
    def __init__(self, page_size, has_tokens):
        self.pages = {Source.DEVICE: set(), Source.HOST: set()}
        self._page_size = page_size
        self._tokens_per_page = page_size * has_tokens

    def apply(self, events):
        for event in events:
            if isinstance(event, CacheCleared):
                self.pages = {tier: set() for tier in self.pages}
            elif isinstance(event, PagesStored):
                assert self.pages[event.tier].isdisjoint(event.hashes), "a page was stored twice"
                assert len(event.tokens) == len(event.hashes) * self._tokens_per_page, "an event has the wrong tokens"
                self.pages[event.tier].update(event.hashes)
            else:
                assert self.pages[event.tier].issuperset(event.hashes), "a page was removed that was never stored"
                self.pages[event.tier].difference_update(event.hashes)

    def deepest(self, weights, salt, prompt):
        """The end of the last page of a prompt that it has."""
        hashes = shortened(page_hashes(root_hash(weights, salt), prompt, self._page_size))
        known = (page for page, hash in enumerate(hashes, 1) if any(hash in own for own in self.pages.values()))
        return max(known, default=0) * self._page_size
