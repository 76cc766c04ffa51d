"""The I/O of hand-offs: the engine's managers talk to peers, and the ranks' transfer workers move the KV cache."""
