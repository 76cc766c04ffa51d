"""Checkpoint loading: finds a model's files, and fills its parameters from them."""
