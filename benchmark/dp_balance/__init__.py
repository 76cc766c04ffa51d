"""The benchmark of load balancing over DP ranks."""
