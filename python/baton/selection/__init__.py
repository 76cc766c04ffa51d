"""Chooses an implementation for each operation at start-up, and proves it on the device."""
