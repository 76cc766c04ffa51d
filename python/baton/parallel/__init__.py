"""Tensor, pipeline, data and expert parallelism: the topology, and communication between ranks."""
