"""The benchmark of the largest legal requests, and of failover under a long queue."""
