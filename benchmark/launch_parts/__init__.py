"""The parts of launch_thread.py."""
