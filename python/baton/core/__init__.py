"""Scheduling and the hand-off protocol as pure state machines: no tensors, sockets, threads or clocks."""
