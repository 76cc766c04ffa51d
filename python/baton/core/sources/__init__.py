"""Prefix sources: where a request finds the KV cache that its device lacks. `prefetcher.py` has the theory."""
