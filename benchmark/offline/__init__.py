"""The offline benchmark: one engine, without HTTP."""
