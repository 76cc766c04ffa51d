"""The two ends of a hand-off, as pure state machines. `protocol.py` has the theory of operation."""
