"""The one-GPU suite of tests and benchmarks."""
