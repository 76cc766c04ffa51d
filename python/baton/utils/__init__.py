"""Shared helpers that need no torch: errors, flags, logs, addresses, keys and RPC."""
