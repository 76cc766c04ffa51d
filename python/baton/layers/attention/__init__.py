"""Attention over the paged KV cache, by one of several back ends."""
