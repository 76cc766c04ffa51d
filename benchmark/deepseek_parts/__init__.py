"""The parts of deepseek.py."""
