"""`python -m baton.bench_serving`: latency and throughput of any OpenAI-compatible server."""
