"""The gains and costs of the cache tiers, and of reading prefixes from other workers."""
