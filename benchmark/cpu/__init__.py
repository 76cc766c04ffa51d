"""Baton on a CPU, beside its peers and the limits of the host."""
