"""The kernel benchmarks, which need GPUs unless they are given --tiny."""
