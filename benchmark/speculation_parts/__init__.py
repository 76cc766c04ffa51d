"""The parts of speculation.py."""
