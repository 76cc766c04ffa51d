"""The parts of dp_balance.py."""
