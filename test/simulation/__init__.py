"""Runs the real core for several workers from one seed, with a fake clock, network and model."""
