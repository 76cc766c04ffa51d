"""Kernel selection: chooses an implementation for each operation at start-up, checks it, and autotunes GEMMs."""
