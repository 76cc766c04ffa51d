"""The parts of offline.py."""
